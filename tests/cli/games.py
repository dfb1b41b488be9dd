"""Games that are small enough to learn in a few updates, and helpers for their folders."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import zoo_bridge as zb

ODD_NAME = '=1+1,"é"\n'
SMALL = {"copies": 16, "ppo": {"n_steps": 4, "net_arch": [8], "learning_rate": 0.05}}


class Agree(zb.Env):
    """One move, which pays if all agents choose alike. An agent's own figure is its choice."""

    time_limit = 1

    def __init__(self, players=2):
        self.agents = tuple("abc"[:players])

    def observation_space(self, agent):
        return Box(0, 9, (1,), np.float32)

    def action_space(self, agent):
        return Discrete(3)

    def reset(self, key):
        return (), self._timestep(jnp.arange(len(self.agents)), False)

    def step(self, state, actions, key):
        return (), self._timestep(jnp.array([actions[agent] for agent in self.agents]), True)

    def _timestep(self, chosen, over):
        count, agreed = len(self.agents), (chosen == chosen[0]).all()
        return zb.TimeStep(
            observation={agent: jnp.float32([5 + row]) for row, agent in enumerate(self.agents)},
            reward=jnp.full(count, agreed, jnp.float32),
            terminated=jnp.full(count, over),
            truncated=jnp.zeros(count, bool),
            info={ODD_NAME: agreed},
            agent_info={"choice": chosen.astype(jnp.int32)},
        )


class Doomed(Agree):
    """It says that the team has lost, whatever it earns."""

    def _timestep(self, chosen, over):
        return super()._timestep(chosen, over).replace(info={"won_episode": jnp.bool(False)})


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def lose(policy_id, run="run"):
    policies = json.loads(Path(run, "pool_0/manifest.json").read_text())["policies"]
    (checksum,) = (policy["sha256"] for policy in policies if policy["id"] == policy_id)
    Path(run, f"pool_0/weights/{checksum}.safetensors").unlink()


def assert_same(policy, other):
    for ours, theirs in zip(jax.tree.leaves(policy), jax.tree.leaves(other), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def stop_at_once(run, steps):
    return False
