"""Running mean and variance over all copies: the wrappers' base, that for observations, and files.

They stay right in float32 however long they run, and can be read, frozen and restored.
"""

import functools
import json
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import (
    Actions,
    Env,
    PyTree,
    StatefulWrapper,
    Statistics,
    TimeStep,
    WrapperState,
)
from zoo_bridge.core.batching import sum_over_copies
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    of_agent,
    real_number,
)
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.core.spaces import SpacePath, map_space, space_leaves
from zoo_bridge.storage.arrays import MAX_ARRAY_FILE_BYTES, decode_arrays, encode_arrays
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import read_limited, write_atomically
from zoo_bridge.wrappers._base import SpaceWrapper, finite_array, measurements, refuse_second

_FORMAT = Format("zoo_bridge.statistics", 1, dict)

# Above this share of all samples, a batch moves the variance too far for an increment to be exact.
_LARGE_SHARE = 2.0**-10
# The squares of a batch of larger samples could overflow float32.
_LARGEST = 2.0**50
# The name of the part where there is only one, whose arrays then need no dict around them.
WHOLE = ""


@stored_as("mean", "var", "count")
class Moments(NamedTuple):
    """Each field is a pair on its first axis: the value, and what rounding has left out of it.

    A plain float32 sum stops growing once a step adds less than 2**-24 of it.
    """

    mean: Array
    var: Array
    count: Array  # type: ignore[assignment]


def _moments(mean: ArrayLike, var: ArrayLike, count: ArrayLike) -> Moments:
    return Moments(*(_exactly(jnp.asarray(value, jnp.float32)) for value in (mean, var, count)))


def countable(samples: Array) -> Array:
    """Which entries the moments can take in: not NaN, infinity or a number that squares to it."""
    return jnp.abs(jnp.asarray(samples, jnp.float32)) < _LARGEST


def merged(moments: Moments, samples: Array, counted: Array) -> Moments:
    """`moments` with every copy's `samples` `[N, ...]` merged in, where `counted` `[N]` is set.

    A sample with an entry that is not `countable` is left out.
    """
    mean, var, count = (pair[0] for pair in moments)
    counted &= countable(samples).all(axis=tuple(range(1, samples.ndim)))
    keep = counted.reshape(-1, *(1,) * mean.ndim)
    offsets = jnp.where(keep, samples.astype(jnp.float32) - mean, 0)
    size, offset_sum = sum_over_copies((counted.sum(dtype=jnp.float32), offsets.sum(axis=0)))
    shift = offset_sum / jnp.maximum(size, 1)
    squares = sum_over_copies(jnp.where(keep, (offsets - shift) ** 2, 0).sum(axis=0))

    total = jnp.where(size > 0, count + size, 1)
    new_share, old_share = size / total, count / total
    added = squares / total + shift**2 * old_share * new_share
    return Moments(
        _plus(moments.mean, shift * new_share),
        jnp.where(
            new_share > _LARGE_SHARE,
            _exactly(var * old_share + added),
            _plus(moments.var, added - var * new_share),
        ),
        _plus(moments.count, size),
    )


def _exactly(value: Array) -> Array:
    return jnp.stack([value, jnp.zeros_like(value)])


def _plus(pair: Array, increment: Array) -> Array:
    """Kahan's compensated sum."""
    corrected = increment + pair[1]
    total = pair[0] + corrected
    return jnp.stack([total, corrected - (total - pair[0])])


@stored_as("moments", "out", "returns")
class Running(NamedTuple):
    moments: dict[str, Moments]  # by part; the same in every copy
    out: Array  # bool [A]: whose samples no longer count in this episode
    returns: Array | None = None


