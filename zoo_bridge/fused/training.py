"""One update: from SB3's buffer and optimizer to the compiled loop, and back."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import explained_variance

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import ZooBridgeError
from zoo_bridge.fused.checks import TorchUpdate
from zoo_bridge.fused.collecting import HIDDEN_STATES
from zoo_bridge.fused.minibatches import in_sequence, shuffled
from zoo_bridge.fused.networks import ActorCritic, Batch, translate, weights_of
from zoo_bridge.fused.optimizer import Adam, check_optimizer, overwrite
from zoo_bridge.fused.update import (
    Coefficients,
    Losses,
    Minibatch,
    Samples,
    Update,
    UpdateState,
    Work,
)
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.runner.placement import Placement

_SMALL_MINIBATCH = 2**27  # rows times weights, up to which one thread is fastest
_CHECKED_SEQUENCES = 4


class DivergedError(ZooBridgeError, FloatingPointError):
    """A loss or a gradient is NaN or infinite. The weights are as they were before that step."""


def update(model: Any, placement: Placement, torch_train: Callable[[Any], None]) -> None:
    """Do what SB3's `train`, which is `torch_train`, does to `model`.

    Raises:
        UntranslatableError: JAX would do something else. Nothing is changed.
        DivergedError: A loss is not finite. The weights and the optimizer are not changed.
    """
    check_optimizer(model.policy)
    generator = np.random.get_state()
    try:
        _update(model, placement, torch_train, generator)
    except UntranslatableError:
        np.random.set_state(generator)  # so that SB3 draws the minibatches that it would have
        raise


def _update(
    model: Any, placement: Placement, torch_train: Callable[[Any], None], generator: Any
) -> None:
    optimizer = model.policy.optimizer
    minibatches, per_epoch = _minibatches(model, model.n_epochs)
    coefficients = _coefficients(model)
    states, given = _as_rows(model._extras.global_states), jax.tree.map(np.float32, coefficients)
    work = Work(_samples(model), states, minibatches, given)
    model._update_learning_rate(optimizer)
    run, network, tensors = _checked(model, torch_train, work, per_epoch, placement)
    if network.graph.is_random:
        work = work._replace(seed=np.uint32(torch.randint(2**32, ())))
    progress = run(work)
    _require_finite(progress, model)

    if progress.seen > progress.past_target_kl:  # it has taken a step
        optimizer.zero_grad()
        progress.adam.write_to(optimizer, tensors)
    for name, _ in network.graph.writes:
        overwrite(tensors[name], progress.others[name])
    epochs = -(-int(progress.seen) // per_epoch)
    model._n_updates += epochs
    losses = Losses(*progress.losses[: progress.seen].T)
    if progress.past_target_kl:
        # SB3 draws no minibatches for the epochs that it leaves out.
        np.random.set_state(generator)
        _minibatches(model, epochs)
        if model.verbose >= 1:
            print(f"Stopping early in epoch {epochs - 1}, at a KL of {losses.approx_kl[-1]:.2f}.")
    _log(model, losses, coefficients, last_epoch=slice((epochs - 1) * per_epoch, None))


def _checked(
    model: Any,
    torch_train: Callable[[Any], None],
    work: Work,
    per_epoch: int,
    placement: Placement,
) -> tuple[Callable[[Work], UpdateState], ActorCritic, dict[str, torch.Tensor]]:
    """The update as a function, once it has agreed with torch, and its network and tensors."""
    policy, optimizer, (rows, real, sequences) = model.policy, model.policy.optimizer, work[2]
    batch = Batch(
        observations=jax.tree.map(lambda x: x[rows[0]], work.samples.observations),
        masked=work.samples.action_masks is not None,
        sequences=sequences.keep.shape[-1] if sequences else 0,
        state_size=getattr(policy, "state_dim", 0),
    )
    network, tensors = translate(policy, batch, acting=False)
    weights = sum(one.numel() for one in policy.parameters() if one.requires_grad)
    small = batch.rows * weights <= _SMALL_MINIBATCH
    update = Update(network, bool(model.normalize_advantage), placement, small)

    def run(trained: frozenset[str], work: Work) -> UpdateState:
        adam = Adam(optimizer, {name: one for name, one in tensors.items() if name in trained})
        others = {name: one for name, one in tensors.items() if name not in trained}
        return update(adam, weights_of(others), work)

    def check() -> frozenset[str]:
        """The parameters that get a gradient. A padded last minibatch is compared too."""
        for index in sorted({0, (per_epoch - 1) * (real is not None and sequences is None)}):
            one = _as_sb3_has_it(work)._replace(only=np.int32(index))
            expected = TorchUpdate(model, torch_train, one)
            step = run(frozenset(expected.gradients), one)
            if not expected.finite:
                _require_finite(step, model)
            expected.require_same(step)
        return frozenset(expected.gradients)

    optimized = [id(one) for group in optimizer.param_groups for one in group["params"]]
    learning = [(id(one), one.requires_grad) for one in policy.parameters()]
    trained = model._verified((update, batch.form, per_epoch, *optimized, *learning), check)
    return functools.partial(run, trained), network, tensors


def _coefficients(model: Any) -> Coefficients:
    remaining = model._current_progress_remaining
    return Coefficients(
        clip_range=model.clip_range(remaining),
        clip_range_vf=model.clip_range_vf and model.clip_range_vf(remaining),
        ent_coef=model.ent_coef,
        vf_coef=model.vf_coef,
        max_grad_norm=model.max_grad_norm,
        target_kl=model.target_kl,
    )


def _as_sb3_has_it(work: Work) -> Work:
    """Work of the same shapes, without what SB3's loss lacks, and with no early stop."""
    samples, minibatches = work.samples, work.minibatches
    if samples.active is not None:
        samples = samples._replace(active=np.ones_like(samples.active))
    if (sequences := minibatches.sequences) is not None:
        # Torch unrolls an LSTM slowly, so only a few sequences count.
        count = sequences.keep.shape[-1]
        chosen = np.arange(minibatches.real.shape[1]) % count % -(-count // _CHECKED_SEQUENCES) == 0
        unspliced = sequences._replace(splice=np.zeros_like(sequences.splice))
        minibatches = minibatches._replace(real=minibatches.real & chosen, sequences=unspliced)
    coefficients = work.coefficients
    if coefficients.target_kl is not None:
        coefficients = coefficients._replace(target_kl=np.float32(math.inf))
    return work._replace(samples=samples, minibatches=minibatches, coefficients=coefficients)


def _by_step(buffer: RolloutBuffer, name: str) -> PyTree:
    """A buffer's array as `[steps, slots, ...]`, also after user code has drawn from it."""
    arrays = getattr(buffer, name, None)
    if not buffer.generator_ready:
        return arrays

    def unflatten(array: np.ndarray) -> np.ndarray:
        return array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(unflatten, arrays)


def _as_rows(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), arrays)


