"""Whole games, tuned and compiled as a user's are, against `ZOO_BRIDGE_TUNING=0`."""

import itertools

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.conformance.setups import in_slots, made_or_skipped
from tests.support.compiles import quick_compiles
from zoo_bridge.tuning import kernel, replay

STEPS = 30
# Their joints magnify float32's rounding past 1e-4 in one step, so they are compared in 64 bits.
STIFF = ("jaxmarl/halfcheetah_6x1", "jaxmarl/humanoid_9|8")
# As stiff, and no fixed tolerance holds for their forces. Their steps are compared with
# what the untuned step makes of a state whose last bits are changed.
JOINTED = ("brax/halfcheetah", "brax/hopper", "brax/swimmer", "brax/walker2d")


def _vector(env_id, copies):
    return zb.to_vector(in_slots(made_or_skipped(env_id, max_cycles=STEPS // 2))[0], copies)


def _leaves(tree):
    return {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _require_close(found, expected, tolerance):
    found, expected = _leaves(found), _leaves(expected)
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        if path.endswith("['own']['opponents']"):  # another pool numbers its opponents anew
            continue
        if np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[path], value, tolerance, tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(found[path], value, err_msg=path)


def _with_last_bits_changed(state, random):
    def changed(path, leaf):
        if "pipeline_state" not in jax.tree_util.keystr(path) or leaf.dtype.kind != "f":
            return leaf
        return np.nextafter(leaf, random.choice([-np.inf, np.inf], leaf.shape).astype(leaf.dtype))

    return {**state, "copies": jax.tree.map_with_path(changed, state["copies"])}


def _require_within_rounding(plain, history):
    """Tuning moves no array of a step much further than one bit of its input does."""
    random, by_tuning, by_one_bit = np.random.default_rng(0), {}, {}

    def played(state, actions):
        plain.set_state(state)
        return _leaves((plain.step(actions), plain.get_state()["copies"]))

    def note(largest, found, expected):
        for path, value in expected.items():
            if np.asarray(value).dtype.kind == "f" and np.size(value):
                gap = np.max(np.abs(found[path] - value) / (1 + np.abs(value)))
                largest[path] = np.maximum(largest.get(path, 0), gap)
            elif largest is by_tuning:
                np.testing.assert_array_equal(found[path], value, err_msg=path)

    for state, actions, results, after in history:
        expected = played(state, actions)
        note(by_tuning, _leaves((results, after)), expected)
        for _ in range(4):
            note(by_one_bit, played(_with_last_bits_changed(state, random), actions), expected)
    for path, gap in by_tuning.items():
        assert gap <= max(1e-4, 4 * by_one_bit[path]), path


def _compare(env_id, copies, monkeypatch, tolerance=1e-4):
    history = []
    with quick_compiles(False):
        tuned = _vector(env_id, copies)
        first = tuned.reset(seed=0)
        tuned.action_space.seed(0)
        for _ in range(STEPS):
            state, actions = tuned.get_state(), tuned.action_space.sample()
            results = tuned.step(actions)
            history.append((state, actions, results, tuned.get_state()["copies"]))

    monkeypatch.setenv("ZOO_BRIDGE_TUNING", "0")
    plain = _vector(env_id, copies)
    _require_close(first, plain.reset(seed=0), tolerance)
    if env_id in JOINTED:
        _require_within_rounding(plain, history)
        return
    for state, actions, results, after in history:
        plain.set_state(state)  # or differences in rounding would add up
        _require_close(results, plain.step(actions), tolerance)
        _require_close(after, plain.get_state()["copies"], tolerance)


@pytest.mark.parametrize(
    ("env_id", "copies"),
    [
        *itertools.product(["jaxmarl/MPE_simple_spread_v3", "gymnax/CartPole-v1"], [1, 16, 256]),
        pytest.param("pgx/tic_tac_toe", 256, marks=pytest.mark.sweep),  # against an opponent
    ],
)
def test_tuning_is_on_and_changes_no_result(env_id, copies, monkeypatch):
    kernels, lanes = [], []
    in_kernels, suits_lanes = kernel._in_kernels, replay.suits_lanes

    def noting_kernels(function, out_shardings):
        kernels.append(function.__name__)
        return in_kernels(function, out_shardings)

    def noting_lanes(jaxpr, copies):
        lanes.append(suits_lanes(jaxpr, copies))
        return lanes[-1]

    monkeypatch.setattr(kernel, "_in_kernels", noting_kernels)
    monkeypatch.setattr(replay, "suits_lanes", noting_lanes)
    _compare(env_id, copies, monkeypatch)
    if not (0, 11, 0) < jax.__version_info__ < (0, 12, 1):  # whose XLA makes no kernel
        assert kernels == ["_step"]
    if "MPE" in env_id:
        assert any(lanes) == (copies > 1)


@pytest.mark.sweep
@pytest.mark.parametrize("env_id", zb.env_ids())
def test_tuning_changes_no_result_in_any_game(env_id, monkeypatch):
    with jax.enable_x64(env_id in STIFF):
        _compare(env_id, 16, monkeypatch, 1e-6 if env_id in STIFF else 1e-4)
    jax.clear_caches()
