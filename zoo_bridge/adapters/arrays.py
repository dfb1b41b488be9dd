"""Arrays from the device in the forms that consumers expect: NumPy's, JAX's or torch's."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import InvalidArgumentError, import_extra
from zoo_bridge.core.memory import warn_of_preallocation
from zoo_bridge.core.spaces import device_dtype, map_space
from zoo_bridge.runner.placement import Devices

DeviceArray = Any  # a `jax.Array` or a `torch.Tensor`, by the kind
_MASKED = ("observation", "action_mask")
_ALIGNMENT = 64  # in bytes: what XLA's CPU code needs, and more than its GPU code does


class NumpyArrays:
    """Arrays on the host, which the caller owns."""

    on_device = False

    def check(self, devices: Devices) -> None:
        """Raise if this kind cannot be had from these devices."""

    def handed(self, tree: PyTree) -> PyTree:
        """The runner's arrays as this kind."""
        return tree

    def typing(self, space: Space) -> Callable[[PyTree], PyTree]:
        """A function that gives handed arrays their space's dtypes and its order of keys."""
        is_nested = isinstance(space, Dict | Tuple)  # JAX has sorted the keys
        needed = is_nested or device_dtype(space) != space.dtype
        return functools.partial(_typed, space) if needed else as_it_is

    def own(self, array: Any) -> Any:
        """An array that the caller can change without changing `array`."""
        return array.copy()

    def as_mask(self, legal: Any) -> Any:
        """An action mask in this kind's usual dtype: `space.sample(mask)` takes only int8."""
        return legal.view(np.int8)

    def to_host(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def from_host(self, array: np.ndarray, devices: Sequence[jax.Device]) -> Any:
        return array


class JaxArrays(NumpyArrays):
    """Arrays that stay on the device."""

    on_device = True

    def typing(self, space: Space) -> Callable[[PyTree], PyTree]:
        return as_it_is

    def own(self, array: DeviceArray) -> DeviceArray:
        return array  # nobody can change a JAX array

    def as_mask(self, legal: DeviceArray) -> DeviceArray:
        return legal

    def to_host(self, array: DeviceArray) -> np.ndarray:
        return np.asarray(jax.device_get(array))

    def from_host(self, array: np.ndarray, devices: Sequence[jax.Device]) -> DeviceArray:
        return self.handed(jax.device_put(array, devices[0] if len(devices) == 1 else None))

    def as_given(self, shapes: PyTree, actions: PyTree) -> PyTree:
        """The actions as JAX arrays, if they are on a device and have these shapes; else None."""

        def ready(like: jax.ShapeDtypeStruct, given: DeviceArray) -> jax.Array:
            array = self._to_jax(given)
            if array is None or array.shape != like.shape or array.dtype.kind == "c":
                raise ValueError
            return array

        with contextlib.suppress(ValueError):  # also for parts that are missing
            return jax.tree.map(ready, shapes, actions)
        return None

    def _to_jax(self, array: DeviceArray) -> jax.Array | None:
        return array if isinstance(array, jax.Array) else None


class TorchArrays(JaxArrays):
    """The same memory, as tensors."""

    def check(self, devices: Devices) -> None:
        import_extra("torch", "sb3", 'array="torch"')
        if (len(devices) if isinstance(devices, Sequence) else devices) not in (None, 0, 1):
            raise InvalidArgumentError(
                'A tensor lives on one device, so array="torch" takes one. Use array="jax".'
            )
        warn_of_preallocation()

    def handed(self, tree: PyTree) -> PyTree:
        import torch

        return jax.tree.map(torch.from_dlpack, tree)

    def typing(self, space: Space) -> Callable[[PyTree], PyTree]:
        return functools.partial(map_space, _in_dtype, space)

    def own(self, array: DeviceArray) -> DeviceArray:
        return array.clone()

    def to_host(self, array: DeviceArray) -> np.ndarray:
        return array.cpu().numpy() if hasattr(array, "cpu") else super().to_host(array)

    def _to_jax(self, array: DeviceArray) -> jax.Array | None:
        import torch

        if not isinstance(array, torch.Tensor):
            return super()._to_jax(array)
        if array.device.type != "cpu" and jax.default_backend() == "cpu":
            return None  # only torch has a GPU, so the actions go through the host
        if array.dtype == torch.int64:  # JAX would keep the low 32 bits, which may look sound
            limits = torch.iinfo(torch.int32)
            array = array.clamp(limits.min, limits.max).int()
        array = array.detach().contiguous()
        # A slice such as `actions[t]` can start anywhere, and XLA's GPU code refuses that.
        return jax.dlpack.from_dlpack(array.clone() if array.data_ptr() % _ALIGNMENT else array)


ARRAY_KINDS = {"numpy": NumpyArrays(), "jax": JaxArrays(), "torch": TorchArrays()}


def as_it_is(value: PyTree) -> PyTree:
    return value


def _in_dtype(space: Any, tensor: DeviceArray) -> DeviceArray:
    import torch

    return tensor.to(getattr(torch, space.dtype.name))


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


def with_presence(infos: dict[str, Any], present: Any, own: Callable[[Any], Any]) -> dict[str, Any]:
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
