"""The payoff table and the cross-play matrix, which are stored with a population."""

import base64
import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import ndtri, stdtrit

from zoo_bridge.core.errors import StorageError
from zoo_bridge.pools.teams import Teams
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.records import Record
from zoo_bridge.training.reward_structure import ROUNDING, constant_sum

MAX_TABLE_POLICIES = 4096  # on one side
MAX_STORED_ENTRIES = 1024**2  # about 60 MB, which a manifest can hold
_ATTACHMENT = "payoff_table"
# A result that none of n games showed may still come up in about 3 of n: the rule of three.
_UNSEEN_GAMES = 3
# Stored as base64, row by row: JSON numbers would make each save of a large pool take seconds.
ARRAYS = {
    "mean": "<f8",
    "column_mean": "<f8",
    "standard_error": "<f8",
    "column_standard_error": "<f8",
    "score": "<f8",
    "count": "<u4",
}


@dataclasses.dataclass(frozen=True, eq=False)
class PayoffTable:
    """Row policies against column policies. Every array is `[rows, columns]`.

    With one population the rows and columns are the same policies, and each pair's games are
    split evenly over both seats. With one for each side, the rows play the game's first side.

    Attributes:
        row_ids: The row policies, from the oldest to the newest.
        column_ids: The column policies.
        mean: The row policy's mean return. A team's return is the mean of its agents'.
        column_mean: The column policy's.
        standard_error: That of `mean`; 0 in an exact table.
        score: How often the row policy wins, by the game's win flag or else by the higher return.
            A draw counts half. It means nothing unless the table `has_winners`.
        count: The games behind each entry; 0 in an exact table.
        sides: The sides that the rows and the columns play; None with one population.
        column_standard_error: That of `column_mean`; NaN where an earlier release did not store it.
        one_team: Whether the two sides are parts of the game's one team.
        win_flag: Whether the game itself says who won.
        swings: The farthest that one game lay from its pair's `mean`, and from its `column_mean`.
    """

    row_ids: tuple[str, ...]
    column_ids: tuple[str, ...]
    mean: np.ndarray
    column_mean: np.ndarray
    standard_error: np.ndarray
    score: np.ndarray
    count: np.ndarray
    sides: tuple[str, str] | None = None
    column_standard_error: np.ndarray = dataclasses.field(default_factory=lambda: np.array(np.nan))
    one_team: bool = False
    win_flag: bool = False
    swings: tuple[float, float] = (0.0, 0.0)

    def __post_init__(self) -> None:
        errors = np.full(np.shape(self.mean), self.column_standard_error)
        object.__setattr__(self, "column_standard_error", errors)

    @property
    def exact(self) -> bool:
        """Whether the entries come from the game tree and not from played games."""
        return not self.count.any()

    @property
    def zero_sum(self) -> bool:
        """Whether the entries show that the two sides' returns have a constant sum."""
        return constant_sum(np.column_stack([self.mean.ravel(), self.column_mean.ravel()]))

    @property
    def cooperative(self) -> bool:
        """Whether the sides are partners: of one team, or with the same return in every entry."""
        rounding = ROUNDING * np.abs(self.mean).max()
        # In one population, policies that play alike have equal returns in any game.
        varied = np.ptp(self.mean) > rounding
        common = varied and np.abs(self.mean - self.column_mean).max() < rounding
        return bool(common or (self.one_team and not self.zero_sum))

    @property
    def has_winners(self) -> bool:
        """Whether one side beats the other: in a zero-sum game, or by the game's win flag."""
        return self.zero_sum or (self.win_flag and not self.cooperative)

    @property
    def margin(self) -> np.ndarray:
        """Half the width of the 95% interval around `mean`; 0 where that is exact.

        It is Student's, widened for rare results that a pair's games may have missed. So a
        policy that won all its games is not taken to win always.
        """
        return self._margin(self.mean, self.standard_error, self.swings[0])

    @property
    def column_margin(self) -> np.ndarray:
        """The same for `column_mean`; NaN where its standard error is not known."""
        if self.zero_sum:
            return self.margin
        return self._margin(self.column_mean, self.column_standard_error, self.swings[1])

    def _margin(self, means: np.ndarray, errors: np.ndarray, swing: float) -> np.ndarray:
        if self.exact:
            return np.zeros(means.shape)
        # How far a single game can lie from a pair's mean, judged by all the table's games.
        seen = np.array([means, self.column_mean]) if self.zero_sum else means
        reach = np.maximum(seen.max() - means, means - seen.min()).clip(min=swing)
        reach = reach if reach.any() else np.abs(means)
        variances = errors**2 + _UNSEEN_GAMES * (reach / self.count) ** 2
        margins = stdtrit(np.maximum(self.count - 1, 1), 0.975) * np.sqrt(variances)
        if self.sides is None and self.zero_sum:
            np.fill_diagonal(margins, 0)  # a policy that meets itself gets both results
        return margins

    def least_gain(self, mixtures: Sequence[Mapping[str, float]]) -> float:
        """What the table's best policies gain against these mixtures, both sides together.

        This is a lower bound on their NashConv. In a table of played games it holds with 95%
        confidence, since the best of many noisy returns would otherwise seem to gain by chance.

        Args:
            mixtures: As for `values`.
        """
        row, column = as_vectors(self, mixtures)
        widening = ndtri(1 - 0.05 / (sum(self.mean.shape) + 1)) / ndtri(0.975)  # Bonferroni's
        with np.errstate(invalid="ignore"):  # one game a pair has an infinite margin
            ours, theirs = widening * self.margin, widening * self.column_margin
            rows = self.mean @ column - np.linalg.norm(ours * column, axis=1)
            columns = row @ self.column_mean - np.linalg.norm(theirs.T * row, axis=1)
            doubt = 0 if self.zero_sum else np.linalg.norm(np.outer(row, column) * (ours + theirs))
        return float(np.fmax(0, rows.max() + columns.max() - sum(self.values(mixtures)) - doubt))

    def values(self, mixtures: Sequence[Mapping[str, float]]) -> tuple[float, float]:
        """The expected returns of the rows and of the columns.

        Args:
            mixtures: For each population, its probabilities by id, as in `Iteration.mixtures`.
        """
        row, column = as_vectors(self, mixtures)
        return float(row @ self.mean @ column), float(row @ self.column_mean @ column)

    def by_id(self, values: Iterable[np.ndarray]) -> tuple[dict[str, float], dict[str, float]]:
        """Label the result of `solve` or `ratings` with the policies' ids.

        Args:
            values: An array `[rows]` and an array `[columns]`.

        Returns:
            The rows' dict and the columns', such as `update_prob_list` takes.
        """
        row, column = (
            dict(zip(ids, side.tolist(), strict=True))
            for ids, side in zip((self.row_ids, self.column_ids), values, strict=True)
        )
        return row, column


