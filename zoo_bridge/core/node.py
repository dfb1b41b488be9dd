"""The pytree behaviour that environments and policies share."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar

import jax
import numpy as np

PyTree = Any
T = TypeVar("T")
ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)  # for code that serves both NumPy and JAX


def is_key(leaf: object) -> bool:
    """Whether `leaf` is a typed random key, or the shape and dtype of one."""
    if not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return False
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


# For the package's named tuples that a saved state holds, the key of each field in it.
STORED_KEYS: dict[type, tuple[str, ...]] = {}


def stored_as(*keys: str) -> Callable[[type[T]], type[T]]:
    """Fix the keys under which a named tuple is saved, so that its fields can be renamed."""

    def register(record: type[T]) -> type[T]:
        STORED_KEYS[record] = keys
        return record

    return register


class _Static:
    """A node's attributes that are not traced. Nodes with equal ones share compiled code."""

    def __init__(self, attributes: dict[str, object]) -> None:
        self.attributes = attributes

    def __hash__(self) -> int:
        return hash(frozenset(self.attributes))

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, _Static) or self.attributes.keys() != other.attributes.keys():
            return False
        return all(_same(value, other.attributes[name]) for name, value in self.attributes.items())


def _same(left: object, right: object) -> bool:
    if left is right:
        return True
    try:
        return type(left) is type(right) and (left == right) is True
    except (TypeError, ValueError):  # containers of arrays have no plain equality
        return False


class HostOnly(Generic[T]):
    """An attribute that compiled code never reads, so that a new value compiles nothing."""

    def __init__(self, value: T) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostOnly)

    def __hash__(self) -> int:
        return 0


class Node:
    """An immutable object that can be an argument of a jitted function.

    The attributes named in `data_fields`, in this class and its bases, are traced: they can take
    new values without a recompile. All others are compiled in.
    """

    data_fields: ClassVar[tuple[str, ...]] = ()
    _traced: ClassVar[tuple[str, ...]] = ()
    # For a private attribute among them, the key under which a saved state holds it.
    _stored_keys: ClassVar[Mapping[str, str]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        declared = (vars(base).get("data_fields", ()) for base in reversed(cls.__mro__))
        cls._traced = tuple(dict.fromkeys(name for names in declared for name in names))
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    def replace(self, **changes: object) -> Self:
        """A copy with some attributes changed."""
        data, static = self._flatten()
        clone = self._unflatten(static, data)
        vars(clone).update(changes)
        if not changes.keys() <= set(self._traced):
            del vars(clone)["_static"]
        return clone

    @property
    def _identity(self) -> _Static:
        """An object that this node shares only with copies that differ in traced attributes."""
        return self._flatten()[1]

    def _flatten(self) -> tuple[list[PyTree], _Static]:
        attributes = vars(self)
        # Kept, so that a cached property which fills in later does not look like another node.
        if "_static" not in attributes:
            attributes["_static"] = _Static(
                {name: value for name, value in attributes.items() if name not in self._traced}
            )
        return [getattr(self, name) for name in self._traced], attributes["_static"]

    @classmethod
    def _unflatten(cls, static: _Static, data: Iterable[PyTree]) -> Self:
        node = object.__new__(cls)
        vars(node).update(static.attributes, _static=static)
        vars(node).update(zip(cls._traced, data, strict=True))
        return node

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self._traced:
            vars(self).pop("_static", None)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_static"}
