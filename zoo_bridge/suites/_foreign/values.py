"""A foreign game's records, dtypes and spaces, as the trees and spaces of an `Env`.

A record is a named tuple, a dataclass, a dict or the like. A template is a tree of shapes and
dtypes, as `jax.eval_shape` gives.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jax import Array, ShapeDtypeStruct
from jax.tree_util import KeyPath
from numpy.typing import ArrayLike

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError
from zoo_bridge.core.node import is_key
from zoo_bridge.core.spaces import bounds

_MOST_SPACE_ELEMENTS = 2**26
_MOST_STATE_ELEMENTS = 2**28


def is_number(value: Any) -> bool:
    """Whether `value` is a number or an array of numbers. A typed PRNG key is neither."""
    if not (hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple)):
        return isinstance(value, Number)
    return any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.number, jnp.bool_))


def fields_of(value: object) -> dict[Any, Any] | None:
    """The parts of a record by name, or of a sequence by index. None for anything else."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    parts, _ = jax.tree.flatten_with_path(value, is_leaf=lambda node: node is not value)
    return {jax.tree_util.keystr(path, simple=True): part for path, part in parts if path} or None


def is_sequence(value: object) -> bool:
    """Whether `value` is a list or a tuple whose parts have no names."""
    return isinstance(value, tuple | list) and not hasattr(value, "_fields")


def row(tree: PyTree, index: int) -> PyTree:
    """One agent's part of arrays that have a row for each."""
    return jax.tree.map(lambda rows: rows[index], tree)


def as_member(declared: Space | None, value: Any, by_name: bool = False) -> PyTree:
    """The numbers in `value`, as the dicts and tuples that lie in a Gymnasium space.

    A record takes the form that is `declared`. Where none is, it becomes a dict, except that a
    named tuple stays a tuple unless `by_name` is set.
    """
    fields = fields_of(value)
    if fields is None:
        # NumPy, and so Gymnasium, has no bfloat16.
        exotic = is_number(value) and np.dtype(getattr(value, "dtype", float)).kind == "V"
        return value.astype(np.float32) if exotic else value
    fields = _without_text(fields)
    if isinstance(value, tuple | list):
        positional = is_sequence(value) or not (by_name or isinstance(declared, Dict))
    else:
        positional = isinstance(declared, Tuple) and dataclasses.is_dataclass(value)
    if positional:
        listed = dict(enumerate(declared.spaces)) if isinstance(declared, Tuple) else {}
        parts = enumerate(fields.values())
        return tuple(as_member(listed.get(index), part, by_name) for index, part in parts)
    named = declared.spaces if isinstance(declared, Dict) else {}
    return {name: as_member(named.get(name), part, by_name) for name, part in fields.items()}


def as_info(info: object) -> dict[str, PyTree]:
    """The numbers in an info of any layout, as a dict with strings for keys."""

    def entry(value: object) -> PyTree:
        if is_number(value):
            return as_member(None, value)
        parts = as_info(value)
        return tuple(parts.values()) if is_sequence(value) else parts

    fields = {"info": info} if is_number(info) else fields_of(info) or {}
    return {str(name): entry(value) for name, value in _without_text(fields).items()}


def _without_text(fields: dict[Any, Any]) -> dict[Any, Any]:
    """Without the strings, Nones and other objects that compiled code cannot return."""
    return {
        name: part
        for name, part in fields.items()
        if is_number(part) or fields_of(part) is not None
    }


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Record:
    """Stands in for a dataclass that JAX does not know. Registering that would be global."""

    kind: type = dataclasses.field(metadata={"static": True})
    fields: dict[str, PyTree]


def as_tree(state: object) -> PyTree:
    """A game's state as a pytree, also where it holds plain dataclasses."""

    def known(leaf: object) -> PyTree:
        plain = dataclasses.is_dataclass(leaf)
        return _Record(type(leaf), as_tree(fields_of(leaf))) if plain else leaf

    return jax.tree.map(known, state)


def from_tree(tree: PyTree) -> Any:
    """The inverse of `as_tree`. It is a copy, which a game may write into."""

    def restored(leaf: object) -> object:
        if not isinstance(leaf, _Record):
            return leaf
        record: object = object.__new__(leaf.kind)
        for name, part in from_tree(leaf.fields).items():
            object.__setattr__(record, name, part)
        return record

    return jax.tree.map(restored, tree, is_leaf=lambda node: isinstance(node, _Record))


