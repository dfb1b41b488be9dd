"""Whole episodes between given policies, with no learner, on the device."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import Env, State, WrapperState
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    OpponentError,
    whole_number,
)
from zoo_bridge.core.seeds import Stream, key_at
from zoo_bridge.core.sessions import is_pure, session_of
from zoo_bridge.policies import Policy, as_policy
from zoo_bridge.pools import Entry
from zoo_bridge.pools.entries import require_finite
from zoo_bridge.pools.teams import (
    Members,
    Role,
    TeamsLike,
    checked_teams,
    first_shapes,
    require_bare,
)
from zoo_bridge.runner.views import Values
from zoo_bridge.selfplay.opponents.groups import EntryRegistry, doubled_until
from zoo_bridge.selfplay.opponents.policy_stack import PolicyStack
from zoo_bridge.selfplay.opponents.seating import Seating
from zoo_bridge.selfplay.opponents.turns import Fault, GameLoop
from zoo_bridge.selfplay.outcome import not_finite, side_metrics, side_outcomes, side_returns
from zoo_bridge.tuning import tuned_jit, vectorized
from zoo_bridge.wrappers.records import wrappers_in_play

MAX_EPISODES = 10**7
_BATCH_SIZE = 1024
_PYTHON_BATCH_SIZE = 64  # each is an instance to build, and they step one after another
# A registry is part of the compiled program, so all calls share one, each with serials of its own.
_REGISTRY = EntryRegistry()
_SERIALS = itertools.count()


class Matches(NamedTuple):
    """The results of `play_matches`, with a row for each game."""

    returns: np.ndarray  # [games, sides]: the mean of a side's agents' raw returns
    lengths: np.ndarray  # [games], in steps of the game
    outcomes: np.ndarray  # [games, sides], as `side_outcomes` gives them
    metrics: dict[str, np.ndarray]  # each [games, sides], as `side_metrics` gives them


def play_matches(
    game: Env,
    lineups: Sequence[Mapping[str, object]],
    pairings: ArrayLike,
    *,
    seed: int = 0,
    teams: TeamsLike | None = None,
    max_steps: int = 100_000,
    subjects: Mapping[str, str] | None = None,
    batch_size: int | None = None,
) -> Matches:
    """Play one whole episode for each row of `pairings`.

    Args:
        game: The bare game.
        lineups: For each side in the order of `teams`, its policies by id.
        pairings: int `[games, sides]`: which of its lineup's policies plays each side.
        seed: With its row's index, it decides each game's chance.
        teams: The sides. Default: the game's own.
        max_steps: A game that lasts longer is an error, never a shortened result. So is one
            that pays NaN or infinity.
        subjects: By id, what errors call a policy, where that is not "the policy 'id'".
        batch_size: As in `evaluate`.
    """
    require_bare(game, "Pass the game without OpponentWrapper")
    game = game.plain().refreshed()
    teams = checked_teams(game, teams)
    if first_shapes(game)[1].raw_reward.ndim != 1:
        raise IncompatibleError(f"{game.name} has several objectives, so it has no one return.")
    pairings = np.asarray(pairings)
    sizes = [len(lineup) for lineup in lineups]
    shaped = pairings.ndim == 2 and pairings.size and pairings.shape[1] == len(sizes) == len(teams)
    if not (
        shaped and pairings.dtype.kind in "iu" and ((pairings >= 0) & (pairings < sizes)).all()
    ):
        raise InvalidArgumentError(
            f"play_matches needs a lineup for each of the {len(teams)} sides and, for each "
            f"game, an index into each. Given: lineups of {sizes}, pairings of {pairings.shape}."
        )
    members, subjects = tuple(teams.values()), subjects or {}
    stacks = _stacks(game, members, lineups, subjects)
    serials = [np.sort([entry.serial for entry in stack.entries]) for stack in stacks]
    players = np.column_stack(list(map(np.take, serials, pairings.T))).astype(np.int32)
    origin = Stream.MATCHES.origin(seed)
    limit = np.int32(whole_number("max_steps", max_steps, maximum=2**31 - 1))
    play, parts = _compiled(jax.tree.structure((game, stacks)), members), []
    size = min(_BATCH_SIZE if is_pure(game) else _PYTHON_BATCH_SIZE, doubled_until(1, len(players)))
    size = size if batch_size is None else whole_number("batch_size", batch_size, 1, MAX_EPISODES)
    with contextlib.closing(session_of(game)) as session:
        for start in range(0, len(players), size):
            rows = start + np.arange(size)
            wanted = rows < len(players)  # the last batch is filled up with games that never move
            positions = origin + np.stack([rows, 0 * rows], axis=1).astype(np.uint32)
            lineup = players.take(rows, 0, mode="clip")
            with session.starting():
                ends = _rows(play(game, stacks, limit, lineup, positions, wanted), wanted)
            if (failed := (ends.fault != Fault.NONE) | ~np.isfinite(ends.returns).all(1)).any():
                end = _rows(ends, row := failed.argmax())
                raise _error(game, stacks, players[start + row], start + int(row), end, subjects)
            parts.append(Matches(ends.returns, ends.length, ends.outcomes, ends.metrics))
    return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)


def replay_states(
    game: Env, members: Members, policies: Sequence[Policy], seed: int, max_steps: int
) -> Iterator[State]:
    """The game's state at the start and after each step of one episode, with a policy a side."""
    lineups = [{agents[0]: policy} for agents, policy in zip(members, policies, strict=True)]
    stacks, origin = _stacks(game, members, lineups, {}), Stream.REPLAY.origin(seed)
    players = np.array([stack.entries[0].serial for stack in stacks], np.int32)
    with contextlib.closing(session_of(game)) as session:
        session.renders = True
        with session.starting():
            state = jax.block_until_ready(_first_state(game, stacks, members, players, origin))
        yield state.inner
        for step in range(1, max_steps + 1):
            if np.asarray(state.own.timestep.done):
                return
            state = _next_state(
                game, stacks, members, state, origin + np.array([0, step], np.uint32)
            )
            if (fault := int(state.own.fault)) != Fault.NONE:
                session.raise_error()
                end = _End(np.asarray(state.own.returns), step, None, {}, fault)
                raise _error(game, stacks, players, 0, end, {})
            yield state.inner


