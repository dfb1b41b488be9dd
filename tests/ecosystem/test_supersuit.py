"""SuperSuit's wrappers, each against what it should make of the bare game, and its route to SB3."""

import numpy as np
import pytest
import supersuit as ss
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import PPO

import zoo_bridge as zb
from tests.ecosystem.games import Lasting, parallel_episode
from tests.wrappers.games import IMAGE, PUSH, VECTOR, Toy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def vectors():
    return zb.to_parallel(Lasting())


@pytest.fixture(scope="module")
def images():
    return zb.to_parallel(Lasting(observation=IMAGE, action=PUSH))


def sights(env, agent="abe", choose=lambda *_: 0):
    first, steps = parallel_episode(env, 0, choose)
    seen = [first[agent], *(step[0][agent] for step in steps)]
    assert all(env.observation_space(agent).contains(one) for one in seen)
    return np.array(seen)


def arrived(env, action, agent="abe"):
    """The action as the game got it."""
    env.reset(seed=0)
    return env.step(dict.fromkeys(env.agents, action))[4][agent][f"actions/{agent}"]


def normalized(seen):
    return (seen - VECTOR.low) / (VECTOR.high - VECTOR.low)


def shifted(seen):
    return np.concatenate([np.zeros_like(seen[:1]), seen[:-1]])


@pytest.mark.parametrize(
    ("wrap", "expect"),
    [
        (lambda env: ss.dtype_v0(env, np.float64), lambda seen: seen),
        (lambda env: ss.reshape_v0(env, (3, 1)), lambda seen: seen[..., None]),
        (ss.normalize_obs_v0, normalized),
        (
            lambda env: ss.agent_indicator_v0(ss.normalize_obs_v0(env)),
            lambda seen: np.c_[normalized(seen), [[0, 1]] * len(seen)],
        ),
        (lambda env: ss.frame_skip_v0(env, 2), lambda seen: seen[[0, 2, 4, 5]]),
        (
            lambda env: ss.frame_stack_v2(env, 2),
            lambda seen: np.c_[np.r_[seen[:1], seen[:-1]], seen],
        ),
        (
            lambda env: ss.max_observation_v0(env, 2),
            lambda seen: np.maximum(np.r_[seen[:1], seen[:-1]], seen),
        ),
    ],
    ids=["dtype", "reshape", "normalize", "indicator", "skip", "stack", "max"],
)
def test_observation_wrappers(vectors, wrap, expect):
    np.testing.assert_allclose(sights(wrap(vectors)), expect(sights(vectors)), rtol=1e-5)


@pytest.mark.parametrize(
    ("wrap", "expect"),
    [
        (ss.flatten_v0, lambda seen: seen.reshape(len(seen), -1)),
        (lambda env: ss.color_reduction_v0(env, "G"), lambda seen: seen[..., 1]),
        (lambda env: ss.delay_observations_v0(env, 1), shifted),
        (
            lambda env: ss.frame_stack_v1(env, 2),
            lambda seen: np.concatenate([shifted(seen), seen], -1),
        ),
        (
            lambda env: ss.resize_v1(env, 6, 4, linear_interp=False),
            lambda seen: seen.repeat(2, 1).repeat(2, 2),
        ),
    ],
    ids=["flatten", "color", "delay", "stack", "resize"],
)
def test_image_wrappers(images, wrap, expect):
    bare, wrapped = (sights(env, choose=lambda *_: PUSH.low) for env in (images, wrap(images)))
    np.testing.assert_array_equal(wrapped, expect(bare))


def test_action_wrappers(images, vectors):
    assert arrived(ss.clip_actions_v0(images), np.float32([9, -9])).tolist() == [2, 0]
    mirrored = ss.action_lambda_v1(vectors, lambda action, _: 2 - action, lambda space: space)
    assert arrived(mirrored, 0) == 2
    _, steps = parallel_episode(ss.sticky_actions_v0(vectors, 0.999), 0)
    assert [infos["abe"]["actions/abe"] for *_, infos in steps] == [0] * 5


