"""`OpponentWrapper`: a game in which populations play all sides but the learner's."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core import (
    Actions,
    Env,
    PyTree,
    State,
    StatefulWrapper,
    TimeStep,
    WrapperState,
    layers,
)
from zoo_bridge.core.batching import copy_index
from zoo_bridge.core.errors import IncompatibleError, OpponentError, of_agent, whole_number
from zoo_bridge.core.timestep import with_added
from zoo_bridge.pools import PolicySource, Population
from zoo_bridge.pools.teams import TeamsLike, first_shapes, require_bare, unstacked
from zoo_bridge.selfplay.opponents import checkpoint
from zoo_bridge.selfplay.opponents.policy_stack import PolicyStack
from zoo_bridge.selfplay.opponents.seating import Opponents, assign_seats
from zoo_bridge.selfplay.opponents.sync import UNPINNED, Pin, Pins, SyncedPool
from zoo_bridge.selfplay.opponents.turns import MAX_SKIPPED, Episode, Fault, GameLoop
from zoo_bridge.selfplay.outcome import (
    OutcomeRule,
    checked_rule,
    compare_returns,
    not_finite,
    rule_gave_nan,
    side_returns,
)
from zoo_bridge.suites.registry import wrap


class OpponentWrapper(StatefulWrapper):
    """The game as its learner meets it, with the opponents' moves inside the step.

    Each sub-environment draws its seat and its opponents for each episode, and keeps them in it.
    Rewards that arrive while others move are added to the learner's next one. `info["seat"]` is
    the index of the learner's side in `sides`. In an adapter, a finished episode's info has
    `opponent_id`, `outcome`, `raw_returns` (`[sides]`) and `redealt`.

    Args:
        game: The game, inside its observation and action wrappers so that both sides get them.
        opponents: A `Population`, a `StrategySpec` with `policies`, or `{side: population}`.
        learner: The learner's side. Its agents then keep their names. Default: the one side that
            has no population, or else a side drawn for each episode, with agents `agent_0`, ...
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        policies: The weights of a bare spec: a mapping or a function of the id.
        outcome: `outcome(returns, seat)`, from -1 (lost) to 1 (won), of the sides' mean raw
            returns. Default: the game's own `won_episode` flag, or else the sign of the learner's
            lead over the best other side.
        max_opponent_moves: After so many moves without the learner's turn, `OpponentError`.

    Attributes:
        sides: The names of all sides, the learner's included.
        populations: Each pool once. The wrapper follows their changes.

    Examples:
        >>> import zoo_bridge as zb
        >>> from zoo_bridge.policies import RandomPolicy
        >>> pool = Population("zoo/rock_paper_scissors")
        >>> pool.add("random", RandomPolicy())
        >>> env = zb.to_gymnasium(OpponentWrapper("zoo/rock_paper_scissors", pool))
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step(0)
        >>> terminated, info["opponent_id"]
        (True, 'random')
    """

    data_fields = ("_pools", "_pins")

    def __init__(
        self,
        game: object,
        opponents: Opponents,
        *,
        learner: str | None = None,
        teams: TeamsLike | None = None,
        policies: PolicySource = None,
        outcome: OutcomeRule = compare_returns,
        max_opponent_moves: int = 10_000,
    ) -> None:
        super().__init__(wrap(game))
        plain = self.env.plain()
        require_bare(plain, "Give one OpponentWrapper a population for each side")
        state, first = first_shapes(plain)
        if jax.eval_shape(plain.statistics, state):
            raise IncompatibleError(
                "Running statistics go outside OpponentWrapper, where they count the learner's "
                "steps only: RunningNormalizeObservation(OpponentWrapper(game, pool))."
            )
        if first.raw_reward.ndim != 1:
            raise IncompatibleError(f"{self.name} has several objectives, so no side wins it.")
        seating = self._seating = assign_seats(plain, opponents, learner, teams, policies)
        self._pools = tuple(
            SyncedPool(pool, PolicyStack(role)).including(())
            for pool, role in zip(seating.pools, seating.roles, strict=True)
        )
        self._pins = Pins.empty(len(seating.seats))
        self._outcome = checked_rule(outcome, len(seating.teams))
        self._max_moves = whole_number("max_opponent_moves", max_opponent_moves, 1, 2**31 - 1)
        self.sides, self.populations = tuple(seating.teams), seating.pools
        own = seating.members[seating.learner_sides[0]]
        drawn = seating.learner is None
        self.agents = tuple(f"agent_{index}" for index in range(len(own))) if drawn else own
        self.teams = {seating.learner or "learner": self.agents}
        self.turn_based = self.env.turn_based and len(own) > 1
        self.annotated_info = (*self.env.annotated_info, "match")
        self._stands_for = dict(zip(self.agents, own, strict=True))

    def observation_space(self, agent: str) -> Space:
        return self.env.observation_space(of_agent(self._stands_for, agent))

    def action_space(self, agent: str) -> Space:
        return self.env.action_space(of_agent(self._stands_for, agent))

    def reward_space(self, agent: str) -> Space:
        return self.env.reward_space(of_agent(self._stands_for, agent))

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        return self._new_episode(None, copy_index(), key)

    def restart(self, state: WrapperState, key: Array) -> tuple[WrapperState, TimeStep]:
        return self._new_episode(state.inner, state.own.copy, key)

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        running = ~state.own.timestep.done
        own_actions = [actions[agent] for agent in self.agents]
        if not state.own.timestep.observation:
            shapes = first_shapes(self.env)[1].observation
            blank = state.own.with_observation(jax.tree.map(jnp.zeros_like, shapes))
            state = state._replace(own=blank)
        (inner, episode), _ = self._loop.play(state, own_actions, running, key)
        rewards = episode.unpaid_rewards
        episode = episode._replace(unpaid_rewards=jax.tree.map(jnp.zeros_like, rewards))
        return self._kept(inner, episode), self._learner_timestep(episode, rewards, running)

    @property
    def outdated(self) -> bool:
        return self.env.outdated or any(pool.outdated for pool in self._pools)

    def refreshed(self, state: State = None) -> Self:
        if not self.outdated:
            return self
        seating, pools = self._seating, []
        for index, pool in enumerate(self._pools):
            playing = None if state is None else seating.serials_from(index, state.own.opponents)
            pools.append(pool.refreshed(playing, seating.serials_from(index, self._pins.serials)))
        pins = self._pins.resolved(seating)
        return super().refreshed(state).replace(_pools=tuple(pools), _pins=pins)

    def pinned(
        self,
        opponent: str | Mapping[str, str] | None = None,
        seat: str | None = None,
        copies: Iterable[int] | None = None,
    ) -> Self:
        """This stack with a fixed opponent, seat or both, from the next episode on.

        Args:
            opponent: A policy's id, or `{side: id}` where each side has its own population. It
                plays whatever its probability, and until it is unpinned even if it is evicted.
            seat: The learner's side. What is left as None is drawn as usual.
            copies: The indices of the sub-environments that this is for. Default: all.
        """
        fresh, seating = self.refreshed(), self._seating
        rotation = UNPINNED if seat is None else seating.rotation_of(seat)
        pins = fresh._pins.with_pin(Pin(rotation, seating.ids_by_seat(opponent)), copies)
        return fresh.replace(_pins=pins.resolved(seating))

    def annotate(self, info: Mapping[str, Any]) -> dict[str, np.ndarray]:
        match = info["match"]
        sides, serials = np.asarray(info["seat"]).tolist(), map(tuple, match["opponent"].tolist())
        names = map(functools.cache(self._opponent_id), sides, serials)
        return {
            **self.env.annotate(info),
            "opponent_id": np.fromiter(names, object),
            **{key: match[key] for key in ("outcome", "raw_returns", "redealt")},
        }

    def fault(self, info: Mapping[str, Any]) -> BaseException | None:
        match = info["match"]
        if (own := self.env.fault(info)) is not None or not np.count_nonzero(match["fault"]):
            return own
        copy = np.flatnonzero(match["fault"])[0]
        code, side = (int(np.ravel(column)[copy]) for column in (match["fault"], info["seat"]))
        serials = np.reshape(match["opponent"], (-1, len(self._seating.seats)))[copy].tolist()
        if code >= Fault.POLICY_FAILED:
            seat = code - Fault.POLICY_FAILED
            stack, serial = self._stacks[seat], serials[seat]
            subject = f"The opponent {stack.name(serial)!r}"
            return stack.failure(serial, subject, "Remove it from the pool and reset.")
        name = self._opponent_id(side, serials)
        if code in (Fault.BAD_REWARD, Fault.BAD_OBSERVATION):
            field = "reward" if code == Fault.BAD_REWARD else "observation"
            return not_finite(self, field, f"in sub-environment {copy}, against {name!r}")
        if code == Fault.BAD_OUTCOME:
            return rule_gave_nan(np.reshape(match["raw_returns"], (-1, len(self.sides)))[copy])
        if code == Fault.TOO_MANY_MOVES:
            return OpponentError(
                f"The opponent {name!r} made {self._max_moves} moves without giving up the turn "
                "or ending the game. Remove it, limit the game with TimeLimit, or raise "
                "max_opponent_moves."
            )
        return OpponentError(
            f"Against {name!r}, {MAX_SKIPPED} episodes in a row ended before the learner's first "
            f"move as {self.sides[side]}. Give the learner another seat with learner=."
        )

    def _without_pools(self) -> Self:
        return self.replace(
            populations=(),
            _seating=dataclasses.replace(self._seating, pools=()),
            _pools=tuple(pool.replace(pool=None) for pool in self._pools),
        )

    @property
    def _stacks(self) -> list[PolicyStack]:
        """The policies of each seat."""
        return [self._pools[seat.pool].stack for seat in self._seating.seats]

    @property
    def _loop(self) -> GameLoop:
        return GameLoop(self.env, self._seating, self._stacks, self._max_moves, self._outcome)

    def _new_episode(
        self, previous: State, copy: Array, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        """Draw the learner's side and its opponents, and play up to its first move."""
        loop, (draw_key, start_key, opening_key) = self._loop, jax.random.split(key, 3)
        bits = jax.random.bits(draw_key, (1 + len(loop.stacks),), jnp.uint32) >> 1
        rotation = bits[0] % len(self._seating.learner_sides)
        drawn = jnp.array([rotation, *map(PolicyStack.draw, loop.stacks, bits[1:])], jnp.int32)
        pinned = self._pins.of(copy)
        chosen = jnp.where(pinned == UNPINNED, drawn, pinned)
        state = loop.start(previous, copy, chosen[0], chosen[1:], start_key)
        if self.env.turn_based:
            state = loop.play_opening(state, start_key, opening_key)
        # What the learner earned before its first move is paid with that move.
        nothing = jax.tree.map(jnp.zeros_like, state.own.unpaid_rewards)
        return self._kept(*state), self._learner_timestep(state.own, nothing, jnp.bool(False))

    def _kept(self, inner: State, episode: Episode) -> WrapperState:
        """The state between two steps.

        Opponents that move together with the learner need the last observations. Where none ever
        does, leaving them out saves a fifth of the step.
        """
        needed = not self.env.unwrapped._one_mover
        return WrapperState(inner, episode if needed else episode.with_observation({}))

    def _learner_timestep(
        self, episode: Episode, rewards: tuple[Array, Array], running: Array
    ) -> TimeStep:
        seating, loop, last = self._seating, self._loop, episode.timestep

        def own(by_agent: PyTree) -> PyTree:
            return loop.rows(by_agent, seating.learner_sides, episode)

        if seating.learner_role is None:
            observation = {agent: last.observation[agent] for agent in self.agents}
            masks = {a: last.action_mask[a] for a in self.agents if a in last.action_mask}
        else:
            stacked, mask = loop.observed(seating.learner_role, seating.learner_sides, episode)
            observation = unstacked(self.agents, stacked)
            masks = {} if mask is None else unstacked(self.agents, mask)
        match = {
            "finished": running & last.done,
            "opponent": episode.opponents,
            "outcome": loop.outcome(episode),
            "raw_returns": side_returns(self.env, seating.teams, episode.returns),
            "redealt": episode.skipped,
            "fault": episode.fault,
        }
        return TimeStep(
            observation=observation,
            action_mask=masks,
            reward=own(rewards[0]),
            raw_reward=own(rewards[1]),
            terminated=own(last.terminated),
            truncated=own(last.truncated),
            acting=own(last.acting),
            info=with_added(last.info, {"seat": loop.learner_side(episode), "match": match}),
            agent_info=own(last.agent_info),
        )

    def _opponent_id(
        self, side: int, serials: Sequence[int]
    ) -> str | tuple[str | None, ...] | None:
        """The opponent's id, or with several other sides a tuple in the order of the sides."""
        stacks = self._stacks
        names = tuple(stacks[seat].name(serials[seat]) for seat in self._seating.facing[side])
        return names[0] if len(names) == 1 else names

    def _ids_from(self, pool: Population, info: Mapping[str, Any]) -> list[str]:
        """Those opponents in a finished episode's `info` that were drawn from `pool`."""
        seats = [self._seating.seats[index] for index in self._seating.facing[info["seat"]]]
        names = info["opponent_id"] if len(seats) > 1 else (info["opponent_id"],)
        pairs = zip(names, seats, strict=True)
        return [name for name, seat in pairs if self.populations[seat.pool] is pool]

    def _saved_opponents(self, state: WrapperState) -> dict[str, Any]:
        return checkpoint.save(self._seating, self._pools, self._pins, state.own)

    def _with_saved_opponents(
        self, saved: Mapping[str, Any], state: WrapperState, trust: bool
    ) -> tuple[Self, WrapperState]:
        pools, pins, episodes = checkpoint.restore(
            saved, self._seating, self._pools, state.own, trust
        )
        return self.replace(_pools=pools, _pins=pins), self._kept(state.inner, episodes)


def carried_over(env: Env, state: State) -> State:
    """Fit a running state to a refreshed environment, for use as the carry of `lax.scan`.

    The state's tree grows when a pool gets its first recurrent policy of some architecture.

    Args:
        env: The result of `env.refreshed(state)`.
        state: The running state, of one copy or of a batch.

    Returns:
        `state` with the tree that the steps of `env` return.
    """
    wrapper = next((layer for layer in layers(env) if isinstance(layer, OpponentWrapper)), None)

    def completed(part: PyTree) -> PyTree:
        if wrapper is None or not isinstance(part, Episode):
            return part
        return checkpoint.with_all_hidden_states(part, wrapper._seating, wrapper._stacks)

    return jax.tree.map(completed, state, is_leaf=lambda part: isinstance(part, Episode))
