"""Compares the compiled rollout and update with torch, before anything that they give is used.

The programs that train are the ones compared, on the first real batch, so nothing more is compiled.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.logger import Logger
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import TorchDispatchMode

from zoo_bridge.core import PyTree
from zoo_bridge.fused.networks import with_agent_ids
from zoo_bridge.fused.policies import supplying
from zoo_bridge.fused.rollout import Transition
from zoo_bridge.fused.update import Coefficients, Losses, Minibatch, Samples, UpdateState, Work
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.tracing import explaining_failures
from zoo_bridge.policies.sb3.translation import require_close
from zoo_bridge.policies.torch_state import as_array, copy_modules

_DRAWS = {"bernoulli_", "rand", "rand_like", "randn", "randn_like"}


def torch_step(policy: Any, step: Transition, starts: np.ndarray) -> dict[str, PyTree]:
    """What torch gives for one step of a rollout. The policy's own errors pass through."""
    twin, masks, count = copy_modules(policy, "cpu"), step.decision.action_masks, len(starts)
    observation, states = _tensors(step.observation), None
    if step.global_state is not None:
        agents, slots = count // len(step.global_state), np.arange(count)
        states = _global_states(step.global_state, slots, agents)
    memory = [RNNStates(*_tensors(step.hidden)), _tensors(starts).float()] if step.hidden else []
    options = {"action_masks": np.array(masks)} if masks is not None and not memory else {}
    with torch.no_grad():
        with supplying(twin, masks if memory else None, states):
            _, values, _, *hidden = twin(observation, *memory, deterministic=True, **options)
        actions = _tensors(step.decision.actions)
        actions = actions.float() if policy.action_space.shape else actions.flatten()
        log_probs = twin.action_dist.log_prob(actions)
        # SB3 values the last observation of a truncated episode by itself.
        alone = [jax.tree.map(lambda x: x[:, :1], memory[0].vf), memory[1][:1]] if memory else []
        with supplying(twin, None, None if states is None else states[:1]):
            value = twin.predict_values(jax.tree.map(lambda x: x[:1], observation), *alone)
    return {"values": values, "log_probs": log_probs, "hidden": hidden, "value": value}


def check_rollout(policy: Any, history: Transition, starts: np.ndarray) -> None:
    """Raise `UntranslatableError` unless torch agrees with the rollout's first and last step."""
    steps = len(history.decision.values)
    for index in sorted({0, steps - 1}):
        step: Transition = jax.tree.map(lambda column: column[index], history)  # noqa: B023
        with explaining_failures():
            found = torch_step(policy, step, history.feedback.ended[index - 1] if index else starts)
        values = step.decision.values
        require_close("values", values, found["values"])
        require_close("values for a batch of 1", values[:1], found["value"], np.abs(values).max())
        require_close("log-probabilities", step.decision.log_probs, found["log_probs"])
        if index + 1 < steps:
            for ours, theirs in zip(
                *map(jax.tree.leaves, (history.hidden, found["hidden"])), strict=True
            ):
                require_close("hidden states", ours[index + 1], theirs)


