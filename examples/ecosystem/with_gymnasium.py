"""Gymnasium's vector wrappers on the native batch that `make_vec` gives.

python examples/ecosystem/with_gymnasium.py
"""

import argparse

import gymnasium
import numpy as np
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--copies", type=int, default=256)
    options = parser.parse_args(arguments)

    venv = gymnasium.make_vec("zoo_bridge:gymnax/CartPole-v1", num_envs=options.copies)
    venv = RecordEpisodeStatistics(NormalizeObservation(venv))
    venv.reset(seed=0)
    venv.action_space.seed(0)
    for _ in range(options.steps):
        venv.step(venv.action_space.sample())
    print(
        f"{venv.episode_count} episodes, lately with mean return {np.mean(venv.return_queue):.1f}"
    )
    return list(venv.return_queue)


if __name__ == "__main__":
    main()
