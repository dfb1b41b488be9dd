"""Fills SB3's rollout buffer from a whole rollout, with SB3's own networks."""

from typing import Any

import jax
import numpy as np
import torch
from gymnasium.spaces import Discrete
from stable_baselines3.common.utils import obs_as_tensor

from zoo_bridge.core.node import PyTree

# Rows for one pass of a network: few enough for its activations to stay in the cache.
_ROWS = 4096


def evaluated(
    policy: Any, observations: PyTree, actions: np.ndarray, masks: np.ndarray | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and log-probabilities `[steps, slots]` that the update will start from."""
    shape = actions.shape[:2]
    observations, actions, masks = jax.tree.map(_flat, (observations, actions, masks))
    chosen = torch.as_tensor(actions, device=policy.device)
    chosen = chosen.long() if isinstance(policy.action_space, Discrete) else chosen.float()
    parts = []
    with torch.no_grad():
        for rows in _chunks(len(actions)):
            options = {} if masks is None else {"action_masks": masks[rows]}
            seen = _as_tensor(policy, observations, rows)
            parts.append(policy.evaluate_actions(seen, chosen[rows], **options)[:2])
    values, log_probs = (torch.cat(column).reshape(shape) for column in zip(*parts, strict=True))
    return values, log_probs


def values_of(policy: Any, observations: PyTree) -> torch.Tensor:
    """The values of a batch of observations."""
    count = len(jax.tree.leaves(observations)[0])
    with torch.no_grad():
        parts = [policy.predict_values(_as_tensor(policy, observations, r)) for r in _chunks(count)]
    return torch.cat(parts).flatten()


def _as_tensor(policy: Any, observations: PyTree, rows: slice) -> Any:
    return obs_as_tensor(jax.tree.map(lambda leaf: leaf[rows], observations), policy.device)


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, *array.shape[2:])


def _chunks(count: int) -> list[slice]:
    return [slice(start, start + _ROWS) for start in range(0, count, _ROWS)]
