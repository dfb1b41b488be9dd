"""Action masks as part of the observation."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict
from jax import Array

from zoo_bridge.core import Env, TimeStep, Wrapper
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import component_sizes, full_mask, playable_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.wrappers._base import ObservationWrapper, refuse_outside, refuse_second
from zoo_bridge.wrappers._spaces import MASK_KEY


def shown_mask(env: Env, agent: str, timestep: TimeStep) -> Array:
    """The action mask that a policy gets: never empty, and one action for an agent that waits.

    The last step keeps the game's own, which a learner needs to bootstrap at a time limit.
    """
    counts = timestep.acting[env.agents.index(agent)] | timestep.done
    space = env.action_space(agent)
    return playable_mask(space, full_mask(space, timestep.action_mask, agent), counts)


class MaskInObservation(ObservationWrapper):
    """Observations become `{"observation": ..., "action_mask": int8 [actions]}`.

    That is where PettingZoo's classic games keep the action mask, and where Tianshou and RLlib read
    it. Put this wrapper outside those that reshape observations.

    Args:
        env: The environment to wrap.

    Raises:
        IncompatibleError: Unless all actions are `Discrete` or `MultiDiscrete`.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> MaskInObservation(KuhnPoker()).observation_space("player_0")["action_mask"]
        Box(0, 1, (2,), int8)
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_second(self, MaskInObservation, "a second would nest the observation again")
        self._observation_spaces = {}
        for agent in self.agents:
            if not (size := sum(component_sizes(env.action_space(agent)))):
                raise IncompatibleError(
                    f"MaskInObservation needs Discrete or MultiDiscrete actions, but {agent} has "
                    f"{env.action_space(agent)}, which takes no action mask. Leave the wrapper out."
                )
            self._observation_spaces[agent] = Dict(
                {"observation": env.observation_space(agent), MASK_KEY: Box(0, 1, (size,), np.int8)}
            )

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        mask = shown_mask(self, agent, timestep).astype(jnp.int8)
        return {"observation": timestep.observation[agent], MASK_KEY: mask}


def refuse_outside_mask(wrapper: Wrapper) -> None:
    """Raise if `wrapper`, which reshapes observations, stands outside `MaskInObservation`."""
    refuse_outside(
        wrapper, MaskInObservation, "consumers would no longer find a correct action mask there"
    )
