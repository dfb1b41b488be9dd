import dataclasses

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.support.compiles import counting_compiles
from zoo_bridge.core.errors import import_extra


def test_a_timestep_fills_in_its_defaults_and_is_frozen():
    step = zb.TimeStep(observation={}, reward=[1, 2, 3], terminated=[1, 0, 0], truncated=[0, 1, 0])
    assert step.acting.tolist() == [False, False, True]
    assert (step.raw_reward.dtype, step.raw_reward.tolist()) == (np.float32, [1, 2, 3])
    assert not step.done
    assert step.replace(truncated=[0, 1, 1]).done
    with pytest.raises(dataclasses.FrozenInstanceError):
        step.reward = 0


def test_an_env_is_an_argument_whose_data_changes_without_a_compile():
    @jax.jit
    def paid(env, key):
        return env.step(env.reset(key)[0], dict.fromkeys(env.agents, 0), key)[1].reward

    game, key = zb.wrappers.TimeLimit(zb.make("zoo/matrix", payoffs=[[1.0]]), 3), jax.random.key(0)
    other = game.with_params([[5.0]])
    assert paid(game, key).tolist() == [1, -1]
    with counting_compiles() as compiles:
        assert paid(other, key).tolist() == [5, -5]
    assert compiles.names == []
    assert paid(game, jax.random.PRNGKey(0)).tolist() == [1, -1]


def test_a_missing_extra_comes_with_its_install_command():
    with pytest.raises(ImportError, match=r'pip install "\.\[pgx\]"') as caught:
        import_extra("a_package_that_does_not_exist", "pgx", "This game")
    assert isinstance(caught.value, zb.ZooBridgeError)
