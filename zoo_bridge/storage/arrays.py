"""Arrays as safetensors, a format that cannot hold code, and the pytrees that they make up.

A tree is a JSON description that names its arrays. Classes and functions are not stored: an
example supplies them.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, StorageError
from zoo_bridge.core.normalizer import Normalizer

MAX_ARRAY_FILE_BYTES = 2**32

Arrays = dict[str, Any]  # NumPy's or JAX's
Description = dict[str, Any]


def encode_arrays(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> bytes:
    """The bytes of a safetensors file."""
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    data = safetensors.numpy.save(contiguous, dict(metadata))
    if len(data) > MAX_ARRAY_FILE_BYTES:
        raise StorageError(
            f"The arrays take {len(data):,} bytes, and a file's limit is {MAX_ARRAY_FILE_BYTES:,}."
        )
    return data


def decode_arrays(data: bytes) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays of a safetensors file, sorted by name, and its metadata.

    Raises:
        StorageError: The bytes are no such file. The caller adds the file's name.
    """
    try:
        arrays = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError) as error:  # KeyError: a dtype that NumPy lacks
        raise StorageError(f"it is not a safetensors file of NumPy arrays ({error})") from error
    # The library gives metadata only for a path, and another process may have replaced the file.
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return dict(sorted(arrays.items())), header.get("__metadata__") or {}


def with_prefix(prefix: str, arrays: Mapping[str, Any]) -> Arrays:
    """The arrays under longer names, which `under_prefix` finds among others."""
    return {prefix + name: array for name, array in arrays.items() if array is not None}


def under_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}


def describe_tree(tree: PyTree, arrays: Arrays) -> Description:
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
    except TypeError:
        return {"leaves": leaves, "layout": None, "plain": False}


def rebuild_tree(description: Description, arrays: Arrays, example: PyTree = None) -> PyTree:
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


def describe_normalizer(normalizer: Normalizer, arrays: Arrays) -> Description:
    moments = normalizer.mean, normalizer.variance, normalizer.remainder
    return {
        "moments": describe_tree(moments, arrays),
        "clip": str(normalizer.clip),  # it may be infinite
        "epsilon": normalizer.epsilon,
    }


def rebuild_normalizer(description: Description, arrays: Arrays) -> Normalizer:
    mean, variance, *remainder = rebuild_tree(description["moments"], arrays)
    return Normalizer(mean, variance, description["clip"], description["epsilon"], *remainder)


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
    raise TypeError(f"JSON cannot hold a {type(tree)}")


def _skeleton(layout: Any) -> PyTree:
    if not isinstance(layout, dict):
        return layout
    if "dict" in layout:
        return dict(zip(layout["keys"], map(_skeleton, layout["dict"]), strict=True))
    ((name, parts),) = layout.items()
    return {"list": list, "tuple": tuple}[name](map(_skeleton, parts))
