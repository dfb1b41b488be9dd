"""The kinds of array that a vectorized adapter can give: NumPy's, JAX's and torch's."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

from zoo_bridge.adapters.arrays import InSpaceDtypes
from zoo_bridge.core.errors import InvalidArgumentError, import_extra
from zoo_bridge.core.memory import warn_of_preallocation
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import map_space
from zoo_bridge.runner.placement import Devices

if TYPE_CHECKING:
    import torch

DeviceArray = Any  # a `jax.Array` or a `torch.Tensor`, by the kind
_ALIGNMENT = 64  # in bytes: what XLA's CPU code needs, and more than its GPU code does


class NumpyArrays:
    """Arrays on the host, which the caller owns."""

    on_device = False

    def devices(self, given: Devices) -> Devices:
        """The devices for the runner, from those that the user has given."""
        return given

    def handed(self, tree: PyTree) -> PyTree:
        """The runner's arrays as this kind."""
        return tree

    def typing(self, space: Space) -> Callable[[PyTree], PyTree]:
        """A function that gives handed arrays the dtypes of their space."""
        return InSpaceDtypes(space)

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
        return _as_it_is

    def own(self, array: DeviceArray) -> DeviceArray:
        return array  # nobody can change a JAX array

    def as_mask(self, legal: DeviceArray) -> DeviceArray:
        return legal

    def to_host(self, array: DeviceArray) -> np.ndarray:
        return np.asarray(jax.device_get(array))

    def from_host(self, array: np.ndarray, devices: Sequence[jax.Device]) -> DeviceArray:
        return self.handed(jax.device_put(array, devices[0] if len(devices) == 1 else None))

    def as_given(self, space: Space, actions: PyTree, rows: int) -> PyTree:
        """The actions as JAX arrays, if they are on a device and in shape; else None."""
        if isinstance(space, Dict | Tuple):
            parts = dict(space.spaces if isinstance(space, Dict) else enumerate(space.spaces))
            given = dict(enumerate(actions)) if isinstance(actions, tuple) else actions
            if not isinstance(given, dict) or given.keys() != parts.keys():
                return None
            ready = {key: self.as_given(part, given[key], rows) for key, part in parts.items()}
            if any(part is None for part in ready.values()):
                return None
            return ready if isinstance(space, Dict) else tuple(ready.values())
        array = self._to_jax(actions)
        if array is None or array.shape != (rows, *(space.shape or ())):
            return None
        return None if jnp.issubdtype(array.dtype, jnp.complexfloating) else array

    def _to_jax(self, array: DeviceArray) -> jax.Array | None:
        return array if isinstance(array, jax.Array) else None


class TorchArrays(JaxArrays):
    """The same memory, as tensors."""

    def devices(self, given: Devices) -> Devices:
        import_extra("torch", "sb3", 'array="torch"')
        if (len(given) if isinstance(given, Sequence) else given) not in (None, 0, 1):
            raise InvalidArgumentError(
                'A tensor lives on one device, so array="torch" takes one. Use array="jax".'
            )
        warn_of_preallocation()
        return given

    def handed(self, tree: PyTree) -> PyTree:
        return jax.tree.map(_tensor, tree)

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
        return jax.dlpack.from_dlpack(_aligned(array.detach().contiguous()))


ARRAY_KINDS = {"numpy": NumpyArrays(), "jax": JaxArrays(), "torch": TorchArrays()}


def _as_it_is(value: PyTree) -> PyTree:
    return value


def _in_dtype(space: Any, tensor: DeviceArray) -> DeviceArray:
    import torch

    return tensor.to(getattr(torch, space.dtype.name))


def _aligned(tensor: "torch.Tensor") -> "torch.Tensor":
    """A slice such as `actions[t]` can start anywhere, and XLA's GPU code refuses that."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _tensor(array: jax.Array) -> "torch.Tensor":
    import torch

    return torch.from_dlpack(array)
