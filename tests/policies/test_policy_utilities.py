import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from zoo_bridge import ZooBridgeError, policies
from zoo_bridge.policies import InfoFields, PerArmPolicyInfo, PolicyInfo


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_masked_argmax_agrees_with_a_loop(transform):
    rng = np.random.default_rng(0)
    values = rng.choice([-np.inf, -1.0, 0.0, 2.0, np.inf, np.nan], (500, 4))
    mask = rng.random((500, 4)) < 0.5
    ranked = np.where(np.isnan(values), -np.inf, values)
    expected = [
        max(np.flatnonzero(allowed), key=row.__getitem__, default=-1)
        for row, allowed in zip(ranked, mask, strict=True)
    ]
    chosen = transform(policies.masked_argmax)(values, mask)
    assert chosen.dtype == jnp.int32
    assert chosen.tolist() == expected


def test_masked_argmax_keeps_large_integers_apart():
    chosen = policies.masked_argmax([2**30, 2**30 + 1, 2**30 + 2], [1, 1, 0], jnp.int8)
    assert (chosen, chosen.dtype) == (1, jnp.int8)


@pytest.mark.parametrize(
    "arguments", [([1.0, 2.0], [True]), (1.0, True), ([], []), ([1.0], [1], jnp.uint8)]
)
def test_masked_argmax_refuses(arguments):
    with pytest.raises(ZooBridgeError):
        policies.masked_argmax(*arguments)


def test_number_of_actions():
    assert policies.get_num_actions(Discrete(5)) == 5
    assert policies.get_num_actions(Box(0, 6, (), np.int32)) == 7
    for space in (
        Discrete(3, start=1),
        Box(0, 3, ()),
        Box(0, 3, (2,), np.int32),
        Box(1, 3, (), np.int32),
        Box(0, np.inf, (), np.int32),
        MultiDiscrete([2, 2]),
    ):
        with pytest.raises(ValueError, match="starts at 0"):
            policies.get_num_actions(space)


def test_per_arm_features_share_a_model_and_take_no_mask():
    assert [policies.get_model_index(3, shared) for shared in (True, False)] == [0, 3]
    policies.check_no_mask_with_arm_features(True, None)
    policies.check_no_mask_with_arm_features(False, np.ones(2))
    with pytest.raises(ValueError, match="count"):
        policies.check_no_mask_with_arm_features(True, np.ones(2))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_only_requested_fields_are_filled(transform):
    fields = (InfoFields.PREDICTED_REWARDS_MEAN, InfoFields.PREDICTED_REWARDS_SAMPLED)
    features = {"x": np.arange(12).reshape(2, 3, 2), "id": np.arange(6).reshape(2, 3)}
    maximised, estimates = np.ones((2, 3)), np.zeros((2, 3))
    report = transform(lambda *args: policies.populate_policy_info(*args, fields, True))(
        features, np.array([2, 0]), maximised, estimates
    )
    np.testing.assert_array_equal(report.predicted_rewards_mean, estimates)
    np.testing.assert_array_equal(report.predicted_rewards_sampled, maximised)
    assert report.chosen_arm_features["x"].tolist() == [[4, 5], [6, 7]]
    assert report.chosen_arm_features["id"].tolist() == [2, 3]
    assert report.predicted_rewards_optimistic == report.bandit_policy_type == ()


def test_every_field_can_be_filled():
    values = np.ones((2, 3))
    report = policies.populate_policy_info(
        (), [0, 1], values, values, PolicyInfo._fields, False, log_probability=np.zeros(2)
    )
    assert type(report) is PolicyInfo
    assert all(len(field) == 2 for field in report)
    assert report.bandit_policy_type.tolist() == [[1], [1]]
    with pytest.raises(ZooBridgeError, match="predicted_rewards_mean"):
        policies.populate_policy_info((), 0, values, values, ["predicted_reward_mean"], False)
    with pytest.raises(ZooBridgeError, match="arm axis"):
        policies.populate_policy_info(np.ones(2), [0, 1], values, values, [], True)


def test_policy_types():
    assert {kind.name: kind for kind in policies.BanditPolicyType} == {
        "UNKNOWN": 0,
        "GREEDY": 1,
        "UNIFORM": 2,
        "BOLTZMANN": 3,
        "FALCON": 4,
    }
    assert policies.create_bandit_policy_type_space((1,)) == Box(0, 4, (1,), np.int32)
    marked = jax.jit(policies.bandit_policy_uniform_mask)(
        np.array([[1], [3]]), np.array([True, False])
    )
    assert marked.tolist() == [[2], [3]]
    assert policies.has_bandit_policy_type(PolicyInfo())
    assert not policies.has_bandit_policy_type(PolicyInfo(), check_for_tensor=True)
    assert not policies.has_bandit_policy_type(())
    for empty in ((), PolicyInfo(), PerArmPolicyInfo()):
        assert policies.has_bandit_policy_type(policies.set_bandit_policy_type(empty, marked), True)
    assert policies.has_chosen_arm_features(PerArmPolicyInfo())
    assert not policies.has_chosen_arm_features(PolicyInfo())


def test_the_chosen_arms_space_has_no_arm_axis():
    parts = Tuple([MultiDiscrete([3, 4]), MultiBinary((2, 5)), Box(0, 1, (2,))])
    assert policies.create_chosen_arm_features_info_space(
        Dict(x=Box(-1, 1, (2, 3)), rest=parts)
    ) == Dict(x=Box(-1, 1, (3,)), rest=Tuple([Discrete(4), MultiBinary((5,)), Box(0, 1, ())]))
    with pytest.raises(ZooBridgeError, match="arm axis"):
        policies.create_chosen_arm_features_info_space(Discrete(3))
