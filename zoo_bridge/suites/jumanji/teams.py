"""Jumanji's multi-agent environments, which stack their agents in arrays, as games of a team."""

import operator
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from jax import Array
from jumanji import environments, wrappers

from zoo_bridge.core import TimeStep
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.node import PyTree, stored_as
from zoo_bridge.suites._foreign import AGENT, box, layers, objectives
from zoo_bridge.suites.jumanji.env import JumanjiEnv, never_empty, unclear


class Layout(NamedTuple):
    """Which fields of an observation are per agent. Their shapes alone cannot tell."""

    private: tuple[str, ...]  # the fields with a row for each agent; all see the others whole
    needs_id: bool  # whether an agent must be told who it is in the shared fields


_LAYOUTS = {
    environments.Cleaner: Layout((), True),
    environments.Connector: Layout((), True),
    environments.LevelBasedForaging: Layout(("agents_view",), False),
    environments.MMST: Layout((), True),
    environments.MultiCVRP: Layout((), True),
    environments.RobotWarehouse: Layout(("agents_view",), False),
    environments.SearchAndRescue: Layout(("searcher_views",), True),
}


def layout_of(upstream: jumanji.Environment) -> Layout | None:
    """The layout of a multi-agent environment; None for one with a single agent."""
    stack = layers(upstream)
    if any(isinstance(layer, wrappers.MultiToSingleWrapper) for layer in stack):
        return None
    if hasattr(upstream, "per_agent_fields"):
        return Layout(tuple(upstream.per_agent_fields), True)
    for game, layout in _LAYOUTS.items():
        if isinstance(stack[-1], game):
            return layout
    return None


def _row(space: Any, index: int) -> gymnasium.Space:
    if isinstance(space, Dict):
        return Dict({name: _row(part, index) for name, part in space.spaces.items()})
    if isinstance(space, Box):
        return box(space.low[index], space.high[index], space.shape[1:], space.dtype)
    if space.nvec.ndim == 1:
        return Discrete(int(space.nvec[index]), start=int(space.start[index]))
    return MultiDiscrete(space.nvec[index], start=space.start[index])


@stored_as("game", "observation")
class TeamState(NamedTuple):
    """Jumanji's state, and its whole observation, which is the global state."""

    game: State
    observation: PyTree


class JumanjiTeamEnv(JumanjiEnv):
    """Agent `agent_i` has row i of the actions, the masks and the private fields."""

    def __init__(self, upstream: jumanji.Environment, layout: Layout) -> None:
        super().__init__(upstream)
        rows = (self._actions.shape or ())[:1]
        whole = self._observation_spaces[AGENT]
        if not rows or not isinstance(whole, Dict):
            raise unclear(upstream, "lacks an action array with a row per agent, or named fields")
        for name in layout.private:
            if name not in whole.spaces or {
                part.shape[:1] for part in jax.tree.leaves(self._observation[name])
            } != {rows}:
                raise unclear(upstream, f"has no field {name!r} with {rows[0]} rows")
        if isinstance(upstream.unwrapped, environments.MultiCVRP):
            # Its spec has one node more than the map.
            self._actions = MultiDiscrete([self._observation["action_mask"].shape[1]] * rows[0])
        self.agents = tuple(f"agent_{index}" for index in range(rows[0]))
        self.state_space = whole
        self._layout = layout
        views = {}
        for index, agent in enumerate(self.agents):
            fields = {**whole.spaces, **{name: _row(whole[name], index) for name in layout.private}}
            if layout.needs_id:
                fields["agent_id"] = Discrete(len(self.agents))
            views[agent] = Dict(dict(sorted(fields.items())))
        self._observation_spaces = views
        self._action_spaces = {one: _row(self._actions, row) for row, one in enumerate(self.agents)}

    def global_state(self, state: TeamState) -> PyTree:
        return state.observation

    def _objectives(self, reward_shape: tuple[int, ...]) -> tuple[int, ...]:
        return objectives(reward_shape[1:])

    def _joint(self, game: jumanji.Environment, mask_shape: tuple[int, ...]) -> None:
        return None

    def _game(self, state: TeamState) -> State:
        return state.game

    def _advance(self, state: TeamState, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        return super()._advance(state.game, actions, key)

    def _joined(self, actions: Actions) -> Array:
        return jnp.stack([jnp.asarray(actions[agent]) for agent in self.agents])

    def _per_agent(
        self, state: State, seen: PyTree, timestep: TimeStep
    ) -> tuple[TeamState, TimeStep]:
        (seen, mask), views, masks = self._without_mask(seen), {}, {}
        for index, agent in enumerate(self.agents):
            private = {name: seen[name] for name in self._layout.private}
            views[agent] = {**seen, **jax.tree.map(operator.itemgetter(index), private)}
            if self._layout.needs_id:
                views[agent]["agent_id"] = jnp.int32(index)
            if mask is not None:
                masks[agent] = never_empty(self.action_space(agent), mask[index])
        # MMST keeps the discount at 1 for an agent that is through.
        acting = timestep.acting & ~getattr(state, "finished_agents", jnp.bool_(False))
        shared_out = timestep.replace(observation=views, action_mask=masks, acting=acting)
        return TeamState(state, seen), shared_out
