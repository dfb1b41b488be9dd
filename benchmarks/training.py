"""PPO on simple_spread with the same settings, counted in agents' samples per second."""

import torch
from stable_baselines3 import PPO

import zoo_bridge as zb
from benchmarks.peers import mpe2_spread, through_supersuit
from zoo_bridge.fused import FusedPPO

COPIES = 128
SETTINGS = {"n_steps": 32, "batch_size": 2048, "n_epochs": 4, "learning_rate": 2e-3, "gamma": 0.9}


def learning(algorithm, venv):
    model = algorithm("MlpPolicy", venv, device="cpu", **SETTINGS)
    samples = model.n_steps * venv.num_envs

    def play():
        model.learn(samples, reset_num_timesteps=False)
        return samples

    return play


def contenders():
    torch.set_num_threads(1)
    game = zb.make("jaxmarl/MPE_simple_spread_v3", max_cycles=25)
    return {
        "PPO, mpe2 through SuperSuit": lambda: learning(
            PPO, through_supersuit(mpe2_spread(), COPIES)
        ),
        "PPO, to_sb3": lambda: learning(PPO, zb.to_sb3(game, COPIES)),
        "FusedPPO, to_sb3": lambda: learning(FusedPPO, zb.to_sb3(game, COPIES)),
    }
