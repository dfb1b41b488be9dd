"""Saved states, pickles and deep copies go on bit for bit."""

import collections
import copy
import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import zoo_bridge as zb
from tests.adapters.games import NOISE, Clock, assert_same, clock
from zoo_bridge.core.node import stored_as
from zoo_bridge.storage import pytrees
from zoo_bridge.wrappers import (
    FrameStack,
    NormalizeVecReward,
    RunningNormalizeObservation,
    TimeLimit,
)

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("state_v1.pickle")


@functools.cache
def stack(*agents):
    return NormalizeVecReward(RunningNormalizeObservation(FrameStack(clock(*agents), 2)), 0.9)


def sb3():
    pytest.importorskip("stable_baselines3")
    return zb.to_sb3(stack(), 3)


ADAPTERS = {
    "parallel": lambda: zb.to_parallel(stack()),
    "aec": lambda: zb.to_aec(stack()),
    "gymnasium": lambda: zb.to_gymnasium(stack("solo")),
    "vector": lambda: zb.to_vector(stack(), 3),
    "sb3": sb3,
}


def play(kind, env, steps):
    """Results of fixed actions, with unseeded resets where the API asks for them."""
    results = []
    for step in range(steps):
        action = step % 3
        if kind in ("parallel", "aec") and not env.agents:
            results.append(env.reset())
        if kind == "parallel":
            results.append(env.step(dict.fromkeys(env.agents, action)))
        elif kind == "aec":
            results.append(env.last())
            env.step(None if any(results[-1][2:4]) else action)
        elif kind == "gymnasium":
            results.append(env.step(action))
            if any(results[-1][2:4]):
                results.append(env.reset())
        else:
            results.append(env.step(np.full(env.num_envs, action)))
    return results


def under_way(kind):
    env = ADAPTERS[kind]()
    env.reset()
    play(kind, env, 1)  # in the AEC API, one action is now held
    return env


@pytest.mark.parametrize("kind", ADAPTERS)
def test_a_state_goes_into_the_same_adapter_or_a_new_one(kind):
    env, new = under_way(kind), ADAPTERS[kind]()
    saved = env.get_state()
    expected = play(kind, env, 20)
    for target in (env, new, new):
        target.set_state(saved)
        assert_same(play(kind, target, 20), expected)
    kinds = {type(leaf) for leaf in jax.tree.leaves(saved)}
    assert kinds <= {np.ndarray, np.int32, str, int, float, bool}


def test_a_deep_copy_goes_on_by_itself():
    env = under_way("aec")
    clone = copy.deepcopy(env)
    assert_same(play("aec", clone, 20), play("aec", env, 20))


