"""Opponents with a features extractor of their own run in JAX, and a pool stores them whole."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from tests.policies.models import (
    CHOICE,
    VECTOR,
    Noise,
    actions,
    assert_close,
    build,
    draw,
    expected_probabilities,
    probabilities,
)
from tests.wrappers.games import Toy
from zoo_bridge.fused import GridCNN
from zoo_bridge.policies import HostPolicyWarning, from_sb3
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.selfplay import Population

SEEN = Dict({"where": VECTOR, "turn": CHOICE})
GAME = Toy((SEEN,) * 2, (CHOICE,) * 2, rivals=True)


class Mixing(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 9)
        self.block = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.ELU())

    def forward(self, seen):
        where = seen["where"] * torch.linspace(1, 2, 5)
        return torch.cat([seen["turn"].flatten(1), where + self.block(where)], dim=1)


def mixing(algorithm=PPO, seed=0):
    env = Noise(SEEN)
    return build(algorithm, env, "MultiInputPolicy", seed, features_extractor_class=Mixing)


@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_snapshot_acts_as_the_model_does_out_of_training(algorithm):
    model, observations = mixing(algorithm), draw(SEEN, 32)
    model.policy.set_training_mode(True)
    policy = from_sb3(model, deterministic=True)
    assert isinstance(policy, SB3Policy)
    assert model.policy.training
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(actions(policy, observations), expected)


@pytest.mark.parametrize("space", [Box(0, 1, (4, 5), np.float32), Box(0, 255, (6, 5, 2), np.uint8)])
def test_a_file_with_our_own_extractor_is_read_without_its_pickles(space, tmp_path):
    sizes = {"features_dim": 7, "channels": [3, 2], "kernel_size": 4}
    options = {"features_extractor_class": GridCNN, "features_extractor_kwargs": sizes}
    model, observations = build(PPO, Noise(space), **options), draw(space)
    model.save(tmp_path / "model")
    got = probabilities(from_sb3(tmp_path / "model.zip"), observations)
    assert_close(got, expected_probabilities(model, observations))


@pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")
def test_a_pool_needs_no_class_for_it_and_opens_one_that_was_stored_from_the_host(tmp_path):
    model, observations, pool = mixing(), draw(SEEN), Population(GAME)
    pool.add("traced", model)
    pool.add("hosted", HostedSB3Policy(model.policy, 0.0, None, False, "as in version 1"))
    pool.save(tmp_path)
    loaded = Population.load(tmp_path, GAME, policies={"hosted": from_sb3(mixing(seed=1))})
    model.policy.set_training_mode(False)
    for name in ("traced", "hosted"):
        assert_close(
            probabilities(loaded[name], observations), expected_probabilities(model, observations)
        )


class Applying(BaseFeaturesExtractor):
    def __init__(self, space, function):
        super().__init__(space, 5)
        self.function, self.table = function, nn.Embedding(6, 1)

    def forward(self, seen):
        return self.function(self, seen)


def applying(function, space=VECTOR):
    extractor = {"features_extractor_kwargs": {"function": function}}
    return build(PPO, Noise(space), features_extractor_class=Applying, **extractor)


def test_an_extractor_need_only_take_observations_from_its_space():
    ids = Box(1, 6, (5,), int)
    model = applying(lambda net, ids: net.table(ids.long() - 1).flatten(1), ids)
    assert_close(
        probabilities(from_sb3(model), draw(ids)), expected_probabilities(model, draw(ids))
    )


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, x: x + 1 if len(x) > 1 else x, "batch of 8"),
        (lambda _, x: x - x.mean(0), "batch of 8"),
        (lambda _, x: nn.functional.dropout(x, 0.1), "random numbers"),
    ],
)
def test_a_network_that_jax_would_play_otherwise_stays_in_torch(function, words):
    from_sb3(build(PPO))  # for one observation, the first two may give this very graph
    with pytest.warns(HostPolicyWarning, match=words):
        Population(Toy((VECTOR,) * 2, (CHOICE,) * 2, rivals=True)).add("a", applying(function))
