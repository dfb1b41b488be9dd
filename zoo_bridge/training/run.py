"""A training run's results, and the folder that stores them.

Each file is replaced in one move, and `run.json` last. So after a crash every file is whole, and
none is older than `run.json` says.
"""

import dataclasses
import os
import re
import shutil
import statistics
import warnings
from collections.abc import Mapping
from itertools import count, pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any, Self

import jax
from pydantic import Field, model_validator

from zoo_bridge.core import Env
from zoo_bridge.core.errors import StorageError, ZooBridgeError
from zoo_bridge.policies.sb3 import ACTIVATIONS
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.selfplay.population import Folder, GameRecipe, Population
from zoo_bridge.selfplay.teams import Teams
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import as_folder
from zoo_bridge.storage.records import Record
from zoo_bridge.training.fingerprint import fingerprint
from zoo_bridge.training.scoring import Score
from zoo_bridge.training.settings import Settings

RUN_FILE, CURVES = "run.json", "curves"
DEFAULT_EPISODES, MAX_THREADS = 500, 1024
_OWN_FILES = re.compile(r"(pool|against)_\d+|curves|model_\d+\.zip|statistics_\d+\.safetensors")

Populations = Population | dict[str, Population]  # one for all sides, or one by side
Pools = dict[str | None, Population]  # by side; None for one that plays any


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A run's progress at one checkpoint. The lists have an entry for each learner.

    Attributes:
        steps: Game steps so far, by all learners together.
        seconds: Time spent on them, compiling included.
        returns: The mean return of the last training episodes before it, if any ended.
        scores: Against random play, or with the run's fixed pool. Between the start and the end
            they are of fewer episodes. None where the run was stopped, or is not scored.
        logs: What SB3 logged of the last update, such as `train/approx_kl`.
    """

    steps: int
    seconds: float
    returns: list[float | None]
    scores: list[Score] | None = None
    logs: list[dict[str, float]] | None = None


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """What `train` has done in a folder.

    Attributes:
        folder: Where it is stored.
        recipe: The game's `id`, `options` and `wrappers`.
        settings: `seed`, `copies`, `shared`, `matchmaker`, `ppo`, `critic`, `memory`, `network`,
            `init`, `against` and `side`.
        target: The game steps at which it ends.
        history: Every checkpoint, from the untrained start.
        episodes: Games for the scores before and after.
        threads: For torch.
        program: Of a user's own game: JAX's version, and a hash of what the game computes.
    """

    folder: Path
    recipe: GameRecipe
    settings: Settings
    target: int
    history: list[Checkpoint]
    episodes: int = DEFAULT_EPISODES
    threads: int = 1
    program: str | None = None
    _teams: Teams | None = None  # as stored, since version 2

    @classmethod
    def load(
        cls, folder: Folder, game: object = None, options: Mapping[str, Any] | None = None
    ) -> "Run":
        """Open a run at its last checkpoint, also while it trains. Nothing in it is unpickled.

        Args:
            folder: Where `train` saved it.
            game: The run's game as for `train`, if that is your own: a run never imports it.
                Only the attribute `game` needs it.
            options: For that game. Those that are left out keep their stored values.

        Raises:
            IncompatibleError: `game` is another game.
            StorageError: The folder has no checkpoint, or `run.json` is damaged or too new.
        """
        run = read_run(as_folder(folder))
        if not run.history:
            raise StorageError(f"The run in {run.folder} was stopped before its first checkpoint.")
        return run if game is None else with_game(run, run.recipe.given(game, options))

    @property
    def game(self) -> Env:
        """The game as the policies see it.

        Raises:
            UnsupportedError: It is your own, and was not given to `load`.
        """
        return self.recipe.env

    @property
    def teams(self) -> Teams:
        """The game's own sides."""
        return self._teams or self.game.teams

    @property
    def sides(self) -> list[str | None]:
        """The side of each learner. None stands for all of them."""
        return self.settings.sides_among(self.teams)

    @property
    def opposition(self) -> str:
        """Whom the scores are measured with, in words; empty where the learner plays alone."""
        if self.settings.against is None:
            return "against random play" if len(self.teams) > 1 else ""
        return "against its pool" if len(self.teams) > 1 else "with its partners"

    @property
    def final_scores(self) -> list[Score] | None:
        """Each learner's score at the end; None if the run is unfinished or not scored."""
        return self.history[-1].scores if self.history and self.steps >= self.target else None

    @property
    def opponents(self) -> Pools:
        """The run's copy of the pool from `against`, by side or under None; empty without one.

        Raises:
            InvalidArgumentError: A policy needs your own code. Use `Population.load` for it.
            StorageError: A file of that pool is lost or damaged.
        """
        if self.settings.against is None:
            return {}
        pools = map(Population.load, numbered_folders(self.folder, "against"))
        return {pool.side: pool for pool in pools}

    @property
    def populations(self) -> Populations:
        """The snapshots and `"latest"`, read anew: one population, or `{side: population}`.

        A snapshot whose file is lost or damaged is left out, with a warning.
        """
        pools = [load_pool(self, index) for index in range(len(self.sides))]
        return pools[0] if len(pools) == 1 else dict(zip(self.teams, pools, strict=True))

    @property
    def steps(self) -> int:
        """Game steps so far."""
        return self.history[-1].steps

    @property
    def steps_per_second(self) -> float | None:
        """The median over the stretches between checkpoints, so that compiling does not count."""
        rates = [
            (after.steps - before.steps) / (after.seconds - before.seconds)
            for before, after in pairwise(self.history)
            if after.seconds > before.seconds
        ]
        return statistics.median(rates[1:] or rates) if rates else None

    def __repr__(self) -> str:
        return f"<Run on {self.recipe.id} in {self.folder}>"


