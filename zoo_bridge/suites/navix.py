"""Navix: MiniGrid's tasks in JAX."""

from typing import Any

import navix
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from jax import Array
from navix import observations
from navix.environments import KeyCorridor
from navix.rendering.cache import RenderingCache

from zoo_bridge.core import Env, State
from zoo_bridge.core.errors import unknown_id
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import check_options, defined_in, is_stock, with_limit
from zoo_bridge.suites._foreign.values import as_info, as_member, box, fields_of

# Navix declares 0 to 8 or to 255. Its symbols reach 10, a wall is -1, and 100 pads a cropped view.
_TRUE_BOUNDS = {
    observations.symbolic: (0, 10),
    observations.symbolic_first_person: (0, 10),
    observations.categorical: (-1, 10),
    observations.categorical_first_person: (-1, 100),
    observations.rgb: (0, 255),
    observations.rgb_first_person: (0, 255),
}
_SYMBOLIC = observations.symbolic, observations.symbolic_first_person
# KeyCorridor gives its locked door the state -2, which the symbols show as a uint8.
_LOCKED_CORRIDOR_DOOR = 254
_FRAME_SCALE = 4


def env_ids() -> list[str]:
    """Navix's ids, those added with `navix.register_env` included."""
    return list(navix.registry())


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The task `name`. Options: those of `navix.make`; `observation_fn` may be given by name."""
    check_options(f"navix/{name}", options, fields_of(navix.make(name)) or ())
    given = with_limit(options, "max_steps", max_cycles)
    if isinstance(kind := given.get("observation_fn"), str):
        by_name = {function.__name__: function for function in _TRUE_BOUNDS}
        if kind not in by_name:
            raise unknown_id("observation_fn", kind, by_name)
        given["observation_fn"] = by_name[kind]
    return NavixEnv(navix.make(name, **given))


def wrap(upstream: object) -> Env | None:
    """The `Env` for any `navix.Environment`."""
    return NavixEnv(upstream) if isinstance(upstream, navix.Environment) else None


class NavixEnv(ForeignEnv):
    """The state is Navix's `Timestep`, which carries its own random key."""

    _raw_keys = True

    def __init__(self, upstream: navix.Environment) -> None:
        self.upstream = upstream
        self.name = f"navix/{type(upstream).__name__}"
        self.time_limit = limits.time_limit(upstream.max_steps)
        # In Navix's own tasks the background picture follows from the grid, and it is nine tenths
        # of the state. Left out, it is drawn only if the observation needs it.
        self._keeps_background = not is_stock("navix", upstream)
        declared = _space(upstream.observation_space)
        if upstream.observation_fn in _TRUE_BOUNDS:
            low, high = _TRUE_BOUNDS[upstream.observation_fn]
            if isinstance(upstream, KeyCorridor) and upstream.observation_fn in _SYMBOLIC:
                high = _LOCKED_CORRIDOR_DOOR
            declared = box(low, high, (), np.int32)
        self._declare(declared, _space(upstream.action_space))

    def _draw(self, state: State) -> np.ndarray:
        frame = np.asarray(observations.rgb(self._whole(state).state))
        return frame.repeat(_FRAME_SCALE, 0).repeat(_FRAME_SCALE, 1)

    def _reset(self, key: Array) -> Outcome:
        return self._outcome(self.upstream.reset(key))

    def _step(self, state: State, action: Array, key: Array) -> Outcome:
        # Navix's `step` also computes a reset, for the step after an episode's last.
        own = not defined_in("navix", self.upstream, "step")
        step = self.upstream.step if own else self.upstream._step
        return self._outcome(step(self._whole(state), action))

    def _whole(self, timestep: navix.Timestep) -> navix.Timestep:
        if self._keeps_background:
            return timestep
        background = RenderingCache.init(timestep.state.grid)
        return timestep.replace(state=timestep.state.replace(cache=background))

    def _outcome(self, timestep: navix.Timestep) -> Outcome:
        if not self._keeps_background:
            timestep = timestep.replace(state=timestep.state.replace(cache=None))
        flags = timestep.is_termination(), timestep.is_truncation()
        observation, info = as_member(None, timestep.observation), as_info(timestep.info)
        return Outcome(observation, timestep, timestep.reward, *flags, info)


def _space(space: navix.spaces.Space) -> Space:
    if isinstance(space, navix.spaces.Discrete) and not space.shape:
        return Discrete(int(space.n))
    return box(space.minimum, space.maximum, tuple(space.shape), space.dtype)
