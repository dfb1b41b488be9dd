"""Holds a one-agent game to its suite, stepped directly with the same keys and actions."""

import functools

import jax
import numpy as np

from tests.suites.playing import assert_draws, assert_same, play


def assert_agrees(env, reset, step, steps=30, seed=0, policy=None, draw=True):
    """`reset(key)` gives state and observation; `step(state, action, key)` adds reward and done.

    Each step starts from the suite's own last state. Returns the bridge's moves.
    """
    moves = play(env, seed, steps, policy=policy)
    state, observation = jax.jit(reset)(moves[0].key)
    assert_same(moves[0].timestep.observation["agent_0"], observation)
    step = jax.jit(step)
    for move in moves[1:]:
        state, observation, reward, done = step(state, move.actions["agent_0"], move.key)
        near = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)
        jax.tree.map(near, move.timestep.observation["agent_0"], observation)
        near(move.timestep.reward[0], reward)
        assert move.timestep.done == bool(done)
    if draw and env.can_render:
        assert_draws(env, moves[-1].state)
    return moves


def ending(moves):
    """How many steps the episode took, and how it ended."""
    last = moves[-1].timestep
    kind = "terminated" if last.terminated[0] else "truncated" if last.truncated[0] else "running"
    return len(moves) - 1, kind
