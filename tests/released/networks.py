"""Pools with each kind of network that a release could translate, and the moves that they made.

To pin a release, run this file with that release first on the path: `python networks.py FOLDER`.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from tests.policies.models import CHOICE, FORCE, VECTOR, Noise, build, draw, keys
from tests.wrappers.games import Toy
from zoo_bridge.selfplay import Population

MIXED = Dict(picture=Box(0, 255, (36, 36, 1), np.uint8), turn=Discrete(3), where=VECTOR)
SPACES = {
    "choices": (VECTOR, CHOICE),
    "forces": (VECTOR, FORCE),
    "bits": (MultiDiscrete([2, 3]), MultiBinary(2)),
    "pictures": (MIXED, MultiDiscrete([2, 3])),
}


class Everyday(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 14)
        self.stem = nn.Sequential(nn.Conv1d(1, 2, 3, padding=1), nn.BatchNorm1d(2), nn.GELU())
        self.table, self.norm = nn.Embedding(2, 1), nn.LayerNorm(5)

    def forward(self, seen):
        left, right = self.stem(seen.unsqueeze(1)).permute(0, 2, 1).transpose(1, 2).chunk(2, dim=1)
        mixed = self.norm(left[:, 0] - 2 / (right.flatten(1).abs() + 1)).clamp(-1, 1)
        signs = self.table((seen > 0).long()).squeeze(-1) * torch.linspace(1, 2, 5)
        return torch.cat([mixed, signs, *seen.softmax(1).split([3, 1, 1], 1)[:2]], dim=1)


def moves(policy, space):
    """Its actions over a few steps, with fixed chance, and the probabilities if it has any."""
    return np.concatenate([np.ravel(part) for part in _moves(policy, draw(space, 4))]).tolist()


@jax.jit
def _moves(policy, observations):
    def step(memory, given):
        observation, key = given
        after, action = policy.step(memory, observation, None, key)
        if action.dtype.kind == "f":
            return after, [action]
        return after, [action, policy.probabilities(memory, observation, None)]

    return jax.lax.scan(step, policy.initial_memory(), (observations, keys(4)))[1]


def _models(pool):
    def env():
        return Noise(*SPACES[pool])

    if pool == "choices":
        dqn = build(DQN, env())
        dqn.exploration_rate = 0.2
        return {
            "masked": build(MaskablePPO, env(), activation_fn=nn.LeakyReLU),
            "lstm": build(
                RecurrentPPO, env(), "MlpLstmPolicy", lstm_hidden_size=3, n_lstm_layers=2
            ),
            "dqn": dqn,
            "normalized": build(PPO, VecNormalize(DummyVecEnv([env]), clip_obs=1.5)).learn(16),
            "extractor": build(PPO, env(), features_extractor_class=Everyday),
        }
    if pool == "forces":
        return {
            "gaussian": build(PPO, env()),
            "sde": build(PPO, env(), use_sde=True, squash_output=True, full_std=False),
            "sac": build(SAC, env()),
            "sac_sde": build(SAC, env(), use_sde=True, clip_mean=0.5),
            "td3": build(TD3, env()),
        }
    if pool == "bits":
        return {"linear": build(PPO, env(), net_arch=[])}
    model = build(PPO, env(), "MultiInputPolicy", features_extractor_kwargs={"cnn_output_dim": 2})
    for weight in model.policy.parameters():  # few values, so that git can pack the file
        weight.data = weight.data.sign() / weight[0].numel() ** 0.5
    return {"cnn": model}


def _record(folder):
    recorded = {}
    for name, (seen, done) in SPACES.items():
        pool = Population(Toy((seen,) * 2, (done,) * 2, rivals=True))
        for label, model in _models(name).items():
            pool.add(label, model)
        pool.save(folder / name)
        recorded[name] = {label: moves(pool[label], seen) for label in pool}
    (folder / "moves.json").write_text(json.dumps(recorded) + "\n")
    for lock in folder.rglob(".*"):
        lock.unlink()


if __name__ == "__main__":
    _record(Path(sys.argv[1]))
