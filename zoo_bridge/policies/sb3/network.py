"""An SB3 actor as a JAX policy."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.learnable import decode_action, encode_observation
from zoo_bridge.core.node import HostOnly
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.base import NetworkPolicy
from zoo_bridge.policies.inputs import Inputs
from zoo_bridge.policies.sb3 import distributions
from zoo_bridge.policies.sb3.architecture import EXPLORATION_RATE, Architecture
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.operations import Sequences

# Each is traced apart, so a file that claims millions would never finish loading.
_MAX_COMPONENTS = 4096


class SB3Policy(NetworkPolicy):
    """A frozen SB3 actor, made by `from_sb3`.

    It observes and acts in the model's spaces, and once `fitted`, in the game's own.

    Args:
        architecture: What it computes.
        weights: By their names in torch. They are copied.
        normalizer: The statistics of a `VecNormalize`, in the model's spaces.
    """

    data_fields = ("_turned_weights", "normalizer")

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, np.ndarray],
        normalizer: Normalizer | None = None,
    ) -> None:
        architecture.interface.require_statistics(normalizer)
        forms = sorted((name, weight.shape, weight.dtype) for name, weight in weights.items())
        _check_shapes(architecture, tuple(forms))
        self.architecture = architecture
        held = architecture.graph.transposed(weights), normalizer
        # The CPU backend may share memory with what it is given, hence the copy.
        self._turned_weights, self.normalizer = jax.device_put(
            jax.tree.map(functools.partial(np.array, order="C"), held)
        )
        self.game_spaces: tuple[Space, Space] | None = None
        self._inputs = HostOnly(Inputs())

    @property
    def weights(self) -> dict[str, Any]:
        """By their names in torch, and in torch's shapes. Nothing is copied."""
        return self.architecture.graph.transposed(self._turned_weights)

    def fitted(self, observation_space: Space, action_space: Space) -> "SB3Policy":
        self.architecture.interface.check_fits(observation_space, action_space, self.normalizer)
        self.trained_on.require_scale(observation_space)
        return self.replace(game_spaces=(observation_space, action_space))

    @property
    def own_spaces(self) -> tuple[Space, Space]:
        interface = self.architecture.interface
        parts = {part.key: part.space for part in interface.inputs}
        seen = parts[None] if None in parts else Dict(list(parts.items()))  # type: ignore[arg-type]
        return self.game_spaces or (seen, interface.actions.space)

    def initial_memory(self) -> PyTree:
        shape = self.architecture.memory
        return (np.zeros(shape, np.float32),) * 2 if shape else ()

    def forward(self, memory: PyTree, observation: PyTree) -> tuple[PyTree, PyTree]:
        if self.game_spaces is not None:
            observation = encode_observation(self.game_spaces[0], observation)
        seen = self.architecture.interface.prepared(observation, self.normalizer, 0, jnp)
        return run_network(self.architecture, self.weights, memory, seen)

    def choose(self, outputs: PyTree, mask: Array | None, key: Array) -> PyTree:
        action = distributions.choose(self.architecture, outputs, mask, key)
        return action if self.game_spaces is None else decode_action(self.game_spaces[1], action)

    def probabilities(self, memory: PyTree, observation: PyTree, mask: Array | None) -> Array:
        outputs = self.forward(memory, observation)[1]
        return distributions.probabilities(self.architecture, outputs, mask)


def run_network(
    architecture: Architecture, weights: Mapping[str, Array], memory: PyTree, seen: PyTree
) -> tuple[PyTree, dict[str, Array]]:
    """The next hidden state and the outputs, for one observation as the model knows it."""
    parts = architecture.interface.inputs
    inputs: dict[str, PyTree] = {part.name: part.taken_from(seen)[None] for part in parts}
    if architecture.memory:
        first = tuple(jnp.asarray(state)[:, None] for state in memory)
        inputs["memory.0"] = Sequences(first, jnp.ones((1, 1), jnp.float32))
    outputs = architecture.graph(weights, inputs)[0]
    if architecture.memory:
        memory = outputs.pop("hidden.0")[:, 0], outputs.pop("cell.0")[:, 0]
    outputs = {name: output.ravel() for name, output in outputs.items()}
    if EXPLORATION_RATE in weights:
        outputs["epsilon"] = weights[EXPLORATION_RATE].reshape(())
    return memory, outputs


@functools.lru_cache(maxsize=64)
def _check_shapes(
    architecture: Architecture, forms: tuple[tuple[str, tuple[int, ...], np.dtype], ...]
) -> None:
    """Trace one decision, so that weights which do not fit are found now and not in a game."""

    def decide(weights: dict[str, Array], arrays: list[Array]) -> PyTree:
        seen = {part.key: array for part, array in zip(inputs, arrays, strict=True)}
        memory = (jnp.zeros(architecture.memory, np.float32),) * 2
        outputs = run_network(architecture, weights, memory, seen.get(None, seen))[1]
        return distributions.choose(architecture, outputs, None, jax.random.key(0))

    inputs = architecture.interface.inputs
    components = len(inputs) + len(architecture.interface.actions.choices)
    if components + len(architecture.graph.calls) > _MAX_COMPONENTS:
        raise UntranslatableError(
            f"it has over {_MAX_COMPONENTS} inputs, calls and action components"
        )
    try:
        jax.eval_shape(
            decide,
            {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape, dtype in forms},
            [
                jax.ShapeDtypeStruct(part.shape, np.int32 if part.choices else np.float32)
                for part in inputs
            ],
        )
    except Exception as error:  # JAX has no one error for shapes that do not go together
        raise UntranslatableError(
            f"JAX cannot run its calls on its weights ({type(error).__name__}: {error})"
        ) from error
