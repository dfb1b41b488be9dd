"""The protocol of an opponent."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Self

from gymnasium import Space
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.node import HostOnly, Node
from zoo_bridge.policies.inputs import Inputs


class StateObservation(NamedTuple):
    """What a policy with `reads_state` gets in place of its observation.

    Attributes:
        observation: What the agent observes.
        state: The state of the game under all wrappers, as `game.unwrapped.step` takes it. It
            holds what the rules hide from the agent too.
        agent: The agent's index in `game.agents`.
    """

    observation: PyTree
    state: PyTree
    agent: Array


class Policy(Node, ABC):
    """One agent's way to choose actions, as pure functions of one observation.

    A subclass defines `step`, and `initial_memory` if it is recurrent: `memory` is the hidden
    state. Nothing has a batch axis; use `jax.vmap` for a batch.

    The attributes named in `data_fields` are its weights. Policies of one class that are equal in
    every other attribute and in their weights' shapes are one architecture and share compiled code.

    Attributes:
        reads_state: Its observation is a `StateObservation`, as a search or a script may need.
    """

    reads_state: bool = False
    _inputs = HostOnly(Inputs())

    @property
    def trained_on(self) -> Inputs:
        """What it saw in training, as far as that is known."""
        return self._inputs.value

    @property
    def own_spaces(self) -> tuple[Space, Space] | None:
        """What it observes and where it acts, if it knows that without a game."""
        return None

    def with_inputs(self, inputs: Inputs) -> Self:
        """This policy with another record of what it saw in training."""
        return self.replace(_inputs=HostOnly(inputs))

    def initial_memory(self) -> PyTree:
        """The hidden state at the start of an episode; `()` for a policy that has none."""
        return ()

    @abstractmethod
    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        """Choose one action.

        Args:
            memory: The hidden state, from `initial_memory` or the last `step`.
            observation: A member of the agent's observation space.
            mask: The action mask, bool `[actions]`, or None where the game has none.
            key: A JAX random key.

        Returns:
            The next hidden state, and a member of the agent's action space.
        """

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        """The distribution that `step` draws a discrete action from, for the same arguments.

        Returns:
            `[actions]`. For a `MultiDiscrete`, its components' probabilities, concatenated.

        Raises:
            UnsupportedError: If the policy does not know them.
        """
        raise UnsupportedError(
            f"This {type(self).__name__} does not give its action probabilities. "
            "For a JaxPolicy, pass probabilities=."
        )

    def act(self, observation: PyTree, mask: Array | None, key: Array) -> PyTree:
        """The action that `step` chooses from the initial hidden state."""
        return self.step(self.initial_memory(), observation, mask, key)[1]

    def fitted(self, observation_space: Space, action_space: Space) -> "Policy":
        """This policy for an agent with these spaces. A pool calls this on each one that it adds.

        Raises:
            IncompatibleError: If the policy cannot observe or act in them.
        """
        return self


class NetworkPolicy(Policy):
    """A policy as a network, `forward`, and a choice from its outputs, `choose`.

    A pool runs `forward` once for each opponent and `choose` once for all, which is faster.
    """

    @abstractmethod
    def forward(self, memory: PyTree, observation: PyTree) -> tuple[PyTree, PyTree]:
        """Run the network on one observation.

        Returns:
            The next hidden state, and the outputs, such as logits `[actions]`.
        """

    @abstractmethod
    def choose(self, outputs: PyTree, mask: Array | None, key: Array) -> PyTree:
        """Choose an action from `forward`'s outputs. This must not read the policy's weights.

        Args:
            outputs: The second result of `forward`.
            mask: The action mask, bool `[actions]`, or None where the game has none.
            key: A JAX random key.
        """

    def step(
        self, memory: PyTree, observation: PyTree, mask: Array | None, key: Array
    ) -> tuple[PyTree, PyTree]:
        memory, outputs = self.forward(memory, observation)
        return memory, self.choose(outputs, mask, key)
