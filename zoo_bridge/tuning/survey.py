"""What a traced function does, as far as it decides which tuning pays.

The decisions rest on shapes alone and never on a clock: they change how floats round, and a
resumed run must round as the first one did.
"""

import math
from collections.abc import Iterable, Iterator

import jax.numpy as jnp

from zoo_bridge._compat import (
    AbstractRef,
    Jaxpr,
    JaxprEqn,
    Literal,
    Var,
    dce_jaxpr,
    jaxprs_in_params,
)
from zoo_bridge.tuning import axes
from zoo_bridge.tuning.lanes import shape_of

# Fewer copies fill no vector register.
_LANES = 8
# With less arithmetic than this for each result, laying arrays out anew costs more than it gains.
_LEAST_WORK = 6
# A robot's matrices have at most about this many columns, and a network's layers have more.
_SHORT_SUM = 32
# Our layout and XLA's are level at about this many small products for each other operation.
_MOST_SMALL_PRODUCTS = 0.55


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every operation, with those inside calls, loops and branches."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def live_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The operations that the compiler will keep. JAX's own pruning skips a `while`'s body."""
    for equation in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from live_equations(inner)


def needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Its own operations that have an effect or lead to a result."""
    read = set(map(id, jaxpr.outvars))
    kept = []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not read.isdisjoint(map(id, equation.outvars)):
            kept.append(equation)
            read.update(map(id, equation.invars))
    return kept[::-1]


def size_of(variable: Var | Literal) -> int:
    return math.prod(shape_of(variable))


def products_of(equation: JaxprEqn) -> int:
    """The multiplications of a matrix product or a convolution."""
    if equation.primitive.name == "conv_general_dilated":
        filters = equation.invars[1]
        channels = shape_of(filters)[equation.params["dimension_numbers"].rhs_spec[0]]
        return size_of(equation.outvars[0]) * size_of(filters) // channels
    if equation.primitive.name != "dot_general":
        return 0
    (summed, _), _ = equation.params["dimension_numbers"]
    left = shape_of(equation.invars[0])
    return size_of(equation.outvars[0]) * math.prod(left[axis] for axis in summed)


def is_matrix_algebra(found: Iterable[JaxprEqn]) -> bool:
    """Whether batches of small matrix products are much of the work, as in a many-jointed robot.

    XLA's own layout and libraries run those twice as fast as ours.
    """
    small = other = 0
    for equation in found:
        name, products = equation.primitive.name, products_of(equation)
        batched = name == "dot_general" and equation.params["dimension_numbers"][1][0]
        if batched and products <= _SHORT_SUM * size_of(equation.outvars[0]):
            small += products
        elif name in axes.ARITHMETIC:
            other += max(map(size_of, (*equation.invars, *equation.outvars)))
        else:
            other += products
    return small > _MOST_SMALL_PRODUCTS * other


def suits_lanes(jaxpr: Jaxpr, copies: int) -> bool:
    """Whether there is much arithmetic, and it is often on floats or mostly along short axes.

    That is physics and small boards. Large boards of integers fill the lanes by themselves.
    """
    if copies < _LANES or is_matrix_algebra(equations(jaxpr)):
        return False
    work = floats = short = 0
    for equation in equations(jaxpr):
        if any(isinstance(atom.aval, AbstractRef) for atom in equation.invars):
            return False  # a Ref cannot be transposed
        if equation.primitive.name not in axes.ARITHMETIC:
            continue
        largest = max((*equation.invars, *equation.outvars), key=size_of)
        if copies in (shape := shape_of(largest)):
            size = math.prod(shape)
            work += size
            floats += size * jnp.issubdtype(largest.aval.dtype, jnp.floating)  # type: ignore[attr-defined]
            short += size * (len(shape) == 1 or shape[-1] < _LANES)
    results = sum(map(size_of, jaxpr.outvars))
    return work >= _LEAST_WORK * results and (floats > 0.15 * work or short > 0.75 * work)