def box(low: ArrayLike, high: ArrayLike, shape: tuple[int, ...], dtype: Any) -> Box:
    """A `Box` of any dtype. Bounds broadcast to `shape` and are cut to what the dtype can hold."""
    if math.prod(shape) > _MOST_SPACE_ELEMENTS:
        raise InvalidArgumentError(
            f"A space of shape {shape} is too large: the limit is {_MOST_SPACE_ELEMENTS:,} "
            "numbers. Choose smaller options."
        )
    dtype = np.dtype(np.float32 if np.dtype(dtype).kind == "V" else dtype)  # such as bfloat16
    low, high = (np.broadcast_to(np.asarray(side, np.float64), shape) for side in (low, high))
    if dtype.kind in "biu":
        least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        # The greatest 64-bit integers round up as floats, and would overflow on the way back.
        most = min(most, 2**62)
        low, high = np.clip(np.floor(low), least, most), np.clip(np.ceil(high), least, most)
    return Box(np.array(low, dtype), np.array(high, dtype), shape, dtype.type)


def to_gymnasium(space: Any) -> Space:
    """The Gymnasium space for a Box, Discrete, MultiDiscrete, Dict or Tuple of any package."""
    if isinstance(space, Space):
        return space
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return Dict({key: to_gymnasium(part) for key, part in parts.items()})
    if isinstance(parts, tuple | list):
        return Tuple(to_gymnasium(part) for part in parts)
    if hasattr(space, "low") and hasattr(space, "high"):
        shape = getattr(space, "shape", None)
        if shape is None:
            shape = np.broadcast_shapes(np.shape(space.low), np.shape(space.high))
        shape = tuple(int(size) for size in np.atleast_1d(shape))
        return box(space.low, space.high, shape, getattr(space, "dtype", np.float32))
    for name in ("nvec", "num_categories"):
        if np.ndim(getattr(space, name, 0)):
            return MultiDiscrete(np.asarray(getattr(space, name)))
    if hasattr(space, "n"):
        return Discrete(int(space.n))
    raise UnsupportedError(
        f"{space!r} is not a space that can be converted. Declare a Gymnasium space, or an object "
        "with `low` and `high`, with `n`, with `nvec` or with `spaces`."
    )


def fitted_space(declared: Space | None, emitted: PyTree) -> Space:
    """`declared` with the tree, shapes and dtypes of `emitted`, a result of `jax.eval_shape`.

    Bounds are kept where they still apply. What was not declared (None) is unbounded.
    """
    if isinstance(emitted, Mapping):
        named = declared.spaces if isinstance(declared, Dict) else {}
        return Dict({key: fitted_space(named.get(key), emitted[key]) for key in sorted(emitted)})
    if isinstance(emitted, tuple | list):
        listed = dict(enumerate(declared.spaces)) if isinstance(declared, Tuple) else {}
        return Tuple(fitted_space(listed.get(index), part) for index, part in enumerate(emitted))
    shape, dtype = tuple(emitted.shape), np.dtype(emitted.dtype)
    if declared is None or isinstance(declared, Dict | Tuple):
        return box(-np.inf, np.inf, shape, dtype)
    counts = isinstance(declared, Discrete | MultiDiscrete | MultiBinary)
    if counts and declared.shape == shape and dtype.kind in "iu":
        return declared
    low, high = bounds(declared)
    if low.shape != shape:
        low, high = low.min(), high.max()
    return box(low, high, shape, dtype)


def templates(
    game: str,
    first: tuple[PyTree, PyTree],
    step: Callable[[PyTree], tuple[PyTree, ...]],
    follow_reset: bool = False,
) -> tuple[PyTree, PyTree, Any]:
    """Templates of the observation and the state that hold what `reset` and any `step` return.

    Args:
        game: The game's name, for messages.
        first: The templates of the observation and the state from `reset`.
        step: From a state to the next observation, the next state and any other results. The
            template of all these is returned too.
        follow_reset: Where either dtype will do, take that of `reset` and not that of `step`.
    """
    before = first
    require_small_state(game, before[1])
    while True:
        played = jax.eval_shape(step, before[1])
        _require_same_tree(game, before, played[:2])
        after = widened(before, played[:2]) if follow_reset else widened(played[:2], before)
        # A field that turns into a float can make one of another field in the next step.
        pairs = zip(jax.tree.leaves(before[1]), jax.tree.leaves(after[1]), strict=True)
        if all(old.dtype == new.dtype for old, new in pairs):
            return after[0], after[1], played
        before, follow_reset = after, True  # dtypes only widen from here on, so the loop ends


