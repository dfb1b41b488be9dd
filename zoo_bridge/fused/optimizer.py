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
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from zoo_bridge.core import PyTree
from zoo_bridge.core.node import ArrayT, Node
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.torch_state import as_array

_MOMENTS = ("exp_avg", "exp_avg_sq")


def check_optimizer(policy: Any) -> None:
    """Raise `UntranslatableError` unless `Adam` does what the policy's optimizer does."""
    optimizer = policy.optimizer
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
        raise UntranslatableError(f"its optimizer is {type(optimizer).__name__}, not Adam or AdamW")
    for option in ("amsgrad", "maximize", "capturable", "fused"):
        if any(group.get(option) for group in optimizer.param_groups):
            raise UntranslatableError(f"its optimizer has {option} set")
    hooks = (
        *(optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks),
        *(_global_optimizer_pre_hooks, _global_optimizer_post_hooks),
    )
    # A scheduler wraps `step` only to notice that it was called.
    replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
    if any(hooks) or replaced:
        raise UntranslatableError("its optimizer has a hook")
    for name, parameter in policy.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise UntranslatableError(f"the gradient of {name} has a hook")


class _Group(Node):
    """Parameters with equal settings and step count as one vector, which is faster to update."""

    data_fields = ("vector", "gradient", "state", "learning_rate")

    def __init__(
        self,
        parameters: Mapping[str, torch.Tensor],
        settings: dict[str, Any],
        states: Mapping[torch.Tensor, dict[str, torch.Tensor]],
        age: int,
    ) -> None:
        self.shapes = tuple((name, tuple(one.shape)) for name, one in parameters.items())
        self.vector = _joined(parameters.values())
        self.gradient = np.zeros_like(self.vector)  # of the last step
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

    def step(self, clipped: Array) -> Self:
        gradient = clipped
        if self.decay and not self.decoupled:
            gradient += self.decay * self.vector
        direction, state = optax.scale_by_adam(*self.constants).update(gradient, self.state)
        if self.decay and self.decoupled:
            direction += self.decay * self.vector
        vector = self.vector - self.learning_rate * direction
        return self.replace(vector=vector, gradient=clipped, state=state)


class Adam(Node):
    """Adam for the parameters that get a gradient, starting from their state in `optimizer`."""

    data_fields = ("groups",)

    def __init__(
        self, optimizer: torch.optim.Optimizer, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        names = {tensor: name for name, tensor in tensors.items()}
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

    def gradients(self) -> dict[str, PyTree]:
        """Those of the last step, clipped."""
        return {name: one for g in self.groups for name, one in g.parts(g.gradient).items()}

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
        """Put the weights and their gradients into `tensors`, and the state into `optimizer`."""
        for group in self.groups:
            age, *moments = group.state
            vectors = map(np.array, (group.vector, group.gradient, *moments))
            weights, gradients, *moments = map(group.parts, vectors)
            for name, weight in weights.items():
                tensor = tensors[name]
                tensor.detach().copy_(torch.from_numpy(weight))
                tensor.grad = torch.from_numpy(gradients[name]).to(tensor)
                optimizer.state[tensor] = {"step": torch.tensor(float(age))} | {
                    key: torch.from_numpy(moment[name]).to(tensor)
                    for key, moment in zip(_MOMENTS, moments, strict=True)
                }


def overwrite(tensor: torch.Tensor, array: ArrayLike) -> None:
    tensor.detach().copy_(torch.from_numpy(np.array(array)))


def _joined(tensors: Iterable[torch.Tensor]) -> np.ndarray:
    return np.concatenate([as_array(tensor, in_32_bits=True).ravel() for tensor in tensors])
