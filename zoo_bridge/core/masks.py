"""Action masks. A mask is one bool vector: the masks of the action's components, concatenated."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from jax import Array

from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.node import PyTree


def component_sizes(space: Space) -> tuple[int, ...]:
    """How many choices each component of an action has; empty where a space takes no mask."""
    if isinstance(space, Discrete):
        return (int(space.n),)
    if isinstance(space, MultiDiscrete):
        return tuple(int(size) for size in space.nvec.ravel())
    return ()


def split_mask(space: Space, mask: PyTree) -> list[PyTree]:
    """The components' masks, cut from the last axis of a NumPy or JAX array."""
    sizes = component_sizes(space)
    ends = np.cumsum(sizes)
    return [mask[..., end - size : end] for size, end in zip(sizes, ends, strict=True)]


def flat_mask(space: Space, mask: PyTree) -> Array:
    """One agent's mask as one vector, from that, a tuple of components or a row for each."""
    sizes = component_sizes(space)
    parts = [jnp.asarray(part, bool) for part in (mask if isinstance(mask, tuple) else [mask])]
    shapes = [part.shape for part in parts]
    rows = [(len(sizes), size) for size in set(sizes)]
    if not sizes or shapes not in ([(sum(sizes),)], [(size,) for size in sizes], rows):
        raise IncompatibleError(
            f"An action mask of shape {shapes} does not fit the action space {space}. Masks go "
            "with Discrete and MultiDiscrete and have one entry for each choice of each component. "
            "For a joint mask over several components, declare one flat Discrete."
        )
    return jnp.concatenate([part.ravel() for part in parts])


def all_legal(space: Space) -> Array:
    """The action mask that allows every action."""
    return jnp.ones(sum(component_sizes(space)), bool)


def full_mask(space: Space, masks: Mapping[str, PyTree], agent: str) -> Array:
    """An agent's mask as one vector, all true where the game gives it none."""
    return flat_mask(space, masks[agent]) if agent in masks else all_legal(space)


def playable_mask(space: Space, mask: Array, acting: Array) -> Array:
    """An action mask that is never empty: `mask` if the agent is acting, else one legal action."""
    parts = []
    for part in split_mask(space, mask):
        only_first = jnp.arange(part.shape[-1]) == jnp.argmax(part)
        parts.append((part & acting) | only_first)
    return jnp.concatenate(parts)


def random_legal_action(space: Space, mask: PyTree, key: Array) -> Array:
    """A uniform draw from the legal actions; the first action where there is none."""
    parts = split_mask(space, flat_mask(space, mask))
    units = jax.random.uniform(key, (len(parts),))
    choices = []
    for part, unit in zip(parts, units, strict=True):
        counts = jnp.cumsum(part)
        rank = jnp.minimum((unit * counts[-1]).astype(counts.dtype), counts[-1] - 1)
        choices.append(jnp.argmax(counts > rank))
    start = space.start  # type: ignore[attr-defined]
    return (jnp.stack(choices).reshape(space.shape or ()) + start).astype(jnp.int32)


def blanket_mask(space: Space, acting: np.ndarray) -> np.ndarray:
    """Action masks `[N, actions]` for a game without any: all actions if `acting`, else one."""
    # MaskablePPO takes each bit of a MultiBinary as a component with two choices.
    sizes = (
        (2,) * int(np.prod(space.n)) if isinstance(space, MultiBinary) else component_sizes(space)
    )
    if not sizes:
        raise IncompatibleError(
            f"Action masks go with discrete actions, not {space}. Use plain PPO."
        )
    return acting[:, None] | np.concatenate([np.arange(size) == 0 for size in sizes])