def as_vectors(table: PayoffTable, mixtures: Sequence[Mapping[str, float]]) -> list[np.ndarray]:
    """Each population's probabilities by id, as those of the rows and those of the columns."""
    axes = [(mixtures[0], table.row_ids), (mixtures[-1], table.column_ids)]
    return [np.array([shares.get(id, 0.0) for id in ids]) for shares, ids in axes]


class MeanReturn(NamedTuple):
    """The team's return, averaged over some pairs of partners.

    Attributes:
        value: The mean.
        standard_error: From the chance in the games. Other policies may differ by far more.
    """

    value: float
    standard_error: float


@dataclasses.dataclass(frozen=True, eq=False)
class CrossPlay:
    """A cross-play matrix: each row policy with each column policy as its partner.

    Attributes:
        table: The policies' ids, and the returns of each part of the team.
        teams: The agents that the rows play, and those that the columns play.
        left_out: The ids of the population's policies that are not in the matrix.
    """

    table: PayoffTable
    teams: Teams
    left_out: tuple[str, ...] = ()

    @property
    def mean(self) -> np.ndarray:
        """`[rows, columns]`: the mean return per agent."""
        return self._per_agent(self.table.mean, self.table.column_mean)

    @property
    def standard_error(self) -> np.ndarray:
        """That of `mean` where all agents share their reward, and else an upper bound on it."""
        return self._per_agent(self.table.standard_error, self.table.column_standard_error)

    @property
    def margin(self) -> np.ndarray:
        """Half the width of the 95% interval around `mean`, as in `PayoffTable`."""
        return self._per_agent(self.table.margin, self.table.column_margin)

    @property
    def on_diagonal(self) -> MeanReturn | None:
        """The mean of self-play. None if the rows and the columns are other policies."""
        return self._mean_of(self._pairs(diagonal=True))

    @property
    def off_diagonal(self) -> MeanReturn | None:
        """The mean of all the pairs that are not self-play. None if there is no such pair."""
        return self._mean_of(self._pairs(diagonal=False))

    def margin_of_mean(self, diagonal: bool) -> float:
        """Half the width of the 95% interval around one of those two means.

        Args:
            diagonal: Whether it is `on_diagonal`, or else `off_diagonal`.
        """
        pairs = self._pairs(diagonal)
        return float(np.linalg.norm(self.margin[pairs]) / pairs.sum()) if pairs.any() else np.nan

    def _pairs(self, diagonal: bool) -> np.ndarray:
        rows, columns = np.indices(self.mean.shape)
        own = (rows == columns) & (self.table.row_ids == self.table.column_ids)
        if diagonal:
            return own
        # The table of one population has each game on both sides of the diagonal.
        return ~own if self.table.sides else np.triu(~own)

    def _per_agent(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        columns = np.where(np.isnan(columns), rows, columns)  # the first release kept no errors
        return np.average([rows, columns], axis=0, weights=list(map(len, self.teams.values())))

    def _mean_of(self, pairs: np.ndarray) -> MeanReturn | None:
        if not pairs.any():
            return None
        error = np.linalg.norm(self.standard_error[pairs]) / pairs.sum()
        return MeanReturn(float(self.mean[pairs].mean()), float(error))


def restricted(
    table: PayoffTable, row_ids: Sequence[str], column_ids: Sequence[str]
) -> PayoffTable:
    """The part of `table` for these policies."""
    cells = np.ix_(
        list(map(table.row_ids.index, row_ids)), list(map(table.column_ids.index, column_ids))
    )
    arrays = {name: getattr(table, name)[cells] for name in ARRAYS}
    return dataclasses.replace(
        table, row_ids=tuple(row_ids), column_ids=tuple(column_ids), **arrays
    )


class StoredTable(NamedTuple):
    """The uids say which weights were measured, and `measured` says on what and how."""

    table: PayoffTable
    row_uids: Sequence[str]
    column_uids: Sequence[str]
    measured: Mapping[str, Any]


class _AxisRecord(Record, extra="ignore"):
    ids: list[str]
    uids: list[str]

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.ids) != len(self.uids):
            raise ValueError("each policy must have one id and one uid")
        return self


