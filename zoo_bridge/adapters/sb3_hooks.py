"""Wrappers around six of Stable-Baselines3's functions, which do nothing for other environments.

SB3 tells an environment nothing about the model that uses it, and keeps no running statistics but
those of its own `VecNormalize`. Without these, training would go wrong silently.
"""

import contextvars
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import wrapt
from gymnasium import Space
from gymnasium.spaces import Box, Dict

from zoo_bridge.adapters.base import Adapter
from zoo_bridge.core.node import PyTree

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor, VecNormalize

# wrapt calls each wrapper with the function, its object, and its arguments.
Method = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
making_vec_monitor = contextvars.ContextVar("making_vec_monitor", default=False)


def _setup_learn(method: Method, model: "BaseAlgorithm", args: Args, kwargs: Kwargs) -> object:
    """A model learns on with the statistics that it has learned with, and stores what it sees."""
    for adapter in _adapters(model.get_env()):
        if adapter._borrows_statistics:
            adapter.set_statistics(frozen=False)
        if _has_learnt(model):
            _keep_statistics(adapter, "This model has been trained")
        _widen_rollout_buffer(model)
    return method(*args, **kwargs)


def _set_random_seed(method: Method, model: "BaseAlgorithm", args: Args, kwargs: Kwargs) -> object:
    """`load` seeds the environment, whose next reset would then drop the running statistics."""
    for adapter in _adapters(model.get_env()):
        adapter._keeps_statistics = _has_learnt(model)
    return method(*args, **kwargs)


def _is_vecenv_wrapped(function: Method, _: None, args: Args, kwargs: Kwargs) -> object:
    """`evaluate_policy` calls this first, and cannot itself be wrapped once it is imported."""
    for adapter in _adapters(args[0]):
        _keep_statistics(adapter, "A model is being evaluated")
    return function(*args, **kwargs)


def _on_step(method: Method, callback: "EvalCallback", args: Args, kwargs: Kwargs) -> object:
    """`EvalCallback` scores under the statistics of training, as it does for `VecNormalize`."""
    if callback.eval_freq > 0 and (callback.n_calls + 1) % callback.eval_freq == 0:
        training = _adapters(callback.model.get_env())
        for adapter in _adapters(callback.eval_env) if training else ():
            if adapter not in training:
                _borrow_statistics(adapter, training[0].get_statistics())
    return method(*args, **kwargs)


def _unnormalize_obs(method: Method, wrapper: "VecNormalize", args: Args, kwargs: Kwargs) -> object:
    """A replay buffer casts these to the space's dtype, where 1e-8 is True and 2.9999 is 2."""
    observation, space = method(*args, **kwargs), wrapper.observation_space
    if not _adapters(wrapper):
        return observation
    if isinstance(space, Dict):
        return {key: _rounded(space[key], part) for key, part in observation.items()}
    return _rounded(space, observation)


def _init_vec_monitor(method: Method, monitor: "VecMonitor", args: Args, kwargs: Kwargs) -> object:
    """`evaluate_policy` warns if there is no `Monitor`, and `VecMonitor` if there is one."""
    token = making_vec_monitor.set(True)
    try:
        return method(*args, **kwargs)
    finally:
        making_vec_monitor.reset(token)


def _install(sb3: ModuleType) -> None:
    for module, name, hook in (
        ("base_class", "BaseAlgorithm._setup_learn", _setup_learn),
        ("base_class", "BaseAlgorithm.set_random_seed", _set_random_seed),
        ("evaluation", "is_vecenv_wrapped", _is_vecenv_wrapped),
        ("callbacks", "EvalCallback.on_step", _on_step),
        ("vec_env", "VecNormalize.unnormalize_obs", _unnormalize_obs),
        ("vec_env", "VecMonitor.__init__", _init_vec_monitor),
    ):
        wrapt.wrap_function_wrapper(f"{sb3.__name__}.common.{module}", name, hook)


wrapt.register_post_import_hook(_install, "stable_baselines3")


def _keep_statistics(adapter: Adapter, situation: str) -> None:
    """Let the next reset keep the running statistics, and warn if there are none to keep."""
    adapter._keeps_statistics = True
    moments = adapter.get_statistics().get("observation")
    if not isinstance(moments, dict) or moments.keys() != {"mean", "var", "count"}:
        return
    mean, var, count = (_entries(moments[field]) for field in ("mean", "var", "count"))
    if (mean == 0).all() and (var == 1).all() and (count < 1).all():
        warnings.warn(
            f"{situation}, but the observation statistics of its environment are blank: SB3 does "
            "not keep them with a model. Pass get_statistics() of the environment that it learned "
            "on to set_statistics().",
            stacklevel=1,
        )


def _adapters(venv: "VecEnv | None") -> list[Adapter]:
    """Ours under SB3's wrappers: `to_sb3`, or each `to_gymnasium` in a `DummyVecEnv`."""
    base = getattr(venv, "unwrapped", None)
    envs = [base, *(env.unwrapped for env in getattr(base, "envs", ()))]
    return [env for env in envs if isinstance(env, Adapter)]


def _has_learnt(model: "BaseAlgorithm") -> bool:
    # `learn` may have set the count of steps back to 0.
    return model.num_timesteps > 0 or model._n_updates > 0


def _borrow_statistics(adapter: Adapter, learned: Mapping[str, PyTree]) -> None:
    own = adapter.get_statistics()
    if "observation" in learned.keys() - own.keys():
        warnings.warn(
            f"The model trains on normalized observations, but {adapter.game!r} does not "
            "normalize them. Wrap the game to evaluate on in RunningNormalizeObservation too.",
            stacklevel=1,
        )
    if shared := {name: learned[name] for name in own.keys() & learned.keys()}:
        adapter.set_statistics(shared, frozen=True)
        adapter._borrows_statistics = True


def _widen_rollout_buffer(model: "BaseAlgorithm") -> None:
    """`VecNormalize` makes floats of integers, but the buffer takes its dtype from the space.

    The adapter's own space must stay as it is, or saved models would not load with it.
    """
    wrapper, buffer = model.get_vec_normalize_env(), getattr(model, "rollout_buffer", None)
    if wrapper is None or not wrapper.norm_obs or buffer is None:
        return
    space = buffer.observation_space
    if isinstance(space, Dict):
        widened = {key: _as_floats(space[key]) for key in wrapper.norm_obs_keys or ()}
        buffer.observation_space = Dict(list((space.spaces | widened).items()))
    else:
        buffer.observation_space = _as_floats(space)


def _holds_integers(space: Space) -> bool:
    return isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating)


def _as_floats(space: Space) -> Space:
    return Box(-np.inf, np.inf, space.shape, np.float32) if _holds_integers(space) else space


def _rounded(space: Space, observation: np.ndarray) -> np.ndarray:
    inexact = _holds_integers(space) and observation.dtype.kind == "f"
    return np.rint(observation) if inexact else observation


def _entries(tree: PyTree) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
