"""What an SB3 actor is, apart from its weights. Every record is hashable and equal by value."""

import dataclasses
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.learnable import learnable_action_space, learnable_observation_space
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.sb3.graph import Graph, with_tuples

if TYPE_CHECKING:
    from stable_baselines3.common.policies import BasePolicy

EXPLORATION_RATE = "exploration rate"  # a Q-network's, among its stored weights
# The torch.nn classes that a file may name, and the operation of each.
ACTIVATIONS = {
    "Identity": None,
    "LeakyReLU": "leaky_relu",
    **{
        name: name.lower()
        for name in (
            *("CELU", "ELU", "GELU", "Hardswish", "Hardtanh", "Mish", "ReLU", "ReLU6", "SELU"),
            *("SiLU", "Sigmoid", "Softplus", "Softsign", "Tanh"),
        )
    },
}


@dataclasses.dataclass(frozen=True)
class Input:
    """One array of an observation. `key` is None where the observation is only that array."""

    key: str | None
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()  # sizes of the one-hot codes of a discrete input
    image: bool = False

    @classmethod
    def of(cls, key: str | None, space: Space) -> Self:
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise UnsupportedError(f"SB3 policies cannot observe {space}.")
        image = False
        if isinstance(space, Box) and len(space.shape) == 3 and space.dtype == np.uint8:
            image = bool((space.low == 0).all() and (space.high == 255).all())
        return cls(key, tuple(map(int, space.shape or ())), component_sizes(space), image)

    @property
    def name(self) -> str:
        return input_name(self.key)

    @property
    def space(self) -> Space:
        """One in which the actor sees the same. Of other arrays than images, it has no bounds."""
        if self.choices:
            return _discrete(self.shape, self.choices)
        return Box(0, 255, self.shape, np.uint8) if self.image else Box(-np.inf, np.inf, self.shape)

    def taken_from(self, observation: PyTree) -> Array:
        return observation if self.key is None else observation[self.key]

    def accepts(self, given: "Input", normalized: bool) -> bool:
        # SB3 moves an image's channels to the front. VecNormalize makes it an ordinary array.
        moved = given.image and self.shape == (given.shape[2], *given.shape[:2])
        return (
            (self.shape == given.shape or moved)
            and self.choices == given.choices
            and (self.image == given.image or normalized)
        )

    def __str__(self) -> str:
        return str(self.space) if self.choices or self.image else f"Box(shape={self.shape})"


@dataclasses.dataclass(frozen=True)
class Actions:
    """An action space: `choices` for each discrete component, or flat bounds."""

    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, space: Space) -> Self:
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise UnsupportedError(f"SB3 policies cannot act in {space}.")
        shape = tuple(map(int, space.shape or ()))
        if isinstance(space, Box):
            low, high = (side.astype(np.float32).ravel() for side in (space.low, space.high))
            return cls(shape, (), tuple(low.tolist()), tuple(high.tolist()))
        return cls(shape, component_sizes(space) or (2,) * int(np.prod(shape)))

    def accepts(self, given: "Actions") -> bool:
        # A .zip shows its bounds in decimal, so they may be off in the last place.
        return (self.shape, self.choices) == (given.shape, given.choices) and np.allclose(
            self.low + self.high, given.low + given.high, rtol=1e-6, atol=1e-7
        )

    @property
    def space(self) -> Space:
        if self.choices:
            return _discrete(self.shape, self.choices)
        low, high = (np.reshape(side, self.shape) for side in (self.low, self.high))
        return Box(low.astype(np.float32), high.astype(np.float32))

    def __str__(self) -> str:
        return str(self.space)


def input_name(key: str | None) -> str:
    """What a graph calls this array of an observation."""
    return "observation" if key is None else f"observation.{key}"


def _discrete(shape: tuple[int, ...], choices: tuple[int, ...]) -> Space:
    return MultiDiscrete([*choices]) if shape else Discrete(choices[0])


