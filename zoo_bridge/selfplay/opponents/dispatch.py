"""Runs each copy's own opponent without gathering weights for every copy."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge.core import PyTree

# Up to so many copies are sorted by comparing all pairs. Unlike XLA's sort, that lets the whole
# step be compiled as one kernel.
_MOST_COMPARED = 512


def take(stack: PyTree, slot: Array) -> PyTree:
    """One entry from a tree with a leading axis of slots."""
    return jax.tree.map(lambda leaf: jax.lax.dynamic_index_in_dim(leaf, slot, 0, False), stack)


def _block_size(copies: int, slots: int) -> int:
    """About as many rows as share an opponent: fewer cost loop turns, more cost idle rows."""
    return min(copies, max(4, min(64, 4 * copies // slots)))


def dispatch(
    function: Callable[[PyTree, PyTree], PyTree],
    stack: PyTree,
    slot: Array,
    due: Array,
    inputs: PyTree,
) -> PyTree:
    """`function(take(stack, slot), inputs)`, of which only the result where `due` is meaningful.

    Under `vmap`, the copies that are due are sorted by slot and run in blocks that share their
    weights. Time follows the copies that are due, and memory the pool plus the copies.
    """

    def one(stack: PyTree, slot: Array, due: Array, inputs: PyTree) -> PyTree:
        return function(take(stack, slot), inputs)

    def many(copies: int, batched: list[PyTree], *arguments: PyTree) -> tuple[PyTree, PyTree]:
        if any(jax.tree.leaves(batched[0])):  # a pool for each copy, so nothing to share
            axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, batched)
            results = jax.vmap(one, tuple(axes))(*arguments)
        else:
            slot, due, inputs = jax.tree.map(
                lambda x, has_axis: x if has_axis else jnp.broadcast_to(x, (copies, *x.shape)),
                list(arguments[1:]),
                list(batched[1:]),
            )
            results = _in_blocks(function, arguments[0], slot, due, inputs)
        return results, jax.tree.map(lambda _: True, results)

    batchable = jax.custom_batching.custom_vmap(one)
    batchable.def_vmap(many)
    return batchable(stack, slot, due, inputs)


def _sorting(values: Array) -> tuple[Array, Array]:
    """The order of a stable sort, and the position that each value has in it."""
    rows = jnp.arange(len(values), dtype=jnp.int32)

    def inverse(permutation: Array) -> Array:
        return jnp.zeros_like(rows).at[permutation].set(rows, unique_indices=True)

    if len(values) > _MOST_COMPARED:
        order = jax.lax.sort((values, rows), num_keys=1)[1]
        return order, inverse(order)
    keys = values * len(values) + rows
    position = (keys[:, None] < keys).sum(axis=0, dtype=jnp.int32)
    return inverse(position), position


def _in_blocks(
    function: Callable[[PyTree, PyTree], PyTree],
    stack: PyTree,
    slot: Array,
    due: Array,
    inputs: PyTree,
) -> PyTree:
    copies, slots = len(slot), len(jax.tree.leaves(stack)[0])
    size = _block_size(copies, slots)
    slot = jnp.where(due, slot, slots)
    order, position = _sorting(slot)
    sorted_slots = jnp.pad(slot[order], (0, size), constant_values=slots)
    sorted_inputs = jax.tree.map(lambda leaf: leaf[jnp.pad(order, (0, size))], inputs)

    def block_from(start: Array, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(leaf, start, size), tree)

    def compute(start: Array) -> PyTree:
        weights = take(stack, sorted_slots[start])
        return jax.vmap(function, (None, 0))(weights, block_from(start, sorted_inputs))

    def run_block(progress: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        start, results = progress
        # Rows past this opponent's get wrong results here, which the next block overwrites.
        results = jax.tree.map(
            lambda whole, block: jax.lax.dynamic_update_slice_in_dim(whole, block, start, 0),
            results,
            compute(start),
        )
        owners = block_from(start, sorted_slots)
        return start + (owners == owners[0]).sum(dtype=jnp.int32), results

    blank = jax.tree.map(
        lambda block: jnp.zeros((copies + size, *block.shape[1:]), block.dtype),
        jax.eval_shape(compute, jnp.int32(0)),
    )
    count = due.sum(dtype=jnp.int32)
    _, results = jax.lax.while_loop(lambda p: p[0] < count, run_block, (jnp.int32(0), blank))
    return jax.tree.map(lambda leaf: leaf[position], results)
