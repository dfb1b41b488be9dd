"""A Python game in the whole product: it gets each move once, and its errors reach the user."""

import copy
import functools
import gc
import multiprocessing
import pickle
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from mpe2 import simple_spread_v4
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.tictactoe import tictactoe

import zoo_bridge as zb
from tests.cli.conftest import _own_imports, result_of, shell  # noqa: F401
from tests.suites.pettingzoo import games
from tests.suites.pettingzoo.games import MADE, Bet, Heap, Mishap, Relay
from zoo_bridge import league, wrappers
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    ResetNeededError,
    StorageError,
    UnsupportedError,
)
from zoo_bridge.policies import JaxPolicy, RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population, evaluate

ALONE = [[agent] for agent in Heap.possible_agents]
FAILS_ON = 1002
FRAGILE = functools.partial(Heap, fails_on=FAILS_ON)


@pytest.fixture(scope="module")
def heap():
    return zb.wrap(FRAGILE, teams=ALONE)


@pytest.fixture(scope="module")
def against_random(heap):
    return with_opponents(heap)


@pytest.fixture(scope="module")
def _program(against_random):
    """Adapters share their compiled code while one of them lives."""
    return zb.to_vector(against_random, 4)


@pytest.fixture
def venv(against_random, _program):
    return zb.to_vector(against_random, 4)


@pytest.fixture(autouse=True)
def _fresh_log():
    MADE.clear()


def with_opponents(game, learner="ann"):
    pool = Population(game)
    pool.add("random", RandomPolicy())
    return OpponentWrapper(game, pool, learner=learner)


def play(venv, steps, seed=None, infos=None):
    """The actions, observations, rewards and ends of random legal play, each by step and copy."""
    infos, random, rows = infos or venv.reset(seed=seed)[1], np.random.default_rng(0), []
    for _ in range(steps):
        actions = (random.random(infos["action_mask"].shape) * infos["action_mask"]).argmax(axis=1)
        observations, rewards, terminated, truncated, infos = venv.step(actions)
        rows.append((actions, observations, rewards, terminated | truncated))
    return [np.array(column) for column in zip(*rows, strict=True)]


def returns_of(seed, moves):
    """Each agent's return when the game is stepped directly, and whether it is over."""
    game, returns = Heap(), dict.fromkeys(Heap.possible_agents, 0.0)
    MADE.pop()
    game.reset(seed=seed)
    for agent, action in moves:
        while game.terminations[game.agent_selection]:
            game.step(None)
        assert game.agent_selection == agent
        game.step(action)
        returns = {one: total + game.rewards.get(one, 0) for one, total in returns.items()}
    return returns, all(game.terminations.values())


@pytest.mark.parametrize(
    ("copies", "mode"), [(3, AutoresetMode.NEXT_STEP), (37, AutoresetMode.SAME_STEP)]
)
def test_a_game_gets_each_move_once_and_no_other(against_random, copies, mode):
    venv = zb.to_vector(wrappers.TimeLimit(against_random, 3), copies, autoreset_mode=mode)
    actions, _, rewards, ended = play(venv, 30, seed=0)
    assert [game.episodes[0][0] for game in MADE] == list(range(copies))
    for index, game in enumerate(MADE):
        counts = np.ones(30, bool)
        if mode is AutoresetMode.NEXT_STEP:
            counts[1:] = ~ended[:-1, index]
        own = [[move for agent, move in moves if agent == "ann"] for _, moves in game.episodes]
        assert [move for moves in own for move in moves] == actions[counts, index].tolist()
        played = [episode for episode, moves in zip(game.episodes, own, strict=True) if moves]
        paid = sum(returns_of(*episode)[0]["ann"] for episode in played)
        assert rewards[:, index].sum() == pytest.approx(paid)
        # An episode in which the learner has not moved ended before its turn, or is running.
        unplayed = [episode for episode in game.episodes[:-1] if episode not in played]
        assert all(returns_of(*episode)[1] for episode in unplayed)
        assert ended[:, index].sum() in (len(played), len(played) - 1)


def test_a_repeated_action_stops_where_a_wrapper_ends_the_episode():
    game = wrappers.ActionRepeat(wrappers.TimeLimit(zb.wrap(Relay), 3), 2)
    env = zb.to_parallel(game)
    env.reset(seed=0)
    while env.agents:
        env.step({agent: env.action_space(agent).sample() for agent in env.agents})
    assert len(MADE[-1].episodes[0][1]) == 3