class TorchUpdate:
    """SB3's own `train` on one minibatch, with a copy of the model, up to the optimizer's step.

    Attributes:
        gradients: Clipped, of each parameter that got one.
    """

    def __init__(self, model: Any, train: Callable[[Any], None], work: Work) -> None:
        samples, global_states, minibatches, coefficients, *_ = work
        rows, real, sequences = minibatch = jax.tree.map(lambda x: x[work.only], minibatches)
        extras: dict[str, Any] = {}
        if sequences is None:
            rows = rows if real is None else rows[real]
        else:
            rows, extras = _as_padded_sequences(minibatch)
        batch: Samples = _tensors(jax.tree.map(lambda column: column[rows], samples))
        data = SimpleNamespace(
            **batch._asdict(), **extras, old_values=batch.values, old_log_prob=batch.log_probs
        )
        states = None
        if global_states is not None:
            states = _global_states(global_states, rows, len(samples.values) // len(global_states))
        with explaining_failures():
            self._policy = policy = copy_modules(model.policy, "cpu", with_optimizer=True)
            twin = _for_one_step(model, policy, coefficients, data)
            with supplying(policy, batch.action_masks if extras else None, states), _NoChance():
                train(twin)
        self._logged = twin.logger.name_to_value
        self._advantage = max(1, np.abs(as_array(batch.advantages)).max())
        named = policy.named_parameters()
        self.gradients = {name: one.grad for name, one in named if one.grad is not None}
        optimized = {id(one) for group in policy.optimizer.param_groups for one in group["params"]}
        for name, parameter in policy.named_parameters():
            if name in self.gradients and id(parameter) not in optimized:
                raise UntranslatableError(f"{name} has a gradient, and its optimizer lacks it")

    @property
    def finite(self) -> bool:
        return all(gradient.isfinite().all() for gradient in self.gradients.values())

    def require_same(self, step: UpdateState) -> None:
        """Raise `UntranslatableError` unless JAX's step on the same minibatch agrees."""
        losses = Losses(*step.losses[step.seen - 1])
        for name, what, scale in (
            ("value_loss", "values", None),
            ("entropy_loss", "entropies", None),
            ("approx_kl", "log-probabilities", 1),
            ("policy_gradient_loss", "log-probabilities", self._advantage),
        ):
            require_close(what, getattr(losses, name), self._logged[f"train/{name}"], scale)
        for name, buffer in self._policy.named_buffers():
            if name in step.others:
                require_close(f"buffer {name}'s values", step.others[name], buffer)
        gradients = step.adam.gradients()
        _require_same_gradients(gradients, self.gradients)
        # From the same gradient, since Adam magnifies the rounding of one that is almost 0.
        before = {name: as_array(self._policy.get_parameter(name)).copy() for name in gradients}
        for name, gradient in gradients.items():
            self.gradients[name].copy_(torch.from_numpy(np.array(gradient)))
        with explaining_failures():
            type(self._policy.optimizer).step(self._policy.optimizer)
        for name, weight in step.adam.weights().items():
            moved = as_array(self._policy.get_parameter(name)) - before[name]
            slack = 1e-2 * np.abs(moved).max() + 1e-6 * np.abs(weight).max() + 1e-12
            if not np.abs(weight - before[name] - moved).max() <= slack:
                raise UntranslatableError(f"its optimizer's step on {name} differs in JAX")


def _require_same_gradients(ours: Mapping[str, np.ndarray], theirs: Mapping[str, Tensor]) -> None:
    sizes = {name: float(gradient.norm()) for name, gradient in theirs.items()}
    floor = 1e-6 + 1e-5 * np.linalg.norm([*sizes.values()])
    for name, gradient in theirs.items():
        # A unit at the kink of its ReLU may fall on either side.
        if not np.linalg.norm(ours.get(name, 0) - as_array(gradient)) <= 1e-2 * sizes[name] + floor:
            raise UntranslatableError(f"the gradient of {name} differs in JAX")
        if name not in ours:
            raise UntranslatableError(f"{name} has a gradient only in torch")


def _for_one_step(model: Any, policy: Any, coefficients: Coefficients, data: object) -> Any:
    """A model whose `train` evaluates this one minibatch, and leaves the gradient unused."""
    twin, evaluate = copy.copy(model), policy.evaluate_actions

    def evaluate_actions(*args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        results = evaluate(*args, **kwargs)
        _require_torchs_backward([one.grad_fn for one in results if one is not None])
        return results

    policy.evaluate_actions, policy.optimizer.step = evaluate_actions, lambda: None
    figures = {"values": np.arange(2.0), "returns": np.arange(2.0)}
    vars(twin).update(
        policy=policy,
        rollout_buffer=SimpleNamespace(get=lambda size: [data], **figures),
        n_epochs=1,
        target_kl=None,
        clip_range=lambda _: float(coefficients.clip_range),
        clip_range_vf=model.clip_range_vf and (lambda _: float(coefficients.clip_range_vf)),
        _update_learning_rate=lambda _: None,
        _logger=Logger(None, []),
    )
    return twin


def _require_torchs_backward(nodes: list[Any]) -> None:
    """A backward pass of the user's own may agree with ours now, and differ later."""
    seen = set()
    while nodes:
        if (node := nodes.pop()) is None or node in seen:
            continue
        if isinstance(node, BackwardCFunction):
            raise UntranslatableError(f"it has a backward pass of its own, {type(node).__name__}")
        seen.add(node)
        nodes += [earlier for earlier, _ in node.next_functions]


def _as_padded_sequences(minibatch: Minibatch) -> tuple[np.ndarray, dict[str, Any]]:
    """The rows by sequence, and what `RecurrentPPO` reads beside them.

    It pads its sequences and we do not, so half of these are padding. That shows a network whose
    rows depend on each other, as under batch normalization.
    """
    rows, real, sequences = minibatch
    assert sequences is not None
    counts = real.reshape(sequences.keep.shape).any(0)

    def padded(column: np.ndarray, padding: object) -> np.ndarray:
        by_sequence = column.reshape(sequences.keep.shape).T[counts].ravel()
        return np.concatenate([by_sequence, np.full_like(by_sequence, padding)])

    states = jax.tree.map(lambda state: np.tile(state[:, counts], (1, 2, 1)), sequences.first)
    extras = {"mask": padded(real, 0), "episode_starts": padded(1 - np.asarray(sequences.keep), 0)}
    return padded(rows, rows[0]), {**_tensors(extras), "lstm_states": RNNStates(*_tensors(states))}


def _global_states(states: Any, rows: np.ndarray, agents: int) -> Tensor:
    return _tensors(with_agent_ids(states[rows // agents], rows % agents, agents, np))  # type: ignore[arg-type]


def _tensors(arrays: PyTree) -> PyTree:
    def tensor(array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array, np.int64 if array.dtype == np.int32 else None))

    return jax.tree.map(tensor, arrays)


class _NoChance(TorchDispatchMode):
    """Every draw is 1, as in a graph whose `Chance` is off."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.overloadpacket.__name__ not in _DRAWS:
            return func(*args, **(kwargs or {}))
        with torch.random.fork_rng(devices=[]):
            return func(*args, **(kwargs or {})).fill_(1)
