"""Copying, reading and restoring the torch modules in an object, without importing torch."""

import copy
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from zoo_bridge.core.errors import IncompatibleError, UnsupportedError

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")


def torch_modules(owner: object) -> dict[str, "nn.Module"]:
    """`owner` if it is a torch module, else those among its attributes, by a prefix for each."""
    if (torch := sys.modules.get("torch")) is None:
        return {}
    if isinstance(owner, torch.nn.Module):
        return {"": owner}
    attributes = getattr(owner, "__dict__", {}).items()
    return {f"{name}.": part for name, part in attributes if isinstance(part, torch.nn.Module)}


def copy_modules(owner: T, device: str | None = None, *, with_optimizer: bool = False) -> T:
    """A deep copy of an object that holds torch modules, moved to `device` if one is given."""
    import torch

    def deep_copy(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Distributions keep results of the last forward pass, which torch refuses to copy.
        if function is torch.Tensor.__deepcopy__ and not isinstance(args[0], torch.nn.Parameter):
            return args[0].detach().to(device, copy=True).requires_grad_(args[0].requires_grad)
        return function(*args, **(kwargs or {}))

    detaching = type(
        "Detaching", (torch.overrides.TorchFunctionMode,), {"__torch_function__": deep_copy}
    )
    parts = [part for module in torch_modules(owner).values() for part in module.modules()]
    copies: dict[int, object] = {
        id(value): None
        for part in (owner, *parts)
        for value in vars(part).values()
        if isinstance(value, torch.optim.Optimizer) and not with_optimizer
    }
    for one in (parameter for part in parts for parameter in part.parameters(recurse=False)):
        copies[id(one)] = type(one)(one.detach().to(device, copy=True), one.requires_grad)
    with detaching(), torch.no_grad():  # TorchScript clones its parameters
        return copy.deepcopy(owner, copies)


def frozen_copy(owner: T) -> T:
    """A copy that further training cannot change; `owner` itself if it holds no torch module."""
    if not torch_modules(owner):
        return owner
    try:
        clone = copy_modules(owner)
    except Exception as error:
        raise UnsupportedError(
            f"This {type(owner).__name__} cannot be copied ({error}), so training would change "
            "it as an opponent. If that is what you want, call it from a HostPolicy."
        ) from error
    for module in torch_modules(clone).values():
        module.eval().requires_grad_(False)
    return clone


def read_tensors(owner: object) -> dict[str, np.ndarray]:
    """The parameters and buffers of the torch modules in `owner`."""
    return {
        prefix + name: as_array(tensor)
        for prefix, module in torch_modules(owner).items()
        for name, tensor in module.state_dict().items()
    }


def as_array(value: object, *, in_32_bits: bool = False) -> np.ndarray:
    """A torch tensor on any device, or anything that NumPy takes, as an array. It may be a view.

    With `in_32_bits`, a tensor of floats becomes float32 and one of int64 int32, as in JAX.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16 or (in_32_bits and value.is_floating_point()):
        value = value.float()
    elif in_32_bits and value.dtype == torch.int64:
        value = value.int()
    return value.numpy(force=True)


def with_tensors(owner: T, tensors: Mapping[str, np.ndarray]) -> T:
    """A frozen copy of `owner` that holds what `read_tensors` gave for another of its kind."""
    have, want = (
        {(name, array.shape) for name, array in arrays.items()}
        for arrays in (read_tensors(owner), tensors)
    )
    if have != want:
        raise IncompatibleError(
            f"its torch modules differ from the stored ones in {sorted(have ^ want)[:4]}"
        )
    clone = frozen_copy(owner)
    for prefix, module in torch_modules(clone).items():
        tensor = sys.modules["torch"].tensor
        module.load_state_dict(
            {name: tensor(tensors[prefix + name]) for name in module.state_dict()}
        )
    return clone
