"""Pytrees as JSON and arrays. Classes and functions are not stored: an example supplies them."""

import math
from typing import Any

import jax
import numpy as np

from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.node import PyTree

Arrays = dict[str, np.ndarray | jax.Array]

_SEQUENCES = {"list": list, "tuple": tuple}


class _NotPlainError(Exception):
    """The tree holds something that JSON cannot."""


def describe_tree(tree: PyTree, arrays: Arrays) -> dict[str, Any]:
    """The tree's description. Its arrays are added to `arrays`."""
    leaves = []
    for path, leaf in jax.tree.leaves_with_path(tree):
        leaves.append({"path": jax.tree_util.keystr(path)})
        if _is_array(leaf):
            leaves[-1]["array"] = name = f"leaf.{len(arrays)}"
            arrays[name] = leaf
        elif _is_scalar(leaf):
            leaves[-1]["value"] = leaf
    try:
        return {"leaves": leaves, "layout": _layout(tree), "plain": True}
    except _NotPlainError:
        return {"leaves": leaves, "layout": None, "plain": False}


def rebuild_tree(description: dict[str, Any], arrays: Arrays, example: PyTree = None) -> PyTree:
    """The stored tree. Unless it is `plain`, it takes its classes and functions from `example`."""
    if description["plain"]:
        example = _skeleton(description["layout"])
    found, structure = jax.tree.flatten_with_path(example)
    paths = [jax.tree_util.keystr(path) for path, _ in found]
    stored = [leaf["path"] for leaf in description["leaves"]]
    if paths != stored:
        raise IncompatibleError(
            f"its parameters differ from the stored ones in {sorted({*paths} ^ {*stored})[:4]}"
        )
    leaves = []
    for record, (_, given) in zip(description["leaves"], found, strict=True):
        leaves.append(arrays[record["array"]] if "array" in record else record.get("value", given))
        if _is_array(given) and given.shape != np.shape(leaves[-1]):
            raise IncompatibleError(
                f"its {record['path']} has shape {given.shape}, and the stored one "
                f"{np.shape(leaves[-1])}"
            )
    return jax.tree.unflatten(structure, leaves)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.number | np.bool_)


def _is_scalar(leaf: object) -> bool:
    return type(leaf) in (str, bool, int) or (type(leaf) is float and math.isfinite(leaf))


def _layout(tree: PyTree) -> Any:
    if tree is None:
        return None
    if _is_array(tree) or _is_scalar(tree):
        return "leaf"
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_layout(part) for part in tree]}
    if type(tree) is dict and all(map(_is_scalar, tree)):
        return {"keys": list(tree), "dict": [_layout(part) for part in tree.values()]}
    raise _NotPlainError


def _skeleton(layout: Any) -> PyTree:
    if not isinstance(layout, dict):
        return layout
    if "dict" in layout:
        return dict(zip(layout["keys"], map(_skeleton, layout["dict"]), strict=True))
    ((name, parts),) = layout.items()
    return _SEQUENCES[name](map(_skeleton, parts))
