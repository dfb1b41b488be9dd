import copy
import pickle
from collections import Counter

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

import zoo_bridge as zb
from zoo_bridge.selfplay import StrategySpec, validate_meta_data


def meta(**more):
    return {"policy_cls": dict, "kwargs": {}, "experiment_tag": "test", **more}


def test_members_are_as_given():
    data = meta(optim_config={"lr": 1}, anything=3)
    spec = StrategySpec("agent", ["a", "b"], data)
    assert (spec.id, spec.policy_ids, len(spec), spec.num_policy) == ("agent", ("a", "b"), 2, 2)
    assert spec.meta_data == spec.get_meta_data() == meta(optim_config={"lr": 1}, anything=3)
    assert str(spec) == repr(spec) == "<StrategySpec: ('a', 'b')>"
    assert pickle.loads(pickle.dumps(spec)).meta_data == data
    assert StrategySpec("empty", [], meta()).policy_ids == ()


@pytest.mark.parametrize("check", [validate_meta_data, lambda *given: StrategySpec("s", *given)])
@pytest.mark.parametrize(
    ("ids", "data", "words"),
    [
        *((["a"], {k: v for k, v in meta().items() if k != key}, key) for key in meta()),
        (["a"], None, "dict"),
        (["a"], meta(kwargs=3), "kwargs"),
        (["a", "a"], meta(), "twice"),
        ([1], meta(), "string"),
        (["a", "b"], meta(prob_list=[1.0]), "one for each"),
        (["a", "b"], meta(prob_list=[0.5, 0.4]), "sum to 0.9"),
        (["a", "b"], meta(prob_list=[1.5, -0.5]), "'b' is -0.5"),
        (["a", "b"], meta(prob_list=[np.nan, 1]), "'a' is nan"),
        (["a", "b"], meta(prob_list=["0.5", "0.5"]), "numbers"),
        (["a", "b"], meta(prob_list=[[1], [0, 0]]), "numbers"),
    ],
)
def test_bad_meta_data_is_refused(check, ids, data, words):
    with pytest.raises(ValueError, match=words) as caught:
        check(ids, data)
    assert isinstance(caught.value, zb.ZooBridgeError)


def test_a_newcomer_gets_zero_only_where_there_is_a_list():
    listed, unlisted = (StrategySpec("s", ["a"], data) for data in (meta(prob_list=[1]), meta()))
    for spec in (listed, unlisted):
        spec.register_policy_id("b")
        with pytest.raises(ValueError, match="twice"):
            spec.register_policy_id("a")
        assert spec.policy_ids == ("a", "b")
    assert listed.meta_data["prob_list"] == [1, 0]
    assert "prob_list" not in unlisted.meta_data


def test_updates_start_from_zeros_and_may_be_partial():
    spec = StrategySpec("s", ["a", "b", "c"], meta())
    spec.update_prob_list({"c": 0.75, "b": np.float32(0.25)})
    assert spec.meta_data["prob_list"] == [0, 0.25, 0.75]
    spec.update_prob_list({"a": 0.25, "b": 0})
    assert spec.meta_data["prob_list"] == [0.25, 0, 0.75]


@pytest.mark.parametrize("data", [meta(), meta(prob_list=[0.5, 0.5])])
@pytest.mark.parametrize(
    "update",
    [{"a": 0.9}, {"a": 2, "b": -1}, {"a": np.nan}, {"a": 1, "b": 0, "z": 0}, {"a": None}, [1, 0]],
)
def test_a_refused_update_changes_nothing(data, update):
    spec = StrategySpec("s", ["a", "b"], copy.deepcopy(data))
    with pytest.raises(zb.ZooBridgeError):
        spec.update_prob_list(update)
    assert spec.meta_data == data


def test_sampling_follows_the_list_and_is_uniform_without_one():
    generator = np.random.default_rng(0)
    for data, chances in ((meta(prob_list=[0.2, 0, 0.8]), [0.2, 0.8]), (meta(), [1 / 3] * 3)):
        spec = StrategySpec("s", ["a", "b", "c"], data)
        counts = Counter(spec.sample(generator) for _ in range(1500))
        observed = [counts[name] for name in sorted(counts)]
        assert chisquare(observed, 1500 * np.array(chances)).pvalue > 0.001


@pytest.mark.parametrize("source", [jax.random.key, jax.random.PRNGKey, np.random.default_rng])
def test_a_key_or_generator_decides_the_sample(source):
    spec = StrategySpec("s", list("abcdefgh"), meta())
    first, second = ([spec.sample(source(seed)) for seed in range(12)] for _ in range(2))
    assert first == second
    assert len(set(first)) > 3
    assert spec.sample() in spec.policy_ids


def test_sampling_needs_a_policy_and_a_source_of_chance():
    with pytest.raises(zb.ZooBridgeError, match="empty"):
        StrategySpec("s", [], meta()).sample()
    for wrong in (3, jax.numpy.zeros(3)):
        with pytest.raises(zb.ZooBridgeError, match="generator or a JAX key"):
            StrategySpec("s", ["a"], meta()).sample(wrong)


@pytest.mark.parametrize(("device", "cuda"), [(None, False), ("cpu", False), ("cuda:1", True)])
def test_gen_policy_follows_the_recipe(device, cuda):
    given = {"observation_space": "O", "action_space": "A", "model_config": {"width": 3}}
    custom = {"gamma": 0.9, "use_cuda": "untouched", "nested": []}
    recipe = {**given, "custom_config": custom, "kwargs": {"extra": 1}}
    made = StrategySpec("s", [], meta(kwargs=recipe)).gen_policy(device)
    assert made == {**given, "custom_config": {**custom, "use_cuda": cuda}, "extra": 1}
    made["custom_config"]["nested"].append(1)
    assert custom == {"gamma": 0.9, "use_cuda": "untouched", "nested": []}


def test_a_spec_without_a_checkpoint_says_so():
    spec = StrategySpec("s", ["a"], meta())
    with pytest.raises(zb.ZooBridgeError, match="holds no weights for 'a'"):
        spec.load_from_checkpoint("a")
    with pytest.raises(KeyError, match="no policy 'z'"):
        spec.load_from_checkpoint("z")
