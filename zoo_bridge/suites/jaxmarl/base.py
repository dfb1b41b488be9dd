"""Any JaxMARL environment as an `Env`. Each family overrides what it does differently."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import device_dtype, map_space
from zoo_bridge.suites._foreign import to_gymnasium


class Transition(NamedTuple):
    """What `step_env` returns."""

    observations: Any
    state: State
    rewards: Any
    dones: Any
    info: Any


class Family(Env):
    """A family of JaxMARL games. Its state is the upstream environment's own.

    Attributes:
        games: Each id of the family, with the upstream class that it builds.
        upstream_types: The classes whose instances belong to the family.
    """

    games: ClassVar[Mapping[str, Any]] = {}
    upstream_types: ClassVar[tuple[type, ...]] = ()

    def __init__(self, upstream: Any) -> None:
        self.upstream = upstream
        self.name = type(upstream).__name__
        self.agents = self._agent_names()
        observations, state = jax.eval_shape(self._reset, jax.random.key(0))
        self._observation_spaces = {
            agent: self._true_observation_space(agent, observations[agent]) for agent in self.agents
        }
        self._action_spaces = {agent: self._true_action_space(agent) for agent in self.agents}
        if type(self).global_state is not Env.global_state:
            self.state_space = unbounded(jax.eval_shape(self.global_state, state))

    @classmethod
    def build(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Any:
        """The upstream environment of an id, with a limit that allows `max_cycles` steps."""
        raise NotImplementedError

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._action_spaces[agent]

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        observations, state = strongly_typed(self._reset(key))
        nobody = jnp.zeros(len(self.agents), bool)
        reward = jnp.zeros(len(self.agents))
        return state, self._timestep(state, observations, reward, nobody, nobody, None)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        ordered = {agent: jax.tree.map(jnp.asarray, actions[agent]) for agent in self.agents}
        transition = self._step(key, state, ordered)
        terminated, truncated = (
            jnp.broadcast_to(flag, len(self.agents)) for flag in self._ends(transition)
        )
        reward = self._stack(transition.rewards)
        after = jax.tree.map(_typed_like, transition.state, state)
        return after, self._timestep(
            after, transition.observations, reward, terminated, truncated, transition.info
        )

    def _timestep(
        self,
        state: State,
        observations: Any,
        reward: Array,
        terminated: Array,
        truncated: Array,
        upstream_info: Any,
    ) -> TimeStep:
        def in_dtype(space: gymnasium.Space, value: Array) -> Array:
            return jnp.asarray(value).astype(device_dtype(space))

        return TimeStep(
            observation={
                agent: map_space(in_dtype, self.observation_space(agent), observations[agent])
                for agent in self.agents
            },
            reward=reward.astype(jnp.float32),
            terminated=terminated,
            truncated=truncated,
            action_mask={agent: mask.astype(bool) for agent, mask in self._masks(state).items()},
            acting=self._acting(state) & ~(terminated | truncated),
            info=strongly_typed(self._info(state, upstream_info)),
            agent_info=strongly_typed(self._agent_info(state, upstream_info)),
        )

    def _stack(self, by_agent: Mapping[str, Array]) -> Array:
        return jnp.stack([jnp.reshape(by_agent[agent], ()) for agent in self.agents])

    def _agent_names(self) -> tuple[str, ...]:
        return tuple(self.upstream.agents)

    def _true_observation_space(self, agent: str, example: PyTree) -> gymnasium.Space:
        return unbounded(example)

    def _true_action_space(self, agent: str) -> gymnasium.Space:
        return to_gymnasium(self.upstream.action_space(agent))

    def _reset(self, key: Array) -> tuple[Any, State]:
        return self.upstream.reset(key)

    def _step(self, key: Array, state: State, actions: Actions) -> Transition:
        return Transition(*self.upstream.step_env(key, state, actions))

    def _ends(self, transition: Transition) -> tuple[Array | bool, Array | bool]:
        """Terminated and truncated, for all agents or for each. Default: only a limit ends it."""
        return False, transition.dones["__all__"]

    def _masks(self, state: State) -> dict[str, Array]:
        return {}

    def _acting(self, state: State) -> Array | bool:
        return True

    def _info(self, state: State, upstream_info: Any) -> dict[str, PyTree]:
        """`TimeStep.info`. `upstream_info` is None at a reset."""
        return {}

    def _agent_info(self, state: State, upstream_info: Any) -> dict[str, PyTree]:
        """`TimeStep.agent_info`. `upstream_info` is None at a reset."""
        return {}

    def _concatenated(self, observations: Mapping[str, Array]) -> Array:
        flat = [jnp.ravel(observations[agent]) for agent in self.agents]
        return jnp.concatenate(flat).astype(jnp.float32)


def unbounded(example: Any) -> gymnasium.spaces.Box:
    """The space of all floating-point arrays of this shape and dtype."""
    return gymnasium.spaces.Box(-np.inf, np.inf, example.shape, example.dtype)


def _typed_like(new: Array, old: Array) -> Array:
    """With x64, upstream's `reset` and `step_env` disagree on the width of some numbers."""
    new, dtype = strongly_typed(new), jnp.result_type(old)
    kinds = (jnp.floating, jnp.integer)
    same_kind = any(jnp.issubdtype(new.dtype, k) and jnp.issubdtype(dtype, k) for k in kinds)
    return new.astype(dtype) if same_kind else new
