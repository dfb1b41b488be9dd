"""How long the shortest `zoo-bridge train` takes, beside a process that does the least it must.

That process imports torch, SB3, JAX and Pgx, and compiles Pgx's own `init` and `step`.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.pages import replace_section, table

GAME, STEPS = "pgx/tic_tac_toe", 4096
BASELINE = """
import jax, pgx, stable_baselines3, torch
game = pgx.make("tic_tac_toe")
state = jax.jit(jax.vmap(game.init))(jax.random.split(jax.random.key(0), 256))
jax.block_until_ready(jax.jit(jax.vmap(game.step))(state, state.current_player))
"""
SWEEP = f"""
import json, sys, time
from zoo_bridge.training import train
import sb3_contrib, pgx
seconds = []
for seed in (0, 1):
    ppo = {{"learning_rate": 1e-3 * (seed + 1), "ent_coef": 0.02 * (seed + 1)}}
    began = time.perf_counter()
    train("{GAME}", f"{{sys.argv[1]}}/{{seed}}", {STEPS}, seed=seed, ppo=ppo)
    seconds.append(time.perf_counter() - began)
print(json.dumps(seconds))
"""


def process(cache, *arguments):
    """A new process's seconds and output. Without `cache`, it has none."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    variables |= {"XDG_CACHE_HOME": str(cache)} if cache else {"JAX_COMPILATION_CACHE_DIR": ""}
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=variables)
    return time.perf_counter() - began, output


def one_round(folder):
    command = f"-m zoo_bridge.cli train {GAME} --steps {STEPS} --out".split()
    baseline = process(None, "-c", BASELINE)[0]
    cold, warm = (process(folder, *command, folder / name)[0] for name in ("cold", "warm"))
    first, second = json.loads(process(None, "-c", SWEEP, folder)[1])
    return {
        "the command, with an empty cache": (cold, "the least process", baseline),
        "the command again": (warm, "the least process", baseline),
        "a second `train` in one process": (second, "the first, without imports", first),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="of which the medians count")
    parser.add_argument("--write-docs", action="store_true", help="the table in docs/learning.md")
    options, rounds, rows = parser.parse_args(arguments), [], []
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            rounds.append(one_round(Path(folder)))
    for name, (_, against, _) in rounds[0].items():
        ours, theirs = (statistics.median(one[name][at] for one in rounds) for at in (0, 2))
        rows.append([name, f"{ours:.1f}", against, f"{theirs:.1f}", f"{ours / theirs:.2f}"])
    print(text := table(["what", "seconds", "against", "seconds", "ratio"], rows))
    if options.write_docs:
        replace_section("learning.md", "first result", text)


if __name__ == "__main__":
    main()
