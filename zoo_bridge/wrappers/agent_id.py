"""Agent ids in observations, for parameter sharing."""

import math
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.core.node import ArrayT, PyTree
from zoo_bridge.wrappers._base import ObservationWrapper
from zoo_bridge.wrappers._spaces import in_dtype, require_room, with_bounds
from zoo_bridge.wrappers.masking import refuse_outside_mask

_ID_KEY = "agent_id"


class AddIDToObs(ObservationWrapper):
    """Appends each agent's index, one-hot, to its observation, for parameter sharing.

    A vector `[D]` becomes `[D + num_agents]`, and an image `[H, W, C]` becomes
    `[H, W, C + num_agents]`. A `Dict` gets the key `"agent_id"`, a `Tuple` a last part, and any
    other space becomes a `Tuple` of the two.

    Args:
        env: The environment to wrap.
        num_agents: The length of the one-hot code. Default: the game's number of agents.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> AddIDToObs(KuhnPoker()).observation_space("player_0").shape  # 11 + 2
        (13,)
    """

    def __init__(self, env: Env, num_agents: int | None = None) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self.num_agents = len(self.agents)
        if num_agents is not None:
            self.num_agents = whole_number("num_agents", num_agents, self.num_agents)
        self._observation_spaces = {
            agent: self._space_with_id(env.observation_space(agent)) for agent in self.agents
        }

    def _space_with_id(self, space: Space) -> Space:
        shape = space.shape if isinstance(space, Box) else ()
        cells = math.prod(shape if len(shape) == 2 else shape[:-1])
        require_room("num_agents", self.num_agents, cells * len(self.agents))
        if isinstance(space, Box):
            ones = np.ones(self.num_agents)
            return with_bounds(
                space, _append(np, space, space.low, 0 * ones), _append(np, space, space.high, ones)
            )
        code = Box(0.0, 1.0, (self.num_agents,), np.float32)
        if not isinstance(space, Dict):
            return Tuple([*space.spaces, code] if isinstance(space, Tuple) else [space, code])
        if _ID_KEY in space.spaces:
            raise IncompatibleError(
                f"The observations of {self.env!r} already have the key {_ID_KEY!r}. "
                "Leave AddIDToObs out."
            )
        return Dict([*space.spaces.items(), (_ID_KEY, code)])

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        space, observation = self.env.observation_space(agent), timestep.observation[agent]
        code = (np.arange(self.num_agents) == self.agents.index(agent)).astype(np.float32)
        if isinstance(space, Box):
            return _append(jnp, space, in_dtype(space, observation), code)
        if isinstance(space, Dict):
            return {**observation, _ID_KEY: jnp.asarray(code)}
        parts = observation if isinstance(space, Tuple) else [observation]
        return (*parts, jnp.asarray(code))


def _append(numpy: ModuleType, space: Box, values: ArrayT, code: np.ndarray) -> ArrayT:
    """`code` on the last axis of `values`, which are a bound (NumPy) or an observation (JAX)."""
    if values.ndim in (0, 2):
        values = values[..., None]
    # Full brightness, so that an image keeps the bounds by which consumers recognise it.
    is_image = values.ndim == 3 and space.dtype == np.uint8 and (space.high == 255).all()
    code = (code * (255 if is_image else 1)).astype(values.dtype)
    planes = numpy.broadcast_to(code, (*values.shape[:-1], len(code)))
    return numpy.concatenate([values, planes], axis=-1)
