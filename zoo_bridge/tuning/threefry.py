"""JAX's default random numbers, bit for bit, as straight code.

On the CPU, JAX runs the cipher as a loop of some fifty small kernels. Written out, it is one, which
runs and compiles several times faster. The cipher is Threefry-2x32-20 (Salmon et al., 2011).
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from zoo_bridge.tuning.lanes import Operation, Order, Rule, StoredArray

_IMPL = "threefry2x32"
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
# Later releases of JAX have more parameters. With other values than these, its own code runs.
_USUAL = {"bit_width": 32, "num_streams": 1, "out_sharding": None}


@jax.jit
def _threefry(first: Array, second: Array, counter: Array) -> tuple[Array, Array]:
    """The block `(0, counter)` under the key `(first, second)`."""
    schedule = first, second, first ^ second ^ _PARITY
    left, right = first, counter + second
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = left ^ (right << np.uint32(rotation) | right >> np.uint32(32 - rotation))
        left += schedule[group % 3]
        right += schedule[(group + 1) % 3] + np.uint32(group)
    return left, right


def _blocks(op: Operation, counter: StoredArray) -> tuple[Array, Array]:
    """Both words of a block for each entry of the result, stored as the result is."""
    words = jax.random.key_data(op.operands[0].stored)
    keys = (
        StoredArray(words[..., 0], op.operands[0].order),
        StoredArray(words[..., 1], op.operands[0].order),
    )
    rank, count = len(op.shape), len(counter.order)
    return _threefry(
        *(word.broadcast(op.shape, range(len(word.order)), op.order).stored for word in keys),
        counter.broadcast(op.shape, range(rank - count, rank), op.order).stored,
    )


def _counted(op: Operation) -> tuple[Array, Array]:
    shape = op.params["shape"]
    return _blocks(op, StoredArray.of(lax.iota(np.uint32, math.prod(shape)).reshape(shape)))


def _as_keys(words: tuple[Array, Array], order: Order) -> StoredArray:
    return StoredArray(jax.random.wrap_key_data(jnp.stack(words, axis=-1), impl=_IMPL), order)


def _split(op: Operation) -> StoredArray:
    return _as_keys(_counted(op), op.order)


def _fold_in(op: Operation) -> StoredArray:
    data = op.operands[1]
    return _as_keys(
        _blocks(op, StoredArray(jnp.asarray(data.stored, np.uint32), data.order)), op.order
    )


def _bits(op: Operation) -> StoredArray:
    left, right = _counted(op)
    return StoredArray(left ^ right, op.order)


def _where_usual(draw: Callable[[Operation], StoredArray]) -> Rule:
    def rule(op: Operation) -> list[StoredArray]:
        settings = {name: value for name, value in op.params.items() if name != "shape"}
        usual = (
            jax.random.key_impl(op.operands[0].stored) == _IMPL
            and jax.threefry_partitionable.value
            and all(name in _USUAL and _USUAL[name] == value for name, value in settings.items())
            and math.prod(op.shape) < 2**32
        )
        return [draw(op)] if usual else op.unchanged()

    return rule


RULES: dict[str, Rule] = {
    "random_split": _where_usual(_split),
    "random_fold_in": _where_usual(_fold_in),
    "random_bits": _where_usual(_bits),
}
