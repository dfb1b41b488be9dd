"""The results of training as they are stored: a run, and a folder of runs that differ in seed."""

import dataclasses
import math
import os
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, StorageError
from zoo_bridge.experiments.folder import RECORDS, numbered_folders, seed_folders
from zoo_bridge.experiments.settings import Settings, first_difference
from zoo_bridge.pools import Folder, GameRecipe, Population
from zoo_bridge.pools.teams import Teams
from zoo_bridge.selfplay import Evaluation
from zoo_bridge.storage import upgrade
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import as_folder, require_no_link
from zoo_bridge.storage.records import Record

RANDOM = "random"  # as a source, and as the id of random play in a run's pool
# These settings may change when a run is resumed, and so reach its seeds one by one.
CHANGEABLE = ("steps", "episodes", "threads")
# They have no default in a stored run, since today's may not be what it was trained with.
_REQUIRED = {"seed", "copies", "shared", "steps", "n_steps", "learning_rate", "gamma", "ent_coef"}

Populations = Population | dict[str, Population]  # one for all sides, or one by side
Pools = dict[str | None, Population]  # by side; None for one that plays any


class Score(Record):
    """The mean return per agent with its 95% interval, and how the episodes ended.

    One episode has no interval, and a game that nobody wins or loses has no rates. `metrics` has
    the mean of each of the game's own figures in `Evaluation.metrics`, where that is finite.
    In self-play, `rating` is the policy's Elo rating on a scale that has random play at 0.
    """

    episodes: int
    mean_return: float
    low: float | None = None
    high: float | None = None
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    rating: float | None = None

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if 0 < [self.win_rate, self.draw_rate, self.loss_rate].count(None) < 3:
            raise ValueError("a score must have all three rates, or none")
        return self

    @classmethod
    def of(cls, played: Evaluation, has_winners: bool = True, rating: float | None = None) -> Self:
        """The summary of an evaluation. Without `has_winners`, a higher return is no win."""
        low, high = played.return_interval if played.episodes > 1 else (None, None)
        rates = ("win_rate", "draw_rate", "loss_rate") if has_winners else ()
        means = {name: float(values.mean()) for name, values in played.metrics.items()}
        return cls(
            episodes=played.episodes,
            mean_return=played.mean_return,
            low=low,
            high=high,
            metrics={name: mean for name, mean in means.items() if math.isfinite(mean)},
            rating=rating,
            **{name: getattr(played, name) for name in rates if played.has_outcomes},
        )

    def __str__(self) -> str:
        text = f"return {self.mean_return:.4g}"
        if self.low is not None and self.high is not None:
            text += f" ± {(self.high - self.low) / 2:.2g}"
        if self.win_rate is None:
            return text
        return (
            f"{text}, won {self.win_rate:.1%}, drew {self.draw_rate:.1%}, lost {self.loss_rate:.1%}"
        )


