"""Hanabi and Switch Riddle, in which one agent acts at a time."""

import functools

import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import TERMINATED, TRUNCATED, advance, flags, play, recorded
from zoo_bridge.core.spaces import random_member

NOTHING, TELL = 0, 2


@functools.cache
def nine_days():
    return zb.make("jaxmarl/switch_riddle", reward_all_die=0.0, max_cycles=9)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"num_agents": 4, "shuffle_player_order": True}, marks=pytest.mark.sweep)],
)
def test_in_hanabi_the_acting_player_is_the_one_who_may_not_pass(options):
    env, _, episodes = recorded("hanabi", **options)
    assert env.turn_based
    for episode in episodes:
        timesteps = [episode.first, *(step.timestep for step in episode.steps[:-1])]
        for turn, timestep in enumerate(timesteps):
            player = episode.first_state.seat_order[turn % len(env.agents)]
            assert list(np.flatnonzero(timestep.acting)) == [player]
            must_move = [not timestep.action_mask[agent][-1] for agent in env.agents]
            assert must_move == list(timestep.acting)
        assert flags(episode.steps[-1].timestep) == TERMINATED


def test_hanabi_stays_inside_its_spaces_after_illegal_moves():
    env = recorded("hanabi").env

    def anything(env, masks, key):
        return {agent: random_member(env.action_space(agent), key) for agent in env.agents}

    for episode in play(env, episodes=20, policy=anything):
        for step in episode.steps:
            assert step.timestep.observation["agent_0"] in env.observation_space("agent_0")


def test_in_switch_riddle_the_agent_in_the_room_acts():
    env, _, episodes = recorded("switch_riddle")
    assert env.turn_based
    for episode in episodes:
        for timestep in [episode.first, *(step.timestep for step in episode.steps[:-1])]:
            assert list(timestep.acting) == [timestep.observation[a][0] for a in env.agents]


@pytest.mark.parametrize(("in_the_room", "expected"), [(TELL, TERMINATED), (NOTHING, TRUNCATED)])
def test_an_answer_on_the_last_day_terminates_even_if_it_is_worth_nothing(in_the_room, expected):
    env = nine_days()
    state = recorded("switch_riddle").episodes[0].first_state.replace(step=np.int32(8))
    actions = dict.fromkeys(env.agents, TELL) | {env.agents[state.agent_in_room]: in_the_room}
    _, timestep = advance(env, state, actions)
    assert flags(timestep) == expected
    assert not timestep.reward.any()


def test_switch_riddle_lasts_max_cycles_above_its_own_limit():
    env = nine_days()
    (episode,) = play(env, 1, policy=lambda env, *_: dict.fromkeys(env.agents, NOTHING))
    assert len(episode.steps) == 9
