"""Nash equilibria of zero-sum tables."""

import numpy as np
from scipy.optimize import linprog
from scipy.special import softmax

from zoo_bridge.core.errors import InvalidArgumentError

Mixtures = tuple[np.ndarray, np.ndarray]


def nash(rows: np.ndarray, columns: np.ndarray) -> Mixtures:
    """An equilibrium by linear program."""
    return _minimax(_zero_sum(rows, columns))[:2]


def max_entropy_nash(rows: np.ndarray, columns: np.ndarray) -> Mixtures:
    """The equilibrium of greatest entropy. Duplicates count as one policy and share its weight."""
    payoffs = _zero_sum(rows, columns)
    # Entropy alone would favour a duplicated policy wherever there are several equilibria.
    (kept_rows, *row_groups), (kept_columns, *column_groups) = (
        np.unique(payoffs.round(10), True, True, True, axis=axis)[1:] for axis in (0, 1)
    )
    distinct = payoffs[np.ix_(kept_rows, kept_columns)]
    surplus = distinct - _minimax(distinct)[2]
    row, column = (
        (_widest_safe_mixture(table) / sizes)[group]
        for table, (group, sizes) in ((surplus, row_groups), (-surplus.T, column_groups))
    )
    return row, column


def _zero_sum(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The row player's payoffs on a scale of 1, which suits the solvers' tolerances."""
    total, spread = rows + columns, np.ptp(rows)
    rounding = 1e-6 * max(np.abs(rows).max(), np.abs(columns).max())  # returns are float32
    if np.ptp(total) > rounding:
        raise InvalidArgumentError(
            f"This solver needs a zero-sum table, but the two sides' payoffs add up to anything "
            f"from {total.min():.6g} to {total.max():.6g}. Use method='alpha_rank' or 'replicator'."
        )
    return (rows - rows.min()) / (spread or 1)


def _minimax(payoffs: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    count, opponents = payoffs.shape
    # The simplex method is the faster one, and the other takes over if it loses its way.
    for method in ("highs-ds", "highs-ipm"):
        result = linprog(
            c=np.append(np.zeros(count), -1),
            A_ub=np.column_stack([-payoffs.T, np.ones(opponents)]),
            b_ub=np.zeros(opponents),
            A_eq=[np.append(np.ones(count), 0)],
            b_eq=[1],
            method=method,
            options={"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9},
        )
        if result.success:
            return result.x[:-1].clip(0), (-result.ineqlin.marginals).clip(0), result.x[-1]
    raise InvalidArgumentError(
        f"The table could not be solved: {result.message} Use method='regret_matching'."
    )


def _widest_safe_mixture(surplus: np.ndarray) -> np.ndarray:
    """The x of greatest entropy with `x @ surplus >= 0`.

    It is `softmax(surplus @ prices)` at the prices that minimise the dual. No x need meet the
    constraints strictly, so Newton's method follows a barrier whose weight is also their slack.
    """
    prices = np.ones(surplus.shape[1])
    for slack in np.geomspace(1, 1e-9, 19):

        def gradient(prices: np.ndarray, slack: float = slack) -> np.ndarray:
            return softmax(surplus @ prices) @ surplus + slack * (1 - 1 / prices)

        for _ in range(50):
            mixture, slope = softmax(surplus @ prices), gradient(prices)
            spread = (surplus - mixture @ surplus) * np.sqrt(mixture)[:, None] * prices
            # Stacking the Hessian's two factors keeps the small one from being rounded away.
            stacked = np.vstack([spread, np.sqrt(slack) * np.eye(len(prices))])
            factor = np.asarray(np.linalg.qr(stacked, "r"))
            step = -prices * np.linalg.solve(factor, np.linalg.solve(factor.T, prices * slope))
            if -slope @ step < 1e-6 * slack:
                break
            length = 0.9 / max(0.9, (-step / prices).max())
            while gradient(prices + length * step) @ step > 0 and length > 1e-12:
                length *= 0.7
            prices = prices + length * step
    mixture = softmax(surplus @ prices)
    return np.where(mixture > 1e-8, mixture, 0)
