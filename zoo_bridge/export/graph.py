"""An ONNX graph under construction, in which every computed value has a batch axis."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

OPSET = 18
_IR_VERSION = 8  # the oldest that has this opset, so that old runtimes read the file

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    """A value that depends on the inputs. In the graph it is `[batch, *shape]`.

    Runtimes have few operations for bools and narrow types, so the graph holds floats as float32
    and all else as int64. `dtype` is the one that JAX has.
    """

    name: str
    shape: Shape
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
