"""Turns a JAX function of one example into an ONNX graph that takes a batch.

Each of JAX's primitives has a rule in `_RULES`, which emits nodes, or a formula in `_FORMULAS`,
which is traced in its place. What does not depend on the inputs is computed here, by JAX.
"""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array, ShapeDtypeStruct, lax
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from zoo_bridge._compat import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, dce_jaxpr
from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import UnsupportedError

OPSET = 18
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes read the file
# Primitives that only call the one jaxpr among their parameters.
_CALLS = {"checkpoint", "closed_call", "custom_jvp_call", "custom_vjp_call", "jit", "remat2"}
_LAST = np.iinfo(np.int64).max


class Tensor(NamedTuple):
    """A value that depends on the inputs. In the graph it is `[batch, *shape]`.

    Runtimes have few operations for bools and narrow types, so the graph holds floats as float32
    and all else as int64. `dtype` is the one that JAX has.
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


Value = Any  # a `Tensor`, or an array that is known while exporting


def held_as(dtype: DTypeLike) -> np.dtype:
    """The dtype in which the graph holds such values."""
    return np.dtype(np.float32 if jnp.issubdtype(np.dtype(dtype), jnp.floating) else np.int64)


class Graph:
    """Collects nodes. Equal nodes and equal constants are one, and unused ones are left out."""

    def __init__(self) -> None:
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[object, onnx.TensorProto] = {}
        self._nodes: dict[object, onnx.NodeProto] = {}

    def add_input(self, name: str, shape: Sequence[int | None], dtype: DTypeLike) -> str:
        """Declare an input, with None for an axis of any length, and give it as it is held."""
        self._inputs[name] = _declared(name, shape, dtype)
        return name if dtype == held_as(dtype) else self.cast(name, held_as(dtype))

    def add_output(
        self, name: str, source: str, shape: Sequence[int | None], dtype: DTypeLike
    ) -> None:
        self._outputs.append(_declared(name, shape, dtype))
        self._nodes[name] = helper.make_node("Cast", [source], [name], to=_code(dtype))

    def node(self, kind: str, *inputs: Value, outputs: int = 1, **attributes: Any) -> Any:
        """The name of a node's result, or a list of them. An input is a name, or any value."""
        names = [self.name(one) for one in inputs]
        key = kind, *names, repr(attributes)
        if key not in self._nodes:
            results = [f"{kind.lower()}_{len(self._nodes)}_{index}" for index in range(outputs)]
            self._nodes[key] = helper.make_node(kind, names, results, **attributes)
        results = list(self._nodes[key].output)
        return results[0] if outputs == 1 else results

    def cast(self, value: Value, dtype: DTypeLike) -> str:
        return self.node("Cast", value, to=_code(dtype))

    def batched(self, value: Value) -> Tensor:
        """`value` with a batch axis, also if it is a constant."""
        if isinstance(value, Tensor):
            return value
        size = self.node("Shape", next(iter(self._inputs)), end=1)
        shape = self.node("Concat", size, [1] * value.ndim, axis=0) if value.ndim else size
        return Tensor(self.node("Expand", value, shape), value.shape, value.dtype)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        if not isinstance(value, Tensor):
            return np.reshape(value, shape)
        if value.shape == tuple(shape):
            return value
        return Tensor(self.node("Reshape", value, [0, *shape]), tuple(shape), value.dtype)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if not isinstance(value, Tensor):
            return np.transpose(value, order)
        if list(order) == sorted(order):
            return value
        name = self.node("Transpose", value, perm=[0, *(int(axis) + 1 for axis in order)])
        return Tensor(name, tuple(value.shape[axis] for axis in order), value.dtype)

    def ravel(self, value: Value) -> Value:
        return self.reshape(value, (math.prod(value.shape),))

    def needs(self, name: str) -> bool:
        """Whether any output so far depends on this input."""
        return name in self._needed()

    def model(self, optional: Sequence[str], metadata: Mapping[str, str]) -> onnx.ModelProto:
        """The finished model. An `optional` input is left out if no output depends on it."""
        needed = self._needed()
        nodes = [node for node in self._nodes.values() if needed.intersection(node.output)]
        inputs = [
            one for name, one in self._inputs.items() if name in needed or name not in optional
        ]
        constants = [one for one in self._constants.values() if one.name in needed]
        model = helper.make_model(
            helper.make_graph(nodes, "agent", inputs, self._outputs, constants),
            producer_name="zoo_bridge",
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
        )
        helper.set_model_props(model, dict(metadata))
        return model

    def _needed(self) -> set[str]:
        needed = {output.name for output in self._outputs}
        for node in reversed(self._nodes.values()):
            if needed.intersection(node.output):
                needed.update(node.input)
        return needed

    def name(self, value: Tensor | str | ArrayLike) -> str:
        """What the graph calls `value`. An array becomes one of its constants."""
        if isinstance(value, Tensor | str):
            return value if isinstance(value, str) else value.name
        array = np.asarray(value)
        array = array.astype(held_as(array.dtype), order="C")
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            name = f"constant_{len(self._constants)}"
            self._constants[key] = numpy_helper.from_array(array, name)
        return self._constants[key].name


