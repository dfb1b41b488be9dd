"""Scores and rates a run's checkpoints, and writes them as learning curves."""

import functools
import io
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from zoo_bridge.core.seeds import derived_seed
from zoo_bridge.experiments import RANDOM, Checkpoint, Pools, Run, Score
from zoo_bridge.experiments.folder import ExperimentFolder
from zoo_bridge.experiments.lineup import bounded, evaluate_to_end, opponents_of
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.pools import LATEST, Population
from zoo_bridge.pools.teams import first_shapes
from zoo_bridge.selfplay import Evaluation
from zoo_bridge.selfplay.matches import Matches, play_matches
from zoo_bridge.selfplay.matchmaking import performance_rating
from zoo_bridge.selfplay.outcome import win_flag
from zoo_bridge.storage.files import reporting, write_atomically
from zoo_bridge.storage.tables import csv_bytes, printable
from zoo_bridge.training.games import teams_in_training
from zoo_bridge.training.reward_structure import constant_sum, has_winners

TABLE, EVENTS = "curves/progress.csv", "curves/events.out.tfevents.*"
_CURVE_EPISODES = 64
_LARGE_EVALUATION = 4096  # episodes, beyond which a program for larger batches pays
_RANDOM_EPISODES = 128
# A rating comes from games against the snapshots of so many rated checkpoints ago. The near ones
# are close in strength, and the far ones keep errors from adding up.
_LAGS = (1, 2, 4, 8)

_Policies = Mapping[str | None, Population | dict[str, Policy]]


def snapshot_id(steps: int) -> str:
    return f"step_{steps}"


