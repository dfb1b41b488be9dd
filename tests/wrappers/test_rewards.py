import jax
import numpy as np
import pytest

from tests.wrappers.games import Toy
from tests.wrappers.loops import Moments, RewardLoop
from tests.wrappers.rollouts import COPIES, STEPS, assert_close, keys_for, play, quick_jit
from zoo_bridge.wrappers import LinearizeReward, NormalizeVecReward, VecEnv


@pytest.mark.parametrize("objectives", [(), (3,)])
def test_normalized_rewards_equal_the_loop(objectives):
    env = NormalizeVecReward(Toy(objectives=objectives), 0.9)
    trace, state = play(env)
    np.testing.assert_array_equal(trace.raw_reward, play(env.env)[0].reward)
    loop = RewardLoop(COPIES, 0.9)
    for step in range(1, 1 + STEPS):
        assert_close(trace.reward[step], loop.step(trace.raw_reward[step], trace.done[step]))
    assert_close(VecEnv(env).statistics(state), {"reward": loop.moments.read()})


def test_finished_copies_add_nothing_and_still_share_the_moments():
    env = NormalizeVecReward(Toy(), 0.9)
    trace, state = play(env, auto_reset=False)
    loop = RewardLoop(COPIES, 0.9)
    for step in range(1, 1 + STEPS):
        loop.step(trace.raw_reward[step], trace.done[step], ~trace.done[step - 1])
    for copy in range(COPIES):
        held = env.statistics(jax.tree.map(lambda leaf, copy=copy: leaf[copy], state))
        assert_close(held, {"reward": loop.moments.read()})


def test_rivals_are_scaled_by_their_own_returns_while_they_are_in():
    trace, _ = play(NormalizeVecReward(Toy(rivals=True, knockout=True), 0.9))
    moments, returns = Moments(), np.zeros((COPIES, 2))
    for step in range(1, 1 + STEPS):
        returns = 0.9 * returns * (1 - trace.done[step, :, None]) + trace.raw_reward[step]
        moments.samples += list(returns[trace.acting[step - 1]])
        expected = trace.raw_reward[step] / np.sqrt(moments.read()["var"] + 1e-8)
        assert_close(trace.reward[step], expected)
    assert not trace.acting.all()
    assert 0.5 < np.abs(trace.reward).max() < 5


def test_an_abandoned_episode_leaves_no_return_behind():
    env = NormalizeVecReward(Toy(), 0.9)
    actions, keys = dict.fromkeys(env.agents, 0), keys_for(4)

    @quick_jit
    def interrupted():
        state, before = env.step(env.reset(keys[0])[0], actions, keys[1])
        state, after = env.step(env.restart(state, keys[2])[0], actions, keys[3])
        return env.statistics(state)["reward"], before.raw_reward.sum(), after.raw_reward.sum()

    statistics, *rewards = interrupted()
    moments = Moments()
    moments.samples = rewards
    assert_close(statistics, moments.read())


def test_linearized_rewards_equal_the_dot_product():
    weights = [0.5, -2.0, 0.25]
    env = LinearizeReward(Toy(objectives=(3,)), weights)
    trace, vectors = play(env)[0], play(env.env)[0].reward
    assert_close(trace.reward, vectors @ weights)
    for kept in (trace.info["vector_reward"], trace.agent_info["vector_reward"], trace.raw_reward):
        np.testing.assert_array_equal(kept, vectors)
    assert env.reward_space("zoe").shape == ()


def test_weights_can_be_traced():
    game, key = Toy(objectives=(2,)), keys_for()

    def reward(weights):
        env = LinearizeReward(game, weights)
        return env.step(env.reset(key)[0], dict.fromkeys(game.agents, 0), key)[1]

    steps = quick_jit(jax.vmap(reward))(np.eye(2))
    assert_close(steps.reward.T, steps.raw_reward[0])