def _code(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declared(name: str, shape: Sequence[int | None], dtype: DTypeLike) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _code(dtype), ["batch", *shape])


def lower(graph: Graph, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(*arguments)`, where the leaves are `Tensor`s and arrays.

    Raises:
        UnsupportedError: If it has an operation that ONNX lacks.
    """
    leaves, tree = jax.tree.flatten(arguments, is_leaf=lambda leaf: isinstance(leaf, Tensor))

    def flat(*leaves: Array) -> PyTree:
        return function(*jax.tree.unflatten(tree, leaves))

    shapes = [ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves]
    with jax.disable_jit():  # which also unrolls the loops of a known length
        traced, results = jax.make_jaxpr(flat, return_shape=True)(*shapes)
    return jax.tree.unflatten(jax.tree.structure(results), _run(graph, traced, leaves))


def _run(graph: Graph, called: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
    whole, constants = getattr(called, "jaxpr", called), getattr(called, "consts", [])
    jaxpr = dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)[0]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variable: Any) -> Value:
        if isinstance(variable, Literal):
            return np.asarray(variable.val, variable.aval.dtype)  # type: ignore[attr-defined]
        return values[variable]

    for equation in jaxpr.eqns:
        if equation.outvars:  # or it only prints
            results = _apply(graph, equation, [read(variable) for variable in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(graph: Graph, equation: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    primitive, params = equation.primitive, equation.params
    outputs: list[Any] = [variable.aval for variable in equation.outvars]
    if primitive.name in _CALLS:
        (called,) = (one for one in params.values() if isinstance(one, Jaxpr | ClosedJaxpr))
        return _run(graph, called, inputs)
    if primitive.name == "cond":
        index, *operands = inputs
        branches = [_run(graph, branch, operands) for branch in params["branches"]]
        return [lower(graph, lax.select_n, index, *cases) for cases in zip(*branches, strict=True)]
    if all(0 in output.shape for output in outputs):
        return [np.zeros(output.shape, output.dtype) for output in outputs]
    if not (equation.effects or any(isinstance(value, Tensor) for value in inputs)):
        known = primitive.bind(*inputs, **params)
        return known if primitive.multiple_results else [known]
    if primitive.name in _FORMULAS:
        formula = functools.partial(_FORMULAS[primitive.name], params)
        return jax.tree.leaves(lower(graph, formula, *inputs), lambda x: isinstance(x, Tensor))
    if primitive.name not in _RULES:
        loop = " (a loop whose length depends on the input)" * (primitive.name == "while")
        raise UnsupportedError(f"it uses JAX's {primitive.name}{loop}, which has no ONNX form here")
    results = _RULES[primitive.name](graph, params, outputs[0], *inputs)
    return [
        Tensor(result, output.shape, output.dtype) if isinstance(result, str) else result
        for result, output in zip(
            results if type(results) is list else [results], outputs, strict=True
        )
    ]


# A rule takes the graph, the primitive's parameters, its first output's type and its inputs. It
# gives a value or a name, or a list of those for several outputs.
Params = dict[str, Any]


def _aligned(graph: Graph, out: Any, inputs: Sequence[Value]) -> list[Value]:
    """JAX lets a scalar stand beside an array. With a batch axis, it needs the array's rank."""
    ones = (1,) * out.ndim
    return [x if x.shape or not isinstance(x, Tensor) else graph.reshape(x, ones) for x in inputs]


def _in_range(graph: Graph, name: str, dtype: np.dtype) -> str:
    """An int64 as it would be in `dtype`: wrapped around, or for a bool 0 or 1."""
    return name if dtype == held_as(dtype) else graph.cast(graph.cast(name, dtype), held_as(dtype))


def _elementwise(kind: str, graph: Graph, params: Params, out: Any, *inputs: Value) -> str:
    attributes = {"fmod": 1} if kind == "Mod" else {}
    name = graph.node(kind, *_aligned(graph, out, inputs), **attributes)
    return _in_range(graph, name, out.dtype) if out.dtype.kind in "biu" else name


def _shift(kind: str, graph: Graph, params: Params, out: Any, *inputs: Value) -> str:
    x, bits = _aligned(graph, out, inputs)
    power = graph.node("Gather", 2 ** np.arange(63), bits)
    if kind == "left":
        return _in_range(graph, graph.node("Mul", x, power), out.dtype)
    if kind == "logical":
        x = _in_range(graph, graph.name(x), np.dtype(f"u{out.dtype.itemsize}"))
    whole = graph.node("Sub", x, graph.node("Mod", x, power))  # since Div rounds toward 0
    return _in_range(graph, graph.node("Div", whole, power), out.dtype)


def _convert(graph: Graph, params: Params, out: Any, x: Tensor) -> str:
    if out.dtype == bool:
        return _in_range(graph, x.name, out.dtype)
    name = x.name if held_as(x.dtype) == held_as(out.dtype) else graph.cast(x, held_as(out.dtype))
    return name if np.can_cast(x.dtype, out.dtype) else _in_range(graph, name, out.dtype)


def _select(graph: Graph, params: Params, out: Any, which: Value, *cases: Value) -> Value:
    if not isinstance(which, Tensor) and len(np.unique(which)) == 1:
        return cases[int(np.ravel(which)[0])]
    (which,), result = _aligned(graph, out, [graph.batched(which)]), cases[0]
    for index, case in enumerate(cases[1:], start=1):
        if graph.name(case) != graph.name(result):  # so that a choice without effect needs no input
            result = graph.node("Where", graph.node("Equal", which, index), case, result)
    return result


def _round(graph: Graph, params: Params, out: Any, x: Tensor) -> Value:
    if params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return graph.node("Round", x)
    return lower(graph, lambda x: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5), x)


def _reshape(graph: Graph, params: Params, out: Any, x: Tensor) -> Value:
    if params.get("dimensions") and "new_sizes" in params:
        x = graph.transpose(x, params["dimensions"])
    return graph.reshape(x, out.shape)


def _transpose(graph: Graph, params: Params, out: Any, x: Tensor) -> Value:
    return graph.transpose(x, params["permutation"])


def _broadcast(graph: Graph, params: Params, out: Any, x: Tensor) -> Value:
    kept = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
    x = graph.transpose(x, np.argsort(list(kept)).tolist())
    x = graph.reshape(x, [kept.get(axis, 1) for axis in range(out.ndim)])
    return x if x.shape == out.shape else graph.node("Expand", x, [1, *out.shape])


def _concatenate(graph: Graph, params: Params, out: Any, *parts: Value) -> str:
    filled = (graph.batched(part) for part in parts if 0 not in part.shape)
    return graph.node("Concat", *filled, axis=int(params["dimension"]) + 1)


def _slice(graph: Graph, params: Params, out: Any, x: Tensor) -> Value:
    if x.shape == out.shape:
        return x
    ends = params["start_indices"], params["limit_indices"]
    axes, strides = np.arange(out.ndim) + 1, params["strides"] or [1] * out.ndim
    return graph.node("Slice", x, *ends, axes, strides)


def _reverse(graph: Graph, params: Params, out: Any, x: Tensor) -> str:
    axes = np.add(params["dimensions"], 1)
    back = np.full(len(axes), -1)
    return graph.node("Slice", x, back, back * _LAST, axes, back)


def _pad(graph: Graph, params: Params, out: Any, x: Value, filler: Value) -> Value:
    low, high, between = np.transpose(params["padding_config"])
    if isinstance(x, Tensor) and not isinstance(filler, Tensor) and not between.any():
        return graph.node("Pad", x, [0, *low, 0, *high], filler)
    size = math.prod(x.shape)
    places = lax.pad(jnp.arange(size).reshape(x.shape), size, params["padding_config"])
    return _take(graph, lower(graph, jnp.append, x, filler), places)


def _take(graph: Graph, x: Value, places: Value) -> Tensor:
    """`x.ravel()[places]`."""
    flat = graph.ravel(x)
    if isinstance(x, Tensor) and isinstance(places, Tensor):
        taken = graph.node("GatherElements", flat, graph.ravel(places), axis=1)
        name = graph.node("Reshape", taken, [0, *places.shape])
    else:
        name = graph.node("Gather", flat, places, axis=int(isinstance(x, Tensor)))
    return Tensor(name, places.shape, x.dtype)


def _places(
    shape: Sequence[int], numbers: lax.GatherDimensionNumbers, sizes: Sequence[int], indices: Array
) -> tuple[Array, Array]:
    """The flat places that a gather reads once its indices are clipped, and which needed none."""
    every = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    from_zero = lax.gather(every, jnp.zeros(indices.shape, jnp.int32), numbers, tuple(sizes))
    axes, indices = numbers.start_index_map, indices.astype(jnp.int32)
    starts = jnp.clip(indices, 0, np.array([shape[axis] - sizes[axis] for axis in axes], np.int32))
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in axes], np.int32)
    offsets, inside = (
        jnp.expand_dims(one, numbers.offset_dims)
        for one in ((starts * strides).sum(axis=-1), (starts == indices).all(axis=-1))
    )
    return from_zero + offsets, jnp.broadcast_to(inside, from_zero.shape)


def _gather(graph: Graph, params: Params, out: Any, x: Value, indices: Value) -> Value:
    locate = functools.partial(_places, x.shape, params["dimension_numbers"], params["slice_sizes"])
    places, inside = lower(graph, locate, indices)
    taken = _take(graph, x, places)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    filler = np.asarray(params["fill_value"], out.dtype)
    return lower(graph, jnp.where, inside, taken, filler)


def _scatter(
    reduction: str, graph: Graph, params: Params, out: Any, x: Value, indices: Value, updates: Value
) -> str:
    numbers, size = params["dimension_numbers"], math.prod(x.shape)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in single else next(window) for axis in range(out.ndim)]

    def flattened(x: Array, indices: Array, updates: Array) -> tuple[Array, ...]:
        # A scatter writes to the places that the gather with the same numbers reads.
        places, inside = _places(x.shape, lax.GatherDimensionNumbers(*numbers), sizes, indices)
        if params["mode"] != lax.GatherScatterMode.CLIP:
            places = jnp.where(inside, places, size)  # a spare place for what is dropped
        return jnp.pad(x.ravel(), (0, 1)), places.ravel(), updates.ravel()

    operands = map(graph.batched, lower(graph, flattened, x, indices, updates))
    written = graph.node("ScatterElements", *operands, axis=1, reduction=reduction)
    kept = graph.node("Slice", written, [0], [size], [1])
    return _in_range(graph, graph.node("Reshape", kept, [0, *out.shape]), out.dtype)


def _reduce(kind: str, graph: Graph, params: Params, out: Any, x: Tensor) -> Value:
    if not params["axes"]:
        return x
    name = graph.node(kind, x, np.add(params["axes"], 1), keepdims=0)
    return _in_range(graph, name, out.dtype) if kind in ("ReduceSum", "ReduceProd") else name


def _extreme_index(kind: str, graph: Graph, params: Params, out: Any, x: Tensor) -> str:
    values = x if held_as(x.dtype).kind == "f" else graph.cast(x, np.float64)  # few take an int64
    return graph.node(kind, values, axis=int(params["axes"][0]) + 1, keepdims=0)


def _cumsum(graph: Graph, params: Params, out: Any, x: Tensor) -> str:
    name = graph.node("CumSum", x, params["axis"] + 1, reverse=int(params["reverse"]))
    return _in_range(graph, name, out.dtype)


def _top_k(graph: Graph, params: Params, out: Any, x: Tensor) -> list[str]:
    return graph.node(
        "TopK", x, [params["k"]], outputs=2, axis=params.get("axis", out.ndim - 1) + 1
    )


def _sort(graph: Graph, params: Params, out: Any, *operands: Value) -> list[str]:
    axis, columns = params["dimension"], [graph.batched(one).name for one in operands]
    for key in reversed(range(params["num_keys"])):  # TopK keeps the order of equal values
        length = [out.shape[axis]]
        order = graph.node("TopK", columns[key], length, outputs=2, axis=axis + 1, largest=0)[1]
        columns = [graph.node("GatherElements", one, order, axis=axis + 1) for one in columns]
    return columns


def _dot(graph: Graph, params: Params, out: Any, left: Value, right: Value) -> str:
    def matrices(x: Value, summed: Sequence[int], shared: Sequence[int], is_left: bool) -> Value:
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *shared)]
        groups = [shared] * bool(shared) + ([free, summed] if is_left else [summed, free])
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        x = graph.reshape(graph.transpose(x, [*itertools.chain(*groups)]), shape)
        return x if held_as(x.dtype) == held_as(out.dtype) else graph.cast(x, held_as(out.dtype))

    summed, shared = params["dimension_numbers"]
    sides = map(matrices, (left, right), summed, shared, (True, False))
    product = graph.node("Reshape", graph.node("MatMul", *sides), [0, *out.shape])
    return _in_range(graph, product, out.dtype)


def _convolve(graph: Graph, params: Params, out: Any, x: Value, kernel: Value) -> Value:
    if isinstance(kernel, Tensor) or params["batch_group_count"] != 1:
        raise UnsupportedError("it convolves with a kernel that depends on the input")
    x_order, kernel_order, out_order = params["dimension_numbers"]
    x, padding = graph.transpose(x, x_order), np.array(params["padding"])
    if padding.min() < 0 or max(params["lhs_dilation"]) > 1:  # as in a transposed convolution
        gaps = np.column_stack([padding, np.subtract(params["lhs_dilation"], 1)]).tolist()
        x = lower(
            graph, lambda x: lax.pad(x, x.dtype.type(0), [(0, 0, 0)] * 2 + [*map(tuple, gaps)]), x
        )
        padding = 0 * padding
    maps = graph.node(
        "Conv",
        graph.node("Reshape", x, [-1, *x.shape[1:]]),
        graph.transpose(kernel, kernel_order),
        strides=[int(stride) for stride in params["window_strides"]],
        dilations=[int(gap) for gap in params["rhs_dilation"]],
        pads=padding.T.ravel().tolist(),
        group=int(params["feature_group_count"]),
    )
    shape = tuple(out.shape[axis] for axis in out_order)
    result = Tensor(graph.node("Reshape", maps, [-1, *shape]), shape, out.dtype)
    return graph.transpose(result, np.argsort(out_order).tolist())


def _each(rule: Callable[..., Value], **kinds: object) -> dict[str, Callable[..., Value]]:
    return {name: functools.partial(rule, kind) for name, kind in kinds.items()}


_NAMED_ALIKE = (
    *("abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh"),
    *("div", "erf", "exp", "floor", "log", "max", "min", "mul", "neg", "sign", "sin", "sinh"),
    *("sqrt", "sub", "tan", "tanh"),
)
_RULES: dict[str, Callable[..., Value]] = {
    **_each(_elementwise, **{name: name.title() for name in _NAMED_ALIKE}),
    **_each(_elementwise, **{name: f"Bitwise{name.title()}" for name in ("and", "or", "xor")}),
    **_each(_elementwise, add_any="Add", logistic="Sigmoid", pow="Pow", rem="Mod"),
    **_each(_elementwise, eq="Equal", ge="GreaterOrEqual", le="LessOrEqual"),
    **_each(_elementwise, gt="Greater", lt="Less"),
    **_each(_reduce, reduce_sum="ReduceSum", reduce_prod="ReduceProd"),
    **_each(_reduce, reduce_max="ReduceMax", reduce_or="ReduceMax"),
    **_each(_reduce, reduce_min="ReduceMin", reduce_and="ReduceMin"),
    **_each(_shift, shift_left="left", shift_right_logical="logical"),
    **_each(_shift, shift_right_arithmetic="arithmetic"),
    **_each(_extreme_index, argmax="ArgMax", argmin="ArgMin"),
    **_each(_scatter, scatter="none", **{f"scatter-{x}": x for x in ("add", "max", "min", "mul")}),
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "cumsum": _cumsum,
    "dot_general": _dot,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "round": _round,
    "select_n": _select,
    "slice": _slice,
    "sort": _sort,
    "squeeze": _reshape,
    "top_k": _top_k,
    "transpose": _transpose,
}


# A formula takes the primitive's parameters and its inputs, and computes it from simpler ones.


def _integer_power(params: Params, x: Array) -> Array:
    power = functools.reduce(lax.mul, [x] * abs(params["y"]), jnp.ones_like(x))
    return power if params["y"] >= 0 else 1 / power


def _split(params: Params, x: Array) -> list[Array]:
    ends = np.cumsum([0, *params["sizes"]]).tolist()
    return [lax.slice_in_dim(x, *span, axis=params["axis"]) for span in itertools.pairwise(ends)]


def _unstack(params: Params, x: Array) -> list[Array]:
    axis = params["axis"]
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _stack(params: Params, *parts: Array) -> Array:
    axis = params["axis"]
    return lax.concatenate([jnp.expand_dims(part, axis) for part in parts], axis)


def _tile(params: Params, x: Array) -> Array:
    for axis, count in enumerate(params["reps"]):
        x = lax.concatenate([x] * count, axis)
    return x


def _dynamic_slice(params: Params, x: Array, *starts: Array) -> Array:
    axes = tuple(range(x.ndim))
    numbers = lax.GatherDimensionNumbers(axes, (), axes)
    return lax.gather(x, jnp.stack(starts), numbers, params["slice_sizes"], mode="clip")


def _dynamic_update(params: Params, x: Array, update: Array, *starts: Array) -> Array:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)
    return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")


def _running(combine: Callable[..., Array], params: Params, x: Array) -> Array:
    return lax.associative_scan(combine, x, params["reverse"], params["axis"])


def _pool(combine: Callable[..., Array], params: Params, x: Array) -> Array:
    """A window is combined along one axis after the other, from shifted slices."""
    limits = jnp.finfo(x.dtype) if x.dtype.kind == "f" else jnp.iinfo(x.dtype)
    neutral = {lax.max: limits.min, lax.min: limits.max}.get(combine, 0)
    pads = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(x, x.dtype.type(neutral), [(*ends, gap - 1) for ends, gap in pads])
    windows = (params[name] for name in ("window_dimensions", "window_strides", "window_dilation"))
    for axis, (size, stride, gap) in enumerate(zip(*windows, strict=True)):
        starts, room = range(0, size * gap, gap), x.shape[axis] - (size - 1) * gap
        x = functools.reduce(
            combine, (lax.slice_in_dim(x, at, at + room, stride, axis) for at in starts)
        )
    return x


def _bits(params: Params, x: Array) -> Array:
    """A float32's bits by arithmetic, as its sign bit and the hash of an observation need them."""
    if x.dtype != np.float32 or params["new_dtype"] not in (np.int32, np.uint32):
        raise UnsupportedError(f"it reads the bits of a {x.dtype} as a {params['new_dtype']}")
    size, least = jnp.abs(x), jnp.float32([0, *2.0 ** np.arange(-126, 128), np.inf])  # by exponent
    guess = jnp.clip(jnp.floor(jnp.log2(size)) + 127, 0, 254).astype(jnp.int32)
    exponent = guess + (size >= least[guess + 1]) - (size < least[guess])
    fraction = jnp.where((size > 0) & (size < np.inf), size / least[exponent] - 1, 0)
    bits = exponent * 2**23 + (fraction * 2**23).astype(jnp.int32)
    return jnp.where((x < 0) | (1 / x < 0), bits + np.int32(-(2**31)), bits).astype(
        params["new_dtype"]
    )


def _arctan2(params: Params, y: Array, x: Array) -> Array:
    angle = jnp.arctan(y / jnp.where((x == 0) & (y == 0), 1, x))
    return angle + jnp.where(x < 0, jnp.where(y < 0, -np.pi, np.pi), 0)


_UNCHANGED = ("copy", "device_put", "name", "optimization_barrier", "stop_gradient")
_FORMULAS: dict[str, Callable[..., PyTree]] = {
    **dict.fromkeys(_UNCHANGED, lambda _, *inputs: inputs),
    **_each(_running, cummax=lax.max, cummin=lax.min, cumprod=lax.mul, cumlogsumexp=jnp.logaddexp),
    **_each(_pool, reduce_window_max=lax.max, reduce_window_min=lax.min, reduce_window_sum=lax.add),
    "atan2": _arctan2,
    "bitcast_convert_type": _bits,
    "clamp": lambda _, low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "erfc": lambda _, x: 1 - lax.erf(x),
    "exp2": lambda _, x: jnp.exp(x * math.log(2)),
    "expm1": lambda _, x: jnp.exp(x) - 1,
    "integer_pow": _integer_power,
    "is_finite": lambda _, x: jnp.abs(x) < np.inf,
    "log1p": lambda _, x: jnp.log(1 + x),
    "ne": lambda _, x, y: ~lax.eq(x, y),
    "not": lambda _, x: x ^ ~np.zeros((), x.dtype),
    "rsqrt": lambda _, x: 1 / jnp.sqrt(x),
    "split": _split,
    "square": lambda _, x: x * x,
    "stack": _stack,
    "tile": _tile,
    "unstack": _unstack,
}
