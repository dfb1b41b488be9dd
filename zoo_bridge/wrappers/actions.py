"""Wrappers that change the actions, or who takes them."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from jax import Array

from zoo_bridge.core import Actions, Env, PyTree, TimeStep
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import component_sizes, full_mask
from zoo_bridge.core.node import ArrayT
from zoo_bridge.core.spaces import SpacePath, bounds, device_dtype, map_space, space_leaves
from zoo_bridge.wrappers._base import (
    ObservationWrapper,
    StatelessWrapper,
    has_bounds,
    in_dtype,
    interval,
    is_continuous,
    rebuild,
    unbounded,
    with_bounds,
)
from zoo_bridge.wrappers.observations import refuse_outside_mask, shown_mask

_AGENT = "agent_0"


def _clipped(space: Space, action: Array) -> Array:
    """An action within its `Box`, and in its dtype. Any other is left alone."""
    if not isinstance(space, Box):
        return action
    return jnp.clip(action, space.low, space.high).astype(device_dtype(space))


def _each_action(function: Callable[..., Array], env: Env, actions: Actions) -> Actions:
    """`function(leaf_space, leaf)` on each array of each agent's action, by the spaces of `env`."""
    return {one: map_space(function, env.action_space(one), actions[one]) for one in env.agents}


class ClipActions(StatelessWrapper):
    """Clips each agent's `Box` actions to its own bounds. The action space stays as it is.

    Args:
        env: The environment to wrap. Its discrete actions are left alone.
    """

    def _map_actions(self, actions: Actions) -> Actions:
        return _each_action(_clipped, self.env, actions)


