"""The scores of runs as one tidy table, and its means over seeds as numbers, text and CSV."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from zoo_bridge.experiments import Run
from zoo_bridge.experiments.run import Score
from zoo_bridge.league import PayoffTable
from zoo_bridge.selfplay.outcome import WIN_FLAG
from zoo_bridge.storage.tables import csv_bytes

RATING, RETURN, HEAD_TO_HEAD = "rating", "return", "head_to_head"
RATES = ("win_rate", "draw_rate", "loss_rate")
CSV_COLUMNS = ("folder", "side", "opposition", "seeds", "steps")


class Measurement(NamedTuple):
    """One number of one seed. `pandas.DataFrame` takes a list of these as it is.

    Attributes:
        folder: The folder's name.
        side: The side that the learner plays; None for all.
        seed: The run's seed.
        final: Whether this is the score after training, and not a point of the learning curve.
        steps: The game steps before it.
        figure: `"rating"`, `"return"`, `"win_rate"`, `"draw_rate"`, `"loss_rate"`, or one of the
            game's own, as in `Evaluation.metrics`. In a comparison, `"head_to_head"` is the return
            against the last policies of the other folders.
        value: Its mean over the games.
        episodes: How many games there were.
    """

    folder: str
    side: str | None
    seed: int
    final: bool
    steps: int
    figure: str
    value: float
    episodes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """A mean over seeds, with its 95% Student's t interval.

    Attributes:
        values: Each seed's own: `[seeds]`, or `[seeds, checkpoints]` for a curve.
        mean: Over the seeds: a number, or `[checkpoints]`.
        low: The interval's lower end, shaped like `mean`. NaN where there is one seed, or all
            have the same value, since nothing then shows how far seeds can differ.
        high: Its upper end.
    """

    values: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, values: ArrayLike, seed: int = 0) -> Self:
        """The estimate from each seed's value.

        Args:
            values: `[seeds]` or `[seeds, checkpoints]`.
            seed: Has no effect, since nothing is drawn.

        Examples:
            >>> print(Estimate.of([10, 14, 12]))
            12.0 [7.0, 17.0]
            >>> print(Estimate.of([10]))
            10
        """
        values = np.asarray(values, float)
        mean, freedom = values.mean(axis=0), max(len(values) - 1, 1)
        margin = stdtrit(freedom, 0.975) * values.std(axis=0) / np.sqrt(freedom)
        margin = np.where(np.ptp(values, axis=0) > 0, margin, np.nan)
        return cls(values, mean, mean - margin, mean + margin)

    def __str__(self) -> str:
        if self.mean.ndim:
            return repr(self)
        if np.isnan(self.low):
            return f"{self.mean:z.4g}{' in every seed' * (len(self.values) > 1)}"
        style = _number_style(float(self.high - self.low))
        return f"{self.mean:{style}} [{self.low:{style}}, {self.high:{style}}]"


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """The results of one learner of a folder, over its seeds.

    Attributes:
        folder: The folder's name.
        side: The side that it plays; None for all.
        opposition: Whom it was scored with, such as "against random play"; "" for nobody.
        seeds: The seeds that count: those that finished, or all if none has.
        steps: `[checkpoints]`: the game steps of the curves, as far as all those seeds came.
        curves: By the name of a `Measurement`'s figure, its course over `steps`.
        final: By figure, its value after training. Empty if that is unfinished or unscored.
        episodes: The fewest games behind a seed's final score.
    """

    folder: str
    side: str | None
    opposition: str
    seeds: tuple[int, ...]
    steps: np.ndarray
    curves: dict[str, Estimate]
    final: dict[str, Estimate]
    episodes: int

    @property
    def label(self) -> str:
        """The folder with the side."""
        return f"{self.folder} as {self.side}" if self.side else self.folder


def measurements(folder: str, runs: Sequence[Run]) -> Iterator[Measurement]:
    """A folder's rows of the table."""
    for run in runs:
        scored = [(False, one.steps, one.scores) for one in run.history]
        for final, steps, scores in [*scored, (True, run.steps, run.final_scores)]:
            for side, score in zip(run.sides, scores or (), strict=False):
                place = folder, side, run.settings.seed, final, steps
                for figure, value in _figures(score, len(run.teams)).items():
                    yield Measurement(*place, figure, value, score.episodes)


def _figures(score: Score, sides: int) -> dict[str, float]:
    figures = {RATING: score.rating, RETURN: score.mean_return}
    # The win rate of one team is the game's win flag again.
    if sides > 1 or WIN_FLAG not in score.metrics:
        figures |= {name: getattr(score, name) for name in RATES}
    for name, value in score.metrics.items():
        taken = name in (RATING, RETURN, HEAD_TO_HEAD, *RATES, *CSV_COLUMNS)
        figures[f"info/{name}" if taken else name] = value
    return {name: value for name, value in figures.items() if value is not None}


