"""The game loop: policies move until it is the learner's turn, or until the episode is over.

Training, evaluation, payoff tables and replays all play through it. It is written for one copy,
and runs under `vmap`.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, PyTree, State, TimeStep, WrapperState
from zoo_bridge.core.batching import repeat, select, strongly_typed, when
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.sessions import bare_state
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.core.wrapper import overrides
from zoo_bridge.pools.teams import Role, agent_rows, unstacked
from zoo_bridge.selfplay.opponents.groups import PolicyInput
from zoo_bridge.selfplay.opponents.policy_stack import PolicyStack
from zoo_bridge.selfplay.opponents.seating import Seating
from zoo_bridge.selfplay.outcome import (
    OutcomeRule,
    all_finite,
    compare_returns,
    side_outcomes,
    side_returns,
)

# How many episodes in a row may end before the learner's first move.
MAX_SKIPPED = 64


class Fault(enum.IntEnum):
    """Why an episode cannot go on. Compiled code cannot raise, so the host does it."""

    NONE = 0
    TOO_MANY_MOVES = 1
    TOO_MANY_SKIPPED = 2
    BAD_REWARD = 3
    BAD_OBSERVATION = 4
    BAD_OUTCOME = 5
    POLICY_FAILED = 6  # plus the index of its seat


@stored_as(
    *("copy", "rotation", "opponents", "hidden_states", "timestep"),
    *("unpaid_rewards", "returns", "skipped", "fault"),
)
class Episode(NamedTuple):
    """What one copy keeps beside its game's state."""

    copy: Array  # its index
    rotation: Array  # see `Seating`
    opponents: Array  # [seats]: their serial numbers
    hidden_states: tuple[dict[int, PyTree], ...]  # for each seat, by the group of its stack
    timestep: TimeStep  # the game's latest
    unpaid_rewards: tuple[Array, Array]  # [agents]: rewards and raw rewards since the last step
    returns: Array  # [agents]: the raw rewards so far
    skipped: Array  # the losses, draws and wins of episodes that ended before the learner moved
    fault: Array

    def with_observation(self, observation: dict[str, PyTree]) -> "Episode":
        return self._replace(timestep=self.timestep.replace(observation=observation))

    def with_fault(self, flag: Array, fault: Fault) -> "Episode":
        """With `fault` where `flag` is set, unless there is an earlier one."""
        first = flag & (self.fault == Fault.NONE)
        return self._replace(fault=jnp.where(first, fault, self.fault).astype(jnp.int32))


class _Opening(NamedTuple):
    """An episode before the learner's first move."""

    state: WrapperState
    must_start: Array
    keys: Array  # for its moves, for the episode that would replace it, and for that one's keys
    turn: Array


