"""Reads the pickles inside a saved state or model without running what they name.

Each class or function that a pickle names becomes an inert stand-in that notes its arguments.
Values are then built from the stand-ins by our own code, for the names that it knows.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self, cast

import jax.numpy as jnp
import numpy as np

from zoo_bridge.core.errors import StorageError


class Pickled:
    """An object as a pickle describes it: what is called with which `args`, and its `state`."""

    path: ClassVar[str]
    args: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *args: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.args = args
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state


# Takes a stand-in, and the function that builds any part of it.
Builder = Callable[[Pickled, Callable[[Any], Any]], Any]


class _NeedsCodeError(Exception):
    """The pickle names something that has no builder."""


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        path = f"{module}.{name}".replace("numpy.core.", "numpy._core.")  # as before NumPy 2
        return type("Pickled", (Pickled,), {"path": path})


def load(data: bytes, what: str, trust: bool, trusted: type[pickle.Unpickler]) -> Any:
    """The builtins and arrays in a pickle, or with `trust` whatever `trusted` makes of it.

    Raises:
        StorageError: The pickle is damaged, or needs `trust`. The message begins with `what`.
    """
    try:
        return load_inert(data)
    except Exception as error:
        if not trust:
            held = error if type(error) is _NeedsCodeError else "a pickle that is not plain data"
            raise StorageError(
                f"{what} holds {held}, and loading that could run any code. If you trust the "
                "state's source, call set_state(state, trust=True)."
            ) from None
    try:
        return trusted(io.BytesIO(data)).load()
    except Exception as error:  # the user's own objects can raise anything
        raise StorageError(f"{what} cannot be unpickled here: {error!r}.") from error


def load_inert(data: bytes, builders: Mapping[str, Builder] | None = None) -> Any:
    """Builtins, arrays and what `builders` know. Another pickle may raise any error."""
    known = {**_ARRAYS, **(builders or {})}
    done: dict[int, Any] = {}  # a pickle may name one part many times

    def build(node: Any) -> Any:
        if id(node) not in done:
            done[id(node)] = node, convert(node)
        return done[id(node)][1]

    def convert(node: Any) -> Any:
        if isinstance(node, dict):
            return {build(key): build(value) for key, value in node.items()}
        if isinstance(node, list | tuple | set | frozenset):
            return type(node)(map(build, node))
        if isinstance(node, Pickled) and type(node).path in known:
            return known[type(node).path](node, build)
        if isinstance(node, Pickled | type):
            raise _NeedsCodeError(f"a pickle of {cast(Pickled, node).path[:100]!r}")
        return node

    return build(_InertUnpickler(io.BytesIO(data)).load())


def _dtype(node: Pickled, _: object) -> np.dtype:
    dtype = np.dtype(str(node.args[0])).newbyteorder(node.state[1])
    if dtype.kind not in "biufcSU":
        raise _NeedsCodeError("a pickled array of objects")
    return dtype


def _from_bytes(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if not isinstance(dtype, np.dtype):
        raise TypeError(dtype)
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy()


def _array(node: Pickled, build: Callable[[Any], Any]) -> np.ndarray:
    _, shape, dtype, by_column, data = build(node.state)
    return _from_bytes(data, dtype, shape, "F" if by_column else "C")


def _scalar(node: Pickled, build: Callable[[Any], Any]) -> Any:
    dtype, data = build(node.args)
    return _from_bytes(data, dtype, (), "C")[()]


def _jax_array(node: Pickled, build: Callable[[Any], Any]) -> Any:
    *_, state, aval = node.args
    node.state = state
    array = _array(node, build)
    return jnp.asarray(array.item() if aval.get("weak_type") and not array.ndim else array)


_ARRAYS: dict[str, Builder] = {
    "numpy.dtype": _dtype,
    "numpy._core.multiarray._reconstruct": _array,
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": lambda node, build: _from_bytes(*build(node.args)),
    "jax._src.array._reconstruct_array": _jax_array,
}
