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
    Transition,
    as_info,
    as_member,
    as_tree,
    fitted_space,
    from_tree,
    layers,
    to_gymnasium,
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
        self._action_spaces = self._declared("action_space")
        idle = {agent: placeholder(space) for agent, space in self._action_spaces.items()}
        shape = self._trace(self._joined(idle)).reward.shape
        if shape[:1] != (count,) or len(shape) > 2:
            raise IncompatibleError(
                f"{self.name} gives rewards of shape {shape}. With {count} drones "
                f"they must have the shape ({count},), or ({count}, K) for K objectives."
            )
        self._reward_shape = shape[1:]
        views = jax.eval_shape(self._by_agent, self._observation)
        self._observation_spaces = {
            agent: fitted_space(space, views[agent])
            for agent, space in self._declared("observation_space").items()
        }
        one_reward = jax.ShapeDtypeStruct(self._reward_shape, np.float32)
        rewards = self._declared("reward_space") if hasattr(upstream, "reward_space") else {}
        self._rewards = {
            agent: fitted_space(rewards.get(agent), one_reward) for agent in self.agents
        }
        self.state_space = self._global_space()

    def reward_space(self, agent: str) -> gymnasium.Space:
        return self._rewards[agent]

    def global_state(self, state: State) -> PyTree:
        if self.state_space is None:
            return super().global_state(state)
        return as_member(None, self.upstream.state(from_tree(state)))

    def _reset(self, key: Array) -> Transition:
        observation, info, state = self.upstream.reset(key)
        return Transition(as_member(None, observation), as_tree(state), info=as_info(info))

    def _step(self, state: State, action: PyTree, key: Array) -> Transition:
        seen, reward, ended, cut, info, state = self.upstream.step(from_tree(state), action, key)
        over = jnp.asarray(ended, bool).any() | jnp.asarray(cut, bool).any()
        return Transition(as_member(None, seen), as_tree(state), reward, ended, over, as_info(info))

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        return state, timestep.replace(observation=self._by_agent(seen))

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

    def _joined(self, actions: Actions) -> PyTree:
        return jax.tree.map(lambda *rows: jnp.stack(rows), *(actions[name] for name in self.agents))

    def _by_agent(self, rows: PyTree) -> dict[str, PyTree]:
        return {
            agent: jax.tree.map(operator.itemgetter(index), rows)
            for index, agent in enumerate(self.agents)
        }
