"""PettingZoo games that run in Python, through the bridge and without it.

`python -m benchmarks.python_games` prints the table of docs/pettingzoo.md.
"""

import argparse

import numpy as np
import torch
from mpe2.simple_spread.simple_spread import parallel_env
from pettingzoo.classic.connect_four.connect_four import env, raw_env
from stable_baselines3 import PPO

import zoo_bridge as zb
from benchmarks.opponents import in_pettingzoo
from benchmarks.pages import replace_section, table
from benchmarks.payoff_table import untrained_models
from benchmarks.peers import through_supersuit
from benchmarks.training import Settings, sb3_style
from zoo_bridge.bench.contenders import slot_actions, stepping_sb3
from zoo_bridge.bench.timing import brief, machine, race
from zoo_bridge.fused import FusedPPO
from zoo_bridge.selfplay import OpponentWrapper, Population

COPIES = 64


def bare_connect_four():
    """Two random moves count as one step."""
    env, moves = raw_env(), np.random.default_rng(0).random((500, 7))
    env.reset()

    def play():
        for preferences in moves:
            env.step(int((preferences * env.observe(env.agent_selection)["action_mask"]).argmax()))
            if any(env.terminations.values()):
                env.reset()
        return len(moves) // 2

    return play


def usual_loop():
    """PettingZoo's own example, on the game in its default wrappers."""
    game = env()

    def play():
        moves = 0
        for _ in range(20):
            game.reset()
            for agent in game.agent_iter():
                seen, _, terminated, truncated, _ = game.last()
                over = terminated or truncated
                game.step(None if over else game.action_space(agent).sample(seen["action_mask"]))
                moves += not over
        return moves // 2

    return play


def against_networks(game, models):
    pool = Population(game)
    for index, model in enumerate(models):
        pool.add(str(index), model)
    venv = zb.to_sb3(OpponentWrapper(game, pool), COPIES)
    rows = np.random.default_rng(0).random((10, COPIES, 7))
    venv.reset()

    def play():
        for preferences in rows:
            venv.step((preferences * venv.action_masks()).argmax(axis=1))
        return len(rows) * COPIES

    return play


def connect_four():
    game = zb.wrap(raw_env)
    models = untrained_models(game, 16)
    return {
        "Connect Four's `raw_env` against 16 networks": lambda: against_networks(game, models),
        "that game with random moves that are drawn ahead": bare_connect_four,
        "PettingZoo with `model.predict`": lambda: in_pettingzoo(models),
    }


def wrapped_connect_four():
    game = zb.wrap(env)
    models = untrained_models(game, 16)
    return {
        "Connect Four's `env` against 16 networks": lambda: against_networks(game, models),
        "PettingZoo's usual loop with random moves": usual_loop,
    }


def simple_spread():
    settings = Settings(copies=COPIES, steps=32, minibatches=6, epochs=4, rollouts=1)
    ours, theirs = (
        zb.to_sb3(zb.wrap(parallel_env), COPIES),
        through_supersuit(parallel_env(), COPIES),
    )
    return {
        "`FusedPPO` on mpe2's simple_spread": lambda: sb3_style(FusedPPO, ours, settings),
        "PPO through SuperSuit": lambda: sb3_style(PPO, theirs, settings),
    }


def crowded():
    """A game whose step takes some milliseconds of computing."""

    def stepping(workers):
        game = zb.wrap(lambda: parallel_env(N=12), workers=workers)
        return stepping_sb3(zb.to_sb3(game, 16), slot_actions(game, 16)[:5], len(game.agents))

    return {
        "simple_spread with 12 agents, `workers=2`": lambda: stepping(2),
        "one process": lambda: stepping(1),
    }


RACES = {
    "raw_connect_four": connect_four,
    "connect_four": wrapped_connect_four,
    "simple_spread": simple_spread,
    "workers": crowded,
}


def rows_of(contenders, rounds):
    (ours, speed), *peers = race(contenders, rounds).items()
    for peer, theirs in peers:
        ratio = f"{speed.median / theirs.median:.2f}"
        yield [ours, brief(speed.median), peer, brief(theirs.median), ratio]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=RACES, default=list(RACES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--write-docs", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row for name in options.parts for row in rows_of(RACES[name](), options.rounds)]
    text = table(["what", "per second", "against", "per second", "ratio"], rows)
    text += f"\n\nMeasured on {machine()}."
    print(text)
    if options.write_docs:
        replace_section("pettingzoo.md", "speed", text)


if __name__ == "__main__":
    main()
