"""An existing SuperSuit pipeline, unchanged but for the line that makes the environment.

python examples/ecosystem/with_supersuit.py

Each copy is stepped on its own here. `zb.to_sb3` steps them all at once; see with_sb3.py.
"""

import argparse

import supersuit as ss
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

import zoo_bridge as zb


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--copies", type=int, default=4)
    options = parser.parse_args(arguments)

    env = zb.to_parallel("jaxmarl/MPE_simple_adversary_v3")
    env = ss.agent_indicator_v0(ss.pad_observations_v0(env))
    env = ss.frame_stack_v2(env, 2)
    venv = ss.pettingzoo_env_to_vec_env_v1(env)
    venv = ss.concat_vec_envs_v1(venv, options.copies, base_class="stable_baselines3")
    return PPO("MlpPolicy", VecMonitor(venv), n_steps=64, verbose=1).learn(options.steps)


if __name__ == "__main__":
    main()
