"""Prints what each tool that uses processes does, under the start methods named in the arguments.

It is a program of its own, so that a hang can be ended and the start method set.
"""

import json
import multiprocessing
import sys

import numpy as np

import zoo_bridge as zb
from tests.ecosystem.games import Drawn


def single():
    return zb.to_gymnasium(Drawn(1))


def gymnasium_step(method):
    from gymnasium.vector import AsyncVectorEnv

    venv = AsyncVectorEnv([single], context=method)
    venv.reset(seed=0)
    observations = venv.step(np.zeros(1, int))[0]
    venv.close()
    return observations


def sb3_step(method):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    venv = SubprocVecEnv([single], start_method=method)
    venv.seed(0)
    venv.reset()
    observations = venv.step(np.zeros(1, int))[0]
    venv.close()
    return observations


def supersuit_step(method):
    import supersuit as ss

    multiprocessing.set_start_method(method, force=True)
    env = ss.pettingzoo_env_to_vec_env_v1(zb.to_parallel(Drawn(1)))
    venv = ss.concat_vec_envs_v1(env, 2, num_cpus=2)
    venv.reset(seed=0)
    return venv.step(np.zeros(2, int))[0][:1]


def outcome(step, method):
    try:
        return step(method).tolist()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    here = single()
    here.reset(seed=0)
    outcomes = {"here": [here.step(0)[0].tolist()]}
    for name, step in {"gym": gymnasium_step, "sb3": sb3_step, "ss": supersuit_step}.items():
        outcomes |= {f"{name} {method}": outcome(step, method) for method in sys.argv[1:]}
    print(f"\noutcomes: {json.dumps(outcomes)}", flush=True)
