"""One update: from SB3's buffer and optimizer to the compiled loop, and back."""

import math

import jax
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import explained_variance

from zoo_bridge.core.errors import ZooBridgeError
from zoo_bridge.core.node import PyTree
from zoo_bridge.fused.collecting import HIDDEN_STATES
from zoo_bridge.fused.minibatches import in_sequence, shuffled
from zoo_bridge.fused.networks import ActorCritic
from zoo_bridge.fused.optimizer import Adam, overwrite
from zoo_bridge.fused.update import (
    Coefficients,
    Losses,
    Minibatch,
    Samples,
    UpdateState,
    compiled_update,
)
from zoo_bridge.policies.torch_state import as_array
from zoo_bridge.runner.placement import Placement

_SMALL_MINIBATCH = 2**27  # rows times weights, up to which one thread is fastest


class DivergedError(ZooBridgeError, FloatingPointError):
    """A loss or a gradient is NaN or infinite. The weights are as they were before that step."""


def minibatch_size(model: PPO) -> int:
    total = model.rollout_buffer.buffer_size * model.rollout_buffer.n_envs
    return min(model.batch_size or total, total)


def update(
    model: PPO, network: ActorCritic, tensors: dict[str, torch.Tensor], placement: Placement
) -> None:
    """Do what SB3's `train` does to `model`. If a loss is not finite, raise and change nothing."""
    optimizer = model.policy.optimizer
    model._update_learning_rate(optimizer)
    remaining = model._current_progress_remaining
    coefficients = Coefficients(
        clip_range=model.clip_range(remaining),  # type: ignore[operator]
        clip_range_vf=model.clip_range_vf and model.clip_range_vf(remaining),  # type: ignore[operator]
        ent_coef=model.ent_coef,
        vf_coef=model.vf_coef,
        max_grad_norm=model.max_grad_norm,
        target_kl=math.inf if model.target_kl is None else model.target_kl,
    )
    adam = Adam(optimizer, tensors)
    trained = adam.weights()
    generator = None if model.target_kl is None else np.random.get_state()
    minibatches = _minibatches(model, network, model.n_epochs)
    products = minibatch_size(model) * sum(map(np.size, trained.values()))
    progress: UpdateState = compiled_update(placement.shared, products <= _SMALL_MINIBATCH)(
        network,
        bool(model.normalize_advantage),
        placement.split if placement.sharded else None,
        adam,
        {
            name: as_array(tensor, in_32_bits=True)
            for name, tensor in tensors.items()
            if name not in trained
        },
        _samples(model),
        _rows(model.rollout_buffer, "global_states"),
        minibatches,
        jax.tree.map(np.float32, coefficients),
        np.uint32(torch.randint(2**32, ()).item() if network.uses_dropout else 0),
    )
    progress = jax.tree.map(np.asarray, progress)
    _require_finite(progress, model)

    progress.adam.write_to(optimizer, tensors)
    for name in network.running_statistics:
        overwrite(tensors[name], progress.others[name])
    per_epoch = len(minibatches.rows) // model.n_epochs
    epochs = -(-int(progress.seen) // per_epoch)
    model._n_updates += epochs
    losses = Losses(*progress.losses[: progress.seen].T)
    if generator is not None and progress.past_target_kl:
        # SB3 draws no minibatches for the epochs that it leaves out.
        np.random.set_state(generator)
        _minibatches(model, network, epochs)
        if model.verbose >= 1:
            print(f"Stopping early in epoch {epochs - 1}, at a KL of {losses.approx_kl[-1]:.2f}.")
    _log(model, losses, coefficients, last_epoch=slice((epochs - 1) * per_epoch, None))


def _by_step(buffer: RolloutBuffer, name: str) -> PyTree:
    """A buffer's array as `[steps, slots, ...]`, also after user code has drawn from it."""
    arrays = getattr(buffer, name, None)
    # `buffer.get` flattens the arrays that it knows.
    ours = name in ("active", "global_states") or (
        name == "action_masks" and not hasattr(buffer, "mask_dims")
    )
    if ours or not buffer.generator_ready:
        return arrays

    def unflatten(array: np.ndarray) -> np.ndarray:
        return array.reshape(buffer.n_envs, buffer.buffer_size, *array.shape[1:]).swapaxes(0, 1)

    return jax.tree.map(unflatten, arrays)


def _rows(buffer: RolloutBuffer, name: str) -> PyTree:
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), _by_step(buffer, name))


def _samples(model: PPO) -> Samples:
    buffer = model.rollout_buffer
    figures = ("values", "log_probs", "advantages", "returns")
    masks = _rows(buffer, "action_masks")
    return Samples(
        observations=_rows(buffer, "observations"),
        actions=_rows(buffer, "actions").astype(np.float32),
        **{name: _rows(buffer, name).astype(np.float32, copy=False).ravel() for name in figures},
        action_masks=None if masks is None else masks.astype(bool),
        active=_rows(buffer, "active") if model.ignore_inactive else None,  # type: ignore[attr-defined]
    )


def _minibatches(model: PPO, network: ActorCritic, epochs: int) -> Minibatch:
    buffer, size = model.rollout_buffer, minibatch_size(model)
    if not network.lstm_layers:
        return shuffled(buffer.buffer_size, buffer.n_envs, size, epochs)

    def states(name: str) -> np.ndarray:
        array = _by_step(buffer, name)
        return array.swapaxes(1, 2) if buffer.generator_ready else array

    starts = _by_step(buffer, "episode_starts").reshape(buffer.buffer_size, -1).astype(bool)
    names = HIDDEN_STATES[: 2 if network.critic_memory == "own" else 1]
    return in_sequence(starts, jax.tree.map(states, names), size, epochs)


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
