"""Learns two games through the command line, and ends with a report on the second.

python examples/demo.py
"""

import argparse
import shlex
from pathlib import Path

from zoo_bridge import cli

SPREAD_STEPS, BOARD_STEPS = 1_000_000, 500_000


def command(*arguments):
    """As if it were typed, but in this process, so that JAX and torch are imported once."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ zoo-bridge {shlex.join(words)}", flush=True)
    if status := cli.main(words):
        raise SystemExit(status)


def return_in_mpe2(folder, episodes):
    """A run's mean return per agent in the pure-Python game that JaxMARL's is a copy of."""
    # Only now, so that the first command could set up JAX's compile cache.
    import jax
    import numpy as np
    from mpe2.simple_spread.simple_spread import parallel_env

    from zoo_bridge.training import Run

    policy = Run.load(folder).populations["latest"]
    env, total = parallel_env(max_cycles=25), 0.0

    @jax.jit
    def act(seen, step):
        keys = jax.random.split(jax.random.key(step), len(seen))
        return jax.vmap(policy.act)(seen, None, keys)

    for episode in range(episodes):
        observations, _ = env.reset(seed=episode)
        for step in range(25):
            actions = act(
                np.stack([observations[agent] for agent in env.agents]), 25 * episode + step
            )
            observations, rewards, *_ = env.step(
                dict(zip(env.agents, actions.tolist(), strict=True))
            )
            total += np.mean(list(rewards.values()))
    return total / episodes


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("runs/demo"), help="is overwritten")
    parser.add_argument("--size", type=float, default=1, help="scales the steps and the episodes")
    options = parser.parse_args(arguments)
    spread, board = options.out / "simple_spread", options.out / "tic_tac_toe"

    def scaled(count):
        return max(2, round(count * options.size))

    def train(folder, steps, *game):
        sizes = "--steps", scaled(steps), "--episodes", scaled(2000)
        command("train", *game, *sizes, "--out", folder, "--overwrite")

    print("1. Three agents share one PPO policy and learn to cover three landmarks.")
    train(spread, SPREAD_STEPS, "jaxmarl/MPE_simple_spread_v3", "--set", "max_cycles=25")
    print(f"The same policy in mpe2: return {return_in_mpe2(spread, scaled(200)):.4g}")

    print("\n2. MaskablePPO learns tic-tac-toe against snapshots of itself, in both seats.")
    train(board, BOARD_STEPS, "pgx/tic_tac_toe")

    print("\n3. Every snapshot plays every other. Open the report in a browser.")
    command("report", board, "--episodes", scaled(200))


if __name__ == "__main__":
    main()