def summarize(table: Sequence[Measurement], folder: str, runs: Sequence[Run]) -> list[Summary]:
    """Each learner's means, of the figures that all these runs have."""
    return [_summary(table, folder, side, runs) for side in runs[0].sides]


def _summary(
    table: Sequence[Measurement], folder: str, side: str | None, runs: Sequence[Run]
) -> Summary:
    rows = [row for row in table if (row.folder, row.side) == (folder, side)]
    by_seed: dict[tuple[bool, str], dict[int, dict[int, float]]] = defaultdict(dict)
    for row in rows:
        by_seed[row.final, row.figure].setdefault(row.seed, {})[row.steps] = row.value
    complete = {key: [*own.values()] for key, own in by_seed.items() if len(own) == len(runs)}
    steps = _shared_steps(complete.get((False, RETURN), [])) or [min(run.steps for run in runs)]
    curves, final = {}, {}
    for (is_final, figure), seeds in complete.items():
        if is_final:
            final[figure] = _estimate(figure, [value for one in seeds for value in one.values()])
        else:
            values = [np.interp(steps, [*one], [*one.values()], np.nan, np.nan) for one in seeds]
            curves[figure] = _estimate(figure, values)
    numbers = tuple(run.settings.seed for run in runs)
    episodes = min((row.episodes for row in rows if row.final and row.figure == RETURN), default=0)
    return Summary(
        folder, side, runs[0].opposition, numbers, np.array(steps), curves, final, episodes
    )


def _shared_steps(curves: Sequence[dict[int, float]]) -> list[int]:
    """The checkpoints of the curve that has the fewest, as far as all the curves reach."""
    if not curves:
        return []
    first, last = max(map(min, curves)), min(map(max, curves))
    within = [[step for step in curve if first <= step <= last] for curve in curves]
    return sorted({*min(within, key=len), last})


def _estimate(figure: str, values: ArrayLike) -> Estimate:
    found = Estimate.of(values)
    if figure not in (*RATES, WIN_FLAG):
        return found
    return dataclasses.replace(found, low=found.low.clip(0, 1), high=found.high.clip(0, 1))


def scores_csv(summaries: Sequence[Summary], final: bool) -> bytes:
    """A row for each learner's final scores, or else for each of its checkpoints."""
    parts = {"": "mean", "_low": "low", "_high": "high"}
    estimates = [one.final if final else one.curves for one in summaries]
    names, rows = list(dict.fromkeys(name for own in estimates for name in own)), []
    for one, own in zip(summaries, estimates, strict=True):
        columns = [
            getattr(own.get(name), part, np.nan) for name in names for part in parts.values()
        ]
        lines = np.broadcast_arrays(one.steps[-1:] if final else one.steps, *columns)
        for steps, *numbers in np.transpose(lines) if own else ():
            rounded = map(_rounded, numbers)
            rows.append(
                [one.folder, one.side, one.opposition, len(one.seeds), int(steps), *rounded]
            )
    return csv_bytes([*CSV_COLUMNS, *(name + end for name in names for end in parts)], rows)


def payoffs_csv(table: PayoffTable) -> bytes:
    """A row for each pair of policies, with the return of each."""
    header = ["row", "column", "games"]
    columns = [table.count]
    for name, mean, margin in [
        ("row_return", table.mean, table.margin),
        ("column_return", table.column_mean, table.column_margin),
    ]:
        header += [name, f"{name}_low", f"{name}_high"]
        columns += [mean, mean - margin, mean + margin]
    pairs = itertools.product(table.row_ids, table.column_ids)
    numbers = np.stack(columns, axis=-1).reshape(-1, len(columns))
    rows: Iterator[list[Any]] = (
        [*pair, int(own[0]), *map(_rounded, own[1:])]
        for pair, own in zip(pairs, numbers, strict=True)
    )
    return csv_bytes(header, rows)


def _rounded(number: float) -> float:
    return float(f"{number:z.7g}")


def interval_text(mean: float, margin: float) -> str:
    """`mean ± margin`, or the mean alone if it is exact or its margin is not known."""
    style = _number_style(margin)
    return f"{mean:{style}} ± {margin:{style}}" if 0 < margin < np.inf else f"{mean:{style}}"


def _number_style(error: float) -> str:
    """The format for numbers that are uncertain by `error`, which then has two digits."""
    if not 1e-6 < error < 1e9:
        return "z.4g"
    return f"z.{max(0, 1 - int(np.floor(np.log10(error))))}f"
