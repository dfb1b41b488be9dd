"""Arrays that are stored with the axis of copies last, and operations on them.

XLA's CPU code is vectorized along the last axis only. Under `vmap` that is a game's own axis of
two coordinates or three agents, and the processor's lanes stay empty.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from zoo_bridge._compat import JaxprEqn, Literal, Var

Order = tuple[int, ...]
T = TypeVar("T")


def shape_of(variable: Var | Literal) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def order_of(shape: Sequence[int], copies: int | None) -> Order:
    """The axes in the order of storage, with the first one of size `copies` last.

    Another axis may happen to have that size. That costs only speed, since any order is correct.
    """
    axes = tuple(range(len(shape)))
    if copies is None or copies not in shape:
        return axes
    lanes = list(shape).index(copies)
    return (*axes[:lanes], *axes[lanes + 1 :], lanes)


def arranged(by_axis: Sequence[T], order: Order) -> tuple[T, ...]:
    """One entry for each axis, such as a shape, in the order of storage."""
    return tuple(by_axis[axis] for axis in order)


def places(axes: Iterable[int], order: Order) -> Order:
    """Where `axes` are stored."""
    return tuple(order.index(axis) for axis in axes)


def without(order: Order, axes: Sequence[int]) -> Order:
    """The order of an array that has lost `axes`."""
    kept = [axis for axis in order if axis not in axes]
    return places(kept, tuple(sorted(kept)))


@dataclasses.dataclass(frozen=True, eq=False)
class StoredArray:
    """A value as `transpose(value, order)`. Axes are always named as the value has them."""

    stored: Array
    order: Order
    uniform: frozenset[int] = frozenset()  # axes along which the value is known not to change

    @classmethod
    def of(cls, value: Array) -> "StoredArray":
        return cls(value, tuple(range(len(getattr(value, "shape", ())))))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape[self.order.index(axis)] for axis in sorted(self.order))

    @property
    def value(self) -> Array:
        return self.at(tuple(sorted(self.order)))

    def at(self, order: Order) -> Array:
        """The value stored in another order. A scalar fits any."""
        if not self.order or order == self.order:
            return self.stored
        return jnp.transpose(self.stored, places(order, self.order))

    def in_lanes(self, copies: int | None) -> "StoredArray":
        order = order_of(self.shape, copies)
        return self if order == self.order else StoredArray(self.at(order), order, self.uniform)

    def broadcast(self, shape: Sequence[int], axes: Sequence[int], order: Order) -> "StoredArray":
        """`lax.broadcast_in_dim(value, shape, axes)`."""
        kept = [axis for axis in order if axis in axes]
        source = self.at(places(kept, tuple(axes)))
        stored = lax.broadcast_in_dim(source, arranged(shape, order), places(kept, order))
        return StoredArray(stored, order, frozenset(order) - {axes[axis] for axis in self.varying})

    @property
    def varying(self) -> set[int]:
        return {axis for axis, size in enumerate(self.shape) if size > 1} - self.uniform


def bind(equation: JaxprEqn, operands: Sequence[Array], **changes: object) -> list[Array]:
    """The results of a traced operation for these operands, with some parameters changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return results if primitive.multiple_results else [results]


class Operation(NamedTuple):
    equation: JaxprEqn
    operands: Sequence[StoredArray]
    copies: int | None

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return shape_of(self.equation.outvars[0])

    @property
    def order(self) -> Order:
        """How the first result is to be stored."""
        return order_of(self.shape, self.copies)

    def run(
        self, operands: Sequence[Array], order: Order | None, **changes: object
    ) -> list[StoredArray]:
        """JAX's own operation on stored operands, whose results then have that `order`."""
        return [
            StoredArray.of(result) if order is None else StoredArray(result, order)
            for result in bind(self.equation, operands, **changes)
        ]

    def unchanged(self) -> list[StoredArray]:
        """Run the operation as it was traced. This is the rule for those without a faster one."""
        return self.run([operand.value for operand in self.operands], None)


Rule = Callable[[Operation], list[StoredArray]]
