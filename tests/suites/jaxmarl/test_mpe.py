import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import TRUNCATED, flags, play, recorded


def test_the_default_episode_is_upstreams_26_steps_and_is_truncated():
    env, _, episodes = recorded("MPE_simple_spread_v3")
    assert env.time_limit == 26
    assert [len(episode.steps) for episode in episodes] == [26] * 3
    assert flags(episodes[0].steps[-1].timestep) == TRUNCATED


@pytest.mark.parametrize("steps", [1, 40])
def test_max_cycles_is_exact_below_and_above_the_default(steps):
    (episode,) = play(zb.make("jaxmarl/MPE_simple_v3", max_cycles=steps), episodes=1)
    assert len(episode.steps) == steps
    assert flags(episode.steps[-1].timestep) == TRUNCATED


def test_the_global_state_is_the_observations_in_agent_order():
    env, _, episodes = recorded("MPE_simple_tag_v3")
    step = episodes[0].steps[3]
    expected = np.concatenate([step.timestep.observation[agent] for agent in env.agents])
    np.testing.assert_allclose(step.global_state, expected, atol=1e-6)


def test_teams():
    assert list(recorded("MPE_simple_spread_v3").env.teams) == ["team"]
    assert recorded("MPE_simple_tag_v3").env.teams == {
        "adversary": ("adversary_0", "adversary_1", "adversary_2"),
        "agent": ("agent_0",),
    }
    assert zb.make("jaxmarl/MPE_simple_world_comm_v3").teams["adversary"][0] == "leadadversary_0"


def test_facmac_has_only_its_predators_as_agents_and_its_presets_take_options():
    env = zb.make("jaxmarl/MPE_simple_facmac_6a_v1", max_cycles=50)
    assert env.teams == {"team": tuple(f"adversary_{number}" for number in range(6))}
    assert env.observation_space("adversary_0").shape == (28,)
    assert env.time_limit == 50


def test_the_options_of_mpe2_take_effect():
    env = zb.make("jaxmarl/MPE_simple_spread_v3", N=4, continuous_actions=True)
    assert (len(env.agents), env.upstream.num_landmarks) == (4, 4)
    assert env.action_space("agent_3") == Box(0, 1, (5,))
    env = zb.make("jaxmarl/MPE_simple_world_comm_v3", continuous_actions=False)
    assert env.action_space("leadadversary_0") == Discrete(20)


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_only_noise_of_size_zero_is_skipped(noise):
    game = zb.make("jaxmarl/MPE_simple_v3", u_noise=np.float32([noise]))
    state = jax.jit(game.reset)(jax.random.key(0))[0]
    actions, key = {"agent_0": 1}, jax.random.key(1)
    program = jax.make_jaxpr(lambda key: game.step(state, actions, key))(key)
    assert ("key<inert>" in str(program)) == (noise == 0)
    expected = jax.jit(game.upstream.step_env)(key, state, actions)[1]
    np.testing.assert_array_equal(jax.jit(game.step)(state, actions, key)[0].p_vel, expected.p_vel)
