"""The only patch to another library: SB3's buffers under `VecNormalize`, for boards of integers.

`VecNormalize` makes floats of a board, and SB3's buffers cast them back to the dtype of the space,
where -0.3 is True. Declaring floats would not do: a loaded model takes its space from its file,
and SB3 never shows an environment its model. So two of SB3's methods are extended once such a board
is adapted. For any other environment they only call the originals.
"""

import copy
import functools
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from zoo_bridge._process import when_imported
from zoo_bridge.core.learnable import adapters_under
from zoo_bridge.core.spaces import space_leaves

_TERMINAL = "terminal_observation"


def support(observation_space: Space) -> None:
    """Let `VecNormalize` work on this space, if it holds a board."""
    if any(_is_board(leaf) for _, leaf in space_leaves(observation_space)):
        when_imported("stable_baselines3", _install)


@functools.cache
def _install(_: ModuleType) -> None:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

    setup_learn, store_transition = BaseAlgorithm._setup_learn, OffPolicyAlgorithm._store_transition

    @functools.wraps(setup_learn)
    def _setup_learn(self: Any, *args: Any, **kwargs: Any) -> Any:
        buffer = getattr(self, "rollout_buffer", None)
        if buffer is not None and (wrapper := _normalizer(self)):
            buffer.observation_space = _with_floats(buffer.observation_space, wrapper.norm_obs_keys)
        return setup_learn(self, *args, **kwargs)

    @functools.wraps(store_transition)
    def _store_transition(
        self: Any,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        step = self, replay_buffer, buffer_action, new_obs, reward, dones
        if not (np.any(dones) and (wrapper := _normalizer(self))):
            store_transition(*step, infos)
            return
        # SB3 stores `old_obs` as the next observation wherever an info has no last one.
        first, wrapper.old_obs = wrapper.old_obs, _with_last_observations(wrapper, dones, infos)
        try:
            store_transition(*step, [info | {_TERMINAL: None} for info in infos])
        finally:
            wrapper.old_obs = first
        self._last_original_obs = wrapper.get_original_obs()

    BaseAlgorithm._setup_learn = _setup_learn  # type: ignore[method-assign]
    OffPolicyAlgorithm._store_transition = _store_transition  # type: ignore[method-assign]


def _normalizer(model: Any) -> Any:
    """The model's `VecNormalize`, if that normalizes the observations of one of our adapters."""
    wrapper = model.get_vec_normalize_env()
    return wrapper if adapters_under(wrapper) and wrapper.norm_obs else None


def _is_board(space: Space) -> bool:
    return isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating)


def _with_floats(space: Space, keys: list[str] | None = None) -> Space:
    if isinstance(space, Dict):
        return Dict([(k, _with_floats(v) if k in (keys or ()) else v) for k, v in space.items()])
    return Box(-np.inf, np.inf, space.shape, np.float32) if _is_board(space) else space


def _with_last_observations(wrapper: Any, dones: np.ndarray, infos: list[dict[str, Any]]) -> Any:
    """The step's unnormalized observations, with the last one of each episode that ended."""
    observations = copy.deepcopy(wrapper.old_obs)
    for slot in np.flatnonzero(dones):
        if (seen := infos[slot].get(_TERMINAL)) is None:
            continue
        plain = wrapper.unnormalize_obs(seen)
        if isinstance(observations, dict):
            parts = [(observations[key], plain[key], seen[key]) for key in observations]
        else:
            parts = [(observations, plain, seen)]
        for batch, values, normalized in parts:
            inexact = batch.dtype.kind != "f" and np.asarray(values).dtype.kind == "f"
            batch[slot] = _whole(values, normalized, wrapper.clip_obs) if inexact else values
    return observations


def _whole(values: np.ndarray, normalized: np.ndarray, clip: float) -> np.ndarray:
    """The nearest whole numbers. A value that was clipped lay further out: a rare piece, say."""
    further = np.where(normalized > 0, np.ceil(values), np.floor(values))
    return np.where(np.abs(normalized) < np.float32(clip), np.rint(values), further)
