"""What the wrappers share: their bases, checks of their order, and building their spaces."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jax import Array
from jax.typing import ArrayLike

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep, Wrapper, layers
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, of_agent, real_number
from zoo_bridge.core.memory import require_memory
from zoo_bridge.core.spaces import SpacePath, bounds, device_dtype, map_space

MASK_KEY = "action_mask"
# Suites write "no bound" as infinity, as the largest float32 or as the end of int32.
_NO_BOUND = 2**31 - 1
# A Box keeps two bounds and two flags for each entry, and copies the bounds that it is given.
_BYTES_PER_BOUNDED_ENTRY = 18


class SpaceWrapper(Wrapper):
    """A subclass fills a table by agent for each kind of space that it changes."""

    _observation_spaces: Mapping[str, Space] | None = None
    _action_spaces: Mapping[str, Space] | None = None
    _reward_spaces: Mapping[str, Space] | None = None

    def observation_space(self, agent: str) -> Space:
        own = self._observation_spaces
        return of_agent(own, agent) if own else self.env.observation_space(agent)

    def action_space(self, agent: str) -> Space:
        own = self._action_spaces
        return of_agent(own, agent) if own else self.env.action_space(agent)

    def reward_space(self, agent: str) -> Space:
        own = self._reward_spaces
        return of_agent(own, agent) if own else self.env.reward_space(agent)


class StatelessWrapper(SpaceWrapper):
    """A subclass maps the actions on their way in, or each timestep on its way out."""

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.reset(key)
        return state, self._map_timestep(timestep)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.step(state, self._map_actions(actions), key)
        return state, self._map_timestep(timestep)

    def _map_actions(self, actions: Actions) -> Actions:
        return actions

    def _map_timestep(self, timestep: TimeStep) -> TimeStep:
        return timestep


class ObservationWrapper(StatelessWrapper):
    """A subclass says in `_observe` what an agent now sees."""

    @abstractmethod
    def _observe(self, agent: str, timestep: TimeStep) -> PyTree: ...

    def _map_timestep(self, timestep: TimeStep) -> TimeStep:
        observation = {agent: self._observe(agent, timestep) for agent in self.agents}
        return timestep.replace(observation=observation)


def refuse_outside(wrapper: Wrapper, kind: type[Env], reason: str) -> None:
    """Raise, naming the right order, if `wrapper` stands anywhere outside a wrapper of `kind`."""
    for layer in layers(wrapper.env):
        if isinstance(layer, kind):
            outer, inner = type(wrapper).__name__, type(layer).__name__
            raise IncompatibleError(
                f"{outer} cannot stand outside {inner}: {reason}. Use {inner}({outer}(env))."
            )


def refuse_second(wrapper: Wrapper, kind: type[Env], reason: str) -> None:
    """Raise if the stack under `wrapper` already holds a wrapper of `kind`."""
    if any(isinstance(layer, kind) for layer in layers(wrapper.env)):
        raise IncompatibleError(
            f"{wrapper.env!r} already holds {kind.__name__}, and {reason}. Keep one of the two."
        )


def rebuild(function: Callable[..., Space], space: Space, *others: PyTree) -> Space:
    """`space` with each array space replaced by `function` of it and of its matches in `others`."""
    if isinstance(space, Dict):
        parts = ((key, [one[key] for one in (space, *others)]) for key in space.spaces)
        return Dict([(key, rebuild(function, *matches)) for key, matches in parts])
    if isinstance(space, Tuple):
        return Tuple(rebuild(function, *matches) for matches in zip(space, *others, strict=True))
    return map_space(function, space, *others)


def with_bounds(kind: Space, low: np.ndarray, high: np.ndarray, dtype: Any = None) -> Space:
    """An array space like `kind` with other bounds, and with their shape."""
    if isinstance(kind, Box):
        dtype = dtype or kind.dtype
        return Box(np.asarray(low, dtype), np.asarray(high, dtype), np.shape(low), dtype)
    if isinstance(kind, MultiBinary):
        return MultiBinary(len(low) if low.ndim == 1 else low.shape)
    if np.ndim(low) == 0:
        return Discrete(int(high - low + 1), start=int(low))
    return MultiDiscrete(high - low + 1, start=low)


def in_dtype(space: Space, value: ArrayLike) -> Array:
    """`value` in an array space's dtype. Floats stay floats, so that no fraction is lost unseen."""
    value, dtype = jnp.asarray(value), device_dtype(space)
    cuts = jnp.issubdtype(value.dtype, jnp.floating) and not jnp.issubdtype(dtype, jnp.floating)
    return value if cuts else value.astype(dtype)


def require_bounds_fit(name: str, count: int, entries: int) -> None:
    """Refuse a `count` if the bounds of spaces with `count * entries` entries would not fit."""
    require_memory(name, count, 0, on_host=count * entries * _BYTES_PER_BOUNDED_ENTRY)


def float_box(low: np.ndarray, high: np.ndarray) -> Box:
    with np.errstate(over="ignore"):  # a float64 bound beyond float32 becomes infinite
        low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
    return Box(low, high, low.shape, np.float32)


def unbounded(shape: tuple[int, ...] | None) -> Box:
    return Box(-np.inf, np.inf, shape, np.float32)


def has_bounds(space: Box) -> np.ndarray:
    """Which entries have a real bound on both sides."""
    low, high = (side.astype(np.float64) for side in bounds(space))
    return np.asarray((low > -_NO_BOUND) & (high < _NO_BOUND))


def is_continuous(space: Space) -> bool:
    return isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)


def measurements(space: Space, path: SpacePath = ()) -> PyTree:
    """A tree like the space's values: the path of each `Box` but action masks, None elsewhere."""
    if isinstance(space, Dict):
        return {key: measurements(part, (*path, key)) for key, part in space.spaces.items()}
    if isinstance(space, Tuple):
        return tuple(measurements(part, (*path, index)) for index, part in enumerate(space))
    return path if isinstance(space, Box) and MASK_KEY not in path else None


def interval(low: object, high: object) -> tuple[float, float]:
    """The arguments `low` and `high` as floats, or an error."""
    ends = real_number("low", low, -math.inf), real_number("high", high, -math.inf)
    if ends[0] >= ends[1]:
        raise InvalidArgumentError(f"low must be less than high, not {low!r} and {high!r}.")
    return ends


def finite_array(value: Any) -> Any:
    """`value` as float32, or None unless it is all finite numbers. A traced one has no values."""
    if is_tracer(value):
        return value
    with contextlib.suppress(TypeError, ValueError), np.errstate(over="ignore"):
        if np.isfinite(array := np.asarray(value, np.float32)).all():
            return array
    return None
