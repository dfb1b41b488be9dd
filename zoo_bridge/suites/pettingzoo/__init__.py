"""PettingZoo games that are written in Python.

`env` is the `Env`, whose compiled step calls `sessions` once for a whole batch. Those own the
instances in `games`, which worker processes run too, so that module and this one import no JAX.
"""

from pettingzoo import AECEnv, ParallelEnv


def is_game(value: object) -> bool:
    return isinstance(value, AECEnv | ParallelEnv)
