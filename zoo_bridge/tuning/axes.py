"""Operations on stored arrays: each is JAX's own, with the axes that it names renumbered."""

import dataclasses
import math

import jax.numpy as jnp
from jax import lax

from zoo_bridge.tuning.lanes import Operation, Rule, StoredArray, arranged, places, without

_ELEMENTWISE = (
    *("abs", "neg", "sign", "add", "sub", "mul", "div", "rem", "max", "min", "clamp"),
    *("floor", "ceil", "round", "nextafter", "is_finite", "convert_element_type", "copy"),
    *("pow", "integer_pow", "square", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "tanh", "logistic", "erf", "erf_inv"),
    *("eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "and", "or", "xor", "not"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic", "population_count", "clz"),
)
_REDUCTIONS = (
    *("reduce_sum", "reduce_prod", "reduce_max", "reduce_min"),
    *("reduce_and", "reduce_or", "reduce_xor", "argmax", "argmin"),
)
_PIECE, _MOST_IN_PIECES = 32, 256
ARITHMETIC = frozenset((*_ELEMENTWISE, *_REDUCTIONS, "select_n"))


def _elementwise(op: Operation) -> list[StoredArray]:
    (result,) = op.run([operand.at(op.order) for operand in op.operands], op.order)
    uniform = frozenset(op.order).difference(*(operand.varying for operand in op.operands))
    return [dataclasses.replace(result, uniform=uniform)]


def _bitcast(op: Operation) -> list[StoredArray]:
    return _elementwise(op) if op.shape == op.operands[0].shape else op.unchanged()


def _select(op: Operation) -> list[StoredArray]:
    # A batched `cond` passes each constant through such a select, which would hide that it is one.
    _, first, *others = op.operands
    return [first] if all(other is first for other in others) else _elementwise(op)


def _transpose(op: Operation) -> list[StoredArray]:
    (operand,) = op.operands
    return [StoredArray(operand.stored, places(operand.order, op.params["permutation"]))]


def _broadcast(op: Operation) -> list[StoredArray]:
    (operand,) = op.operands
    return [operand.broadcast(op.shape, op.params["broadcast_dimensions"], op.order)]


def _iota(op: Operation) -> list[StoredArray]:
    axis = op.params["dimension"]
    counted = StoredArray.of(lax.iota(op.params["dtype"], op.shape[axis]))
    return [counted.broadcast(op.shape, [axis], op.order)]


def _reshape(op: Operation) -> list[StoredArray]:
    (operand,) = op.operands
    if op.params["dimensions"] is None and operand.order and op.order:
        old, new = operand.order[-1], op.order[-1]
        before = math.prod(operand.shape[:old]), operand.shape[old]
        if before == (math.prod(op.shape[:new]), op.shape[new]):  # the copies stay apart
            return [
                StoredArray(lax.reshape(operand.stored, arranged(op.shape, op.order)), op.order)
            ]
    return op.unchanged()


def _by_axis(*names: str) -> Rule:
    """For an operation that keeps the rank, and whose parameters `names` list every axis."""

    def rule(op: Operation) -> list[StoredArray]:
        order = op.operands[0].order
        changes = {name: op.params[name] and arranged(op.params[name], order) for name in names}
        return op.run([operand.at(order) for operand in op.operands], order, **changes)

    return rule


def _along(name: str) -> Rule:
    """For an operation that keeps the rank, and whose parameter `name` is one axis."""

    def rule(op: Operation) -> list[StoredArray]:
        operands = [operand.at(op.order) for operand in op.operands]
        return op.run(operands, op.order, **{name: op.order.index(op.params[name])})

    return rule


def _dropping(name: str) -> Rule:
    """For an operation that removes the axes in its parameter `name`."""

    def rule(op: Operation) -> list[StoredArray]:
        (operand,), axes = op.operands, op.params[name]
        stored_axes = tuple(sorted(places(axes, operand.order)))
        return op.run([operand.stored], without(operand.order, axes), **{name: stored_axes})

    return rule


def _exact_reduction(op: Operation) -> list[StoredArray]:
    """In pieces, since XLA makes a longer reduction a slow tree, which only helps floats."""
    (operand,), axes = op.operands, op.params["axes"]
    size = operand.shape[axes[0]] if len(axes) == 1 else 0
    if jnp.issubdtype(operand.stored.dtype, jnp.inexact) or not _PIECE < size <= _MOST_IN_PIECES:
        return _dropping("axes")(op)
    axis, order = operand.order.index(axes[0]), without(operand.order, axes)
    pieces = [
        lax.slice_in_dim(operand.stored, start, min(start + _PIECE, size), axis=axis)
        for start in range(0, size, _PIECE)
    ]
    results = [op.run([piece], order, axes=(axis,))[0].stored for piece in pieces]
    return op.run([lax.concatenate([one[None] for one in results], 0)], order, axes=(0,))


def _reverse(op: Operation) -> list[StoredArray]:
    axes = places(op.params["dimensions"], op.order)
    return op.run([op.operands[0].at(op.order)], op.order, dimensions=axes)


def _stack(op: Operation) -> list[StoredArray]:
    axis = op.params["axis"]
    parts = [operand.at(without(op.order, [axis])) for operand in op.operands]
    return op.run(parts, op.order, axis=op.order.index(axis))


def _unstack(op: Operation) -> list[StoredArray]:
    (operand,), axis = op.operands, op.params["axis"]
    return op.run([operand.stored], without(operand.order, [axis]), axis=operand.order.index(axis))


def _dynamic_slice(op: Operation) -> list[StoredArray]:
    operand, *starts = op.operands
    stored = [operand.stored, *(start.stored for start in arranged(starts, operand.order))]
    sizes = arranged(op.params["slice_sizes"], operand.order)
    return op.run(stored, operand.order, slice_sizes=sizes)


def _dynamic_update(op: Operation) -> list[StoredArray]:
    operand, update, *starts = op.operands
    stored = operand, update, *arranged(starts, op.order)
    return op.run([one.at(op.order) for one in stored], op.order)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _dropping("axes")),
    **dict.fromkeys(("reduce_and", "reduce_or", "reduce_sum"), _exact_reduction),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "split"), _along("axis")),
    "bitcast_convert_type": _bitcast,
    "broadcast_in_dim": _broadcast,
    "concatenate": _along("dimension"),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "iota": _iota,
    "pad": _by_axis("padding_config"),
    "reshape": _reshape,
    "rev": _reverse,
    "select_n": _select,
    "slice": _by_axis("start_indices", "limit_indices", "strides"),
    "squeeze": _dropping("dimensions"),
    "stack": _stack,
    "stop_gradient": lambda op: list(op.operands),
    "tile": _by_axis("reps"),
    "transpose": _transpose,
    "unstack": _unstack,
}
