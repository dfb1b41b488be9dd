import os
import resource
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from gymnasium.spaces import Box

from tests.wrappers.games import IMAGE, NESTED, THREE, VECTOR, Toy
from tests.wrappers.loops import Moments
from tests.wrappers.rollouts import (
    COPIES,
    STEPS,
    assert_close,
    assert_observations_in_space,
    at,
    keys_for,
    play,
)
from zoo_bridge import Env, TimeStep, ZooBridgeError
from zoo_bridge.core.errors import StorageError
from zoo_bridge.wrappers import (
    AutoReset,
    MaskInObservation,
    NormalizeVecReward,
    RunningNormalizeObservation,
    VecEnv,
    load_statistics,
    save_statistics,
)

LOADED = {
    "reward": {"mean": 1.0, "var": 4.0, "count": 100.0},
    "observation": {"mean": np.float32([0, 1, 20]), "var": np.float32([1, 4, 25]), "count": 100.0},
}


def both(game):
    return NormalizeVecReward(RunningNormalizeObservation(game), 0.9)


@pytest.mark.parametrize("options", [{"knockout": True}, {"turn_based": True}])
def test_running_observations_equal_the_loop(options):
    game = Toy(**options)
    env = RunningNormalizeObservation(game, clip=1.5)
    (bare, _), (trace, state) = play(game), play(env)
    moments = Moments()
    for step in range(1, 1 + STEPS):
        seen = at(bare.info["final_observation"], step)
        moves_next = bare.acting[step] & ~bare.done[step, :, None]
        counted = moves_next if game.turn_based else bare.acting[step - 1]
        for seat, agent in enumerate(game.agents):
            moments.samples += list(seen[agent][counted[:, seat]])
        for agent in game.agents:
            expected = moments.normalize(bare.observation[agent][step], 1.5)
            assert_close(trace.observation[agent][step], expected, atol=1e-5)
            expected = moments.normalize(seen[agent], 1.5)
            assert_close(trace.info["final_observation"][agent][step], expected, atol=1e-5)
    assert_close(VecEnv(env).statistics(state), {"observation": moments.read()})
    assert_observations_in_space(env, trace)


def test_unequal_agents_and_nested_parts_have_moments_of_their_own():
    game = MaskInObservation(Toy((NESTED, IMAGE, NESTED), (THREE,) * 3, masks=True))
    env = RunningNormalizeObservation(game)
    (bare, _), (trace, state) = play(game), play(env)
    statistics = VecEnv(env).statistics(state)
    counts = {part: round(float(n)) for part, n in statistics["observation"]["count"].items()}
    samples = STEPS * COPIES
    assert counts == {
        "zoe/observation/where": 2 * samples,
        "zoe/observation/bag/2": 2 * samples,
        "zoe/observation/grid": 2 * samples,
        "abe/observation": samples,
    }
    images = bare.info["final_observation"]["abe"]["observation"][1:]
    assert_close(statistics["observation"]["mean"]["abe/observation"], images.mean(axis=(0, 1)))
    for agent in game.agents:
        seen, raw = trace.observation[agent], bare.observation[agent]
        np.testing.assert_array_equal(seen["action_mask"], raw["action_mask"])
        assert_close(env.normalizer(statistics, agent)(at(raw, -1, 0)), at(seen, -1, 0))
    assert_observations_in_space(env, trace)


def test_frozen_statistics_apply_and_stay():
    env = both(Toy()).with_statistics(LOADED, frozen=True)
    (bare, _), (trace, state) = play(Toy()), play(env)
    assert_close(trace.reward, bare.reward / 2)
    assert_close(trace.observation["abe"], (bare.observation["abe"] - [0, 1, 20]) / [1, 2, 5])
    jax.tree.map(np.testing.assert_array_equal, VecEnv(env).statistics(state), LOADED)


def test_only_the_named_statistics_thaw():
    frozen = both(Toy()).with_statistics(LOADED, frozen=True)
    env = frozen.with_statistics({"reward": LOADED["reward"]}, frozen=False)
    statistics = VecEnv(env).statistics(play(env)[1])
    assert statistics["reward"]["count"] == 100 + STEPS * COPIES
    assert statistics["observation"]["count"] == 100


def test_loading_and_freezing_compile_nothing():
    traces = []

    @jax.jit
    def reset(env, keys):
        traces.append(1)
        return env.reset(keys)[0]

    env = VecEnv(AutoReset(both(Toy())))
    fresh = reset(env, keys_for(2))
    started = reset(env.with_statistics(LOADED, frozen=True), keys_for(2))
    assert len(traces) == 1
    assert_close(env.load_statistics(fresh, LOADED), started)


