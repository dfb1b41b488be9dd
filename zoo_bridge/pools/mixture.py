"""Policy ids in their order, with the probability of meeting each."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from zoo_bridge.core.errors import InvalidArgumentError, unknown_id

_SUM_TOLERANCE = 1e-5


@dataclasses.dataclass(frozen=True)
class Mixture:
    """A value that never changes. Each operation gives a new one, or raises.

    Attributes:
        ids: From the oldest policy to the newest.
        prob_list: A probability for each. None is uniform, and stays so when policies join.

    Examples:
        >>> mixture = Mixture(("a", "b", "c")).updated({"a": 0.5, "b": 0.125, "c": 0.375})
        >>> mixture.over(["b", "c", "d"]).shares
        {'b': 0.25, 'c': 0.75, 'd': 0.0}
    """

    ids: tuple[str, ...] = ()
    prob_list: tuple[float, ...] | None = None

    @classmethod
    def checked(cls, ids: Iterable[str], prob_list: Any = None) -> "Mixture":
        """The mixture of a user's values, or an error that names the one that is wrong."""
        ids, seen = tuple(ids), set()
        for policy_id in ids:
            if not isinstance(policy_id, str):
                raise InvalidArgumentError(f"A policy id is a string, not {policy_id!r}.")
            if policy_id in seen:
                raise InvalidArgumentError(
                    f"The policy id {policy_id!r} is there twice. Rename one."
                )
            seen.add(policy_id)
        return cls(ids, None if prob_list is None else _checked_distribution(ids, prob_list))

    @cached_property
    def shares(self) -> Mapping[str, float]:
        """Each id's probability."""
        weights = normalized(self.prob_list or [1.0] * len(self.ids))
        return dict(zip(self.ids, weights or (), strict=True))

    def over(self, ids: Iterable[str]) -> "Mixture":
        """For other ids. New ones get 0, and all are scaled to sum to 1, or made equal if all 0."""
        ids = self.checked(ids).ids
        if self.prob_list is None:
            return Mixture(ids)
        known = dict(zip(self.ids, self.prob_list, strict=True))
        kept = normalized([known.get(policy_id, 0.0) for policy_id in ids])
        return Mixture(ids, kept or tuple(1 / len(ids) for _ in ids))

    def updated(self, probabilities: Mapping[str, float]) -> "Mixture":
        """With these probabilities. The other ids keep theirs, or get 0 without a `prob_list`."""
        current = dict(zip(self.ids, self.prob_list or [0.0] * len(self.ids), strict=True))
        if unknown := [policy_id for policy_id in probabilities if policy_id not in current]:
            raise unknown_id("policy", unknown[0], self.ids)
        return self.checked(self.ids, [*{**current, **probabilities}.values()])


def normalized(weights: Sequence[float]) -> tuple[float, ...] | None:
    """Scaled to sum to 1, and to the bit as they are if they already do; None if all are 0."""
    total = sum(weights)
    if total == 0:
        return None
    return tuple(weights) if abs(total - 1) < 1e-9 else tuple(w / total for w in weights)


def _checked_distribution(ids: Sequence[str], values: Any) -> tuple[float, ...]:
    try:
        numbers = np.asarray(values)
    except ValueError:
        numbers = np.empty(0, object)
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise InvalidArgumentError(f"Probabilities must be a list of numbers, not {values!r}.")
    numbers = numbers.astype(np.float64)
    if len(numbers) != len(ids):
        raise InvalidArgumentError(
            f"prob_list has {len(numbers)} entries, but needs one for each of the {len(ids)} "
            "policy ids."
        )
    if wrong := np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0))).tolist():
        raise InvalidArgumentError(
            f"The probability of {ids[wrong[0]]!r} is {numbers[wrong[0]]}, not from 0 to 1."
        )
    if len(numbers) and abs(numbers.sum() - 1) > _SUM_TOLERANCE:
        raise InvalidArgumentError(
            f"The probabilities sum to {numbers.sum():.6g}, not 1: "
            f"{dict(zip(ids, numbers.tolist(), strict=True))}. "
            "Pass update_prob_list a value for every id that should change."
        )
    return tuple(numbers.tolist())
