"""A league's results, and the folder that stores them.

Pools only grow, and they are saved before `league.json`, which lists the policies that count. So
that file's one atomic move commits an iteration, and whatever a crash left beyond it is ignored.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from zoo_bridge.core import Env
from zoo_bridge.core.errors import StorageError
from zoo_bridge.experiments import Populations
from zoo_bridge.experiments.folder import RECORDS, ExperimentFolder, pool_files
from zoo_bridge.experiments.leagues import LEAGUE_FORMAT, Iteration, read_league
from zoo_bridge.league.meta_game import pools_in, set_mixture
from zoo_bridge.league.table import PayoffTable, attached, restricted
from zoo_bridge.pools import (
    MANIFEST,
    DamagedPoolError,
    Folder,
    GameRecipe,
    PolicySource,
    Population,
    read_manifest,
)
from zoo_bridge.pools.teams import Teams
from zoo_bridge.storage.files import as_folder

POOL_FOLDERS = ("pool_0", "pool_1")
_REMEDY = "Its results still open. Resuming the league finds a lost response again."

Tags = dict[str, dict[str, Any]]


@dataclasses.dataclass(eq=False, repr=False)
class League:
    """What `psro` has found so far.

    Attributes:
        settings: `game` (its name), `teams` (each side's agents), `sides`, `shared`, `oracle`,
            `solver`, `episodes` (None for exact payoffs) and `seed`. With an `SB3Oracle`, also
            `oracle_settings`.
        meta_data: The caller's own JSON.
        history: Every iteration, from 0.
        table: The payoffs of all the policies so far.
        tags: For each population, its policies' tags by id.
        recipe: The game's id, options and wrappers, as in `Population`.
    """

    settings: dict[str, Any]
    meta_data: dict[str, Any]
    history: list[Iteration]
    table: PayoffTable
    tags: list[Tags]
    _pools: Populations | Callable[[], Populations]
    recipe: GameRecipe | None = None

    @cached_property
    def populations(self) -> Populations:
        """The one population, or `{side: population}`, with the last iteration's mixtures.

        Raises:
            StorageError: A loaded league lacks a policy's weights.
        """
        return self._pools() if callable(self._pools) else self._pools

    @property
    def teams(self) -> dict[str, list[str]]:
        """Each side's agents."""
        return dict(zip(self.settings["sides"], self.settings["teams"], strict=True))

    @classmethod
    def of(
        cls,
        populations: Populations,
        table: PayoffTable,
        history: list[Iteration],
        settings: dict[str, Any],
        meta_data: Mapping[str, Any] | None = None,
    ) -> Self:
        """A league in memory, with the tags and the recipe of its populations.

        Args:
            populations: One population for both sides, or `{side: population}`.
            table: Their payoffs.
            history: Every iteration, from 0.
            settings: As in the attribute.
            meta_data: The caller's own JSON, which is copied.
        """
        tags, recipe = tags_of(populations), pools_in(populations)[0].recipe
        return cls(settings, dict(meta_data or {}), history, table, tags, populations, recipe)

    @classmethod
    def load(cls, folder: Folder, policies: PolicySource | None = None) -> Self:
        """Open a league at its last finished iteration, also while it runs.

        Args:
            folder: Where `psro` saved it.
            policies: As in `Population.load`.

        Returns:
            The league. Its weights are read when `populations` is first used.

        Raises:
            StorageError: The folder has no finished iteration, or a file is damaged or too new.
        """
        path = as_folder(folder)
        stored = read_league(path)
        ids, history = stored.policies, stored.iterations
        manifests = [read_manifest(path / name) for name in POOL_FOLDERS[: len(ids)]]
        table = _read_table(manifests[0].attachments, path / POOL_FOLDERS[0] / MANIFEST, ids)
        if table.sides != (None if stored.settings.shared else tuple(stored.settings.sides)):
            raise StorageError(f"The payoff table in {path} is not this league's.")
        settings = dict(stored.settings)
        if stored.settings.oracle_settings is None:
            del settings["oracle_settings"]
        tags = [{entry.id: dict(entry.tags) for entry in pool.policies} for pool in manifests]
        pools = partial(_read_pools, path, table.sides, ids, history[-1], policies)
        recipe = stored.recipe(manifests[0].recipe, path)
        return cls(settings, stored.meta_data, history, table, tags, pools, recipe)

    def __repr__(self) -> str:
        return f"<League on {self.settings.get('game')} after {len(self.history) - 1} iterations>"


def tags_of(populations: Populations) -> list[Tags]:
    """For each population, its policies' tags by id."""
    return [{name: dict(pool.entry(name).tags) for name in pool} for pool in pools_in(populations)]


def game_settings(game: Env, teams: Teams, shared: bool) -> dict[str, Any]:
    """The part of `League.settings` that says who plays what."""
    members = [list(agents) for agents in teams.values()]
    return {"game": game.name, "sides": list(teams), "teams": members, "shared": shared}


def holds_league(folder: Path) -> bool:
    """Whether the folder has a league with a finished iteration."""
    path = folder / RECORDS["league"]
    return os.path.lexists(path) and bool(LEAGUE_FORMAT.read(path).history)


def league_files(shared: bool) -> list[str]:
    """What a league writes beside its record and its config, as `OwnedFiles` names it."""
    return [name for pool in POOL_FOLDERS[: 2 - shared] for name in pool_files(pool)]


def begin_league(league: League, folder: Path) -> None:
    """Make the folder that of a league which has not begun, before any pool is saved in it."""
    record = LEAGUE_FORMAT.encode({**_fields(league), "policies": [], "history": []})
    ExperimentFolder(folder, "league").begin(record)


def save_league(league: League, folder: Path, mended: bool = False) -> None:
    """Save the pools, and then commit the iteration. `mended` pools replace the stored ones."""
    record = LEAGUE_FORMAT.encode(_fields(league))  # first, since it may refuse the meta_data
    files = ExperimentFolder(folder, "league")
    with files.writing(*league_files(league.settings["shared"])):
        for name, pool in zip(POOL_FOLDERS, pools_in(league.populations), strict=False):
            pool.save(folder / name, overwrite=mended)
        files.commit(record)


def _fields(league: League) -> dict[str, Any]:
    return {
        "settings": league.settings,
        "meta_data": league.meta_data,
        "policies": [pool.ids for pool in pools_in(league.populations)],
        "history": [iteration.model_dump() for iteration in league.history],
    }


def _read_table(attachments: Mapping[str, Any], path: Path, ids: list[list[str]]) -> PayoffTable:
    stored, row_ids, column_ids = attached(attachments, str(path)), ids[0], ids[-1]
    if not (
        stored
        and set(row_ids) <= set(stored.table.row_ids)
        and set(column_ids) <= set(stored.table.column_ids)
    ):
        raise StorageError(f"{path} lacks the payoffs of some policies that the league lists.")
    return restricted(stored.table, row_ids, column_ids)


def _read_pools(
    folder: Path,
    sides: tuple[str, str] | None,
    listed: list[list[str]],
    last: Iteration,
    policies: PolicySource | None,
) -> Populations:
    pools = [
        _read_pool(folder / name, ids, mixture, policies)
        for name, ids, mixture in zip(POOL_FOLDERS, listed, last.mixtures, strict=False)
    ]
    return dict(zip(sides, pools, strict=True)) if sides else pools[0]


def _read_pool(
    folder: Path, ids: list[str], mixture: Mapping[str, float], policies: PolicySource | None
) -> Population:
    try:
        pool = Population.load(folder, policies=policies)
    except DamagedPoolError as error:
        raise StorageError(f"{error.report}\n{_REMEDY}") from error
    if lost := [name for name in ids if name not in pool]:
        raise StorageError(f"{folder} lacks the league's policies {lost}. {_REMEDY}")
    for name in set(pool) - set(ids):
        pool.remove(name)
    set_mixture(pool, mixture)
    return pool
