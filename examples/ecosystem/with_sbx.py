"""SBX, which has SB3's interface and learns in JAX, takes `to_sb3` as it is. Needs `sbx-rl`.

python examples/ecosystem/with_sbx.py
"""

import argparse

from sbx import PPO
from stable_baselines3.common.evaluation import evaluate_policy

import zoo_bridge as zb


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100_000)
    options = parser.parse_args(arguments)

    venv = zb.to_sb3("gymnax/CartPole-v1", num_envs=64)
    model = PPO("MlpPolicy", venv, n_steps=32, batch_size=256, seed=0).learn(options.steps)
    mean, deviation = evaluate_policy(model, venv, n_eval_episodes=64)
    print(f"Return {mean:.0f} ± {deviation:.0f}")
    return mean


if __name__ == "__main__":
    main()
