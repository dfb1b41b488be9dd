"""Random episodes that hold a game to its spaces, for comparing with the suite stepped directly."""

from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np
import pytest

from zoo_bridge.core.masks import component_sizes, split_mask
from zoo_bridge.core.spaces import device_dtype, map_space

reset = jax.jit(lambda env, key: env.reset(key))
step = jax.jit(lambda env, state, actions, key: env.step(state, actions, key))
key_of = jax.jit(jax.random.key)


class Move(NamedTuple):
    actions: Any  # None for the reset
    key: Any
    state: Any
    timestep: Any


def signature(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in leaves]


def assert_same(left, right, rtol=1e-5, atol=1e-5):
    def compare(ours, theirs):
        if not np.array_equal(ours, theirs):  # which takes a fiftieth of the time
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)

    jax.tree.map(compare, left, right)


def assert_inside(space, value):
    def check(leaf, part):
        assert part.dtype == device_dtype(leaf), (leaf, part.dtype)
        assert leaf.contains(np.asarray(part)), (leaf, part.min(), part.max())

    assert jax.tree.structure(map_space(lambda leaf: 0, space)) == jax.tree.structure(value)
    map_space(check, space, value)


def random_action(space, mask, rng):
    if mask is None:
        space.seed(int(rng.integers(2**31)))
        return map_space(lambda leaf: np.asarray(leaf.sample(), device_dtype(leaf)), space)
    choices = [rng.choice(np.flatnonzero(part)) for part in split_mask(space, mask)]
    return np.int32(choices).reshape(space.shape)


def play(env, seed=0, steps=10_000, legal=True, policy=None):
    """One episode, or its first `steps` steps. `policy(index)` gives every agent's action."""
    rng = np.random.default_rng(seed)
    key = jax.random.key(seed)
    state, timestep = first = reset(env, key)
    expected = signature(first)
    assert not any(weak for *_, weak in expected[1])
    moves, actions = [], None
    while True:
        assert signature((state, timestep)) == expected
        timestep = jax.device_get(timestep)
        moves.append(Move(actions, key, state, timestep))
        for agent in env.agents:
            assert_inside(env.observation_space(agent), timestep.observation[agent])
        for agent, mask in timestep.action_mask.items():
            assert mask.dtype == bool
            assert mask.shape == (sum(component_sizes(env.action_space(agent))),)
        assert not (timestep.terminated & timestep.truncated).any()
        assert timestep.acting.any() != timestep.done
        if timestep.done or len(moves) > steps:
            return moves
        masks = timestep.action_mask if legal else {}
        actions = {
            agent: np.int32(policy(len(moves) - 1))
            if policy
            else random_action(env.action_space(agent), masks.get(agent), rng)
            for agent in env.agents
        }
        key = key_of(rng.integers(2**31))
        state, timestep = step(env, state, actions, key)


def assert_cut_off_after(moves, steps):
    assert len(moves) - 1 == steps
    assert moves[-1].timestep.truncated.all()


def assert_draws(env, state):
    frame = env.render(jax.device_get(state))
    assert frame.dtype == np.uint8
    assert frame.ndim == 3
    assert frame.shape[2] == 3
    assert frame.flags.writeable
    assert frame.min() < frame.max()
    return frame


def assert_traces_in_every_setting(env):
    """A pickled clone keeps one signature under vmap, with typed and with raw keys."""
    clone = cloudpickle.loads(cloudpickle.dumps(env))
    rng = np.random.default_rng(0)
    actions = {agent: random_action(env.action_space(agent), None, rng) for agent in env.agents}

    def both(key):
        first = clone.reset(key)
        return first, clone.step(first[0], actions, key)

    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        first, second = jax.eval_shape(jax.vmap(both), jax.random.split(key, 2))
        assert signature(first) == signature(second)


def ids(names, cheap):
    """Parameters for all these ids, of which only the cheap ones run by default."""
    return [pytest.param(name, marks=[] if name in cheap else pytest.mark.sweep) for name in names]