def inputs_of(space: Space) -> tuple[Input, ...]:
    """The arrays of an SB3 observation space, in the order in which SB3 joins them."""
    parts = space.spaces.items() if isinstance(space, Dict) else [(None, space)]
    return tuple(Input.of(key, part) for key, part in parts)


@dataclasses.dataclass(frozen=True)
class Interface:
    """What an actor sees and does."""

    inputs: tuple[Input, ...]
    actions: Actions

    @classmethod
    def of(cls, policy: "BasePolicy") -> Self:
        """The interface of a live SB3 policy."""
        return cls(inputs_of(policy.observation_space), Actions.of(policy.action_space))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        inputs = tuple(Input(**with_tuples(part)) for part in fields["inputs"])
        return cls(inputs, Actions(**with_tuples(fields["actions"])))

    def require_statistics(self, normalizer: Normalizer | None) -> None:
        """Refuse statistics of other arrays than the actor's."""
        shapes = {key: np.shape(mean) for key, mean in _means(normalizer).items()}
        arrays = {part.key: part.shape for part in self.inputs if not part.choices}
        if not shapes.items() <= arrays.items():
            raise IncompatibleError(
                f"There are statistics of shape {shapes.get(None, shapes)}, but the policy "
                f"observes {arrays.get(None, arrays)}. Pass those that the model trained with, "
                "with no wrapper between the two that changes observations."
            )

    def prepared(
        self, observation: PyTree, normalizer: Normalizer | None, batch: int, xp: ModuleType
    ) -> PyTree:
        """An observation, with `batch` leading axes, as SB3's wrappers hand it to the actor."""
        arrays = {}
        for part in self.inputs:
            array = xp.asarray(part.taken_from(observation))
            if array.ndim == batch + 3 and array.shape[batch:] != part.shape:
                array = xp.moveaxis(array, -1, batch)
            if array.shape[batch:] != part.shape:
                raise IncompatibleError(
                    f"The policy takes one observation of shape {part.shape}, not {array.shape}. "
                    "For a batch, use jax.vmap."
                )
            arrays[part.key] = array
        seen = arrays.get(None, arrays)
        return seen if normalizer is None else normalizer(seen, xp)

    def check_fits(
        self, observation_space: Space, action_space: Space, normalizer: Normalizer | None
    ) -> None:
        """Raise unless `to_sb3` shows an agent with these spaces as the actor knows it."""
        shown = learnable_observation_space(observation_space)
        given = {part.key: part for part in inputs_of(shown)}
        if given.keys() != {part.key for part in self.inputs} or not all(
            part.accepts(given[part.key], part.key in _means(normalizer)) for part in self.inputs
        ):
            known = ", ".join(
                str(part) if part.key is None else f"{part.key!r}: {part}" for part in self.inputs
            )
            raise IncompatibleError(
                f"The policy was trained on the observations {known}, but the game gives "
                f"{observation_space}. Put the game in the wrappers that the policy trained with."
            )
        if not self.actions.accepts(Actions.of(learnable_action_space(action_space))):
            raise IncompatibleError(
                f"The policy was trained on the actions {self.actions}, but the game takes "
                f"{action_space}. Put the game in the wrappers that the policy trained with."
            )


def _means(normalizer: Normalizer | None) -> dict[str | None, Array]:
    means = None if normalizer is None else normalizer.mean
    by_key = means if isinstance(means, dict) else {None: means}
    return {key: mean for key, mean in by_key.items() if mean is not None}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """An actor without its weights.

    Attributes:
        graph: From a batch of one observation to "logits", or to a "mean" and perhaps a "std".
            With an LSTM it also takes "memory.0", and gives "hidden.0" and "cell.0".
        memory: The LSTM's layers and size, or nothing.
        squash: A continuous action passes through tanh.
        rescale: It is then mapped from [-1, 1] onto its bounds.
    """

    interface: Interface
    graph: Graph
    memory: tuple[int, ...]
    squash: bool
    rescale: bool
    deterministic: bool

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`."""
        interface = Interface.from_json(fields["interface"])
        graph = Graph.from_json(fields["graph"])
        return cls(**with_tuples({**fields, "interface": interface, "graph": graph}))
