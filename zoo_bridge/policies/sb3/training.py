"""Finds the adapter that a live SB3 model trains on, and the wrappers that change its inputs."""

import itertools
from typing import Any

from gymnasium import Space

from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.core.wrapper import layers

CRITICS = ("local", "global")


def critic_state_space(game: Env) -> Space:
    """The space of the global state that a centralized critic sees."""
    if game.state_space is None:
        raise UnsupportedError(f"{game.name} has no global state. Use the local critic.")
    return game.state_space


def training_adapter(model: object) -> Any:
    """The adapter that an SB3 model trains on, or None."""
    venv = model.get_env() if hasattr(model, "get_env") else None
    adapter = getattr(venv, "unwrapped", None)
    # SB3 puts a Gymnasium environment into a DummyVecEnv of its own.
    for env in getattr(adapter, "envs", [])[:1]:
        adapter = env.unwrapped
    return adapter if isinstance(getattr(adapter, "game", None), Env) else None


def has_opponents(layer: Env) -> bool:
    return hasattr(layer, "populations")


def outside_wrappers(stack: Env) -> tuple[Any, list[Wrapper]]:
    """Of the wrappers that change play outside any opponents: the normalizer, and the others."""
    outside = itertools.takewhile(lambda layer: not has_opponents(layer), layers(stack))
    changing = [layer for layer in outside if isinstance(layer, Wrapper) and layer.changes_play]
    running = changing.pop(0) if changing and hasattr(changing[0], "normalizer") else None
    return running, changing


def running_normalizer(model: object) -> Normalizer | None:
    """The current statistics of the `RunningNormalizeObservation` that the model trains under."""
    adapter = training_adapter(model)
    running = None if adapter is None else outside_wrappers(adapter.game)[0]
    if running is None:
        return None
    return running.normalizer(adapter.get_statistics(), running.agents[0])
