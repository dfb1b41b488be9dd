"""Gymnax's `EnvParams` as arrays of fixed dtypes, so that new values need no recompile."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.classic_control import cartpole

from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.errors import InvalidArgumentError, unknown_id

LIMIT = "max_steps_in_episode"


def is_traced(params: Any) -> bool:
    """Whether some values are unknown until the compiled code runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(params))


def as_arrays(params: Any) -> Any:
    """Every leaf as an array. A field annotated `float` is one, even if its default is whole."""
    floats = {
        name: float(value)
        for name, value in _data(params).items()
        if type(value) is int and params.__dataclass_fields__[name].type in (float, "float")
    }
    return strongly_typed(dataclasses.replace(params, **floats))


def changed(params: Any, changes: Mapping[str, Any], unread: frozenset[str]) -> Any:
    """`params` with the named fields changed, and with those that follow from them."""
    names = [field.name for field in dataclasses.fields(params)]
    for name in changes.keys() - set(names):
        raise unknown_id("parameter", name, names)
    is_cartpole = isinstance(params, cartpole.EnvParams)
    for name in changes.keys() & unread - ({"masscart"} if is_cartpole else set()):
        raise InvalidArgumentError(
            f"The game never reads its parameter {name!r}, so a new value would change nothing. "
            f"It reads: {', '.join(sorted(set(names) - unread))}."
        )
    new = converted(dataclasses.replace(params, **changes), params)
    if not is_cartpole:
        return new
    # CartPole stores these two beside the values that they are made of.
    follow = {}
    if changes.keys() & {"masscart", "masspole"}:
        follow["total_mass"] = new.masscart + new.masspole
    if changes.keys() & {"masspole", "length"}:
        follow["polemass_length"] = new.masspole * new.length
    return new.replace(**{name: follow[name] for name in follow.keys() - changes.keys()})


def converted(params: Any, model: Any) -> Any:
    """`params` in the dtypes of `model`. Another class or shape, or a lossy value, is refused."""
    if type(params) is not type(model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise InvalidArgumentError(
            f"The parameters must be a {kind}, such as env.params.replace(...), or a dict of its "
            f"fields, not {params!r}."
        )
    values = {
        name: jax.tree.map(functools.partial(_leaf, name), part, getattr(params, name))
        for name, part in _data(model).items()
    }
    return dataclasses.replace(params, **values)


def _data(params: Any) -> dict[str, Any]:
    fields = dataclasses.fields(params)
    traced = (field.name for field in fields if field.metadata.get("pytree_node", True))
    return {name: getattr(params, name) for name in traced}


def _leaf(name: str, model: jax.Array, value: Any) -> jax.Array:
    if is_traced(value):
        fits = jnp.shape(value) == model.shape
    else:
        value = np.asarray(value)
        fits = value.dtype.kind in "biuf" and value.shape == model.shape
        fits = fits and not np.isnan(value).any() and (name != LIMIT or value >= 1)
        if fits and not jnp.issubdtype(model.dtype, jnp.floating):
            fits = np.isfinite(value).all() and (value.astype(model.dtype) == value).all()
    if not fits:
        raise InvalidArgumentError(
            f"The parameter {name!r} takes {model.dtype} values of shape {model.shape}, "
            f"such as {model}, not {value}."
        )
    return jnp.asarray(value, model.dtype)
