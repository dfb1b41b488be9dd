"""Refuses to train or score a Stable-Baselines3 model on statistics that it did not learn with.

SB3 does not tell an environment which model uses it, so a reset reads that from the call stack.
This module does not import SB3 at the top, since `to_gymnasium` works without it.
"""

import copy
import inspect
import sys
import traceback
from types import FrameType
from typing import Any

import jax
from gymnasium import Space

from zoo_bridge.adapters.base import Adapter, StatisticsSource
from zoo_bridge.core import Env, layers
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.learnable import SB3_MODULES, adapters_under, is_maskable
from zoo_bridge.wrappers import RunningNormalizeObservation


def sb3_frames() -> list[FrameType]:
    """The functions of SB3 that are running in this thread, the innermost first."""
    if "stable_baselines3" not in sys.modules:
        return []
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [one for one in frames if one.f_globals.get("__name__", "").startswith(SB3_MODULES)]


def observation_normalizer(game: Env) -> Any:
    """The layer that keeps observation statistics, or None."""
    return next((one for one in layers(game) if isinstance(one, RunningNormalizeObservation)), None)


def record_inputs(
    action_space: Space, adapter: Adapter, vec_normalize: bool = False, use_masking: bool = True
) -> None:
    """Note what shapes a model's inputs on an action space, which every saved model holds.

    SB3's wrappers make new observation spaces, but pass this one on. The note is plain JSON.
    """
    from zoo_bridge.wrappers.records import wrappers_in_play  # which loads pydantic

    vars(action_space)["zoo_bridge"] = {
        "version": 1,
        "wrappers": wrappers_in_play(adapter.game),
        "masks": use_masking and adapter.has_masks,
        "vec_normalize": vec_normalize,
    }


def check_reset(adapter: Adapter, frames: list[FrameType]) -> None:
    """Raise if `learn` or `evaluate_policy` is about to give its model the wrong inputs."""
    for frame in frames:
        if frame.f_code.co_name == "evaluate_policy":
            model, venv = frame.f_locals.get("model"), frame.f_locals.get("env")
            if adapter in adapters_under(venv):
                _check_evaluation(adapter, model, venv)
                if "use_masking" not in frame.f_locals:  # SB3's own, which knows no masks
                    _require_unmasked(model)
            return
        if frame.f_code.co_name == "_setup_learn":
            model = frame.f_locals["self"]
            if adapter in adapters_under(model.get_env()):
                _check_training(adapter, model)
                # A copy, since other models may share the space, or a file may have brought it.
                model.action_space = copy.copy(model.action_space)
                normalized = _is_normalized_by_sb3(model.get_env())
                use_masking = all(one.f_locals.get("use_masking", True) for one in frames)
                record_inputs(model.action_space, adapter, normalized, use_masking)
            return


def _check_training(adapter: Adapter, model: Any) -> None:
    if observation_normalizer(adapter.game) is None:
        return
    if _has_learned(model) and _is_blank(adapter):
        raise IncompatibleError(
            f"This model has learned on normalized observations, but those of {adapter.game!r} "
            "have blank statistics, since SB3 does not save them with a model. Pass the "
            "get_statistics() of the environment that it learned on to set_statistics(). To "
            "train on with blank ones, pass this environment's own."
        )
    _require_true_replay(model)
    if adapter._statistics_source is StatisticsSource.OTHER_ENV:
        adapter.set_statistics(frozen=False)
    elif adapter._statistics_source is StatisticsSource.UNTRAINED_PLAY:
        adapter._statistics_source = None


def _check_evaluation(adapter: Adapter, model: Any, venv: Any) -> None:
    if observation_normalizer(adapter.game) is None:
        if _takes_normalized(model) and not _is_normalized_by_sb3(venv):
            raise IncompatibleError(
                f"This model takes normalized observations, but {adapter.game!r} does not "
                f"normalize them. Wrap it in RunningNormalizeObservation too, and pass the "
                "get_statistics() of the environment that the model learned on to set_statistics()."
            )
    elif _is_blank(adapter):
        if _has_learned(model):
            raise IncompatibleError(
                f"A trained model would be scored on {adapter.game!r} without the observation "
                "statistics that it learned with. First call set_statistics("
                "training_env.get_statistics(), frozen=True). EvalCallback does so by itself if "
                "both of its environments are from zb.to_sb3."
            )
        adapter._statistics_source = StatisticsSource.UNTRAINED_PLAY


def _require_unmasked(model: Any) -> None:
    maskable = is_maskable(getattr(model, "policy", model))
    if maskable and getattr(model.action_space, "zoo_bridge", {}).get("masks"):
        raise IncompatibleError(
            "This model learns with action masks, and SB3's evaluate_policy and EvalCallback would "
            "score it without them. Use evaluate_policy or MaskableEvalCallback from "
            "sb3_contrib.common.maskable, or zoo_bridge.selfplay.evaluate."
        )


def _require_true_replay(model: Any) -> None:
    """A replay buffer takes its steps from the outermost `VecNormalize`, which may be ours."""
    from stable_baselines3.common import vec_env

    wrapper, venv = model.get_vec_normalize_env(), model.get_env()
    if not hasattr(model, "replay_buffer") or not hasattr(type(wrapper), "stands_for_adapter"):
        return
    while type(venv) in (vec_env.VecCheckNan, vec_env.VecMonitor, vec_env.VecVideoRecorder):
        venv = venv.venv
    if venv is not wrapper:
        raise IncompatibleError(
            f"SB3 would fill the replay buffer from inside {type(venv).__name__}, because it "
            f"takes RunningNormalizeObservation for a VecNormalize. Put VecNormalize(venv, "
            "norm_obs=False, norm_reward=False) around all other wrappers."
        )


def _is_normalized_by_sb3(venv: Any) -> bool:
    from stable_baselines3.common.vec_env import unwrap_vec_normalize

    wrapper = unwrap_vec_normalize(venv)
    return wrapper is not None and (wrapper.norm_obs or _is_normalized_by_sb3(wrapper.venv))


def _has_learned(model: object) -> bool:
    # `learn` may have set the count of steps back to 0. A bare policy has neither count.
    return getattr(model, "num_timesteps", 0) > 0 or getattr(model, "_n_updates", 0) > 0


def _takes_normalized(model: object) -> bool:
    record = getattr(getattr(model, "action_space", None), "zoo_bridge", {})
    names = (wrapper["name"] for wrapper in record.get("wrappers", ()))
    return any(name.startswith(RunningNormalizeObservation.__name__) for name in names)


def _is_blank(adapter: Adapter) -> bool:
    """Whether no model has learned with its observation statistics, and nobody has given any."""
    if adapter._statistics_source is not None:
        return adapter._statistics_source is StatisticsSource.UNTRAINED_PLAY
    moments = adapter.get_statistics()["observation"]
    start = {"mean": 0, "var": 1}
    unmoved = all(
        (a == start[name]).all() for name in start for a in jax.tree.leaves(moments[name])
    )
    return unmoved and all(count < 1 for count in jax.tree.leaves(moments["count"]))
