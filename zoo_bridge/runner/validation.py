"""Checks inside the compiled step: for NaN, infinity, lossy casts and actions out of range.

Compiled code cannot raise, so it gives each agent an error code, which the host puts into words.
The code is 0 for none, and otherwise counts the fields as `_fields` does.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core import Env, PyTree, layers
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.spaces import bounds, device_dtype, map_space, placeholder, space_leaves

REWARD, RAW_REWARD, _FIRST_OBSERVED = 1, 2, 3
# Searching a larger image would add a quarter to the step of a game that only draws it.
_LARGEST_IMAGE = 256


def check_rewards(codes: Array, code: int, rewards: Array) -> Array:
    """`codes`, with `code` for the agents whose row of `rewards` is not finite."""
    return jnp.where(_any_after(1, ~jnp.isfinite(rewards)), np.int32(code), codes)


def check_observed(
    env: Env, parts: Sequence[tuple[Space, PyTree]], batch: tuple[int, ...] = ()
) -> Array:
    """The code for an observation and a global state, each with its space, before any cast."""
    leaves: list[tuple[Any, Array]] = []
    for space, value in parts:
        map_space(lambda *leaf: leaves.append(leaf), space, value)
    feeds_statistics = any(hasattr(layer, "normalizer") for layer in layers(env))
    codes = jnp.zeros(batch, jnp.int32)
    for code, (leaf, array) in reversed(list(enumerate(leaves, _FIRST_OBSERVED))):
        dtype = device_dtype(leaf)
        if jnp.issubdtype(dtype, jnp.floating):
            if len(leaf.shape) > 2 and leaf.low.size > _LARGEST_IMAGE and not feeds_statistics:
                continue
            wrong = ~jnp.isfinite(array)
        elif array.dtype != dtype:
            wrong = array.astype(dtype) != array
        else:
            continue
        codes = jnp.where(_any_after(len(batch), wrong), np.int32(code), codes)
    return codes


def check_actions(space: Space, actions: PyTree) -> tuple[PyTree, Array]:
    """Actions in the game's dtypes, with invalid ones replaced, and whether all were valid."""
    verdicts = []

    def check(leaf: Space, given: Array) -> Array:
        action = given.astype(device_dtype(leaf))
        if action.dtype.kind == "f":
            valid = jnp.isfinite(action)
        else:
            limits = np.iinfo(np.int32)
            low, high = (
                np.clip(side.astype(float), limits.min, limits.max) for side in bounds(leaf)
            )
            within = (action >= low.astype(np.int32)) & (action <= high.astype(np.int32))
            valid = within & (action == given)
        verdicts.append(valid.all())
        return jnp.where(valid, action, placeholder(leaf))

    return map_space(check, space, actions), jnp.stack(verdicts).all()


def error(env: Env, copies: int, codes: np.ndarray) -> IncompatibleError:
    """The error for the first nonzero entry of `codes`, which may hold several steps."""
    place = np.flatnonzero(codes)[0]
    row, seat = divmod(int(place), len(env.agents))
    agent = env.agents[seat]
    field, space = _fields(env, agent)[codes.ravel()[place] - 1]
    where = f"In sub-environment {row % copies} of {env.name}, {agent}'s {field}"
    if space is None or np.issubdtype(space.dtype, np.floating):
        return IncompatibleError(
            f"{where} is not finite: it holds NaN or infinity. The call was undone, so no "
            "statistics hold it. Correct the game or its parameters, or call reset() to play on."
        )
    return IncompatibleError(
        f"{where} holds a value that {space.dtype} would change, but its space is {space}. "
        "Correct the declared space; zb.check(env) lists such faults."
    )


def _fields(env: Env, agent: str) -> list[tuple[str, Any]]:
    spaces = {"observation": env.observation_space(agent), "global state": env.state_space}
    observed = [
        (name + "".join(f"[{key!r}]" for key in path), leaf)
        for name, space in spaces.items()
        if space is not None
        for path, leaf in space_leaves(space)
    ]
    return [("reward", None), ("raw reward", None), *observed]


def _any_after(axes: int, flags: Array) -> Array:
    return flags.any(axis=tuple(range(axes, flags.ndim)))
