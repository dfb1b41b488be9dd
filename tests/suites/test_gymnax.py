import gzip
import itertools
import struct

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments.classic_control import CartPole
from gymnax.utils.load_mnist import load_mnist
from gymnax.wrappers import compat, purerl

import zoo_bridge as zb
from tests.suites import playing
from tests.suites.playing import assert_cut_off_after, assert_draws, assert_same, play
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, MissingExtraError

CHEAP = {
    "CartPole-v1",
    "Catch-bsuite",
    "DeepSea-bsuite",
    "FrozenLake-misc",
    "GaussianBandit-misc",
    "MemoryChain-bsuite",
    "Pendulum-v1",
}
NAMES = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]


def assert_plays_like_gymnax(env, upstream, params):
    step_env = jax.jit(upstream.step_env)
    for seed in range(3):
        moves = play(env, seed, steps=520)
        observation, state = upstream.reset(moves[0].key, params)
        assert_same(moves[0].timestep.observation["agent_0"], observation)
        for before, (actions, key, state, timestep) in itertools.pairwise(moves):
            observation, after, reward, ended, _ = step_env(
                key, before.state, actions["agent_0"], params
            )
            assert_same((timestep.observation["agent_0"], state), (observation, after))
            assert_same(timestep.reward[0], reward)
            assert timestep.terminated[0] == ended
            assert timestep.truncated[0] == (
                int(after.time) >= params.max_steps_in_episode and not ended
            )
    if env.can_render:
        assert assert_draws(env, moves[0].state).shape == assert_draws(env, state).shape
    playing.assert_traces_in_every_setting(env)


@pytest.mark.parametrize("name", playing.ids(NAMES, CHEAP))
def test_same_numbers_as_gymnax(name):
    assert_plays_like_gymnax(zb.make(f"gymnax/{name}"), *gymnax.make(name))


@pytest.mark.parametrize(
    ("name", "max_cycles"),
    [("Pendulum-v1", 3), ("Pendulum-v1", 230), ("BernoulliBandit-misc", 150)],
)
def test_max_cycles_is_exact_below_and_above_the_default(name, max_cycles):
    assert_cut_off_after(play(zb.make(f"gymnax/{name}", max_cycles=max_cycles)), max_cycles)


@pytest.mark.parametrize(
    ("name", "option"), [("MemoryChain", "memory_length"), ("UmbrellaChain", "chain_length")]
)
def test_the_time_left_may_round_to_below_zero(name, option):
    assert zb.check(zb.make(f"gymnax/{name}-bsuite", **{option: 5}), episodes=4).finished_episodes


def test_drawing_looks_for_no_screen_or_speaker(capfd):
    env = zb.make("gymnax/CartPole-v1")
    assert assert_draws(env, env.reset(jax.random.key(0))[0]).shape == (400, 600, 3)
    assert capfd.readouterr() == ("", "")


def test_options_name_arguments_or_params():
    env = zb.make("gymnax/DeepSea-bsuite", size=4, unscaled_move_cost=1)
    assert env.observation_space("agent_0").shape == (4, 4)
    upstream, params = gymnax.make("DeepSea-bsuite", size=4)
    params = params.replace(unscaled_move_cost=1.0)
    assert_plays_like_gymnax(env, upstream, params)
    assert_same(zb.make("gymnax/DeepSea-bsuite", size=4, params=params).params, env.params)