class Scorer:
    """Plays fresh episodes: with the fixed pools, against random play, or alone.

    Args:
        run: Whose checkpoints these are.
        pools: Each learner's, by its side.
        opponents: The fixed pools; empty without any.
    """

    def __init__(self, run: Run, pools: _Policies, opponents: Pools) -> None:
        self._run, self._pools, self._opponents = run, pools, opponents
        self._teams = teams_in_training(run.game, run.settings)
        self._curve = min(run.episodes, _CURVE_EPISODES)
        # All games of a run are played in batches of one size, so that they compile once.
        self._batch_size = self._curve if run.episodes <= _LARGE_EVALUATION else None

    def scored(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the scores of the policies that are `"latest"` now."""
        run = self._run
        if not run.episodes:
            return checkpoint
        at_an_end = not 0 < checkpoint.steps < run.target
        episodes = run.episodes if at_an_end else self._curve
        seed = derived_seed(run.settings.seed, "scores", checkpoint.steps)
        scores, full_scores = [], []
        for side in self._pools:
            if self._run.is_self_play:
                played, rating = self._against_random_play(side, episodes, seed, checkpoint.steps)
            else:
                played, rating = self._evaluation(side, episodes, seed), None
            scores.append(Score.of(played.first(self._curve), self._has_winners, rating))
            full_scores.append(Score.of(played, self._has_winners, rating))
        fields = {"scores": scores, "full_scores": full_scores if at_an_end else None}
        return checkpoint.model_copy(update=fields)

    def scored_in_background(self, start: Checkpoint) -> Future[Checkpoint]:
        """`scored` for the first checkpoint, on a thread, since XLA compiles without the GIL."""
        frozen = {side: {LATEST: pool[LATEST]} for side, pool in self._pools.items()}
        scorer = Scorer(self._run, frozen, self._opponents)
        x64, device = jax.enable_x64.value, jax.default_device.value  # each thread has its own

        def score() -> Checkpoint:
            with jax.enable_x64(x64), jax.default_device(device):
                return scorer.scored(start)

        thread = ThreadPoolExecutor(1)
        future = thread.submit(score)
        thread.shutdown(wait=False)
        return future

    def _evaluation(self, side: str | None, episodes: int, seed: int) -> Evaluation:
        return evaluate_to_end(
            self._run.game,
            self._pools[side][LATEST],
            opponents_of(side, self._opponents) or None,
            episodes,
            seed=seed,
            learner=side,
            teams=self._teams,
            batch_size=self._batch_size,
        )

    def _against_random_play(
        self, side: str | None, episodes: int, seed: int, steps: int
    ) -> tuple[Evaluation, float | None]:
        """The learner's episodes against random play, and its rating if the game has those."""
        names, rated = list(self._teams), len(self._teams) == 2 and self._has_winners
        earlier = self._rated_snapshots(steps) if rated else {}
        # By the place in a line-up: random play, then `latest`, then the snapshots.
        rivals = np.zeros(episodes, int)
        if earlier:
            rivals = np.append(rivals, 2 + np.arange(2 * self._curve) // 2 % len(earlier))
        games = np.arange(len(rivals))
        seats = games % len(names) if side is None else np.full_like(games, names.index(side))
        pairings = np.repeat(rivals[:, None], len(names), axis=1)
        pairings[games, seats] = 1
        played = self._play(pairings, seed, earlier)
        outcomes = played.outcomes[games, seats].astype(float)
        evaluation = Evaluation(
            played.returns[games, seats].astype(float),
            outcomes,
            played.lengths,
            np.array(names, object)[seats],
            np.array([RANDOM, LATEST, *earlier], object)[rivals],
            metrics={name: one[games, seats].astype(float) for name, one in played.metrics.items()},
        ).first(episodes)
        if not rated:
            return evaluation, None
        # Every checkpoint is rated from as many games, also one that has more for its score.
        counted = (games < self._curve) | (games >= episodes)
        own, other = (0, 0) if side is None else (seats[0], 1 - seats[0])
        ratings = np.array([0, 0, *(one[other] for one in earlier.values())])[rivals[counted]]
        rating = performance_rating(
            (ratings - self._head_start(side)).tolist(),
            [1] * len(ratings),
            ((outcomes[counted] + 1) / 2).tolist(),
            prior=next(iter(earlier.values()))[own] if earlier else 0,
        )
        return evaluation, round(rating, 1)

    def _rated_snapshots(self, steps: int) -> dict[str, list[float]]:
        """Some earlier snapshots, from the newest on, each with every learner's rating."""
        found = [
            (snapshot_id(one.steps), [score.rating or 0.0 for score in one.scores])
            for one in self._run.history
            if one.steps < steps and one.scores and one.scores[0].rating is not None
        ]
        kept = [one for one in found if all(one[0] in pool for pool in self._pools.values())]
        return dict(kept[-lag] for lag in _LAGS if lag <= len(kept))

    def _head_start(self, side: str | None) -> float:
        """The rating that a side has over the other when both play at random."""
        if side is None:
            return 0
        outcomes = self._random_play.outcomes[:, list(self._teams).index(side)]
        return performance_rating([0], [len(outcomes)], [(outcomes.mean() + 1) / 2])

    @functools.cached_property
    def _random_play(self) -> Matches:
        return self._play(np.zeros((_RANDOM_EPISODES, len(self._teams)), int), 0, {})

    @functools.cached_property
    def _has_winners(self) -> bool:
        game = self._run.game
        if not self._run.is_self_play:
            return has_winners(game)
        flag = win_flag(game, first_shapes(game)[1])
        return flag is not None or constant_sum(self._random_play.returns)

    def _play(self, pairings: np.ndarray, seed: int, snapshots: Mapping[str, object]) -> Matches:
        lineups: list[dict[str, Policy]] = []
        for side in self._teams:
            pool = self._pools[side if side in self._pools else None]
            lineups.append(
                {RANDOM: RandomPolicy(), **{id: pool[id] for id in (LATEST, *snapshots)}}
            )
        return play_matches(
            bounded(self._run.game),
            lineups,
            pairings,
            seed=seed,
            max_steps=2**31 - 1,
            batch_size=self._batch_size,
        )


class Curves:
    """Writes a row for each checkpoint of a run, as CSV and for TensorBoard.

    The files are written anew from `run.json` whenever a run goes on, since after a crash they
    may not agree with its last checkpoint.
    """

    def __init__(self, run: Run, folder: ExperimentFolder) -> None:
        self._run, self._folder, self._written = run, folder, 0
        self._events = run.folder / EVENTS.replace("*", f"{time.time():.6f}")

    def update(self) -> None:
        """Bring the files up to date. The caller is `writing` them."""
        rows = [_row(checkpoint, self._run.sides) for checkpoint in self._run.history]
        names = list(dict.fromkeys(name for row in rows for name in row))
        self._folder.set_aside(TABLE)
        table = csv_bytes(names, ([row.get(name) for name in names] for row in rows))
        write_atomically(self._run.folder / TABLE, table)
        if events := _events(rows[self._written :]):
            # TensorBoard keeps the file open, so it is appended to and not replaced.
            with reporting(self._run.folder), self._events.open("ab") as file:
                file.write(events)
        self._written = len(rows)


def _row(checkpoint: Checkpoint, sides: list[str | None]) -> dict[str, float]:
    """Under SB3's own names, where it has them. With several learners, each ends in its side."""
    row = {"time/game_steps": checkpoint.steps, "time/time_elapsed": checkpoint.seconds}
    for index, side in enumerate(sides):
        values = {"rollout/ep_rew_mean": checkpoint.returns[index]}
        if checkpoint.logs:
            values.update(checkpoint.logs[index])
        if checkpoint.scores:
            score = checkpoint.scores[index]
            values |= {"eval/mean_reward": score.mean_return, "eval/episodes": score.episodes}
            for name in ("win_rate", "draw_rate", "loss_rate", "rating"):
                values[f"eval/{name}"] = getattr(score, name)
            values |= {f"game/{name}": mean for name, mean in score.metrics.items()}
        end = f"/{side}" if len(sides) > 1 else ""
        row |= {name + end: value for name, value in values.items() if value is not None}
    return row


def _events(rows: list[dict[str, float]]) -> bytes:
    """The rows in TensorBoard's format, or nothing if that is not installed."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        return b""
    writer = RecordWriter(file := io.BytesIO())
    for row in rows:
        event = Event(wall_time=time.time(), step=row["time/game_steps"])
        for name, value in row.items():
            event.summary.value.add(tag=printable(name), simple_value=value)
        writer.write(event.SerializeToString())
    return file.getvalue()
