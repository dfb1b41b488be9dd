"""The protocol of an opponent."""

from abc import ABC, abstractmethod

from gymnasium import Space
from jax import Array

from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.node import Node, PyTree


class Policy(Node, ABC):
    """One agent's way to choose actions, as pure functions of one observation.

    The attributes named in `data_fields` are its weights. Policies of one class that are equal in
    every other attribute and in their weights' shapes are one architecture and share compiled code.
    A `mask` is a bool vector, or None where the game has none.
    """

    def initial_memory(self) -> PyTree:
        """The memory at the start of an episode; `()` for a policy that has none."""
        return ()

    @abstractmethod
    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        """One decision: the next memory, and the action."""

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        """The probability of each discrete action, laid out as the mask is, where it is known."""
        raise UnsupportedError(
            f"This {type(self).__name__} does not give its action probabilities. "
            "For a JaxPolicy, pass probabilities=."
        )

    def act(self, observation: PyTree, mask: Array | None, key: Array) -> PyTree:
        """One decision from the initial memory: all there is to a policy without memory."""
        return self.step(self.initial_memory(), observation, mask, key)[1]

    def fitted(self, observation_space: Space, action_space: Space) -> "Policy":
        """This policy for an agent with these spaces; `IncompatibleError` if it cannot be one."""
        return self


class NetworkPolicy(Policy):
    """A policy in two parts, of which only the first uses weights.

    A pool runs `forward` once for each opponent and `choose` once for all, which is faster.
    """

    @abstractmethod
    def forward(self, memory: PyTree, observation: PyTree) -> tuple[PyTree, PyTree]:
        """The next memory, and the network's outputs."""

    @abstractmethod
    def choose(self, outputs: PyTree, mask: Array | None, key: Array) -> PyTree:
        """The action for those outputs. It must not read the policy's weights."""

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        memory, outputs = self.forward(memory, observation)
        return memory, self.choose(outputs, mask, key)