@pytest.mark.parametrize(
    "kinds",
    [["aec", "vector"], pytest.param(["parallel", "gymnasium", "sb3"], marks=pytest.mark.sweep)],
)
def test_pickles_go_on_in_another_process(kinds, tmp_path):
    envs = {kind: under_way(kind) for kind in kinds}
    file = tmp_path / "envs.pickle"
    file.write_bytes(pickle.dumps(envs))
    program = f"""
import pathlib, pickle
from tests.adapters.test_resuming import play
file = pathlib.Path({str(file)!r})
envs = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps({{kind: play(kind, env, 20) for kind, env in envs.items()}}))
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT, timeout=600)
    results = pickle.loads(file.read_bytes())
    assert_same(results, {kind: play(kind, env, 20) for kind, env in envs.items()})


def test_frozen_statistics_and_parameters_are_part_of_the_state():
    env, new = under_way("vector"), ADAPTERS["vector"]()
    env.set_statistics(frozen=True)
    frozen = env.get_statistics()
    new.set_state(env.get_state())
    play("vector", new, 5)
    new.reset(seed=0)
    assert_same(new.get_statistics(), frozen)

    game = zb.make("zoo/matrix", payoffs=[[1.0]])
    env, new = zb.to_parallel(game), zb.to_parallel(game)
    env.reset()
    env.set_params([[7.0]])
    new.set_state(env.get_state())
    assert new.step(dict.fromkeys(new.agents, 0))[1] == {"player_0": 7, "player_1": -7}


class Taxed(Clock):
    """Pays `bonus - cost`. Its parameters are not traced."""

    def __init__(self, **params):
        super().__init__(("solo",))
        self.params = params

    def action_space(self, agent):
        return Discrete(4 if "wide" in self.params else 3)

    def with_params(self, params):
        return self.replace(params=params)

    def step(self, state, actions, key):
        state, timestep = super().step(state, actions, key)
        pay = self.params.get("bonus", 0) - self.params.get("cost", 0)
        return state, timestep.replace(reward=0 * timestep.reward + pay)


class TracedTaxed(Taxed):
    data_fields = ("params",)


@pytest.mark.parametrize("kind", [Taxed, TracedTaxed])
def test_parameters_come_back_by_name_whether_or_not_they_are_traced(kind):
    env, new = (zb.to_gymnasium(TimeLimit(kind(bonus=1.0), 9)) for _ in range(2))
    env.reset(seed=0)
    untouched = env.get_state()
    env.set_params({"cost": 3.0})
    new.set_state(pickle.loads(pickle.dumps(env)).get_state())
    env.set_state(untouched)
    assert env.step(0)[1] == 1
    env.set_state(new.get_state())
    assert env.step(0)[1] == -3


def test_parameters_that_do_not_fit_the_adapter_are_refused():
    env = zb.to_gymnasium(TracedTaxed(bonus=1.0))
    env.reset(seed=0)
    with pytest.raises(zb.ZooBridgeError, match=r"bonus.*as the params.*cost"):
        zb.to_gymnasium(TracedTaxed(cost=1.0)).set_state(env.get_state())
    with pytest.raises(zb.ZooBridgeError, match="spaces"):
        env.set_params({"wide": 1})
    assert env.step(0)[1] == 1


@pytest.mark.parametrize("kind", [Taxed, TracedTaxed])
@pytest.mark.parametrize("wrong", [np.array([1.0, 2.0]), [1.0, 2.0], jnp.ones(1)])
def test_a_parameter_keeps_its_shape(kind, wrong):
    env = zb.to_vector(kind(bonus=1.0), 2)
    with pytest.raises(zb.ZooBridgeError, match=r"params.bonus .* has the shape \(\)"):
        env.set_params({"bonus": wrong})
    assert env.game.params == {"bonus": 1.0}


class Rates(dict):
    """Parameters of the user's own class, which notes each time that it is unpickled."""

    unpickled = 0

    def __setstate__(self, _):
        Rates.unpickled += 1

    def __getstate__(self):
        return True


def test_only_plain_data_is_unpickled_without_trust():
    env, new = (zb.to_gymnasium(Taxed(bonus=1.0)) for _ in range(2))
    env.reset(seed=0)
    columns = np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3))
    plain = {"cost": jnp.asarray(2.0), "bonus": np.float32(7), "a": (columns, columns[:, ::2], "b")}
    env.set_params(plain)
    new.set_state(env.get_state())
    assert_same(new.game.params, plain)
    assert new.step(0)[1] == 5

    env.set_params(Rates(cost=4.0))
    state, before = env.get_state(), Rates.unpickled
    with pytest.raises(zb.ZooBridgeError, match="trust=True"):
        new.set_state(state)
    assert (Rates.unpickled, new.game.params["bonus"]) == (before, 7)
    new.set_state(state, trust=True)
    assert (Rates.unpickled, new.step(0)[1]) == (before + 1, -4)


def test_a_pickle_can_neither_call_nor_change_what_it_names(tmp_path):
    env, made = zb.to_gymnasium(Taxed(bonus=1.0)), tmp_path / "made"
    env.reset(seed=0)
    state = env.get_state()
    for content in (
        f"cos\nmkdir\n(V{made}\ntR.".encode(),
        b"cnumpy\ndtype\n(N(Vmarked\nI1\ndtb.",
        pickle.dumps({"params": np.array([None])}),
        pickle.dumps({"step": os.mkdir}),
        b"no pickle",
    ):
        state["layers"][0]["attributes"] = content
        with pytest.raises(zb.ZooBridgeError, match="trust=True"):
            env.set_state(state)
    assert not made.exists()


class Hidden(Taxed):
    """Its rule is in no public attribute."""

    def __init__(self, factor):
        super().__init__(bonus=1.0)
        self._scaled = lambda reward: factor * reward

    def step(self, state, actions, key):
        state, timestep = super().step(state, actions, key)
        return state, timestep.replace(reward=self._scaled(timestep.reward))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda number: Taxed(bonus=number), "params is 3, not 2"),
        (lambda number: NormalizeVecReward(clock("solo"), 1 / number), "gamma is 0.33"),
        (lambda number: zb.make("zoo/matrix", payoffs=[[number]]), "option payoffs"),
        (Hidden, "computes something else"),
    ],
)
def test_a_state_of_other_options_or_rules_is_refused_unless_asked_for(build, words):
    env, same, other = (zb.to_parallel(build(number)) for number in (2, 2, 3))
    env.reset(seed=0)
    same.set_state(env.get_state())
    with pytest.raises(zb.ZooBridgeError, match=words):
        other.set_state(env.get_state())
    other.set_state(env.get_state(), other_game=True)
    assert_same(other.get_state()["copies"], env.get_state()["copies"])


