"""Helpers for Mava's systems. Jumanji itself is imported only when a spec is asked for."""

from typing import Any

from gymnasium import Space

from zoo_bridge.adapters.jumanji.stacking import batchify, is_homogenous, merge_space, unbatchify
from zoo_bridge.core.errors import import_extra

__all__ = ["batchify", "is_homogenous", "merge_space", "space_to_spec", "unbatchify"]


def space_to_spec(space: Space, name: str = "") -> Any:
    """The Jumanji spec of a Gymnasium space's values, in the dtypes that they have in JAX."""
    return import_extra(f"{__name__}.view", "jumanji", "space_to_spec").spec_of(space, name)