class RunningWrapper(SpaceWrapper, StatefulWrapper):
    """A wrapper whose own state is a `Running`, and whose `reset` starts from `_start`."""

    data_fields = ("_start", "frozen")
    _stored_keys: ClassVar[Mapping[str, str]] = {"_start": "initial_moments"}
    _statistic: ClassVar[str]

    def _track(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        refuse_second(self, type(self), "the statistics of two would have the same name")
        self._shapes = dict(shapes)
        self._start = {
            part: _moments(jnp.zeros(size), jnp.ones(size), 1e-4) for part, size in shapes.items()
        }
        self.frozen = jnp.bool_(False)

    def restart(self, state: WrapperState, key: Array) -> tuple[WrapperState, TimeStep]:
        return StatefulWrapper.restart(self.replace(_start=state.own.moments), state, key)

    def statistics(self, state: WrapperState) -> dict[str, PyTree]:
        values = {}
        for field in Moments._fields:
            parts = {part: getattr(held, field)[0] for part, held in state.own.moments.items()}
            values[field] = parts.get(WHOLE, parts)
        return {**super().statistics(state), self._statistic: values}

    def with_statistics(self, statistics: Statistics, frozen: bool | None = None) -> Self:
        stack = super().with_statistics(statistics, frozen)
        if self._statistic not in statistics:
            return stack
        if not isinstance(frozen, bool | np.bool_ | jax.Array | None):
            raise InvalidArgumentError(f"frozen must be True, False or None, not {frozen!r}.")
        flag = self.frozen if frozen is None else jnp.asarray(frozen, bool)
        return stack.replace(_start=self._read(statistics), frozen=flag)

    def load_statistics(self, state: WrapperState, statistics: Statistics) -> WrapperState:
        state = super().load_statistics(state, statistics)
        if self._statistic not in statistics:
            return state
        return state._replace(own=state.own._replace(moments=self._read(statistics)))

    def _read(self, statistics: Statistics) -> dict[str, Moments]:
        given = statistics.get(self._statistic)
        if not isinstance(given, Mapping) or set(given) != set(Moments._fields):
            raise InvalidArgumentError(
                f"statistics[{self._statistic!r}] must be a dict with the keys mean, var and "
                f"count, as Env.statistics returns it, not {given!r}."
            )
        mean, var, count = (self._parts(field, given[field]) for field in Moments._fields)
        return {part: _moments(mean[part], var[part], count[part]) for part in self._shapes}

    def _parts(self, field: str, given: PyTree) -> dict[str, Array | np.ndarray]:
        label = f"statistics[{self._statistic!r}][{field!r}]"
        parts = given if isinstance(given, Mapping) else {WHOLE: given}
        arrays, signed = {part: finite_array(one) for part, one in parts.items()}, field == "mean"
        for array in arrays.values():
            if array is None or not (signed or is_tracer(array) or (array >= 0).all()):
                rule = "finite numbers" if signed else "finite numbers, none below 0"
                raise InvalidArgumentError(f"{label} must hold {rule}, not {given!r}.")
        found = {part: array.shape for part, array in arrays.items()}
        expected = dict.fromkeys(self._shapes, ()) if field == "count" else self._shapes
        if found != expected:
            raise IncompatibleError(
                f"{label} has the shape {found.get(WHOLE, found)}, but {self!r} needs "
                f"{expected.get(WHOLE, expected)}. Use statistics from the same game and wrappers."
            )
        return arrays


class RunningNormalizeObservation(RunningWrapper):
    """Maps each `Box` of an observation to `clip((x - mean) / sqrt(var + epsilon), -clip, clip)`.

    The running mean and variance are shared by all sub-environments, and by agents with equal
    spaces. They count the observations that `step` gives to agents that were not done yet; in a
    turn-based game, only to the agent whose turn it is. `Env.statistics` gives them under
    `"observation"`. Discrete parts, action masks and the global state are left alone.

    Args:
        env: The environment to wrap.
        clip: The largest absolute value of a normalized entry.
        epsilon: Added to the variance.

    Raises:
        IncompatibleError: If the observations hold no `Box`.
    """

    _statistic = "observation"

    def __init__(self, env: Env, clip: float = 10.0, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        smallest = float(np.finfo(np.float32).tiny)
        self.clip = real_number("clip", clip, smallest)
        self.epsilon = real_number("epsilon", epsilon, smallest)
        spaces = {agent: env.observation_space(agent) for agent in self.agents}
        leaders = {
            agent: next(first for first in self.agents if spaces[first] == space)
            for agent, space in spaces.items()
        }
        self._names: dict[str, dict[SpacePath, str]] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for agent, leader in leaders.items():
            if agent == leader:
                prefix = (leader,) if len(set(leaders.values())) > 1 else ()
                self._names[agent] = _name_parts(spaces[agent], prefix, shapes)
            self._names[agent] = self._names[leader]
        if not shapes:
            raise IncompatibleError(
                f"The observations of {env!r} hold no Box to normalize. Leave the wrapper out, "
                "or use RunningNormalizeObservation(FlattenObservation(env))."
            )
        self._track(shapes)
        self._observation_spaces = {
            agent: self._normalizer(self._start, agent).space(space)
            for agent, space in spaces.items()
        }

    def normalizer(self, statistics: Statistics, agent: str) -> Normalizer:
        """This wrapper's map for one agent, with fixed statistics, as `NormalizedPolicy` takes it.

        Args:
            statistics: The result of `Env.statistics`, or of an adapter's `get_statistics`.
            agent: Whose observations to normalize.
        """
        return self._normalizer(self._read(statistics), agent)

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.reset(key)
        running = Running(self._start, timestep.terminated | timestep.truncated)
        return WrapperState(inner, running), self._normalized(running, timestep)

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.step(state.inner, actions, key)
        old: Running = state.own
        counted = ~old.out & ~self.frozen
        if self.turn_based:
            counted &= timestep.acting
        samples: dict[str, dict[int, Array]] = {part: {} for part in self._shapes}
        for index, agent in enumerate(self.agents):
            for path, part in self._names[agent].items():
                samples[part][index] = _at(timestep.observation[agent], path)
        moments = {
            part: merged(old.moments[part], jnp.stack([*seen.values()]), counted[np.array([*seen])])
            for part, seen in samples.items()
        }
        running = Running(moments, old.out | timestep.terminated | timestep.truncated)
        return WrapperState(inner, running), self._normalized(running, timestep)

    def _normalized(self, running: Running, timestep: TimeStep) -> TimeStep:
        def marked(_: Space, path: SpacePath | None, value: Array) -> Array:
            # The clip would hide an infinity, which the statistics have left out.
            if path is None or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
                return value
            return jnp.where(countable(value) | self.frozen, value, jnp.nan)

        observation = {}
        for agent in self.agents:
            space = self.env.observation_space(agent)
            seen = map_space(marked, space, measurements(space), timestep.observation[agent])
            observation[agent] = self._normalizer(running.moments, agent)(seen)
        return timestep.replace(observation=observation)

    def _normalizer(self, moments: dict[str, Moments], agent: str) -> Normalizer:
        names, space = of_agent(self._names, agent), self.env.observation_space(agent)

        def tree(field: str) -> PyTree:
            def value(_: Space, path: SpacePath | None) -> Array | None:
                return None if path is None else getattr(moments[names[path]], field)[0]

            return map_space(value, space, measurements(space))

        return Normalizer(tree("mean"), tree("var"), self.clip, self.epsilon)


def _at(tree: PyTree, path: SpacePath) -> PyTree:
    return functools.reduce(operator.getitem, path, tree)


def _name_parts(
    space: Space, prefix: SpacePath, shapes: dict[str, tuple[int, ...]]
) -> dict[SpacePath, str]:
    """Name each part of `space` that is normalized, and enter it in `shapes`."""
    names, measured = {}, measurements(space)
    for path, leaf in space_leaves(space):
        if _at(measured, path) is not None:
            name = "/".join(map(str, (*prefix, *path)))
            while name in shapes or (path and not name):
                name += "_"
            names[path], shapes[name] = name, leaf.shape
    return names


def save_statistics(statistics: Statistics, path: str | os.PathLike[str]) -> None:
    """Write what `Env.statistics` or an adapter's `get_statistics` returned.

    The file is replaced in one step: after a crash it holds the old statistics or the new ones.

    Args:
        statistics: Nested dicts of arrays.
        path: The safetensors file. Its folder is made if it is missing.

    Raises:
        InvalidArgumentError: There are no statistics, or they hold NaN or infinity.
        StorageError: The file cannot be written.
    """
    if not isinstance(statistics, Mapping) or not statistics:
        raise InvalidArgumentError(
            f"There are no statistics to save in {statistics!r}. Pass what get_statistics() "
            "returns for a stack with NormalizeVecReward or RunningNormalizeObservation."
        )
    metadata = {"format": _FORMAT.name, "version": str(_FORMAT.version)}
    content = encode_arrays(dict(_named_arrays(statistics, [])), metadata)
    target = Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Cannot write the statistics to {target}: {error}") from error
    write_atomically(target, content)


def load_statistics(path: str | os.PathLike[str]) -> dict[str, PyTree]:
    """Read statistics back, for `Env.with_statistics` or an adapter's `set_statistics`.

    Args:
        path: What `save_statistics` wrote.

    Returns:
        The nested dicts, with NumPy arrays.

    Raises:
        StorageError: The file is missing, damaged, of another kind or of a newer version.
    """
    statistics: dict[str, PyTree] = {}
    try:
        arrays, metadata = decode_arrays(read_limited(Path(path), MAX_ARRAY_FILE_BYTES))
        if metadata.get("format") != _FORMAT.name:
            raise StorageError("it was not written by save_statistics.")
        _FORMAT.check_version({**metadata, "version": int(metadata.get("version", ""))}, "it")
        for name, array in arrays.items():
            *parents, last = json.loads(name)
            branch = statistics
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = array
    # Also what an array's name can raise if it is not the JSON list of keys that we write.
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise StorageError(f"Cannot read statistics from {path}: {error}") from error
    return statistics


def _named_arrays(tree: PyTree, keys: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from _named_arrays(branch, [*keys, str(key)])
        return
    array = np.asarray(tree)
    if array.dtype.kind not in "fiub" or not np.isfinite(array).all():
        raise InvalidArgumentError(
            f"The statistic {keys} must hold finite numbers, not {tree!r}. Nothing was saved."
        )
    yield json.dumps(keys), array
