"""`train`: each learner in turn, then a snapshot and a save, and again."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    import_extra,
    whole_number,
)
from zoo_bridge.core.files import as_folder, only_writer
from zoo_bridge.league.contest import pools_in
from zoo_bridge.league.identity import derived_seed
from zoo_bridge.league.learning import torch_threads
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import Population
from zoo_bridge.selfplay.snapshots import LATEST
from zoo_bridge.training.games import GameRecipe
from zoo_bridge.training.run import INDEX, Checkpoint, Run, claim, read_index, write_index
from zoo_bridge.training.scoring import benchmark_score, bounded
from zoo_bridge.training.settings import default_settings

if TYPE_CHECKING:
    from zoo_bridge.training.learner import Learner

_DEFAULT_STEPS = 1_000_000
_SAVES = 20
_MOST_STEPS_UNSAVED = 500_000
_POOL_SIZE = 100

Progress = Callable[[Run, int], bool | None]


def train(
    env_id: str,
    folder: str | os.PathLike[str],
    steps: int | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    copies: int | None = None,
    shared: bool | None = None,
    matchmaker: str | None = None,
    ppo: Mapping[str, Any] | None = None,
    episodes: int = 500,
    threads: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Run:
    """Train PPO, or MaskablePPO where there are masks; by self-play where the game has sides.

    What is left as None takes a default that suits the game, or in a resumed run its own value.

    Args:
        env_id: As for `zb.make`.
        folder: Where the run is saved, about 20 times and at least every 500,000 steps.
        steps: Game steps in all, those before a resume included. Default: a million.
        options: The game's own, as JSON values.
        seed: Decides the weights and the games.
        copies: Copies of the game.
        shared: One model for all sides, or else one each. Default: one wherever it fits them all.
        matchmaker: A name from `selfplay.matchmaking.MATCHMAKERS`.
        ppo: Values for `n_steps`, `batch_size`, `n_epochs`, `learning_rate`, `gamma`, `gae_lambda`,
            `clip_range`, `ent_coef` and `net_arch`.
        episodes: Games for the scores before and after; 0 for none.
        threads: For torch.
        resume: Go on with the run in `folder`, if there is one.
        overwrite: Replace the run in `folder`, if there is one.
        progress: Called often with the run and its steps so far. If it returns False, the run is
            saved and stops.
    """
    steps = None if steps is None else whole_number("steps", steps, maximum=2**50)
    episodes = whole_number("episodes", episodes, 0, 10**7)
    threads = whole_number("threads", threads, maximum=1024)
    if resume and overwrite:
        raise InvalidArgumentError("Give resume=True or overwrite=True, not both.")
    given = {"seed": seed, "copies": copies, "shared": shared, "matchmaker": matchmaker, "ppo": ppo}
    given = {name: value for name, value in given.items() if value is not None}
    path = as_folder(folder)
    import_extra("sb3_contrib", "sb3", "Training")

    def planned() -> Run:
        stored = None if overwrite or not os.path.lexists(path / INDEX) else read_index(path)
        if stored is None or not stored.history:
            recipe = GameRecipe.for_learning(env_id, options or {})
            settings = default_settings(recipe.env).changed(given)
            settings.sides(recipe.env)
            return Run(path, recipe, settings, steps or _DEFAULT_STEPS, [])
        if not resume:
            raise StorageError(
                f"{path} holds a run. Pass resume=True or overwrite=True, or use another folder."
            )
        stored.recipe.require_same(env_id, options or {})
        _require_same(stored, given)
        return dataclasses.replace(stored, target=steps or stored.target)

    planned()  # so that bad arguments leave no folder behind
    with only_writer(path), torch_threads(threads), contextlib.ExitStack() as opened:
        run = planned()
        learners = _learners(run, opened)
        _train(run, learners, episodes, progress or (lambda *_: True))
    return run


def _require_same(run: Run, given: Mapping[str, Any]) -> None:
    asked = run.settings.changed(given)
    for name in given:
        if (old := getattr(run.settings, name)) != (new := getattr(asked, name)):
            raise IncompatibleError(
                f"The run in {run.folder} has {name} {old!r}, not {new!r}. Resume it with its own "
                "settings, or use another folder."
            )


def _learners(run: Run, opened: contextlib.ExitStack) -> list["Learner"]:
    from zoo_bridge.training.learner import Learner

    sides = run.settings.sides(run.game)
    if run.history:
        pools = pools_in(run.populations)
    else:
        pools = [Population(run.game, side, max_size=_POOL_SIZE) for side in sides]
        for pool in pools:
            pool.add("random", RandomPolicy(), pinned=True)
    by_side = dict(zip(sides, pools, strict=True))
    return [
        opened.enter_context(contextlib.closing(Learner(run, index, by_side)))
        for index in range(len(sides))
    ]


def _train(run: Run, learners: list["Learner"], episodes: int, progress: Progress) -> None:
    game, stopped = bounded(run.game), False

    def scored(checkpoint: Checkpoint) -> Checkpoint:
        seed = derived_seed(run.settings.seed, "scores")
        scores = [
            benchmark_score(game, learner.pool[LATEST], learner.side, episodes, seed)
            for learner in (learners if episodes else ())
        ]
        return dataclasses.replace(checkpoint, scores=scores or None)

    def go_on(steps: int) -> bool:
        nonlocal stopped
        stopped = progress(run, steps) is False or stopped
        return not stopped

    if not run.history:
        start = scored(Checkpoint(0, 0.0, [None] * len(learners)))
        claim(run)
        _save(run, learners, start)
    while go_on(run.steps) and run.steps < run.target:
        _advance(run, learners, go_on)
    if not stopped and run.history[-1].scores is None:
        run.history[-1] = scored(run.history[-1])
    write_index(run)


def _advance(run: Run, learners: list["Learner"], go_on: Callable[[int], bool]) -> None:
    started, steps = time.monotonic(), run.steps
    stretch = min(-(-run.target // _SAVES), _MOST_STEPS_UNSAVED, run.target - steps)
    remaining = 1 - (steps + stretch / 2) / run.target
    returns: list[float | None] = [None] * len(learners)
    for index, learner in enumerate(learners):
        if index and not go_on(steps):
            break
        share = -(-stretch // len(learners))
        steps, returns[index] = learner.learn(steps, share, remaining, go_on)
    for learner in learners:
        learner.snapshot(steps)
    seconds = round(run.history[-1].seconds + time.monotonic() - started, 3)
    _save(run, learners, Checkpoint(steps, seconds, returns))


def _save(run: Run, learners: list["Learner"], checkpoint: Checkpoint) -> None:
    for learner in learners:
        learner.note_matchmaker()
    for learner in learners:
        learner.save()
    run.history.append(checkpoint)
    write_index(run)
