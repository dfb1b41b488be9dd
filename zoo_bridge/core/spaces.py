"""Gymnasium spaces as trees of arrays."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.node import PyTree

# The keys and indices that lead from a `Dict` or `Tuple` to one of its parts.
SpacePath = tuple[str | int, ...]


def map_space(function: Callable[..., PyTree], space: Space, *values: PyTree) -> PyTree:
    """`function(leaf_space, *leaf_values)` for each array of a space, shaped like its values."""
    if isinstance(space, Dict):
        return {
            key: map_space(function, part, *(value[key] for value in values))
            for key, part in space.spaces.items()
        }
    if isinstance(space, Tuple):
        return tuple(
            map_space(function, part, *(value[index] for value in values))
            for index, part in enumerate(space.spaces)
        )
    if isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        return function(space, *values)
    raise UnsupportedError(
        f"{space} has no fixed array form. Use Box, Discrete, MultiDiscrete or MultiBinary, "
        "alone or inside Dict and Tuple."
    )


def space_leaves(space: Space, path: SpacePath = ()) -> list[tuple[SpacePath, Any]]:
    """Each array space inside `space` with the keys that lead to it, in the space's own order."""
    if not isinstance(space, Dict | Tuple):
        return [(path, map_space(lambda leaf: leaf, space))]
    parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    return [leaf for key, part in parts for leaf in space_leaves(part, (*path, key))]


def bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and greatest values of an array space, both inclusive, in its shape."""
    # New arrays, since JAX remembers the dtype that it gave an array, also when x64 changes.
    if isinstance(space, Box):
        return space.low.copy(), space.high.copy()
    if isinstance(space, MultiBinary):
        return np.zeros(space.shape, space.dtype), np.ones(space.shape, space.dtype)
    count = space.n if isinstance(space, Discrete) else space.nvec
    return np.array(space.start), np.asarray(space.start + count - 1)


def device_dtype(space: Space) -> np.dtype:
    """The dtype of an array space's values in JAX. Discrete values are int32, also with x64."""
    if isinstance(space, Discrete | MultiDiscrete):
        return np.dtype(np.int32)
    return np.dtype(jax.dtypes.canonicalize_dtype(space.dtype))


def placeholder(space: Space) -> PyTree:
    """The member of a space that is nearest to zero: the action of an agent that is not acting."""
    return map_space(lambda leaf: np.asarray(np.clip(0, *bounds(leaf)), device_dtype(leaf)), space)


def same_spaces(spaces: Iterable[Space | tuple[Space, ...]]) -> bool:
    """Whether all are equal in kind, shape, dtype and bounds."""
    first, *rest = spaces
    return all(space == first for space in rest)


def random_member(space: Space, key: jax.Array) -> PyTree:
    """A uniform draw from a space; normal or exponential where a `Box` lacks bounds."""
    keys = iter(jax.random.split(key, len(space_leaves(space))))

    def draw(leaf: Space) -> jax.Array:
        low, high = bounds(leaf)
        dtype = device_dtype(leaf)
        if not jnp.issubdtype(dtype, jnp.floating):
            limit = np.iinfo(np.int32).max - 1
            low, high = (np.clip(side.astype(np.float64), -limit, limit) for side in (low, high))
            values = jax.random.randint(
                next(keys), low.shape, low.astype(np.int32), high.astype(np.int32) + 1
            )
            return values.astype(dtype)
        has_low, has_high = np.isfinite(low), np.isfinite(high)
        low, high = np.where(has_low, low, 0), np.where(has_high, high, 0)
        unit = jax.random.uniform(next(keys), low.shape, minval=1e-7)
        values = jnp.clip(low * (1 - unit) + high * unit, low, high)
        if not (has_low & has_high).all():
            one_sided = jnp.where(has_low, low - jnp.log(unit), high + jnp.log(unit))
            unbounded = jnp.where(has_low | has_high, one_sided, jax.scipy.special.ndtri(unit))
            values = jnp.where(has_low & has_high, values, unbounded)
        return values.astype(dtype)

    return map_space(draw, space)
