"""Any observation as one vector."""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.env import State
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import bounds, map_space, space_leaves
from zoo_bridge.wrappers._base import ObservationWrapper
from zoo_bridge.wrappers._spaces import float_box
from zoo_bridge.wrappers.masking import refuse_outside_mask


class FlattenObservation(ObservationWrapper):
    """Turns each observation, and the global state, into one float32 vector.

    The layout is that of `gymnasium.spaces.flatten`: parts in the space's order, and discrete
    values one-hot.

    Args:
        env: The environment to wrap.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self._observation_spaces = {
            agent: _flat_space(env.observation_space(agent)) for agent in self.agents
        }
        if env.state_space is not None:
            self.state_space = _flat_space(env.state_space)

    def global_state(self, state: State) -> Array:
        whole = self.env.global_state(state)  # raises if there is no state_space
        return _flatten(cast(Space, self.env.state_space), whole)

    def _observe(self, agent: str, timestep: TimeStep) -> Array:
        return _flatten(self.env.observation_space(agent), timestep.observation[agent])


def _flat_space(space: Space) -> Box:
    lows, highs = [], []
    for _, leaf in space_leaves(space):
        choices = sum(component_sizes(leaf))
        low, high = (np.zeros(choices), np.ones(choices)) if choices else bounds(leaf)
        lows.append(low.ravel())
        highs.append(high.ravel())
    return float_box(np.concatenate(lows), np.concatenate(highs))


def _flatten(space: Space, observation: PyTree) -> Array:
    pieces: list[Array] = []

    def collect(leaf: Space, value: Array) -> None:
        if sizes := component_sizes(leaf):
            indices = jnp.ravel(value - bounds(leaf)[0])
            pieces.extend(jax.nn.one_hot(indices[at], size) for at, size in enumerate(sizes))
        else:
            pieces.append(jnp.ravel(value))

    map_space(collect, space, observation)
    return jnp.concatenate([piece.astype(jnp.float32) for piece in pieces])