def run_facts(run: Run) -> dict[str, str]:
    """A run in a few labelled lines."""
    facts = {"Game steps": f"{run.steps:,}"}
    if run.steps_per_second is not None:
        facts["Steps per second"] = f"{run.steps_per_second:,.0f}"
    facts |= score_facts(run, "Before", run.history[0].scores)
    return facts | score_facts(run, "After", run.final_scores)


def score_facts(run: Run, title: str, scores: list[Score] | None) -> dict[str, str]:
    """A labelled line for each learner's score."""
    others = f", {run.opposition}" if run.opposition else ""
    return {
        f"{title}{f' as {side}' if side else ''}{others}": str(score)
        for side, score in zip(run.sides, scores or (), strict=False)
    }


class _CNNRecord(Record):
    features_dim: int
    channels: Annotated[list[int], Field(max_length=16)]
    kernel_size: int


class _PolicyKwargsRecord(Record):
    activation_fn: str | None = None
    lstm_hidden_size: Annotated[int, Field(ge=1, le=8192)] | None = None
    n_lstm_layers: Annotated[int, Field(ge=1, le=16)] | None = None
    features_extractor_kwargs: _CNNRecord | None = None

    @model_validator(mode="after")
    def _check_activation(self) -> Self:
        if self.activation_fn not in (None, *ACTIVATIONS):
            raise ValueError(f"'activation_fn' must be one of {[*ACTIVATIONS]}")
        return self


class _SettingsRecord(Record):
    seed: int
    copies: int
    shared: bool
    matchmaker: str
    ppo: dict[str, Any]
    # Since version 2. Where they are absent, `Settings` has the values of version 1.
    critic: str | None = None
    memory: str | None = None
    network: str | None = None
    ignore_inactive: bool | None = None
    shaping: float | None = None
    policy_kwargs: _PolicyKwargsRecord | None = None
    normalize: bool | None = None
    init: str | None = None
    against: str | None = None
    side: str | None = None


class _ScoreRecord(Record):
    episodes: int
    mean_return: float
    low: float | None = None
    high: float | None = None
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if 0 < [self.win_rate, self.draw_rate, self.loss_rate].count(None) < 3:
            raise ValueError("a score must have all three rates, or none")
        return self

    def as_score(self) -> Score:
        score = Score(**dict(self))
        # Version 1 gave a single episode an interval of no width.
        return dataclasses.replace(score, low=None, high=None) if self.episodes == 1 else score


class _CheckpointRecord(Record):
    steps: Annotated[int, Field(ge=0, le=2**53)]
    seconds: float
    returns: list[float | None]
    scores: list[_ScoreRecord] | None = None
    logs: list[dict[str, float]] | None = None

    def as_checkpoint(self) -> Checkpoint:
        scores = None if self.scores is None else [score.as_score() for score in self.scores]
        return Checkpoint(self.steps, self.seconds, self.returns, scores, self.logs)


