"""Trains each run: its learners in turn, then a snapshot and a checkpoint, and again."""

import contextlib
import dataclasses
import os
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from stable_baselines3.common.type_aliases import MaybeCallback

from zoo_bridge._clock import CLOCK
from zoo_bridge.core.errors import ZooBridgeError
from zoo_bridge.core.sessions import is_pure
from zoo_bridge.experiments import RANDOM, Checkpoint, Pools, Run
from zoo_bridge.experiments.config import write_run_config
from zoo_bridge.experiments.folder import (
    RECORDS,
    ExperimentFolder,
    kinds_in,
    learner_files,
    pool_files,
)
from zoo_bridge.experiments.run import SEEDS_FORMAT, read_run
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.pools import LATEST, MANIFEST, Population, is_whole_pool, read_manifest
from zoo_bridge.storage.files import write_atomically
from zoo_bridge.training.executors import Executor, as_completed
from zoo_bridge.training.learner import RunLearner, WholeRunCallback, torch_threads
from zoo_bridge.training.scores import EVENTS, TABLE, Curves, Scorer, snapshot_id
from zoo_bridge.training.warm_start import WarmStart

_CHECKPOINTS = 20
_MAX_STEPS_UNSAVED = 500_000
_POOL_SIZE = 100

Files = dict[str, bytes]  # by the path within a run's folder
Progress = Callable[[Run, int], bool | None]


@dataclasses.dataclass(frozen=True, eq=False)
class RunPlan:
    """A run, with all that it needs from outside its folder.

    Attributes:
        run: Its history grows as it trains.
        opponents: The fixed pools; empty for self-play.
        starts: For each learner, if a new run starts from stored weights.
        callback: The user's, for SB3.
    """

    run: Run
    opponents: Pools
    starts: list[WarmStart]
    callback: MaybeCallback = None

    @property
    def files(self) -> list[str]:
        """What the run writes beside its record and its config, as `OwnedFiles` names it."""
        pools = [f"pool_{index}" for index in range(len(self.run.sides))]
        models = [name for index in range(len(pools)) for name in learner_files(index)]
        pools += [f"against_{index}" for index in range(len(self.opponents))]
        return [*models, *(name for pool in pools for name in pool_files(pool)), TABLE, EVENTS]


def train_runs(
    plans: list[RunPlan],
    stored: list[Path],
    overwrite: bool,
    executor: Executor | None,
    progress: Progress | None,
) -> None:
    """Train the one run or the seeds. `stored` has their folder, and then the seeds' in it."""
    path, runs = stored[0], [plan.run for plan in plans]
    is_new = not any(run.history for run in runs)
    for plan in plans:
        if not plan.run.history:
            ExperimentFolder(plan.run.folder, "run").require_free(plan.files, overwrite)
    if is_new and kinds_in(path):
        for folder in stored:
            ExperimentFolder(folder, "run").require_free([], overwrite)
        # What is there goes only once the new run has shown, elsewhere, that it can be updated.
        WholeRunCallback(plans[0].callback)  # which checks it, and is not to see this trial
        trial = dataclasses.replace(plans[0], callback=None)
        _train_elsewhere((trial, {}), lambda run, steps: not steps)
        _delete_runs(stored)
    if runs[0].folder != path:
        for run in runs:
            ExperimentFolder(run.folder, "run").commit(run.as_bytes())
        seeds = ExperimentFolder(path, "seeds")
        seeds.commit(SEEDS_FORMAT.encode({"seeds": [run.settings.seed for run in runs]}))
        write_run_config(seeds, runs)
    try:
        _train_each(plans, executor, progress or _unwatched)
    except ZooBridgeError:
        if is_new and not any(run.steps for run in runs):  # so that it can be put right
            _delete_runs([path, *(run.folder for run in runs)])
        raise


def _delete_runs(folders: list[Path]) -> None:
    for folder in folders:
        ExperimentFolder(folder, "run").begin(None)


def _train_each(plans: list[RunPlan], executor: Executor | None, progress: Progress) -> None:
    pending = list(filter(_needs_work, plans))
    for run in (plan.run for plan in plans if plan not in pending):
        write_run_config(folder := ExperimentFolder(run.folder, "run"), [run])
        folder.commit(run.as_bytes())
    if executor is None:
        for plan in pending:
            if not _train_run(plan, progress):
                return
        return
    # A run's files travel with its task, so that no disk is shared.
    tasks = ((plan, _read_files(plan)) for plan in pending)
    for index, files in as_completed(executor, _train_elsewhere, tasks):
        _write_files(pending[index], files)
        run = pending[index].run
        run.history = read_run(run.folder).history
        write_run_config(ExperimentFolder(run.folder, "run"), [run])
        if progress(run, run.steps) is False:
            return


