import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

from tests.wrappers.games import PUSH, THREE, VECTOR, Toy
from tests.wrappers.rollouts import (
    COPIES,
    STEPS,
    assert_close,
    assert_observations_in_space,
    play,
    sampled_actions,
)
from zoo_bridge.wrappers import PadSpaces


def padded(game):
    env = PadSpaces(game)
    trace, _ = play(env)
    assert_observations_in_space(env, trace)
    assert env.observation_space("zoe") == env.observation_space("abe")
    assert env.action_space("zoe") == env.action_space("abe")
    return env, trace, sampled_actions(env, STEPS, COPIES)


def test_vectors_gain_zeros_and_padded_actions_are_masked():
    game = Toy((VECTOR, Box(2, 3, (5,), np.int32)), (THREE, Discrete(5)), masks=True)
    (env, trace, sent), (bare, _) = padded(game), play(game)
    grown = [(0, 0), (0, 0), (0, 2)]
    for field in ("observation", "action_mask"):
        own = getattr(bare, field)
        assert_close(getattr(trace, field), {"zoe": np.pad(own["zoe"], grown), "abe": own["abe"]})
    assert (sent["zoe"] > 2).any()
    assert_close(trace.info["actions"]["zoe"][1:], np.where(sent["zoe"] > 2, 0, sent["zoe"]))
    assert_close(trace.info["actions"]["abe"][1:], sent["abe"])
    expected = Box(np.float32([0, -4, 2, 0, 0]), np.float32([3, 3, 30, 3, 3]))
    assert env.observation_space("zoe") == expected


def test_a_game_without_masks_gets_them_for_each_component():
    game = Toy(actions=(MultiDiscrete([2, 3], start=[1, 0]), MultiDiscrete([2, 2, 2])))
    env, trace, sent = padded(game)
    assert env.action_space("zoe") == MultiDiscrete([3, 3, 2])
    assert (trace.action_mask["zoe"] == [0, 1, 1, 1, 1, 1, 1, 0]).all()
    assert (trace.action_mask["abe"] == [1, 1, 0, 1, 1, 0, 1, 1]).all()
    assert_close(trace.info["actions"]["zoe"][1:], np.maximum(sent["zoe"][..., :2], [1, 0]))


def test_nested_grids_and_continuous_actions():
    spaces = [Dict({"map": Box(1, 9, shape, np.uint8), "x": THREE}) for shape in [(1, 3), (2, 2)]]
    game = Toy(spaces, (PUSH, Box(-7, 7, (3,), np.float32)))
    (_, trace, sent), (bare, _) = padded(game), play(game)
    expected = np.zeros((1 + STEPS, COPIES, 2, 3))
    expected[..., :2] = bare.observation["abe"]["map"]
    assert_close(trace.observation["abe"], {**bare.observation["abe"], "map": expected})
    assert_close(trace.info["actions"]["zoe"][1:], sent["zoe"][..., :2].clip(PUSH.low, PUSH.high))
    assert not trace.action_mask
