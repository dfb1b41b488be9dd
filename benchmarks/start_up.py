"""The time to the first step, each figure in a new process with no cache. Imports do not count."""

import json
import os
import subprocess
import sys
import time

import jax
import numpy as np

import zoo_bridge as zb
from benchmarks import suites
from zoo_bridge.bench.games import GAMES
from zoo_bridge.bench.timing import peak_megabytes
from zoo_bridge.core.errors import MissingExtraError
from zoo_bridge.policies import RandomPolicy, from_sb3
from zoo_bridge.selfplay import OpponentWrapper, Population

HANABI = "jaxmarl/hanabi"
COPIES = dict.fromkeys(GAMES, 4096) | dict.fromkeys([HANABI, *suites.GAMES], suites.COPIES)
SELF_PLAY_COPIES = 256


def first_step(name):
    """From making the adapter to the end of its first step. None if the suite is missing."""
    try:
        game = GAMES[name]().env if name in GAMES else zb.make(name)
    except MissingExtraError:
        return None
    began = time.perf_counter()
    venv = (zb.to_parallel_vector if game.turn_based else zb.to_vector)(game, COPIES[name])
    venv.reset(seed=0)
    if game.turn_based:
        venv.step({agent: venv.action_space(agent).sample() for agent in venv.agents})
    else:
        venv.step(venv.action_space.sample())
    seconds = time.perf_counter() - began
    return {"copies": COPIES[name], "seconds": seconds, "megabytes": peak_megabytes()}


def self_play():
    """Connect Four in `to_sb3`: a step against random play, and one after a network has joined."""
    import pgx  # noqa: F401
    from sb3_contrib import MaskablePPO

    actions, began = np.zeros(SELF_PLAY_COPIES, int), time.perf_counter()
    game = zb.make("pgx/connect_four")
    pool = Population(game)
    pool.add("random", RandomPolicy())
    venv = zb.to_sb3(OpponentWrapper(game, pool), SELF_PLAY_COPIES, seed=0)
    venv.reset()
    venv.step(actions)
    random = time.perf_counter() - began

    model, began = MaskablePPO("MlpPolicy", venv, seed=0, device="cpu"), time.perf_counter()
    pool.add("network", from_sb3(model))
    venv.step(actions)
    return {"random": random, "network": time.perf_counter() - began}


def bare_pgx():
    """What Pgx takes to compile and run its own `init` and `step` for as many games."""
    import pgx

    game = pgx.make("connect_four")
    keys = jax.block_until_ready(jax.random.split(jax.random.key(0), SELF_PLAY_COPIES))
    began = time.perf_counter()
    states = jax.jit(jax.vmap(game.init))(keys)
    jax.block_until_ready(jax.jit(jax.vmap(game.step))(states, np.zeros(len(keys), np.int32)))
    return {"pgx": time.perf_counter() - began}


def in_a_new_process(function, *arguments):
    variables = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", __name__, function.__name__, *arguments]
    output = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output.splitlines()[-1])  # some suites print a greeting


def measure_games():
    found = {name: in_a_new_process(first_step, name) for name in COPIES}
    return {name: figures for name, figures in found.items() if figures is not None}


def measure_self_play(rounds):
    runs = [in_a_new_process(bare_pgx) | in_a_new_process(self_play) for _ in range(rounds)]
    return {part: float(np.median([run[part] for run in runs])) for part in runs[0]}


if __name__ == "__main__":
    function = {one.__name__: one for one in (first_step, self_play, bare_pgx)}[sys.argv[1]]
    print(json.dumps(function(*sys.argv[2:])))
