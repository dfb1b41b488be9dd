"""Centralized control: one agent that acts for all."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from jax import Array

from zoo_bridge.core import Env, TimeStep, Wrapper
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, of_agent
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import bounds, device_dtype
from zoo_bridge.wrappers._spaces import is_continuous, unbounded, with_bounds
from zoo_bridge.wrappers.masking import refuse_outside_mask, shown_mask

_AGENT = "agent_0"


class Centralize(Wrapper):
    """One agent, `agent_0`, that sees what all see, acts for all and gets the sum of their rewards.

    It observes a `Dict` by agent. Its action is the joint action: one `MultiDiscrete` with the
    agents' action masks concatenated, or one flat `Box`; a `Dict` by agent where the kinds are
    mixed. When the episode is over, it is truncated if any agent was, and else terminated.

    Args:
        env: The environment to wrap.

    Raises:
        IncompatibleError: If the game has action masks and its actions are not all discrete.

    Examples:
        >>> from zoo_bridge.games import MatrixGame
        >>> Centralize(MatrixGame()).action_space("agent_0")
        MultiDiscrete([3 3])
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self.agents, self.teams, self.turn_based = (_AGENT,), {"team": (_AGENT,)}, False
        observations = Dict([(agent, env.observation_space(agent)) for agent in env.agents])
        self._observation_spaces = {_AGENT: observations}
        self._action_spaces = {_AGENT: _joint_space(env)}
        self._reward_spaces = {_AGENT: unbounded(env.reward_space(env.agents[0]).shape)}

    def observation_space(self, agent: str) -> Space:
        return of_agent(self._observation_spaces, agent)

    def action_space(self, agent: str) -> Space:
        return of_agent(self._action_spaces, agent)

    def reward_space(self, agent: str) -> Space:
        return of_agent(self._reward_spaces, agent)

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.reset(key)
        return state, self._joined(timestep)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.step(state, self._split(actions[_AGENT]), key)
        return state, self._joined(timestep)

    def _split(self, action: PyTree) -> Actions:
        if isinstance(self.action_space(_AGENT), Dict):
            return action
        actions, offset = {}, 0
        for agent in self.env.agents:
            space = self.env.action_space(agent)
            size = math.prod(space.shape or ())
            part = jnp.asarray(action)[offset : offset + size]
            actions[agent] = part.reshape(space.shape or ()).astype(device_dtype(space))
            offset += size
        return actions

    def _joined(self, timestep: TimeStep) -> TimeStep:
        masks = {}
        if timestep.action_mask:
            parts = [shown_mask(self.env, agent, timestep) for agent in self.env.agents]
            masks[_AGENT] = jnp.concatenate(parts)
        by_the_rules = timestep.terminated.all(keepdims=True)
        return TimeStep(
            observation={_AGENT: dict(timestep.observation)},
            reward=timestep.reward.sum(axis=0, keepdims=True),
            raw_reward=timestep.raw_reward.sum(axis=0, keepdims=True),
            terminated=by_the_rules,
            truncated=timestep.done & ~by_the_rules,
            action_mask=masks,
            info=timestep.info,
            agent_info=jax.tree.map(lambda leaf: leaf[None], timestep.agent_info),
        )


def _joint_space(env: Env) -> Space:
    spaces = [env.action_space(agent) for agent in env.agents]
    if all(map(component_sizes, spaces)) or all(map(is_continuous, spaces)):
        low, high = (
            np.concatenate([side.ravel() for side in sides])
            for sides in zip(*map(bounds, spaces), strict=True)
        )
        return with_bounds(spaces[0], low, high, low.dtype)
    if jax.eval_shape(env.plain().reset, jax.random.key(0))[1].action_mask:
        raise IncompatibleError(
            f"Centralize would lose the action masks of {env.name}: its agents' actions {spaces} "
            "do not join into one MultiDiscrete. Keep the agents apart."
        )
    return Dict(list(zip(env.agents, spaces, strict=True)))
