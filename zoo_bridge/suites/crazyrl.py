"""Environments written to CrazyRL's protocol, recognised by their shape."""

import operator
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import (
    ForeignEnv,
    as_info,
    as_member,
    as_tree,
    fitted_space,
    from_tree,
    holding,
    info_like,
    layers,
    templates,
    to_gymnasium,
    typed_like,
)

__all__ = ["env_ids", "wrap"]

_METHODS = ("reset", "step", "observation_space", "action_space")


def env_ids() -> list[str]:
    """None: CrazyRL is no dependency, so its environments come through `wrap`."""
    return []


def wrap(upstream: object) -> Env | None:
    """The `Env` for an object with `num_drones` and the protocol's methods."""
    has_methods = all(callable(getattr(upstream, name, None)) for name in _METHODS)
    if isinstance(upstream, type) or not (has_methods and hasattr(upstream, "num_drones")):
        return None
    for layer in layers(upstream):
        for driver in {"AutoReset", "VecEnv"} & {base.__name__ for base in type(layer).__mro__}:
            raise IncompatibleError(
                f"This stack holds CrazyRL's {driver}, but zoo_bridge batches and resets by "
                f"itself. Wrap the game without it; in pure JAX, add zb.wrappers.{driver}."
            )
    return CrazyRLEnv(upstream)


class CrazyRLEnv(ForeignEnv):
    """Agent `agent_i` is row i. The episode ends with the first agent; the others are truncated."""

    def __init__(self, upstream: Any) -> None:
        self.upstream = upstream
        self.name = type(layers(upstream)[-1]).__name__
        count = whole_number("num_drones", upstream.num_drones)
        self.agents = tuple(f"agent_{index}" for index in range(count))
        self._actions = self._declared("action_space")
        self._with_either_key(self._trace)
        if self._reward.shape[:1] != (count,) or self._reward.ndim > 2:
            raise IncompatibleError(
                f"{self.name} gives rewards of shape {self._reward.shape}. With {count} drones "
                f"they must have the shape ({count},), or ({count}, K) for K objectives."
            )
        views = jax.eval_shape(self._by_agent, self._observation)
        self._observations = {
            agent: fitted_space(space, views[agent])
            for agent, space in self._declared("observation_space").items()
        }
        one_reward = jax.ShapeDtypeStruct(self._reward.shape[1:], np.float32)
        rewards = self._declared("reward_space") if hasattr(upstream, "reward_space") else {}
        self._rewards = {
            agent: fitted_space(rewards.get(agent), one_reward) for agent in self.agents
        }
        self.state_space = self._global_space()

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observations[agent]

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._actions[agent]

    def reward_space(self, agent: str) -> gymnasium.Space:
        return self._rewards[agent]

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        observation, info, state = self.upstream.reset(self._key(key))
        nobody = jnp.zeros(len(self.agents), bool)
        return self._emit(observation, jnp.zeros(self._reward.shape), nobody, nobody, info, state)

    def _advance(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        return self._emit(
            *self.upstream.step(from_tree(state), self._stacked(actions), self._key(key))
        )

    def global_state(self, state: State) -> PyTree:
        if self.state_space is None:
            return super().global_state(state)
        return as_member(None, self.upstream.state(from_tree(state)))

    def _trace(self) -> None:
        def start() -> PyTree:
            observation, info, state = self.upstream.reset(self._any_key())
            return (as_tree(state), as_member(None, observation)), as_info(info)

        def step(state: State) -> tuple[State, PyTree, PyTree]:
            actions = self._stacked({a: placeholder(space) for a, space in self._actions.items()})
            stepped = self.upstream.step(from_tree(state), actions, self._any_key())
            observation, reward, _, _, info, state = stepped
            return as_tree(state), as_member(None, observation), (reward, as_info(info))

        first, first_info = jax.eval_shape(start)
        self._state, self._observation, (self._reward, info) = templates(self.name, first, step)
        self._info = holding(info, first_info)

    def _declared(self, method: str) -> dict[str, gymnasium.Space]:
        space_of = getattr(self.upstream, method)
        return {agent: to_gymnasium(space_of(index)) for index, agent in enumerate(self.agents)}

    def _global_space(self) -> gymnasium.Space | None:
        try:
            emitted = jax.eval_shape(
                lambda state: as_member(None, self.upstream.state(from_tree(state))), self._state
            )
        except Exception:  # it is optional, so the game plays whatever is wrong with it
            return None
        return None if emitted is None else fitted_space(None, emitted)

    def _stacked(self, actions: Actions) -> PyTree:
        return jax.tree.map(lambda *rows: jnp.stack(rows), *(actions[name] for name in self.agents))

    def _by_agent(self, rows: PyTree) -> dict[str, PyTree]:
        return {
            agent: jax.tree.map(operator.itemgetter(index), rows)
            for index, agent in enumerate(self.agents)
        }

    def _emit(
        self,
        observation: PyTree,
        reward: Array,
        ended: Array,
        cut: Array,
        info: object,
        state: State,
    ) -> tuple[State, TimeStep]:
        terminated = jnp.broadcast_to(jnp.asarray(ended, bool), len(self.agents))
        over = terminated.any() | jnp.asarray(cut, bool).any()
        return typed_like(self._state, as_tree(state)), TimeStep(
            observation=self._by_agent(typed_like(self._observation, as_member(None, observation))),
            reward=reward,
            terminated=terminated,
            truncated=over & ~terminated,
            info=info_like(self._info, as_info(info)),
        )
