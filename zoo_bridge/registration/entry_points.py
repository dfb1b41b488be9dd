"""What the registries call. A keyword that an adapter does not take is an option of the game."""

from typing import Any

from gymnasium.vector import AutoresetMode

from zoo_bridge import api
from zoo_bridge.adapters.base import RENDER_MODES
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.suites.registry import make
from zoo_bridge.wrappers import TimeLimit


class _CannotDrawError(UnsupportedError, TypeError):
    """SB3's `make_vec_env` asks every game for frames, and tries without after a `TypeError`."""


def gymnasium_env(
    env_id: str, render_mode: str | None = None, strict: bool = False, **options: Any
) -> Any:
    game = make(env_id, **options)
    if render_mode in RENDER_MODES and not game.can_render:
        raise _CannotDrawError(f"{env_id} cannot draw itself. Leave render_mode unset.")
    return api.to_gymnasium(game, render_mode=render_mode, strict=strict)


# From this, `gymnasium.make` knows that it can serve "rgb_array_list".
gymnasium_env.metadata = {"render_modes": list(RENDER_MODES)}  # type: ignore[attr-defined]


def vector_env(
    env_id: str,
    num_envs: int,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    render_mode: str | None = None,
    strict: bool = False,
    global_state: bool = False,
    max_episode_steps: int | None = None,
    **options: Any,
) -> Any:
    game = make(env_id, **options)
    # `gymnasium.make` applies this limit by itself, but `make_vec` leaves it to the entry point.
    if max_episode_steps is not None and max_episode_steps != -1:
        game = TimeLimit(game, max_episode_steps)
    return api.to_vector(
        game,
        num_envs,
        autoreset_mode,
        render_mode=render_mode,
        strict=strict,
        global_state=global_state,
    )


def parallel_env(
    env_id: str, render_mode: str | None = None, strict: bool = False, **options: Any
) -> Any:
    return api.to_parallel(make(env_id, **options), render_mode=render_mode, strict=strict)


def aec_env(
    env_id: str, render_mode: str | None = None, strict: bool = False, **options: Any
) -> Any:
    return api.to_aec(make(env_id, **options), render_mode=render_mode, strict=strict)