class Checkpoint(Record):
    """A run's progress at one checkpoint. The lists have an entry for each learner.

    Attributes:
        steps: Game steps so far, by all learners together.
        seconds: Time spent on them, without compiling, scoring and saving.
        returns: The mean return of the last training episodes before it, if any ended.
        scores: The learning curve's point: up to 64 fresh episodes against random play, or with
            the run's fixed pool. None where the run was stopped, or is not scored.
        full_scores: At the start and the end, the same of all the run's `episodes`.
        logs: What SB3 logged of the last update, such as `train/approx_kl`.
        partial: Whether the run was stopped here, on its way to the next regular checkpoint.
    """

    steps: Annotated[int, Field(ge=0, le=2**53)]
    seconds: float
    returns: list[float | None]
    scores: list[Score] | None = None
    full_scores: list[Score] | None = None
    logs: list[dict[str, float]] | None = None
    partial: bool = False


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """What `train` has done in a folder.

    Attributes:
        folder: Where it is stored.
        recipe: The game's `id`, `options` and `wrappers`.
        settings: `seed`, `copies`, `shared`, `matchmaker`, `ppo`, `critic`, `memory`, `network`,
            `init`, `against`, `side`, `steps`, `episodes` and `threads`, as `train` takes them.
        history: Every checkpoint, from the untrained start.
        notes: What a reader of its results must know, such as that its game was changed.
        digests: For `"init"` and `"against"`, a hash of the policies that the source had.
    """

    folder: Path
    recipe: GameRecipe
    settings: Settings
    history: list[Checkpoint] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    digests: dict[str, str] = dataclasses.field(default_factory=dict)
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
        if game is not None:
            run.recipe = run.recipe.given(game, options)
        return run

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
    def steps(self) -> int:
        """Game steps so far."""
        return self.history[-1].steps if self.history else 0

    @property
    def target(self) -> int:
        """The game steps at which it ends."""
        return self.settings.steps

    @property
    def episodes(self) -> int:
        """Games for the scores before and after."""
        return self.settings.episodes

    @property
    def threads(self) -> int:
        """For torch."""
        return self.settings.threads

    @property
    def config(self) -> dict[str, Any]:
        """All that it was given, by flat names such as `"seed"`, `"ppo.gamma"` and `"set.size"`."""
        options = {f"set.{name}": value for name, value in self.recipe.options.items()}
        game = {"game": self.recipe.id, **options, "wrappers": self.recipe.added_wrappers}
        return game | self.settings.flat

    @property
    def is_self_play(self) -> bool:
        """Whether it trains against its own snapshots."""
        return len(self.teams) > 1 and self.settings.against is None

    @property
    def opposition(self) -> str:
        """Whom the scores are measured with, in words; empty where the learner plays alone."""
        against, rivals = self.settings.against, len(self.teams) > 1
        if against is None:
            return "against random play" if rivals else ""
        if against == RANDOM:
            return "against random play" if rivals else "with random partners"
        return f"against {against}" if rivals else f"with partners from {against}"

    @property
    def training_opposition(self) -> str:
        """The same for the training episodes."""
        return "against a pool that grows stronger too" if self.is_self_play else self.opposition

    @property
    def opponents_id(self) -> str | None:
        """Equal for two runs that have the same fixed pool; None for a run that has none."""
        against = self.settings.against
        return against if against in (None, RANDOM) else self.digests.get("against", against)

    @property
    def first_scores(self) -> list[Score] | None:
        """Each learner's score before training; None if the run is not scored."""
        return self.history[0].full_scores if self.history else None

    @property
    def final_scores(self) -> list[Score] | None:
        """Each learner's score at the end; None if the run is unfinished or not scored."""
        return self.history[-1].full_scores if self.steps >= self.target else None

    @property
    def opponents(self) -> Pools:
        """The run's copy of the pool from `against`, by side or under None; empty without one.

        Raises:
            InvalidArgumentError: A policy needs your own code. Use `Population.load` for it.
            StorageError: A file of that pool is lost or damaged.
        """
        folders = numbered_folders(self.folder, "against") if self.settings.against else ()
        return {pool.side: pool for pool in map(Population.load, folders)}

    @property
    def populations(self) -> Populations:
        """The snapshots and `"latest"`, read anew: one population, or `{side: population}`.

        Raises:
            StorageError: A policy's file is lost or damaged. Resuming the run mends its pool.
        """
        pools = [Population.load(self.folder / f"pool_{n}") for n in range(len(self.sides))]
        return as_populations(pools, self.teams)

    @property
    def steps_per_second(self) -> float | None:
        """The median over the stretches between checkpoints."""
        rates = [
            (after.steps - before.steps) / (after.seconds - before.seconds)
            for before, after in pairwise(self.history)
            if after.seconds > before.seconds
        ]
        # Up to version 2, the first stretch's seconds included compiling.
        return statistics.median(rates[1:] or rates) if rates else None

    def as_bytes(self) -> bytes:
        """The contents of `run.json`."""
        fields = {
            "game": self.recipe.as_json(),
            "teams": dict(self.teams),
            "settings": self.settings.model_dump(),
            "digests": self.digests,
            "notes": self.notes,
            "history": [one.model_dump(exclude_defaults=True) for one in self.history],
        }
        return _RUN.encode(fields)

    def __repr__(self) -> str:
        return f"<Run on {self.recipe.id} in {self.folder}>"


def as_populations(pools: Sequence[Population], sides: Iterable[str]) -> Populations:
    """The one pool by itself, or else the pools by their sides."""
    return pools[0] if len(pools) == 1 else dict(zip(sides, pools, strict=True))


def pools_in(populations: Populations) -> list[Population]:
    """The inverse of `as_populations`."""
    return list(populations.values()) if isinstance(populations, dict) else [populations]