@dataclasses.dataclass(frozen=True)
class GameLoop:
    """A game with a stack of policies at each seat. Its states are `(game's state, Episode)`."""

    game: Env
    seating: Seating
    stacks: Sequence[PolicyStack]
    max_moves: int | Array  # after the first, in one call of `play`
    rule: OutcomeRule = compare_returns

    def start(
        self, previous: State, copy: Array, rotation: Array, opponents: Array, key: Array
    ) -> WrapperState:
        """Reset the game, or restart it from its `previous` state. Nobody has moved yet."""
        started = self.game.reset(key) if previous is None else self.game.restart(previous, key)
        inner, first = strongly_typed(started)
        unpaid = jnp.zeros_like(first.reward), jnp.zeros_like(first.raw_reward)
        hidden = self._initial_hidden_states(opponents)
        skipped, fault = jnp.zeros(3, jnp.int32), jnp.int32(Fault.NONE)
        episode = Episode(
            copy, rotation, opponents, hidden, first, unpaid, unpaid[1], skipped, fault
        )
        return WrapperState(inner, episode)

    def play_opening(self, state: WrapperState, start_key: Array, key: Array) -> WrapperState:
        """Play from the `start` with `start_key` up to the learner's first move.

        An episode that ends before it starts again. Its opponents stay, or those that end games
        early would be met too seldom.
        """
        lineup = {name: getattr(state.own, name) for name in ("copy", "rotation", "opponents")}

        def begun(state: WrapperState, key: Array) -> tuple[Array, _Opening]:
            opening = _Opening(state, jnp.bool(False), jax.random.split(key, 3), jnp.int32(0))
            return ~self._learner_to_move(state.own), opening

        def advance(pending: Array, now: _Opening) -> tuple[Array, _Opening]:
            def start() -> tuple[Array, _Opening]:
                previous = self.game.active_where(now.state.inner, now.must_start)
                own = {name: getattr(now.state.own, name) for name in lineup}
                inner, episode = self.start(previous, **own, key=now.keys[1])
                episode = episode._replace(skipped=now.state.own.skipped)
                return begun(WrapperState(inner, episode), now.keys[2])

            pending, (state, _, keys, turn) = when(now.must_start, start, (pending, now))
            running = pending & ~state.own.timestep.done
            running, (inner, episode) = self._turn(state, None, running, keys[0], turn)
            over = pending & episode.timestep.done & (episode.fault == Fault.NONE)
            again = over & (episode.skipped.sum() < MAX_SKIPPED - 1)
            result = again & (jnp.arange(-1, 2) == jnp.sign(self.outcome(episode)))
            episode = episode._replace(skipped=episode.skipped + result)
            episode = episode.with_fault(over & ~again, Fault.TOO_MANY_SKIPPED)
            return running | again, _Opening(WrapperState(inner, episode), again, keys, turn + 1)

        if overrides(self.game, "restart"):
            return repeat(advance, *begun(state, key)).state
        # The loop can make the first start too, which is then compiled only once.
        inner, episode = jax.tree.map(jnp.zeros_like, state)
        blank = WrapperState(inner, episode._replace(**lineup))
        first = _Opening(blank, jnp.bool(True), jnp.stack([key, start_key, key]), jnp.int32(0))
        return repeat(advance, jnp.bool(True), first).state

    def play(
        self, state: WrapperState, actions: Sequence[PyTree] | None, running: Array, key: Array
    ) -> tuple[WrapperState, Array]:
        """Where `running`, play the learner's `actions`, if any, and on until it is to move again.

        If the learner is out or there is none, that is to the end of the episode.

        Returns:
            The state, and the number of moves that were played.
        """

        def advance(running: Array, carry: tuple[WrapperState, Array]) -> PyTree:
            state, played = carry
            goes_on, state = self._turn(state, actions, running, key, played)
            return goes_on, (state, played + running)

        # An episode that began before a kind of policy joined has no hidden state for that kind.
        pairs = zip(
            self._initial_hidden_states(state.own.opponents), state.own.hidden_states, strict=True
        )
        episode = state.own._replace(hidden_states=tuple({**new, **old} for new, old in pairs))
        first = WrapperState(state.inner, episode), jnp.int32(0)
        return repeat(advance, running & ~episode.timestep.done, first)

    def _turn(
        self,
        before: WrapperState,
        actions: Sequence[PyTree] | None,
        running: Array,
        key: Array,
        turn: Array,
    ) -> tuple[Array, WrapperState]:
        """Move where `running`. Returns whether a policy is to move next, and the state."""
        inner, episode = self.move(before, actions, running, jax.random.fold_in(key, turn))
        goes_on = ~(episode.timestep.done | self._learner_to_move(episode))
        episode = episode.with_fault(goes_on & (turn >= self.max_moves), Fault.TOO_MANY_MOVES)
        after = select(running, WrapperState(inner, episode), before)
        return running & goes_on & (episode.fault == Fault.NONE), after

    def move(
        self, state: WrapperState, actions: Sequence[PyTree] | None, running: Array, key: Array
    ) -> WrapperState:
        """One step of the game, in which every policy that is to move chooses its action."""
        episode, seating = state.own, self.seating
        sizes = list(map(seating.team_size, seating.seats))
        keys = jax.random.split(key, 1 + sum(sizes))
        joint = {agent: placeholder(self.game.action_space(agent)) for agent in self.game.agents}

        def submit(sides: Sequence[int], chosen: Sequence[PyTree]) -> None:
            for rotation, side in enumerate(sides):
                for agent, action in zip(seating.members[side], chosen, strict=True):
                    action = jax.tree.map(_in_dtype_of, action, joint[agent])
                    joint[agent] = select(episode.rotation == rotation, action, joint[agent])

        hidden_states, fault, bare = [], episode.fault, bare_state(self.game, state.inner)
        for index, (stack, seat) in enumerate(zip(self.stacks, seating.seats, strict=True)):
            due = self.rows(episode.timestep.to_move, seat.sides, episode) & running
            # With a pool for each side, the seat at the learner's side stays empty.
            for rotation, side in enumerate(seating.learner_sides):
                if seat.sides[rotation] == side:
                    due &= episode.rotation != rotation
            observation, mask = self.observed(stack.role, seat.sides, episode)
            own_keys = keys[1 + sum(sizes[:index]) :][: sizes[index]]
            states = jax.tree.map(functools.partial(_repeated, sizes[index]), bare)
            agents = self.rows(jnp.arange(len(self.game.agents)), seat.sides, episode)
            inputs = PolicyInput(observation, mask, own_keys, due, states, agents)
            output = stack.act(episode.opponents[index], episode.hidden_states[index], inputs)
            submit(seat.sides, [*unstacked(seating.members[seat.sides[0]], output.action).values()])
            hidden_states.append(output.hidden_state)
            fault = _blame(index, observation, output.failed, fault)
        if actions is not None:
            submit(seating.learner_sides, actions)

        inner = self.game.active_where(state.inner, running)
        inner, timestep = strongly_typed(self.game.step(inner, joint, keys[0]))
        reward, raw_reward = episode.unpaid_rewards
        episode = episode._replace(
            hidden_states=tuple(hidden_states),
            timestep=timestep,
            unpaid_rewards=(reward + timestep.reward, raw_reward + timestep.raw_reward),
            returns=episode.returns + timestep.raw_reward,
            fault=fault,
        ).with_fault(~all_finite(timestep.raw_reward), Fault.BAD_REWARD)
        if self.rule is not compare_returns:
            undecided = timestep.done & jnp.isnan(self.outcome(episode))
            episode = episode.with_fault(undecided, Fault.BAD_OUTCOME)
        return WrapperState(inner, episode)

    def learner_side(self, episode: Episode) -> Array:
        return _choose([*map(jnp.int32, self.seating.learner_sides)], episode.rotation)

    def outcome(self, episode: Episode) -> Array:
        """The learner's result so far, from -1 to 1."""
        teams, side = self.seating.teams, self.learner_side(episode)
        returns = side_returns(self.game, teams, episode.returns)
        if self.rule is compare_returns:
            return side_outcomes(self.game, teams, returns, episode.timestep)[side]
        return jnp.clip(jnp.asarray(self.rule(returns, side), jnp.float32), -1, 1)

    def rows(self, by_agent: PyTree, sides: Sequence[int], episode: Episode) -> PyTree:
        """Of arrays over all agents, the rows of the side `sides[episode.rotation]`."""
        rows = {side: agent_rows(self.game, self.seating.members[side]) for side in sides}
        parts = {
            side: jax.tree.map(functools.partial(_take, at), by_agent) for side, at in rows.items()
        }
        return _choose([parts[side] for side in sides], episode.rotation)

    def observed(
        self, role: Role, sides: Sequence[int], episode: Episode
    ) -> tuple[PyTree, Array | None]:
        """The stacked observations and action masks of the side `sides[episode.rotation]`."""
        members = self.seating.members
        parts = {side: role.seen_by(members[side], episode.timestep) for side in set(sides)}
        return _choose([parts[side] for side in sides], episode.rotation)

    def _learner_to_move(self, episode: Episode) -> Array:
        if not self.seating.learner_sides:
            return jnp.bool(False)
        return self.rows(episode.timestep.to_move, self.seating.learner_sides, episode).any()

    def _initial_hidden_states(self, opponents: Array) -> tuple[dict[int, PyTree], ...]:
        sizes = map(self.seating.team_size, self.seating.seats)
        return tuple(map(PolicyStack.initial_hidden_state, self.stacks, opponents, sizes))