class RescaleActions(StatelessWrapper):
    """Takes continuous actions in `[low, high]` and maps them linearly onto the game's bounds.

    An action beyond that range is clipped. Discrete parts of an action are left alone.

    Args:
        env: The environment to wrap.
        low: The value that stands for the game's lower bound.
        high: The value that stands for its upper bound.

    Raises:
        IncompatibleError: If the game has no continuous actions, or unbounded ones.
    """

    def __init__(self, env: Env, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__(env)
        self.low, self.high = interval(low, high)
        spaces = {agent: env.action_space(agent) for agent in self.agents}
        leaves = [leaf for space in spaces.values() for _, leaf in space_leaves(space)]
        continuous = [leaf for leaf in leaves if is_continuous(leaf)]
        if not continuous or not all(has_bounds(leaf).all() for leaf in continuous):
            raise IncompatibleError(
                f"RescaleActions needs continuous actions with finite bounds, but {env.name} has "
                f"{spaces}. Leave the wrapper out."
            )
        self._action_spaces = {
            agent: rebuild(self._outer_space, space) for agent, space in spaces.items()
        }

    def _map_actions(self, actions: Actions) -> Actions:
        return _each_action(self._rescale, self.env, actions)

    def _outer_space(self, leaf: Space) -> Space:
        return Box(self.low, self.high, leaf.shape, np.float32) if is_continuous(leaf) else leaf

    def _rescale(self, leaf: Box, action: Array) -> Array:
        if not is_continuous(leaf):
            return action
        fraction = (action - self.low) / (self.high - self.low)
        return _clipped(leaf, leaf.low + fraction * (leaf.high - leaf.low))


class PadSpaces(ObservationWrapper):
    """Gives all agents the same spaces, for parameter sharing.

    Observations are padded with zeros at the end of each axis. Discrete actions that an agent
    lacks are masked, and play its first action if they are sent all the same. A continuous action
    loses its extra entries and is clipped to the agent's own bounds.

    Args:
        env: The environment to wrap.

    Raises:
        IncompatibleError: If the agents' spaces differ in kind, keys or number of axes.

    Examples:
        >>> from zoo_bridge.games import MatrixGame
        >>> two_by_three = MatrixGame([[1, 0, 2], [0, 1, -1]])
        >>> PadSpaces(two_by_three).action_space("player_0")
        Discrete(3)
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        observations = _covering_space(
            {agent: env.observation_space(agent) for agent in self.agents},
            "Make them vectors first: PadSpaces(FlattenObservation(env)).",
        )
        own = {agent: env.action_space(agent) for agent in self.agents}
        actions = _covering_space(own, "Give such agents a policy each.")
        self._pads_actions = not all(_identical(space, actions) for space in own.values())
        if self._pads_actions and not component_sizes(actions):
            _refuse_unmaskable(own, actions)
        self._observation_spaces = dict.fromkeys(self.agents, observations)
        self._action_spaces = dict.fromkeys(self.agents, actions)

    def _map_actions(self, actions: Actions) -> Actions:
        return _each_action(_own_action, self.env, actions) if self._pads_actions else actions

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        def pad(leaf: Space, value: Array) -> Array:
            return _padded(jnp, in_dtype(leaf, value), leaf.shape or ())

        return map_space(pad, self.observation_space(agent), timestep.observation[agent])

    def _map_timestep(self, timestep: TimeStep) -> TimeStep:
        takes_masks = component_sizes(self.action_space(self.agents[0]))
        if takes_masks and (self._pads_actions or timestep.action_mask):
            masks = {agent: self._mask(agent, timestep) for agent in self.agents}
            timestep = timestep.replace(action_mask=masks)
        return super()._map_timestep(timestep)

    def _mask(self, agent: str, timestep: TimeStep) -> Array:
        own = self.env.action_space(agent)
        # Two entries are appended for the padded choices to point at.
        mask = jnp.append(full_mask(own, timestep.action_mask, agent), np.array([False, True]))
        return mask[_mask_sources(own, self.action_space(agent))]


def _covering_space(spaces: dict[str, Space], remedy: str) -> Space:
    def layout(space: Space) -> dict[SpacePath, tuple[type, int]]:
        return {path: (type(leaf), len(leaf.shape)) for path, leaf in space_leaves(space)}

    (first_agent, first), *others = spaces.items()
    for agent, space in others:
        if layout(space) != layout(first):
            raise IncompatibleError(
                f"PadSpaces cannot make one space of {first_agent}'s {first} and {agent}'s "
                f"{space}: they differ in kind, keys or number of axes. {remedy}"
            )
    return rebuild(_covering_leaf, *spaces.values())


def _covering_leaf(*leaves: Any) -> Space:
    shape = tuple(map(max, zip(*(leaf.shape for leaf in leaves), strict=True)))
    lows, highs = zip(*map(bounds, leaves), strict=True)
    dtype = np.result_type(*(leaf.dtype for leaf in leaves))
    if dtype == np.float64 and all(leaf.dtype != np.float64 for leaf in leaves):
        dtype = np.dtype(np.float32)
    low = np.min([_padded(np, side, shape) for side in lows], axis=0)
    high = np.max([_padded(np, side, shape) for side in highs], axis=0)
    return with_bounds(leaves[0], low, high, dtype)


def _identical(left: Space, right: Space) -> bool:
    # Boxes compare equal when their bounds are merely close.
    pairs = zip(space_leaves(left), space_leaves(right), strict=True)
    return left == right and all(
        np.array_equal(bounds(one), bounds(other)) for (_, one), (_, other) in pairs
    )


def _refuse_unmaskable(own: dict[str, Space], shared: Space) -> None:
    covering = dict(space_leaves(shared))
    for agent, space in own.items():
        for path, leaf in space_leaves(space):
            if isinstance(leaf, Discrete | MultiDiscrete) and leaf != covering[path]:
                raise IncompatibleError(
                    f"PadSpaces cannot pad {agent}'s actions {space}: a discrete part of a Dict "
                    "or Tuple takes no action mask. Declare the actions as one MultiDiscrete."
                )


def _padded(numpy: ModuleType, values: ArrayT, shape: tuple[int, ...]) -> ArrayT:
    if values.shape == shape:
        return values
    return numpy.pad(values, [(0, to - size) for size, to in zip(values.shape, shape, strict=True)])


def _own_action(leaf: Space, action: Array) -> Array:
    action = jnp.asarray(action)[tuple(slice(size) for size in leaf.shape or ())]
    if isinstance(leaf, Box):
        return _clipped(leaf, action)
    low, high = (side.astype(device_dtype(leaf)) for side in bounds(leaf))
    return jnp.where((low <= action) & (action <= high), action, low)


def _mask_sources(own: Space, shared: Space) -> np.ndarray:
    """Each shared choice's place in the agent's own mask; -2 if never legal, -1 if always."""
    (own_low, own_high), (low, high) = bounds(own), bounds(shared)
    sources, offset = [], 0
    for component in np.ndindex(low.shape):
        choices = np.arange(int(low[component]), int(high[component]) + 1)
        if all(at < size for at, size in zip(component, own_low.shape, strict=True)):
            first, last = own_low[component], own_high[component]
            exists = (first <= choices) & (choices <= last)
            sources.append(np.where(exists, offset + choices - first, -2))
            offset += last - first + 1
        else:
            sources.append(np.where(choices == 0, -1, -2))
    return np.concatenate(sources)


class Centralize(StatelessWrapper):
    """One agent, `agent_0`, that sees what all see, acts for all and gets the sum of their rewards.

    It observes a `Dict` by agent. Its action is the joint action: one `MultiDiscrete` with the
    agents' action masks concatenated, or one flat `Box`; a `Dict` by agent where the kinds are
    mixed. When the episode is over, it is truncated if any agent was, and else terminated.

    Args:
        env: The environment to wrap.

    Raises:
        IncompatibleError: If the game has action masks and its actions are not all discrete.

    Examples:
        >>> from zoo_bridge.games import MatrixGame
        >>> Centralize(MatrixGame()).action_space("agent_0")
        MultiDiscrete([3 3])
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self.agents, self.teams, self.turn_based = (_AGENT,), {"team": (_AGENT,)}, False
        observations = Dict([(agent, env.observation_space(agent)) for agent in env.agents])
        self._observation_spaces = {_AGENT: observations}
        self._action_spaces = {_AGENT: _joint_space(env)}
        self._reward_spaces = {_AGENT: unbounded(env.reward_space(env.agents[0]).shape)}

    def _map_actions(self, actions: Actions) -> Actions:
        action = actions[_AGENT]
        if isinstance(self.action_space(_AGENT), Dict):
            return action
        by_agent, offset = {}, 0
        for agent in self.env.agents:
            space = self.env.action_space(agent)
            size = math.prod(space.shape or ())
            part = jnp.asarray(action)[offset : offset + size]
            by_agent[agent] = part.reshape(space.shape or ()).astype(device_dtype(space))
            offset += size
        return by_agent

    def _map_timestep(self, timestep: TimeStep) -> TimeStep:
        masks = {}
        if timestep.action_mask:
            parts = [shown_mask(self.env, agent, timestep) for agent in self.env.agents]
            masks[_AGENT] = jnp.concatenate(parts)
        by_the_rules = timestep.terminated.all(keepdims=True)
        return TimeStep(
            observation={_AGENT: dict(timestep.observation)},
            reward=timestep.reward.sum(axis=0, keepdims=True),
            raw_reward=timestep.raw_reward.sum(axis=0, keepdims=True),
            terminated=by_the_rules,
            truncated=timestep.done & ~by_the_rules,
            action_mask=masks,
            info=timestep.info,
            agent_info=jax.tree.map(lambda leaf: leaf[None], timestep.agent_info),
        )


def _joint_space(env: Env) -> Space:
    spaces = [env.action_space(agent) for agent in env.agents]
    if all(map(component_sizes, spaces)) or all(map(is_continuous, spaces)):
        low, high = (
            np.concatenate([side.ravel() for side in sides])
            for sides in zip(*map(bounds, spaces), strict=True)
        )
        return with_bounds(spaces[0], low, high, low.dtype)
    if jax.eval_shape(env.plain().reset, jax.random.key(0))[1].action_mask:
        raise IncompatibleError(
            f"Centralize would lose the action masks of {env.name}: its agents' actions {spaces} "
            "do not join into one MultiDiscrete. Keep the agents apart."
        )
    return Dict(list(zip(env.agents, spaces, strict=True)))
