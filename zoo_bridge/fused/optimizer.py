"""Torch's Adam in Optax. Between updates, its state is kept in torch's optimizer."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
import torch
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core.node import ArrayT, Node, PyTree
from zoo_bridge.policies.sb3.architecture import UntranslatableError
from zoo_bridge.policies.torch_state import as_array

_MOMENTS = ("exp_avg", "exp_avg_sq")


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Raise `UntranslatableError` unless `Adam` does what this optimizer does."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise UntranslatableError(f"its optimizer is {type(optimizer).__name__}, not Adam or AdamW")
    for option in ("amsgrad", "maximize", "capturable", "fused"):
        if any(group.get(option) for group in optimizer.param_groups):
            raise UntranslatableError(f"its optimizer has {option} set")


class _Group(Node):
    """Parameters with equal settings and step count as one vector, which is faster to update."""

    data_fields = ("vector", "state", "learning_rate")

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        settings: dict[str, Any],
        states: Mapping[torch.Tensor, dict[str, torch.Tensor]],
        age: int,
    ) -> None:
        self.shapes = tuple((name, tuple(one.shape)) for name, one in parameters.items())
        self.vector = _joined(parameters.values())
        moments = (
            _joined(
                states[one][name] if states.get(one) else torch.zeros_like(one)
                for one in parameters.values()
            )
            for name in _MOMENTS
        )
        self.state = optax.ScaleByAdamState(np.int32(age), *moments)
        self.learning_rate = np.float32(settings["lr"])
        self.constants = (*map(float, settings["betas"]), float(settings["eps"]))
        self.decay = float(settings["weight_decay"])
        self.decoupled = bool(settings.get("decoupled_weight_decay"))

    def parts(self, vector: ArrayT) -> dict[str, ArrayT]:
        """`vector`, a NumPy or JAX one, cut into the parameters' shapes."""
        parts, end = {}, 0
        for name, shape in self.shapes:
            parts[name] = vector[end : (end := end + math.prod(shape))].reshape(shape)
        return parts

    def step(self, gradient: Array) -> Self:
        if self.decay and not self.decoupled:
            gradient += self.decay * self.vector
        direction, state = optax.scale_by_adam(*self.constants).update(gradient, self.state)
        if self.decay and self.decoupled:
            direction += self.decay * self.vector
        return self.replace(vector=self.vector - self.learning_rate * direction, state=state)


class Adam(Node):
    """Adam for the trainable ones among `tensors`, starting from their state in `optimizer`."""

    data_fields = ("groups",)

    def __init__(
        self, optimizer: torch.optim.Optimizer, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        names = {tensor: name for name, tensor in tensors.items() if tensor.requires_grad}
        self.groups = []
        for settings in optimizer.param_groups:
            # A layer that was frozen for a while has taken fewer steps than the others.
            by_age: dict[int, dict[str, torch.Tensor]] = collections.defaultdict(dict)
            for one in filter(names.__contains__, settings["params"]):
                by_age[int(optimizer.state.get(one, {}).get("step", 0))][names[one]] = one
            self.groups += [
                _Group(found, settings, optimizer.state, age) for age, found in by_age.items()
            ]

    def weights(self) -> dict[str, PyTree]:
        return {
            name: part for group in self.groups for name, part in group.parts(group.vector).items()
        }

    def step(self, gradient: Mapping[str, Array], max_norm: Array) -> tuple[Self, Array]:
        """A step along the gradient, clipped as torch clips it, and its norm before that."""
        flat = [
            jnp.concatenate([gradient[name].ravel() for name, _ in g.shapes]) for g in self.groups
        ]
        norm = jnp.sqrt(sum(jnp.square(part).sum() for part in flat))
        scale = jnp.minimum(max_norm / (norm + 1e-6), 1)
        groups = [group.step(scale * part) for group, part in zip(self.groups, flat, strict=True)]
        return self.replace(groups=groups), norm

    def write_to(
        self, optimizer: torch.optim.Optimizer, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        """Put the weights into `tensors` and the state into `optimizer`."""
        for group in self.groups:
            age, *moments = group.state
            weights, *moments = (group.parts(np.asarray(one)) for one in (group.vector, *moments))
            for name, weight in weights.items():
                tensor = tensors[name]
                overwrite(tensor, weight)
                optimizer.state[tensor] = {"step": torch.tensor(float(age))} | {
                    key: torch.from_numpy(moment[name].copy()).to(tensor)
                    for key, moment in zip(_MOMENTS, moments, strict=True)
                }


def overwrite(tensor: torch.Tensor, array: ArrayLike) -> None:
    tensor.detach().copy_(torch.from_numpy(np.array(array)))


def _joined(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    return np.concatenate([as_array(tensor, in_32_bits=True).ravel() for tensor in tensors])
