"""SBX learns on `to_sb3`."""

import importlib

import jax
import numpy as np

import zoo_bridge as zb
from tests.ecosystem.consumers import require, run_example
from tests.ecosystem.games import Drawn
from tests.wrappers.games import PUSH

require("sbx")


def test_sac_updates_its_actor_from_the_slots_of_several_agents():
    venv = zb.to_sb3(Drawn(action=PUSH), 2)
    model = importlib.import_module("sbx").SAC("MlpPolicy", venv, learning_starts=16, batch_size=16)
    before = jax.tree.leaves(jax.device_get(model.policy.actor_state.params))
    model.learn(64)
    after = jax.tree.leaves(model.policy.actor_state.params)
    assert all(np.isfinite(leaf).all() for leaf in after)
    assert not all(map(np.array_equal, before, after))
    assert model.ep_info_buffer


def test_the_example_learns():
    assert run_example("sbx", "--steps", 30_000) > 100  # random play lasts 22 steps