class Constant(Env):
    agents = ("one",)

    def observation_space(self, agent):
        return Box(0, 10, (), np.float32)

    def action_space(self, agent):
        return THREE

    def reset(self, key):
        no = jnp.zeros(1, bool)
        observation = {"one": jnp.float32(3)}
        return (), TimeStep(observation=observation, reward=[3.0], terminated=no, truncated=no)

    def step(self, state, actions, key):
        return self.reset(key)


def test_moments_keep_moving_past_2_to_the_31_steps():
    before, steps = 2**31, 2**17
    start = {"mean": 1.0, "var": 1.0, "count": float(before)}
    env = NormalizeVecReward(RunningNormalizeObservation(Constant()), gamma=0)
    env = env.with_statistics({"reward": start, "observation": start})

    @jax.jit
    def run(env, key):
        def step(_, state):
            return env.step(state, {"one": 0}, key)[0]

        return env.statistics(jax.lax.fori_loop(0, steps, step, env.reset(key)[0]))

    share = steps / (before + steps)
    for moments in run(env, keys_for()).values():
        assert float(moments["count"]) == before + steps
        assert float(moments["mean"]) - 1 == pytest.approx(2 * share, rel=2e-3)
        assert float(moments["var"]) - 1 == pytest.approx(4 * share * (1 - share) - share, rel=2e-3)


@pytest.mark.parametrize(("low", "high"), [(0, 1e-4), (1e4, 1e4 + 1)])
def test_moments_are_right_for_tiny_spreads_and_far_means(low, high):
    space = Box(low, high, (2,), np.float32)
    env = RunningNormalizeObservation(Toy((space, space)))
    moments = Moments()
    for seen in play(env.env)[0].info["final_observation"].values():
        moments.samples += list(seen[1:].reshape(-1, 2))
    statistics = VecEnv(env).statistics(play(env)[1])
    assert_close(statistics["observation"], moments.read(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean": np.zeros(4)}, r"shape \(4,\).*needs \(3,\)"),
        ({"count": np.ones(3)}, r"needs \(\)"),
        ({"var": {"zoe": np.ones(3)}}, "same game"),
        ({"var": -np.ones(3)}, "none below 0"),
        ({"mean": np.full(3, np.nan)}, "finite"),
        ({"mean": "zero"}, "finite"),
        ({"std": np.ones(3)}, "mean, var and count"),
    ],
)
def test_statistics_that_do_not_fit_are_refused(change, message):
    env = RunningNormalizeObservation(Toy((VECTOR, VECTOR)))
    with pytest.raises(ZooBridgeError, match=message):
        env.with_statistics({"observation": {**LOADED["observation"], **change}})


def test_a_file_gives_back_what_was_saved(tmp_path):
    parts = {"zoe/bag": np.float32([[1, 2], [3, 4]]).T, "abe": jnp.float32(2)}
    statistics = {**LOADED, "observation": dict.fromkeys(("mean", "var", "count"), parts)}
    path = tmp_path / "run" / "statistics.safetensors"
    save_statistics(statistics, path)
    assert_close(load_statistics(str(path)), statistics, rtol=0, atol=0)
    assert os.listdir(path.parent) == [path.name]


def test_a_save_that_fails_leaves_the_old_file(tmp_path):
    path = tmp_path / "statistics"
    save_statistics(LOADED, path)
    with pytest.raises(ZooBridgeError, match="finite"):
        save_statistics({"reward": {"mean": np.nan}}, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(StorageError, match="cannot be written"):
            save_statistics({"reward": {"mean": np.zeros(2**18)}}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert_close(load_statistics(path), LOADED)
    assert os.listdir(tmp_path) == [path.name]


def stored(name, **metadata):
    return safetensors.numpy.save({name: np.ones(2)}, metadata or None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read"),
        (b"", "Cannot read"),
        (stored("weights"), "not written by save_statistics"),
        (stored('["a"]', format="zoo_bridge.statistics", version="1")[:-3], "Cannot read"),
        (stored("7", format="zoo_bridge.statistics", version="1"), "Cannot read"),
        (stored('["a"]', format="zoo_bridge.statistics", version="2"), "version 2.*Upgrade"),
    ],
    ids=["missing", "empty", "foreign", "cut off", "bad name", "newer"],
)
def test_other_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(StorageError, match=message):
        load_statistics(tmp_path / "file")
