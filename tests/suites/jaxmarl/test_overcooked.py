import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import TRUNCATED, flags, play, recorded
from zoo_bridge.core.learnable import learnable_observation_space


@pytest.mark.parametrize("name", ["overcooked", "overcooked_v2"])
def test_shaped_rewards_arrive_per_agent_and_the_end_is_a_truncation(name):
    env, _, episodes = recorded(name)
    steps = [step for episode in episodes for step in episode.steps]
    ours = [step.timestep.agent_info["shaped_reward"] for step in steps]
    theirs = [[step.upstream[4]["shaped_reward"][agent] for agent in env.agents] for step in steps]
    np.testing.assert_array_equal(ours, theirs)
    assert np.any(ours)
    assert len(episodes[0].steps) == 400
    assert flags(episodes[0].steps[-1].timestep) == TRUNCATED


def test_a_shaped_reward_weight_changes_the_reward_and_not_the_raw_one():
    env = zb.make("jaxmarl/overcooked", shaped_reward_weight=0.5, max_cycles=450)
    (episode,) = play(env, episodes=1)
    timesteps = [step.timestep for step in episode.steps]
    bonus = np.array([timestep.reward - timestep.raw_reward for timestep in timesteps])
    np.testing.assert_allclose(2 * bonus, [t.agent_info["shaped_reward"] for t in timesteps])
    assert bonus.any()
    assert len(timesteps) == 450


def test_the_first_versions_counts_are_not_taken_for_an_image():
    space = zb.make("jaxmarl/overcooked", layout="coord_ring").observation_space("agent_0")
    assert (space.shape, space.dtype) == ((5, 5, 26), np.uint8)
    assert learnable_observation_space(space).dtype == np.float32