def _samples(model: Any) -> Samples:
    def rows(name: str) -> PyTree:
        return _as_rows(_by_step(model.rollout_buffer, name))

    figures = ("values", "log_probs", "advantages", "returns")
    masks = _as_rows(model._extras.action_masks)
    masks = rows("action_masks") if masks is None else masks
    return Samples(
        observations=rows("observations"),
        actions=rows("actions").astype(np.float32),
        **{name: rows(name).astype(np.float32, copy=False).ravel() for name in figures},
        action_masks=None if masks is None else masks.astype(bool),
        active=_as_rows(model._extras.active) if model.ignore_inactive else None,
    )


def _minibatches(model: Any, epochs: int) -> tuple[Minibatch, int]:
    """Those of all epochs, and how many each has."""
    buffer = model.rollout_buffer
    total = buffer.buffer_size * buffer.n_envs
    size = min(model.batch_size or total, total)
    if not hasattr(model.policy, "lstm_actor"):
        return shuffled(buffer.buffer_size, buffer.n_envs, size, epochs), -(-total // size)

    def states(name: str) -> np.ndarray:
        array = _by_step(buffer, name)
        return array.swapaxes(1, 2) if buffer.generator_ready else array

    starts = _by_step(buffer, "episode_starts").reshape(buffer.buffer_size, -1).astype(bool)
    return in_sequence(starts, jax.tree.map(states, HIDDEN_STATES), size, epochs), -(-total // size)


def _require_finite(progress: UpdateState, model: PPO) -> None:
    if progress.finite and all(np.isfinite(group.vector).all() for group in progress.adam.groups):
        return
    losses = Losses(*progress.losses[progress.seen - 1])
    parts = ("value_loss", "policy_gradient_loss", "entropy_loss")
    broken = [name for name in parts if not np.isfinite(getattr(losses, name))]
    raise diverged(model, broken[0] if broken else "gradient step")


def diverged(model: BaseAlgorithm, what: str) -> DivergedError:
    return DivergedError(
        f"PPO's {what} is NaN or infinite at {model.num_timesteps:,} timesteps. The weights have "
        "not taken it. Lower the learning rate, scale large rewards and observations down, or "
        "check the game with zb.check."
    )


def _log(model: PPO, losses: Losses, coefficients: Coefficients, last_epoch: slice) -> None:
    buffer, record = model.rollout_buffer, model.logger.record
    for name in ("entropy_loss", "policy_gradient_loss", "value_loss", "clip_fraction"):
        record(f"train/{name}", float(getattr(losses, name).mean()))
    record("train/approx_kl", losses.approx_kl[last_epoch].mean())
    record("train/loss", float(losses.loss[-1]))
    record(
        "train/explained_variance",
        explained_variance(buffer.values.ravel(), buffer.returns.ravel()),
    )
    if hasattr(model.policy, "log_std"):
        record("train/std", model.policy.log_std.exp().mean().item())
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    record("train/clip_range", coefficients.clip_range)
    if coefficients.clip_range_vf is not None:
        record("train/clip_range_vf", coefficients.clip_range_vf)
