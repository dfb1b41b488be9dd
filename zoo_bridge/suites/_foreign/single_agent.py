"""The base class of the suites whose games have one agent."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge.core import TimeStep
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign.env import ForeignEnv, objectives
from zoo_bridge.suites._foreign.outputs import info_like, templates, typed_like
from zoo_bridge.suites._foreign.spaces import fitted_space

AGENT = "agent_0"


class Transition(NamedTuple):
    """What the suite's reset or step gave. `terminated` wins over `truncated`."""

    observation: PyTree
    state: State
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    info: Mapping[str, PyTree] = {}


class SingleAgentEnv(ForeignEnv):
    """One agent, `agent_0`. A suite fills in `_reset` and `_step`, and calls `_declare` last."""

    agents = (AGENT,)

    @abstractmethod
    def _reset(self, key: Array) -> Transition: ...

    @abstractmethod
    def _step(self, state: State, action: PyTree, key: Array) -> Transition: ...

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observations

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._actions

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        first = self._reset(self._key(key))
        return self._emit(first._replace(reward=jnp.zeros(self._reward_shape)))

    def _advance(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        action = jax.tree.map(jnp.asarray, actions[AGENT])
        # A copy of the containers, because some games write into the dicts of their state.
        return self._emit(self._step(jax.tree.map(jnp.asarray, state), action, self._key(key)))

    def _declare(self, observations: gymnasium.Space | None, actions: gymnasium.Space) -> None:
        """Trace the game once, and fit the declared observation space to what it emits."""

        def step(state: State) -> tuple[State, PyTree, Transition]:
            action = jax.tree.map(jnp.asarray, placeholder(actions))
            played = self._step(state, action, self._any_key())
            return played.state, played.observation, played

        def trace() -> None:
            first = jax.eval_shape(lambda key: self._reset(key), self._any_key())
            self._state, self._observation, played = templates(
                self.name, (first.state, first.observation), step
            )
            self._info = {**first.info, **played.info}
            self._reward_shape = objectives(played.reward.shape)

        self._with_either_key(trace)
        self._observations, self._actions = fitted_space(observations, self._observation), actions

    def _emit(self, played: Transition) -> tuple[State, TimeStep]:
        terminated, truncated = (
            jnp.asarray(flag, bool).reshape(1) for flag in (played.terminated, played.truncated)
        )
        return typed_like(self._state, played.state), TimeStep(
            observation={AGENT: typed_like(self._observation, played.observation)},
            reward=jnp.reshape(played.reward, (1, *self._reward_shape)),
            terminated=terminated,
            truncated=truncated & ~terminated,
            info=info_like(self._info, played.info),
        )
