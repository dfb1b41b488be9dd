"""A folder of seeds: the runs `seed_0`, `seed_1` and so on, which differ in nothing else."""

import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo_bridge.core.errors import IncompatibleError, StorageError
from zoo_bridge.experiments.folder import RECORDS, seed_folders
from zoo_bridge.experiments.run import Run, read_run
from zoo_bridge.experiments.settings import first_difference
from zoo_bridge.pools import Folder
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import as_folder, require_no_link
from zoo_bridge.storage.records import Record

# These settings may change when a run is resumed, and so reach its seeds one by one.
CHANGEABLE = ("steps", "episodes", "threads")


class _SeedsRecord(Record):
    seeds: list[int]


_FORMAT = Format("zoo_bridge seeds", 1, _SeedsRecord)


def load_runs(
    folder: Folder, game: object = None, options: Mapping[str, Any] | None = None
) -> list[Run]:
    """Open the runs of `train(seeds=...)` at their last checkpoints, also while they train.

    Args:
        folder: Where they are saved. The folder of a single run gives a list of one.
        game: As in `Run.load`, and so are the `options`.

    Returns:
        The runs, by their seeds. One that has not begun has no results, and a warning names it.

    Raises:
        IncompatibleError: The seeds differ in their game or settings, or `game` is another game.
        StorageError: The folder holds no run that has begun, or a seed is lost or damaged.
    """
    stored = read_runs(folder)
    runs = [run for run in stored if run.history]
    if not runs:
        raise StorageError(f"{folder} holds no training run that has begun.")
    if waiting := [run.settings.seed for run in stored if not run.history]:
        warnings.warn(f"The seeds {waiting} in {folder} have not begun.", stacklevel=2)
    if game is not None:
        recipe = runs[0].recipe.given(game, options)
        for run in runs:
            run.recipe = recipe
    return runs


def read_runs(folder: Folder, lost_too: bool = False) -> list[Run]:
    """A folder's one run or its seeds, with those that have not begun; none if it has neither.

    Args:
        folder: Any folder.
        lost_too: Give a seed whose folder is gone as one that has not begun, and do not refuse it.
    """
    path = as_folder(folder)
    if os.path.lexists(path / RECORDS["run"]):
        return [read_run(path)]
    runs = sorted(map(_read_seed, seed_folders(path)), key=lambda run: run.settings.seed)
    begun = sorted(runs, key=lambda run: not run.history)
    for run in begun[1:]:
        if difference := _difference(begun[0], run):
            raise IncompatibleError(
                f"{run.folder} does not belong with {begun[0].folder}: {difference}. Move it to "
                "another folder."
            )
        run.recipe = begun[0].recipe  # so that their game is built once
    lost = sorted(set(_listed_seeds(path)) - {run.settings.seed for run in runs})
    if lost and not (lost_too and runs):
        raise StorageError(
            f"{seed_folder(path, lost[0])} is lost. Restore it, train that seed again with "
            f"--resume, or take it out of {path / RECORDS['seeds']}."
        )
    runs += [new_seed(begun[0], path, seed) for seed in lost]
    return sorted(runs, key=lambda run: run.settings.seed)


def own_seed_folders(folder: Path) -> list[Path]:
    """The seeds' folders that `train` may write to, also where their records are damaged.

    Raises:
        StorageError: One is a link, or a copy that somebody has made under another name.
    """
    paths = [] if os.path.lexists(folder / RECORDS["run"]) else seed_folders(folder)
    for path in paths:
        require_no_link(path)
        try:
            seed = read_run(path).settings.seed
        except StorageError:
            seed = int(re.findall(r"\d+", path.name)[0])
        _require_named_by(path, seed)
    return paths


def finished(runs: Sequence[Run]) -> list[Run]:
    """Those seeds that have trained for as long as the longest of them has, or is to."""
    longest = max(runs, key=lambda run: run.steps)
    # Up to version 2, a run that was stopped on its way could end up to a rollout later.
    slack = longest.settings.rollout * len(longest.history[0].returns) - 1 if longest.history else 0
    needed = max(longest.steps - slack, *(run.target for run in runs))
    return [run for run in runs if run.steps >= needed]


def seed_folder(folder: Path, seed: int) -> Path:
    """Where the run with this seed is saved."""
    return folder / f"seed_{seed}"


def new_seed(run: Run, folder: Path, seed: int) -> Run:
    """A run like this one in a folder of seeds, which has not begun."""
    settings = run.settings.changed({"seed": seed})
    notes, digests = list(run.notes), dict(run.digests)
    return Run(seed_folder(folder, seed), run.recipe, settings, [], notes, digests, run._teams)


def seeds_bytes(runs: Iterable[Run]) -> bytes:
    """The contents of `seeds.json`."""
    return _FORMAT.encode({"seeds": [run.settings.seed for run in runs]})


def _listed_seeds(folder: Path) -> list[int]:
    path = folder / RECORDS["seeds"]
    return _FORMAT.read(path).seeds if os.path.lexists(path) else []


def _read_seed(path: Path) -> Run:
    if not os.path.lexists(path / RECORDS["run"]):
        raise StorageError(
            f"{path} has lost its {RECORDS['run']}. Restore that, or else move the seed's folder "
            "away, and train it again with --resume."
        )
    run = read_run(path)
    _require_named_by(path, run.settings.seed)
    return run


def _require_named_by(path: Path, seed: int) -> None:
    if path != (expected := seed_folder(path.parent, seed)):
        raise StorageError(
            f"{path} holds the seed {seed}. Rename it to {expected.name}, or move it to another "
            "folder."
        )


def _difference(first: Run, other: Run) -> str | None:
    was, now = (run.settings.flat for run in (first, other))
    for name in ("seed", *CHANGEABLE):
        del was[name], now[name]
    for name in first.digests.keys() & other.digests.keys():  # a source may have been moved
        if first.digests[name] != other.digests[name]:
            return f"its `{name}` had other policies"
        del was[name], now[name]
    if difference := first_difference(now, was):
        return f"it has {difference}"
    return first.recipe.difference(other.recipe)
