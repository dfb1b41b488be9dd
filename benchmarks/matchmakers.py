"""Compares the matchmakers on tic-tac-toe at an equal budget. Prints the table in the docs.

python -m benchmarks.matchmakers --seeds 8 --results matchmakers.jsonl
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from scipy import stats

import zoo_bridge as zb
from benchmarks.tic_tac_toe import scripted_players
from zoo_bridge.fused import FusedMaskablePPO
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population, SelfPlayCallback, evaluate
from zoo_bridge.selfplay.matchmaking import MATCHMAKERS

SNAPSHOTS = 16
SEED_SPACING = 100_000  # runs whose seeds are neighbours share most of their games


class Arena:
    """One compiled environment for all runs."""

    def __init__(self, copies, episodes):
        self.game, self.episodes = zb.make("pgx/tic_tac_toe"), episodes
        self.pool = Population(self.game)
        self.pool.add("random", RandomPolicy())
        self.venv = zb.to_sb3(OpponentWrapper(self.game, self.pool), copies, monitor=False)
        self.examiners = scripted_players()

    def scores(self, matchmaker, steps, seed):
        """Train from scratch, and score the learner against each scripted player."""
        model = self._learner(seed)
        for name in self.pool.ids[1:]:
            self.pool.remove(name)
        self.pool.spec.update_prob_list({"random": 1})  # which "fixed" keeps
        every = max(1, steps // SNAPSHOTS)
        model.learn(steps, SelfPlayCallback(self.pool, every, matchmaker=matchmaker))
        return {
            name: evaluate(self.game, model, examiner, self.episodes, seed=seed).score
            for name, examiner in self.examiners.items()
        }

    def _learner(self, seed):
        return FusedMaskablePPO(
            "MlpPolicy",
            self.venv,
            n_steps=8,
            batch_size=4 * self.venv.num_envs,
            n_epochs=2,
            learning_rate=lambda remaining: 1e-2 * min(1, 2 * remaining),
            gae_lambda=0.8,
            ent_coef=0.05,
            policy_kwargs={"activation_fn": torch.nn.ReLU},
            seed=seed,
            device="cpu",
        )


def mean_and_reach(values):
    """With the half-width of Student's 95% interval."""
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):.3f} ± {reach:.3f}"


def table(scores):
    """Markdown, best first, from each matchmaker's array `[seeds, scripted players]`."""
    lines = ["| matchmaker | worst case | mean |", "|---|---|---|"]
    for name in sorted(scores, key=lambda name: -scores[name].min(axis=1).mean()):
        worst, mean = scores[name].min(axis=1), scores[name].mean(axis=1)
        lines.append(f"| `{name}` | {mean_and_reach(worst)} | {mean_and_reach(mean)} |")
    return "\n".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--matchmakers", nargs="+", choices=MATCHMAKERS, default=[*MATCHMAKERS])
    parser.add_argument("--seeds", type=int, default=8, help="runs of each; at least 2")
    parser.add_argument("--steps", type=int, default=163_840)
    parser.add_argument("--copies", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=2048, help="against each scripted player")
    parser.add_argument("--results", type=Path, help="a log of the runs, to go on from later")
    options = parser.parse_args(arguments)
    if options.seeds < 2:
        parser.error("an interval needs at least 2 seeds")
    torch.set_num_threads(1)

    log = options.results
    lines = log.read_text().splitlines() if log and log.exists() else []
    known = {tuple(run["settings"]): run["scores"] for run in map(json.loads, lines)}
    arena, scores = Arena(options.copies, options.episodes), {n: [] for n in options.matchmakers}
    for seed in range(0, options.seeds * SEED_SPACING, SEED_SPACING):
        for name in options.matchmakers:
            settings = name, seed, options.steps, options.copies, options.episodes
            if settings not in known:
                known[settings] = arena.scores(name, options.steps, seed)
                if log:
                    with log.open("a") as file:
                        run = {"settings": settings, "scores": known[settings]}
                        print(json.dumps(run), file=file)
            scores[name].append(list(known[settings].values()))
    print(table({name: np.array(rows) for name, rows in scores.items()}))


if __name__ == "__main__":
    main()
