"""SB3's `VecEnv` wrappers around a compiled rollout.

The policy needs its observations inside the rollout, so what a wrapper does to them has a JAX
version here. Afterwards the recorded steps pass through the real wrappers, which therefore keep
SB3's own statistics, rewards, infos and files.
"""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    StackedObservations,
    VecCheckNan,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from zoo_bridge.core import PyTree
from zoo_bridge.core.batching import select
from zoo_bridge.core.node import Node
from zoo_bridge.core.normalizer import Normalizer


class Transform(Node):
    """What one wrapper does to one array of a batch of observations."""

    def shown(self, observation: Array) -> Array:
        """What the wrapper shows now, if its environment shows `observation`."""
        raise NotImplementedError

    def step(self, observation: Array, final: Array, done: Array) -> tuple[Self, Array, Array]:
        """The wrapper after a step, with the next and the final observation."""
        return self, self.shown(observation), self.shown(final)


class _Transpose(Transform):
    def shown(self, observation: Array) -> Array:
        return observation.transpose(0, 3, 1, 2)


class _Normalize(Transform):
    """SB3 keeps its moments in 64 bits. Here the mean stays, and its small remainder moves."""

    data_fields = ("normalizer", "count", "learning")

    def __init__(self, wrapper: VecNormalize, moments: RunningMeanStd) -> None:
        self.normalizer = Normalizer.from_float64(
            moments.mean, moments.var, wrapper.clip_obs, wrapper.epsilon
        )
        self.count, self.learning = np.float32(moments.count), np.float32(wrapper.training)

    def shown(self, observation: Array) -> Array:
        return self.normalizer(observation)

    def step(self, observation: Array, final: Array, done: Array) -> tuple[Self, Array, Array]:
        was = self.normalizer
        centred = observation.astype(jnp.float32) - was.mean - was.remainder
        added = self.learning * len(observation)
        count = self.count + added
        old, new, gap = self.count / count, added / count, centred.mean(0)
        variance = old * was.variance + new * centred.var(0) + old * new * jnp.square(gap)
        now = was.replace(remainder=was.remainder + new * gap, variance=variance)
        return self.replace(normalizer=now, count=count), now(observation), now(final)


class _Stack(Transform):
    data_fields = ("frames",)

    def __init__(self, stack: StackedObservations) -> None:
        self.frames = stack.stacked_obs.astype(
            jax.dtypes.canonicalize_dtype(stack.stacked_obs.dtype)
        )
        self.axis = 1 if stack.channels_first else self.frames.ndim - 1

    def shown(self, observation: Array) -> Array:
        return jnp.asarray(self.frames)

    def step(self, observation: Array, final: Array, done: Array) -> tuple[Self, Array, Array]:
        older = jax.lax.slice_in_dim(
            self.frames, observation.shape[self.axis], None, axis=self.axis
        )
        join = functools.partial(jnp.concatenate, axis=self.axis, dtype=older.dtype)
        frames = join([select(done, jnp.zeros_like(older), older), observation])
        return self.replace(frames=frames), frames, join([older, final])


# By the key of an observation's array; None where the observation is only that array.
Transforms = dict[str | None, Transform]


def _by_key(value: Any) -> dict[str | None, Any]:
    return dict(value) if hasattr(value, "keys") else {None: value}


def _transposes(wrapper: VecTransposeImage) -> Transforms:
    spaces = {} if wrapper.skip else _by_key(wrapper.venv.observation_space)
    return {key: _Transpose() for key, space in spaces.items() if is_image_space(space)}


def _normalizers(wrapper: VecNormalize) -> Transforms:
    moments = _by_key(wrapper.obs_rms) if wrapper.norm_obs else {}
    return {key: _Normalize(wrapper, one) for key, one in moments.items()}


def _stacks(wrapper: VecFrameStack) -> Transforms:
    stacks = getattr(wrapper.stacked_obs, "sub_stacked_observations", wrapper.stacked_obs)
    return {key: _Stack(stack) for key, stack in _by_key(stacks).items()}


# By exact type, since a subclass may do anything.
COMPILED: dict[type, Callable[[Any], Transforms]] = {
    VecCheckNan: lambda wrapper: {},
    VecFrameStack: _stacks,
    VecMonitor: lambda wrapper: {},
    VecNormalize: _normalizers,
    VecTransposeImage: _transposes,
}


class ObservationPipeline(Node):
    """The transforms of a stack of wrappers, from the inside out."""

    data_fields = ("transforms",)

    def __init__(self, wrappers: list[VecEnvWrapper]) -> None:
        found = [pair for one in wrappers for pair in COMPILED[type(one)](one).items()]
        self.keys = tuple(key for key, _ in found)
        self.transforms = [transform for _, transform in found]

    def shown(self, observation: PyTree) -> PyTree:
        arrays = _by_key(observation)
        for key, transform in zip(self.keys, self.transforms, strict=True):
            arrays[key] = transform.shown(arrays[key])
        return arrays.get(None, arrays)

    def step(self, observation: PyTree, final: PyTree, done: Array) -> tuple[Self, PyTree, PyTree]:
        arrays, finals, moved = _by_key(observation), _by_key(final), []
        for key, transform in zip(self.keys, self.transforms, strict=True):
            transform, arrays[key], finals[key] = transform.step(arrays[key], finals[key], done)
            moved.append(transform)
        return self.replace(transforms=moved), arrays.get(None, arrays), finals.get(None, finals)
