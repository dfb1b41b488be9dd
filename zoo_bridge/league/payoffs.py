"""Measures how every policy fares against every other, or beside it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidArgumentError, UnsupportedError, whole_number
from zoo_bridge.core.seeds import derived_seed
from zoo_bridge.league.exact import game_tree, seat_of
from zoo_bridge.league.meta_game import GameLike, MetaGame, PoolLike, thinned
from zoo_bridge.league.table import (
    ARRAYS,
    MAX_TABLE_POLICIES,
    CrossPlay,
    PayoffTable,
    StoredTable,
    attach,
    attached,
)
from zoo_bridge.policies import Policy
from zoo_bridge.pools import Population
from zoo_bridge.pools.teams import Teams, TeamsLike, first_shapes, plain_game
from zoo_bridge.selfplay.matches import MAX_EPISODES, play_matches
from zoo_bridge.selfplay.outcome import WIN_FLAG, win_flag
from zoo_bridge.storage.signature import fingerprint
from zoo_bridge.training.executors import Executor, InProcess

_TILE = 16  # policies on each side of a block, so that blocks share compiled code
_GAMES_IN_A_BLOCK = 2**16

Arrays = dict[str, np.ndarray]


def payoff_table(
    game: GameLike,
    pool: PoolLike,
    episodes: int = 1000,
    seed: int = 0,
    *,
    exact: bool = False,
    teams: TeamsLike | None = None,
    executor: Executor | None = None,
    max_steps: int = 100_000,
) -> PayoffTable:
    """Play every pair on the device. The table is kept, and saved, with the rows' population.

    A later call with the same game, `episodes` and `seed` plays only the pairs that are new.

    Args:
        game: The bare game, with two sides.
        pool: A `Population` that plays both sides, or `{side: population}`.
        episodes: Games for each pair. With one population, an odd number is rounded up.
        seed: Decides all chance.
        exact: Compute expectations on the game tree instead; see `nash_conv` for what that needs.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        executor: Where blocks of pairs are played. The result does not depend on it.
        max_steps: A longer game is an error.

    Returns:
        The table, whose arrays are `[rows, columns]`.

    Raises:
        IncompatibleError: A population is for other spaces or another side.
        InvalidArgumentError: A population is empty or too large, or a count is out of range.
        UnsupportedError: There are not two sides, or `exact` is not possible.

    Examples:
        >>> from zoo_bridge.policies import RandomPolicy
        >>> players = {"player_0": RandomPolicy(), "player_1": RandomPolicy()}
        >>> table = payoff_table("zoo/kuhn_poker", players, exact=True)
        >>> table.mean.round(3)
        array([[0.125]])
    """
    meta_game = MetaGame.of(game, pool, teams)
    rows, columns = meta_game.two_pools()
    episodes = whole_number("episodes", episodes, maximum=MAX_EPISODES)
    seed = whole_number("seed", seed, minimum=0)
    max_steps = whole_number("max_steps", max_steps, maximum=2**31 - 1)
    if max(len(rows), len(columns)) > MAX_TABLE_POLICIES:
        raise InvalidArgumentError(
            f"A table takes {MAX_TABLE_POLICIES} policies a side, not {len(rows)} and "
            f"{len(columns)}."
        )
    row_uids, column_uids = ([side.entry(name).uid for name in side] for side in (rows, columns))
    measured = {
        "game": fingerprint(meta_game.game),
        "teams": [list(agents) for agents in meta_game.teams.values()],
        "both_seats": meta_game.shared,
        "episodes": None if exact else episodes,
        "seed": None if exact else seed,
    }
    if win_flag(meta_game.game, first_shapes(meta_game.game)[1]) is not None:
        measured["outcome"] = WIN_FLAG  # so that scores which were stored by return are not kept
    shape, swings = (len(rows), len(columns)), np.zeros(2)
    arrays = {name: np.zeros(shape, int if name == "count" else float) for name in ARRAYS}
    if exact:
        arrays |= _exact_arrays(meta_game)
    else:
        known = attached(rows.attachments, "the pool")
        if known and known.measured == measured:
            _, ours, old_rows = np.intersect1d(row_uids, known.row_uids, return_indices=True)
            _, theirs, old = np.intersect1d(column_uids, known.column_uids, return_indices=True)
            for name, array in arrays.items():
                array[np.ix_(ours, theirs)] = getattr(known.table, name)[np.ix_(old_rows, old)]
            swings += known.table.swings
        blocks = list(_blocks(meta_game, arrays["count"] == 0, episodes, seed, max_steps))
        results = (executor or InProcess()).map(_play_block, [block for _, block in blocks])
        for (cells, _), (views, swing) in zip(blocks, results, strict=True):
            swings = np.maximum(swings, swing)
            for at, entries in zip((cells.T, cells.T[::-1]), views, strict=False):
                for name, values in entries.items():
                    arrays[name][tuple(at)] = values
    first, second = meta_game.teams
    sides = None if meta_game.shared else (first, second)
    table = PayoffTable(
        rows.ids,
        columns.ids,
        sides=sides,
        one_team=len(meta_game.game.teams) == 1,
        win_flag="outcome" in measured,
        swings=(float(swings[0]), float(swings[1])),
        **arrays,
    )
    attach(rows.attachments, StoredTable(table, row_uids, column_uids, measured))
    return table


def cross_play(
    game: GameLike,
    pool: Population,
    episodes: int = 200,
    seed: int = 0,
    *,
    most: int = 32,
    executor: Executor | None = None,
) -> CrossPlay:
    """Pair all the policies of a population as partners.

    The row policy plays the first half of the agents, rounded down, and the column policy the rest.

    Args:
        game: The bare game. Its agents are all on one team, and have the same spaces.
        pool: The policies, such as the last one of each seed. It is not changed.
        episodes: Games for each pair in each order.
        seed: Decides all chance.
        most: Of a larger population, so many policies are taken at even intervals.
        executor: Where blocks of pairs are played.

    Returns:
        The matrix, with self-play on its diagonal.

    Raises:
        IncompatibleError: The policies do not fit every agent.
        InvalidArgumentError: `pool` is not a `Population`, or a count is out of range.
        UnsupportedError: The game has one agent.

    Examples:
        >>> import zoo_bridge as zb
        >>> from zoo_bridge.policies import JaxPolicy
        >>> meeting = zb.make("zoo/matrix", payoffs=[[(1, 1), (0, 0)], [(0, 0), (1, 1)]])
        >>> pool = Population(meeting)
        >>> def go_to(place, observation, mask, key):
        ...     return place
        >>> pool.add("left", JaxPolicy(go_to, np.int32(0)))
        >>> pool.add("right", JaxPolicy(go_to, np.int32(1)))
        >>> result = cross_play(meeting, pool, episodes=10)
        >>> result.on_diagonal.value, result.off_diagonal.value
        (1.0, 0.0)
    """
    game = plain_game(game)
    if not isinstance(pool, Population):
        raise InvalidArgumentError(f"cross_play takes a Population, not {pool!r}.")
    if len(game.agents) < 2:
        raise UnsupportedError(f"{game.name} has one agent, so it has no seat for a partner.")
    half = len(game.agents) // 2
    teams = {
        " and ".join(agents) if len(agents) < 3 else f"{agents[0]} to {agents[-1]}": agents
        for agents in (game.agents[:half], game.agents[half:])
    }
    players = dict.fromkeys(teams, thinned(pool, game, None, teams, most))
    table = payoff_table(game, players, episodes, seed, teams=teams, executor=executor)
    left_out = (name for name in pool if name not in table.row_ids)
    return CrossPlay(table, teams, (*left_out, *pool.lost))


class _Block(NamedTuple):
    """Some cells of a table, as one task for an executor.

    `pairs` is `[cells, 2]`, and indexes the two lineups. With `both_seats`, those are the same.
    """

    game: Env
    teams: Teams
    lineups: tuple[dict[str, Policy], dict[str, Policy]]
    pairs: np.ndarray
    both_seats: bool
    episodes: int
    seed: int
    max_steps: int


def _play_block(block: _Block) -> tuple[list[Arrays], np.ndarray]:
    """The entries of its cells, with `both_seats` also of their mirror images; and the swings."""
    seatings = [block.pairs, block.pairs[:, ::-1]] if block.both_seats else [block.pairs]
    each = -(-block.episodes // len(seatings))
    played = play_matches(
        block.game,
        block.lineups,
        np.concatenate(seatings).repeat(each, axis=0),
        seed=block.seed,
        teams=block.teams,
        max_steps=block.max_steps,
    )
    results = np.stack([played.returns, played.outcomes]).astype(float)
    results = results.reshape(2, len(seatings), len(block.pairs), each, 2)
    if block.both_seats:
        results[:, 1] = results[:, 1, ..., ::-1].copy()
        # A policy that meets itself gets both results.
        itself = block.pairs[:, 0] == block.pairs[:, 1]
        results[:, :, itself] = results[:, :, itself].mean(axis=-1, keepdims=True)
    returns, outcomes = results
    games = len(seatings) * each
    # The seats are not drawn, so a difference between them is no part of the error.
    variances = returns.var(axis=2, ddof=1) if each > 1 else np.full_like(returns[:, :, 0], np.inf)
    errors = np.sqrt(variances.mean(axis=0) / games)
    means = returns.mean(axis=(0, 2))
    swings = np.abs(returns - means[:, None]).max(axis=(0, 1, 2))
    score = _first_score(outcomes).mean((0, 2))
    views = [
        {
            "mean": means[:, own],
            "column_mean": means[:, 1 - own],
            "standard_error": errors[:, own],
            "column_standard_error": errors[:, 1 - own],
            "score": 1 - score if own else score,
            "count": np.asarray(games),
        }
        for own in range(len(seatings))
    ]
    return views, swings.max() if block.both_seats else swings


def _first_score(outcomes: np.ndarray) -> np.ndarray:
    """1, 0.5 or 0 as the first of two sides' outcomes is better, the same or worse."""
    return (np.sign(outcomes[..., 0] - outcomes[..., 1]) + 1) / 2


