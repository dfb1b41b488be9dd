"""Run by `test_devices` in a process that has four host devices."""

import pickle

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.adapters.games import assert_same, clock
from tests.support.compiles import counting_compiles
from zoo_bridge.policies import JaxPolicy, RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population
from zoo_bridge.wrappers import RunningNormalizeObservation


def play(env, steps=8):
    actions = np.random.default_rng(0).integers(0, 3, (steps, env.num_envs))
    return [env.step(row) for row in actions]


def test_the_default_is_one_device():
    for adapt in (zb.to_vector, zb.to_parallel_vector):
        assert adapt(clock(), 8).devices == (jax.devices()[0],)
    with jax.default_device(jax.devices()[2]):
        assert zb.to_vector(clock(), 8).devices == (jax.devices()[2],)
    with pytest.raises(zb.ZooBridgeError, match="multiple of 4"):
        zb.to_vector(clock(), 6, devices=4)


def test_episodes_are_those_of_one_device_and_states_move_between_layouts():
    one, many = (zb.to_vector(clock(), 72, "SameStep", devices=count) for count in (1, 2))
    assert_same(many.reset(seed=3), one.reset(seed=3))
    assert_same(play(many), play(one))
    many.set_state(one.get_state())
    with counting_compiles() as compiles:
        assert_same(play(many), play(one))
        mask = {"reset_mask": np.arange(144) % 8 < 2}
        assert_same(many.reset(options=mask), one.reset(options=mask))
    assert compiles.names == []
    clone = pickle.loads(pickle.dumps(many))
    assert clone.devices == many.devices
    assert_same(clone.get_state(), one.get_state())


def test_statistics_span_the_devices_and_pins_find_their_copy():
    game = zb.make("zoo/matrix", rounds=3)
    pool = Population(game)
    pool.add("random", RandomPolicy())
    pool.add("fixed", JaxPolicy(lambda move, *_: move, np.int32(1)))
    stack = RunningNormalizeObservation(OpponentWrapper(game, pool))
    one, many = (zb.to_vector(stack, 8, devices=count) for count in (1, 4))
    for env in (one, many):
        env.pin("fixed", copies=[5, 6, 7])
        env.reset(seed=0)
    results = play(many)
    assert results[2][4]["opponent_id"][5:].tolist() == ["fixed"] * 3
    for got, expected in zip(results, play(one), strict=True):
        np.testing.assert_allclose(got[0], expected[0], atol=1e-4)
        assert_same(got[1:], expected[1:])
    statistics = many.get_statistics(), one.get_statistics()
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-5), *statistics)


def test_jax_arrays_stay_where_they_were_made():
    for devices in (jax.devices(), jax.devices()[2:3]):
        env = zb.to_vector(clock(), 4, array="jax", devices=devices)
        env.reset(seed=0)
        seen, reward, *_ = env.step(jax.numpy.ones(8, int))
        assert seen.devices() == set(devices)
        assert reward.tolist() == [11] * 8


def test_training_gives_the_weights_of_one_device():
    pytest.importorskip("sb3_contrib")
    from tests.fused.twins import SETTINGS, SMALL, assert_close, learned
    from zoo_bridge.fused import FusedMaskablePPO

    def trained(devices):
        env, options = zb.to_sb3(clock(), 4, devices=devices), {**SETTINGS, "critic": "global"}
        return FusedMaskablePPO("MlpPolicy", env, policy_kwargs=SMALL, **options).learn(128)

    assert zb.to_sb3(clock(), 8).devices == (jax.devices()[0],)
    assert_close(learned(trained(4)), learned(trained(1)), 1e-4)
