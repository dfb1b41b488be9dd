"""Running a stack on several copies for several episodes."""

import jax
import numpy as np

from zoo_bridge.core.spaces import device_dtype, map_space
from zoo_bridge.wrappers import AutoReset, VecEnv

COPIES, STEPS = 3, 14

# These programs run once, so optimising them would take longer than it saves.
QUICK = {"xla_backend_optimization_level": 0}


def quick_jit(function):
    return jax.jit(function, compiler_options=QUICK)


def keys_for(*shape, seed=0):
    return np.random.default_rng(seed).integers(2**32, size=(*shape, 2), dtype=np.uint32)


def sampled_actions(env, *shape):
    """Seeded members of each agent's action space, with the leading axes `shape`."""

    def draw(leaf):
        leaf.seed(int(random.integers(1000)))
        draws = np.array([leaf.sample() for _ in range(int(np.prod(shape)))], device_dtype(leaf))
        return draws.reshape(shape + leaf.shape)

    random = np.random.default_rng(1)
    return {agent: map_space(draw, env.action_space(agent)) for agent in env.agents}


@quick_jit
def _run(env, actions, keys):
    """Equal stacks share its compiled code."""
    state, first = env.reset(keys[0])
    state, rest = jax.lax.scan(lambda state, x: env.step(state, *x), state, (actions, keys[1:]))
    return first, rest, state


def play(env, actions=None, *, auto_reset=True):
    """Timesteps `[1 + STEPS, COPIES, ...]`, the reset's first, and the last state.

    The keys are always the same, so a stack meets the very episodes that its bare game does.
    """
    if not env.batched:
        env = VecEnv(AutoReset(env) if auto_reset else env)
    if actions is None:
        actions = sampled_actions(env, STEPS, COPIES)
    first, rest, state = jax.device_get(_run(env, actions, keys_for(1 + STEPS, COPIES)))
    return jax.tree.map(lambda one, many: np.concatenate([one[None], many]), first, rest), state


def at(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def moments():
    """Each (step, copy) of a trace from `play`."""
    return np.ndindex(1 + STEPS, COPIES)


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    def compare(left, right):
        assert np.shape(left) == np.shape(right)
        np.testing.assert_allclose(np.asarray(left, float), np.asarray(right, float), rtol, atol)

    jax.tree.map(compare, actual, expected)


def assert_observations_in_space(env, trace):
    """By Gymnasium's own `contains`, which also judges dtypes and shapes."""
    for agent in env.agents:
        space = env.observation_space(agent)
        for step, copy in moments():
            value = map_space(
                lambda _, leaf: np.asarray(leaf), space, at(trace.observation[agent], step, copy)
            )
            assert space.contains(value), (space, value)
