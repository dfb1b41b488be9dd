"""One observation space and one action space for unequal agents."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, of_agent
from zoo_bridge.core.masks import component_sizes, full_mask
from zoo_bridge.core.node import ArrayT, PyTree
from zoo_bridge.core.spaces import SpacePath, bounds, device_dtype, map_space, space_leaves
from zoo_bridge.wrappers._base import ObservationWrapper
from zoo_bridge.wrappers._spaces import in_dtype, rebuild, with_bounds
from zoo_bridge.wrappers.actions import clip_to
from zoo_bridge.wrappers.masking import refuse_outside_mask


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

    def action_space(self, agent: str) -> Space:
        return of_agent(self._action_spaces, agent)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        if self._pads_actions:
            actions = {
                agent: map_space(_own_action, self.env.action_space(agent), actions[agent])
                for agent in self.agents
            }
        return super().step(state, actions, key)

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        def pad(leaf: Space, value: Array) -> Array:
            return _padded(jnp, in_dtype(leaf, value), leaf.shape or ())

        return map_space(pad, self.observation_space(agent), timestep.observation[agent])

    def _observed(self, timestep: TimeStep) -> TimeStep:
        takes_masks = component_sizes(self.action_space(self.agents[0]))
        if takes_masks and (self._pads_actions or timestep.action_mask):
            masks = {agent: self._mask(agent, timestep) for agent in self.agents}
            timestep = timestep.replace(action_mask=masks)
        return super()._observed(timestep)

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
        return clip_to(leaf, action)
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
