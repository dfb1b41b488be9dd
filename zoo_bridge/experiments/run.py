"""A training run's results, and `run.json`, which stores them."""

import dataclasses
import statistics
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from zoo_bridge.core import Env
from zoo_bridge.core.errors import StorageError
from zoo_bridge.experiments.folder import RECORDS, numbered_folders
from zoo_bridge.experiments.scoring import Score
from zoo_bridge.experiments.settings import Settings
from zoo_bridge.pools import Folder, GameRecipe, Population
from zoo_bridge.pools.teams import Teams
from zoo_bridge.storage import upgrade
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import as_folder
from zoo_bridge.storage.records import Record

RANDOM = "random"  # as a source, and as the id of random play in a run's pool

Populations = Population | dict[str, Population]  # one for all sides, or one by side
Pools = dict[str | None, Population]  # by side; None for one that plays any


class Checkpoint(Record):
    """A run's progress at one checkpoint. The lists have an entry for each learner.

    Attributes:
        steps: Game steps so far, by all learners together.
        seconds: Time spent on them, without compiling, scoring and saving.
        returns: The mean return of the last training episodes before it, if any ended.
        scores: The learning curve's point: up to 64 fresh episodes against random play, or with
            the run's fixed pool. None where the run was stopped, or is not scored.
        full_scores: At the start and the end, the same of all the run's `episodes`.
        logs: What SB3 logged of the last update, such as `train/approx_kl`.
        partial: Whether the run was stopped here, on its way to the next regular checkpoint.
    """

    steps: Annotated[int, Field(ge=0, le=2**53)]
    seconds: float
    returns: list[float | None]
    scores: list[Score] | None = None
    full_scores: list[Score] | None = None
    logs: list[dict[str, float]] | None = None
    partial: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """What `train` has done in a folder.

    Attributes:
        folder: Where it is stored.
        recipe: The game's `id`, `options` and `wrappers`.
        settings: `seed`, `copies`, `shared`, `matchmaker`, `ppo`, `critic`, `memory`, `network`,
            `init`, `against`, `side`, `steps`, `episodes` and `threads`, as `train` takes them.
        history: Every checkpoint, from the untrained start.
        notes: What a reader of its results must know, such as that its game was changed.
        digests: For `"init"` and `"against"`, a hash of the policies that the source had.
    """

    folder: Path
    recipe: GameRecipe
    settings: Settings
    history: list[Checkpoint] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    _teams: Teams | None = None  # as stored, since version 2

    @classmethod
    def load(
        cls, folder: Folder, game: object = None, options: Mapping[str, Any] | None = None
    ) -> "Run":
        """Open a run at its last checkpoint, also while it trains. Nothing in it is unpickled.

        Args:
            folder: Where `train` saved it.
            game: The run's game as for `train`, if that is your own: a run never imports it.
                Only the attribute `game` needs it.
            options: For that game. Those that are left out keep their stored values.

        Raises:
            IncompatibleError: `game` is another game.
            StorageError: The folder has no checkpoint, or `run.json` is damaged or too new.
        """
        run = read_run(as_folder(folder))
        if not run.history:
            raise StorageError(f"The run in {run.folder} was stopped before its first checkpoint.")
        if game is not None:
            run.recipe = run.recipe.given(game, options)
        return run

    @property
    def game(self) -> Env:
        """The game as the policies see it.

        Raises:
            UnsupportedError: It is your own, and was not given to `load`.
        """
        return self.recipe.env

    @property
    def teams(self) -> Teams:
        """The game's own sides."""
        return self._teams or self.game.teams

    @property
    def sides(self) -> list[str | None]:
        """The side of each learner. None stands for all of them."""
        return self.settings.sides_among(self.teams)

    @property
    def steps(self) -> int:
        """Game steps so far."""
        return self.history[-1].steps if self.history else 0

    @property
    def target(self) -> int:
        """The game steps at which it ends."""
        return self.settings.steps

    @property
    def episodes(self) -> int:
        """Games for the scores before and after."""
        return self.settings.episodes

    @property
    def threads(self) -> int:
        """For torch."""
        return self.settings.threads

    @property
    def config(self) -> dict[str, Any]:
        """All that it was given, by flat names such as `"seed"`, `"ppo.gamma"` and `"set.size"`."""
        options = {f"set.{name}": value for name, value in self.recipe.options.items()}
        game = {"game": self.recipe.id, **options, "wrappers": self.recipe.added_wrappers}
        return game | self.settings.flat

    @property
    def opposition(self) -> str:
        """Whom the scores are measured with, in words; empty where the learner plays alone."""
        against, rivals = self.settings.against, len(self.teams) > 1
        if against is None:
            return "against random play" if rivals else ""
        if against == RANDOM:
            return "against random play" if rivals else "with random partners"
        return f"against {against}" if rivals else f"with partners from {against}"

    @property
    def opponents_id(self) -> str | None:
        """Equal for two runs that have the same fixed pool; None for a run that has none."""
        against = self.settings.against
        return against if against in (None, RANDOM) else self.digests.get("against", against)

    @property
    def first_scores(self) -> list[Score] | None:
        """Each learner's score before training; None if the run is not scored."""
        return self.history[0].full_scores if self.history else None

    @property
    def final_scores(self) -> list[Score] | None:
        """Each learner's score at the end; None if the run is unfinished or not scored."""
        return self.history[-1].full_scores if self.steps >= self.target else None

    @property
    def opponents(self) -> Pools:
        """The run's copy of the pool from `against`, by side or under None; empty without one.

        Raises:
            InvalidArgumentError: A policy needs your own code. Use `Population.load` for it.
            StorageError: A file of that pool is lost or damaged.
        """
        folders = numbered_folders(self.folder, "against") if self.settings.against else ()
        return {pool.side: pool for pool in map(Population.load, folders)}

    @property
    def populations(self) -> Populations:
        """The snapshots and `"latest"`, read anew: one population, or `{side: population}`.

        Raises:
            StorageError: A policy's file is lost or damaged. Resuming the run mends its pool.
        """
        pools = [Population.load(self.folder / f"pool_{n}") for n in range(len(self.sides))]
        return pools[0] if len(pools) == 1 else dict(zip(self.teams, pools, strict=True))

    @property
    def steps_per_second(self) -> float | None:
        """The median over the stretches between checkpoints."""
        rates = [
            (after.steps - before.steps) / (after.seconds - before.seconds)
            for before, after in pairwise(self.history)
            if after.seconds > before.seconds
        ]
        # Up to version 2, the first stretch's seconds included compiling.
        return statistics.median(rates[1:] or rates) if rates else None

    def as_bytes(self) -> bytes:
        """The contents of `run.json`."""
        fields = {
            "game": self.recipe.as_json(),
            "teams": dict(self.teams),
            "settings": self.settings.model_dump(),
            "digests": self.digests,
            "notes": self.notes,
            "history": [one.model_dump(exclude_defaults=True) for one in self.history],
        }
        return _FORMAT.encode(fields)

    def __repr__(self) -> str:
        return f"<Run on {self.recipe.id} in {self.folder}>"


