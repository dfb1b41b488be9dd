"""Gathers and scatters on stored arrays.

Both move slices between a table and a second array, here called the picks: a gather's result, or
a scatter's updates. Where all copies use the same indices, whole rows of lanes move at once.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from zoo_bridge.core.node import is_key
from zoo_bridge.tuning.lanes import Operation, Order, Rule, StoredArray, arranged, places, without

_MOST_COMPARED = 64


class _Plan(NamedTuple):
    indices: Array
    picks: Order
    numbers: tuple[Order, ...]  # the five fields that both kinds of dimension numbers have
    whole: set[int]  # the table's axes that are now moved whole


def _plan(op: Operation, rank_of_picks: int) -> _Plan:
    table, indices = op.operands[:2]
    window, dropped, indexed, batch, index_batch = op.params["dimension_numbers"]
    # Each axis of the picks is a window into the table, or counts along an axis of the indices.
    sliced = [axis for axis in sorted(table.order) if axis not in (*dropped, *batch)]
    windows = dict(zip(sliced, window, strict=True))
    counts = dict(enumerate(axis for axis in range(rank_of_picks) if axis not in window))
    paired = dict(zip(batch, index_batch, strict=True))

    whole = {axis for axis, partner in paired.items() if partner in indices.uniform}
    shared = [paired[axis] for axis in whole]
    for axis in whole:
        windows[axis] = counts.pop(paired.pop(axis))
    # The others keep their order, which decides between a scatter's updates of one place.
    lanes = paired.get(table.order[-1])
    counted = tuple(sorted(counts, key=lambda axis: axis == lanes))
    # Cut before it is transposed, so that XLA sees through the broadcast and never makes it.
    first = tuple(slice(1 if axis in shared else None) for axis in indices.order)
    indices = StoredArray(indices.stored[first], indices.order)
    stored = indices.at((*shared, *counted, len(indices.order) - 1))[(0,) * len(shared)]

    by_window = [windows[axis] for axis in table.order if axis in windows]
    by_count = [counts[axis] for axis in counted]
    picks = (*by_count, *by_window) if lanes is None else (*by_window, *by_count)
    batch = [axis for axis in table.order if axis in paired]
    numbers = (
        places(by_window, picks),
        tuple(sorted(places(dropped, table.order))),
        places(indexed, table.order),
        places(batch, table.order),
        places([paired[axis] for axis in batch], counted),
    )
    return _Plan(stored, picks, numbers, whole)


def _gather(op: Operation) -> list[StoredArray]:
    table = op.operands[0]
    if not table.order:
        return op.unchanged()
    plan = _plan(op, len(op.shape))
    sizes = [
        table.shape[axis] if axis in plan.whole else size
        for axis, size in enumerate(op.params["slice_sizes"])
    ]
    return op.run(
        [table.stored, plan.indices],
        plan.picks,
        dimension_numbers=lax.GatherDimensionNumbers(*plan.numbers),
        slice_sizes=arranged(sizes, table.order),
        indices_are_sorted=False,
    )


def _scatter(op: Operation) -> list[StoredArray]:
    table, _, updates = op.operands
    if not table.order:
        return op.unchanged()
    if _sets_one_entry(op):
        return [_set_by_comparing(op)]
    plan = _plan(op, len(updates.order))
    return op.run(
        [table.stored, plan.indices, updates.at(plan.picks)],
        table.order,
        dimension_numbers=lax.ScatterDimensionNumbers(*plan.numbers),
        indices_are_sorted=False,
    )


def _sets_one_entry(op: Operation) -> bool:
    """Whether each copy sets one entry of a small table."""
    table, indices, _ = op.operands
    window, _, indexed, batch, _ = op.params["dimension_numbers"]
    return (
        op.equation.primitive.name == "scatter"
        and op.params["update_jaxpr"] is None
        and not window
        and len(batch) == len(indices.order) - 1 == len(table.order) - len(indexed)
        and table.order[-1] in batch
        and math.prod(table.shape[axis] for axis in indexed) <= _MOST_COMPARED
        and not is_key(table.stored)
    )


def _set_by_comparing(op: Operation) -> StoredArray:
    """A scatter is a loop over the copies, whereas a comparison is vectorized and fuses."""
    table, indices, updates = op.operands
    _, _, indexed, batch, index_batch = op.params["dimension_numbers"]
    axes = [batch[index_batch.index(axis)] for axis in range(len(batch))]
    last, hit = len(batch), jnp.ones(table.stored.shape, bool)
    for column, axis in enumerate(indexed):
        stored = lax.index_in_dim(indices.stored, column, indices.order.index(last), False)
        if op.params["mode"] == lax.GatherScatterMode.CLIP:
            stored = jnp.clip(stored, 0, op.shape[axis] - 1)
        index = StoredArray(stored, without(indices.order, [last]))
        counted = lax.broadcasted_iota(stored.dtype, table.stored.shape, table.order.index(axis))
        hit &= counted == index.broadcast(op.shape, axes, table.order).stored
    new = updates.broadcast(op.shape, axes, table.order).stored
    return StoredArray(lax.select(hit, new, table.stored), table.order)


_SCATTERS = "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"
RULES: dict[str, Rule] = {"gather": _gather, **dict.fromkeys(_SCATTERS, _scatter)}
