"""The record that `reset` and `step` return, and how entries are added to its infos."""

import dataclasses
from collections.abc import Container, Iterable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge.core.node import PyTree


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class TimeStep:
    """The result of `reset` or `step`, as a pytree. An axis of length A follows `env.agents`.

    Under `VecEnv` or `jax.vmap`, every array has a further leading axis of copies.

    Attributes:
        observation: By agent, a member of its observation space.
        reward: float32 `[A]`, or `[A, K]` with K objectives.
        terminated: bool `[A]`: the agent's episode has ended by the rules of the game.
        truncated: bool `[A]`: the agent was cut off by a limit, so bootstrap its value.
        action_mask: By agent, bool `[actions]`: which actions are legal. An agent without an
            action mask has no entry. That of a `MultiDiscrete` is its components', concatenated.
        acting: bool `[A]`: the agent's next action counts. Default: every agent that is neither
            terminated nor truncated.
        raw_reward: The game's own reward, which no wrapper changes. Default: `reward`.
        info: Arrays about the whole game, with the same keys from `reset` and `step`.
        agent_info: Arrays about each agent, `[A, ...]`, likewise.

    Examples:
        >>> timestep = TimeStep(
        ...     observation={"cat": 0, "mouse": 3},
        ...     reward=[1, -1],
        ...     terminated=[False, True],
        ...     truncated=[False, False],
        ... )
        >>> timestep.acting.tolist(), bool(timestep.done)
        ([True, False], False)
    """

    observation: dict[str, PyTree]
    reward: Array
    terminated: Array
    truncated: Array
    action_mask: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    acting: Array = None  # type: ignore[assignment]
    raw_reward: Array = None  # type: ignore[assignment]
    info: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    agent_info: dict[str, PyTree] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in ("terminated", "truncated"):
            fields[name] = jnp.asarray(fields[name], bool)
        if self.acting is None:
            fields["acting"] = ~(self.terminated | self.truncated)
        if self.raw_reward is None:
            fields["raw_reward"] = self.reward
        fields["acting"] = jnp.asarray(self.acting, bool)
        for name in ("reward", "raw_reward"):
            fields[name] = jnp.asarray(fields[name], jnp.float32)

    @property
    def done(self) -> Array:
        """bool `[]`: whether the episode is over, with every agent terminated or truncated."""
        return (self.terminated | self.truncated).all(axis=-1)

    @property
    def to_move(self) -> Array:
        """bool `[A]`: the agents that are acting, and neither terminated nor truncated."""
        return self.acting & ~(self.terminated | self.truncated)

    def replace(self, **changes: PyTree) -> "TimeStep":
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


_FIELDS = tuple(field.name for field in dataclasses.fields(TimeStep))


def _unflatten(_: None, values: Iterable[PyTree]) -> TimeStep:
    # JAX rebuilds trees around placeholders, which the constructor would try to convert.
    timestep = object.__new__(TimeStep)
    vars(timestep).update(zip(_FIELDS, values, strict=True))
    return timestep


jax.tree_util.register_pytree_with_keys(
    TimeStep,
    lambda step: ([(jax.tree_util.GetAttrKey(name), vars(step)[name]) for name in _FIELDS], None),
    _unflatten,
)


def free_key(key: str, taken: Container[str]) -> str:
    """`key` with as many `"game_"` prefixes as it needs to differ from all that are `taken`."""
    key = f"game_{key}"
    return free_key(key, taken) if key in taken else key


def with_added(info: Mapping[str, PyTree], additions: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """`info` and `additions` in one dict. An entry of `info` that is in the way is renamed."""
    taken = {*info, *additions}
    moved = {free_key(key, taken) if key in additions else key: info[key] for key in info}
    return {**moved, **additions}
