import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.playing import assert_same, play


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