def test_a_seed_repeats_the_episodes_and_a_partial_reset_leaves_the_others(venv):
    first = play(venv, 20, seed=5)
    np.testing.assert_equal(play(venv, 20, seed=5), first)
    assert not np.array_equal(play(venv, 20, seed=6)[1], first[1])
    before = copy.deepcopy([game.episodes for game in MADE])
    venv.reset(seed=[None, 77, None, None], options={"reset_mask": np.arange(4) == 1})
    changed = [game.episodes != old for game, old in zip(MADE, before, strict=True)]
    assert changed == [False, True, False, False]
    assert MADE[1].episodes[len(before[1])][0] == 77


def test_evaluation_scores_the_episodes_that_were_played_and_closes_its_games(heap):
    result = evaluate(heap, RandomPolicy(), RandomPolicy(), episodes=70, learner="bob")
    played = [returns_of(*one) for game in MADE for one in game.episodes if one[1]]
    assert all(over for _, over in played)
    assert sorted(result.returns) == sorted(returns["bob"] for returns, _ in played)
    assert len(MADE) <= 64
    assert all(game.closed for game in MADE)


def test_an_error_arrives_as_itself_and_a_reset_goes_on(venv):
    with pytest.raises(Mishap, match="A landslide") as caught:
        play(venv, 5, seed=FAILS_ON - 2)
    text = "".join(traceback.format_exception(caught.value))
    assert "sub-environment 2 of heap" in text
    assert 'raise Mishap("the heap"' in text
    with pytest.raises(ResetNeededError):
        venv.step(np.zeros(4, int))
    play(venv, 5, seed=0)
    venv.close()
    assert [game.closed for game in MADE] == [True] * 4


def test_an_error_in_an_evaluation_or_a_check_arrives_too():
    broken = []
    game = zb.wrap(lambda: Bet(lambda *_: (1 / (not broken), -1)))
    broken.append(True)
    with pytest.raises(ZeroDivisionError):
        evaluate(game, RandomPolicy(), episodes=2)
    assert "step raised ZeroDivisionError" in str(zb.check(game, raise_on_problems=False))


def test_a_state_cannot_be_stepped_twice(heap):
    key, step = jax.random.key(0), jax.jit(heap.step)
    state, _ = jax.jit(heap.reset)(key)
    actions = dict.fromkeys(heap.agents, 1)
    assert heap.fault(step(state, actions, key)[1].info) is None
    again = step(state, actions, key)[1]
    assert np.isnan(again.reward).all()
    assert "stepped twice" in str(heap.fault(again.info))
    assert len(MADE[0].episodes[0][1]) == 1


def test_a_saved_state_resumes_and_needs_trust(against_random, venv):
    infos = venv.reset(seed=0)[1]
    saved = pickle.loads(pickle.dumps(venv.get_state()))
    expected = play(venv, 10, infos=infos)
    other = zb.to_vector(against_random, 4)
    with pytest.raises(StorageError, match="trust=True"):
        other.set_state(saved)
    for adapter in (other, venv):
        adapter.set_state(saved, trust=True)
        np.testing.assert_equal(play(adapter, 10, infos=infos), expected)


def test_a_saved_board_keeps_the_stones_that_its_own_pickle_drops():
    env = zb.to_aec(zb.wrap(connect_four.env))
    env.reset()
    env.step(3)
    saved = env.get_state()
    env.reset()
    env.set_state(saved, trust=True)
    env.step(3)
    assert env.last()[0][:, 3].sum() == 2


def test_the_copy_of_an_adapter_has_games_of_its_own():
    env = zb.to_aec(zb.wrap(Heap))
    env.reset(seed=0)
    original, clone = MADE[-1], copy.deepcopy(env)
    with pytest.raises(ResetNeededError, match="copy of an adapter"):
        clone.step(1)
    clone.reset()
    clone.step(1)
    assert original.episodes == [(0, [])]


def test_adapters_on_one_game_do_not_disturb_each_other(against_random, venv):
    expected = play(venv, 30, seed=3)
    with ThreadPoolExecutor(2) as threads:
        adapters = [zb.to_vector(against_random, 4) for _ in range(2)]
        for result in threads.map(lambda adapter: play(adapter, 30, seed=3), adapters):
            np.testing.assert_equal(result, expected)


