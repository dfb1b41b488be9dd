"""One operation of a traced function, with its operands as they are stored."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from zoo_bridge._compat import JaxprEqn
from zoo_bridge.tuning.lanes import Order, StoredArray, order_of, shape_of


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
