"""A league's results, and the folder that stores them.

Pools only grow, and they are saved before `league.json`, which lists the policies that count. So
that file's one atomic move commits an iteration, and whatever a crash left beyond it is ignored.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.core.errors import StorageError, UnsupportedError, whole_number
from zoo_bridge.experiments.folder import RECORDS, ExperimentFolder, pool_files
from zoo_bridge.experiments.leagues import LEAGUE_FORMAT, Iteration, LeagueRecord, read_league
from zoo_bridge.experiments.run import Populations, as_populations, pools_in
from zoo_bridge.league.exact import is_enumerable, nash_conv
from zoo_bridge.league.meta_game import GameLike, MetaGame, PoolLike, set_mixture, thinned
from zoo_bridge.league.payoffs import payoff_table
from zoo_bridge.league.solvers import solve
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
from zoo_bridge.pools.teams import Teams, TeamsLike
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.storage.files import as_folder
from zoo_bridge.training.executors import Executor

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
        pools = partial(_read_pools, path, stored, policies)
        recipe = stored.recipe(manifests[0].recipe, path)
        return cls(settings, stored.meta_data, history, table, tags, pools, recipe)

    def __repr__(self) -> str:
        return f"<League on {self.settings.get('game')} after {len(self.history) - 1} iterations>"


def review(
    game: GameLike,
    pool: PoolLike,
    episodes: int = 200,
    seed: int = 0,
    *,
    most: int = 32,
    teams: TeamsLike | None = None,
    executor: Executor | None = None,
) -> League:
    """Measure a population's progress, as a league for the plots and the report.

    Iteration k is the Nash equilibrium of the oldest k + 1 policies, each side trying to lead the
    other in return. Its `lower_bound` is the table's `least_gain` against that.
    A report shows these only for a zero-sum game, since in no other is the lead what a side wants.

    Args:
        game: The bare game, with two sides.
        pool: A `Population` that plays both sides, or `{side: population}`. It is not changed.
        episodes: Games for each pair, unless the payoffs can be computed exactly.
        seed: Decides all chance.
        most: Of a larger population, so many policies are taken at even intervals.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        executor: Where blocks of pairs are played.

    Returns:
        A league in memory, with an iteration for each policy that was taken. Its
        `settings` list the others as `left_out`, and those that the pool has `lost`.

    Raises:
        IncompatibleError: A population is for other spaces or another side.
        UnsupportedError: There are not two sides.
    """
    meta_game = MetaGame.of(game, pool, teams)
    game, teams = meta_game.game, meta_game.teams
    episodes = whole_number("episodes", episodes, maximum=MAX_EPISODES)
    seed, given = whole_number("seed", seed, minimum=0), meta_game.two_pools()
    sides = [None] if meta_game.shared else list(teams)
    taken = [thinned(one, game, side, teams, most) for side, one in zip(sides, given, strict=False)]
    pools = as_populations(taken, teams)
    table = None
    if is_enumerable(game, teams):
        with contextlib.suppress(UnsupportedError):  # a policy without probabilities
            table = payoff_table(game, pools, exact=True, teams=teams)
    table = table or payoff_table(game, pools, episodes, seed, teams=teams, executor=executor)
    history, lead = [], table.mean - table.column_mean
    for size in range(1, max(lead.shape) + 1):
        oldest = zip(solve(lead[:size, :size]), lead.shape, strict=True)
        solution = [np.pad(mixture, (0, length - len(mixture))) for mixture, length in oldest]
        step = apply_solution(game, teams, pools, table, solution, table.exact)
        bound = table.least_gain(step.mixtures) if size < max(lead.shape) else None
        history.append(step.model_copy(update={"lower_bound": bound}))
    settings = {
        **game_settings(game, teams, meta_game.shared),
        "oracle": None,
        "solver": "nash",
        "episodes": None if table.exact else episodes,
        "seed": seed,
        "left_out": [
            id for whole, part in zip(given, taken, strict=False) for id in whole if id not in part
        ],
        "lost": [id for whole in given[: len(taken)] for id in whole.lost],
    }
    return League.of(pools, table, history, settings)


def apply_solution(
    game: Env,
    teams: Teams,
    populations: Populations,
    table: PayoffTable,
    solution: Sequence[np.ndarray],
    enumerable: bool,
) -> Iteration:
    """Give the populations these mixtures over the table's policies, and evaluate them."""
    row, column = solution[0], solution[1 if table.sides else 0]
    mixtures, exact = [], None
    for pool, shares in zip(pools_in(populations), table.by_id((row, column)), strict=False):
        set_mixture(pool, shares)
        mixtures.append({name: share for name, share in shares.items() if share > 0})
    if enumerable:
        with contextlib.suppress(UnsupportedError):  # a policy without probabilities
            exact = nash_conv(game, populations, teams=teams)
    value = float(row @ table.mean @ column)
    return Iteration(mixtures=tuple(mixtures), value=value, nash_conv=exact, seconds=0.0)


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


def _read_pools(folder: Path, stored: LeagueRecord, policies: PolicySource | None) -> Populations:
    pools = []
    for index, ids in enumerate(stored.policies):
        path = folder / POOL_FOLDERS[index]
        try:
            pools.append(pool := Population.load(path, policies=policies))
        except DamagedPoolError as error:
            raise StorageError(f"{error.report}\n{_REMEDY}") from error
        if lost := [name for name in ids if name not in pool]:
            raise StorageError(f"{path} lacks the league's policies {lost}. {_REMEDY}")
        for name in set(pool) - set(ids):
            pool.remove(name)
        set_mixture(pool, stored.iterations[-1].mixtures[index])
    return as_populations(pools, stored.settings.sides)