class _RunRecord(Record):
    game: dict[str, Any]
    teams: dict[str, list[str]] | None = None
    program: str | None = None
    settings: _SettingsRecord
    target: Annotated[int, Field(ge=1)]
    episodes: Annotated[int, Field(ge=0, le=MAX_EPISODES)] = DEFAULT_EPISODES
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] = 1
    history: list[_CheckpointRecord]

    @model_validator(mode="after")
    def _check_history(self) -> Self:
        if any(before.steps > after.steps for before, after in pairwise(self.history)):
            raise ValueError("the 'steps' in 'history' must count up from 0")
        lists = [part for one in self.history for part in (one.returns, one.scores, one.logs)]
        if len(lengths := {len(part) for part in lists if part is not None}) > 1 or 0 in lengths:
            raise ValueError("'history' must have one return and one score for each learner")
        return self


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 lacks `episodes`, but its last scores tell how many they took."""
    if not fields["history"]:
        return fields
    scored = [one["scores"][0]["episodes"] for one in fields["history"] if one.get("scores")]
    return {"episodes": scored[-1] if scored else 0, **fields}


_FORMAT = Format("zoo_bridge run", 2, _RunRecord, {1: _from_version_1})


def read_run(folder: Path) -> Run:
    """The run in a folder, also one that has no checkpoint yet."""
    path = folder / RUN_FILE
    stored = _FORMAT.read(path)
    try:
        settings = Settings(**stored.settings.model_dump(exclude_none=True))
    except ZooBridgeError as error:
        raise StorageError(f"{path}, settings: {error}") from error
    recipe = GameRecipe.from_json(stored.game, str(path))
    history = [checkpoint.as_checkpoint() for checkpoint in stored.history]
    teams = {side: tuple(agents) for side, agents in (stored.teams or {}).items()} or None
    counts = stored.episodes, stored.threads
    return Run(folder, recipe, settings, stored.target, history, *counts, stored.program, teams)


def with_game(run: Run, recipe: GameRecipe) -> Run:
    """The run on a recipe from `given`, with a warning if the user's code computes otherwise."""
    program = program_of(recipe)
    # Another JAX may write the same program in another way.
    if run.program and run.program.startswith(f"{jax.__version__} ") and run.program != program:
        warnings.warn(
            f"The code of {recipe.id} has changed since this run was trained. If its rules have "
            "too, earlier scores do not compare with new ones.",
            stacklevel=1,  # so that it is shown once for all seeds
        )
    return dataclasses.replace(run, recipe=recipe, program=program)


def program_of(recipe: GameRecipe) -> str | None:
    """The value of `Run.program`."""
    return f"{jax.__version__} {fingerprint(recipe.env)}" if recipe.missing else None


def write_run(run: Run) -> None:
    """Replace `run.json`."""
    fields = {
        "game": run.recipe.as_json(),
        "teams": dict(run.teams),
        "program": run.program,
        "settings": dataclasses.asdict(run.settings),
        "target": run.target,
        "episodes": run.episodes,
        "threads": run.threads,
        "history": [dataclasses.asdict(checkpoint) for checkpoint in run.history],
    }
    _FORMAT.write(run.folder / RUN_FILE, fields)


def own_files(folder: Path) -> list[Path]:
    """What a run keeps in its folder beside `run.json`.

    Raises:
        StorageError: There are files of those names, but no run.
    """
    paths = folder.iterdir() if folder.is_dir() else ()
    found = sorted(path for path in paths if _OWN_FILES.fullmatch(path.name))
    if found and not os.path.lexists(folder / RUN_FILE):
        raise StorageError(f"{found[0]} is not part of a training run. Use another folder.")
    return found


def claim_folder(run: Run) -> None:
    """Make the folder that of a run which has not begun."""
    found = own_files(run.folder)
    write_run(run)
    _delete(found)


def delete_run(folder: Path) -> None:
    """Delete the run in a folder, if there is one, and nothing else."""
    _delete(own_files(folder))
    (folder / RUN_FILE).unlink(missing_ok=True)


def _delete(paths: list[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def numbered_folders(folder: Path, name: str) -> list[Path]:
    """`name_0`, whether it exists or not, and those that follow it."""
    later = (folder / f"{name}_{index}" for index in count(1))
    return [folder / f"{name}_0", *takewhile(Path.is_dir, later)]


def pool_folder(run: Run, index: int) -> Path:
    """Where learner number `index` keeps its snapshots."""
    return run.folder / f"pool_{index}"


def model_file(run: Run, index: int) -> Path:
    """Where it keeps its SB3 model."""
    return run.folder / f"model_{index}.zip"


def statistics_file(run: Run, index: int) -> Path:
    """Where it keeps its running statistics."""
    return run.folder / f"statistics_{index}.safetensors"


def load_pool(run: Run, index: int) -> Population:
    """That learner's snapshots, without those whose files are lost."""
    game = None if run.recipe.needs_game else run.game
    return Population.load(pool_folder(run, index), game, skip_damaged=True)
