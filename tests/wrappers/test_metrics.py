import numpy as np
import pytest

from tests.wrappers.games import Toy
from tests.wrappers.loops import EpisodeLoop
from tests.wrappers.rollouts import COPIES, STEPS, assert_close, at, keys_for, play, quick_jit
from zoo_bridge import ZooBridgeError
from zoo_bridge.wrappers import LogWrapper, RecordEpisodeMetrics, VecEnv, get_final_step_metrics


@pytest.mark.parametrize("options", [{"knockout": True}, {"objectives": (3,)}])
def test_both_reports_equal_the_loop(options):
    trace, _ = play(RecordEpisodeMetrics(LogWrapper(Toy(**options))))
    assert trace.done.sum(axis=0).min() >= 2
    for copy in range(COPIES):
        loop = EpisodeLoop()
        for step in range(1, 1 + STEPS):
            expected = loop.step(trace.reward[step, copy], trace.done[step, copy])
            assert_close({key: at(trace.info[key], step, copy) for key in expected}, expected)
    for key in ("returned_episode", "returned_episode_returns", "timestep", "total_timestep"):
        assert not trace.info[key][0].any()


def test_stepping_a_finished_game_changes_no_metric_but_a_restart_keeps_them():
    env = VecEnv(LogWrapper(Toy()))
    trace, state = play(env)
    lengths = trace.done.argmax(axis=0)
    returns = [trace.reward[: end + 1, copy].sum() for copy, end in enumerate(lengths)]
    assert trace.info["returned_episode"].sum(axis=0).tolist() == [1] * COPIES
    _, first = quick_jit(env.restart)(state, keys_for(COPIES))
    for info in (at(trace.info, -1), first.info):
        assert_close(info["returned_episode_returns"][:, 0], np.array(returns))
        assert_close(info["returned_episode_lengths"], lengths)
        assert_close(info["total_timestep"], lengths)
    assert not first.info["timestep"].any()


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 - 3, 5 * 2**32 + 7])
def test_the_total_counts_on_past_32_bits(start):
    info = play(LogWrapper(Toy(), total_timestep=start))[0].info
    low, wraps = (info[key][:, 0].tolist() for key in ("total_timestep", "total_timestep_wraps"))
    totals = [count + 2**32 * wrapped for count, wrapped in zip(low, wraps, strict=True)]
    assert totals == list(range(start, start + STEPS + 1))


def test_reward_dim_is_inferred_and_checked():
    assert LogWrapper(Toy(objectives=(3,))).reward_dim == 3
    assert LogWrapper(Toy(), 1).reward_dim == 1
    with pytest.raises(ZooBridgeError, match="have 3 objective"):
        LogWrapper(Toy(objectives=(3,)), reward_dim=2)


def test_final_step_metrics_keep_the_ends_and_leave_the_argument_alone():
    ended = np.array([[[False, True], [False, False]], [[True, False], [False, True]]])
    metrics = {
        "is_terminal_step": ended,
        "episode_length": np.arange(8).reshape(2, 2, 2),
        "episode_return": np.arange(16.0).reshape(2, 2, 2, 2),
    }
    final, has_final = get_final_step_metrics(metrics)
    assert has_final is True
    assert {key: value.tolist() for key, value in final.items()} == {
        "episode_length": [1, 4, 7],
        "episode_return": [[2, 3], [8, 9], [14, 15]],
    }
    assert metrics["is_terminal_step"] is ended


def test_final_step_metrics_without_an_end_are_zeros():
    final, has_final = get_final_step_metrics(
        {"is_terminal_step": np.zeros((2, 3), bool), "episode_return": np.ones((2, 3))}
    )
    assert has_final is False
    assert final.keys() == {"episode_return"}
    assert final["episode_return"].tolist() == [[0] * 3] * 2


@pytest.mark.parametrize(
    "metrics", [{"episode_metrics": {}}, {"is_terminal_step": [True, False], "x": [1, 2, 3]}]
)
def test_final_step_metrics_refuse_other_dicts(metrics):
    with pytest.raises(ZooBridgeError, match="is_terminal_step"):
        get_final_step_metrics(metrics)
