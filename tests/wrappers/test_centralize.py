import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tests.wrappers.games import IMAGE, PUSH, THREE, VECTOR, Toy
from tests.wrappers.rollouts import (
    COPIES,
    STEPS,
    assert_close,
    assert_observations_in_space,
    at,
    moments,
    play,
    sampled_actions,
)
from zoo_bridge.wrappers import Centralize


def sent_and_received(env, trace):
    received = at(trace.info["actions"], slice(1, None))
    return sampled_actions(env, STEPS, COPIES)["agent_0"], received


def test_one_agent_sees_acts_and_earns_for_all():
    actions = MultiDiscrete([2, 3]), Discrete(3, start=1)
    game = Toy((VECTOR, IMAGE), actions, masks=True, knockout=True, objectives=(2,))
    env = Centralize(game)
    (trace, _), (bare, _) = play(env), play(game)
    assert (env.agents, dict(env.teams)) == (("agent_0",), {"team": ("agent_0",)})
    assert env.action_space("agent_0") == MultiDiscrete([2, 3, 3], start=[0, 0, 1])
    assert_observations_in_space(env, trace)
    assert_close(trace.observation, {"agent_0": bare.observation})
    assert_close(trace.reward, bare.reward.sum(axis=2, keepdims=True))
    assert_close(trace.raw_reward, trace.reward)
    assert_close(trace.agent_info["seat"], bare.agent_info["seat"][:, :, None])
    sent, received = sent_and_received(env, trace)
    assert_close(received, {"zoe": sent[..., :2], "abe": sent[..., 2]})
    for moment in moments():
        own, joint = at(bare, *moment), at(trace, *moment)
        assert joint.truncated == own.truncated.any()
        assert joint.terminated == own.terminated.all()
        abe = own.action_mask["abe"]
        if not own.acting[1]:
            abe = np.arange(3) == abe.argmax()
        assert_close(joint.action_mask["agent_0"], np.append(own.action_mask["zoe"], abe))
    assert trace.truncated.any()
    assert not bare.acting.all()


def test_continuous_actions_join_into_one_box():
    env = Centralize(Toy(actions=(Box(-3, 3, (2, 1), np.float32), PUSH), turn_based=True))
    assert env.action_space("agent_0") == Box(np.float32([-3, -3, -1, 0]), np.float32([3, 3, 2, 5]))
    assert not env.turn_based
    sent, received = sent_and_received(env, play(env)[0])
    assert_close(received, {"zoe": sent[..., :2, None], "abe": sent[..., 2:]})


def test_mixed_actions_stay_by_agent():
    env = Centralize(Toy(actions=(THREE, PUSH)))
    assert env.action_space("agent_0") == Dict({"zoe": THREE, "abe": PUSH})
    assert_close(*sent_and_received(env, play(env)[0]))
