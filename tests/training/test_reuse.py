"""A second run in a process compiles nothing, unless its game has changed."""

import jax.numpy as jnp
import numpy as np
import pytest

import zoo_bridge as zb
from tests.cli.test_runs import assert_same
from tests.support.compiles import counting_compiles
from tests.training.test_steering import SMALL, Draw
from zoo_bridge.league import SB3Oracle, psro
from zoo_bridge.training import train

PRIZES = np.zeros(5000, np.float32)  # large, since a printed program might shorten that


class Lookup(Draw):
    def step(self, state, actions, key):
        return (), self._at(jnp.array(PRIZES)[2500 + actions["ann"], None], True)


def test_a_sweep_compiles_once_and_its_trials_leave_no_trace_in_each_other(tmp_path):
    def trial(name, seed, **ppo):
        settings = {"copies": 16, "episodes": 8, "ppo": SMALL["ppo"] | ppo, "seed": seed}
        return train("zoo/kuhn_poker", tmp_path / name, 128, **settings)

    first = trial("first", 0)
    with counting_compiles() as compiled:
        other, again = trial("other", 1, learning_rate=0.1, ent_coef=0.5), trial("again", 0)
    assert not compiled.names
    assert_same(again.populations["latest"], first.populations["latest"])
    assert again.history[-1].scores == first.history[-1].scores != other.history[-1].scores


def test_a_game_that_has_changed_is_compiled_again(tmp_path):
    game = Lookup()
    for prize in (1, 2):
        PRIZES[2500:2502] = prize
        run = train(game, tmp_path / str(prize), 64, episodes=8, **SMALL)
        assert run.history[-1].returns[0] == run.final_scores[0].mean_return == prize
    with pytest.raises(zb.ZooBridgeError, match="computes something else"):
        train(game, tmp_path / "1", resume=True)


def test_a_leagues_responses_share_one_program():
    oracle = SB3Oracle(timesteps=64, num_envs=16, ppo=SMALL["ppo"])
    options = {"oracle": oracle, "shared": True, "solver": "latest"}
    psro("zoo/rock_paper_scissors", 1, **options)
    with counting_compiles() as compiled:
        psro("zoo/rock_paper_scissors", 3, **options)
    assert not [name for name in compiled.names if "rollout" in name]
