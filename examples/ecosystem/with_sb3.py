"""PPO with Stable-Baselines3's own normalization and evaluation, on 64 copies stepped at once.

python examples/ecosystem/with_sb3.py
"""

import argparse

from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import VecNormalize

import zoo_bridge as zb

COPIES = 64


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args(arguments)

    game = zb.make("gymnax/CartPole-v1")
    training = VecNormalize(zb.to_sb3(game, COPIES))
    # Copy i is seeded seed + i, so the evaluation's seed lies beyond those of the training.
    evaluation = VecNormalize(zb.to_sb3(game, COPIES, seed=1000), training=False)
    every = max(1, options.steps // COPIES // 4)
    callback = EvalCallback(evaluation, n_eval_episodes=COPIES, eval_freq=every)
    PPO("MlpPolicy", training, n_steps=32, batch_size=256, seed=0).learn(options.steps, callback)
    return callback.last_mean_reward


if __name__ == "__main__":
    main()
