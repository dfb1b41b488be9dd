import jax.numpy as jnp
from gymnasium.spaces import Box, Discrete

import zoo_bridge as zb


class Walk(zb.Env):
    """Five steps, each of which pays for the second action."""

    agents = ("a",)

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, key):
        return jnp.int32(0), self._at(jnp.int32(0), 0)

    def step(self, time, actions, key):
        return time + 1, self._at(time + 1, 1 * actions["a"])

    def _at(self, time, reward):
        return zb.TimeStep(
            observation={"a": jnp.full(1, time, "float32")},
            reward=jnp.full(1, reward, "float32"),
            terminated=jnp.full(1, time >= 5),
            truncated=jnp.zeros(1, bool),
        )
