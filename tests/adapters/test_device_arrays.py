"""`to_vector(..., array=...)` against the NumPy form, and steps under JAX's transfer guard."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode

import zoo_bridge as zb
from tests.adapters.games import assert_same, clock
from tests.support.compiles import counting_compiles
from tests.wrappers.games import NESTED, PUSH, Toy
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population


@pytest.fixture(params=["jax", "torch"])
def kind(request):
    """The name of a kind of array, and its constructor."""
    if request.param == "jax":
        return "jax", jnp.asarray
    return "torch", pytest.importorskip("torch").as_tensor


def on_host(array):
    return array.cpu().numpy() if hasattr(array, "cpu") else np.asarray(array)


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_numbers_are_those_of_the_numpy_form(kind, mode):
    name, convert = kind
    env, plain = (zb.to_vector(clock(), 4, mode, array=array) for array in (name, "numpy"))
    assert_same(on_host(env.reset(seed=0)[0]), plain.reset(seed=0)[0])
    for actions in np.random.default_rng(0).integers(0, 3, (10, 8)):
        got, expected = env.step(convert(actions)), plain.step(actions)
        assert {type(leaf) for leaf in jax.tree.leaves(got)} == {type(convert(actions))}
        ended = expected[2] | expected[3]
        if "final_obs" in expected[4]:
            last = np.stack(expected[4].pop("final_obs")[ended])
            assert_same(on_host(got[4].pop("final_obs"))[ended], last)
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(on_host(a), b), got, expected)
        if name == "torch":  # the caller may write to them
            jax.tree.map(lambda tensor: tensor.zero_(), got)
        assert_same(on_host(env.action_masks()), plain.action_masks())
        if mode is AutoresetMode.DISABLED and ended.any():
            with pytest.raises(zb.ZooBridgeError, match="reset_mask"):
                env.step(convert(actions))
            seen = env.reset(options={"reset_mask": convert(ended)})[0]
            assert_same(on_host(seen), plain.reset(options={"reset_mask": ended})[0])


def test_a_bad_action_on_the_device_is_named_and_changes_nothing(kind):
    name, convert = kind
    env = zb.to_vector(clock(), 4, array=name)
    env.reset(seed=0)
    before = env.get_state()
    cases = {3: "out of range", -1: "out of range", 0.5: "whole number", np.nan: "whole number"}
    if name == "torch":
        cases[2**32 + 1] = "out of range"
    for action, words in cases.items():
        with pytest.raises(zb.ZooBridgeError, match=f"slot 7 .* {words}"):
            env.step(convert(np.array([0] * 7 + [action])))
    with pytest.raises(zb.ZooBridgeError, match="shape"):
        env.step(convert([0, 0]))
    assert_same(env.get_state(), before)
    assert on_host(env.step([2] * 8)[1]).tolist() == [12] * 8


def test_a_slice_of_a_tensor_reaches_jax_aligned(monkeypatch):
    torch, offsets, from_dlpack = pytest.importorskip("torch"), [], jax.dlpack.from_dlpack

    def watched(tensor):  # on the CPU, JAX would mend it with a copy of its own
        offsets.append(tensor.data_ptr() % 64)
        return from_dlpack(tensor)

    monkeypatch.setattr(jax.dlpack, "from_dlpack", watched)
    env, plain = (zb.to_vector(clock(), 4, array=array) for array in ("torch", "numpy"))
    env.reset(seed=0), plain.reset(seed=0)
    for actions in (torch.arange(27, dtype=torch.int32) % 3).reshape(3, 9)[:, 1:]:
        assert_same(on_host(env.step(actions)[1]), plain.step(actions.numpy())[1])
    assert offsets == [0, 0, 0]


def test_nested_spaces(kind):
    name, convert = kind
    game = Toy((NESTED,), (Dict({"push": PUSH, "use": Discrete(2, start=1)}),))
    env = zb.to_vector(game, 2, "SameStep", array=name)
    env.reset(seed=0)
    actions = {"push": convert([[0.5, 1.0]] * 2), "use": convert([2, 1])}
    infos = [env.step(actions)[4] for _ in range(5)]
    assert on_host(infos[0]["actions"]["zoe"]["use"]).tolist() == [2, 1]
    last = next(info["final_obs"] for info in infos if "final_obs" in info)
    assert last.keys() == NESTED.keys()
    with pytest.raises(zb.ZooBridgeError, match="not finite"):
        env.step({**actions, "push": convert([[0.5, np.inf]] * 2)})


@pytest.mark.parametrize("array", ["numpy", "jax"])
def test_a_step_makes_no_hidden_transfer_and_compiles_once(array):
    game = zb.make("zoo/matrix", rounds=2)
    pool = Population(game)
    pool.add("first", RandomPolicy())
    env = zb.to_vector(OpponentWrapper(game, pool), 4, "SameStep", array=array)
    actions = np.zeros(4, np.int32) if array == "numpy" else jnp.zeros(4, jnp.int32)
    env.reset(seed=0)
    env.step(actions)
    env.step(actions)
    pool.add("second", RandomPolicy())
    pool.spec.update_prob_list({"first": 0.0, "second": 1.0})
    with counting_compiles() as compiles, jax.transfer_guard("disallow"):
        infos = [env.step(actions)[4] for _ in range(4)]
    assert infos[-1]["final_info"]["opponent_id"].tolist() == ["second"] * 4
    assert compiles.names == []


def test_tensors_share_the_memory_that_the_step_wrote():
    pytest.importorskip("torch")
    from zoo_bridge.adapters.arrays import ARRAY_KINDS

    array = jnp.arange(64.0)
    assert ARRAY_KINDS["torch"].handed(array).data_ptr() == array.unsafe_buffer_pointer()
