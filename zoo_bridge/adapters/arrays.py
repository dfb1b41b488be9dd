"""Arrays from the device, in the forms that consumers expect."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple

from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import device_dtype

_MASKED = ("observation", "action_mask")


class InSpaceDtypes:
    """Gives arrays from the device their space's dtypes, such as int64, and its order of keys."""

    def __init__(self, space: Space) -> None:
        self._space = space
        is_nested = isinstance(space, Dict | Tuple)  # JAX has sorted the keys
        self.needed = is_nested or device_dtype(space) != space.dtype

    def __call__(self, value: PyTree) -> PyTree:
        return _typed(self._space, value) if self.needed else value


def _typed(space: Any, value: PyTree) -> PyTree:
    if isinstance(value, dict):
        parts = space.spaces
        # PettingZoo's games have this order, whatever their space's, and its tutorials rely on it.
        keys = _MASKED if len(parts) == 2 and _MASKED[0] in parts and _MASKED[1] in parts else parts
        return {key: _typed(parts[key], value[key]) for key in keys}
    if isinstance(value, tuple):
        return tuple(map(_typed, space.spaces, value))
    array = value.astype(space.dtype, copy=False)
    return array[()] if array.ndim == 0 and isinstance(space, Discrete) else array


def as_list(column: np.ndarray) -> list[Any]:
    """An array's rows, with Python values where they are scalars."""
    return column.tolist() if column.ndim == 1 else list(column)


def map_infos(function: Callable[[Any], Any], infos: dict[str, Any]) -> dict[str, Any]:
    """`function` on each array of nested infos."""
    return {
        key: map_infos(function, value) if isinstance(value, dict) else function(value)
        for key, value in infos.items()
    }


def rows(tree: PyTree, slots: np.ndarray) -> list[PyTree]:
    """One value for each of `slots`, from arrays over all slots, alone or in dicts and tuples."""
    if isinstance(tree, dict):
        values = zip(*(rows(part, slots) for part in tree.values()), strict=True)
        return [dict(zip(tree, row, strict=True)) for row in values] or [{} for _ in slots]
    if isinstance(tree, tuple):
        return list(zip(*(rows(part, slots) for part in tree), strict=True))
    return list(tree[slots])


def with_presence(
    infos: dict[str, Any], present: Any, own: Callable[[Any], Any] = np.ndarray.copy
) -> dict[str, Any]:
    """Gymnasium's layout: beside each key, `_key` marks the slots that have it."""
    marked = {}
    for key, value in infos.items():
        marked[key] = with_presence(value, present, own) if isinstance(value, dict) else value
        marked[f"_{key}"] = own(present)
    return marked


def spread(columns: dict[str, np.ndarray], some: np.ndarray, count: int) -> dict[str, np.ndarray]:
    """Columns of `count` rows, from those that hold only the rows `some`."""
    whole = {}
    for key, column in columns.items():
        blank = np.empty if column.dtype == object else np.zeros  # None, or 0
        whole[key] = blank((count, *column.shape[1:]), column.dtype)
        whole[key][some] = column
    return whole
