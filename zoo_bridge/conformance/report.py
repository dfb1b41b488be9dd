"""What `check` found."""

import dataclasses

from zoo_bridge.core.errors import ZooBridgeError


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """The result of `check`. It is true if the game is `ok`.

    Attributes:
        name: The game's name.
        problems: Each fault in plain words, with the first place where it showed.
        steps: How many steps were played, over all episodes.
        finished_episodes: How many episodes came to their end.
    """

    name: str
    problems: tuple[str, ...]
    steps: int
    finished_episodes: int

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        count = len(self.problems)
        found = f"{count or 'no'} problem{'' if count == 1 else 's'}"
        played = f"{self.steps} steps and {self.finished_episodes} finished episodes"
        return "\n- ".join([f"{self.name}: {found} in {played}.", *self.problems])


class CheckError(ZooBridgeError, ValueError):
    """A game breaks the protocol. `report` has the findings."""

    def __init__(self, report: CheckReport) -> None:
        super().__init__(report)
        self.report = report


class Findings:
    """The problems so far. A fault that recurs is kept once."""

    def __init__(self) -> None:
        self.problems: dict[object, str] = {}

    def add(self, problem: str, *, about: object = None) -> None:
        self.problems.setdefault(problem if about is None else about, problem)


class UnplayableError(Exception):
    """Ends a check whose findings leave no way to play on."""
