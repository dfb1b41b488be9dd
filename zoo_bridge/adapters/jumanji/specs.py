"""Gymnasium spaces as Jumanji specs."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from jumanji import specs

from zoo_bridge.core.spaces import bounds, device_dtype, map_space


class _Container(specs.Spec):
    """A spec for a plain dict or tuple. Jumanji's own takes only named tuples and dataclasses."""

    def __init__(self, kind: Any, name: str, parts: Mapping[Any, specs.Spec]) -> None:
        super().__init__(kind, name)
        self._specs = dict(parts)
        # Jumanji's converters look for the parts among the attributes.
        for key, part in parts.items():
            if not callable(getattr(_Container, str(key), None)):
                vars(self).setdefault(str(key), part)

    def validate(self, value: Any) -> Any:
        given = dict(enumerate(value)) if isinstance(value, tuple) else value
        if not isinstance(given, Mapping) or set(given) != set(self._specs):
            raise ValueError(f"Expected the parts {list(self._specs)} for spec {self.name}.")
        return self._built({key: part.validate(given[key]) for key, part in self._specs.items()})

    def generate_value(self) -> Any:
        return self._built({key: part.generate_value() for key, part in self._specs.items()})

    def replace(self, **parts: Any) -> "_Container":
        return _Container(self._constructor, self.name, {**self._specs, **parts})

    def _built(self, parts: dict[Any, Any]) -> Any:
        return parts if self._constructor is dict else tuple(parts.values())


def spec_of(space: Space, name: str) -> specs.Spec:
    if isinstance(space, Dict):
        return _Container(dict, name, {key: spec_of(part, key) for key, part in space.items()})
    if isinstance(space, Tuple):
        parts = {index: spec_of(part, str(index)) for index, part in enumerate(space)}
        return _Container(tuple, name, parts)
    dtype = map_space(device_dtype, space)
    if isinstance(space, Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), dtype, name)
    if isinstance(space, MultiDiscrete) and not space.start.any():
        return specs.MultiDiscreteArray(jnp.asarray(space.nvec, dtype), dtype, name)
    low, high = (_within(side, dtype) for side in bounds(space))
    return specs.BoundedArray(space.shape or (), dtype, low, high, name)


def _within(bound: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A 64-bit bound in the narrower dtype that JAX uses."""
    if dtype.kind in "iu":
        bound = np.clip(bound, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.asarray(bound, dtype)
