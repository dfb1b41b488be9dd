"""What stands between a game and a Stable-Baselines3 model: spaces to learn on, and its wrappers.

`to_sb3` and `from_sb3` use the same maps, so a snapshot gets the inputs that it was trained on.
Nothing here imports SB3.
"""

import functools
import operator
from types import ModuleType
from typing import Any

import gymnasium
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jax import Array

from zoo_bridge.core.env import Env
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import SpacePath, bounds, device_dtype, map_space, space_leaves

SB3_MODULES = ("stable_baselines3.", "sb3_contrib.")
# SB3 refuses unbounded actions, so a missing bound is put this far from the other one, or from 0.
UNBOUNDED_REACH = 10.0

# SB3 keeps one extractor per key in a torch ModuleDict, whose own attributes cannot be keys.
_MODULE_ATTRIBUTES = frozenset(
    "add_module apply bfloat16 buffers call_super_init children clear compile cpu cuda double "  # noqa: SIM905
    "dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter "
    "get_submodule half ipu items keys load_state_dict modules mtia named_buffers named_children "
    "named_modules named_parameters parameters pop requires_grad_ set_extra_state set_submodule "
    "share_memory state_dict to to_empty train training type update values xpu zero_grad".split()
)


def _keyed_leaves(space: Space) -> dict[str, tuple[SpacePath, Space]]:
    keyed: dict[str, tuple[SpacePath, Space]] = {}
    for path, leaf in space_leaves(space):
        key = "/".join(map(str, path)).replace(".", "_") or "_"
        while key in _MODULE_ATTRIBUTES or key in keyed:
            key += "_"
        keyed[key] = path, leaf
    return keyed


def _learnable_leaf(space: Any) -> Space:
    if isinstance(space, Discrete):
        return Discrete(int(space.n))
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete(space.nvec.ravel())
    if isinstance(space, MultiBinary):
        return MultiBinary(int(np.prod(space.shape)))
    if space.shape == ():
        return Box(space.low.reshape(1), space.high.reshape(1), dtype=space.dtype)
    looks_like_image = len(space.shape) == 3 and space.dtype == np.uint8
    if looks_like_image and not ((space.low == 0).all() and (space.high == 255).all()):
        return Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return space


def learnable_observation_space(space: Space) -> Space:
    """`space` with nesting flattened into safe keys and with arrays in forms that SB3 takes."""
    if isinstance(space, Dict | Tuple):
        return Dict({key: _learnable_leaf(leaf) for key, (_, leaf) in _keyed_leaves(space).items()})
    return map_space(_learnable_leaf, space)


def encode_observation(
    space: Space,
    observation: PyTree,
    batch: tuple[int, ...] = (),
    xp: ModuleType = jnp,
    cast: bool = True,
) -> PyTree:
    """An observation from `space` in `learnable_observation_space(space)`; `xp` may be NumPy.

    Without `cast`, the arrays keep their dtypes.
    """

    def encode(leaf: Space, value: Array) -> Array:
        target = _learnable_leaf(leaf)
        if isinstance(leaf, Discrete | MultiDiscrete):
            value = value - bounds(leaf)[0]
        value = xp.asarray(value).reshape(batch + (target.shape or ()))
        return value.astype(device_dtype(target)) if cast else value

    if not isinstance(space, Dict | Tuple):
        return encode(space, observation)
    return {
        key: encode(leaf, functools.reduce(operator.getitem, path, observation))
        for key, (path, leaf) in _keyed_leaves(space).items()
    }


def learnable_action_space(space: Space) -> Space:
    """`space` as one Discrete or flat MultiDiscrete from 0, MultiBinary or bounded float32 Box."""
    if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
        return _learnable_leaf(space)
    leaves = [leaf for _, leaf in space_leaves(space)]
    low, high = (
        np.concatenate([side.ravel() for side in sides]).astype(np.float64)
        for sides in zip(*map(bounds, leaves), strict=True)
    )
    continuous = {np.issubdtype(leaf.dtype, np.floating) for leaf in leaves}
    if continuous == {False} and (high - low).max() < 2**16:
        return MultiDiscrete((high - low + 1).astype(np.int64))
    if continuous != {True}:
        raise UnsupportedError(
            f"SB3 has no distribution for the actions {space}. Wrap the game so that they are "
            "all continuous, or all discrete with a modest number of choices."
        )
    has_low, has_high = np.isfinite(low), np.isfinite(high)
    low, high = (
        np.where(has_low, low, np.where(has_high, high, 0) - UNBOUNDED_REACH),
        np.where(has_high, high, np.where(has_low, low, 0) + UNBOUNDED_REACH),
    )
    shape = space.shape or low.shape
    return Box(low.reshape(shape).astype(np.float32), high.reshape(shape).astype(np.float32))


def decode_action(
    space: Space, action: Array, batch: tuple[int, ...] = (), xp: ModuleType = jnp
) -> PyTree:
    """An action from `learnable_action_space(space)` in `space`; `xp` may be NumPy."""
    flat = xp.reshape(action, (*batch, -1))
    offset = 0

    def decode(leaf: Any) -> Array:
        nonlocal offset
        size = int(np.prod(leaf.shape))
        value = (
            flat[..., offset : offset + size].reshape(batch + leaf.shape).astype(device_dtype(leaf))
        )
        offset += size
        if np.issubdtype(leaf.dtype, np.floating):
            return value
        return value + bounds(leaf)[0].astype(value.dtype)

    return map_space(decode, space)


def is_maskable(policy: object) -> bool:
    """Whether an SB3 policy takes action masks."""
    return hasattr(getattr(policy, "action_dist", None), "apply_masking")


def adapters_under(venv: object) -> list[Any]:
    """Ours inside SB3's and Gymnasium's wrappers: `to_sb3`, or those in a `DummyVecEnv`."""
    base = getattr(venv, "unwrapped", None)
    envs = getattr(base, "envs", None)
    found = [env.unwrapped for env in envs] if isinstance(envs, list) else [base]
    return [env for env in found if isinstance(getattr(env, "game", None), Env)]


def adapter_under(venv: object) -> Any:
    """The first of `adapters_under`, or None."""
    return next(iter(adapters_under(venv)), None)


def wrappers_of(venv: Any) -> list[Any]:
    """SB3's and Gymnasium's wrappers, from the inside out. One that `to_sb3` gave is left out."""
    found = []
    # Through `vars` and `type`, since SB3's wrappers answer `getattr` with what an inner one says.
    while "venv" in vars(venv) and not hasattr(type(venv), "stands_for_adapter"):
        found.append(venv)
        venv = venv.venv
    env = venv.envs[0] if isinstance(vars(venv).get("envs"), list) else None
    while isinstance(env, gymnasium.Wrapper):
        found.append(env)
        env = env.env
    return found[::-1]
