"""One decision for several steps of the game."""

import jax
import jax.numpy as jnp
from gymnasium import Space
from jax import Array

from zoo_bridge.core import Env, TimeStep, Wrapper
from zoo_bridge.core.batching import select
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.wrappers._order import refuse_outside
from zoo_bridge.wrappers._running import RunningWrapper
from zoo_bridge.wrappers._spaces import unbounded
from zoo_bridge.wrappers.rewards import LinearizeReward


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