def require_small_state(game: str, state: PyTree) -> None:
    """Refuse a state that is too large for memory before anything allocates it."""
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(state))
    if size > _MOST_STATE_ELEMENTS:
        raise InvalidArgumentError(
            f"One state of {game} would hold {size:,} numbers, and the limit is "
            f"{_MOST_STATE_ELEMENTS:,}. Choose smaller options."
        )


def widened(usual: PyTree, other: PyTree) -> PyTree:
    """The template `usual`, with wider dtypes where those cannot hold the values of `other`."""
    others = dict(jax.tree.leaves_with_path(other))

    def widen(path: KeyPath, leaf: ShapeDtypeStruct) -> ShapeDtypeStruct:
        rival = others.get(path, leaf)
        if is_key(leaf) or is_key(rival):
            return leaf
        # With x64, games mix 32 and 64 bits without meaning to, so those count as one width.
        narrow = leaf.dtype.itemsize < 4 and _rank(rival) >= _rank(leaf)
        if _rank(rival) > _rank(leaf) or narrow:
            return ShapeDtypeStruct(leaf.shape, _promoted(leaf.dtype, rival.dtype))
        return ShapeDtypeStruct(leaf.shape, leaf.dtype)

    return jax.tree.map_with_path(widen, usual)


def typed_like(template: PyTree, tree: PyTree) -> PyTree:
    """A copy of `tree` with the dtypes of `template`, none of them weak. No fraction is cut off."""
    return jax.tree.map_with_path(_cast, template, tree)


def info_like(template: Mapping[str, PyTree], info: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """The entries of `template`, from `info` or, where it has none of that shape, as zeros."""
    given = dict(jax.tree.leaves_with_path(dict(info)))

    def entry(path: KeyPath, model: ShapeDtypeStruct) -> Array:
        if path not in given or jnp.shape(given[path]) not in ((), model.shape):
            return jnp.zeros(model.shape, jax.dtypes.canonicalize_dtype(model.dtype))
        return jnp.broadcast_to(_cast(path, model, given[path]), model.shape)

    return jax.tree.map_with_path(entry, dict(template))


def _cast(path: KeyPath, model: ShapeDtypeStruct, leaf: Any) -> Array:
    array = jnp.asarray(leaf)
    if is_key(model) or is_key(array):
        return array
    if _rank(array) > _rank(model):
        raise IncompatibleError(
            f"The game returned {array.dtype} values{' in ' * bool(path)}"
            f"{jax.tree_util.keystr(path)} where it returned {model.dtype} when it was wrapped, "
            "and a cast would change them. Give them one dtype, or wrap the game again."
        )
    return array.astype(jax.dtypes.canonicalize_dtype(model.dtype))


def _require_same_tree(game: str, from_reset: PyTree, from_step: PyTree) -> None:
    for what, *trees in zip(
        ("state", "observation"), from_reset[::-1], from_step[::-1], strict=True
    ):
        # A typed key and a raw one are different things to `lax.cond`.
        marked = jax.tree.map(lambda leaf: [leaf] if is_key(leaf) else leaf, trees)
        structures: list[object] = [jax.tree.structure(tree) for tree in marked]
        before, after = structures
        if before != after:
            raise IncompatibleError(
                f"The {what} of {game} is {before} after a reset, but {after} after a step. "
                "Return the same tree from both."
            )


def _promoted(left: np.dtype, right: np.dtype) -> np.dtype:
    # NumPy's rule keeps every value, and JAX's would put an int32 into a float16.
    exotic = "V" in (left.kind, right.kind) and left != right
    joint = np.dtype(np.float32) if exotic else np.promote_types(left, right)
    if joint.itemsize > 4 and joint.kind == "f" and 8 not in (left.itemsize, right.itemsize):
        return np.dtype(np.float32)
    return np.dtype(jax.dtypes.canonicalize_dtype(joint))


def _rank(leaf: Array | ShapeDtypeStruct) -> int:
    """Bools, integers, floats and complex numbers, in the order in which they hold each other."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(leaf.dtype, kind))