def run_facts(run: Run) -> dict[str, str]:
    """A run in a few labelled lines."""
    facts = {"Game steps": f"{run.steps:,}"}
    if run.steps_per_second is not None:
        facts["Steps per second"] = f"{run.steps_per_second:,.0f}"
    facts |= score_facts(run, "Before", run.first_scores)
    return facts | score_facts(run, "After", run.final_scores)


def score_facts(run: Run, title: str, scores: list[Score] | None) -> dict[str, str]:
    """Labelled lines for each learner's score and rating."""
    facts = {}
    for side, score in zip(run.sides, scores or (), strict=False):
        label = f"{title} as {side}" if side else title
        facts[f"{label}, {run.opposition}" if run.opposition else label] = str(score)
        if score.rating is not None:
            facts[f"{label}, rating"] = f"{score.rating:z.0f} Elo above random play"
    return facts


class _RunRecord(Record):
    game: dict[str, Any]
    teams: dict[str, list[str]] | None = None
    settings: Settings
    digests: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    history: list[Checkpoint]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if lacking := sorted(_REQUIRED - self.settings.model_fields_set - self.settings.ppo.keys()):
            raise ValueError(f"'settings' lacks {lacking[0]!r}")
        if any(before.steps > after.steps for before, after in pairwise(self.history)):
            raise ValueError("the 'steps' in 'history' must count up from 0")
        lengths = {
            len(part)
            for one in self.history
            for part in (one.returns, one.scores, one.full_scores, one.logs)
            if part is not None
        }
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError("'history' must have one return and one score for each learner")
        return self


class _SeedsRecord(Record):
    seeds: list[int]


_RUN = Format("zoo_bridge run", 3, _RunRecord, upgrade.RUN)
SEEDS_FORMAT = Format("zoo_bridge seeds", 1, _SeedsRecord)


def read_run(folder: Path) -> Run:
    """The run in a folder, also one that has no checkpoint yet."""
    path = folder / RECORDS["run"]
    stored = _RUN.read(path)
    recipe = GameRecipe.from_json(stored.game, str(path))
    teams = {side: tuple(agents) for side, agents in (stored.teams or {}).items()} or None
    return Run(folder, recipe, stored.settings, stored.history, stored.notes, stored.digests, teams)


def load_runs(
    folder: Folder, game: object = None, options: Mapping[str, Any] | None = None
) -> list[Run]:
    """Open the runs of `train(seeds=...)` at their last checkpoints, also while they train.

    Args:
        folder: Where they are saved. The folder of a single run gives a list of one.
        game: As in `Run.load`, and so are the `options`.

    Returns:
        Every seed's run, in order. One that is unfinished has no `final_scores`, and one that has
        not begun has no `history` either.

    Raises:
        IncompatibleError: The seeds differ in their game or settings, or `game` is another game.
        StorageError: The folder holds no run that has begun, or a seed is lost or damaged.
    """
    runs = read_runs(folder)
    if not any(run.history for run in runs):
        raise StorageError(f"{folder} holds no training run that has begun.")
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
    runs = list(map(_read_seed, seed_folders(path)))
    runs.sort(key=lambda run: (not run.history, run.settings.seed))
    for run in runs[1:]:
        if difference := _difference(runs[0], run):
            raise IncompatibleError(
                f"{run.folder} does not belong with {runs[0].folder}: {difference}. Move it to "
                "another folder."
            )
        run.recipe = runs[0].recipe  # so that their game is built once
    record = path / RECORDS["seeds"]
    listed = SEEDS_FORMAT.read(record).seeds if os.path.lexists(record) else []
    lost = sorted(set(listed) - {run.settings.seed for run in runs})
    if lost and not (lost_too and runs):
        raise StorageError(
            f"{path / f'seed_{lost[0]}'} is lost. Restore it, train that seed again with "
            f"--resume, or take it out of {record}."
        )
    runs += [new_seed(runs[0], path, seed) for seed in lost]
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


def new_seed(run: Run, folder: Path, seed: int) -> Run:
    """A run like this one in a folder of seeds, which has not begun."""
    settings = run.settings.changed({"seed": seed})
    return dataclasses.replace(run, folder=folder / f"seed_{seed}", settings=settings, history=[])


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
    if path.name != f"seed_{seed}":
        raise StorageError(
            f"{path} holds the seed {seed}. Rename it to seed_{seed}, or move it to another folder."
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
