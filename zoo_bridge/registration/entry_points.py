"""What the registries call. A keyword that an adapter does not take is an option of the game."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv
from pettingzoo import AECEnv, ParallelEnv

from zoo_bridge import api
from zoo_bridge.adapters.base import RENDER_MODES
from zoo_bridge.core import Env
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.suites.registry import make
from zoo_bridge.wrappers import TimeLimit


class _CannotDrawError(UnsupportedError, TypeError):
    """A `TypeError`, because SB3's `make_vec_env` then tries again without a `render_mode`."""


def gymnasium_env(env_id: str, **keywords: Any) -> gymnasium.Env:
    game, own = _split(api.to_gymnasium, env_id, keywords)
    if own.get("render_mode") in RENDER_MODES and not game.can_render:
        raise _CannotDrawError(f"{env_id} cannot render. Leave render_mode unset.")
    return api.to_gymnasium(game, **own)


# From this, `gymnasium.make` knows that it can serve "rgb_array_list".
gymnasium_env.metadata = {"render_modes": list(RENDER_MODES)}  # type: ignore[attr-defined]


def vector_env(env_id: str, max_episode_steps: int | None = None, **keywords: Any) -> VectorEnv:
    game, own = _split(api.to_vector, env_id, keywords)
    # `gymnasium.make` applies this limit by itself, but `make_vec` leaves it to the entry point.
    if max_episode_steps is not None and max_episode_steps != -1:
        game = TimeLimit(game, max_episode_steps)
    return api.to_vector(game, **own)


def parallel_env(env_id: str, **keywords: Any) -> ParallelEnv:
    game, own = _split(api.to_parallel, env_id, keywords)
    return api.to_parallel(game, **own)


def aec_env(env_id: str, **keywords: Any) -> AECEnv:
    game, own = _split(api.to_aec, env_id, keywords)
    return api.to_aec(game, **own)


def _split(
    adapter: Callable[..., object], env_id: str, keywords: dict[str, Any]
) -> tuple[Env, dict[str, Any]]:
    """The game, and the keywords that are the adapter's."""
    _, *names = inspect.signature(adapter).parameters
    own = {name: value for name, value in keywords.items() if name in names}
    options = {name: value for name, value in keywords.items() if name not in names}
    return make(env_id, **options), own
