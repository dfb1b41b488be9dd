"""A game whose observations say what every flag and reward must be."""

import functools

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

from tests.wrappers.games import _bits
from zoo_bridge import Env, TimeStep

LIMIT = 4
CLOCK, END, NOISE, SEAT, ACTION = range(5)


class Clock(Env):
    """It would end by its rules after 2 to 5 steps, and is cut off after 4.

    An agent is paid its action plus ten times the clock, even when it is out. With `knockout`, the
    last agent is out after the first step. The action that equals the clock modulo 3 is masked.
    """

    time_limit = LIMIT

    def __init__(self, agents=("zoe", "abe"), knockout=False, turn_based=False):
        self.agents, self.knockout, self.turn_based = agents, knockout, turn_based
        self.state_space = Box(0, 9, (2,), np.int32)

    def observation_space(self, agent):
        return Box(0, 1000, (5,), np.float32)

    def action_space(self, agent):
        return Discrete(3)

    def global_state(self, state):
        return state

    def render(self, state):
        return np.full((2, 2, 3), int(state[0]), np.uint8)

    def reset(self, key):
        state = jnp.stack([0, 2 + _bits(key) % 4]).astype(jnp.int32)
        return state, self._timestep(state, jnp.zeros(len(self.agents)), key)

    def step(self, state, actions, key):
        state = state.at[0].add(1)
        return state, self._timestep(state, jnp.stack([actions[a] for a in self.agents]), key)

    def _timestep(self, state, actions, key):
        (clock, end), seats = state, np.arange(len(self.agents))
        terminated = (clock >= end) | (self.knockout & (seats == seats[-1]) & (clock >= 1))
        truncated = (clock >= LIMIT) & ~terminated
        noise = (_bits(key) >> 4) % 1000
        return TimeStep(
            observation={
                agent: jnp.array([clock, end, noise, seat, actions[seat]], jnp.float32)
                for seat, agent in enumerate(self.agents)
            },
            reward=actions + 10 * clock,
            terminated=terminated,
            truncated=truncated,
            acting=seats == clock % len(seats) if self.turn_based else None,
            action_mask=dict.fromkeys(self.agents, np.arange(3) != clock % 3),
            info={"clock": clock},
            agent_info={"place": {"seat": jnp.asarray(seats, jnp.int32)}},
        )


@functools.cache
def clock(*agents, **options):
    """One object for each kind of game, so that its live adapters share compiled code."""
    return Clock(agents or ("zoe", "abe"), **options)


def flags_of(observation):
    """`terminated` and `truncated`, as the observations of a game without knockouts imply them."""
    now, end = observation[..., CLOCK], observation[..., END]
    return now >= end, (now >= LIMIT) & (now < end)


def assert_same(left, right):
    """Equal trees of results. An episode's wall-clock time does not count."""
    if isinstance(left, dict):
        assert left.keys() == right.keys()
        for key in left.keys() - {"t"}:
            assert_same(left[key], right[key])
    elif isinstance(left, tuple | list) or getattr(left, "dtype", None) == np.dtype(object):
        for pair in zip(left, right, strict=True):
            assert_same(*pair)
    else:
        assert type(left) is type(right)
        np.testing.assert_array_equal(left, right, strict=True)
