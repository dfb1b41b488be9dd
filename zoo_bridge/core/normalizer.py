"""Fixed observation statistics, as a wrapper applies them and a snapshot keeps them."""

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from zoo_bridge.core.node import Node, PyTree


class Normalizer(Node):
    """Maps an observation to `clip((x - mean) / sqrt(variance + epsilon), -clip, clip)`.

    Args:
        mean: A pytree shaped like an observation, with None for a part that is left alone.
        variance: Shaped like `mean`.
        clip: The largest absolute value of a result.
        epsilon: Added to the variance.
    """

    data_fields = ("mean", "variance")

    def __init__(self, mean: PyTree, variance: PyTree, clip: float, epsilon: float) -> None:
        self.mean, self.variance = mean, variance
        self.clip, self.epsilon = float(clip), float(epsilon)

    def __call__(self, observation: PyTree) -> PyTree:
        if self.mean is None:
            return observation
        if isinstance(self.mean, dict):
            return {key: self._part(key)(value) for key, value in observation.items()}
        if isinstance(self.mean, tuple):
            return tuple(self._part(index)(value) for index, value in enumerate(observation))
        centred = jnp.asarray(observation, jnp.float32) - self.mean
        scaled = centred / jnp.sqrt(self.variance + self.epsilon)
        return jnp.clip(scaled, -self.clip, self.clip).astype(jnp.float32)

    def space(self, space: Space) -> Space:
        """Where the normalized observations from `space` lie."""
        if self.mean is None:
            return space
        if isinstance(space, Dict):
            return Dict([(key, self._part(key).space(part)) for key, part in space.spaces.items()])
        if isinstance(space, Tuple):
            return Tuple(self._part(index).space(part) for index, part in enumerate(space.spaces))
        return Box(-self.clip, self.clip, space.shape, np.float32)

    def _part(self, key: str | int) -> "Normalizer":
        return self.replace(mean=self.mean[key], variance=self.variance[key])
