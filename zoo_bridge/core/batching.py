"""Pure helpers for code that is written for one copy and runs on many."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from zoo_bridge.core.node import PyTree

COPY_AXIS = "zoo_bridge_copies"
DEVICE_AXIS = "zoo_bridge_devices"
T = TypeVar("T")
# Up to this length, comparing with every entry is as fast as a search, and far less code.
_MOST_COMPARED = 64


def over_copies(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.vmap` over the axis that `sum_over_copies` reduces."""
    return jax.vmap(function, axis_name=COPY_AXIS)


def sum_over_copies(tree: PyTree) -> PyTree:
    """The sum over the copies of a `VecEnv` or an adapter; without one, `tree` itself.

    Call it in `step` only, and under no branch: `reset`, `restart` and a branch may run on a part
    of the copies, while the other devices wait for their sum.
    """
    for axis in _bound_axes():
        tree = jax.lax.psum(tree, axis)
    return tree


def copy_index() -> Array:
    """Which copy of a `VecEnv` or an adapter this is; without one, 0. Call it in `reset` only."""
    index = jnp.int32(0)
    for axis in reversed(_bound_axes()):
        index = index * jax.lax.axis_size(axis) + jax.lax.axis_index(axis)
    return index


def _bound_axes() -> list[str]:
    """The axes that the copies lie along, from the inside out."""
    axes = []
    for axis in (COPY_AXIS, DEVICE_AXIS):
        with contextlib.suppress(NameError):  # JAX's way to say that nothing binds the axis
            jax.lax.axis_size(axis)
            axes.append(axis)
    return axes


@jax.custom_batching.custom_vmap
def any_copy(flag: Array) -> Array:
    """`flag`, or under `vmap` whether it is set in any copy.

    The result is not batched, so a `cond` or `while_loop` on it stays a real branch.
    """
    return flag


@any_copy.def_vmap
def _any_copy_batched(size: int, batched: Sequence[bool], flag: Array) -> tuple[Array, bool]:
    return any_copy(flag.any()), False


def select(flag: Array, chosen: T, otherwise: T) -> T:
    """`chosen` where `flag` is set, leaf by leaf. The flag's axes are the leaves' leading ones."""

    def where(left: Array, right: Array) -> Array:
        if left is right:
            return left
        trailing = max(jnp.ndim(left), jnp.ndim(right)) - jnp.ndim(flag)
        if not (trailing and jnp.ndim(flag)):
            return jnp.where(flag, left, right)
        return jnp.where(jnp.reshape(flag, jnp.shape(flag) + (1,) * trailing), left, right)

    return jax.tree.map(where, chosen, otherwise)


def when(flag: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` where `flag` is set, else `otherwise`. It is skipped if no copy's flag is."""
    # `vmap` goes over a branch or a loop several times, but remembers what it made of a `jit`.
    chosen = jax.jit(lambda: select(flag, compute(), otherwise))
    return jax.lax.cond(any_copy(flag), chosen, lambda: otherwise)


def repeat(advance: Callable[[Array, T], tuple[Array, T]], running: Array, carry: T) -> T:
    """Do `running, carry = advance(running, carry)` for as long as any copy is `running`."""
    body = jax.jit(lambda both: advance(*both))
    first = _in_each_copy((running, carry))
    return jax.lax.while_loop(lambda both: any_copy(both[0]), body, first)[1]


@jax.custom_batching.custom_vmap
def _in_each_copy(tree: T) -> T:
    """`tree`, with every leaf batched. Else `vmap` repeats a loop until it knows which ones are."""
    return tree


@_in_each_copy.def_vmap
def _in_each_copy_batched(size: int, batched: Sequence[PyTree], tree: PyTree) -> PyTree:
    def spread(leaf: Array, has_axis: bool) -> Array:
        return leaf if has_axis else jnp.broadcast_to(leaf, (size, *leaf.shape))

    return _in_each_copy(jax.tree.map(spread, tree, batched[0])), jax.tree.map(lambda _: True, tree)


def count_below(ascending: Array, values: Array) -> Array:
    """For each of `values`, how many entries of `ascending` are smaller."""
    if len(ascending) > _MOST_COMPARED or len(ascending) % 32:
        return jnp.searchsorted(ascending, values).astype(jnp.int32)
    # XLA sums over short axes in one loop, and over a long one in three.
    below = ascending.reshape(8, -1, 4) < jnp.expand_dims(values, (-3, -2, -1))
    return below.sum(axis=(-3, -2, -1), dtype=jnp.int32)


def strongly_typed(tree: T) -> T:
    """Every leaf as an array without a weak type, so that `reset` and `step` agree."""

    def strengthen(leaf: ArrayLike) -> Array:
        array = jnp.asarray(leaf)
        return array.astype(array.dtype) if getattr(array, "weak_type", False) else array

    return jax.tree.map(strengthen, tree)
