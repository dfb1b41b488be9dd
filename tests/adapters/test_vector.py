"""`to_vector`, against Gymnasium's own `SyncVectorEnv` and against what the game's rules imply."""

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import zoo_bridge as zb
from tests.adapters.games import ACTION, CLOCK, NOISE, SEAT, assert_same, clock, flags_of
from tests.support.compiles import counting_compiles
from tests.wrappers.games import NESTED, PUSH, Toy

MODES = list(AutoresetMode)


def random_actions(env, steps):
    return np.random.default_rng(0).integers(0, 3, (steps, env.num_envs))


# From 33 copies on, a step restarts the finished ones in another way.
@pytest.mark.parametrize(
    ("mode", "copies"), [*((mode, 3) for mode in MODES), *((mode, 41) for mode in MODES[:2])]
)
def test_copy_i_is_a_single_environment_seeded_s_plus_i(mode, copies):
    game = clock("solo")
    ours = zb.to_vector(game, copies, mode)
    theirs = SyncVectorEnv([lambda: zb.to_gymnasium(game)] * copies, autoreset_mode=mode)
    assert ours.metadata["autoreset_mode"] is mode
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert_same(ours.reset(seed=11)[0], theirs.reset(seed=11)[0])
    for actions in random_actions(ours, 14):
        *got, info = ours.step(actions)
        *expected, expected_info = theirs.step(actions)
        for pair in zip(got, expected, strict=True):
            np.testing.assert_array_equal(*pair)
        np.testing.assert_array_equal(info["clock"], expected_info["clock"])
        assert ("final_obs" in info) == ("final_obs" in expected_info)
        ended = got[2] | got[3]
        if "final_obs" in info:
            assert_same(info["final_obs"], expected_info["final_obs"])
            assert_same(info["_final_obs"], expected_info["_final_obs"])
            for key in ("clock", "_clock"):
                last, expected_last = info["final_info"][key], expected_info["final_info"][key]
                np.testing.assert_array_equal(last[ended], expected_last[ended])
        if mode is AutoresetMode.DISABLED and ended.any():
            options = {"reset_mask": ended}
            seen, info = ours.reset(options=options)
            assert_same(info["_clock"], ended)
            assert_same(seen, theirs.reset(options=options)[0])


@pytest.mark.parametrize("mode", MODES)
def test_last_observations_are_true_and_limits_are_truncations(mode):
    env = zb.to_vector(clock(), 8, mode, global_state=True)
    seen, _ = env.reset(seed=0)
    assert seen[:, SEAT].tolist() == [0, 1] * 8
    restarting, kinds = np.zeros(16, bool), set()
    for actions in random_actions(env, 12):
        seen, reward, terminated, truncated, info = env.step(actions)
        assert seen in env.observation_space
        ended, state = terminated | truncated, info["global_state"]
        if mode is AutoresetMode.SAME_STEP and ended.any():
            assert (seen[ended, CLOCK] == 0).all()
            seen[ended] = np.stack(info["final_obs"][ended])
            state[ended] = info["final_info"]["global_state"][ended]
        assert_same((terminated, truncated), flags_of(seen))
        np.testing.assert_array_equal(state, seen[:, :2])
        np.testing.assert_array_equal(seen[:, ACTION], np.where(restarting, 0, actions))
        np.testing.assert_array_equal(reward, seen[:, ACTION] + 10 * seen[:, CLOCK])
        assert_same(seen[:, CLOCK] == 0, restarting)
        kinds |= set(zip(terminated.tolist(), truncated.tolist(), strict=True))
        restarting = ended & (mode is AutoresetMode.NEXT_STEP)
        if mode is AutoresetMode.DISABLED:
            env.reset(options={"reset_mask": ended})
    assert kinds == {(False, False), (True, False), (False, True)}


def test_an_agent_that_is_out_keeps_its_slot_until_the_copy_ends():
    env = zb.to_vector(clock(knockout=True), 8, AutoresetMode.NEXT_STEP)
    env.reset(seed=0)
    truncations = 0
    for actions in random_actions(env, 12):
        seen, reward, terminated, truncated, info = env.step(actions)
        now, ended = seen[1::2, CLOCK], terminated | truncated
        assert_same(ended[::2], ended[1::2])
        assert not truncated[1::2].any()
        assert not reward[1::2][now > 1].any()
        assert (reward[1::2][now == 1] >= 10).all()
        assert_same(info["active"][1::2], now == 0)
        assert (env.action_masks()[1::2][now > 0].sum(axis=1) == 1).all()
        truncations += truncated.sum()
    assert truncations


def test_seeds_come_as_lists_with_gaps_and_in_any_size():
    env = zb.to_vector(clock("solo"), 3)
    first = env.reset(seed=5)[0]
    assert_same(env.reset(seed=[7, None, 5])[0][[2, 0]], first[[0, 2]])
    assert (env.reset(seed=2**32 + 5)[0][:, NOISE] != first[:, NOISE]).any()
    assert (env.reset()[0][:, NOISE] != env.reset()[0][:, NOISE]).any()


def test_arrays_are_writable_and_no_later_step_changes_them():
    env, twin = (zb.to_vector(clock(), 8, AutoresetMode.SAME_STEP, global_state=True) for _ in "ab")
    env.reset(seed=0)
    twin.reset(seed=0)
    kept = []
    for actions in random_actions(env, 6):
        result = env.step(actions)
        assert_same(result, twin.step(actions))
        assert_same(env.action_masks(), twin.action_masks())
        kept += [leaf for leaf in jax.tree.leaves(result) if leaf.dtype != object]
        for array in (*kept, env.action_masks()):
            assert not any(np.shares_memory(array, other) for other in kept if other is not array)
            array[...] = 1


def test_nested_spaces_and_vector_rewards():
    env = zb.to_vector(Toy((NESTED,) * 2, (PUSH,) * 2, objectives=(2,)), 2, "SameStep")
    assert env.reset(seed=0)[0] in env.observation_space
    finals = []
    for _ in range(5):
        seen, reward, *_, info = env.step(env.action_space.sample())
        assert seen in env.observation_space
        assert reward.shape == (4, 2)
        finals += [last for last in info.get("final_obs", ()) if last is not None]
    assert finals
    assert all(last in env.single_observation_space for last in finals)


def test_steps_and_resets_compile_nothing_after_the_first():
    env = zb.to_vector(clock(), 8, global_state=True)
    env.reset()
    env.step(np.zeros(16, int))
    with counting_compiles() as compiles:
        for actions in random_actions(env, 10):
            env.step(actions)
        env.reset(seed=1)
        env.reset(options={"reset_mask": np.arange(16) < 4})
        env.step([1] * 16)
    assert compiles.names == []


def test_gymnasiums_statistics_wrapper_counts_whole_episodes():
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(zb.to_vector(clock("solo"), 3))
    env.reset(seed=0)
    for _ in range(10):
        env.step(np.zeros(3, int))
    lengths = np.array(env.length_queue)
    assert len(lengths) >= 6
    assert list(env.return_queue) == (5 * lengths * (lengths + 1)).tolist()
