"""Compiles a small function into one piece of machine code.

XLA runs a program as hundreds of kernels, some on its thread pool, which for a small batch takes
several times as long as the arithmetic. It compiles its own small loops whole, by marking a call.
We set that mark on a step.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge._compat import (
    ONE_KERNEL,
    ONE_THREAD,
    JaxprEqn,
    can_compile_one_kernel,
    expanded_closed_jaxpr,
    mark_as_one_kernel,
)
from zoo_bridge.core.node import PyTree
from zoo_bridge.tuning import axes, indexing, threefry
from zoo_bridge.tuning.options import tuned_jit, tuning_wanted
from zoo_bridge.tuning.survey import is_matrix_algebra, live_equations, products_of, size_of

# Anything else may need XLA's runtime, as sorts, callbacks and sums over devices do.
_SELF_CONTAINED = {
    *axes.RULES,
    *indexing.RULES,
    *threefry.RULES,
    *("jit", "closed_call", "custom_jvp_call", "custom_vmap_call", "cond", "while", "scan"),
    *("random_seed", "random_wrap", "random_unwrap", "random_clone", "dot_general", "empty"),
}
# A kernel has one core and plain loops, so larger arrays and products are better left to XLA.
_MOST_ELEMENTS = 2**19
_MOST_PRODUCTS = 2**18
_MOST_PRODUCTS_ON_ONE_THREAD = 2**21


def kernel_jit(
    function: Callable[..., PyTree], out_shardings: PyTree = None
) -> Callable[..., PyTree]:
    """`tuned_jit` for arguments whose shapes never change, as one kernel where that suits it."""
    if not (tuning_wanted() and can_compile_one_kernel()):
        return tuned_jit(function, out_shardings=out_shardings)
    traced = jax.jit(function, inline=True)  # keeps its trace, so that looking at it is free
    chosen = None

    def call(*arguments: PyTree) -> PyTree:
        nonlocal chosen
        if chosen is None:
            live = list(live_equations(expanded_closed_jaxpr(traced.trace(*arguments)).jaxpr))
            if suits_one_kernel(live):
                chosen = _as_one_kernel(traced, out_shardings)
            elif is_matrix_algebra(live):
                chosen = jax.jit(traced, out_shardings=out_shardings)
            else:
                also = ONE_THREAD if _is_small(live, _MOST_PRODUCTS_ON_ONE_THREAD) else {}
                chosen = tuned_jit(traced, also, out_shardings=out_shardings)
        return chosen(*arguments)

    return call


def _as_one_kernel(function: Callable[..., PyTree], out_shardings: PyTree) -> Callable[..., PyTree]:
    """Compile `function` as one kernel.

    XLA aborts on a kernel with an argument that it never reads, so an extra result reads each.
    """

    @functools.wraps(function)
    def marked(*arguments: PyTree) -> tuple[PyTree, Array]:
        leaves, structure = jax.tree.flatten(arguments)

        @jax.jit
        def kernel(*filled: Array) -> tuple[PyTree, Array]:
            rest = iter(filled)
            whole = [next(rest) if one.size else jnp.zeros(one.shape, one.dtype) for one in leaves]
            reads_all = sum(map(_first_is_set, filled), jnp.int32(0))
            return function(*jax.tree.unflatten(structure, whole)), reads_all

        results = kernel(*(leaf for leaf in leaves if leaf.size))
        return results[0], mark_as_one_kernel(results[1])

    compiled = tuned_jit(marked, ONE_KERNEL, out_shardings=(out_shardings, None))
    return lambda *arguments: compiled(*arguments)[0]


def _first_is_set(array: Array) -> Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return array.ravel()[0] != 0


def suits_one_kernel(found: list[JaxprEqn]) -> bool:
    names = {one.primitive.name for one in found}
    return names <= _SELF_CONTAINED and _is_small(found, _MOST_PRODUCTS)


def _is_small(found: list[JaxprEqn], most_products: int) -> bool:
    # What a scan stacks is computed in the small pieces of its body.
    results = (result for one in found if one.primitive.name != "scan" for result in one.outvars)
    largest = max(map(size_of, results), default=0)
    return largest <= _MOST_ELEMENTS and sum(map(products_of, found)) <= most_products
