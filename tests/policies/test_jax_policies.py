"""Flax and Equinox networks as `JaxPolicy`, and policies under a `Normalizer`."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from gymnasium.spaces import Box, Dict
from stable_baselines3 import PPO

from tests.policies.models import (
    CHOICE,
    VECTOR,
    Noise,
    actions,
    assert_close,
    build,
    draw,
    expected_probabilities,
    keys,
    probabilities,
)
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import HostPolicy, JaxPolicy, NetworkPolicy, NormalizedPolicy, from_sb3


class Repeating(eqx.Module):
    """It loops over an int and branches on a float and a bool, none of which may be traced."""

    layer: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    repeats: int

    def __init__(self, seed):
        self.layer = eqx.nn.MLP(5, 5, 4, 1, key=jax.random.key(seed))
        self.dropout, self.repeats = eqx.nn.Dropout(0.5, inference=True), 2

    def __call__(self, x):
        for _ in range(self.repeats):
            x = self.dropout(self.layer(x))
        return x


def call(network, observation, mask, key):
    return network(observation)


def dense(params, observation, mask, key):
    return linen.Dense(3).apply(params, observation)


@pytest.mark.parametrize(
    ("apply", "initial"),
    [
        (call, Repeating),
        (call, lambda seed: nnx.Linear(5, 3, rngs=nnx.Rngs(seed))),
        (dense, lambda seed: linen.Dense(3).init(jax.random.key(seed), jnp.zeros(5))),
    ],
    ids=["equinox", "nnx", "linen"],
)
def test_networks_of_one_form_share_compiled_code(apply, initial):
    networks, observations = [initial(0), initial(1)], draw(VECTOR, 2)
    policies = [JaxPolicy(apply, network) for network in networks]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *policies)
    outputs = jax.jit(jax.vmap(JaxPolicy.act))(stacked, observations, None, keys(2))
    for output, network, observation in zip(outputs, networks, observations, strict=True):
        assert_close(output, apply(network, observation, None, None))


def test_a_mutable_network_is_copied():
    network, observations = nnx.Linear(5, 3, rngs=nnx.Rngs(0)), draw(VECTOR)
    policy, expected = JaxPolicy(call, network), network(observations)
    network.bias[...] += 1
    assert_close(actions(policy, observations), expected)


def test_numbers_in_plain_containers_are_strongly_typed_weights():
    table = np.zeros(3, np.float32)
    first, second = (JaxPolicy(call, {"a": (n, n / 2), "table": table}) for n in (1, 2))
    table += 1
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert [weight.weak_type for weight in first.weights] == [False] * 3
    assert not first.params["table"].any()


def test_a_recurrent_policy_carries_its_memory():
    def total(step, memory, observation, mask, key):
        return memory + step, memory

    policy = JaxPolicy(total, 2, memory=1)
    _, seen = jax.lax.scan(
        lambda memory, key: policy.step(memory, 0, None, key), policy.initial_memory(), keys(3)
    )
    assert seen.tolist() == [1, 3, 5]


SPACE = Dict(a=VECTOR, b=CHOICE)


def normalizer(mean=0.25):
    moments = ({"a": np.full(5, value, np.float32), "b": None} for value in (mean, 0.04))
    return Normalizer(*moments, clip=3, epsilon=0)


def by_hand(observations):
    return observations | {"a": np.clip((observations["a"] - 0.25) / 0.2, -3, 3)}


def test_a_normalised_network_keeps_its_two_parts():
    model, observations = build(PPO, Noise(SPACE), "MultiInputPolicy"), draw(SPACE)
    policy, later = (
        NormalizedPolicy(from_sb3(model), normalizer(mean)).fitted(SPACE, CHOICE)
        for mean in (0.25, 0.5)
    )
    assert isinstance(policy, NetworkPolicy)
    assert jax.tree.structure(policy) == jax.tree.structure(later.fitted(SPACE, CHOICE))
    expected = expected_probabilities(model, by_hand(observations))
    assert_close(probabilities(pickle.loads(pickle.dumps(policy)), observations), expected)
    assert_close(jax.nn.softmax(jax.vmap(policy.forward)((), observations)[1]["logits"]), expected)
    for other in (VECTOR, Dict(a=Box(0, 1, (1,)), b=CHOICE)):
        with pytest.raises(IncompatibleError, match="statistics"):
            policy.fitted(other, CHOICE)


@pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")
def test_other_normalised_policies():
    observations, echo = draw(SPACE), Box(-3, 3, (5,))
    expected = by_hand(observations)["a"]
    traced = NormalizedPolicy(JaxPolicy(lambda _, seen, *__: seen["a"]), normalizer())
    assert not isinstance(traced, NetworkPolicy | HostPolicy)
    assert_close(actions(traced, observations), expected)
    hosted = NormalizedPolicy(HostPolicy(lambda seen: seen["a"]), normalizer()).fitted(SPACE, echo)
    assert isinstance(hosted, HostPolicy)
    assert not jax.tree.leaves(hosted)
    assert_close(hosted.decide((), observations, None, np.zeros(8, np.uint32))[1], expected)
    assert_close(actions(hosted, observations), expected)
