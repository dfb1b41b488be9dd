"""Checks actions inside the step, for callers whose actions never reach the host."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import bounds, device_dtype, map_space, placeholder


def vetted(space: Space, actions: PyTree) -> tuple[PyTree, Array]:
    """A batch of actions in the game's dtypes with unsound ones replaced, and whether none was."""
    verdicts = []

    def vet(leaf: Any, given: Array) -> Array:
        action = given.astype(device_dtype(leaf))
        if action.dtype.kind == "f":
            sound = jnp.isfinite(action)
        else:
            limits = np.iinfo(np.int32)
            low, high = (
                np.clip(side.astype(float), limits.min, limits.max) for side in bounds(leaf)
            )
            within = (action >= low.astype(np.int32)) & (action <= high.astype(np.int32))
            sound = within & (action == given)
        verdicts.append(sound.all())
        return jnp.where(sound, action, placeholder(leaf))

    return map_space(vet, space, actions), jnp.stack(verdicts).all()
