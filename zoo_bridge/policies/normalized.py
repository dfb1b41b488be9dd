"""A policy together with the observation statistics that it was trained under."""

from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.policies.base import NetworkPolicy, Policy
from zoo_bridge.policies.host import HostPolicy
from zoo_bridge.policies.inputs import Inputs


class NormalizedPolicy(Policy):
    """A policy that normalizes its observations with fixed statistics.

    The result is a `NetworkPolicy` or a `HostPolicy` where `policy` is one.

    Args:
        policy: A policy that was trained on normalized observations.
        normalizer: The statistics, from `RunningNormalizeObservation.normalizer`. They are copied.
    """

    def __new__(
        cls, policy: Policy | None = None, normalizer: Normalizer | None = None
    ) -> "NormalizedPolicy":
        if cls is not NormalizedPolicy:
            return object.__new__(cls)
        if isinstance(policy, HostPolicy):
            return object.__new__(_NormalizedHost)
        return object.__new__(_NormalizedNetwork if isinstance(policy, NetworkPolicy) else _Traced)

    def __init__(self, policy: Policy, normalizer: Normalizer) -> None:
        if not isinstance(policy, Policy) or not isinstance(normalizer, Normalizer):
            raise InvalidArgumentError(
                f"NormalizedPolicy takes a Policy and a Normalizer, not {policy!r} and "
                f"{normalizer!r}. Convert the first with as_policy."
            )
        if isinstance(policy, NormalizedPolicy) and policy.trained_on.wrappers is not None:
            policy = policy.policy  # a model brought its statistics, and these take their place
        self.policy: Any = policy
        self.normalizer = jax.tree.map(lambda moment: np.array(moment, np.float32), normalizer)
        if not isinstance(policy, HostPolicy):
            self.normalizer = jax.device_put(self.normalizer)

    @property
    def trained_on(self) -> Inputs:
        return self.policy.trained_on

    @property
    def own_spaces(self) -> tuple[Space, Space] | None:
        return self.policy.own_spaces

    def with_inputs(self, inputs: Inputs) -> Self:
        return self.replace(policy=self.policy.with_inputs(inputs))

    def initial_memory(self) -> PyTree:
        return self.policy.initial_memory()

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        return self.policy.step(memory, self.normalizer(observation), mask, key)

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        return self.policy.probabilities(memory, self.normalizer(observation), mask)

    def fitted(self, observation_space: Space, action_space: Space) -> Self:
        mean = self.normalizer.mean
        try:
            matches = jax.tree.map(
                lambda mean, value: mean is None or mean.shape == np.shape(value),
                mean,
                placeholder(observation_space),
                is_leaf=lambda mean: mean is None,
            )
        except ValueError:  # the trees differ
            matches = False
        if not all(jax.tree.leaves(matches)):
            raise IncompatibleError(
                f"The policy has statistics for observations of shape "
                f"{jax.tree.map(np.shape, mean)}, but the game gives {observation_space}."
            )
        seen = self.normalizer.space(observation_space)
        return self.replace(policy=self.policy.fitted(seen, action_space))


def without_normalizer(policy: Any) -> Any:
    """The policy inside any `NormalizedPolicy`."""
    return without_normalizer(policy.policy) if isinstance(policy, NormalizedPolicy) else policy


class _Traced(NormalizedPolicy):
    data_fields = ("policy", "normalizer")


class _NormalizedNetwork(_Traced, NetworkPolicy):
    def forward(self, memory: PyTree, observation: PyTree) -> tuple[PyTree, PyTree]:
        return self.policy.forward(memory, self.normalizer(observation))

    def choose(self, outputs: PyTree, mask: Array | None, key: Array) -> PyTree:
        return self.policy.choose(outputs, mask, key)


class _NormalizedHost(NormalizedPolicy, HostPolicy):
    def decide(
        self, memory: PyTree, observations: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[PyTree, PyTree]:
        # In NumPy, since a callback that calls JAX can deadlock.
        return self.policy.decide(memory, self.normalizer(observations, np), masks, seeds)
