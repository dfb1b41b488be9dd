import jax
import numpy as np
import pytest

from tests.wrappers.games import PUSH, Toy
from tests.wrappers.rollouts import (
    COPIES,
    STEPS,
    assert_close,
    at,
    keys_for,
    play,
    quick_jit,
    sampled_actions,
)
from zoo_bridge import Wrapper, ZooBridgeError, wrappers
from zoo_bridge.wrappers import AutoReset, TimeLimit, VecEnv


def test_vec_env_and_auto_reset_equal_a_loop_over_copies_and_episodes():
    game = Toy(masks=True)
    trace, _ = play(game)
    actions, keys = sampled_actions(game, STEPS, COPIES), keys_for(1 + STEPS, COPIES)
    reset, step = quick_jit(game.reset), quick_jit(game.step)
    for copy in range(COPIES):
        state, shown = reset(keys[0, copy])
        assert_close(at(trace.observation, 0, copy), shown.observation)
        for now in range(1, 1 + STEPS):
            step_key, reset_key = jax.random.split(keys[now, copy])
            state, last = step(state, at(actions, now - 1, copy), step_key)
            got = at(trace, now, copy)
            assert_close(got.info["final_observation"], last.observation)
            assert_close(got.info["final_global_state"], game.global_state(state))
            state, shown = reset(reset_key) if last.done else (state, last)
            for field in ("reward", "terminated", "truncated"):
                assert_close(getattr(got, field), getattr(last, field))
            for field in ("observation", "action_mask", "acting"):
                assert_close(getattr(got, field), getattr(shown, field))
    assert trace.terminated.any()
    assert trace.truncated.any()
    assert (trace.done[:, 0] != trace.done[:, 1]).any()


def test_the_place_of_the_marks_in_a_stack_changes_nothing():
    def stack(env):
        env = wrappers.FrameStack(wrappers.ClipActions(env), 2)
        return wrappers.NormalizeVecReward(wrappers.LogWrapper(env), 0.9)

    game = Toy(actions=(PUSH, PUSH))
    inside, _ = play(stack(AutoReset(VecEnv(game))))
    outside, _ = play(VecEnv(AutoReset(stack(game))))
    jax.tree.map(np.testing.assert_array_equal, inside, outside)


def test_no_reset_runs_while_no_copy_has_ended():
    resets = []

    class Counted(Wrapper):
        def reset(self, key):
            jax.debug.callback(lambda: resets.append(1))
            return self.env.reset(key)

    trace, _ = play(Counted(Toy()))
    jax.effects_barrier()
    steps_with_an_end = trace.done.any(axis=1).sum()
    assert len(resets) == 1 + steps_with_an_end < STEPS


def test_vec_env_batches_the_global_state_by_its_keys():
    env = VecEnv(Toy())
    state, timestep = quick_jit(env.reset)(jax.random.split(jax.random.key(0), 5))
    assert timestep.reward.shape == (5, 2)
    np.testing.assert_array_equal(env.global_state(state)["clock"], state["clock"])


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_vec_env_refuses_a_single_key(make_key):
    with pytest.raises(ZooBridgeError, match="one key for each sub-environment"):
        VecEnv(Toy()).reset(make_key(0))


def test_time_limit_truncates_who_is_still_in():
    game = Toy(knockout=True)
    bare, _ = play(game, auto_reset=False)
    limited, _ = play(TimeLimit(game, 3), auto_reset=False)
    np.testing.assert_array_equal(limited.terminated[:4], bare.terminated[:4])
    assert not limited.truncated[:3].any()
    np.testing.assert_array_equal(limited.truncated[3], ~bare.terminated[3])
    assert limited.truncated[3].any()
    assert not limited.acting[3].any()


def test_time_limit_restarts_with_the_episode():
    trace, _ = play(TimeLimit(Toy(), 2))
    assert trace.done[2::2].all()
    assert not trace.done[1::2].any()


def test_time_limit_declares_the_tighter_limit():
    assert (TimeLimit(Toy(), 3).time_limit, TimeLimit(Toy(), 9).time_limit) == (3, 5)
