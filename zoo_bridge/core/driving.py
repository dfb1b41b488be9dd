"""How a stack with `VecEnv` or `AutoReset` runs: each method of `Env`, batched and auto-reset."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import Array

from zoo_bridge.core.batching import over_copies, when
from zoo_bridge.core.env import Actions, Env, State, Statistics
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.timestep import TimeStep, with_added

T = TypeVar("T")


def next_episode(last: TimeStep, first: TimeStep) -> TimeStep:
    """The rewards, flags and infos of `last`, with the observations and action masks of `first`."""
    return last.replace(
        observation=first.observation, action_mask=first.action_mask, acting=first.acting
    )


def _with_final(game: Env, state: State, timestep: TimeStep) -> TimeStep:
    final = {"final_observation": timestep.observation}
    if game.state_space is not None:
        final["final_global_state"] = game.global_state(state)
    return timestep.replace(info=with_added(timestep.info, final))


def _per_key(env: Env, function: Callable[..., T], *args: PyTree, key: Array) -> T:
    if not env.batched:
        return function(*args, key)
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.ndim != (1 if typed else 2):
        raise InvalidArgumentError(
            f"A VecEnv takes one key for each copy, not an array of shape {key.shape}. "
            "Pass jax.random.split(key, num_envs)."
        )
    return over_copies(function)(*args, key)


def _started(env: Env, state: State, timestep: TimeStep) -> tuple[State, TimeStep]:
    return state, _with_final(env.plain(), state, timestep) if env.auto_resets else timestep


def _reset(env: Env, key: Array) -> tuple[State, TimeStep]:
    return _per_key(env, lambda key: _started(env, *env.plain().reset(key)), key=key)


def _restart(env: Env, state: State, key: Array) -> tuple[State, TimeStep]:
    return _per_key(env, lambda *args: _started(env, *env.plain().restart(*args)), state, key=key)


def _step(env: Env, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
    game = env.plain()

    def step_and_restart(state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        step_key, restart_key = jax.random.split(key)
        state, last = game.step(state, actions, step_key)
        last = _with_final(game, state, last)

        def restart() -> tuple[State, TimeStep]:
            restarted, first = game.restart(game.active_where(state, last.done), restart_key)
            return restarted, next_episode(last, first)

        return when(last.done, restart, (state, last))

    step = step_and_restart if env.auto_resets else game.step
    return _per_key(env, step, state, actions, key=key)


def _per_copy(env: Env, function: Callable[[State], T], state: State) -> T:
    return over_copies(function)(state) if env.batched else function(state)


def _global_state(env: Env, state: State) -> PyTree:
    return _per_copy(env, env.plain().global_state, state)


def _statistics(env: Env, state: State) -> dict[str, PyTree]:
    # Every copy holds the same values.
    one_copy = jax.tree.map(lambda leaf: leaf[0], state) if env.batched else state
    return env.plain().statistics(one_copy)


def _load_statistics(env: Env, state: State, statistics: Statistics) -> State:
    return _per_copy(env, lambda one: env.plain().load_statistics(one, statistics), state)


DRIVEN: dict[str, Callable[..., PyTree]] = {
    "reset": _reset,
    "restart": _restart,
    "step": _step,
    "global_state": _global_state,
    "statistics": _statistics,
    "load_statistics": _load_statistics,
}