def _take(rows: np.ndarray, leaf: Array) -> Array:
    """`leaf[rows]`, as a slice where that will do, which is far less to trace and to compile."""
    if (np.diff(rows) == 1).all():
        return jax.lax.slice_in_dim(leaf, int(rows[0]), int(rows[-1]) + 1)
    return leaf[rows]


def _repeated(count: int, leaf: Array) -> Array:
    return jnp.broadcast_to(leaf, (count, *leaf.shape))


def _choose(options: Sequence[PyTree], index: Array) -> PyTree:
    chosen = options[0]
    for number, option in enumerate(options[1:], start=1):
        chosen = select(index == number, option, chosen)
    return chosen


def _blame(seat: int, observation: PyTree, failed: Array, otherwise: Array) -> Array:
    """The fault where the seat's policy `failed`. One that was shown NaN is not to blame."""
    own, shown = np.int32(Fault.POLICY_FAILED + seat), np.int32(Fault.BAD_OBSERVATION)
    if not any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in jax.tree.leaves(observation)):
        return jnp.where(failed, own, otherwise)
    return when(failed, lambda: jnp.where(all_finite(observation), own, shown), otherwise)


def _in_dtype_of(value: Array, model: Array) -> Array:
    return jnp.asarray(value).astype(model.dtype)
