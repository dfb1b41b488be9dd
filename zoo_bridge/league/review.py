"""A league made from a population that grew without `psro`, so that it can be reported."""

import contextlib

import numpy as np

from zoo_bridge.core.errors import UnsupportedError, whole_number
from zoo_bridge.experiments import Populations
from zoo_bridge.league.exact.values import is_enumerable, nash_conv
from zoo_bridge.league.league import Iteration, League, game_settings
from zoo_bridge.league.meta_game import GameLike, MetaGame, PoolLike, pools_in, set_mixture, thinned
from zoo_bridge.league.payoffs import payoff_table
from zoo_bridge.league.solvers import solve
from zoo_bridge.league.table import PayoffTable
from zoo_bridge.pools.teams import TeamsLike
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.training.executors import Executor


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
    rows, seed = meta_game.two_pools()[0], whole_number("seed", seed, minimum=0)
    pools: Populations
    if meta_game.shared:
        pools = thinned(rows, game, None, teams, most)
    else:
        pools = {
            side: thinned(one, game, side, teams, most) for side, one in meta_game.pools.items()
        }
    table = None
    if is_enumerable(game, teams):
        with contextlib.suppress(UnsupportedError):  # a policy without probabilities
            table = payoff_table(game, pools, exact=True, teams=teams)
    table = table or payoff_table(game, pools, episodes, seed, teams=teams, executor=executor)
    history, length = [], max(table.mean.shape)
    for size in range(1, length + 1):
        row, column = _equilibrium_of_first(table, size)
        shares = table.by_id((row, column))[: len(pools_in(pools))]
        for one, mixture in zip(pools_in(pools), shares, strict=True):
            set_mixture(one, mixture)
        history.append(
            Iteration(
                mixtures=tuple({name: p for name, p in one.items() if p > 0} for one in shares),
                value=float(row @ table.mean @ column),
                nash_conv=nash_conv(game, pools, teams=teams) if table.exact else None,
                lower_bound=table.least_gain(shares) if size < length else None,
                seconds=0.0,
            )
        )
    taken = list(zip(meta_game.two_pools(), pools_in(pools), strict=False))
    settings = {
        **game_settings(game, teams, meta_game.shared),
        "oracle": None,
        "solver": "nash",
        "episodes": None if table.exact else episodes,
        "seed": seed,
        "left_out": [name for whole, ids in taken for name in whole if name not in ids],
        "lost": [name for whole, _ in taken for name in whole.lost],
    }
    return League.of(pools, table, history, settings)


def _equilibrium_of_first(table: PayoffTable, size: int) -> tuple[np.ndarray, np.ndarray]:
    lead = table.mean - table.column_mean
    row, column = (
        np.pad(mixture, (0, length - len(mixture)))
        for mixture, length in zip(solve(lead[:size, :size]), lead.shape, strict=True)
    )
    return row, column if table.sides else row
