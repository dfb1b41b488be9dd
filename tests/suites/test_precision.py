import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.own.walks import JaxMarlWalk
from tests.suites.playing import assert_same, play
from tests.suites.test_crazyrl import Climb


@pytest.mark.parametrize("env_id", ["pgx/tic_tac_toe", "gymnax/MetaMaze-misc", "jumanji/Maze-v0"])
def test_a_game_that_fails_with_64_bits_plays_as_with_32(env_id):
    expected = play(zb.make(env_id), steps=9)
    with jax.enable_x64(True):
        moves = play(zb.make(env_id), steps=9)
    assert_same([move.timestep for move in moves], [move.timestep for move in expected])


def test_a_game_that_can_use_64_bits_does():
    with jax.enable_x64(True):
        last = play(zb.make("gymnax/Pendulum-v1"), steps=2)[-1]
    assert last.state.theta.dtype == np.float64


def test_params_still_change_in_32_bits():
    with jax.enable_x64(True):
        env = zb.make("gymnax/MetaMaze-misc").with_params({"reward": 2})
    assert (env.params.reward, env.params.reward.dtype) == (2, np.float32)


@pytest.mark.parametrize("suite", ["jaxmarl", "crazyrl"])
def test_a_users_game_that_fails_with_64_bits_plays_in_any_suite(suite):
    def in_32_bits(value):
        return jax.lax.add(jnp.asarray(value), jnp.ones(jnp.shape(value)).astype(jnp.float32))

    class Narrow(Climb):
        def observe(self, state):
            return in_32_bits(super().observe(state))

    drones, walker = Narrow(), JaxMarlWalk.having(pay=lambda *_: in_32_bits(jnp.zeros(())))
    with jax.enable_x64(True):
        game, policy = (walker, lambda step: 0) if suite == "jaxmarl" else (drones, None)
        moves = play(zb.wrap(game), policy=policy)
    assert moves[-1].timestep.truncated.all()
