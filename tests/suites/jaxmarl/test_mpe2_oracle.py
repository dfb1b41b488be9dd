"""MPE through the bridge against mpe2, from the same positions and with the same actions."""

import importlib

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import advance

MPE2_MODULES = {
    "MPE_simple_v3": "simple_v3",
    "MPE_simple_adversary_v3": "simple_adversary_v3",
    "MPE_simple_crypto_v3": "simple_crypto_v3",
    "MPE_simple_push_v3": "simple_push_v3",
    "MPE_simple_reference_v3": "simple_reference_v3",
    "MPE_simple_speaker_listener_v4": "simple_speaker_listener_v4",
    "MPE_simple_spread_v3": "simple_spread_v4",
    "MPE_simple_tag_v3": "simple_tag_v4",
    "MPE_simple_world_comm_v3": "simple_world_comm_v3",
}
CRYPTO_SCALE = 255


def state_of(name, world, template):
    """mpe2's world as a JaxMARL state."""
    state = template.replace(
        p_pos=np.array([entity.state.p_pos for entity in world.entities], np.float32),
        p_vel=np.array([entity.state.p_vel for entity in world.entities], np.float32),
    )
    first = world.agents[0]
    if "crypto" in name:
        goal, key = np.float32(first.goal_a.color), np.float32(world.agents[2].key)
        return state.replace(goal_colour=goal * CRYPTO_SCALE, private_key=key * CRYPTO_SCALE)
    if "reference" in name:  # mpe2 keeps a goal with the agent that sees it, not the one it is for
        goals = [world.landmarks.index(agent.goal_b) for agent in reversed(world.agents)]
        return state.replace(goal=np.int32(goals))
    if state.goal is None:
        return state
    goal = first.goal_b if "speaker" in name else first.goal_a
    return state.replace(goal=np.int32(world.landmarks.index(goal)))


def side_by_side(name, episodes=8, **options):
    """Each step as (our observations, our rewards, mpe2's observations, mpe2's rewards).

    Every step starts from mpe2's positions, because a collision magnifies float32 rounding.
    """
    env = zb.make(f"jaxmarl/{name}", max_cycles=25, **options)
    theirs = importlib.import_module(f"mpe2.{MPE2_MODULES[name]}").parallel_env(**options)
    assert sorted(env.agents) == sorted(theirs.possible_agents)
    for seed, agent in enumerate(env.agents):
        assert env.action_space(agent) == theirs.action_space(agent)
        theirs.action_space(agent).seed(seed)
    shapes, _ = jax.eval_shape(env.reset, jax.random.key(0))
    blank = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    for seed in range(episodes):
        theirs.reset(seed=seed)
        state = blank
        while theirs.agents:
            actions = {agent: theirs.action_space(agent).sample() for agent in env.agents}
            state, timestep = advance(env, state_of(name, theirs.unwrapped.world, state), actions)
            observations, rewards, terminated, truncated, _ = theirs.step(dict(actions))
            assert list(timestep.terminated) == [terminated[agent] for agent in env.agents]
            assert list(timestep.truncated) == [truncated[agent] for agent in env.agents]
            our_rewards = dict(zip(env.agents, timestep.reward, strict=True))
            yield timestep.observation, our_rewards, observations, rewards


def assert_close(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    assert (np.abs(ours - theirs) <= 1e-4 + 1e-7 * np.abs(theirs)).all(), (ours, theirs)


def case(name, continuous=False, default=False, **options):
    return pytest.param(
        name,
        {"continuous_actions": continuous, **options},
        marks=() if default else pytest.mark.sweep,
        id="-".join([name, "continuous" if continuous else "discrete", *options]),
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(
            case(name, continuous, default=not continuous)
            for name in MPE2_MODULES
            for continuous in (False, True)
            if "crypto" not in name
        ),
        case("MPE_simple_spread_v3", N=5, local_ratio=0.2),
        case("MPE_simple_adversary_v3", N=3),
        case("MPE_simple_tag_v3", num_adversaries=2, num_obstacles=4),
    ],
)
def test_observations_rewards_and_flags_agree(name, options):
    for observations, rewards, their_observations, their_rewards in side_by_side(name, **options):
        for agent in observations:
            assert_close(observations[agent], their_observations[agent])
            assert_close(rewards[agent], their_rewards[agent])


@pytest.mark.sweep
def test_world_comm_with_three_prey_shows_one_velocity_fewer():
    steps = side_by_side("MPE_simple_world_comm_v3", num_good=3, continuous_actions=False)
    for observations, rewards, their_observations, their_rewards in steps:
        for agent in observations:
            assert len(observations[agent]) == len(their_observations[agent]) - 2
            assert_close(rewards[agent], their_rewards[agent])


def test_crypto_has_colours_of_255_where_mpe2_has_1():
    scales = {"alice_0": CRYPTO_SCALE, "bob_0": [CRYPTO_SCALE] * 4 + [1] * 4, "eve_0": 1}
    for observations, rewards, their_observations, their_rewards in side_by_side(
        "MPE_simple_crypto_v3"
    ):
        for agent, scale in scales.items():
            assert_close(observations[agent], their_observations[agent] * scale)
        assert_close(rewards["bob_0"], CRYPTO_SCALE * their_rewards["bob_0"])
        assert_close(rewards["alice_0"], CRYPTO_SCALE * their_rewards["alice_0"])
        assert_close(rewards["eve_0"], CRYPTO_SCALE * their_rewards["eve_0"] - 254**2)


@pytest.mark.sweep
def test_tag_with_two_prey_shows_fewer_velocities_and_misplaces_a_penalty():
    misplaced = 0
    for observations, rewards, their_observations, their_rewards in side_by_side(
        "MPE_simple_tag_v3", episodes=30, num_good=2
    ):
        assert_close(
            observations["adversary_0"], np.delete(their_observations["adversary_0"], [16, 17])
        )
        assert_close(observations["agent_0"], their_observations["agent_0"][:-2])
        assert_close(rewards["adversary_0"], their_rewards["adversary_0"])
        assert_close(rewards["agent_1"], their_rewards["agent_1"])
        misplaced += abs(rewards["agent_0"] - their_rewards["agent_0"]) > 9
    assert misplaced


def test_mpe2_keeps_the_landmarks_of_tag_nearer_the_middle():
    env = zb.make("jaxmarl/MPE_simple_tag_v3")
    ours = jax.jit(jax.vmap(lambda key: env.reset(key)[0]))(jax.random.split(jax.random.key(0), 50))
    theirs, reach = importlib.import_module("mpe2.simple_tag_v4").raw_env(), 0
    for seed in range(50):
        theirs.reset(seed=seed)
        reach = max(reach, *(abs(mark.state.p_pos).max() for mark in theirs.world.landmarks))
    assert reach <= 0.9 < abs(ours.p_pos[:, 4:]).max() <= 1
