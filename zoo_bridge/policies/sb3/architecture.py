"""What an SB3 actor is, apart from its weights. Every record is hashable and equal by value."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from jax import Array

from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.learnable import learnable_action_space, learnable_observation_space
from zoo_bridge.core.masks import component_sizes

# By the name of the torch.nn class, with that class's default settings.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "CELU": jax.nn.celu,
    "ELU": jax.nn.elu,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "Hardswish": jax.nn.hard_swish,
    "Hardtanh": jax.nn.hard_tanh,
    "Identity": lambda x: x,
    "LeakyReLU": jax.nn.leaky_relu,
    "Mish": jax.nn.mish,
    "ReLU": jax.nn.relu,
    "ReLU6": jax.nn.relu6,
    "SELU": jax.nn.selu,
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Tanh": jnp.tanh,
}
NATURE_CNN_STRIDES = (4, 2, 1)

Head = Literal["categorical", "bernoulli", "q_values", "gaussian", "sac", "sde", "td3"]


class UntranslatableError(UnsupportedError):
    """The actor is not one whose every operation is known."""


@dataclasses.dataclass(frozen=True)
class Input:
    """One array of an observation. `key` is None where the observation is only that array."""

    key: str | None
    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()  # sizes of the one-hot codes of a discrete input
    image: bool = False

    @classmethod
    def of(cls, key: str | None, space: Any) -> Self:
        if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
            raise UnsupportedError(f"SB3 policies cannot observe {space}.")
        image = False
        if isinstance(space, Box) and len(space.shape) == 3 and space.dtype == np.uint8:
            image = bool((space.low == 0).all() and (space.high == 255).all())
        return cls(key, tuple(map(int, space.shape or ())), component_sizes(space), image)

    def accepts(self, given: "Input", normalized: bool) -> bool:
        # SB3 moves an image's channels to the front. VecNormalize makes it an ordinary array.
        moved = given.image and self.shape == (given.shape[2], *given.shape[:2])
        return (
            (self.shape == given.shape or moved)
            and self.choices == given.choices
            and (self.image == given.image or normalized)
        )

    def __str__(self) -> str:
        if self.choices:
            return _discrete_text(self.shape, self.choices)
        return f"Box(0, 255, {self.shape}, uint8)" if self.image else f"Box(shape={self.shape})"


@dataclasses.dataclass(frozen=True)
class Actions:
    """An action space: `choices` for each discrete component, or flat bounds."""

    shape: tuple[int, ...]
    choices: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, space: Any) -> Self:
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

    def __str__(self) -> str:
        if self.choices:
            return _discrete_text(self.shape, self.choices)
        low, high = (np.reshape(side, self.shape) for side in (self.low, self.high))
        return str(Box(low.astype(np.float32), high.astype(np.float32)))


def _discrete_text(shape: tuple[int, ...], choices: tuple[int, ...]) -> str:
    return f"MultiDiscrete({list(choices)})" if shape else f"Discrete({choices[0]})"


def _inputs_of(space: Space) -> tuple[Input, ...]:
    """The arrays of an SB3 observation space, in the order in which SB3 joins them."""
    parts = space.spaces.items() if isinstance(space, Dict) else [(None, space)]
    return tuple(Input.of(key, part) for key, part in parts)


@dataclasses.dataclass(frozen=True)
class Interface:
    """What an actor sees and does. `normalized` names the inputs under `VecNormalize`."""

    inputs: tuple[Input, ...]
    actions: Actions
    normalized: tuple[str | None, ...] = ()
    clip_observation: float = 0.0

    @classmethod
    def of(cls, policy: Any) -> Self:
        """That of a live SB3 policy."""
        return cls(_inputs_of(policy.observation_space), Actions.of(policy.action_space))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after JSON has made lists of the tuples."""
        inputs = tuple(Input(**_with_tuples(part)) for part in fields["inputs"])
        actions = Actions(**_with_tuples(fields["actions"]))
        return cls(**_with_tuples({**fields, "inputs": inputs, "actions": actions}))

    def check_fits(self, observation_space: Space, action_space: Space) -> None:
        """Raise unless `to_sb3` shows an agent with these spaces as the actor knows it."""
        shown = learnable_observation_space(observation_space)
        given = {part.key: part for part in _inputs_of(shown)}
        if given.keys() != {part.key for part in self.inputs} or not all(
            part.accepts(given[part.key], part.key in self.normalized) for part in self.inputs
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


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The operations of an actor, in order. The sizes of its layers are its weights' shapes."""

    interface: Interface
    scale_images: bool
    convolved: tuple[str | None, ...]  # the inputs that pass through a NatureCNN
    lstm_layers: int
    hidden_layers: int
    activation: str
    head: Head
    clip_mean: float  # 0 for none
    squash: bool
    deterministic: bool

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, after JSON has made lists of the tuples."""
        interface = Interface.from_json(fields["interface"])
        return cls(**_with_tuples({**fields, "interface": interface}))


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if type(value) is list else value for name, value in fields.items()}
