"""Fixed observation statistics, as a wrapper applies them and a snapshot keeps them."""

from types import ModuleType
from typing import Self

import jax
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
        remainder: Shaped like `mean`, and added to it: what float32 cannot hold of it.
    """

    data_fields = ("mean", "variance", "remainder")
    remainder: PyTree = None

    def __init__(
        self, mean: PyTree, variance: PyTree, clip: float, epsilon: float, remainder: PyTree = None
    ) -> None:
        self.mean, self.variance, self.remainder = mean, variance, remainder
        self.clip, self.epsilon = float(clip), float(epsilon)

    @classmethod
    def from_float64(cls, mean: PyTree, variance: PyTree, clip: float, epsilon: float) -> Self:
        """For SB3's moments. An almost constant feature would magnify the rounding of its mean."""
        rounded, variance = jax.tree.map(lambda one: np.array(one, np.float32), (mean, variance))
        remainder = jax.tree.map(lambda a, b: np.array(a - b, np.float32), mean, rounded)
        clip = min(clip, float(np.finfo(np.float32).max))
        return cls(rounded, variance, clip, epsilon, remainder)

    def __call__(self, observation: PyTree, xp: ModuleType = jnp) -> PyTree:
        """One observation or a batch, normalized. `xp` may be NumPy."""
        if self.mean is None:
            return observation
        if isinstance(self.mean, dict):
            return {key: self.part(key)(value, xp) for key, value in observation.items()}
        if isinstance(self.mean, tuple):
            return tuple(self.part(index)(value, xp) for index, value in enumerate(observation))
        centred = xp.asarray(observation, np.float32) - self.mean
        if self.remainder is not None:
            centred = centred - self.remainder
        scaled = centred / xp.sqrt(self.variance + self.epsilon)
        return xp.clip(scaled, -self.clip, self.clip).astype(np.float32)

    def space(self, space: Space) -> Space:
        """Where the normalized observations from `space` lie."""
        if self.mean is None:
            return space
        if isinstance(space, Dict):
            return Dict([(key, self.part(key).space(part)) for key, part in space.spaces.items()])
        if isinstance(space, Tuple):
            return Tuple(self.part(index).space(part) for index, part in enumerate(space.spaces))
        return Box(-self.clip, self.clip, space.shape, np.float32)

    def part(self, key: str | int) -> "Normalizer":
        """The normalizer of one item of a dict or a tuple."""
        remainder = None if self.remainder is None else self.remainder[key]
        return self.replace(mean=self.mean[key], variance=self.variance[key], remainder=remainder)