def test_nothing_is_kept_of_past_episodes(venv):
    def objects_after_playing():
        for seed in range(10):
            play(venv, 10, seed=seed)
        for game in MADE:
            game.episodes[:-1] = []
        gc.collect()
        return len(gc.get_objects())

    before = objects_after_playing()
    assert objects_after_playing() - before < 100  # in about 120 episodes
    assert len(MADE) == 4


def test_workers_play_the_same_episodes_and_report_errors(venv):
    spread = zb.to_vector(with_opponents(zb.wrap(FRAGILE, teams=ALONE, workers=2)), 4)
    MADE.clear()
    found = play(spread, 20, seed=1)
    assert not MADE
    np.testing.assert_equal(found, play(venv, 20, seed=1))
    infos = spread.reset(seed=2)[1]
    venv.set_state(spread.get_state(), trust=True)
    np.testing.assert_equal(play(venv, 5, infos=infos), play(spread, 5, infos=infos))
    with pytest.raises(Mishap, match="A landslide") as caught:
        play(spread, 5, seed=FAILS_ON - 3)
    text = "".join(traceback.format_exception(caught.value))
    assert "sub-environment 3 of heap" in text
    assert 'raise Mishap("the heap"' in text
    spread.close()
    assert not multiprocessing.active_children()


def test_a_worker_that_dies_is_an_error():
    env = zb.to_aec(zb.wrap(functools.partial(FRAGILE, exits=True), workers=2))
    env.reset(seed=FAILS_ON)
    with pytest.raises(ResetNeededError, match="worker process of heap has died"):
        env.step(1)
    env.reset(seed=0)
    env.step(1)
    env.close()


def test_frames_are_the_games_own(heap):
    frames = list(league.replay(heap, RandomPolicy(), seed=0))
    (game,) = MADE
    taken = np.cumsum([0, *(move for _, move in game.episodes[0][1])])
    assert [frame[0, 0, 0] for frame in frames] == list(game.left + taken[-1] - taken)
    assert game.closed
    ours = zb.to_aec(zb.wrap(tictactoe.env), render_mode="rgb_array")
    theirs = tictactoe.env(render_mode="rgb_array")
    for env in (ours, theirs):
        env.reset()
        env.step(4)
    np.testing.assert_array_equal(ours.render(), theirs.render())


@pytest.mark.parametrize(
    ("pay", "players", "teams"),
    [
        (lambda a, b, c: [a + b] * 3, 3, {"team": ("0", "1", "2")}),
        (lambda a, b: [a - b, b - a], 2, {"0": ("0",), "1": ("1",)}),
        (lambda a, b, c: [a, -2 * a, a], 3, {"0": ("0", "2"), "1": ("1",)}),
        (lambda a, b: [a, b], 2, None),
        (lambda a, b: [-1, -1], 2, None),
        (lambda a, b: [0, 0], 2, None),
        (lambda a, b, c: [a - b, b - c, c - a], 3, None),
    ],
)
def test_sides_are_taken_only_where_they_are_plain(pay, players, teams):
    game = zb.wrap(lambda: Bet(pay, players))
    if teams:
        assert game.teams == teams
    else:
        with pytest.raises(InvalidArgumentError, match="teams="):
            evaluate(game, RandomPolicy(), RandomPolicy())


def test_games_that_differ_only_in_a_function_are_told_apart():
    pays = [lambda a, b: [a, -a], lambda a, b: [a, -a], lambda a, b: [b, -b]]
    first, same, other = (zb.to_parallel(zb.wrap(functools.partial(Bet, pay))) for pay in pays)
    first.reset()
    same.set_state(first.get_state(), trust=True)
    with pytest.raises(IncompatibleError, match="computes something else"):
        other.set_state(first.get_state(), trust=True)


def test_a_game_may_itself_run_in_jax():
    inner = zb.make("zoo/matrix", payoffs=[[1, -2], [-2, 1]])
    first = zb.to_parallel(inner)  # while it lives, the others share its compiled code
    game = zb.wrap(lambda: zb.to_parallel(inner), teams=[[one] for one in first.possible_agents])
    assert set(np.abs(evaluate(game, RandomPolicy(), RandomPolicy(), 8).returns)) <= {1, 2}


