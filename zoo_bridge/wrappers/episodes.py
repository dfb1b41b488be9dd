"""Wrappers that batch, restart, cut off, shorten or measure episodes."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import (
    Actions,
    Env,
    PyTree,
    State,
    StatefulWrapper,
    TimeStep,
    Wrapper,
    WrapperState,
)
from zoo_bridge.core.batching import select
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, whole_number
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.timestep import with_added
from zoo_bridge.wrappers._base import refuse_outside, refuse_second, unbounded
from zoo_bridge.wrappers.rewards import LinearizeReward
from zoo_bridge.wrappers.running import RunningWrapper


class _Driver(Wrapper):
    """It only sets a flag, which `Wrapper` acts on for the whole stack."""

    changes_play = False

    def plain(self) -> Env:
        return self.env.plain()


class VecEnv(_Driver):
    """A vectorized environment in pure JAX: a sub-environment for each key that it is given.

    `reset` and `step` take keys of shape `[N]`. States, actions and timesteps have a leading axis
    of length N. In an adapter, which has its own number of sub-environments, it changes nothing.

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


@stored_as("reward", "length", "last_reward", "last_length", "total", "over")
class _Tally(NamedTuple):
    reward: Array  # summed over this episode's steps and agents
    length: Array
    last_reward: Array
    last_length: Array
    total: Array  # uint32 [2], the low word first: JAX has no int64 by default
    over: Array


class _EpisodeMetrics(StatefulWrapper):
    changes_play = False
    data_fields = ("_first_total",)
    _stored_keys: ClassVar[Mapping[str, str]] = {"_first_total": "initial_steps"}

    def __init__(self, env: Env, first_total: int = 0) -> None:
        super().__init__(env)
        refuse_second(self, type(self), "a second would overwrite its infos")
        self._first_total = jnp.asarray(np.array(divmod(first_total, 2**32)[::-1], np.uint32))

    @abstractmethod
    def _report(self, tally: _Tally, ended: Array) -> dict[str, PyTree]: ...

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.reset(key)
        nothing, zero = jnp.zeros(timestep.reward.shape[1:], jnp.float32), jnp.int32(0)
        tally = _Tally(nothing, zero, nothing, zero, self._first_total, timestep.done)
        return self._reported(inner, tally, jnp.bool_(False), timestep)

    def restart(self, state: WrapperState, key: Array) -> tuple[WrapperState, TimeStep]:
        (inner, fresh), timestep = super().restart(state, key)
        old = state.own
        tally = fresh._replace(
            last_reward=old.last_reward, last_length=old.last_length, total=old.total
        )
        # The entries that this replaces are those of `reset` above, and not the game's.
        info = {**timestep.info, **self._report(tally, jnp.bool_(False))}
        return WrapperState(inner, tally), timestep.replace(info=info)

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.step(state.inner, actions, key)
        old: _Tally = state.own
        played = ~old.over
        ended = played & timestep.done
        reward = old.reward + jnp.where(played, timestep.reward.sum(axis=0), 0)
        length = old.length + played
        carries = played & (old.total[0] == np.uint32(2**32 - 1))
        tally = _Tally(
            reward,
            length,
            jnp.where(ended, reward, old.last_reward),
            jnp.where(ended, length, old.last_length),
            old.total + jnp.stack([played, carries]),
            old.over | ended,
        )
        return self._reported(inner, tally, ended, timestep)

    def _reported(
        self, inner: State, tally: _Tally, ended: Array, timestep: TimeStep
    ) -> tuple[WrapperState, TimeStep]:
        info = with_added(timestep.info, self._report(tally, ended))
        return WrapperState(inner, tally), timestep.replace(info=info)


class LogWrapper(_EpisodeMetrics):
    """Reports episodes in `info`, with rewards summed over the agents.

    - `returned_episode`: an episode ended on this step.
    - `returned_episode_returns` (`[reward_dim]`) and `returned_episode_lengths`: of the last
      finished episode, held until the next one ends.
    - `timestep`: the steps of this episode.
    - `total_timestep`: the steps of all episodes of this sub-environment, as uint32.
      `total_timestep_wraps` counts how often that has passed 2**32.

    Args:
        env: The game. Put the wrapper inside `NormalizeVecReward` for unscaled returns.
        reward_dim: The number of objectives. It is inferred, and checked if given.
        total_timestep: What that count starts from, to continue an earlier run.
    """

    def __init__(self, env: Env, reward_dim: int | None = None, total_timestep: int = 0) -> None:
        super().__init__(env, whole_number("total_timestep", total_timestep, 0, 2**64 - 1))
        (self.reward_dim,) = env.reward_space(self.agents[0]).shape or (1,)
        if reward_dim is not None and whole_number("reward_dim", reward_dim) != self.reward_dim:
            raise InvalidArgumentError(
                f"reward_dim is {reward_dim}, but the rewards of {env!r} have {self.reward_dim} "
                "objective(s). Leave it out, and it is inferred."
            )

    def _report(self, tally: _Tally, ended: Array) -> dict[str, PyTree]:
        return {
            "returned_episode": ended,
            "returned_episode_returns": tally.last_reward.reshape(self.reward_dim),
            "returned_episode_lengths": tally.last_length,
            "timestep": tally.length,
            "total_timestep": tally.total[0],
            "total_timestep_wraps": tally.total[1],
        }


class RecordEpisodeMetrics(_EpisodeMetrics):
    """Reports episodes in `info["episode_metrics"]`, with rewards averaged over the agents.

    - `episode_return` (float32 `[]`, or `[K]` with K objectives) and `episode_length` (int32 `[]`):
      of the last finished episode, and zero before there is one.
    - `is_terminal_step` (bool `[]`): that episode ended on this step.

    Args:
        env: The environment to wrap.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)

    def _report(self, tally: _Tally, ended: Array) -> dict[str, PyTree]:
        metrics = {
            "episode_return": tally.last_reward / len(self.agents),
            "episode_length": tally.last_length,
            "is_terminal_step": ended,
        }
        return {"episode_metrics": metrics}


def get_final_step_metrics(metrics: Mapping[str, PyTree]) -> tuple[dict[str, PyTree], bool]:
    """Pick the finished episodes out of a batch of metrics. This runs on the host.

    Args:
        metrics: `info["episode_metrics"]` from `RecordEpisodeMetrics`, in any batch shape.

    Returns:
        The metrics of the N finished episodes as `[N, ...]`, without `is_terminal_step`, and
        whether there are any. If not, the metrics are zeros of the input's shapes.

    Examples:
        >>> get_final_step_metrics({"is_terminal_step": [False, True], "episode_return": [0, 2.5]})
        ({'episode_return': array([2.5])}, True)
    """
    if not isinstance(metrics, Mapping) or "is_terminal_step" not in metrics:
        raise InvalidArgumentError(
            "get_final_step_metrics needs a mapping with the key 'is_terminal_step'. "
            "Pass info['episode_metrics'], from RecordEpisodeMetrics."
        )
    others = dict(metrics)
    ended = np.asarray(others.pop("is_terminal_step"), bool)
    has_final = bool(ended.any())

    def final(values: ArrayLike) -> np.ndarray:
        values = np.asarray(values)
        if values.shape[: ended.ndim] != ended.shape:
            raise InvalidArgumentError(
                f"A metric has the shape {values.shape}, which does not start with that of "
                f"is_terminal_step, {ended.shape}. Batch all metrics alike."
            )
        return values[ended] if has_final else np.zeros_like(values)

    return jax.tree.map(final, others, is_leaf=lambda part: isinstance(part, list)), has_final
