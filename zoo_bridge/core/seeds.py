"""Seeds and keys. A key follows from a seed, an episode's index and a step's index alone."""

import enum
import hashlib
from collections.abc import Sequence
from numbers import Integral

import jax
import numpy as np
from jax import Array

from zoo_bridge.core.errors import InvalidArgumentError, whole_number

Seeds = int | Sequence[int | None] | np.ndarray | None


def seeds_per_copy(seed: Seeds, copies: int) -> list[int | None]:
    """`seed + i` for copy `i`, or a checked list with a seed or None for each copy."""
    if seed is None:
        return [None] * copies
    if isinstance(seed, Integral) or not isinstance(seed, Sequence | np.ndarray):
        first = whole_number("seed", seed, minimum=0)
        return list(range(first, first + copies))
    if len(seed) != copies:
        raise InvalidArgumentError(
            f"A list of seeds needs one for each sub-environment ({copies}), not {len(seed)}."
        )
    return [None if one is None else whole_number("seed", one, minimum=0) for one in seed]


def origin_of(seed: int | None) -> np.ndarray:
    """Where a seed's keys are counted from: two well-mixed words, or fresh entropy for None."""
    return np.random.SeedSequence(seed).generate_state(2, np.uint32)


def key_at(position: Array) -> Array:
    """The key at `origin + (episode, step)`.

    Threefry is a block cipher, so neighbouring keys give unrelated draws and counting is enough.
    Hashing here instead would cost as much as a small game's whole step.
    """
    return jax.random.wrap_key_data(position, impl="threefry2x32")


@enum.unique
class Stream(enum.Enum):
    """A random stream for each use of a seed, so that one seed serves training and evaluation.

    Training draws from `SeedSequence(seed)` itself. These are children of that sequence.
    """

    MATCHES = 0
    LINEUPS = 1
    REPLAY = 2
    REPLAY_LINEUP = 3
    MIXTURE = 4

    def origin(self, seed: int) -> np.ndarray:
        """The position, for `key_at`, from which the stream's keys are counted."""
        return self._sequence(seed).generate_state(2, np.uint32)

    def generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng(self._sequence(seed))

    def _sequence(self, seed: int) -> np.random.SeedSequence:
        return np.random.SeedSequence(whole_number("seed", seed, minimum=0), spawn_key=[self.value])


def derived_seed(*parts: int | str) -> int:
    """A seed below 2**31 that is unrelated to the one for any other parts."""
    return int.from_bytes(hashlib.sha256(ascii(parts).encode()).digest()[:4]) >> 1
