"""Games that are saved in mid-episode go on against the same opponents, with their memories."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.selfplay.bids import BIDS, Bids, counter, pool_of, refill
from zoo_bridge.policies import JaxPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population

GAME = Bids(steps=4, at_once=True)
COPIES = 16


def _wander(pace, memory, observation, mask, key):
    memory = {"place": memory["place"] + pace * jax.random.uniform(key, (2,))}
    return memory, memory["place"].sum().astype(int) % BIDS


def wanderer(pace):
    """Its bids follow from all the chance that it has met in the episode."""
    return JaxPolicy(_wander, np.float32(pace), memory={"place": np.zeros(2, np.float32)})


def adapter(pool, **options):
    return zb.to_vector(OpponentWrapper(GAME, pool, **options), COPIES, "SameStep")


def play(venv, steps):
    """Each step's observations and rewards, and the opponents of the games that it ended."""
    trace = []
    for _ in range(steps):
        observations, rewards, _, _, infos = venv.step(np.zeros(COPIES, int))
        names = infos.get("final_info", {}).get("opponent_id", [])
        trace.append((observations.tobytes(), rewards.tolist(), list(names)))
    return trace


def met(trace):
    return [set(names) for *_, names in trace if names]


@pytest.fixture(scope="module")
def compiled():
    pool = pool_of(GAME, a=counter(0), b=wanderer(1))
    return pool, adapter(pool)


@pytest.fixture
def midway(compiled):
    """Half-way through games against three opponents, of which one has left and one is pinned."""
    pool, venv = compiled
    refill(pool, gone=counter(5), slow=wanderer(3), fast=wanderer(9), rare=counter(2, 3))
    pool.spec.update_prob_list({"gone": 0.4, "slow": 0.3, "fast": 0.3})
    venv.pin()
    venv.reset(seed=0)
    venv.pin("rare", "player_1", copies=[3])
    play(venv, 1)
    pool.remove("gone")
    play(venv, 1)
    return pool, venv


def test_a_state_rewinds_the_games_and_brings_back_an_opponent_that_was_let_go(midway):
    pool, venv = midway
    state = venv.get_state()
    expected = play(venv, 10)
    assert met(expected)[:2] == [{"gone", "slow", "fast"}, {"slow", "fast", "rare"}]
    venv.pin("fast")
    pool.add("unplayed", counter(0))
    play(venv, 1)
    with pytest.raises(zb.ZooBridgeError, match=r"'gone'.*JaxPolicy.*trust=True"):
        venv.set_state(state)
    venv.set_state(pickle.loads(pickle.dumps(state)), trust=True)
    assert play(venv, 10) == expected
    assert "gone" not in pool


def test_running_games_keep_their_saved_weights_where_the_pool_has_others(midway):
    pool, venv = midway
    state, expected = venv.get_state(), play(venv, 2)
    refill(pool, slow=counter(1), other=wanderer(1))
    venv.set_state(state, trust=True)
    assert [step[1:] for step in play(venv, 2)] == [step[1:] for step in expected]
    assert met(play(venv, 4)) == [{"slow", "other", "rare"}]


def test_a_state_is_refused_where_the_learner_has_other_seats(midway):
    pool, venv = midway
    with pytest.raises(zb.ZooBridgeError, match=r"'learner': None.*'learner': 'player_1'"):
        adapter(pool, learner="player_1").set_state(venv.get_state())


def resume(folder):
    """Runs in another process, where the pool's serials and groups come out otherwise."""
    code = {"slow": _wander, "fast": _wander, "rare": counter(0)}
    unpickled, state = pickle.loads((folder / "saved").read_bytes())
    rebuilt = adapter(Population.load(folder / "pool", GAME, code))
    rebuilt.set_state(state, trust=True)
    (folder / "trace").write_bytes(pickle.dumps([play(unpickled, 10), play(rebuilt, 10)]))


def test_another_process_goes_on_bit_for_bit(midway, tmp_path):
    pool, venv = midway
    pool.save(tmp_path / "pool")
    (tmp_path / "saved").write_bytes(pickle.dumps((venv, venv.get_state())))
    script = f"import pathlib, sys, {__name__} as test; test.resume(pathlib.Path(sys.argv[1]))"
    subprocess.run(
        [sys.executable, "-c", script, tmp_path], cwd=Path(__file__).parents[2], check=True
    )
    assert pickle.loads((tmp_path / "trace").read_bytes()) == [play(venv, 10)] * 2


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [pickled, pytest.param(copy.deepcopy, marks=pytest.mark.sweep)])
def test_a_clone_goes_on_and_follows_a_pool_of_its_own(clone):
    # A lambda comes back from a pickle as another function, which the clone's pool must share.
    nameless = JaxPolicy(lambda _, memory, *seen: (memory + 1, memory), memory=np.int32(3))
    pool = pool_of(GAME, gone=nameless, kept=nameless)
    original = adapter(pool)
    original.reset(seed=0)
    play(original, 1)
    pool.remove("gone")
    twin = clone(original)
    for own in (pool, twin.game.populations[0]):
        own.add("new", own["kept"])
    expected = play(original, 7)
    assert met(expected) == [{"gone", "kept"}, {"kept", "new"}]
    assert play(twin, 7) == expected
