"""Reading and editing the `prob_list` of a spec, ours or MALib's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo_bridge.core.errors import InvalidArgumentError

_SUM_TOLERANCE = 1e-5


def _numbers(values: Any) -> np.ndarray:
    try:
        numbers = np.asarray(values)
    except ValueError:
        numbers = np.empty(0, object)
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise InvalidArgumentError(f"Probabilities must be a list of numbers, not {values!r}.")
    return numbers.astype(np.float64)


def checked_distribution(policy_ids: Sequence[str], values: Any) -> np.ndarray:
    numbers = _numbers(values)
    if len(numbers) != len(policy_ids):
        raise InvalidArgumentError(
            f"prob_list has {len(numbers)} entries, but needs one for each of the "
            f"{len(policy_ids)} policy ids."
        )
    for wrong in np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0))).tolist():
        raise InvalidArgumentError(
            f"The probability of {policy_ids[wrong]!r} is {numbers[wrong]}, not from 0 to 1."
        )
    if len(numbers) and abs(numbers.sum() - 1) > _SUM_TOLERANCE:
        raise InvalidArgumentError(
            f"The probabilities sum to {numbers.sum():.6g}, not 1: "
            f"{dict(zip(policy_ids, numbers.tolist(), strict=True))}. "
            "Pass update_prob_list a value for every id that should change."
        )
    return numbers


def mixture_of(spec: Any) -> np.ndarray:
    """The probability of each id of a spec, ours or MALib's: uniform without a `prob_list`."""
    count = len(spec.policy_ids)
    if not count:
        raise InvalidArgumentError(
            f"The population {spec.id!r} is empty, so there is no policy to draw. Add one first, "
            'for example pool.add("random", RandomPolicy()).'
        )
    if (listed := spec.meta_data.get("prob_list")) is None:
        return np.full(count, 1 / count)
    numbers = checked_distribution(spec.policy_ids, listed)
    return numbers / numbers.sum()


def unregister(spec: Any, policy_id: str) -> None:
    """Take an id off. The rest is scaled to sum to 1, or made equal if it was all 0."""
    ids = tuple(spec.policy_ids)
    index = ids.index(policy_id)
    if (listed := spec.meta_data.get("prob_list")) is not None:
        rest = np.delete(np.asarray(listed, float), index)
        rest = rest if rest.any() else np.ones_like(rest)
        spec.meta_data["prob_list"] = (rest / (rest.sum() or 1)).tolist()
    spec.policy_ids = ids[:index] + ids[index + 1 :]


def make_newest(spec: Any, policy_id: str) -> None:
    """Move an id to the end of the order, with its probability."""
    ids = tuple(spec.policy_ids)
    index = ids.index(policy_id)
    if (listed := spec.meta_data.get("prob_list")) is not None:
        spec.meta_data["prob_list"] = [*listed[:index], *listed[index + 1 :], listed[index]]
    spec.policy_ids = (*ids[:index], *ids[index + 1 :], policy_id)