def _train_run(plan: RunPlan, progress: Progress) -> bool:
    """Train in the run's folder, which the caller has `held`. False if it was asked to stop.

    A `progress` that has `_reads_first_scores = False` may be called before those are there, and
    the games for them then compile beside the training.
    """
    run = plan.run
    with torch_threads(run.threads), contextlib.ExitStack() as opened:
        training = _Training(plan, progress)
        for index, start in enumerate(plan.starts or [None] * len(run.sides)):
            learner = RunLearner(run, index, training.pools, plan.opponents, start)
            training.learners.append(opened.enter_context(contextlib.closing(learner)))
        training.begin()
        while training.go_on(run.steps) and run.steps < run.target:
            training.advance()
        training.end()
    return not training.stopped


class _Training:
    """A run while it trains."""

    def __init__(self, plan: RunPlan, progress: Progress) -> None:
        self._plan, self._run, self._progress = plan, plan.run, progress
        self._folder = ExperimentFolder(plan.run.folder, "run")
        self._folder.require_no_links(plan.files)
        self._callback = WholeRunCallback(plan.callback)
        self.pools = {side: _open_pool(plan.run, n, side) for n, side in enumerate(plan.run.sides)}
        self.learners: list[RunLearner] = []
        self.stopped = False
        self._scorer = Scorer(plan.run, self.pools, plan.opponents)
        self._curves = Curves(plan.run, self._folder)
        self._first: Future[Checkpoint] | None = None

    def begin(self) -> None:
        """Bring the folder up to date: that of a new run, or of one that has lost something."""
        run, folder, is_new = self._run, self._folder, not self._run.history
        last = Checkpoint(steps=0, seconds=0.0, returns=[None] * len(self.pools))
        last = run.history[-1] if run.history else last
        if not run.steps and not last.full_scores:
            # A user's Python code, in a game or in a fixed pool, may not bear a second thread.
            beside = is_pure(run.game) and not self._plan.opponents and run.episodes
            if beside and not getattr(self._progress, "_reads_first_scores", True):
                self._first = self._scorer.scored_in_background(last)
            else:
                last = self._scorer.scored(last)
        elif run.steps >= run.target and not _has_final_scores(run):
            last = self._scorer.scored(last)
        if is_new:
            folder.begin(run.as_bytes())
        run.history[-1:] = [last]
        if not _has_fixed_pools(self._plan):
            for index, pool in enumerate(self._plan.opponents.values()):
                with folder.writing(*pool_files(f"against_{index}")):
                    pool.save(run.folder / f"against_{index}", overwrite=True)
        write_run_config(folder, [run])
        folder.delete([EVENTS])
        self._save(models=is_new)

    def go_on(self, steps: int) -> bool:
        if steps:
            self._await_first_scores()
        asked = self._progress(self._run, steps) is False or self._callback.has_stopped
        self.stopped |= asked
        return not self.stopped

    def advance(self) -> None:
        """Train up to the next checkpoint. Those lie at the same steps, however often it stops."""
        run, learners, started = self._run, self.learners, CLOCK.now()
        steps, rollout = run.steps, run.settings.rollout
        stretch = _rounded_up(min(-(-run.target // _CHECKPOINTS), _MAX_STEPS_UNSAVED), run)
        end = min((steps // stretch + 1) * stretch, last_step(run))
        remaining = 1 - (steps + end) / 2 / last_step(run)
        rollouts = -(-(end - steps) // rollout)
        returns: list[float | None] = [None] * len(learners)
        logs: list[dict[str, float]] = [{} for _ in learners]
        for index, learner in enumerate(learners):
            # After a stop, the later learners are those that are behind.
            share = (rollouts + index) // len(learners)
            if share and (not index or self.go_on(steps)):
                done = learner.advance(steps, share, remaining, self.go_on, self._callback)
                steps += done * rollout
                returns[index], logs[index] = learner.mean_return(), learner.logs()
        if steps == run.steps:
            return
        seconds = round(run.history[-1].seconds + CLOCK.now() - started, 3)
        for learner in learners:
            learner.snapshot(steps)
        checkpoint = Checkpoint(
            steps=steps, seconds=seconds, returns=returns, logs=logs, partial=steps < end
        )
        run.history.append(checkpoint if checkpoint.partial else self._scorer.scored(checkpoint))
        self._save(models=True)

    def end(self) -> None:
        if not self._run.steps:
            self._await_first_scores()
            self._save(models=False)
        self._callback.end()

    def _await_first_scores(self) -> None:
        if self._first is not None:
            self._run.history[0], self._first = self._first.result(), None

    def _save(self, models: bool) -> None:
        with self._folder.writing(*self._plan.files):
            for learner in self.learners:
                learner.save(self._folder, model=models)
            self._folder.commit(self._run.as_bytes())
            if self._first is None:
                self._curves.update()


def _unwatched(run: Run, steps: int) -> bool:
    """The `progress` of a caller who gives none."""
    return True


_unwatched._reads_first_scores = False  # type: ignore[attr-defined]


def _needs_work(plan: RunPlan) -> bool:
    """Whether the run lacks steps, final scores, or a file that resuming it brings back."""
    run = plan.run
    if not run.history or run.steps < run.target or not _has_final_scores(run):
        return True
    wanted = [name for name in plan.files if "*" not in name and not name.endswith(".lock")]
    pools = [run.folder / f"pool_{index}" for index in range(len(run.sides))]
    return not (
        all((run.folder / name).exists() for name in wanted)
        and all(is_whole_pool(pool, LATEST) for pool in pools)
        and _has_fixed_pools(plan)
    )


def _train_elsewhere(task: tuple[RunPlan, Files], progress: Progress = _unwatched) -> Files:
    """Train a run from a copy of its files, and give its files as they are then."""
    plan, files = task
    with tempfile.TemporaryDirectory() as name:
        run = dataclasses.replace(plan.run, folder=Path(name), history=list(plan.run.history))
        plan = dataclasses.replace(plan, run=run)
        if files:
            _write_files(plan, files)
        _train_run(plan, progress)
        return _read_files(plan)


def _read_files(plan: RunPlan) -> Files:
    """What a run that has begun needs to go on."""
    folder = ExperimentFolder(plan.run.folder, "run")
    names = folder.present([*plan.files, RECORDS["run"]]) if plan.run.history else []
    return {name: (plan.run.folder / name).read_bytes() for name in names if ".lock" not in name}


def _write_files(plan: RunPlan, files: Files) -> None:
    """In the order of a checkpoint: each file before the one that lists it."""
    folder = ExperimentFolder(plan.run.folder, "run")
    names = sorted(files.keys() - {RECORDS["run"]}, key=lambda name: name.endswith(MANIFEST))
    with folder.writing(*plan.files):
        for name in names:
            if folder.present([name]) and (folder.folder / name).read_bytes() == files[name]:
                continue
            folder.set_aside(name)
            write_atomically(folder.folder / name, files[name])
    folder.commit(files[RECORDS["run"]])
    folder.delete(name for name in folder.present(plan.files) if name not in files)
    folder.save_list()


def last_step(run: Run) -> int:
    """The run's `target`, rounded up to as many whole rollouts for each learner."""
    return _rounded_up(run.target, run)


def _rounded_up(steps: int, run: Run) -> int:
    unit = run.settings.rollout * len(run.sides)
    return -(-steps // unit) * unit


def _has_final_scores(run: Run) -> bool:
    scores = run.final_scores
    return not run.episodes or (scores is not None and scores[0].episodes == run.episodes)


def _has_fixed_pools(plan: RunPlan) -> bool:
    folders = (plan.run.folder / f"against_{index}" for index in range(len(plan.opponents)))
    return all(map(is_whole_pool, folders))


def _open_pool(run: Run, index: int, side: str | None) -> Population:
    """A learner's snapshots. It needs only its own model to go on, so none of them is essential."""
    path = run.folder / f"pool_{index}"
    if run.history and os.path.lexists(path / MANIFEST):
        pool = Population.load(path, skip_damaged=True)
        newly_lost = [name for name in pool.lost if name not in read_manifest(path).lost]
        if pool.recipe not in (None, run.recipe):  # the user has accepted the game's new rules
            pool, lost = pool.for_game(run.game), pool.lost
            pool.lost = lost
    else:
        # A policy that learns beside partners fits every agent of their team.
        pool = Population(run.game, side if len(run.teams) > 1 else None, max_size=_POOL_SIZE)
        pool.add(RANDOM, RandomPolicy(), pinned=True)
        newly_lost = [snapshot_id(one.steps) for one in run.history[1:][2 - _POOL_SIZE :]]
        pool.lost = tuple(newly_lost)
    if gone := [name for name in newly_lost if name not in (LATEST, snapshot_id(run.steps))]:
        warnings.warn(
            f"{path} has lost the snapshots {gone}. The run goes on without them.", stacklevel=2
        )
    return pool
