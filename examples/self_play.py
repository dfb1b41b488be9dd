"""Trains MaskablePPO on a board game against snapshots of itself, starting from random play.

python examples/self_play.py --game pgx/connect_four
"""

import argparse

import torch

import zoo_bridge as zb
from zoo_bridge.fused import FusedMaskablePPO
from zoo_bridge.policies import RandomPolicy, from_sb3
from zoo_bridge.selfplay import Matchmaker, OpponentWrapper, Population, SelfPlayCallback, evaluate

SNAPSHOTS = 20
# Other games get Connect Four's, where the low discount makes quick wins worth more.
SETTINGS = {
    "pgx/tic_tac_toe": {"steps": 600_000, "rate": 4e-3, "gamma": 0.99, "ent_coef": 0.05},
    "pgx/connect_four": {"steps": 800_000, "rate": 6e-3, "gamma": 0.85, "ent_coef": 0.02},
}


class HalfRandom(Matchmaker):
    """Half the games against random play, which reaches positions that snapshots never do."""

    def weights(self, spec):
        snapshots = len(spec.policy_ids) - 1
        return [snapshots if name == "random" else 1 for name in spec.policy_ids]


def train(game, copies, seed, save_to, steps, rate, **options):
    """The trained model, and the pool that it grew."""
    pool = Population(game)
    pool.add("random", RandomPolicy(), pinned=True)
    venv = zb.to_sb3(OpponentWrapper(game, pool), num_envs=copies)
    # Large batches and few epochs: games are cheap here, and gradient steps are not.
    model = FusedMaskablePPO(
        "MlpPolicy",
        venv,
        n_steps=16,
        batch_size=4 * venv.num_envs,
        n_epochs=2,
        learning_rate=lambda remaining: rate * min(1, 2 * max(remaining, 0)),
        gae_lambda=0.8,
        policy_kwargs={
            "net_arch": {"pi": [128, 128], "vf": [64, 64]},
            "activation_fn": torch.nn.ReLU,
        },
        seed=seed,
        device="cpu",
        **options,
    )
    every = max(1, steps // SNAPSHOTS)
    model.learn(steps, SelfPlayCallback(pool, every, matchmaker=HalfRandom(), save_to=save_to))
    return model, pool


def snapshot_after(pool, timesteps):
    """The id of the first snapshot that had trained for so long."""
    return next(name for name in pool if pool.entry(name).tags.get("timesteps", -1) >= timesteps)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--game", default="pgx/tic_tac_toe")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--copies", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=10_000, help="for each evaluation")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save-to", help="a folder for the pool")
    options = parser.parse_args(arguments)
    settings = SETTINGS.get(options.game, SETTINGS["pgx/connect_four"])
    settings = {**settings, "steps": options.steps or settings["steps"]}
    torch.set_num_threads(1)  # more threads only slow networks this small

    game = zb.make(options.game)
    model, pool = train(game, options.copies, options.seed, options.save_to, **settings)
    greedy = from_sb3(model, deterministic=True)
    results = {}
    for name in ("random", snapshot_after(pool, settings["steps"] // 10)):
        results[name] = evaluate(game, greedy, pool[name], options.episodes)
        print(f"Greedy play against {name}: {results[name]}")
    return results


if __name__ == "__main__":
    main()