def test_ctrl_c_inside_the_game_stops_the_call(venv, monkeypatch):
    venv.reset(seed=0)
    monkeypatch.setattr(MADE[1], "step", lambda action: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        venv.step(np.ones(4, int))


def test_an_instance_is_copied_with_its_changes_and_left_alone():
    instance = simple_spread_v4.parallel_env()  # which holds a screen and a font
    instance.unwrapped.max_cycles = 3
    venv = zb.to_sb3(zb.wrap(instance), 2)
    venv.reset()
    assert [venv.step(np.zeros(6, int))[2].all() for _ in range(3)] == [False, False, True]
    assert instance.unwrapped.steps == 0
    with pytest.raises(UnsupportedError, match="cannot be pickled"):
        venv.get_state()


def test_options_reach_the_game_and_max_cycles_is_its_own():
    game = zb.make("mpe2.simple_spread_v4:env", N=2, max_cycles=40, teams=[["agent_0", "agent_1"]])
    assert not game.turn_based
    assert evaluate(game, RandomPolicy(), episodes=1).lengths.tolist() == [40]
    with pytest.raises(InvalidArgumentError, match="has a limit of 25 steps"):
        zb.make(f"{games.__name__}:spread", max_cycles=40)


def test_a_game_that_only_claims_simultaneous_moves_is_played_in_turns():
    class Boasting(Heap):
        metadata = Heap.metadata | {"is_parallelizable": True}

    assert zb.wrap(Boasting).turn_based


def test_check_passes_a_sound_game(against_random):
    assert zb.check(against_random).finished_episodes == 16


def locked():
    game = Heap()
    game.lock = threading.Lock()
    return game


def started(game, copies=1):
    return zb.to_sb3(game, copies).reset()


PEEKING = JaxPolicy(lambda *_: 0, reads_state=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda heap: league.nash_conv(zb.wrap(tictactoe.env), RandomPolicy()), None, "Python"),
        (lambda heap: evaluate(heap, PEEKING), UnsupportedError, "reads_state"),
        (lambda _: zb.wrap(locked()), InvalidArgumentError, "cannot be copied"),
        (lambda _: zb.wrap(Heap, teams=[["ann"]]), InvalidArgumentError, "exactly one side"),
        (lambda _: zb.wrap(Heap, workers=0), InvalidArgumentError, "workers"),
        (lambda _: zb.wrap(Bet), InvalidArgumentError, "function without arguments"),
        (lambda heap: zb.wrap(heap, workers=2), InvalidArgumentError, "not yet wrapped"),
        (lambda _: zb.wrap(Bet(lambda *_: [[1, 2]] * 2)), IncompatibleError, "one number"),
        (lambda _: started(zb.wrap(Bet(as_chosen, shown=0.5))), IncompatibleError, "its space"),
        (lambda _: started(zb.wrap(Bet(as_chosen, shown=[0, 1]))), None, "its space"),
        (lambda _: started(zb.wrap(functools.cache(lambda: Bet(as_chosen))), 2), None, "same game"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(heap, call, error, message):
    with pytest.raises(error or zb.ZooBridgeError, match=message):
        call(heap)


def as_chosen(*actions):
    return actions


TUG = '''
from tests.suites.pettingzoo.games import Bet

class Tug(Bet):
    """{about}"""

    def __init__(self, stake=1):
        super().__init__(lambda a, b: [{sign}stake * a, b])
'''


@pytest.mark.sweep
@pytest.mark.usefixtures("_own_imports")
def test_a_run_keeps_its_sides_and_knows_its_game(shell, result_of):  # noqa: F811
    for file, about, sign in [("tug", "A", ""), ("worded", "B", ""), ("changed", "A", "-")]:
        Path(f"{file}.py").write_text(TUG.format(about=about, sign=sign))
    train = "train tug.py:Tug --steps 32 --copies 4 --episodes 8 --out run"
    error = shell(train).err
    assert "--set teams=" in error
    assert "takes Python" not in error
    assert not Path("run").exists()
    result_of(train, "--set", "teams=[['0'], ['1']]", "--set", "workers=2")
    result_of("evaluate run --episodes 8 --game worded.py:Tug")
    assert "computes something else" in shell("evaluate run --game changed.py:Tug").err
    assert "another game" in shell("evaluate run --game tug.py:Tug --set stake=2").err


def test_a_policy_plays_the_twin_of_its_game_in_jax():
    ours, twin = zb.wrap(connect_four.env), zb.make("pgx/connect_four")
    leftmost = JaxPolicy(lambda _, board, mask, key: (mask * (1 + board[-1, :, 1])).argmax())
    lengths = [evaluate(game, leftmost, episodes=2).lengths.tolist() for game in (ours, twin)]
    assert lengths[0] == lengths[1]
    assert min(lengths[0]) >= 7
