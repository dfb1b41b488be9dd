"""Every kind of policy plays the same after a save and a load."""

from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from tests.policies.models import CHOICE, SINE, VECTOR, Greedy, Noise, actions, build, draw
from tests.pools.pools import Numbered, pool_of
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, StorageError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import (
    HostPolicy,
    JaxPolicy,
    NormalizedPolicy,
    RandomPolicy,
    as_policy,
    from_sb3,
)
from zoo_bridge.policies.lookup import LookupPolicy, observation_code
from zoo_bridge.pools import Entry, decode_policy, encode_policy, needs_code, read_policy
from zoo_bridge.pools.folder import read_pool, write_pool

pytestmark = pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")
OBSERVATIONS = draw(VECTOR, 32)


def linear(params, observation, mask, key):
    noise = jax.random.normal(params["key"], (4,)) * params["scale"][0]
    return (observation @ params["layers"][3] + noise).argmax()


def linear_policy():
    weights = jnp.asarray(OBSERVATIONS[:4].T, jnp.bfloat16)
    params = {"layers": {3: weights}, "scale": (0.1, None, "text"), "key": jax.random.key(1)}
    return JaxPolicy(linear, params)


def call(network, observation, mask, key):
    return network(observation).argmax()


def network(seed, width=6):
    return JaxPolicy(call, eqx.nn.MLP(5, 4, width, 1, key=jax.random.key(seed)))


def remembering(memory, observations):
    return memory, (observations[:, :4] + memory).argmax(1)


def trained_under_statistics(**options):
    return from_sb3(build(PPO, VecNormalize(DummyVecEnv([Noise])), **options).learn(8), True)


def normalized(policy):
    return NormalizedPolicy(policy, Normalizer(OBSERVATIONS[0], np.full(5, 0.1), np.inf, 1e-8))


def lookup():
    codes = [observation_code(row, None) for row in OBSERVATIONS[:2]]
    return LookupPolicy(codes, [3, 2], 4, parents=[-1, -1])


def save(folder, policy):
    policy = policy.fitted(VECTOR, CHOICE)
    write_pool(folder, pool_of(Entry("it", policy, 0)))
    return policy


# The policy, and what the caller gives back: never one with the same weights.
CASES = {
    "random": lambda: (RandomPolicy(), None),
    "ppo": lambda: (trained_under_statistics(), None),
    "dqn": lambda: (from_sb3(build(DQN).learn(8)), None),
    "lstm": lambda: (
        from_sb3(build(RecurrentPPO, None, "MlpLstmPolicy", lstm_hidden_size=3)),
        None,
    ),
    "lookup": lambda: (lookup(), None),
    "normalized": lambda: (normalized(from_sb3(build(PPO))), None),
    "function of plain params": lambda: (linear_policy(), linear),
    "equinox": lambda: (network(0), network(1)),
    "normalized equinox": lambda: (normalized(network(0)), normalized(network(1))),
    "python": lambda: (
        HostPolicy(remembering, batched=True, memory=OBSERVATIONS[0, :4]),
        remembering,
    ),
    "normalized malib": lambda: (normalized(as_policy(Greedy())), Greedy()),
    "custom extractor": lambda: (trained_under_statistics(**SINE), build(PPO, seed=1, **SINE)),
    "subclass": lambda: (Numbered(3), Numbered(0)),
}


@pytest.mark.parametrize("case", CASES)
def test_round_trip(tmp_path, case):
    policy, given = CASES[case]()
    policy = save(tmp_path, policy)
    loaded = read_policy(tmp_path, "it", given and {"it": given})
    assert type(loaded) is type(policy)
    if not isinstance(policy, HostPolicy):
        assert jax.tree.structure(loaded) == jax.tree.structure(policy)
    np.testing.assert_array_equal(actions(loaded, OBSERVATIONS), actions(policy, OBSERVATIONS))
    data = encode_policy(policy)
    assert encode_policy(decode_policy(data, "it", {"it": given})) == data
    assert needs_code(policy) == (given is not None)
    if given is not None:
        for nothing in (None, {}, lambda id: None):
            with pytest.raises(InvalidArgumentError, match=r"'it' needs .*policies="):
                read_pool(tmp_path, nothing, skip_damaged=True)


def test_released_weight_files_keep_their_bytes_once_they_are_upgraded():
    paths = sorted((Path(__file__).parents[1] / "released").glob("**/weights/*.safetensors"))
    assert paths
    for path in paths:
        data = encode_policy(decode_policy(path.read_bytes(), path.stem))
        assert encode_policy(decode_policy(data, path.stem)) == data


@pytest.mark.parametrize("data", [b"", encode_policy(Numbered())[:-1]], ids=["empty", "cut off"])
def test_other_bytes_are_refused(data):
    with pytest.raises(StorageError, match=r"'it'.*not a safetensors file"):
        decode_policy(data, "it", {"it": Numbered()})


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (lambda: call, "a JaxPolicy with the same function"),
        (lambda: network(0, width=7), r"\(7, 5\).*\(6, 5\)"),
        (linear_policy, "parameters differ"),
    ],
)
def test_an_example_of_another_form_is_refused(tmp_path, given, cause):
    save(tmp_path, network(0))
    with pytest.raises(IncompatibleError, match=f"'it'.*{cause}"):
        read_pool(tmp_path, {"it": given()}, skip_damaged=True)
