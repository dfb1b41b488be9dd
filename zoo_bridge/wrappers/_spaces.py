"""Building the spaces that wrappers declare."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jax import Array
from jax.typing import ArrayLike

from zoo_bridge.core.errors import InvalidArgumentError, real_number
from zoo_bridge.core.memory import require_memory
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import SpacePath, bounds, device_dtype, map_space

MASK_KEY = "action_mask"

# Suites write "no bound" as infinity, as the largest float32 or as the end of int32.
_NO_BOUND = 2**31 - 1
# A Box keeps two bounds and two flags for each entry, and copies the bounds that it is given.
_BYTES_PER_BOUNDED_ENTRY = 18


def rebuild(function: Callable[..., Space], space: Space, *others: PyTree) -> Space:
    """`space` with each array space replaced by `function` of it and of its matches in `others`."""
    if isinstance(space, Dict):
        return Dict(
            [
                (key, rebuild(function, part, *(other[key] for other in others)))
                for key, part in space.spaces.items()
            ]
        )
    if isinstance(space, Tuple):
        return Tuple(rebuild(function, *parts) for parts in zip(space, *others, strict=True))
    return map_space(function, space, *others)


def with_bounds(kind: Space, low: np.ndarray, high: np.ndarray, dtype: Any = None) -> Space:
    """An array space like `kind` with other bounds, and with their shape."""
    if isinstance(kind, Box):
        dtype = dtype or kind.dtype
        return Box(np.asarray(low, dtype), np.asarray(high, dtype), np.shape(low), dtype)
    if isinstance(kind, MultiBinary):
        return MultiBinary(len(low) if low.ndim == 1 else low.shape)
    if np.ndim(low) == 0:
        return Discrete(int(high - low + 1), start=int(low))
    return MultiDiscrete(high - low + 1, start=low)


def in_dtype(space: Space, value: ArrayLike) -> Array:
    """`value` in an array space's dtype. Floats stay floats, so that no fraction is lost unseen."""
    value, dtype = jnp.asarray(value), device_dtype(space)
    cuts = jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(dtype, jnp.floating)
    return value if cuts else value.astype(dtype)


def require_room(name: str, count: int, entries: int) -> None:
    """Refuse a `count` if the bounds of spaces with `count * entries` entries would not fit."""
    require_memory(name, count, 0, on_host=count * entries * _BYTES_PER_BOUNDED_ENTRY)


def float_box(low: np.ndarray, high: np.ndarray) -> Box:
    with np.errstate(over="ignore"):  # a float64 bound beyond float32 becomes infinite
        low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    return Box(low, high, low.shape, np.float32)


def unbounded(shape: tuple[int, ...] | None) -> Box:
    return Box(-np.inf, np.inf, shape, np.float32)


def has_bounds(space: Box) -> np.ndarray:
    """Which entries have a real bound on both sides."""
    low, high = (side.astype(np.float64) for side in bounds(space))
    return np.asarray((low > -_NO_BOUND) & (high < _NO_BOUND))


def is_continuous(space: Space) -> bool:
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)


def measurements(space: Space, path: SpacePath = ()) -> PyTree:
    """A tree like the space's values: the path of each `Box` but action masks, None elsewhere."""
    if isinstance(space, Dict):
        return {key: measurements(part, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(measurements(part, (*path, index)) for index, part in enumerate(space))
    return path if isinstance(space, Box) and MASK_KEY not in path else None


def interval(low: object, high: object) -> tuple[float, float]:
    """The arguments `low` and `high` as floats, or an error."""
    ends = real_number("low", low, -math.inf), real_number("high", high, -math.inf)
    if ends[0] >= ends[1]:
        raise InvalidArgumentError(f"low must be less than high, not {low!r} and {high!r}.")
    return ends
