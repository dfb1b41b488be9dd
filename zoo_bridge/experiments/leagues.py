"""`league.json`, which lists the policies that count in a league's pools, and its history."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from zoo_bridge.core.errors import StorageError
from zoo_bridge.experiments.folder import RECORDS
from zoo_bridge.experiments.settings import MAX_LEAGUE_POLICIES
from zoo_bridge.pools import GameRecipe, normalized
from zoo_bridge.storage.documents import Format, is_rounded_distribution
from zoo_bridge.storage.records import Record

_Names = Annotated[list[str], Field(min_length=1)]


def _as_tuple(values: object) -> object:
    return tuple(values) if isinstance(values, list) else values


class Iteration(Record):
    """The league after one round of responses. Iteration 0 is the league as it began.

    Attributes:
        mixtures: For each population, its meta-strategy: the probabilities above 0, by id.
        value: The rows' expected return against the columns under those mixtures.
        nash_conv: Exact, where the game can be enumerated and the policies give probabilities.
        lower_bound: On NashConv: what the next iteration's responses gain, by the payoff table.
        seconds: How long the iteration took, without compiling.
    """

    mixtures: Annotated[tuple[dict[str, float], ...], BeforeValidator(_as_tuple)]
    value: float
    nash_conv: float | None = None
    lower_bound: float | None = None
    seconds: float

    @model_validator(mode="after")
    def _check_probabilities(self) -> Self:
        if not all(is_rounded_distribution(mixture.values()) for mixture in self.mixtures):
            raise ValueError("each of the 'mixtures' must have probabilities that sum to 1")
        return self


class _SettingsRecord(Record):
    game: str
    sides: _Names
    teams: list[_Names]
    shared: bool
    oracle: str
    solver: str
    seed: int
    episodes: int | None = None
    oracle_settings: dict[str, Any] | None = None  # since version 2

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        if not len(set(self.sides)) == len(self.sides) == len(self.teams):
            raise ValueError("'sides' must name each side once, and 'teams' their agents")
        return self


class LeagueRecord(Record):
    """The fields of `league.json`, which `League` describes."""

    settings: _SettingsRecord
    meta_data: dict[str, Any] = Field(default_factory=dict)
    policies: list[Annotated[_Names, Field(max_length=MAX_LEAGUE_POLICIES)]]
    history: Annotated[list[Iteration], Field(max_length=MAX_LEAGUE_POLICIES)]

    @model_validator(mode="after")
    def _check_ids(self) -> Self:
        listed = list(map(set, self.policies))
        if self.history and len(listed) != (1 if self.settings.shared else 2):
            raise ValueError("'policies' must list the ids of each population")
        if list(map(len, listed)) != list(map(len, self.policies)):
            raise ValueError("'policies' lists an id more than once")
        for number, iteration in enumerate(self.history):
            if len(iteration.mixtures) != len(listed):
                raise ValueError(f"history[{number}] must have a mixture for each population")
            for mixture, ids in zip(iteration.mixtures, listed, strict=True):
                if unlisted := sorted(mixture.keys() - ids):
                    raise ValueError(
                        f"history[{number}] names {unlisted[0][:80]!r}, which 'policies' does not "
                        "list. An id must be spelled alike in both"
                    )
        return self

    @property
    def iterations(self) -> list[Iteration]:
        """With each mixture in the order of its population, and scaled to sum to 1."""

        def scaled(shares: dict[str, float], ids: list[str]) -> dict[str, float]:
            names = [name for name in ids if name in shares]
            return dict(zip(names, normalized([shares[one] for one in names]) or (), strict=True))

        return [
            one.model_copy(update={"mixtures": tuple(map(scaled, one.mixtures, self.policies))})
            for one in self.history
        ]

    def recipe(self, of_its_pools: GameRecipe | None, folder: Path) -> GameRecipe | None:
        """The league's game. In version 1, only a league from the command line has one."""
        if of_its_pools is None and {"command", "game"} <= self.meta_data.keys():
            return GameRecipe.from_json(self.meta_data.get("game"), f"{folder}, meta_data")
        return of_its_pools


LEAGUE_FORMAT = Format("zoo_bridge league", 2, LeagueRecord)


def read_league(folder: Path) -> LeagueRecord:
    """The record of a league that has finished an iteration."""
    stored = LEAGUE_FORMAT.read(folder / RECORDS["league"])
    if not stored.history:
        raise StorageError(f"The league in {folder} was stopped before its first iteration.")
    return stored
