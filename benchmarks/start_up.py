"""Compile time and peak memory of `to_vector`, each game in a new process with no cache."""

import json
import os
import subprocess
import sys
import time

from zoo_bridge.bench import contenders, machine
from zoo_bridge.bench.games import GAMES

COPIES = 4096


def measure(name):
    variables = {**os.environ, "JAX_ENABLE_COMPILATION_CACHE": "false"}
    command = [sys.executable, "-m", __name__, name]
    output = subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)


if __name__ == "__main__":
    env = GAMES[sys.argv[1]]().env
    began = time.perf_counter()
    play = contenders.vector(env, COPIES)
    play()
    first = time.perf_counter()
    play()
    seconds = (first - began) - (time.perf_counter() - first)
    print(json.dumps({"seconds": seconds, "megabytes": machine.peak_megabytes()}))
