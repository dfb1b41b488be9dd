"""A game that compiles quickly, and the episodes that it plays with no other tool in the way."""

import copy

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

import zoo_bridge as zb
from tests.wrappers.games import THREE, VECTOR, Toy


class Drawn(Toy):
    """`Toy` for any number of agents, with pictures and a global state that is one array."""

    def __init__(self, agents=2, observation=VECTOR, action=THREE, **options):
        super().__init__([observation] * agents, [action] * agents, **options)
        self.state_space = Box(0, 5, (2,), np.float32)

    def global_state(self, state):
        return jnp.minimum(state["clock"], 5).astype(jnp.float32)

    def render(self, state):
        return np.full((16, 16, 3), 40 * int(state["clock"][0]), np.uint8)


class Lasting(Drawn):
    """Every episode is truncated after five steps."""

    def reset(self, key):
        return {"clock": jnp.int32([0, 5])}, super().reset(key)[1]


def parallel_episode(env, seed, choose=lambda agent, step: step % 3):
    """Copies of the first observations and of each step's results: wrappers reuse their arrays."""
    first = copy.deepcopy(env.reset(seed=seed)[0])
    steps = []
    while env.agents:
        actions = {agent: choose(agent, len(steps)) for agent in env.agents}
        steps.append(copy.deepcopy(env.step(actions)))
        assert len(steps) < 20
    return first, steps


def episode_totals(game, seeds, count):
    """For each seed, (return, length) of the first episodes of a one-agent `Drawn`.

    Its rewards and lengths do not depend on the actions.
    """
    env = zb.to_gymnasium(game)
    totals = []
    for seed in seeds:
        totals.append([])
        for episode in range(count):
            env.reset(seed=None if episode else seed)
            rewards, over = [], False
            while not over:
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                rewards.append(reward)
                over = terminated or truncated
            totals[-1].append((sum(rewards), len(rewards)))
    return np.array(totals)
