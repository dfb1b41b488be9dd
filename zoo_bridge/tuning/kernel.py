"""Compiles a small function into one or two pieces of machine code.

XLA runs a program as hundreds of kernels, some on its thread pool, which for a small batch takes
several times as long as the arithmetic. It compiles its own small loops whole, by marking a call.
We set that mark on a step, or on each half of a long one, since a kernel compiles on one core.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from zoo_bridge._compat import (
    ONE_KERNEL,
    ONE_THREAD,
    QUICK_COMPILE,
    JaxprEqn,
    Literal,
    Var,
    can_compile_one_kernel,
    expanded_closed_jaxpr,
    jaxprs_in_params,
    mark_as_one_kernel,
)
from zoo_bridge.core import PyTree
from zoo_bridge.tuning import axes, indexing, threefry
from zoo_bridge.tuning.lanes import bind
from zoo_bridge.tuning.options import tuned_jit, tuning_wanted, without_collecting
from zoo_bridge.tuning.survey import (
    equations,
    is_matrix_algebra,
    live_equations,
    needed,
    products_of,
    shape_of,
    size_of,
)

_CONTROL_FLOW = "cond", "while", "scan"
# Anything else may need XLA's runtime, as sorts, callbacks and sums over devices do.
_SELF_CONTAINED = {
    *axes.RULES,
    *indexing.RULES,
    *threefry.RULES,
    *_CONTROL_FLOW,
    *("jit", "closed_call", "custom_jvp_call", "custom_vmap_call"),
    *("random_seed", "random_wrap", "random_unwrap", "random_clone", "dot_general", "empty"),
}
# A kernel has one core and plain loops, so larger arrays and products are better left to XLA.
_MOST_ELEMENTS = 2**19
_MOST_PRODUCTS = 2**18
_MOST_PRODUCTS_ON_ONE_THREAD = 2**21
# A half with fewer operations than this compiles in a moment anyway.
_LEAST_IN_A_HALF = 300
# Passing a larger array from one half to the other slows every step down.
_MOST_AT_A_CUT = 2**16


def kernel_jit(
    function: Callable[..., PyTree], out_shardings: PyTree = None, rare: bool = False
) -> Callable[..., PyTree]:
    """`tuned_jit` for arguments whose sizes never change, in kernels where that suits it.

    A small function that is `rare` is not optimized, which would take longer than all its calls.
    """
    if not tuning_wanted():
        return tuned_jit(function, out_shardings=out_shardings)
    traced = jax.jit(function, inline=True)  # keeps its trace, so that looking at it is free
    chosen = None

    def choose(arguments: PyTree) -> Callable[..., PyTree]:
        live = list(live_equations(expanded_closed_jaxpr(traced.trace(*arguments)).jaxpr))
        small = _is_small(live, _MOST_PRODUCTS_ON_ONE_THREAD)
        if rare and small:
            return tuned_jit(traced, {**ONE_KERNEL, **QUICK_COMPILE}, out_shardings=out_shardings)
        if not can_compile_one_kernel():
            return tuned_jit(traced, out_shardings=out_shardings)
        if suits_one_kernel(live):
            return _in_kernels(traced, out_shardings)
        if is_matrix_algebra(live):
            return jax.jit(traced, out_shardings=out_shardings)
        return tuned_jit(traced, ONE_THREAD if small else {}, out_shardings=out_shardings)

    def call(*arguments: PyTree) -> PyTree:
        nonlocal chosen
        if chosen is not None:
            return chosen(*arguments)
        with without_collecting():
            chosen = choose(arguments)
            return chosen(*arguments)

    return call


def _in_kernels(traced: jax.stages.Wrapped, out_shardings: PyTree) -> Callable[..., PyTree]:
    def kernels(*arguments: PyTree) -> tuple[PyTree, Array | None]:
        trace = traced.trace(*arguments)
        closed = expanded_closed_jaxpr(trace)
        jaxpr, halves = closed.jaxpr, _halves(needed(closed.jaxpr))
        constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
        values = dict(zip(jaxpr.invars, jax.tree.leaves(arguments), strict=True))
        witness = None
        for index, half in enumerate(halves):
            later = [atom for rest in halves[index + 1 :] for one in rest for atom in one.invars]
            wanted = _variables([*later, *jaxpr.outvars])
            results, witness = _kernel(half, constants, values, wanted, witness)
            values |= results
        values |= constants
        outputs = [_value(atom, values) for atom in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(trace.out_info), outputs), witness

    kernels.__name__ = traced.__name__  # type: ignore[attr-defined]
    compiled = tuned_jit(kernels, ONE_KERNEL, out_shardings=(out_shardings, None))
    return lambda *arguments: compiled(*arguments)[0]


def _kernel(
    operations: Sequence[JaxprEqn],
    constants: dict[Var, Array],
    values: dict[Var, Array],
    wanted: list[Var],
    after: Array | None,
) -> tuple[dict[Var, Array], Array]:
    """Run `operations` as one kernel, `after` another. Returns what is `wanted`, and a witness.

    XLA aborts on a kernel with an argument that it never reads, so the witness reads each. Arrays
    pass flat, or XLA would change their layout between two kernels, on its thread pool.
    """
    read = [v for v in _variables([a for one in operations for a in one.invars]) if v in values]
    filled = [variable for variable in read if size_of(variable)]
    made = {variable for one in operations for variable in one.outvars}
    returned = [variable for variable in wanted if variable in made]

    @jax.jit
    def kernel(given: list[Array], after: Array | None) -> tuple[list[Array], Array]:
        own = {v: jnp.zeros_like(values[v]) for v in read if not size_of(v)}
        own |= {**constants, **_shaped(filled, given)}
        for one in operations:
            with one.ctx.manager:
                results = bind(one, [_value(atom, own) for atom in one.invars])
            own.update(zip(one.outvars, results, strict=True))
        witness = sum(map(_first_is_set, jax.tree.leaves((given, after))), jnp.int32(0))
        return _flat(returned, own), witness

    results, witness = kernel(_flat(filled, values), after)
    return _shaped(returned, results), mark_as_one_kernel(witness)


def _flat(variables: list[Var], values: dict[Var, Array]) -> list[Array]:
    return [jnp.ravel(values[variable]) for variable in variables]


def _shaped(variables: list[Var], flat: list[Array]) -> dict[Var, Array]:
    return {v: array.reshape(shape_of(v)) for v, array in zip(variables, flat, strict=True)}


def _halves(operations: list[JaxprEqn]) -> list[list[JaxprEqn]]:
    """Cut next to a loop or a branch, whose operands and results are in memory anyway."""
    inner = (map(equations, jaxprs_in_params(one.params)) for one in operations)
    before = [0, *itertools.accumulate(1 + len([*itertools.chain(*one)]) for one in inner)]
    loops = {i: one for i, one in enumerate(operations) if one.primitive.name in _CONTROL_FLOW}
    lighter = {cut: min(before[cut], before[-1] - before[cut]) for i in loops for cut in (i, i + 1)}
    carried = (size_of(variable) for one in loops.values() for variable in one.outvars)
    if max(lighter.values(), default=0) < _LEAST_IN_A_HALF or max(carried) > _MOST_AT_A_CUT:
        return [operations]
    cut = max(lighter, key=lighter.__getitem__)
    return [operations[:cut], operations[cut:]]


def _variables(atoms: Sequence[Var | Literal]) -> list[Var]:
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal)))


def _value(atom: Var | Literal, values: dict[Var, Array]) -> Array:
    return atom.val if isinstance(atom, Literal) else values[atom]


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
