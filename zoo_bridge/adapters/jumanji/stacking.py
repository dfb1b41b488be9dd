"""Between values by agent and values on an agent axis."""

import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, unknown_id
from zoo_bridge.core.spaces import bounds, same_spaces
from zoo_bridge.wrappers._base import rebuild, with_bounds


def batchify(values: Mapping[str, PyTree], agents: Sequence[str]) -> PyTree:
    """The agents' values, stacked on a new leading axis in the order of `agents`."""
    for agent in agents:
        if agent not in values:
            raise unknown_id("value for the agent", agent, values)
    try:
        return jax.tree.map(
            lambda *leaves: jnp.stack([jnp.asarray(leaf) for leaf in leaves]),
            *(values[agent] for agent in agents),
        )
    except (TypeError, ValueError) as error:
        raise IncompatibleError(
            f"The values of {list(agents)} do not stack ({error}). For unequal agents, wrap the "
            "game in wrappers.PadSpaces."
        ) from error


def unbatchify(stacked: PyTree, agents: Sequence[str]) -> dict[str, PyTree]:
    """The rows of the leading axis, by agent."""
    for leaf in jax.tree.leaves(stacked):
        # JAX would clamp an index past the end, and so hand one row to several agents.
        if np.shape(leaf)[:1] != (len(agents),):
            raise InvalidArgumentError(
                f"Expected an array with a row for each of {len(agents)} agents, "
                f"not the shape {np.shape(leaf)}."
            )
    return {
        agent: jax.tree.map(operator.itemgetter(row), stacked) for row, agent in enumerate(agents)
    }


def merge_space(spaces: Mapping[str, Space]) -> Space:
    """The space of `batchify`'s result, from the agents' equal spaces."""
    if not spaces or not same_spaces(spaces.values()):
        raise IncompatibleError(
            f"Only equal spaces merge, not {dict(spaces)}. Wrap the game in wrappers.PadSpaces."
        )

    def merge(*leaves: Space) -> Space:
        low, high = (np.stack(sides) for sides in zip(*map(bounds, leaves), strict=True))
        return with_bounds(leaves[0], low, high)

    return rebuild(merge, *spaces.values())


def is_homogenous(env: Env) -> bool:
    """Whether all agents have one observation space and one action space, bounds included."""
    return alike(env, env.agents)
