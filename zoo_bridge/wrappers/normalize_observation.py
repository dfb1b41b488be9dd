"""Observations scaled by the bounds of their space."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.env import State
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import SpacePath, map_space
from zoo_bridge.wrappers._base import ObservationWrapper
from zoo_bridge.wrappers._spaces import float_box, has_bounds, interval, measurements, rebuild


class NormalizeObservation(ObservationWrapper):
    """Maps each `Box`'s bounds linearly onto `[low, high]`, in observations and the global state.

    The results are float32, in the same shapes. An entry that lacks a bound keeps its value, and
    one whose bounds are equal goes to the middle. Discrete parts and action masks are left alone.
    For unbounded observations, see `RunningNormalizeObservation`.

    Args:
        env: The environment to wrap.
        low: What the lower bound becomes.
        high: What the upper bound becomes.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> NormalizeObservation(KuhnPoker()).observation_space("player_0")
        Box(-1.0, 1.0, (11,), float32)
    """

    def __init__(self, env: Env, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__(env)
        self.low, self.high = interval(low, high)
        self._observation_spaces = {
            agent: self._scaled_space(env.observation_space(agent)) for agent in self.agents
        }
        if env.state_space is not None:
            self.state_space = self._scaled_space(env.state_space)

    def global_state(self, state: State) -> PyTree:
        return self._scaled(self.env.state_space, self.env.global_state(state))

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        return self._scaled(self.env.observation_space(agent), timestep.observation[agent])

    def _scaled_space(self, space: Space) -> Space:
        def scale(leaf: Box, path: SpacePath | None) -> Space:
            if path is None:
                return leaf
            bounded = has_bounds(leaf)
            return float_box(
                np.where(bounded, self.low, leaf.low.astype(np.float64)),
                np.where(bounded, self.high, leaf.high.astype(np.float64)),
            )

        return rebuild(scale, space, measurements(space))

    def _scaled(self, space: Any, observation: PyTree) -> PyTree:
        def scale(leaf: Box, path: SpacePath | None, value: Array) -> Array:
            if path is None:
                return value
            value = jnp.asarray(value, jnp.float32)
            if not (bounded := has_bounds(leaf)).any():
                return value
            low, high = (
                np.where(bounded, side, 0.0).astype(float) for side in (leaf.low, leaf.high)
            )
            slope = (self.high - self.low) / np.where(high > low, high - low, np.inf)
            centred = value - np.asarray((low + high) / 2, np.float32)
            scaled = centred * np.asarray(slope, np.float32) + (self.low + self.high) / 2
            # Rounding could carry a value at a bound out of the space.
            scaled = jnp.clip(scaled, self.low, self.high)
            return scaled if bounded.all() else jnp.where(bounded, scaled, value)

        return map_space(scale, space, measurements(space), observation)
