"""Keys from (a copy's seed, its episode index, its step index), and from nothing else."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax import Array

from zoo_bridge.core.errors import InvalidArgumentError, whole_number


def seeds_per_copy(seed: Any, copies: int) -> list[int | None]:
    """`seed + i` for copy `i`, or a checked list with a seed or None for each copy."""
    if seed is None:
        return [None] * copies
    if isinstance(seed, Integral) or not isinstance(seed, Sequence | np.ndarray):
        first = whole_number("seed", seed, minimum=0)
        return list(range(first, first + copies))
    if len(seed) != copies:
        raise InvalidArgumentError(
            f"A list of seeds needs one for each copy of the game ({copies}), not {len(seed)}."
        )
    return [None if one is None else whole_number("seed", one, minimum=0) for one in seed]


def stream(seed: int | None) -> np.ndarray:
    """Two well-mixed words for a seed of any size, or fresh entropy for None."""
    return np.random.SeedSequence(seed).generate_state(2, np.uint32)


def key_at(position: Array) -> Array:
    """The key at `stream + (episode, step)`.

    Threefry is a block cipher, so neighbouring keys give unrelated draws and counting is enough.
    Hashing here instead would cost as much as a small game's whole step.
    """
    return jax.random.wrap_key_data(position, impl="threefry2x32")