def test_a_time_limit_that_set_params_moved_is_resumed():
    pytest.importorskip("gymnax")
    game = zb.make("gymnax/Pendulum-v1")
    env, new, other = (zb.to_gymnasium(TimeLimit(game, limit)) for limit in (50, 50, 2))
    env.reset(seed=0)
    env.set_params({"max_steps_in_episode": 3})
    new.set_state(env.get_state())
    assert new.game.time_limit == 3
    assert [new.step([0.0])[3] for _ in range(3)] == [False, False, True]
    with pytest.raises(zb.ZooBridgeError, match="time limit 3"):
        other.set_state(env.get_state())


@pytest.mark.parametrize("before", ["nothing", "a reset", "a seeded reset"])
def test_clones_that_start_with_an_unseeded_reset_play_different_games(before):
    env = zb.to_gymnasium(clock("solo"))
    if before != "nothing":
        env.reset(seed=0 if before == "a seeded reset" else None)
    clones = [pickle.loads(pickle.dumps(env)) for _ in range(2)]
    first, second = ([clone.reset()[0][NOISE] for _ in range(4)] for clone in clones)
    assert first != second


class Keyed(Clock):
    """Keeps both kinds of PRNG key in its state."""

    def reset(self, key):
        state, first = super().reset(key)
        return (state, key, jax.random.key_data(key)), first

    def step(self, state, actions, key):
        inner, timestep = super().step(state[0], actions, state[1])
        return (inner, key, state[2]), timestep


@pytest.mark.parametrize("x64", [False, True])
def test_keys_in_a_games_state_are_saved(x64):
    with jax.enable_x64(x64):
        env = zb.to_vector(Keyed(), 2)
        env.reset()
        saved = pickle.loads(pickle.dumps(env.get_state()))
        expected = play("vector", env, 6)
        env.set_state(saved)
        assert_same(play("vector", env, 6), expected)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: zb.to_vector(stack(), 4), "num_envs 3"),
        (lambda: zb.to_vector(stack(), 3, "SameStep"), "autoreset_mode"),
        (lambda: zb.to_vector(clock(), 3), "the game"),
        (lambda: zb.to_vector(stack("a", "b", "c"), 3), "does not fit"),
        (lambda: zb.to_parallel(stack()), "VectorAdapter"),
    ],
)
def test_a_state_of_something_else_is_refused(other, words):
    env = other()
    with pytest.raises(zb.ZooBridgeError, match=words):
        env.set_state(under_way("vector").get_state())
    with pytest.raises(zb.ZooBridgeError, match=r"reset\(\) first"):
        env.get_state()


def test_the_keys_of_a_state_are_the_documented_ones_and_none_is_private():
    saved = under_way("vector").get_state()
    manual = (ROOT / "docs" / "resuming.md").read_text()
    for part in (saved, saved["config"], saved["copies"], saved["output"], *saved["layers"]):
        assert [key for key in part if f"`{key}`" not in manual] == []
    for kind in ADAPTERS:
        paths = jax.tree.leaves_with_path(under_way(kind).get_state())
        assert [path for path, _ in paths if "'_" in jax.tree_util.keystr(path)] == []


def test_a_record_is_stored_under_its_declared_keys_whatever_its_fields_are_called():
    before, after = (
        stored_as("score", "moves")(collections.namedtuple("Tally", fields))
        for fields in (["points", "turns"], ["total", "steps"])
    )
    saved = pytrees.as_dicts(before(np.float32(1.5), np.int32(2)))
    assert saved == {"score": 1.5, "moves": 2}
    assert pytrees.fitted(after(np.float32(0), np.int32(0)), saved) == after(total=1.5, steps=2)


def test_a_newer_or_foreign_state_says_so():
    env = under_way("vector")
    with pytest.raises(zb.ZooBridgeError, match="Upgrade"):
        env.set_state({**env.get_state(), "version": 4})
    with pytest.raises(zb.ZooBridgeError, match="not a state"):
        env.set_state("state.pickle")
    with pytest.raises(zb.ZooBridgeError, match="damaged"):
        env.set_state({**env.get_state(), "layers": []})


def test_a_stored_state_of_version_1_goes_on_as_it_did():
    saved, expected = pickle.loads(STORED.read_bytes())
    env = ADAPTERS["vector"]()
    env.set_state(saved)
    for got, wanted in zip(play("vector", env, len(expected)), expected, strict=True):
        for pair in zip(got[:4], wanted, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5)
