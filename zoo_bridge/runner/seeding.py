"""Keys from (a copy's seed, its episode index, its step index), and from nothing else."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from zoo_bridge.core.errors import InvalidArgumentError, whole_number


class Seeding(NamedTuple):
    """Whether a reset without a seed goes on in the copies' streams, or starts fresh ones."""

    needs_entropy: bool = True
    ever_seeded: bool = False
    just_seeded: bool = False  # a single copy, with nothing played since

    def after_reset(self, seeded: np.ndarray, chosen: np.ndarray) -> "Seeding":
        given = bool(seeded.any())
        return Seeding(
            self.needs_entropy and not chosen.all(),
            self.ever_seeded or given,
            given and len(chosen) == 1,
        )

    def after_play(self) -> "Seeding":
        return Seeding(False, self.ever_seeded) if self.needs_entropy or self.just_seeded else self

    def of_clone(self) -> "Seeding":
        """A clone that steps first resumes a run. One that resets first may be one of many.

        SuperSuit fills a vector with clones, often of an environment that was just seeded, and
        they must not all play the same games.
        """
        return self._replace(needs_entropy=self.just_seeded or not self.ever_seeded)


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
