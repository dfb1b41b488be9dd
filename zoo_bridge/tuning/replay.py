"""Traces a function, and runs its operations again in the forms that suit the CPU."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from zoo_bridge._compat import ClosedJaxpr, Literal, Var, jaxpr_as_fun
from zoo_bridge.core import PyTree
from zoo_bridge.tuning import axes, indexing, threefry
from zoo_bridge.tuning.lanes import Operation, Order, Rule, StoredArray, order_of, shape_of
from zoo_bridge.tuning.options import tuning_wanted, without_collecting
from zoo_bridge.tuning.survey import needed, suits_lanes

T = TypeVar("T")


def vectorized(function: Callable[..., T], copies: int) -> Callable[..., T]:
    """`function` of arrays that hold a batch of `copies`, for use under `jit` and not under `grad`.

    Integers and random bits come out the same, and floats up to their rounding.
    """
    if not tuning_wanted():
        return function

    @without_collecting()
    def call(*arguments: PyTree) -> T:
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        leaves = jax.tree.leaves(arguments)
        lanes = copies if suits_lanes(traced.jaxpr, copies) else None

        def replay(*leaves: Array) -> list[Array]:
            arrays = [StoredArray.of(leaf).in_lanes(lanes) for leaf in leaves]
            return [one.value for one in _replayed(traced, arrays, lanes)]

        try:
            # The compiler drops what a failed attempt leaves behind, except for its side effects.
            # A trace of its own joins the caller's whole or not at all.
            results = (jax.jit(replay) if traced.effects else replay)(*leaves)
        except Exception as error:  # JAX does not promise how its operations are spelled
            warnings.warn(
                f"zoo_bridge could not tune this game under JAX {jax.__version__}, so it runs "
                f"slower, with the same results. Please report this: {error!r}",
                stacklevel=2,
            )
            results = jaxpr_as_fun(traced)(*leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call


def _replayed(
    traced: ClosedJaxpr, arguments: Sequence[StoredArray], copies: int | None
) -> list[StoredArray]:
    values: dict[Var, StoredArray] = {}

    def keep(variables: Sequence[Var], results: Sequence[StoredArray]) -> None:
        for variable, result in zip(variables, results, strict=True):
            if result.shape != shape_of(variable):
                raise TypeError(f"{variable} came out with the shape {result.shape}")
            values[variable] = result

    def read(atoms: Sequence[Var | Literal]) -> list[StoredArray]:
        return [
            StoredArray.of(atom.val) if isinstance(atom, Literal) else values[atom]
            for atom in atoms
        ]

    jaxpr = traced.jaxpr
    # Constants stay as they are: an axis of opponents' weights may be as long as that of copies.
    keep(jaxpr.constvars, [*map(StoredArray.of, traced.consts)])
    keep(jaxpr.invars, arguments)
    for equation in needed(jaxpr):
        op = Operation(equation, read(equation.invars), copies)
        with equation.ctx.manager:
            keep(equation.outvars, [result.in_lanes(copies) for result in _rule_for(op)(op)])
    return read(jaxpr.outvars)


def _rule_for(op: Operation) -> Rule:
    name = op.equation.primitive.name
    if name in _ALWAYS:
        return _ALWAYS[name]
    shapes = [shape_of(atom) for atom in (*op.equation.invars, *op.equation.outvars)]
    if any(0 in shape for shape in shapes):
        return Operation.unchanged
    if name in threefry.RULES:
        return threefry.RULES[name]
    if name in _LAYOUT and any(op.copies in shape for shape in shapes):
        return _LAYOUT[name]
    return Operation.unchanged


def _stored(arrays: Sequence[StoredArray], copies: int | None) -> list[Array]:
    """In the order that `_from_stored` expects."""
    return [one.in_lanes(copies).stored for one in arrays]


def _from_stored(
    stored: Sequence[Array], variables: Sequence[Var | Literal], copies: int | None
) -> list[StoredArray]:
    pairs = zip(stored, variables, strict=True)
    return [StoredArray(array, order_of(shape_of(variable), copies)) for array, variable in pairs]


def _call(name: str, op: Operation) -> list[StoredArray]:
    return _replayed(op.params[name], op.operands, op.copies)


def _cond(op: Operation) -> list[StoredArray]:
    if op.params.keys() != {"branches"}:  # a choice by platform, whose other branches cannot run
        return op.unchanged()
    index, *operands = op.operands
    branches = [
        lambda branch=branch: _stored(_replayed(branch, operands, op.copies), op.copies)
        for branch in op.params["branches"]
    ]
    return _from_stored(lax.switch(index.stored, branches), op.equation.outvars, op.copies)


def _while(op: Operation) -> list[StoredArray]:
    asked, fixed = op.params["cond_nconsts"], op.params["cond_nconsts"] + op.params["body_nconsts"]
    carried = functools.partial(_from_stored, variables=op.equation.outvars, copies=op.copies)

    def goes_on(carry: list[Array]) -> StoredArray:
        arguments = [*op.operands[:asked], *carried(carry)]
        return _replayed(op.params["cond_jaxpr"], arguments, op.copies)[0]

    def turn(carry: list[Array]) -> list[Array]:
        arguments = [*op.operands[asked:fixed], *carried(carry)]
        after = _stored(_replayed(op.params["body_jaxpr"], arguments, op.copies), op.copies)
        if not shape_of(op.params["cond_jaxpr"].jaxpr.outvars[0]):
            return after
        # Under `vmap`, each copy stops by itself. The condition's axes are the leading ones.
        flags = goes_on(carry)
        return [
            lax.select(
                flags.broadcast(new.shape, sorted(flags.order), new.order).stored, new.stored, old
            )
            for new, old in zip(carried(after), carry, strict=True)
        ]

    start = _stored(op.operands[fixed:], op.copies)
    return carried(lax.while_loop(lambda carry: jnp.any(goes_on(carry).stored), turn, start))


def _scan(op: Operation) -> list[StoredArray]:
    body = op.params["jaxpr"]
    taken, given = body.jaxpr.invars, body.jaxpr.outvars

    def unstacked(outside: Sequence[Var | Literal], inside: Sequence[Var | Literal]) -> int:
        return sum(
            shape_of(one) == shape_of(other) for one, other in zip(outside, inside, strict=True)
        )

    def by_turn(variable: Var | Literal) -> Order:
        return (0, *(axis + 1 for axis in order_of(shape_of(variable), op.copies)))

    # The operands are constants, the carry and sequences; the results the carry and sequences.
    carried, whole = unstacked(op.equation.outvars, given), unstacked(op.equation.invars, taken)
    fixed = whole - carried

    def turn(carry: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        arguments = [*op.operands[:fixed], *_from_stored(carry + items, taken[fixed:], op.copies)]
        results = _stored(_replayed(body, arguments, op.copies), op.copies)
        return results[:carried], results[carried:]

    sequences = zip(op.operands[whole:], taken[whole:], strict=True)
    end, stacked = lax.scan(
        turn,
        _stored(op.operands[fixed:whole], op.copies),
        [sequence.at(by_turn(item)) for sequence, item in sequences],
        **{name: op.params[name] for name in ("length", "reverse", "unroll")},
    )
    items = zip(stacked, given[carried:], strict=True)
    return [
        *_from_stored(end, given[:carried], op.copies),
        *(StoredArray(sequence, by_turn(item)) for sequence, item in items),
    ]


def _sum_over_copies(op: Operation) -> list[StoredArray]:
    """`vmap` leaves a `psum` over a numbered axis, which unlike one over devices fits a kernel."""
    over = op.params["axes"]
    if not all(isinstance(axis, int) for axis in over):
        return op.unchanged()
    return [StoredArray.of(lax.reduce_sum(operand.value, over)) for operand in op.operands]


_LAYOUT = axes.RULES | indexing.RULES
_ALWAYS: dict[str, Rule] = {
    "jit": functools.partial(_call, "jaxpr"),
    "custom_jvp_call": functools.partial(_call, "call_jaxpr"),
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "psum": _sum_over_copies,
}
