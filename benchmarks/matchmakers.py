"""Compares the matchmakers on tic-tac-toe at an equal budget. Prints the table in the docs.

python -m benchmarks.matchmakers --results matchmakers.jsonl
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import stats

import zoo_bridge as zb
from benchmarks.tic_tac_toe import BOARDS, EMPTY, row_of, scripted_players, table_policy
from zoo_bridge.selfplay import OpponentWrapper, Population, evaluate
from zoo_bridge.selfplay.matchmaking import MATCHMAKERS, make_matchmaker

SNAPSHOTS = 16
ROLLOUT = 8  # steps between two mixtures
SEED_SPACING = 100_000  # runs whose seeds are neighbours share most of their games


class QLearner:
    """Tabular Q-learning: a run takes seconds, so there can be enough seeds to compare."""

    rate, discount, epsilon = 0.3, 0.95, 0.1

    def __init__(self, seed):
        self.values = np.where(BOARDS == EMPTY, 0.0, -np.inf)
        self.generator = np.random.default_rng(seed)

    def act(self, rows):
        values = self.values[rows]
        exploring = self.generator.random((len(rows), 1)) < self.epsilon
        cells = np.where(exploring, np.isfinite(values), _best(values))
        return np.where(cells, self.generator.random(cells.shape), -1).argmax(axis=1)

    def learn(self, rows, actions, rewards, ended, next_rows):
        targets = rewards + np.where(ended, 0, self.discount * self.values[next_rows].max(axis=1))
        self.values[rows, actions] += self.rate * (targets - self.values[rows, actions])

    def snapshot(self, epsilon):
        return table_policy(_best(self.values), epsilon)


def _best(values):
    return values == values.max(axis=1, keepdims=True)


class Arena:
    """One compiled environment for all runs."""

    def __init__(self, copies, episodes):
        self.game, self.episodes = zb.make("pgx/tic_tac_toe"), episodes
        self.pool = Population(self.game)
        self.pool.add("random", table_policy(BOARDS == EMPTY))
        self.venv = zb.to_vector(OpponentWrapper(self.game, self.pool), copies, "SameStep")
        self.examiners = scripted_players()

    def scores(self, matchmaker, steps, seed):
        """Train from scratch, and score greedy play against each scripted player."""
        greedy = self._trained(make_matchmaker(matchmaker), steps, seed).snapshot(epsilon=0)
        return {
            name: evaluate(self.game, greedy, examiner, self.episodes, seed=seed).score
            for name, examiner in self.examiners.items()
        }

    def _trained(self, matchmaker, steps, seed):
        pool, learner = self.pool, QLearner(seed)
        for name in pool.ids[1:]:
            pool.remove(name)
        pool.spec.update_prob_list({"random": 1})  # which "fixed" keeps
        rows = row_of(self.venv.reset(seed=seed)[0])
        turns = steps // self.venv.num_envs
        for turn in range(turns):
            if turn * SNAPSHOTS // turns == len(pool):
                pool.add(f"snapshot_{turn}", learner.snapshot(learner.epsilon))
            if turn % ROLLOUT == 0:
                pool.spec.update_prob_list(matchmaker.mixture(pool.spec))
            actions = learner.act(rows)
            observations, rewards, ended, _, infos = self.venv.step(actions)
            next_rows = row_of(observations)
            learner.learn(rows, actions, rewards, ended, next_rows)
            rows = next_rows
            if ended.any():
                games = infos["final_info"]
                matchmaker.record(games["opponent_id"][ended], (games["outcome"][ended] + 1) / 2)
        return learner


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
    parser.add_argument("--seeds", type=int, default=10, help="runs of each; at least 2")
    parser.add_argument("--steps", type=int, default=131_072)
    parser.add_argument("--copies", type=int, default=256)
    parser.add_argument("--episodes", type=int, default=1024, help="against each scripted player")
    parser.add_argument("--results", type=Path, help="a log of the runs, to go on from later")
    options = parser.parse_args(arguments)
    if options.seeds < 2:
        parser.error("an interval needs at least 2 seeds")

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