def test_cartpoles_derived_parameters_follow():
    params = zb.make("gymnax/CartPole-v1", masscart=2, length=1).params
    assert_same((params.total_mass, params.polemass_length), (2.1, 0.1))
    assert zb.make("gymnax/CartPole-v1", masscart=2, total_mass=5).params.total_mass == 5


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("CartPole-v1", {"gravty": 1.0}, "no option 'gravty'"),
        ("CartPole-v1", {"gravity": "high"}, "takes float32"),
        ("CartPole-v1", {"gravity": float("nan")}, "takes float32"),
        ("CartPole-v1", {"gravity": [1.0, 2.0]}, r"of shape \(\)"),
        ("CartPole-v1", {"params": 3}, "must be a gymnax"),
        ("CartPole-v1", {"max_steps_in_episode": 0}, "whole number"),
        ("CartPole-v1", {"max_steps_in_episode": 9, "max_cycles": 5}, "contradict"),
        ("MemoryChain-bsuite", {"memory_length": 2.5}, "takes int32"),
        ("Acrobot-v1", {"link_length_2": 2.0}, "never reads"),
        ("FrozenLake-misc", {"map_name": "5x5"}, "cannot be built"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        zb.make(f"gymnax/{name}", **options)


def test_new_params_count_without_a_recompile():
    env = zb.make("gymnax/Pendulum-v1")
    upstream, defaults = gymnax.make("Pendulum-v1")
    key, action, traces = jax.random.key(0), jnp.ones(1), []
    state, _ = env.reset(key)

    @jax.jit
    def step(env):
        traces.append(env)
        return env.step(state, {"agent_0": action}, key)[1].observation["agent_0"]

    for gravity in (10.0, 3, np.float64(4), jnp.float32(5)):
        expected = upstream.step_env(key, state, action, defaults.replace(g=float(gravity)))[0]
        for params in ({"g": gravity}, defaults.replace(g=gravity)):
            assert_same(step(env.with_params(params)), expected)
    assert len(traces) == 1
    assert env.params.g == 10
    swept = jax.vmap(lambda g: step(env.with_params({"g": g})))(jnp.float32([5, 10]))
    assert_same(swept, np.stack([expected, step(env)]))


def test_the_time_limit_follows_the_params():
    env = zb.make("gymnax/GaussianBandit-misc").with_params({"max_steps_in_episode": 120})
    assert env.time_limit == 120
    assert_cut_off_after(play(env), 120)


def test_params_may_narrow_the_spaces_and_not_widen_them():
    env = zb.make("gymnax/Pendulum-v1", max_torque=4)
    assert env.action_space("agent_0").high == 4
    assert env.with_params({"max_torque": 1}).with_params({"max_torque": 3}).params.max_torque == 3
    for wider in ({"max_torque": 5}, {"max_speed": 9}):
        with pytest.raises(IncompatibleError, match="widest values"):
            env.with_params(wider)
    with pytest.raises(KeyError, match="max_torque"):
        env.with_params({"max_torq": 1})


def test_a_subclass_plays_its_own_rules():
    class Doubled(CartPole):
        def step_env(self, key, state, action, params):
            observation, state, reward, done, _ = super().step_env(key, state, action, params)
            return observation, state, 2 * reward, done, {"x": state.x}

    moves = play(zb.wrap(Doubled()))
    assert [move.timestep.reward[0] for move in moves[:3]] == [0, 2, 2]
    assert moves[-1].timestep.info == {"x": moves[-1].state.x}


def test_wrappers_keep_their_effect_and_the_last_observation():
    game, _ = gymnax.make("Catch-bsuite")
    env = zb.wrap(purerl.LogWrapper(purerl.FlattenObservationWrapper(game)))
    moves = play(env)
    last = moves[-1].timestep
    assert last.observation["agent_0"].shape == (50,)
    assert not last.observation["agent_0"][:45].any()  # the ball has reached the bottom row
    assert last.info["returned_episode_lengths"] == len(moves) - 1 == 9
    assert_draws(env, moves[1].state)


def test_a_step_that_would_lose_the_last_observation_is_refused():
    class Scaled(purerl.GymnaxWrapper):
        def step(self, key, state, action, params=None):
            observation, *rest = self._env.step(key, state, action, params)
            return 2 * observation, *rest

    for wrapper in (Scaled, compat.LegacyStepAPIWrapper):
        with pytest.raises(IncompatibleError, match="last observation"):
            zb.wrap(wrapper(CartPole()))


def test_mnist_asks_for_its_files_and_runs_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr(load_mnist, "__defaults__", (str(tmp_path),))
    with pytest.raises(MissingExtraError, match=r"load_mnist\(\)"):
        zb.make("gymnax/MNISTBandit-bsuite")
    for split in ("train", "t10k"):
        images = struct.pack(">IIII", 0, 2, 4, 4) + bytes(range(0, 128, 4))
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        labels = struct.pack(">II", 0, 2) + bytes([3, 7])
        (tmp_path / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    env = zb.make("gymnax/MNISTBandit-bsuite")
    assert_plays_like_gymnax(env, *gymnax.make("MNISTBandit-bsuite"))
