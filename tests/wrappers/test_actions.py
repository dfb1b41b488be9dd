import jax
import numpy as np
from gymnasium.spaces import Box, Dict

from tests.wrappers.games import PUSH, THREE, Toy
from tests.wrappers.rollouts import COPIES, STEPS, assert_close, at, keys_for, play, quick_jit
from zoo_bridge.wrappers import ActionRepeat, ClipActions, RescaleActions

GAME = Toy(actions=(PUSH, Dict({"turn": Box(-8, -4, (2,), np.float32), "fire": THREE})))
WILD = np.random.default_rng(0).uniform(-9, 9, (STEPS, COPIES, 2)).astype(np.float32)
FIRE = np.full((STEPS, COPIES), 2, np.int32)


def received(env, values):
    trace, _ = play(env, {"zoe": values, "abe": {"turn": values, "fire": FIRE}})
    return at(trace.info["actions"], slice(1, None))


def test_actions_are_clipped_to_each_agents_bounds():
    expected = {
        "zoe": np.clip(WILD, PUSH.low, PUSH.high),
        "abe": {"turn": np.clip(WILD, -8, -4), "fire": FIRE},
    }
    assert_close(received(ClipActions(GAME), WILD), expected)


def test_actions_are_rescaled_to_each_agents_bounds():
    env = RescaleActions(GAME, -5, 3)
    push = [np.interp(WILD[..., i], [-5, 3], [PUSH.low[i], PUSH.high[i]]) for i in range(2)]
    expected = {
        "zoe": np.dstack(push),
        "abe": {"turn": np.interp(WILD, [-5, 3], [-8, -4]), "fire": FIRE},
    }
    assert_close(received(env, WILD), expected)
    assert env.action_space("abe") == Dict({"turn": Box(-5, 3, (2,), np.float32), "fire": THREE})


def test_repeats_equal_a_loop_that_stops_at_the_end():
    game = Toy(objectives=(2,), masks=True)
    env = ActionRepeat(game, 3)
    reset, single, repeated = (quick_jit(f) for f in (env.reset, game.step, env.step))
    actions, lengths = {"zoe": np.int32(1), "abe": np.int32(2)}, set()
    for first_key, *keys in keys_for(12, 3):
        state, timestep = reset(first_key)
        for key in keys[: env.time_limit]:
            expected_state, played = state, []
            for repeat_key in jax.random.split(key, 3):
                expected_state, last = single(expected_state, actions, repeat_key)
                played.append(last.reward)
                if last.done:
                    break
            state, timestep = repeated(state, actions, key)
            expected = last.replace(reward=sum(played), raw_reward=sum(played))
            assert_close((state, timestep), (expected_state, expected))
            lengths.add(len(played))
            if timestep.done:
                break
        assert timestep.done
    assert lengths == {1, 2, 3}
    assert env.time_limit == 2
