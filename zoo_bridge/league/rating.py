"""Bradley-Terry ratings on the Elo scale."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, log_expit

from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.league.table import PayoffTable, checked_table
from zoo_bridge.pools.matchmaking.results import ELO_PER_LOGIT

# What an exact score counts as, and one that comes without a count.
_GAMES_IF_UNKNOWN = 10_000


def ratings(
    scores: PayoffTable | ArrayLike, counts: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit Bradley-Terry ratings to win rates, on the Elo scale and around a mean of 0.

    A lead of 400 means odds of ten to one. Each policy also has one imagined draw against an
    average one, which keeps a clean sweep finite.

    Args:
        scores: A `PayoffTable`, or each row policy's win rate against each column policy. Where
            `scores + scores.T` is 1, the rows and the columns are taken for the same policies.
        counts: The games behind each win rate, which may be 0.

    Returns:
        The rows' ratings `[rows]` and the columns' `[columns]`.

    Raises:
        InvalidArgumentError: A win rate is not from 0 to 1, the shapes differ, or the table is
            of partners.

    Examples:
        >>> rows, _ = ratings([[0.5, 0.76], [0.24, 0.5]])
        >>> rows.round()
        array([ 100., -100.])
    """
    if isinstance(scores, PayoffTable):
        table, shared = scores, scores.sides is None
        if table.cooperative:
            raise InvalidArgumentError(
                "The sides of this table are partners, so neither wins and there are no ratings. "
                "Compare the returns in its `mean` instead."
            )
        scores = checked_table(table.score, "scores")
        counts = table.count if counts is None and not table.exact else counts
    else:
        scores = checked_table(scores, "scores")
        shared = scores.shape == scores.T.shape and np.allclose(scores + scores.T, 1, atol=1e-6)
    games = np.full(scores.shape, _GAMES_IF_UNKNOWN) if counts is None else counts
    games = checked_table(games, "counts")
    if games.shape != scores.shape or games.min() < 0 or np.abs(scores - 0.5).max() > 0.5 + 1e-9:
        raise InvalidArgumentError(
            "ratings takes win rates from 0 to 1 and counts of at least 0 in one shape, not "
            f"{scores.shape} from {scores.min()} to {scores.max()} and {games.shape} from "
            f"{games.min()}."
        )
    rows = np.arange(scores.shape[0])
    columns = np.arange(scores.shape[1]) + (0 if shared else len(rows))
    if shared:
        games = games / 2  # each game stands on both sides of the diagonal
    elo = ELO_PER_LOGIT * _strengths(scores, games, rows, columns)
    return elo[rows] - elo.mean(), elo[columns] - elo.mean()


def _strengths(
    scores: np.ndarray, games: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    def loss(strengths: np.ndarray) -> tuple[float, np.ndarray]:
        lead = strengths[rows, None] - strengths[columns]
        value = games * ((1 - scores) * lead - log_expit(lead))
        surplus = games * (expit(lead) - scores)
        gradient = expit(strengths) - 0.5
        gradient[rows] += surplus.sum(axis=1)
        gradient[columns] -= surplus.sum(axis=0)
        return value.sum() + (strengths / 2 - log_expit(strengths)).sum(), gradient

    start = np.zeros(columns[-1] + 1)
    return minimize(loss, start, jac=True, method="L-BFGS-B", options={"ftol": 1e-15}).x
