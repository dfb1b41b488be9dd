"""Plays given pairings of policies to the end, on the bare game and wholly on the device."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import any_copy, select, strongly_typed
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    OpponentError,
    whole_number,
)
from zoo_bridge.core.node import PyTree
from zoo_bridge.runner.seeding import key_at, stream
from zoo_bridge.selfplay.bank import Bank
from zoo_bridge.selfplay.entry import Entry
from zoo_bridge.selfplay.groups import Question, doubled_until
from zoo_bridge.selfplay.outcome import side_returns
from zoo_bridge.selfplay.role import Role, first_shapes, unstacked
from zoo_bridge.selfplay.sides import Members, TeamsLike, agent_rows, checked_teams, require_bare
from zoo_bridge.selfplay.snapshots import frozen_policy
from zoo_bridge.tuning import tuned_jit, vectorized

_MOST_AT_ONCE = 1024


class Matches(NamedTuple):
    """The results of `play_matches`, with a row for each game."""

    returns: np.ndarray  # [games, sides]: the mean of a side's agents' raw returns
    lengths: np.ndarray  # [games], in steps of the game


def play_matches(
    game: Env,
    lineups: Sequence[Mapping[str, Any]],
    pairings: ArrayLike,
    *,
    seed: int = 0,
    teams: TeamsLike | None = None,
    max_steps: int = 100_000,
) -> Matches:
    """Play one whole episode for each row of `pairings`.

    Args:
        game: The bare game.
        lineups: For each side in the order of `teams`, its policies by id.
        pairings: int `[games, sides]`: which of its lineup's policies plays each side.
        seed: With its row's index, it decides each game's chance.
        teams: The sides. Default: the game's own.
        max_steps: A game that lasts longer is an error, never a shortened result.
    """
    require_bare(game, "Pass the game without OpponentWrapper")
    game = game.plain().refreshed()
    members = tuple(checked_teams(game, teams).values())
    first = first_shapes(game)[1]
    if first.raw_reward.ndim != 1:
        raise IncompatibleError(f"{game.name} has several objectives, so it has no one return.")
    pairings = np.asarray(pairings)
    sizes = [len(lineup) for lineup in lineups]
    shaped = (
        pairings.ndim == 2 and pairings.size and pairings.shape[1] == len(sizes) == len(members)
    )
    if not (
        shaped and pairings.dtype.kind in "iu" and ((pairings >= 0) & (pairings < sizes)).all()
    ):
        raise InvalidArgumentError(
            f"play_matches needs a lineup for each of the {len(members)} sides and, for each "
            f"game, an index into each. Given: lineups of {sizes}, pairings of {pairings.shape}."
        )
    banks = [
        _bank(Role.of(game, agents, first, "Split that side with teams="), lineup)
        for agents, lineup in zip(members, lineups, strict=True)
    ]
    origin = stream(whole_number("seed", seed, minimum=0))
    limit = np.int32(whole_number("max_steps", max_steps, maximum=2**31 - 1))
    size = min(_MOST_AT_ONCE, doubled_until(64, len(pairings)))
    parts = []
    for start in range(0, len(pairings), size):
        part = pairings[start : start + size].astype(np.int32)
        # The last game stands in the spare rows too, so they cannot fail where it does not.
        rows = np.minimum(np.arange(size), len(part) - 1)
        positions = origin + np.stack([start + rows, 0 * rows], axis=1).astype(np.uint32)
        played = _compiled()(game, banks, members, part[rows], positions, limit)
        returns, lengths, done, failed = (np.asarray(column)[: len(part)] for column in played)
        for row, side in np.argwhere(failed):
            raise banks[side].failure(int(part[row, side]))
        for row in np.flatnonzero(~done):
            names = [bank.name(int(serial)) for bank, serial in zip(banks, part[row], strict=True)]
            raise OpponentError(
                f"A game of {game.name} between {names} was not over after {max_steps} steps. "
                "Limit the game with TimeLimit, or raise max_steps."
            )
        parts.append((returns, lengths))
    return Matches(*map(np.concatenate, zip(*parts, strict=True)))


def _bank(role: Role, lineup: Mapping[str, Any]) -> Bank:
    entries = [
        Entry(name, frozen_policy(policy).fitted(role.observation_space, role.action_space), serial)
        for serial, (name, policy) in enumerate(lineup.items())
    ]
    return Bank(role, entries)


@functools.cache
def _compiled() -> Any:
    return tuned_jit(_play_all, static_argnums=2)


def _play_all(
    game: Env, banks: list[Bank], members: Members, pairings: Array, positions: Array, limit: Array
) -> PyTree:
    play = jax.vmap(functools.partial(_play_one, game, banks, members, limit))
    return vectorized(play, len(pairings))(pairings, positions)


class _Progress(NamedTuple):
    state: PyTree
    last: TimeStep
    memories: list[PyTree]
    returns: Array
    length: Array
    failed: Array  # [sides]


def _play_one(
    game: Env, banks: list[Bank], members: Members, limit: Array, serials: Array, position: Array
) -> PyTree:
    def running(now: _Progress) -> Array:
        return ~now.last.done & ~now.failed.any() & (now.length < limit)

    def move(now: _Progress) -> _Progress:
        key = key_at(position.at[1].add(now.length.astype(jnp.uint32) + 1))
        keys = jax.random.split(key, len(game.agents) + 1)
        actions, answers = {}, []
        for side, (bank, agents) in enumerate(zip(banks, members, strict=True)):
            rows = agent_rows(game, agents)
            due = now.last.to_move[rows] & running(now)
            question = Question(*bank.role.seen_by(agents, now.last), keys[rows], due)
            answers.append(bank.answer(serials[side], now.memories[side], question))
            actions.update(unstacked(agents, answers[-1].action))
        state, last = strongly_typed(game.step(now.state, actions, keys[-1]))
        memories, _, failed = zip(*answers, strict=True)
        returns = now.returns + last.raw_reward
        after = _Progress(state, last, list(memories), returns, now.length + 1, jnp.stack(failed))
        return select(running(now), after, now)

    state, first = strongly_typed(game.reset(key_at(position)))
    memories = list(map(Bank.initial_memory, banks, serials, map(len, members)))
    returns, failed = jnp.zeros_like(first.raw_reward), jnp.zeros(len(members), bool)
    start = _Progress(state, first, memories, returns, jnp.int32(0), failed)
    end = jax.lax.while_loop(lambda now: any_copy(running(now)), move, start)
    teams = {agents[0]: agents for agents in members}
    return side_returns(game, teams, end.returns), end.length, end.last.done, end.failed
