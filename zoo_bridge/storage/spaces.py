"""Gymnasium spaces as JSON."""

import math
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from zoo_bridge.core.spaces import map_space
from zoo_bridge.storage.records import Record

MAX_SPACE_SIZE = 2**24
_DType = Literal[
    "bool", "float16", "float32", "float64",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class _SpaceRecord(Record):
    key: Any = None  # its name, if it is a part of a Dict

    def size(self) -> int:
        """How many values `build` makes that the file does not list one by one."""
        return 0


class _BoxRecord(_SpaceRecord):
    type: Literal["Box"]
    shape: list
    low: Any
    high: Any
    dtype: _DType

    def size(self) -> int:
        return math.prod(_shape(self.shape))

    def build(self) -> Space:
        dtype = np.dtype(self.dtype)
        return Box(self._bound(self.low), self._bound(self.high), _shape(self.shape), dtype.type)

    def _bound(self, values: object) -> np.ndarray:
        """From one value or a flat list, with "inf" for infinity."""
        with np.errstate(over="raise"):
            floating = self.dtype.startswith("float")
            array = np.array(values, self.dtype) if floating else _whole(values, self.dtype)
        shape = _shape(self.shape)
        return array.reshape(shape) if array.ndim else np.full(shape, array)


class _DiscreteRecord(_SpaceRecord):
    type: Literal["Discrete"]
    n: int
    start: int = 0
    dtype: _DType

    def build(self) -> Space:
        # Early releases of Gymnasium 1.2 have no dtype for Discrete.
        options: dict[str, Any] = {} if self.dtype == "int64" else {"dtype": self.dtype}
        return Discrete(self.n, start=self.start, **options)


class _MultiDiscreteRecord(_SpaceRecord):
    type: Literal["MultiDiscrete"]
    nvec: list
    start: list
    dtype: _DType

    def build(self) -> Space:
        sizes, start = _whole(self.nvec, self.dtype), _whole(self.start, self.dtype)
        return MultiDiscrete(sizes, self.dtype, start=start)


class _MultiBinaryRecord(_SpaceRecord):
    type: Literal["MultiBinary"]
    n: Any

    def size(self) -> int:
        return math.prod(_shape(self.n))

    def build(self) -> Space:
        shape = _shape(self.n)
        return MultiBinary(shape if isinstance(self.n, list) else shape[0])


class _ContainerRecord(_SpaceRecord):
    type: Literal["Dict", "Tuple"]
    spaces: "list[SpaceRecord]"

    def size(self) -> int:
        return sum(part.size() for part in self.spaces)

    def build(self) -> Space:
        if any((part.key is None) == (self.type == "Dict") for part in self.spaces):
            raise ValueError("each part of a Dict must have a 'key', and no part of a Tuple")
        if self.type == "Dict":
            return Dict([(part.key, part.build()) for part in self.spaces])
        return Tuple([part.build() for part in self.spaces])


SpaceRecord = Annotated[
    _BoxRecord | _DiscreteRecord | _MultiDiscreteRecord | _MultiBinaryRecord | _ContainerRecord,
    pydantic.Field(discriminator="type"),
]


def _build(record: SpaceRecord) -> Space:
    try:
        if record.key is not None:
            raise ValueError("only a part of a Dict has a 'key'")
        if record.size() > MAX_SPACE_SIZE:
            raise ValueError(f"it has more values than the limit of {MAX_SPACE_SIZE:,}")
        return record.build()
    except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"it is not a valid space: {str(error)[:200]}") from error


_Built = Annotated[SpaceRecord, pydantic.AfterValidator(_build)]
# The type of a record's field that holds what `space_to_json` gives.
StoredSpace = Annotated[Space, pydantic.GetPydanticSchema(lambda _, schema_of: schema_of(_Built))]


def space_to_json(space: Space) -> dict[str, Any]:
    """A description from which a `StoredSpace` makes an equal space, in the same key order."""
    if isinstance(space, Dict):
        parts = [{"key": key, **space_to_json(part)} for key, part in space.spaces.items()]
        return {"type": "Dict", "spaces": parts}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [space_to_json(part) for part in space.spaces]}
    return map_space(_array_space_to_json, space)


def _array_space_to_json(space: Box | Discrete | MultiBinary | MultiDiscrete) -> dict[str, Any]:
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    if isinstance(space, Discrete):
        fields = {"type": "Discrete", "n": space.n, "start": space.start}
    elif isinstance(space, MultiDiscrete):
        fields = {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    else:
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        fields = {"type": "Box", "shape": space.shape, **bounds}
    return fields | {"dtype": str(space.dtype)}


def _bound_to_json(bound: np.ndarray) -> object:
    uniform = bound.size and (bound == bound.flat[0]).all()
    values = (bound.ravel()[:1] if uniform else bound.ravel()).tolist()
    values = [value if math.isfinite(value) else str(value) for value in values]
    return values[0] if uniform else values


def _shape(sizes: object) -> tuple[int, ...]:
    shape = tuple(_whole(sizes, "int64").reshape(-1).tolist())
    if len(shape) > 64 or min(shape, default=0) < 0:
        raise ValueError("its shape is impossible")
    return shape


def _whole(values: Any, dtype: str) -> np.ndarray:
    array = np.array(values, dtype)
    if not np.array_equal(array, values):
        raise ValueError(f"{values} are not values of {dtype}")
    return array
