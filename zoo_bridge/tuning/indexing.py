"""Gathers and scatters on stored arrays.

Both move slices between a table and a second array, here called the picks: a gather's result, or
a scatter's updates. Where all copies use the same indices, whole rows of lanes move at once.
"""

from typing import NamedTuple

from jax import Array, lax

from zoo_bridge.tuning.lanes import Operation, Order, Rule, StoredArray, arranged, places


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
    plan = _plan(op, len(updates.order))
    return op.run(
        [table.stored, plan.indices, updates.at(plan.picks)],
        table.order,
        dimension_numbers=lax.ScatterDimensionNumbers(*plan.numbers),
        indices_are_sorted=False,
    )


_SCATTERS = "scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"
RULES: dict[str, Rule] = {"gather": _gather, **dict.fromkeys(_SCATTERS, _scatter)}
