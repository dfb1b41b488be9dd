"""Random episodes through the bridge, with what upstream's `step_env` gives for each step."""

import functools
import pickle
import warnings
from typing import Any, NamedTuple

import cloudpickle
import jax
import jaxmarl
import numpy as np

import zoo_bridge as zb
from zoo_bridge.core.masks import random_legal_action
from zoo_bridge.core.spaces import random_member

ROBOTS = ["ant_4x2", "halfcheetah_6x1", "hopper_3x1", "humanoid_9|8", "walker2d_2x3"]

# These tests compile much and run little.
quickly_compiled = functools.partial(
    jax.jit, compiler_options={"xla_backend_optimization_level": 0}
)


class Step(NamedTuple):
    actions: dict
    state: Any
    timestep: zb.TimeStep
    global_state: Any
    upstream: Any  # observations, state, rewards, dones, info


class Episode(NamedTuple):
    first_state: Any
    first: zb.TimeStep
    steps: list[Step]


class Recording(NamedTuple):
    env: zb.Env
    upstream: Any
    episodes: list[Episode]


def random_actions(env, masks, key):
    actions = {}
    for agent, own_key in zip(env.agents, jax.random.split(key, len(env.agents)), strict=True):
        space, mask = env.action_space(agent), masks.get(agent)
        actions[agent] = (
            random_member(space, own_key)
            if mask is None
            else random_legal_action(space, mask, own_key)
        )
    return actions


_COMPILED = {}


def compiled(env, upstream_step=None):
    """The game's reset and step, which all its tests share."""

    def step(state, actions, key):
        after, timestep = env.step(state, actions, key)
        whole = None if env.state_space is None else env.global_state(after)
        beside = upstream_step and upstream_step(key, state, actions)
        return Step(actions, after, timestep, whole, beside)

    if upstream_step or env not in _COMPILED:
        _COMPILED[env] = quickly_compiled(env.reset), quickly_compiled(step)
    return _COMPILED[env]


def play(env, episodes=3, policy=random_actions, upstream_step=None):
    """Whole episodes. `upstream_step(key, state, actions)` is run beside every step."""

    @quickly_compiled
    def choose(masks, key):
        action_key, key = jax.random.split(key)
        return policy(env, masks, action_key), key

    (reset, step), played = compiled(env, upstream_step), []
    for seed in range(episodes):
        state, timestep = jax.device_get(reset(jax.random.key(seed)))
        episode = Episode(state, timestep, [])
        keys = np.random.default_rng(seed).integers(2**32, size=(1000, 2))
        for key in keys.astype(np.uint32):
            chosen = jax.tree.map(np.asarray, choose(timestep.action_mask, key))
            episode.steps.append(jax.tree.map(np.asarray, step(state, *chosen)))
            _, state, timestep, _, _ = episode.steps[-1]
            if timestep.done:
                break
        assert timestep.done
        played.append(episode)
    return played


@functools.cache
def recorded(name, **options):
    """A game that has been through pickle, played beside one that JaxMARL itself has built."""
    env = pickle.loads(cloudpickle.dumps(zb.make(f"jaxmarl/{name}", **options)))
    with warnings.catch_warnings(action="ignore"):
        upstream = jaxmarl.make(
            name, **options, **({"auto_reset": False} if name in ROBOTS else {})
        )

        def upstream_step(key, state, actions):
            if name.startswith("storm"):
                return upstream.step_env(key, state, [actions[agent] for agent in env.agents])
            everyone = {agent: actions.get(agent, np.zeros(5)) for agent in upstream.agents}
            return upstream.step_env(key, state, everyone)  # with FACMAC's scripted prey

        return Recording(env, upstream, play(env, upstream_step=upstream_step))


def advance(env, state, actions):
    """One step from a state that the test has arranged."""
    arguments = jax.tree.map(np.asarray, (state, actions, np.zeros(2, np.uint32)))
    return jax.tree.map(np.asarray, compiled(env)[1](*arguments)[1:3])


def flags(timestep):
    """The two end flags, each of which must be the same for all agents."""
    (terminated,), (truncated,) = set(timestep.terminated), set(timestep.truncated)
    return {"terminated": terminated, "truncated": truncated}


TERMINATED = {"terminated": True, "truncated": False}
TRUNCATED = {"terminated": False, "truncated": True}
