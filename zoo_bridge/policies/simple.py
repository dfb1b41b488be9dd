"""Policies that are one function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from jax import Array

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.core.masks import component_sizes, random_legal_action, split_mask
from zoo_bridge.core.node import is_key
from zoo_bridge.core.spaces import random_member
from zoo_bridge.policies.base import Policy

_ARRAYS = (jax.Array, np.ndarray, np.number, np.bool_)
_CONTAINERS = (dict, list, tuple)


class JaxPolicy(Policy):
    """A policy from a pure function: a Flax or Equinox network, a table or a script.

    Args:
        apply: `apply(params, observation, mask, key) -> action`, for one agent. With `memory`, it
            is `apply(params, memory, observation, mask, key) -> (memory, action)`. Policies that
            share one function object share compiled code.
        params: Any pytree. Its arrays are copied as weights, and so are the numbers in its plain
            containers. Other leaves, such as an Equinox module's activation, sizes and flags,
            count as architecture.
        memory: The hidden state at the start of an episode, for a recurrent policy.
        probabilities: `probabilities(params, observation, mask) -> [actions]`, for exact
            exploitability. With `memory`, that comes after `params` here too.
        reads_state: `observation` is a `StateObservation`, which has the game's state too.

    Examples:
        >>> def greedy(params, observation, mask, key):
        ...     return jnp.argmax(jnp.where(mask, params["scores"], -jnp.inf))
        >>> policy = JaxPolicy(greedy, {"scores": jnp.array([3.0, 9.0, 5.0])})
        >>> int(policy.act(None, jnp.array([True, False, True]), jax.random.key(0)))
        2
    """

    data_fields = ("weights", "memory")

    def __init__(
        self,
        apply: Callable[..., PyTree],
        params: PyTree = None,
        *,
        memory: PyTree = None,
        probabilities: Callable[..., Array] | None = None,
        reads_state: bool = False,
    ) -> None:
        if not callable(apply):
            raise InvalidArgumentError(
                f"JaxPolicy takes a function apply(params, observation, mask, key), not {apply!r}."
            )
        leaves, self._structure = jax.tree.flatten(params)
        self.apply, self.reads_state = apply, reads_state
        marked = list(zip(leaves, _which_are_weights(params), strict=True))
        weights = [leaf for leaf, is_weight in marked if is_weight]
        # Keys, such as those of NNX's Dropout, are held as plain numbers that a pool can stack.
        self._key_kinds = tuple(jax.random.key_impl(w) if is_key(w) else None for w in weights)
        self.weights = [own_copy(jax.random.key_data(w) if is_key(w) else w) for w in weights]
        self.memory = jax.tree.map(own_copy, memory)
        self._constants = tuple(None if is_weight else leaf for leaf, is_weight in marked)
        self._probabilities = probabilities

    @property
    def params(self) -> PyTree:
        """The `params` that `apply` gets, with the policy's own copies of the weights."""
        weights = (
            weight if kind is None else jax.random.wrap_key_data(weight, impl=kind)
            for weight, kind in zip(self.weights, self._key_kinds, strict=True)
        )
        leaves = [next(weights) if leaf is None else leaf for leaf in self._constants]
        return jax.tree.unflatten(self._structure, leaves)

    def initial_memory(self) -> PyTree:
        return () if self.memory is None else self.memory

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        if self.memory is None:
            return memory, self.apply(self.params, observation, mask, key)
        return self.apply(self.params, memory, observation, mask, key)

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        if self._probabilities is None:
            return super().probabilities(memory, observation, mask)
        remembered = () if self.memory is None else (memory,)
        return self._probabilities(self.params, *remembered, observation, mask)


def _which_are_weights(params: PyTree) -> list[bool]:
    """For each leaf. A module branches and loops on its own Python numbers, so those stay."""
    parts = jax.tree.leaves(params, is_leaf=lambda part: not isinstance(part, _CONTAINERS))
    return [
        isinstance(leaf, _ARRAYS) or (leaf is part and isinstance(leaf, int | float))
        for part in parts
        for leaf in jax.tree.leaves(part)
    ]


def own_copy(leaf: Array) -> Array:
    """A copy with a strong type, safe from donation. Going through NumPy compiles nothing."""
    if is_tracer(leaf):
        return leaf
    if is_key(leaf):
        data = own_copy(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
    return jax.device_put(np.array(leaf))


class RandomPolicy(Policy):
    """Draws uniformly from the legal actions.

    Args:
        action_space: Needed only outside a pool, in a game without action masks.

    Examples:
        >>> mask = jnp.array([True, False, True])
        >>> RandomPolicy().probabilities((), None, mask).tolist()
        [0.5, 0.0, 0.5]
    """

    def __init__(self, action_space: Space | None = None) -> None:
        self.action_space = action_space

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        space = self._space(mask)
        if mask is None:
            return memory, random_member(space, key)
        return memory, random_legal_action(space, mask, key)

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        space = self._space(mask)
        if not (sizes := component_sizes(space)):
            return super().probabilities(memory, observation, mask)
        legal = jnp.ones(sum(sizes)) if mask is None else jnp.asarray(mask, float)
        return jnp.concatenate([part / part.sum() for part in split_mask(space, legal)])

    def fitted(self, observation_space: Space, action_space: Space) -> "RandomPolicy":
        return RandomPolicy(action_space)

    def _space(self, mask: Array | None) -> Space:
        if self.action_space is not None:
            return self.action_space
        if mask is None:
            raise InvalidArgumentError(
                "Without an action mask, RandomPolicy needs to know the actions. "
                "Use RandomPolicy(action_space), or add it to a Population."
            )
        return Discrete(len(mask))
