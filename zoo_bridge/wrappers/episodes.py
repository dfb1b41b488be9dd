"""Wrappers that batch, restart, cut off or shorten episodes."""

import jax
import jax.numpy as jnp
from gymnasium import Space
from jax import Array

from zoo_bridge.core import Env, StatefulWrapper, TimeStep, Wrapper, WrapperState
from zoo_bridge.core.batching import select
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.wrappers._base import refuse_outside
from zoo_bridge.wrappers._running import RunningWrapper
from zoo_bridge.wrappers._spaces import unbounded
from zoo_bridge.wrappers.rewards import LinearizeReward


class _Driver(Wrapper):
    """It only sets a flag, which `Wrapper` acts on for the whole stack."""

    changes_play = False

    def plain(self) -> Env:
        return self.env.plain()


class VecEnv(_Driver):
    """A vectorized environment in pure JAX: one copy of the game for each key that it is given.

    `reset` and `step` take keys of shape `[N]`. States, actions and timesteps have a leading axis
    of N copies. In an adapter, which has its own number of copies, it changes nothing.

    Args:
        env: The environment to wrap.

    Examples:
        >>> import jax
        >>> from zoo_bridge.games import MatrixGame
        >>> keys = jax.random.split(jax.random.key(0), 8)
        >>> state, timestep = jax.jit(VecEnv(MatrixGame()).reset)(keys)
        >>> timestep.reward.shape, timestep.observation["player_0"].shape
        ((8, 2), (8, 7))
    """

    batched = True


class AutoReset(_Driver):
    """Starts the next episode in the step that ends one.

    That step has the last rewards, flags and infos, and the first observation of the next episode.
    `info["final_observation"]` holds the observation from before the reset, and
    `info["final_global_state"]` the global state where the game has one. In an adapter, which
    resets as its API demands, it changes nothing.

    Args:
        env: The environment to wrap.
    """

    auto_resets = True


class TimeLimit(StatefulWrapper):
    """Truncates an episode after `max_steps` steps, unless it terminates on that step.

    Args:
        env: The environment to wrap.
        max_steps: The most steps in an episode. In a turn-based game, each move is a step.

    Examples:
        >>> from zoo_bridge.games import MatrixGame
        >>> TimeLimit(MatrixGame(rounds=100), 10).time_limit
        10
    """

    changes_play = False

    def __init__(self, env: Env, max_steps: int) -> None:
        super().__init__(env)
        self.max_steps = whole_number("max_steps", max_steps, maximum=2**31 - 1)

    def _outer_limit(self, inner: int | None) -> int:
        return min(self.max_steps, inner or self.max_steps)

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.reset(key)
        return WrapperState(inner, jnp.int32(0)), timestep

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.step(state.inner, actions, key)
        steps = state.own + 1
        over = steps >= self.max_steps
        return WrapperState(inner, steps), timestep.replace(
            truncated=timestep.truncated | (over & ~timestep.terminated),
            acting=timestep.acting & ~over,
        )


class ActionRepeat(Wrapper):
    """Plays each action several times, or until the episode ends, and sums the rewards.

    The observation, action masks and infos are those of the last step played. An action is
    repeated even if an action mask has come to forbid it.

    Args:
        env: A game whose agents move at once.
        repeats: The game's steps for each step of the wrapper.

    Raises:
        IncompatibleError: If the game is turn-based, or `env` holds `LinearizeReward` or a wrapper
            with running statistics. Those go outside.
    """

    def __init__(self, env: Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats = whole_number("repeats", repeats, maximum=2**20)
        if env.turn_based:
            raise IncompatibleError(
                f"ActionRepeat needs a simultaneous game, but in {env.name} the turn passes "
                "between repeats. Leave the wrapper out."
            )
        refuse_outside(self, RunningWrapper, "its statistics would be of steps that nobody sees")
        refuse_outside(self, LinearizeReward, "vector_reward would miss the repeated steps")

    def _outer_limit(self, inner: int | None) -> int | None:
        return None if inner is None else -(-inner // self.repeats)

    def reward_space(self, agent: str) -> Space:
        return unbounded(self.env.reward_space(agent).shape)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        def repeat(
            before: tuple[State, TimeStep], key: Array
        ) -> tuple[tuple[State, TimeStep], None]:
            state, last = before
            state, timestep = self.env.step(self.env.active_where(state, ~last.done), actions, key)
            timestep = timestep.replace(
                reward=last.reward + timestep.reward,
                raw_reward=last.raw_reward + timestep.raw_reward,
            )
            return select(last.done, before, (state, timestep)), None

        # Starting from a blank timestep, and not from a first step, compiles the game once.
        _, shapes = jax.eval_shape(self.env.step, state, actions, key)
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        after, _ = jax.lax.scan(repeat, (state, blank), jax.random.split(key, self.repeats))
        return after
