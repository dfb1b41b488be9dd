"""A game's own attributes, for `get_attr`, `env_method`, `call` and `get_wrapper_attr`."""

import functools
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.learnable import learnable_observation_space
from zoo_bridge.core.wrapper import layers

# What a goal-conditioned game offers for hindsight experience replay (HER).
GOAL_METHODS = ("compute_reward", "compute_terminated", "compute_truncated")


def of_game(env: Env, name: str) -> Any:
    """The attribute of the outermost layer that has it, or else a field of the game's `params`."""
    for depth, layer in enumerate(() if name.startswith("_") else layers(env)):
        if name in GOAL_METHODS and (hasattr(layer, name) or _upstream_offers(layer, name)):
            return functools.partial(_call_goal_method, layers(env)[: depth + 1], name)
        if hasattr(layer, name):
            value = getattr(layer, name)
            return functools.partial(_call, layer, name) if callable(value) else value
    if name in getattr(
        params := getattr(env.unwrapped, "params", None), "__dataclass_fields__", ()
    ):
        return _on_host(getattr(params, name))
    raise AttributeError(f"Neither the adapter nor {env!r} has the attribute {name!r}.")


def has_goals(env: Env) -> bool:
    """Whether the observations have SB3's `achieved_goal` and `desired_goal`."""
    return None not in _goals(env)


def cannot_set(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"Setting {name!r} could not reach the compiled game. "
        "Use set_params, set_statistics or pin, or make a new environment."
    )


def _call(layer: Env, name: str, /, *args: Any, **kwargs: Any) -> Any:
    clone = layer.replace()
    before = dict(vars(clone))
    result = getattr(clone, name)(*args, **kwargs)
    for key, value in clone.__getstate__().items():
        is_cache = isinstance(getattr(type(clone), key, None), functools.cached_property)
        if not is_cache and (key not in before or before[key] is not value):
            raise cannot_set(key)
    return _on_host(result)


def _call_goal_method(stack: list[Env], name: str, /, *args: Any, **kwargs: Any) -> Any:
    *wrappers, owner = stack
    for wrapper, inner in zip(wrappers, stack[1:], strict=True):
        if getattr(wrapper, "_statistic", None) == "reward" or _goals(wrapper) != _goals(inner):
            raise IncompatibleError(
                f"{type(wrapper).__name__} changes the goals or rewards of {owner.name}, so its "
                f"{name} would give wrong values. Leave the wrapper out; SB3's VecNormalize works."
            )
    return _on_host(
        getattr(owner if hasattr(owner, name) else owner.upstream, name)(*args, **kwargs)
    )


def _upstream_offers(layer: Env, name: str) -> bool:
    """Only a game with goals means the goal method: SMAX has a `compute_reward` of its own."""
    return layer is layer.unwrapped and hasattr(layer.upstream, name) and has_goals(layer)


def _goals(env: Env) -> tuple[Space | None, Space | None]:
    space = learnable_observation_space(env.observation_space(env.agents[0]))
    parts = space.spaces if isinstance(space, Dict) else {}
    return parts.get("achieved_goal"), parts.get("desired_goal")


def _on_host(result: object) -> object:
    return np.array(result) if isinstance(result, jax.Array) else result
