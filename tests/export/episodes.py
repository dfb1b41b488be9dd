"""Whole episodes of a policy in its real wrappers, and the same decisions by an exported file."""

import contextlib
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Dict, Tuple

import zoo_bridge as zb
from tests.export.player import run_file
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.spaces import placeholder, random_member
from zoo_bridge.core.wrapper import layers
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.policies.conversion import as_greedy


class Tap(zb.Wrapper):
    """Reports what the game shows and gets, under all other wrappers."""

    def reset(self, key):
        state, timestep = self.env.reset(key)
        idle = {agent: placeholder(self.action_space(agent)) for agent in self.agents}
        return state, self.noted(timestep, idle)

    def step(self, state, actions, key):
        state, timestep = self.env.step(state, actions, key)
        return state, self.noted(timestep, actions)

    def noted(self, timestep, actions):
        actions = jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), dict(actions))
        info = {"seen": timestep.observation, "masks": timestep.action_mask, "got": actions}
        return timestep.replace(info=info)


def tapped(stack):
    *wrappers, game = layers(stack)
    stack = Tap(game)
    for wrapper in reversed(wrappers):
        stack = wrapper.replace(env=stack)
    return stack


def play(stack, policy, agents, steps, copies):
    """By step and copy: the game's outputs, who acted, its actions, and their probabilities."""
    stack, first = tapped(stack), agents[0]
    policy = greedy = policy.fitted(stack.observation_space(first), stack.action_space(first))
    with contextlib.suppress(UnsupportedError):
        greedy = as_greedy(policy)

    def step(carry, key):
        state, timestep, memories, over = carry
        actions, odds, acting = {}, {}, timestep.acting & ~over
        for index, agent in enumerate(stack.agents):
            view = timestep.observation[agent], timestep.action_mask.get(agent)
            if agent not in agents:
                actions[agent] = RandomPolicy(stack.action_space(agent)).act(*view, key)
                continue
            with contextlib.suppress(UnsupportedError):
                odds[agent] = policy.probabilities(memories[agent], *view)
            memory, actions[agent] = greedy.step(memories[agent], *view, key)
            keep = lambda new, old, acts=acting[index]: jnp.where(acts, new, old)  # noqa: E731
            memories = {**memories, agent: jax.tree.map(keep, memory, memories[agent])}
        state, after = stack.step(state, actions, key)
        record = timestep.info, acting, after.info["got"], odds
        return (state, after, memories, over | after.done), record

    def episode(key):
        start = *stack.reset(key), dict.fromkeys(agents, policy.initial_memory()), False
        return jax.lax.scan(step, start, jax.random.split(key, steps))[1]

    keys = jax.random.split(jax.random.key(0), copies)
    return jax.device_get(jax.jit(jax.vmap(episode, out_axes=1))(keys))


def named(name, space, value):
    if not isinstance(space, Dict | Tuple):
        return {name: np.asarray(value, space.dtype)}
    parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    return {
        port: array
        for key, part in parts
        for port, array in named(f"{name}.{key}", part, value[key]).items()
    }


def run_file_alone(path, episodes):
    script = Path(__file__).with_name("player.py")
    given = pickle.dumps((str(path), episodes))
    done = subprocess.run([sys.executable, script], input=given, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def assert_plays_alike(path, stack, policy, agents=None, steps=12, copies=3, run=run_file):
    """The file, given the bare game's observations, decides as the policy does in `stack`."""
    game, agents = stack.unwrapped, agents or stack.agents
    shown, acting, got, odds = play(stack, policy, agents, steps, copies)
    episodes, expected = [], []
    for agent in agents:
        index = game.agents.index(agent)
        inputs = named("observation", game.observation_space(agent), shown["seen"][agent])
        if agent in shown["masks"]:
            inputs["action_mask"] = shown["masks"][agent]
        inputs["agent"] = np.full((steps, copies), index)
        outputs = named("action", game.action_space(agent), got[agent])
        if agent in odds:
            outputs["probabilities"] = odds[agent]
        # Copies that act at the same steps share a batch.
        turns = acting[..., index].T
        for pattern in np.unique(turns, axis=0):
            rows, times = (turns == pattern).all(axis=1), np.flatnonzero(pattern)
            episodes.append([{k: x[time, rows] for k, x in inputs.items()} for time in times])
            expected += [{k: x[time, rows] for k, x in outputs.items()} for time in times]
    for result, wanted in zip(run(path, episodes), expected, strict=True):
        assert result.keys() == wanted.keys()
        for name, found in result.items():
            own = wanted[name]
            if name == "probabilities":  # without the actions that padding added
                assert not own[:, found.shape[1] :].any()
                own = own[:, : found.shape[1]]
            np.testing.assert_allclose(found, own, rtol=0, atol=1e-5, err_msg=name, strict=True)
    decisions = {row.tobytes() for one in expected for rows in one.values() for row in rows}
    assert len(decisions) > 2, "the policy hardly reacts, so the comparison shows little"


class Noise(zb.Env):
    """Random observations in any spaces, and for some agents random action masks."""

    def __init__(self, observations, actions, masked=False, turn_based=False):
        self.observations, self.actions, self.masked = observations, actions, masked
        self.agents = tuple(f"agent_{index}" for index in range(len(actions)))
        self.turn_based = turn_based

    def observation_space(self, agent):
        return self.observations[self.agents.index(agent)]

    def action_space(self, agent):
        return self.actions[self.agents.index(agent)]

    def reset(self, key):
        return self.step(jnp.int32(-1), None, key)

    def step(self, time, actions, key):
        time, count = time + 1, len(self.agents)
        keys = dict(zip(self.agents, jax.random.split(key, count), strict=True))
        masks = {}
        for agent in self.agents * self.masked:
            space = self.action_space(agent)
            sizes = np.ravel(getattr(space, "nvec", None) if space.shape else space.n)
            parts = [jax.random.permutation(keys[agent], int(size)) > 0 for size in sizes]
            masks[agent] = jnp.concatenate(parts)
        return time, zb.TimeStep(
            observation={a: random_member(self.observation_space(a), keys[a]) for a in keys},
            action_mask=masks,
            acting=((jnp.arange(count) == time % count) | (not self.turn_based)) & (time < 10),
            reward=jnp.ones(count) * (time > 0),
            terminated=jnp.full(count, time >= 10),
            truncated=jnp.zeros(count, bool),
        )
