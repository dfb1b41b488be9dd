"""Environments written to CrazyRL's protocol, recognised by their shape."""

import contextlib
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome, idle_actions
from zoo_bridge.suites._foreign.upstream import driver_error, stack_of
from zoo_bridge.suites._foreign.values import (
    as_info,
    as_member,
    as_tree,
    fitted_space,
    from_tree,
    row,
    to_gymnasium,
)

_METHODS = ("reset", "step", "observation_space", "action_space")


def env_ids() -> list[str]:
    """None: CrazyRL is no dependency, so its environments come through `wrap`."""
    return []


def wrap(upstream: object) -> Env | None:
    """The `Env` for an object with `num_drones` and the protocol's methods."""
    has_methods = all(callable(getattr(upstream, name, None)) for name in _METHODS)
    if isinstance(upstream, type) or not (has_methods and hasattr(upstream, "num_drones")):
        return None
    for layer in stack_of(upstream):
        if {"AutoReset", "VecEnv"} & {base.__name__ for base in type(layer).__mro__}:
            raise driver_error(layer)
    return CrazyRLEnv(upstream)


class CrazyRLEnv(ForeignEnv):
    """Agent `agent_i` is row i. The episode ends with the first agent; the others are truncated."""

    def __init__(self, upstream: Any) -> None:
        self.upstream = upstream
        self.name = type(stack_of(upstream)[-1]).__name__
        count = whole_number("num_drones", upstream.num_drones)
        self.agents = tuple(f"agent_{index}" for index in range(count))
        self._action_spaces = self._declared("action_space")
        shape = self._trace(self._joined(idle_actions(self))).reward.shape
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
        with contextlib.suppress(Exception):  # it is optional, so the game plays in any case
            whole = jax.eval_shape(lambda state: self._global_state(state), self._state)
            self.state_space = None if whole is None else fitted_space(None, whole)

    def reward_space(self, agent: str) -> gymnasium.Space:
        return self._rewards[agent]

    def global_state(self, state: State) -> PyTree:
        return (
            super().global_state(state) if self.state_space is None else self._global_state(state)
        )

    def _global_state(self, state: State) -> PyTree:
        return as_member(None, self.upstream.state(from_tree(state)))

    def _reset(self, key: Array) -> Outcome:
        observation, info, state = self.upstream.reset(key)
        return Outcome(as_member(None, observation), as_tree(state), info=as_info(info))

    def _step(self, state: State, action: PyTree, key: Array) -> Outcome:
        seen, reward, ended, cut, info, state = self.upstream.step(from_tree(state), action, key)
        over = jnp.asarray(ended, bool).any() | jnp.asarray(cut, bool).any()
        return Outcome(as_member(None, seen), as_tree(state), reward, ended, over, as_info(info))

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        return state, timestep.replace(observation=self._by_agent(seen))

    def _declared(self, method: str) -> dict[str, gymnasium.Space]:
        space_of = getattr(self.upstream, method)
        return {agent: to_gymnasium(space_of(index)) for index, agent in enumerate(self.agents)}

    def _joined(self, actions: Actions) -> PyTree:
        return jax.tree.map(lambda *rows: jnp.stack(rows), *(actions[name] for name in self.agents))

    def _by_agent(self, rows: PyTree) -> dict[str, PyTree]:
        return {agent: row(rows, index) for index, agent in enumerate(self.agents)}
