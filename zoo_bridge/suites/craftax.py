"""Craftax and Craftax-Classic, with symbolic or pixel observations."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from craftax.craftax_env import make_craftax_env_from_name
from craftax.environment_base.environment_bases import EnvironmentAutoReset, EnvironmentNoAutoReset
from gymnasium import Space
from gymnasium.spaces import Box
from jax import Array

from zoo_bridge.core import Env, State
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import (
    check_options,
    declared_space,
    defined_in,
    silenced,
    stack_of,
    with_fields,
    with_limit,
)
from zoo_bridge.suites._foreign.values import as_info, as_member, box, fields_of, to_gymnasium

_LIMIT = "max_timesteps"
_FULL_GAME = "craftax.craftax.envs.craftax_symbolic_env"
_FRAME_TILE = 16  # pixels; one of the three sizes that Craftax has textures for


def env_ids() -> list[str]:
    """Both games, with either kind of observation."""
    games, kinds = ("Craftax", "Craftax-Classic"), ("Symbolic", "Pixels")
    return [f"{game}-{kind}-v1" for game in games for kind in kinds]


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The game `name`. Options: the fields of its `EnvParams` and `StaticEnvParams`."""
    stock = make_craftax_env_from_name(name, auto_reset=False)
    records = stock.static_env_params, stock.default_params
    check_options(
        f"craftax/{name}", options, [key for one in records for key in fields_of(one) or ()]
    )
    changes = with_limit(options, _LIMIT, max_cycles)
    static, params = (with_fields(record, changes) for record in records)
    return CraftaxEnv(type(stock)(static), params)


def wrap(upstream: object) -> Env | None:
    """The `Env` for a Craftax environment, with or without its auto-reset."""
    *wrappers, game = stack_of(upstream)
    if not isinstance(game, EnvironmentAutoReset | EnvironmentNoAutoReset):
        return None
    own_step = not defined_in("craftax", game, "step")
    if wrappers or (own_step and isinstance(game, EnvironmentAutoReset)):
        raise IncompatibleError(
            f"{type(upstream).__name__}.step may reset by itself, and so lose each episode's last "
            "observation. Pass the bare game, override its step_env, or use zb.wrappers."
        )
    return CraftaxEnv(game, game.default_params)


class CraftaxEnv(ForeignEnv):
    """The info has `Achievements/<name>`: 100 once it has been reached, else 0."""

    _raw_keys = True  # its state keeps one, and a raw key packs into the runner's buffer

    def __init__(self, upstream: Any, params: Any) -> None:
        self.upstream, self._params = upstream, params
        self.name = f"craftax/{upstream.name}"
        self.time_limit = limits.time_limit(getattr(params, _LIMIT))
        self._declare(self._declared_observations(), to_gymnasium(upstream.action_space(params)))

    def _draw(self, state: State) -> np.ndarray:
        return np.array(_renderer(_is_classic(state))(state)).clip(0, 255).astype(np.uint8)

    def _reset(self, key: Array) -> Outcome:
        observation, state = self.upstream.reset(key, self._params)
        return Outcome(as_member(None, observation), state)

    def _step(self, state: State, action: Array, key: Array) -> Outcome:
        game, params = self.upstream, self._params
        step = game.step_env if isinstance(game, EnvironmentAutoReset) else game.step
        observation, state, reward, done, info = step(key, state, action, params)
        # Craftax's one flag includes the limit. A death on the very last step is still a death.
        ends_anyway = game.is_terminal(state, params.replace(max_timesteps=state.timestep + 1))
        terminated = jnp.logical_and(done, (state.timestep < params.max_timesteps) | ends_anyway)
        info = _info_with_achievements(info, state)
        return Outcome(as_member(None, observation), state, reward, terminated, done, info)

    def _declared_observations(self) -> Space | None:
        space = declared_space(self.upstream.observation_space, self._params)
        if isinstance(space, Box) and self.upstream.get_obs.__module__ == _FULL_GAME:
            # The player's levels, enchantments and health pass 1 later in the game.
            high = space.high.copy()
            high[-importlib.import_module(_FULL_GAME).get_inventory_obs_shape() :] = np.inf
            return box(space.low, high, space.shape, space.dtype)
        return space


def _is_classic(state: State) -> bool:
    return hasattr(state, "zombies")


def _info_with_achievements(info: Mapping[str, Any], state: State) -> dict[str, Any]:
    """It leaves out `discount`, which is 0 at the limit too."""
    classic = _is_classic(state)
    common = importlib.import_module(f"craftax.craftax{'_classic' * classic}.envs.common")
    # Craftax reports them only when it ends an episode itself, and a wrapper may end one sooner.
    so_far = (common.compute_score if classic else common.log_achievements_to_info)(state, True)
    return {name: so_far.get(name, x) for name, x in as_info(info).items() if name != "discount"}


@functools.cache
def _renderer(classic: bool) -> Callable[[State], Array]:
    module = importlib.import_module(f"craftax.craftax{'_classic' * classic}.renderer")
    with silenced():
        return jax.jit(module.make_craftax_pixel_renderer(_FRAME_TILE))