def _blocks(
    meta_game: MetaGame, missing: np.ndarray, episodes: int, seed: int, max_steps: int
) -> Iterator[tuple[np.ndarray, _Block]]:
    """The missing cells in groups, each with the task that plays it."""
    pools, shared = meta_game.two_pools(), meta_game.shared
    cells = np.argwhere(np.triu(missing) if shared else missing)
    at_once = max(1, _GAMES_IN_A_BLOCK // episodes)
    for tile in np.unique(cells // _TILE, axis=0):
        inside = cells[(cells // _TILE == tile).all(axis=1)]
        members = [np.unique(inside if shared else inside[:, side]) for side in (0, 1)]
        first, second = (
            {pool.ids[index]: pool[pool.ids[index]] for index in indices}
            for pool, indices in zip(pools, members, strict=True)
        )
        for part in np.split(inside, range(at_once, len(inside), at_once)):
            pairs = np.column_stack([members[side].searchsorted(part[:, side]) for side in (0, 1)])
            own_seed = derived_seed(seed, pools[0].ids[part[0, 0]], pools[1].ids[part[0, 1]])
            settings = shared, episodes, own_seed, max_steps
            yield part, _Block(meta_game.game, meta_game.teams, (first, second), pairs, *settings)


def _exact_arrays(meta_game: MetaGame) -> Arrays:
    tree = game_tree(meta_game.game)
    seats = [seat_of(meta_game.game, meta_game.teams, side) for side in meta_game.teams]
    plans = {
        seat: np.stack([tree.plan(seat, pool[name], name) for name in pool])
        for seat, pool in zip(seats, meta_game.two_pools(), strict=True)
    }
    returns = tree.terminals.returns[:, seats]
    mean, column_mean, score = (
        tree.expectation(values, plans[0], plans[1]).transpose(seats)
        for values in (*returns.T, _first_score(tree.terminals.outcomes[:, seats]))
    )
    if meta_game.shared:
        mean = (mean + column_mean.T) / 2
        column_mean, score = mean.T.copy(), (score + 1 - score.T) / 2
    return {"mean": mean, "column_mean": column_mean, "score": score.clip(0, 1)}
