"""Games that mix integer or float widths once `jax_enable_x64` is on, and then do not trace."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, TimeStep, Wrapper
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder


def in_working_precision(build: Callable[[], Env]) -> Env:
    """`build()`, or where that game cannot run with 64 bits, the same game with 32."""
    if not jax.enable_x64.value:
        return build()
    try:
        env = build()
        actions = {agent: placeholder(env.action_space(agent)) for agent in env.agents}
        jax.eval_shape(lambda key: env.step(env.reset(key)[0], actions, key), jax.random.key(0))
    except TypeError:
        with jax.enable_x64(False):
            return _In32Bits(build())
    return env


class _In32Bits(Wrapper):
    changes_play = False

    @property
    def params(self) -> PyTree:
        return self.env.params  # type: ignore[attr-defined]

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        with jax.enable_x64(False):
            return self.env.reset(key)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        actions = jax.tree.map(_narrowed, actions)
        with jax.enable_x64(False):
            return self.env.step(state, actions, key)

    def render(self, state: State) -> np.ndarray:
        with jax.enable_x64(False):
            return self.env.render(state)

    def with_params(self, params: PyTree) -> Self:
        with jax.enable_x64(False):
            return super().with_params(params)


def _narrowed(action: Array) -> Array:
    action = jnp.asarray(action)
    return action.astype(np.float32 if jnp.issubdtype(action.dtype, jnp.floating) else np.int32)
