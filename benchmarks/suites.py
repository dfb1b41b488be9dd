"""One game of each single-agent suite: `to_vector`, a plain loop, and the suite's Gym wrapper.

A suite that is not installed is left out. Only Brax and Gymnasium have such a wrapper.
"""

import importlib.util
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np

import zoo_bridge as zb
from benchmarks.peers import OnHost
from zoo_bridge.bench.contenders import PLAIN_LOOP, slot_actions, stepping_sb3, stepping_vector
from zoo_bridge.core.batching import select, strongly_typed

COPIES = 256
STEPS = 20  # of one timed call
WRAPPER = "suite's wrapper"


def plain_loop(env, reset, step, keyed=False):
    """`jit(vmap(step))` with the suite's own auto-reset. Only a `keyed` step gets new keys."""
    key, rows = jax.random.PRNGKey(0), slot_actions(env, COPIES)[:STEPS]
    states = jax.jit(jax.vmap(lambda key: strongly_typed(reset(key))))(
        jax.random.split(key, COPIES)
    )
    step_all = jax.jit(jax.vmap(lambda *arguments: strongly_typed(step(*arguments))))

    def play():
        nonlocal states, key
        for actions in rows:
            keys = ()
            if keyed:
                key, step_key = jax.random.split(key)
                keys = (jax.random.split(step_key, COPIES),)
            states, outputs = step_all(states, actions, *keys)
            jax.tree.map(np.asarray, outputs)
        return len(rows) * COPIES

    return play


def stepping(venv, env):
    venv.reset(seed=0)
    return stepping_vector(venv, slot_actions(env, COPIES)[:STEPS])


def craftax(env):
    from craftax.craftax_env import make_craftax_env_from_name

    game = make_craftax_env_from_name(env.name.partition("/")[2], auto_reset=True)

    def step(state, action, key):
        seen, state, *outputs = game.step(key, state, action)
        return state, (seen, outputs)

    return {PLAIN_LOOP: partial(plain_loop, env, lambda key: game.reset(key)[1], step, keyed=True)}


def robot_loop(env, game):
    def step(state, action):
        state = game.step(state, action)
        return state, (state.obs, state.reward, state.done, state.metrics)

    return plain_loop(env, game.reset, step)


def brax(env):
    from brax import envs

    name = env.name.partition("/")[2]

    def wrapper():
        from brax.envs.wrappers.gym import VectorGymWrapper

        venv = OnHost(VectorGymWrapper(envs.create(name, batch_size=COPIES)), outputs=3)
        return stepping_sb3(venv, slot_actions(env, COPIES)[:STEPS])

    found = {PLAIN_LOOP: partial(robot_loop, env, envs.create(name))}
    return found | ({WRAPPER: wrapper} if importlib.util.find_spec("gym") else {})


def playground(env):
    from brax.envs.wrappers.training import EpisodeWrapper

    def restarting(state, action, first):
        state = game.step(state, action)
        outputs = state.obs, state.reward, state.done, state.metrics
        return (select(state.done > 0, first, state), first), outputs

    # Its own auto-reset takes only a batch. Like that one, this goes back to a stored first state.
    game = EpisodeWrapper(env.upstream, env.time_limit, 1)

    def step(states, action):
        return restarting(states[0], action, states[1])

    return {PLAIN_LOOP: partial(plain_loop, env, lambda key: (game.reset(key),) * 2, step)}


def navix(env):
    def step(last, action):
        new = env.upstream.step(last, action)
        return new, (new.observation, new.reward, new.step_type)

    return {PLAIN_LOOP: partial(plain_loop, env, env.upstream.reset, step)}


def xminigrid(env):
    from xminigrid.wrappers import GymAutoResetWrapper

    game = GymAutoResetWrapper(env.upstream)

    def step(last, action):
        new = game.step(env.params, last, action)
        return new, (new.observation, new.reward, new.step_type, new.discount)

    return {PLAIN_LOOP: partial(plain_loop, env, partial(game.reset, env.params), step)}


def funcenv(env):
    game = env.upstream

    def step(state, action, key):
        new = game.transition(state, action, key)
        reward, done = game.reward(state, action, new, key), game.terminal(new, key)
        new = jnp.where(done, game.initial(key), new)
        return new, (game.observation(new, key), reward, done)

    return {
        PLAIN_LOOP: partial(plain_loop, env, game.initial, step, keyed=True),
        WRAPPER: lambda: stepping(gymnasium.make_vec("phys2d/CartPole-v1", COPIES), env),
    }


GAMES = {
    "craftax/Craftax-Classic-Symbolic-v1": craftax,
    "brax/ant": brax,
    "playground/CartpoleBalance": playground,
    "navix/Navix-DoorKey-8x8-v0": navix,
    "xminigrid/MiniGrid-DoorKey-8x8": xminigrid,
    "funcenv/CartPole-v1": funcenv,
}


def contenders(env_id):
    env = zb.make(env_id)
    return {"to_vector": lambda: stepping(zb.to_vector(env, COPIES), env), **GAMES[env_id](env)}
