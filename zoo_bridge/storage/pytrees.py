"""A saved state's trees as nested dicts, which outlive the classes of one release."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.node import STORED_KEYS, is_key


def as_dicts(tree: PyTree) -> Any:
    """`tree` as dicts of NumPy arrays of their own, with PRNG keys as their words."""
    if (children := _children(tree)) is None:
        return np.array(jax.random.key_data(tree) if is_key(tree) else tree)
    return {name: as_dicts(child) for name, child in children.items()}


def in_containers(template: PyTree, saved: Any) -> PyTree:
    """The saved arrays in the template's containers. A dict keeps the entries that were saved."""
    children = _children(template)
    if children is None or not isinstance(saved, Mapping):
        return saved
    if type(template) is dict:
        return {
            name: in_containers(template[name], part) if name in template else part
            for name, part in saved.items()
        }
    if missing := children.keys() - saved.keys():
        raise _misfit(f"it lacks {sorted(missing)}")
    return _rebuilt(template, [in_containers(part, saved[name]) for name, part in children.items()])


def fitted(template: PyTree, saved: Any, path: str = "state") -> PyTree:
    """The saved arrays as a tree like `template`, or an error that says where they differ.

    Infos may come and go, and so may what opponents keep: their last observations, and their hidden
    states, which are the numbered entries of a dict. New entries are zeros.
    """
    children = _children(template)
    if children is None:
        return _fitted_leaf(template, saved, path)
    if not isinstance(saved, Mapping):
        raise _misfit(f"{path} is one array there")
    differing = (children.keys() ^ saved.keys()) - {"error_code"}  # a state with one is never kept
    optional = path.endswith((".info", ".agent_info", ".timestep.observation"))
    if differing and not (
        type(template) is dict and (optional or all(type(name) is int for name in differing))
    ):
        raise _misfit(f"only one of them has {sorted(map(str, differing))} in {path}")
    parts = [
        fitted(part, saved[name], f"{path}.{name}") if name in saved else zeros(part)
        for name, part in children.items()
    ]
    return _rebuilt(template, parts)


def leaves_by_path(tree: PyTree) -> dict[str, np.ndarray]:
    """The arrays of `as_dicts(tree)`, in JAX's order, by paths such as `"wind/speed"`."""
    if (children := _children(tree)) is None:
        return {"": as_dicts(tree)}
    return {
        f"{name}/{path}" if path else str(name): leaf
        for name, child in children.items()
        for path, leaf in leaves_by_path(child).items()
    }


def with_leaves(tree: PyTree, saved: Mapping[str, np.ndarray], what: str) -> PyTree:
    """`tree` with what `leaves_by_path` gave for another like it, in arrays of any shape."""
    paths, (leaves, structure) = list(leaves_by_path(tree)), jax.tree.flatten(tree)
    if saved.keys() != set(paths):
        raise IncompatibleError(
            f"The state holds {list(saved)} as the {what}, and this environment has {paths}. "
            "Build the game with the parameters that the saved one was built with."
        )
    arrays = map(_as_key_if, leaves, [saved[path] for path in paths])
    return jax.tree.unflatten(structure, jax.device_put(list(arrays)))


def zeros(template: PyTree) -> PyTree:
    """Zeros on the host, which unlike `jnp.zeros` compile nothing."""
    return jax.tree.map(
        lambda like: (jnp if is_key(like) else np).zeros(like.shape, like.dtype), template
    )


def _fitted_leaf(like: Any, saved: Any, path: str) -> Any:
    words = jax.eval_shape(jax.random.key_data, like) if is_key(like) else like
    found = f"{saved.dtype}{list(saved.shape)}" if isinstance(saved, np.ndarray) else "no array"
    if found != (wanted := f"{words.dtype}{list(words.shape)}"):
        raise _misfit(f"{path} is {found} there and {wanted} here")
    return _as_key_if(like, saved)


def _as_key_if(like: Any, array: Any) -> Any:
    if not is_key(like):
        return array
    return jax.random.wrap_key_data(array, impl=jax.random.key_impl(zeros(like)))


def _misfit(reason: str) -> IncompatibleError:
    return IncompatibleError(
        f"The saved state does not fit this environment: {reason}. Build the game, its wrappers "
        "and the adapter with the arguments that they had when it was saved."
    )


def _children(node: PyTree) -> dict[Any, PyTree] | None:
    """A container's parts by name, in JAX's order; None for a leaf."""
    if type(node) in STORED_KEYS:
        return dict(zip(STORED_KEYS[type(node)], node, strict=True))
    structure: Any
    parts, structure = jax.tree.flatten_with_path(node, is_leaf=_below(node))
    if structure.node_data() is None:
        return None
    return {_name(path[0]): part for path, part in parts}


def _name(key: Any) -> Any:
    plain = isinstance(key, jax.tree_util.DictKey) and type(key.key) in (int, str)
    return key.key if plain else jax.tree_util.keystr((key,), simple=True)


def _rebuilt(node: PyTree, parts: list[PyTree]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(node, is_leaf=_below(node)), parts)


def _below(node: PyTree) -> Any:
    return lambda other: other is not node
