"""A pure strategy as a table: the form of an exact best response."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, whole_number
from zoo_bridge.policies.base import Policy


def observation_code(observation: PyTree, mask: Array | None) -> Array:
    """A 64-bit hash, as uint32 `[2]`. Stored tables hold these, so it must never change."""
    words = []
    for leaf in map(jnp.ravel, map(jnp.asarray, jax.tree.leaves((observation, mask)))):
        if jnp.issubdtype(leaf.dtype, jnp.floating):
            # The last bits of a float can differ between two compilations of one game.
            bits = jnp.where(leaf == 0, 0, leaf).astype(jnp.float32).view(jnp.uint32)
            leaf = (bits + 8) >> 4
        words.append(leaf.astype(jnp.uint32))
    values = jnp.concatenate(words)
    salts = _scrambled(jnp.arange(1, 2 * len(values) + 1, dtype=jnp.uint32)).reshape(2, -1)
    return _scrambled(_scrambled(values + salts) ^ salts).sum(axis=1, dtype=jnp.uint32)


def _scrambled(words: Array) -> Array:
    # MurmurHash3's finaliser.
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


class LookupPolicy(Policy):
    """Plays `choices[row]` on an observation with the code `codes[row]`, else the first legal one.

    Args:
        codes: uint32 `[rows, 2]`, from `observation_code`.
        choices: `[rows]`, each an index among the actions.
        num_actions: The size of the `Discrete` action space.
        start: Its first action.
        parents: `[rows]`, where observations repeat and the policy must remember: the row of the
            decision that leads to each, and -1 for an episode's first.
    """

    data_fields = ("codes", "choices", "parents")

    def __init__(
        self,
        codes: ArrayLike,
        choices: ArrayLike,
        num_actions: int,
        start: int = 0,
        parents: ArrayLike | None = None,
    ) -> None:
        self.num_actions = whole_number("num_actions", num_actions, maximum=2**31 - 1)
        self.start = whole_number("start", start, -(2**31), 2**31 - self.num_actions)
        indices = np.array(choices, np.int32)
        rows = indices.size
        if (
            (np.shape(codes), indices.shape) != ((rows, 2), (rows,))
            or (parents is not None and np.shape(parents) != (rows,))
            or not (rows and indices.min() >= 0 and indices.max() < num_actions)
        ):
            raise InvalidArgumentError(
                f"A LookupPolicy has codes [rows, 2] and a choice below {num_actions} for each of "
                f"at least one row, not codes {np.shape(codes)} and choices {indices!r}."
            )
        self.codes = jax.device_put(np.array(codes, np.uint32))
        self.choices = jax.device_put(indices)
        self.parents = None if parents is None else jax.device_put(np.array(parents, np.int32))

    def initial_memory(self) -> PyTree:
        return () if self.parents is None else jnp.int32(-1)

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        row, choice = self._find(memory, observation, mask)
        return memory if self.parents is None else row, choice + self.start

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        return jax.nn.one_hot(self._find(memory, observation, mask)[1], self.num_actions)

    def fitted(self, observation_space: Space, action_space: Space) -> "LookupPolicy":
        own: Discrete = Discrete(self.num_actions, start=self.start)
        if not isinstance(action_space, Discrete) or (
            (action_space.n, action_space.start) != (own.n, own.start)
        ):
            raise IncompatibleError(f"This table plays in {own}, not in {action_space}.")
        return self

    def _find(self, memory: PyTree, observation: PyTree, mask: Array | None) -> tuple[Array, Array]:
        code = observation_code(observation, None if mask is None else jnp.asarray(mask, bool))
        matches = (self.codes[:, 0] == code[0]) & (self.codes[:, 1] == code[1])
        if self.parents is not None:
            matches &= self.parents == memory
        rows = len(self.choices)
        row = jnp.where(matches, jnp.arange(rows, dtype=jnp.int32), rows).min()
        first_legal = 0 if mask is None else jnp.argmax(jnp.asarray(mask))
        return row, jnp.where(row < rows, self.choices[row], first_legal).astype(jnp.int32)
