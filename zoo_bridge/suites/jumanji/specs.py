"""Jumanji's specs as Gymnasium spaces, and its records as the dicts that lie in them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from jumanji import environments, specs

from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import box, fitted_space


def as_dicts(value: Any) -> PyTree:
    """`value` with its named tuples and dataclasses as dicts."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {name: as_dicts(part) for name, part in value.items()}
    return value


def as_spec_value(spec: specs.Spec, value: PyTree) -> Any:
    """A member of `action_space(spec)` as the game takes it."""
    if isinstance(spec, specs.Array):
        return jnp.asarray(value).astype(spec.dtype).reshape(spec.shape)
    parts = {name: as_spec_value(part, value[name]) for name, part in spec._specs.items()}
    return spec._constructor(**parts)


def action_space(spec: specs.Spec) -> Space:
    """The space for an action spec. Bounded integers are choices, whatever their spec's class."""
    if not isinstance(spec, specs.Array):
        return Dict({name: action_space(part) for name, part in spec._specs.items()})
    if not (isinstance(spec, specs.BoundedArray) and jnp.issubdtype(spec.dtype, jnp.integer)):
        return _declared(spec)
    low, high = (
        np.broadcast_to(side, spec.shape).astype(np.int64) for side in (spec.minimum, spec.maximum)
    )
    if spec.shape == ():
        return Discrete(int(high - low + 1), start=int(low))
    return MultiDiscrete(high - low + 1, start=low)


def observation_space(upstream: Any, emitted: PyTree) -> Space:
    """The true space of `emitted`, the shapes of an observation as dicts."""
    space = _declared(upstream.observation_spec)
    if isinstance(space, Dict):
        true = _corrections(upstream.unwrapped)
        space = Dict({name: true.get(name, part) for name, part in space.spaces.items()})
    return fitted_space(space, emitted)


def _declared(spec: specs.Spec) -> Space:
    if not isinstance(spec, specs.Array):
        return Dict({name: _declared(part) for name, part in spec._specs.items()})
    if isinstance(spec, specs.DiscreteArray):
        return Discrete(spec.num_values)
    low, high = getattr(spec, "minimum", -np.inf), getattr(spec, "maximum", np.inf)
    return box(low, high, spec.shape, spec.dtype)


def _corrections(game: Any) -> dict[str, Space]:
    """The fields whose values leave their specs."""
    if isinstance(game, environments.Snake | environments.Tetris):
        return {"step_count": box(0, game.time_limit, (), np.int32)}
    if isinstance(game, environments.TSP):
        return {"position": Discrete(game.num_cities + 1, start=-1)}
    if isinstance(game, environments.PacMan):  # its spec has the two axes the wrong way round
        sizes = {"x": game.y_size, "y": game.x_size}
        axes = {axis: box(0, size - 1, (), np.int32) for axis, size in sizes.items()}
        return {"player_locations": Dict(dict(axes))}
    return {}
