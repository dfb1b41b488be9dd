"""Whole games, tuned and with `ZOO_BRIDGE_TUNING=0`."""

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.conformance.setups import in_slots, made_or_skipped

COPIES, STEPS = 16, 30
# Their joints magnify float32's rounding past 1e-4 in one step, so they are compared in 64 bits.
STIFF = ("jaxmarl/halfcheetah_6x1", "jaxmarl/humanoid_9|8")


def _vector(env_id):
    return zb.to_vector(in_slots(made_or_skipped(env_id, max_cycles=STEPS // 2))[0], COPIES)


def _leaves(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _require_close(found, expected, tolerance):
    found, expected = _leaves(found), _leaves(expected)
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        if "serials" in path:  # another pool numbers its opponents anew
            continue
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[path], value, tolerance, tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(found[path], value, err_msg=path)


def _compare(env_id, monkeypatch, tolerance=1e-4):
    tuned = _vector(env_id)
    first = tuned.reset(seed=0)
    tuned.action_space.seed(0)
    history = []
    for _ in range(STEPS):
        state, actions = tuned.get_state(), tuned.action_space.sample()
        history.append((state, actions, tuned.step(actions), tuned.get_state()["runner"]["copies"]))

    monkeypatch.setenv("ZOO_BRIDGE_TUNING", "0")
    plain = _vector(env_id)
    _require_close(first, plain.reset(seed=0), tolerance)
    for state, actions, results, copies in history:
        plain.set_state(state)  # or differences in rounding would add up
        _require_close(results, plain.step(actions), tolerance)
        _require_close(copies, plain.get_state()["runner"]["copies"], tolerance)


@pytest.mark.parametrize("env_id", ["jaxmarl/MPE_simple_spread_v3", "pgx/connect_four"])
def test_tuning_changes_no_result(env_id, monkeypatch):
    _compare(env_id, monkeypatch)


@pytest.mark.sweep
@pytest.mark.parametrize("env_id", zb.env_ids())
def test_tuning_changes_no_result_in_any_game(env_id, monkeypatch):
    with jax.enable_x64(env_id in STIFF):
        _compare(env_id, monkeypatch, 1e-6 if env_id in STIFF else 1e-4)
    jax.clear_caches()
