"""The information states of a game, and strategies over them in sequence form.

An information state is all that an agent has seen and done at its own decisions. Sequence 0 is
the empty one, and `1 + state * actions + action` takes that action in that state. A realization
plan holds the probability that a strategy plays each sequence, if the others let it. The plan of
a mixture is the mixture of the plans, which weights each policy by its own reach probability.
"""

import functools

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from jax import Array

from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.node import PyTree
from zoo_bridge.league.exact.tracing import concatenate, in_chunks, take, uses_key
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.lookup import LookupPolicy


class InformationStates:
    """The information states of the agents that share these spaces, and so can share a policy."""

    def __init__(self, observation_space: Space, action_space: Discrete) -> None:
        self.spaces = observation_space, action_space
        self.actions = int(action_space.n)
        self._index: dict[tuple[int, ...], int] = {}
        self._views: list[PyTree] = []

    def __len__(self) -> int:
        return len(self._index)

    def identify(self, sequences: np.ndarray, codes: np.ndarray, views: PyTree) -> np.ndarray:
        """The states in which agents with these pasts have these views: (observation, mask)."""
        keys, firsts, inverse = np.unique(np.column_stack([sequences, codes]), True, True, axis=0)
        known = len(self._index)
        states = np.array(
            [self._index.setdefault(tuple(key), len(self._index)) for key in keys.tolist()]
        )
        self._views.append(take(views, firsts[states >= known]))
        return states[inverse]

    def finalize(self) -> None:
        """Lay out the states that were identified as arrays."""
        keys = np.array(list(self._index))
        self.parent_sequences, self.codes = keys[:, 0], keys[:, 1:].astype(np.uint32)
        self.parents = (self.parent_sequences - 1) // self.actions
        self.observations, self.masks = concatenate(self._views)
        self.legal = np.ones((len(keys), self.actions), bool) if self.masks is None else self.masks
        self.sequences = 1 + self.legal.size
        self.levels = [np.flatnonzero(self.parents < 0)]
        while (children := np.flatnonzero(np.isin(self.parents, self.levels[-1]))).size:
            self.levels.append(children)
        self._needs_memory = len(np.unique(self.codes, axis=0)) < len(keys)
        self._views.clear()

    def plan(self, policy: Policy, met: np.ndarray, name: str) -> np.ndarray:
        """The plan of `policy` for an agent that can meet the states marked in `met`."""
        try:
            given = self._probabilities(policy.fitted(*self.spaces)).astype(float)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name} has no exact value. {error}") from error
        if given.shape != self.legal.shape:
            raise IncompatibleError(
                f"{name} gives probabilities of shape {given.shape[1:]}, not ({self.actions},)."
            )
        legal = np.where(self.legal, given, 0)
        total = legal.sum(axis=1)
        valid = (given >= 0).all(axis=1) & (abs(total - 1) + abs(given.sum(axis=1) - total) < 1e-3)
        behaviour = np.where(valid[:, None], legal, 0) / np.where(valid, total, 1)[:, None]
        plan = np.ones(self.sequences)
        by_state = plan[1:].reshape(self.legal.shape)
        for level in self.levels:
            by_state[level] = plan[self.parent_sequences[level], None] * behaviour[level]
        if (wrong := np.flatnonzero(~valid & met & (plan[self.parent_sequences] > 0))).size:
            raise IncompatibleError(
                f"{name} gives the probabilities {given[wrong[0]]} where the legal actions are "
                f"{self.legal[wrong[0]]}. They must add up to 1 over those."
            )
        return plan

    def best_choices(self, payoffs: np.ndarray) -> tuple[np.ndarray, float]:
        """The action in each state that makes the most of the sequences' `payoffs`, and that."""
        values, choices = payoffs.copy(), np.zeros(len(self), int)
        by_state = values[1:].reshape(self.legal.shape)
        for level in reversed(self.levels):
            options = np.where(self.legal[level], by_state[level], -np.inf)
            best = options.max(axis=1)
            # Rounding must not choose between equals, or a run would depend on the machine.
            choices[level] = (options >= (best - 1e-12 * np.abs(payoffs).max())[:, None]).argmax(1)
            np.add.at(values, self.parent_sequences[level], best)
        return choices, float(values[0])

    def as_policy(self, choices: np.ndarray) -> LookupPolicy:
        parents = None
        if self._needs_memory:
            taken = self.parent_sequences == 1 + self.parents * self.actions + choices[self.parents]
            parents = np.where(taken | (self.parents < 0), self.parents, -2)  # -2 never matches
        return LookupPolicy(self.codes, choices, self.actions, int(self.spaces[1].start), parents)

    def _probabilities(self, policy: Policy) -> np.ndarray:
        decide, views = functools.partial(_decide, policy), (self.observations, self.masks)
        first = policy.initial_memory()
        if not jax.tree.leaves(first):
            return in_chunks(decide, first, *views)[1]
        observation, mask = take(views, np.array(0))
        if uses_key(lambda key: policy.step(first, observation, mask, key)[0]):
            raise UnsupportedError("Its hidden state (memory) depends on its random key.")
        # The row after the last, which the parent -1 selects, holds the initial memory.
        count = len(self) + 1
        memories = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], count, 0), first)
        parts = []
        for level in self.levels:
            after, part = in_chunks(
                decide, take(memories, self.parents[level]), *take(views, level)
            )
            for memory, new in zip(jax.tree.leaves(memories), jax.tree.leaves(after), strict=True):
                memory[level] = new
            parts.append(part)
        return np.concatenate(parts)[np.concatenate(self.levels).argsort()]


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, 0))
def _decide(
    policy: Policy, memory: PyTree, observation: PyTree, mask: Array | None
) -> tuple[PyTree, Array]:
    probabilities = policy.probabilities(memory, observation, mask)
    return policy.step(memory, observation, mask, jax.random.key(0))[0], probabilities
