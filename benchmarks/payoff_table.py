"""A full Connect Four payoff table, beside PettingZoo's Connect Four with `model.predict`.

python benchmarks/payoff_table.py

The peer would take minutes, so it plays a few games for each pair and its time is scaled up.
"""

import argparse
import itertools
import statistics
import time

import torch
from pettingzoo.classic.connect_four.connect_four import raw_env
from sb3_contrib import MaskablePPO

import zoo_bridge as zb
from zoo_bridge.league import payoff_table
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population


def untrained_models(game, count):
    """SB3's default 64 x 64 MLPs."""
    pool = Population(game)
    pool.add("random", RandomPolicy())
    venv = zb.to_sb3(OpponentWrapper(game, pool), 1)
    return [MaskablePPO("MlpPolicy", venv, seed=seed, device="cpu") for seed in range(count)]


def play_in_pettingzoo(models, games):
    """Each pair, as in the table: a policy meets itself too, and the seats alternate."""
    env = raw_env()  # without PettingZoo's checking wrappers, which slow it down
    for pair in itertools.combinations_with_replacement(models, 2):
        for game in range(games):
            players = dict(zip(env.possible_agents, pair[:: -1 if game % 2 else 1], strict=True))
            env.reset()
            while not any(env.terminations.values()):
                seen = env.observe(env.agent_selection)
                action, _ = players[env.agent_selection].predict(
                    seen["observation"], action_masks=seen["action_mask"]
                )
                env.step(int(action))


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policies", type=int, default=16)
    parser.add_argument("--episodes", type=int, default=200, help="for each pair")
    parser.add_argument("--peer-episodes", type=int, default=2, help="for each pair and round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)  # the peer's best setting

    game = zb.make("pgx/connect_four")
    models, pool = untrained_models(game, options.policies), Population(game)
    for index, model in enumerate(models):
        pool.add(f"mlp_{index}", model)
    first = seconds(payoff_table, game, pool, options.episodes, 0)
    ours, peers = [], []
    for seed in range(1, options.rounds + 1):  # with a new seed, every pair is played anew
        ours.append(seconds(payoff_table, game, pool, options.episodes, seed))
        part = seconds(play_in_pettingzoo, models, options.peer_episodes)
        peers.append(part * options.episodes / options.peer_episodes)
    peer = statistics.median(peers)
    for name, times in [("PettingZoo", peers), ("payoff_table", ours), ("first call", [first])]:
        middle, spread = statistics.median(times), f"{min(times):.2f} to {max(times):.2f}"
        print(f"{name:13}{middle:8.2f} s ({spread}){peer / middle:7.1f} times the peer's speed")


if __name__ == "__main__":
    main()