class _TableRecord(Record, extra="ignore"):
    measured: dict[str, Any]
    sides: list[str] | None = None
    rows: _AxisRecord
    columns: _AxisRecord
    mean: str
    column_mean: str
    standard_error: str
    score: str
    count: str
    # The first release has none of these.
    column_standard_error: str | None = None
    one_team: bool = False
    win_flag: bool = False
    swings: list[float] = Field([0.0, 0.0], min_length=2, max_length=2)  # since version 2

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        if self.sides is not None and not len(self.sides) == len(set(self.sides)) == 2:
            raise ValueError("'sides' must name two sides, or be null")
        return self


_FORMAT = Format("payoff table", 2, _TableRecord, named=False)


def attach(attachments: dict[str, Any], stored: StoredTable) -> None:
    """Keep a table among a population's attachments; of a very large one, the oldest part."""
    table = stored.table
    if table.mean.size > MAX_STORED_ENTRIES:
        most = MAX_STORED_ENTRIES // min(*table.mean.shape, math.isqrt(MAX_STORED_ENTRIES))
        table = restricted(table, table.row_ids[:most], table.column_ids[:most])
    height, width = table.mean.shape
    fields = {
        "measured": dict(stored.measured),
        "sides": table.sides and list(table.sides),
        "one_team": table.one_team,
        "win_flag": table.win_flag,
        "swings": list(table.swings),
        "rows": {"ids": list(table.row_ids), "uids": list(stored.row_uids[:height])},
        "columns": {"ids": list(table.column_ids), "uids": list(stored.column_uids[:width])},
        **{
            name: base64.b64encode(getattr(table, name).astype(dtype).tobytes()).decode()
            for name, dtype in ARRAYS.items()
        },
    }
    attachments[_ATTACHMENT] = _FORMAT.document(fields)


def attached(attachments: Mapping[str, Any], where: str) -> StoredTable | None:
    """The table among a population's attachments, if any. Errors call that population `where`."""
    if _ATTACHMENT not in attachments:
        return None
    where = f"The payoff table of {where}"
    try:
        record = _FORMAT.parse(attachments[_ATTACHMENT], where)
        present = [name for name in ARRAYS if getattr(record, name) is not None]
        arrays = {name: _decoded(record, name, where) for name in present}
    except StorageError as error:
        raise StorageError(
            f"{error} To play it again, delete pool.attachments[{_ATTACHMENT!r}]."
        ) from error
    rows, columns = record.rows, record.columns
    sides = (record.sides[0], record.sides[1]) if record.sides else None
    table = PayoffTable(
        tuple(rows.ids),
        tuple(columns.ids),
        sides=sides,
        one_team=record.one_team,
        win_flag=record.win_flag,
        swings=(record.swings[0], record.swings[1]),
        **arrays,
    )
    return StoredTable(table, rows.uids, columns.uids, record.measured)


def _decoded(record: _TableRecord, name: str, where: str) -> np.ndarray:
    try:
        array = np.frombuffer(base64.b64decode(getattr(record, name), validate=True), ARRAYS[name])
        array = array.reshape(len(record.rows.ids), len(record.columns.ids))
        # The standard error of a single game is infinite.
        faulty = np.isnan(array) if name == "standard_error" else ~np.isfinite(array)
        if faulty.any() and name != "column_standard_error":
            raise ValueError("it holds NaN or infinity")
    except ValueError as error:
        raise StorageError(f"{where} has a damaged {name!r} ({error}).") from error
    return array.astype(int if name == "count" else float)