@pytest.mark.parametrize(
    ("wrap", "expect"),
    [
        (lambda env: ss.clip_reward_v0(env, 0, 1), lambda rewards: rewards.clip(0, 1)),
        (lambda env: ss.reward_lambda_v0(env, lambda r: -2 * r), lambda rewards: -2 * rewards),
    ],
)
def test_reward_wrappers(vectors, wrap, expect):
    bare, wrapped = (
        np.array([step[1]["abe"] for step in parallel_episode(env, 0)[1]])
        for env in (vectors, wrap(vectors))
    )
    assert not np.allclose(bare, wrapped)
    np.testing.assert_allclose(wrapped, expect(bare))


def test_padding_makes_unequal_agents_alike():
    spaces = (Box(0, 1, (2,)), Box(0, 1, (4,))), (Discrete(2), Discrete(5))
    env = zb.to_parallel(Toy(*spaces))
    padded = ss.pad_action_space_v0(ss.pad_observations_v0(env))
    np.testing.assert_array_equal(
        sights(padded, "zoe"), np.pad(sights(env, "zoe"), [(0, 0), (0, 2)])
    )
    assert (arrived(padded, 4, "zoe"), arrived(padded, 4, "abe")) == (0, 4)


def test_black_death_keeps_an_agent_that_is_out():
    env = zb.to_parallel(Lasting(knockout=True))
    bare = [step[0] for step in parallel_episode(env, 0)[1]]
    kept = [step[0] for step in parallel_episode(ss.black_death_v3(env), 0)[1]]
    assert ["abe" in seen for seen in bare] == [True, True, False, False, False]
    for ours, theirs in zip(bare, kept[:-1], strict=True):  # it adds a step of its own
        np.testing.assert_array_equal(theirs["abe"], ours.get("abe", 0))
        np.testing.assert_array_equal(theirs["zoe"], ours["zoe"])


def test_wrappers_take_the_aec_and_gymnasium_adapters_too(vectors):
    env = ss.frame_stack_v2(ss.normalize_obs_v0(zb.to_aec(vectors.game)), 2)
    env.reset(seed=0)
    for turns, agent in enumerate(env.agent_iter(100), 1):
        observation, _, terminated, truncated, _ = env.last()
        assert env.observation_space(agent).contains(observation), turns
        env.step(None if terminated or truncated else 0)
    assert turns == 12
    single = ss.frame_skip_v0(ss.normalize_obs_v0(zb.to_gymnasium(Lasting(1))), 5)
    single.reset(seed=0)
    assert single.step(0)[3]


def test_concatenated_copies_play_different_games(vectors):
    env = zb.to_parallel(vectors.game)
    env.reset(seed=0)  # as in PettingZoo's tutorials
    venv = ss.concat_vec_envs_v1(ss.pettingzoo_env_to_vec_env_v1(env), 2)
    first, _ = venv.reset()
    assert len(np.unique(first, axis=0)) == 4


def test_the_route_to_sb3_plays_the_games_of_to_vector_and_trains(vectors):
    venv = ss.concat_vec_envs_v1(
        ss.pettingzoo_env_to_vec_env_v1(vectors), 2, base_class="stable_baselines3"
    )
    native = zb.to_vector(vectors.game, 2, "SameStep")
    np.testing.assert_allclose(venv.venv.reset(seed=7)[0], native.reset(seed=7)[0], rtol=1e-6)
    for _ in range(12):
        observations, rewards, dones, _ = venv.step(np.arange(4) % 3)
        expected = native.step(np.arange(4) % 3)
        np.testing.assert_allclose(observations, expected[0], rtol=1e-6)
        np.testing.assert_allclose(rewards, expected[1], rtol=1e-6)
        np.testing.assert_array_equal(dones, expected[2] | expected[3])
    assert PPO("MlpPolicy", venv, n_steps=16, batch_size=64).learn(128).num_timesteps == 128
