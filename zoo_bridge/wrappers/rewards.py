"""Wrappers on rewards. None of them changes `raw_reward`."""

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import Actions, Env, State, TimeStep, Wrapper, WrapperState
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, real_number
from zoo_bridge.core.timestep import with_added
from zoo_bridge.wrappers._base import StatelessWrapper, finite_array, refuse_outside, unbounded
from zoo_bridge.wrappers.running import WHOLE, Running, RunningWrapper, countable, merged


class NormalizeVecReward(RunningWrapper):
    """Divides rewards by the running standard deviation of the discounted return.

    Each sub-environment keeps `G = gamma * G * (1 - done) + team reward`, and all share the moments
    of `G`. With several teams, each agent's own return is a sample, since a zero-sum total is
    always 0. Each objective of a vector reward has moments of its own. `Env.statistics` gives them
    under `"reward"`.

    Args:
        env: The environment to wrap.
        gamma: The discount factor, from 0 to 1. Use the learner's.
    """

    changes_play = False
    _statistic = "reward"

    def __init__(self, env: Env, gamma: float = 0.99) -> None:
        super().__init__(env)
        self.gamma = real_number("gamma", gamma, 0, 1)
        self._track({WHOLE: env.reward_space(self.agents[0]).shape or ()})

    def reward_space(self, agent: str) -> Space:
        return unbounded(self.env.reward_space(agent).shape)

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.reset(key)
        reward, out = self._samples(timestep)
        running = Running(self._start, out, jnp.zeros_like(reward))
        return WrapperState(inner, running), self._scaled(running, timestep)

    def restart(self, state: WrapperState, key: Array) -> tuple[WrapperState, TimeStep]:
        (inner, running), timestep = super().restart(state, key)
        # The formula has already cut G at a finished episode's end; an abandoned one is cut here.
        returns = jnp.where(state.own.out.all(), state.own.returns, 0)
        return WrapperState(inner, running._replace(returns=returns)), timestep

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.step(state.inner, actions, key)
        old: Running = state.own
        reward, out = self._samples(timestep)
        returns = jnp.where(timestep.done, 0, self.gamma * state.own.returns) + reward
        moments = merged(old.moments[WHOLE], returns, ~old.out & ~self.frozen)
        returns = jnp.where(old.out.all() | ~countable(returns), state.own.returns, returns)
        running = Running({WHOLE: moments}, old.out | out, returns)
        return WrapperState(inner, running), self._scaled(running, timestep)

    def _samples(self, timestep: TimeStep) -> tuple[Array, Array]:
        """The reward and the end flag of each return that is tracked."""
        if len(self.teams) > 1:
            return timestep.reward, timestep.terminated | timestep.truncated
        return timestep.reward.sum(axis=0, keepdims=True), timestep.done[None]

    def _scaled(self, running: Running, timestep: TimeStep) -> TimeStep:
        variance = running.moments[WHOLE].var[0]
        return timestep.replace(reward=timestep.reward / jnp.sqrt(variance + 1e-8))


class LinearizeReward(StatelessWrapper):
    """Turns vector rewards `[A, K]` into scalar ones `[A]`, by a dot product with `weights`.

    `info["vector_reward"]` keeps the vectors, `[A, K]`; an adapter gives each agent its own.

    Args:
        env: A game with K objectives.
        weights: `[K]`. They are traced, so the same stack with other weights needs no recompile.

    Raises:
        IncompatibleError: If the rewards are scalars, or `env` holds `NormalizeVecReward`.
    """

    changes_play = False
    data_fields = ("weights",)

    def __init__(self, env: Env, weights: ArrayLike) -> None:
        super().__init__(env)
        shape = env.reward_space(self.agents[0]).shape
        if not shape:
            raise IncompatibleError(
                f"LinearizeReward needs vector rewards, but those of {env!r} are scalars. "
                "Leave it out, or declare the objectives in the game's reward_space."
            )
        refuse_outside(self, NormalizeVecReward, "the weights would meet rescaled objectives")
        self.annotated_info = (*env.annotated_info, "vector_reward")  # an agent gets its own row
        if (array := finite_array(weights)) is None or array.shape != shape:
            raise InvalidArgumentError(
                f"weights must be {shape[0]} finite numbers, one for each objective, "
                f"not {weights!r}."
            )
        self.weights = jnp.asarray(array, jnp.float32)
        self._reward_spaces = dict.fromkeys(self.agents, unbounded(()))

    def _map_timestep(self, timestep: TimeStep) -> TimeStep:
        vectors = {"vector_reward": timestep.reward}
        # Not a matrix product, which a GPU rounds to fewer bits.
        return timestep.replace(
            reward=(timestep.reward * self.weights).sum(axis=-1),
            info=with_added(timestep.info, vectors),
            agent_info=with_added(timestep.agent_info, vectors),
        )


class ShapedReward(Wrapper):
    """Adds the game's shaped reward, by a `weight` that can change without a new compile."""

    data_fields = ("weight",)
    changes_play = False

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.weight = np.float32(1)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.step(state, actions, key)
        return state, with_shaped_reward(timestep, self.weight)


def with_shaped_reward(timestep: TimeStep, weight: float | np.floating) -> TimeStep:
    """`timestep` with so much of the `shaped_reward` in its `agent_info` added to the reward."""
    return timestep.replace(reward=timestep.reward + weight * timestep.agent_info["shaped_reward"])
