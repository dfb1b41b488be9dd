"""Episode returns and lengths: one accumulator, reported in CrazyRL's way or in Mava's."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import Env, StatefulWrapper, TimeStep, WrapperState
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import InvalidArgumentError, whole_number
from zoo_bridge.core.node import PyTree, stored_as
from zoo_bridge.core.timestep import with_added
from zoo_bridge.wrappers._base import refuse_second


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
    - `total_timestep`: the steps of all episodes of this copy, as uint32.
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