def run_facts(run: Run) -> dict[str, str]:
    """A run in a few labelled lines."""
    facts = {"Game steps": f"{run.steps:,}"}
    if run.steps_per_second is not None:
        facts["Steps per second"] = f"{run.steps_per_second:,.0f}"
    facts |= score_facts(run, "Before", run.first_scores)
    return facts | score_facts(run, "After", run.final_scores)


def score_facts(run: Run, title: str, scores: list[Score] | None) -> dict[str, str]:
    """Labelled lines for each learner's score and rating."""
    facts = {}
    for side, score in zip(run.sides, scores or (), strict=False):
        label = f"{title} as {side}" if side else title
        facts[f"{label}, {run.opposition}" if run.opposition else label] = str(score)
        if score.rating is not None:
            facts[f"{label}, rating"] = f"{score.rating:z.0f} Elo above random play"
    return facts


class _RunRecord(Record):
    game: dict[str, Any]
    teams: dict[str, list[str]] | None = None
    settings: Settings
    digests: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    history: list[Checkpoint]

    @model_validator(mode="after")
    def _check(self) -> Self:
        needed = {
            "seed",
            "copies",
            "shared",
            "steps",
            "n_steps",
            "learning_rate",
            "gamma",
            "ent_coef",
        }
        if lacking := sorted(needed - self.settings.model_fields_set - self.settings.ppo.keys()):
            raise ValueError(f"'settings' lacks {lacking[0]!r}")
        if any(before.steps > after.steps for before, after in pairwise(self.history)):
            raise ValueError("the 'steps' in 'history' must count up from 0")
        lengths = {
            len(part)
            for one in self.history
            for part in (one.returns, one.scores, one.full_scores, one.logs)
            if part is not None
        }
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("'history' must have one return and one score for each learner")
        return self


_FORMAT = Format("zoo_bridge run", 3, _RunRecord, upgrade.RUN)


def read_run(folder: Path) -> Run:
    """The run in a folder, also one that has no checkpoint yet."""
    path = folder / RECORDS["run"]
    stored = _FORMAT.read(path)
    recipe = GameRecipe.from_json(stored.game, str(path))
    teams = {side: tuple(agents) for side, agents in (stored.teams or {}).items()} or None
    return Run(folder, recipe, stored.settings, stored.history, stored.notes, stored.digests, teams)
