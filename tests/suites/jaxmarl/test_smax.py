import flax.linen
import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import TERMINATED, TRUNCATED, advance, flags, play, recorded

STOP = 4


def after_deaths(name, dead, step=0):
    env, _, episodes = recorded(name)
    state = episodes[0].first_state
    units = getattr(state, "state", state)
    alive = ~np.isin(np.arange(10), dead)
    units = units.replace(
        unit_alive=alive, unit_health=units.unit_health * alive, step=np.int32(step)
    )
    state = units if name == "SMAX" else state.replace(state=units)
    return advance(env, state, dict.fromkeys(env.agents, STOP))[1]


@pytest.mark.parametrize(
    ("dead", "step", "expected", "won"),
    [
        (range(5, 10), 0, TERMINATED, True),
        (range(5, 10), 100, TERMINATED, True),
        (range(5), 100, TERMINATED, False),
        (range(10), 0, TERMINATED, False),
        ([0, 9], 100, TRUNCATED, False),
    ],
)
def test_ends_against_the_heuristic(dead, step, expected, won):
    timestep = after_deaths("HeuristicEnemySMAX", dead, step)
    assert flags(timestep) == expected
    assert timestep.info["won_episode"] == won


@pytest.mark.parametrize(
    ("dead", "winners"), [(range(5), range(5, 10)), (range(5, 10), range(5)), (range(10), [])]
)
def test_each_side_learns_whether_it_won(dead, winners):
    timestep = after_deaths("SMAX", dead)
    assert flags(timestep) == TERMINATED
    assert list(np.flatnonzero(timestep.agent_info["won_episode"])) == list(winners)


def test_a_dead_unit_stays_in_the_game_and_does_not_act():
    timestep = after_deaths("SMAX", [1, 7])
    assert flags(timestep) == {"terminated": False, "truncated": False}
    assert list(np.flatnonzero(~timestep.acting)) == [1, 7]
    assert list(np.flatnonzero(timestep.action_mask["ally_1"])) == [STOP]


@pytest.mark.parametrize(("name", "dead"), [("SMAX", [1, 7]), ("HeuristicEnemySMAX", [1])])
def test_alive_tells_the_dead_from_the_survivors_at_the_limit(name, dead):
    assert recorded(name).episodes[0].first.agent_info["alive"].all()
    timestep = after_deaths(name, [1, 7], step=100)
    assert list(np.flatnonzero(~timestep.agent_info["alive"])) == dead


@pytest.mark.parametrize("name", ["SMAX", "HeuristicEnemySMAX"])
def test_masks_and_global_state_are_upstreams(name):
    env, upstream, episodes = recorded(name)
    masks_of = jax.jit(upstream.get_avail_actions)
    for step in episodes[0].steps:
        np.testing.assert_allclose(step.global_state, step.upstream[0]["world_state"], atol=1e-5)
        available = masks_of(step.state)
        for agent in env.agents:
            np.testing.assert_array_equal(step.timestep.action_mask[agent], available[agent])


def test_a_scenario_by_name_with_unequal_sides():
    env = zb.make("jaxmarl/SMAX", scenario="3s_vs_5z", max_cycles=150)
    assert {side: len(agents) for side, agents in env.teams.items()} == {"ally": 3, "enemy": 5}
    assert (env.action_space("ally_0").n, env.action_space("enemy_0").n) == (10, 8)
    assert (env.time_limit, env.upstream.max_steps) == (150, 149)


class Standing:
    def __init__(self, count):
        self.count = count

    def sample(self, seed):
        return jax.numpy.full(self.count, STOP)


class StandingPolicy(flax.linen.Module):
    def __call__(self, observations):
        return Standing(len(observations)), None


@pytest.mark.sweep
def test_a_learned_enemy_plays_its_policy_until_max_cycles():
    env = zb.make(
        "jaxmarl/LearnedPolicyEnemySMAX", policy=StandingPolicy(), params={}, max_cycles=120
    )
    (episode,) = play(env, 1, policy=lambda env, *_: dict.fromkeys(env.agents, STOP))
    assert len(episode.steps) == 120
    assert flags(episode.steps[-1].timestep) == TRUNCATED


def test_its_own_compute_reward_does_not_make_it_a_game_with_goals():
    game = zb.make("jaxmarl/SMAX", num_allies=1, num_enemies=1)
    assert hasattr(game.upstream, "compute_reward")
    assert not hasattr(zb.to_gymnasium(zb.wrappers.Centralize(game)), "compute_reward")
