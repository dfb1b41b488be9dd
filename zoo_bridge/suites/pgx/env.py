"""A Pgx game as an `Env`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium.spaces import Discrete
from jax import Array

from zoo_bridge.core import TimeStep
from zoo_bridge.core.batching import select, strongly_typed
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import (
    ForeignEnv,
    Transition,
    accepts,
    as_member,
    box,
    defined_in,
    fitted_space,
    limits,
    require_room,
)
from zoo_bridge.suites.pgx import drawing, quirks


class PgxEnv(ForeignEnv):
    """Agent `player_i` is Pgx's player id i. Who moves first is drawn at each reset.

    The state is Pgx's own, with None for the fields that the next step does not read.
    """

    render_fps = 4
    _one_mover = True

    def __init__(self, upstream: pgx.Env, max_cycles: int | None = None) -> None:
        self.upstream = upstream
        self.name = f"pgx/{upstream.id}"
        self.turn_based = upstream.num_players > 1
        if self.turn_based:
            self.agents = tuple(f"player_{index}" for index in range(upstream.num_players))
            alone = {agent: (agent,) for agent in self.agents}
            self.teams = quirks.PARTNERSHIPS.get(upstream.id, alone)

        stock = defined_in("pgx", upstream, "init", "step", "observe", "_init", "_step", "_observe")
        modules = {base.__module__ for base in type(upstream).__mro__} - {"pgx.core"}
        derived = any(module.startswith("pgx.") for module in modules)
        # A game that was written from scratch shares none of the quirks of a namesake.
        self._game = upstream.id if derived else ""
        self._cap = quirks.MOVE_CAPS.get(self._game)
        if self._cap is not None:
            self.time_limit = max_cycles or self._cap.steps
        elif stock:
            self.time_limit = quirks.longest_game(upstream)

        def start() -> State:
            state = upstream.init(self._any_key())
            if not stock:  # to find out whether its step, too, takes this form of key
                upstream.step(state, jnp.int32(0), self._any_key())
            return state

        first = self._with_either_key(lambda: jax.eval_shape(lambda: start()))
        require_room(self.name, first)
        unread = ["observation", "rewards", "truncated", *([] if self._cap else ["_step_count"])]
        self._unread = {name: getattr(first, name) for name in unread if stock}
        self._can_draw = drawing.can_draw(first)
        low, high = quirks.observation_bounds(self._game if stock else "", self.time_limit)
        seen = jax.eval_shape(_as_observation, first.observation)
        observations = fitted_space(box(low, high, (), np.float64), seen)
        self._observation_spaces = dict.fromkeys(self.agents, observations)
        self._action_spaces = dict.fromkeys(self.agents, Discrete(first.legal_action_mask.shape[0]))
        self._state, self._observation = first, ()  # which saves tracing a step
        if not stock:
            self._find_limit("pgx")

    def _reset(self, key: Array) -> Transition:
        return self._transition(self.upstream.init(key))

    def _joined(self, actions: Actions) -> list[Array]:
        return [jnp.asarray(actions[agent], jnp.int32) for agent in self.agents]

    def _step(self, state: State, action: list[Array], key: Array) -> Transition:
        state, move = self._whole(state), action[0]
        for player, chosen in enumerate(action[1:], start=1):
            move = jnp.where(state.current_player == player, chosen, move)
        if self._cap is None:
            return self._transition(self.upstream.step(state, move, key))
        # Pgx never sees its cap reached, so whatever it ends has ended by the rules.
        moves = state._step_count
        state = self._cap.with_clock(state, moves % (self._cap.steps - 1))
        state = self._cap.with_clock(self.upstream.step(state, move, key), moves + 1)
        return self._transition(state, state._step_count >= self.time_limit)

    def _ended_by_rules(self, timestep: TimeStep, again: TimeStep) -> Array:
        # A limit at which the game is scored, as Go's is, counts as a rule.
        return again.terminated | jnp.any(timestep.reward != again.reward)

    @property
    def can_render(self) -> bool:
        return self._can_draw

    def render(self, state: State) -> np.ndarray:
        if not self._can_draw:
            return super().render(state)
        state = self._whole(jax.tree.map(jnp.asarray, state))
        if self._unread and not self.turn_based:
            state = state.replace(observation=self.upstream.observe(state))
        return drawing.draw(state)

    def _whole(self, state: State) -> State:
        return state.replace(**jax.tree.map(jnp.zeros_like, self._unread))

    def _observe(self, state: State, player: Array) -> PyTree:
        game = self.upstream
        if accepts(game.observe, state, player):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"\[Pgx\] `player_id`", DeprecationWarning)
                return game.observe(state, player)

        # An override that shows the mover only is told that `player` moves. `_observe` is not.
        def truly(given: State, _: Array) -> PyTree:
            return game._observe(given.replace(current_player=state.current_player), player)

        return limits.altered(game, _observe=truly).observe(state.replace(current_player=player))

    def _view(self, state: State, player: Array) -> PyTree:
        view = self._observe(quirks.seen_by(self._game, state, player), player)
        if not defined_in("pgx", self.upstream, "init", "step"):  # they may change the mover's view
            return select(state.current_player == player, state.observation, view)
        return view

    def _transition(self, state: State, capped: Array | bool = False) -> Transition:
        cut_off = jnp.logical_or(state.truncated, capped)
        to_move = jnp.arange(len(self.agents)) == state.current_player
        return Transition((), state, state.rewards, state.terminated, cut_off, acting=to_move)

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        views = [state.observation]
        if self.turn_based:
            views = [self._view(state, jnp.int32(player)) for player in range(len(self.agents))]
        timestep = timestep.replace(
            observation=dict(zip(self.agents, map(_as_observation, views), strict=True)),
            # The mover's mask can show its hand. A waiting player may send anything: it is ignored.
            action_mask={
                agent: jnp.asarray(state.legal_action_mask, bool) | (state.current_player != player)
                for player, agent in enumerate(self.agents)
            },
        )
        return strongly_typed((state.replace(**dict.fromkeys(self._unread)), timestep))


def _as_observation(view: PyTree) -> PyTree:
    return as_member(None, view, by_name=True)
