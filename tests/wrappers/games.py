"""Small games that between them have every feature that a wrapper must handle."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from zoo_bridge import Env, TimeStep
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.spaces import bounds, device_dtype

VECTOR = Box(np.float32([0, -4, 10]), np.float32([1, 2, 30]))
IMAGE = Box(0, 255, (2, 3, 3), np.uint8)
NESTED = Dict(
    [
        ("where", Box(-3.0, 5.0, (2,), np.float32)),
        ("bag", Tuple([Discrete(3, start=1), MultiBinary(2), Box(0, 9, (), np.int32)])),
        ("grid", Box(0, 1, (2, 2), bool)),
        ("dice", MultiDiscrete([2, 3])),
    ]
)
PUSH = Box(np.float32([-1, 0]), np.float32([2, 5]))
THREE = Discrete(3)


class Toy(Env):
    """Noise in the given spaces, for 2 to 5 steps; the fifth truncates.

    `info["actions"]` repeats the actions that reached the game. A finished game goes on paying
    rewards, so whatever counts them shows. With `knockout`, the last agent is out from step 2 on.
    """

    time_limit = 5

    def __init__(
        self,
        observations=(VECTOR, VECTOR),
        actions=(THREE, THREE),
        *,
        masks=False,
        objectives=(),
        rivals=False,
        turn_based=False,
        knockout=False,
    ):
        self.agents = ("zoe", "abe", "max")[: len(observations)]  # not in sorted order
        self.observations = dict(zip(self.agents, observations, strict=True))
        self.actions = dict(zip(self.agents, actions, strict=True))
        self.masks, self.objectives, self.rivals = masks, objectives, rivals
        self.turn_based, self.knockout = turn_based, knockout
        self.state_space = Dict({"clock": Box(0, 5, (2,), np.int32)})
        if rivals:
            self.teams = {agent: (agent,) for agent in self.agents}

    def observation_space(self, agent):
        return self.observations[agent]

    def action_space(self, agent):
        return self.actions[agent]

    def reward_space(self, agent):
        return Box(-3.0, 3.0, self.objectives, np.float32)

    def global_state(self, state):
        return {"clock": jnp.minimum(state["clock"], 5)}

    def reset(self, key):
        noise = _bits(key)
        state = {"clock": jnp.stack([0, 2 + noise % 4]).astype(jnp.int32)}
        actions = {agent: _noise(space, noise) for agent, space in self.actions.items()}
        timestep = self._timestep(state, actions, noise)
        nothing = 0 * timestep.reward
        return state, timestep.replace(reward=nothing, raw_reward=nothing)

    def step(self, state, actions, key):
        state = {"clock": state["clock"] + np.int32([1, 0])}
        return state, self._timestep(state, actions, _bits(key))

    def _timestep(self, state, actions, noise):
        now, end = state["clock"]
        seats = np.arange(len(self.agents))
        terminated = (now >= end) & (end < 5) | (self.knockout & (seats == seats[-1]) & (now >= 2))
        truncated = (now >= 5) & ~terminated
        acting = ~terminated & ~truncated
        reward = _noise(Box(-1.0, 3.0, (len(seats), *self.objectives), np.float32), noise + 9)
        masks = {}
        for seat, agent in enumerate(self.agents if self.masks else ()):
            parts = [np.arange(size) for size in component_sizes(self.actions[agent])]
            masks[agent] = jnp.concatenate([part != (now + seat) % len(part) for part in parts])
        return TimeStep(
            observation={
                agent: _noise(self.observations[agent], noise + seat)
                for seat, agent in enumerate(self.agents)
            },
            reward=jnp.stack([reward[0], -reward[0]]) if self.rivals else reward,
            terminated=terminated,
            truncated=truncated,
            acting=acting & (seats == now % len(seats)) if self.turn_based else acting,
            action_mask=masks,
            info={"actions": dict(actions)},
            agent_info={"seat": jnp.asarray(seats, jnp.int32)},
        )


def _bits(key):
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = jax.random.key_data(key) if typed else jnp.asarray(key)
    return _mixed(words[0] ^ _mixed(words[1]))


def _mixed(bits):
    bits = (bits ^ (bits >> 16)) * np.uint32(0x45D9F3B)
    return (bits ^ (bits >> 15)) * np.uint32(0x846CA68B) >> 1


def _noise(space, seed):
    """A member of `space`. A hash compiles several times faster than `jax.random`."""
    if isinstance(space, Dict):
        return {key: _noise(part, seed + len(key)) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(_noise(part, seed + 11 * at) for at, part in enumerate(space))
    places = np.arange(int(np.prod(space.shape)), dtype=np.uint32).reshape(space.shape)
    unit = (_mixed(seed + 977 * places) % 1024).astype(jnp.float32) / 1024
    low, high = (np.nan_to_num(side, posinf=50, neginf=-50) for side in bounds(space))
    low, high = (
        np.asarray(np.clip(side.astype(float), -1e6, 1e6), np.float32) for side in (low, high)
    )
    if space.dtype.kind == "f":
        return low + unit * (high - low)
    return jnp.floor(low + unit * (high - low + 1)).astype(device_dtype(space))
