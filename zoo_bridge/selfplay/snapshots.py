"""Copies a learner so that, as an opponent, it sees the game as it did in training."""

import itertools
from typing import Any

from zoo_bridge.adapters.base import Adapter
from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.wrapper import layers
from zoo_bridge.policies import NormalizedPolicy, Policy, as_policy

# SB3's wrappers that change nothing a policy sees, or whose change `from_sb3` repeats.
_UNDERSTOOD = {"VecCheckNan", "VecMonitor", "VecNormalize", "VecTransposeImage", "VecVideoRecorder"}


def training_adapter(model: Any) -> Adapter | None:
    """The adapter that an SB3 model trains on, if it trains on one."""
    venv = model.get_env() if hasattr(model, "get_env") else None
    adapter = getattr(venv, "unwrapped", None)
    # SB3 puts a Gymnasium environment into a DummyVecEnv of its own.
    for env in getattr(adapter, "envs", [])[:1]:
        adapter = env.unwrapped
    return adapter if isinstance(adapter, Adapter) else None


def frozen_policy(source: Any) -> Policy:
    """`as_policy(source)`, with the running normalisation that a live model trains under."""
    adapter = training_adapter(source)
    if adapter is None:
        return as_policy(source)
    if (refusal := unseen_wrapper(source)) is not None:
        raise refusal
    policy = as_policy(source)
    running, _ = _outside_wrappers(adapter)
    if running is None:
        return policy
    return NormalizedPolicy(policy, running.normalizer(adapter.get_statistics(), running.agents[0]))


def unseen_wrapper(model: Any) -> IncompatibleError | None:
    """The refusal for a model that trains through a wrapper which its opponents do not get."""
    adapter = training_adapter(model)
    if adapter is None or not any(map(_has_opponents, layers(adapter.game))):
        return None
    for name in _outside_wrappers(adapter)[1] + _foreign_wrappers(model.get_env()):
        return IncompatibleError(
            f"This model sees or acts through {name}, which stands outside OpponentWrapper, so as "
            "an opponent it would get something else. Put observation and action wrappers inside: "
            "OpponentWrapper(wrapper(game), pool). If it changes neither, set "
            "changes_play = False on it."
        )
    return None


def _has_opponents(layer: Env) -> bool:
    return hasattr(layer, "populations")


def _outside_wrappers(adapter: Adapter) -> tuple[Any, list[str]]:
    """Of the wrappers that change play outside the opponents: the normaliser, and the others."""
    outside = itertools.takewhile(lambda layer: not _has_opponents(layer), layers(adapter.game))
    changing = [layer for layer in outside if isinstance(layer, Wrapper) and layer.changes_play]
    running = changing.pop(0) if changing and hasattr(changing[0], "normalizer") else None
    return running, [type(layer).__name__ for layer in changing]


def _foreign_wrappers(venv: Any) -> list[str]:
    names = []
    while "venv" in vars(venv):
        if type(venv).__name__ not in _UNDERSTOOD and getattr(type(venv), "changes_play", True):
            names.append(type(venv).__name__)
        venv = venv.venv
    return names
