"""Whole runs against SB3's: the same steps, buffers, weights and logs, update after update."""

import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from torch import nn

import zoo_bridge as zb
from tests.fused.twins import SMALL, assert_close, assert_learns_as_sb3
from tests.wrappers.games import NESTED, PUSH, THREE, VECTOR, Toy
from zoo_bridge.fused import FusedMaskablePPO, FusedPPO, FusedRecurrentPPO, GridCNN

pytestmark = pytest.mark.filterwarnings("error:Fused")
PICTURE = Box(0, 255, (36, 36, 3), np.uint8)
GRID = Box(0, 1, (4, 5, 2), np.float32)


def slots(observation=VECTOR, action=THREE, **options):
    game = Toy((observation,) * 2, (action,) * 2, **options)
    return functools.partial(zb.to_sb3, game, 3)


PLAIN_GAME = slots(knockout=True)


@pytest.mark.parametrize(
    ("fused", "policy", "make_env"),
    [
        (FusedPPO, "MultiInputPolicy", slots(NESTED, Box(-1, 1, (2, 3)))),
        pytest.param(
            FusedPPO, "CnnPolicy", slots(PICTURE, MultiBinary(2)), marks=pytest.mark.sweep
        ),
        (FusedMaskablePPO, "MlpPolicy", slots(action=MultiDiscrete([2, 3]), masks=True)),
        (FusedMaskablePPO, "MlpPolicy", slots(THREE, MultiBinary(2), knockout=True)),
    ],
    ids=["nested and Box", "pictures and bits", "masks", "no masks"],
)
def test_every_kind_of_space(fused, policy, make_env):
    assert_learns_as_sb3(fused, policy, make_env, ent_coef=0.1)


def test_schedules_value_clipping_and_a_short_last_minibatch():
    with pytest.warns(UserWarning, match="truncated mini-batch"):
        assert_learns_as_sb3(
            FusedPPO,
            "MlpPolicy",
            PLAIN_GAME,
            batch_size=47,
            learning_rate=lambda left: 1e-3 + 3e-3 * left,
            clip_range=lambda left: 0.001 + 0.01 * left,
            clip_range_vf=0.01,
            max_grad_norm=100,
        )


def test_target_kl_stops_an_update_at_the_same_minibatch():
    options = {"target_kl": 2e-4, "learning_rate": 3e-3, "n_epochs": 6}
    ours, _ = assert_learns_as_sb3(FusedPPO, "MlpPolicy", PLAIN_GAME, **options)
    assert 3 <= ours._n_updates < 18


def test_frozen_layers_weight_decay_and_raw_advantages():
    def freeze(model):
        model.policy.mlp_extractor.policy_net.requires_grad_(False)

    adamw = {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": {"weight_decay": 0.5}}
    options = {"policy_kwargs": SMALL | adamw, "normalize_advantage": False}
    assert_learns_as_sb3(FusedPPO, "MlpPolicy", PLAIN_GAME, prepare=freeze, **options)


@pytest.mark.parametrize(
    ("make_env", "batch_size", "lstm"),
    [
        (PLAIN_GAME, 16, {"n_lstm_layers": 2}),
        (slots(action=PUSH), 6, {"shared_lstm": True, "enable_critic_lstm": False}),
        (PLAIN_GAME, 20, {"enable_critic_lstm": False}),
    ],
    ids=["own critic", "shared, in short runs", "no critic memory, uneven"],
)
def test_recurrent_policies(make_env, batch_size, lstm):
    options = {"policy_kwargs": {**SMALL, "lstm_hidden_size": 4, **lstm}, "batch_size": batch_size}
    assert_learns_as_sb3(FusedRecurrentPPO, "MlpLstmPolicy", make_env, **options)


@pytest.mark.parametrize(
    ("policy", "observation"),
    [("MlpPolicy", VECTOR), ("MultiInputPolicy", Dict({"where": VECTOR, "grid": GRID}))],
)
def test_vec_wrappers_keep_sb3s_numbers(policy, observation):
    make_env = slots(observation)

    def wrapped():
        return VecFrameStack(VecNormalize(VecMonitor(make_env()), clip_obs=1.5), 3)

    models = assert_learns_as_sb3(FusedPPO, policy, wrapped)
    assert_close(*(vars(model.get_vec_normalize_env().ret_rms) for model in models), 1e-12)


class Residual(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding="same"), nn.GELU())
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 6), nn.LayerNorm(6))

    def forward(self, observations):
        x = self.stem(observations.permute(0, 3, 1, 2))
        return self.head(x + self.block(x))


@pytest.mark.parametrize(
    "extractor",
    [
        {"features_extractor_class": Residual},
        {
            "features_extractor_class": GridCNN,
            "features_extractor_kwargs": {"features_dim": 6, "channels": [3, 2]},
            "share_features_extractor": False,
        },
    ],
    ids=["a user's", "ours"],
)
def test_convolutional_extractors(extractor):
    assert_learns_as_sb3(FusedPPO, "MlpPolicy", slots(GRID), policy_kwargs=SMALL | extractor)
