"""Many small arrays as few. A call costs per array and not per byte, and so does compiling."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.node import ArrayT

# A larger array costs more to copy into the buffer than to pass by itself.
_MOST_ELEMENTS = 2048


class _Block(NamedTuple):
    """The small leaves of one dtype, one after the other, so that they are handled together."""

    dtype: np.dtype
    span: slice  # in the words
    places: list[tuple[int, slice, tuple[int, ...]]]  # a leaf's index, its rows and their shape


def _fits_a_word(leaf: jax.ShapeDtypeStruct) -> bool:
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):
        return False
    dtype = np.dtype(leaf.dtype)
    return dtype == np.float32 or (dtype.kind in "biu" and dtype.itemsize <= 4)


class Packing:
    """Converts trees shaped like `template` to lists of buffers and back.

    The first buffer holds all small leaves as 32-bit words; the others are the remaining leaves.

    Args:
        template: The shapes and dtypes.
        joined: Whether there are any small leaves. Those that are spread over devices are not.
        copies: The length of every leaf's leading axis, for blocks that have a column for each
            copy. A tuned step computes in that order, and so need not transpose.
    """

    def __init__(self, template: PyTree, joined: bool = True, copies: int | None = None) -> None:
        self.template, self._copies = template, copies
        self._structure: Any
        self._leaves, self._structure = jax.tree.flatten(template)
        small: dict[np.dtype, list[int]] = {}
        self._loose: list[int] = []
        for index, leaf in enumerate(self._leaves):
            if joined and math.prod(leaf.shape) <= _MOST_ELEMENTS and _fits_a_word(leaf):
                small.setdefault(np.dtype(leaf.dtype), []).append(index)
            else:
                self._loose.append(index)
        self._blocks: list[_Block] = []
        self._words = 0
        for dtype, indices in small.items():
            places, end = [], 0
            for index in indices:
                shape = self._leaves[index].shape[1 if copies else 0 :]
                places.append((index, slice(end, end := end + math.prod(shape)), shape))
            span = slice(self._words, self._words + end * (copies or 1))
            self._blocks.append(_Block(dtype, span, places))
            self._words = span.stop
        # The actions of a single game with discrete ones, say.
        self._only_integers = joined and all(
            leaf.shape == () and leaf.dtype == np.int32 for leaf in self._leaves
        )
        words = jax.ShapeDtypeStruct((self._words,), np.int32)
        self.shapes = [words, *(self._leaves[index] for index in self._loose)]

    def fits(self, other: "Packing") -> bool:
        """Whether both have the same buffers."""
        return (self._structure, self._leaves) == (other._structure, other._leaves)

    def to_blocks(self, tree: PyTree) -> tuple[list[Array], list[Array]]:
        """A block for each dtype, and the remaining leaves. Any number of copies will do."""
        leaves = self._structure.flatten_up_to(tree)
        blocks = [
            jnp.concatenate([self._rows(leaves[index]) for index, _, _ in places], dtype=dtype)
            for dtype, _, places in self._blocks
        ]
        # The cast drops weak types, which would compile the next call again.
        return blocks, [leaves[index].astype(self._leaves[index].dtype) for index in self._loose]

    def from_blocks(self, blocks: Sequence[ArrayT], loose: Sequence[Array | np.ndarray]) -> PyTree:
        leaves: list[Array | np.ndarray | None] = [None] * len(self._leaves)
        for block, (_, _, places) in zip(blocks, self._blocks, strict=True):
            for index, rows, shape in places:
                if self._copies:
                    by_column = block[rows].reshape(*shape, block.shape[1])
                    leaves[index] = by_column.transpose(len(shape), *range(len(shape)))
                else:
                    leaves[index] = block[rows] if len(shape) == 1 else block[rows].reshape(shape)
        for index, leaf in zip(self._loose, loose, strict=True):
            leaves[index] = leaf
        return self._structure.unflatten(leaves)

    def pack(self, tree: PyTree) -> list[Array]:
        blocks, loose = self.to_blocks(tree)
        words = [
            block.view(np.int32) if block.dtype.itemsize == 4 else block.astype(np.int32)
            for block in map(jnp.ravel, blocks)
        ]
        return [jnp.concatenate([jnp.zeros(0, jnp.int32), *words]), *loose]

    def pack_on_host(self, tree: PyTree) -> list[np.ndarray]:
        leaves = self._structure.flatten_up_to(tree)
        if self._only_integers:
            return [np.array(leaves, np.int32)]
        words = np.empty(self._words, np.int32)
        for dtype, span, places in self._blocks:
            block = self._shaped(words[span].view(dtype) if dtype.itemsize == 4 else words[span])
            for index, rows, _ in places:
                block[rows] = self._rows(np.asarray(leaves[index]))
        return [words, *[leaves[index] for index in self._loose]]

    def unpack(self, buffers: Sequence[Array | np.ndarray]) -> PyTree:
        """The tree, from JAX buffers, or as views into NumPy ones."""
        words: Any = buffers[0]
        blocks = []
        for dtype, span, _ in self._blocks:
            block = words[span].view(dtype) if dtype.itemsize == 4 else words[span].astype(dtype)
            blocks.append(self._shaped(block) if self._copies else block)
        return self.from_blocks(blocks, buffers[1:])

    def fetch(self, buffers: Sequence[Array]) -> PyTree:
        """The tree as NumPy arrays that the caller may keep and change. Not for `copies`.

        This is `unpack` with as few calls as can be, since each step of an adapter makes them.
        """
        words, *leaves = map(np.ndarray.copy, map(np.asarray, buffers))
        cuts, reshapes, in_order = self._fetching
        for dtype, span, convert, cut in cuts:
            block = words[span] if convert is None else convert(words[span], dtype)
            leaves += cut(block) if cut else (block,)
        for index, shape in reshapes:
            leaves[index] = leaves[index].reshape(shape)
        return self._structure.unflatten(map(leaves.__getitem__, in_order))

    @functools.cached_property
    def _fetching(self) -> tuple[list[Any], list[Any], list[int]]:
        """How to cut each block, which parts to reshape, and how to sort them into the tree."""
        cuts, order = [], list(self._loose)
        for dtype, span, places in self._blocks:
            convert = np.ndarray.view if dtype.itemsize == 4 else np.ndarray.astype
            cut = operator.itemgetter(*(rows for _, rows, _ in places)) if places[1:] else None
            cuts.append((dtype, span, None if dtype == np.int32 else convert, cut))
            order += [index for index, _, _ in places]
        shapes = [(at, self._leaves[index].shape) for at, index in enumerate(order)]
        reshapes = [(at, shape) for at, shape in shapes[len(self._loose) :] if len(shape) != 1]
        return cuts, reshapes, np.argsort(order).tolist()

    def view(self, buffers: Sequence[Array]) -> PyTree:
        """The tree as NumPy arrays that may share the buffers' memory."""
        return self.unpack([np.asarray(buffer) for buffer in buffers])

    def _rows(self, leaf: ArrayT) -> ArrayT:
        if not self._copies:
            return leaf.ravel()
        by_column = leaf.transpose(*range(1, leaf.ndim), 0)
        return by_column.reshape(math.prod(leaf.shape[1:]), len(leaf))

    def _shaped(self, block: ArrayT) -> ArrayT:
        return block.reshape(len(block) // self._copies, self._copies) if self._copies else block