class _End(NamedTuple):
    """How a game ended, or why it was stopped."""

    returns: Values
    length: Values
    outcomes: Values
    metrics: dict[str, Values]
    fault: Values


def _rows(ends: _End, rows: np.ndarray | np.integer) -> _End:
    return jax.tree.map(lambda column: np.asarray(column)[rows], ends)


def _stacks(
    game: Env,
    members: Members,
    lineups: Sequence[Mapping[str, object]],
    subjects: Mapping[str, str],
) -> list[PolicyStack]:
    stacks, first, wrappers = [], first_shapes(game)[1], wrappers_in_play(game)
    for agents, lineup in zip(members, lineups, strict=True):
        role = Role.of(game, agents, first, "Split that side with teams=")
        spaces = role.observation_space, role.action_space
        entries = [
            Entry(name, as_policy(policy).fitted(*spaces), next(_SERIALS))
            for name, policy in lineup.items()
        ]
        stacks.append(PolicyStack(role, _REGISTRY).holding(entries))
        for entry in entries:
            subject = _subject(entry.id, subjects)
            entry.policy.trained_on.require_game(wrappers, role.masked, subject, repr(game))
            require_finite(entry.policy, role, subject)
    return stacks


def _loop(game: Env, stacks: list[PolicyStack], members: Members, limit: Array | int) -> GameLoop:
    teams = {agents[0]: agents for agents in members}
    return GameLoop(game, Seating.without_learner(teams), stacks, max_moves=limit - 1)


@functools.partial(jax.jit, static_argnums=2)
def _first_state(
    game: Env, stacks: list[PolicyStack], members: Members, players: Array, position: Array
) -> WrapperState:
    zero = jnp.int32(0)
    return _loop(game, stacks, members, 1).start(None, zero, zero, players, key_at(position))


@functools.partial(jax.jit, static_argnums=2)
def _next_state(
    game: Env, stacks: list[PolicyStack], members: Members, state: WrapperState, position: Array
) -> WrapperState:
    return _loop(game, stacks, members, 1).move(state, None, jnp.bool(True), key_at(position))


@functools.lru_cache(maxsize=16)
def _compiled(structure: object, members: Members) -> Callable[..., _End]:
    """A function for each kind of game and players, so that code which is not used is freed."""

    def play_all(game: Env, stacks: list[PolicyStack], limit: Array, *by_game: Array) -> _End:
        loop, zero = _loop(game, stacks, members, limit), jnp.int32(0)

        def play_one(players: Array, position: Array, wanted: Array) -> _End:
            state = loop.start(None, zero, zero, players, key_at(position))
            (_, episode), length = loop.play(state, None, wanted, key_at(position.at[1].add(1)))
            returns = side_returns(game, loop.seating.teams, episode.returns)
            outcomes = side_outcomes(game, loop.seating.teams, returns, episode.timestep)
            metrics = side_metrics(game, loop.seating.teams, episode.timestep)
            return _End(returns, length, outcomes, metrics, episode.fault)

        return vectorized(jax.vmap(play_one), len(by_game[0]))(*by_game)

    return tuned_jit(play_all)


def _error(
    game: Env,
    stacks: list[PolicyStack],
    players: np.ndarray,
    episode: int,
    end: _End,
    subjects: Mapping[str, str],
) -> BaseException:
    serials = players.tolist()
    names = [_subject(str(name), subjects) for name in map(PolicyStack.name, stacks, serials)]
    if end.fault >= Fault.POLICY_FAILED:
        side = end.fault - Fault.POLICY_FAILED
        subject = f"In {game.name}, {names[side]}"
        return stacks[side].failure(serials[side], subject, "Check its weights or its code.")
    if end.fault == Fault.TOO_MANY_MOVES:
        return OpponentError(
            f"A game of {game.name} with {' against '.join(names)} was not over after {end.length} "
            "steps. Limit the game with TimeLimit, or raise max_steps."
        )
    # A bad observation is found when a policy fails on it, one step after it was given.
    observed = end.fault == Fault.BAD_OBSERVATION
    where = f"in episode {episode} of {' against '.join(names)}, at step {end.length - observed}"
    return not_finite(game, "observation" if observed else "reward", where)


def _subject(policy_id: str, subjects: Mapping[str, str]) -> str:
    return subjects.get(policy_id, f"the policy {policy_id!r}")
