"""Making a foreign `reset` and `step` return the same tree and dtypes.

A template is what `jax.eval_shape` gives for the first step.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge.core.node import PyTree


def typed_like(template: PyTree, tree: PyTree) -> PyTree:
    """A copy of `tree` with the dtypes of `template`, none of them weak."""

    def cast(model: Any, leaf: Any) -> Array:
        array = jnp.asarray(leaf)
        keys = (jax.dtypes.issubdtype(one.dtype, jax.dtypes.prng_key) for one in (model, array))
        return array if any(keys) else array.astype(jax.dtypes.canonicalize_dtype(model.dtype))

    return jax.tree.map(cast, template, tree)


def info_like(template: Mapping[str, PyTree], info: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The entries of `template`, from `info` or, where it has none, as zeros."""
    return {
        name: typed_like(part, info[name]) if name in info else jax.tree.map(jnp.zeros_like, part)
        for name, part in template.items()
    }
