"""Running mean and variance over all copies, and the base of the wrappers that keep them.

They stay right in float32 however long they run, and can be read, frozen and restored.
"""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import StatefulWrapper, TimeStep, WrapperState
from zoo_bridge.core.batching import sum_over_copies
from zoo_bridge.core.env import Statistics
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import PyTree, stored_as
from zoo_bridge.wrappers._base import refuse_second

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


def moments_from(mean: ArrayLike, var: ArrayLike, count: ArrayLike) -> Moments:
    return Moments(*(_exactly(jnp.asarray(value, jnp.float32)) for value in (mean, var, count)))


def no_samples(shape: tuple[int, ...]) -> Moments:
    return moments_from(jnp.zeros(shape), jnp.ones(shape), 1e-4)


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


class RunningWrapper(StatefulWrapper):
    """A wrapper whose own state is a `Running`, and whose `reset` starts from `_start`."""

    data_fields = ("_start", "frozen")
    _stored_keys: ClassVar[Mapping[str, str]] = {"_start": "initial_moments"}
    _statistic: ClassVar[str]

    def _track(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        refuse_second(self, type(self), "the statistics of two would have the same name")
        self._shapes = dict(shapes)
        self._start = {part: no_samples(shape) for part, shape in shapes.items()}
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
        return {part: moments_from(mean[part], var[part], count[part]) for part in self._shapes}

    def _parts(self, field: str, given: PyTree) -> dict[str, Array | np.ndarray]:
        label = f"statistics[{self._statistic!r}][{field!r}]"
        parts = given if isinstance(given, Mapping) else {WHOLE: given}
        arrays = {part: _numbers(label, value, field != "mean") for part, value in parts.items()}
        found = {part: array.shape for part, array in arrays.items()}
        expected = dict.fromkeys(self._shapes, ()) if field == "count" else self._shapes
        if found != expected:
            raise IncompatibleError(
                f"{label} has the shape {found.get(WHOLE, found)}, but {self!r} needs "
                f"{expected.get(WHOLE, expected)}. Use statistics from the same game and wrappers."
            )
        return arrays


def _numbers(label: str, value: Array, never_negative: bool) -> Array | np.ndarray:
    if is_tracer(value):
        return value
    problem = f"{label} must hold finite numbers{', none below 0' * never_negative}, not"
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value, np.float32)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{problem} {value!r}.") from error
    if not np.isfinite(array).all() or (never_negative and (array < 0).any()):
        raise InvalidArgumentError(f"{problem} {value!r}.")
    return array
