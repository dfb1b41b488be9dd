"""What follows from a payoff table: a mixture for each side, and ratings."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.optimize import linprog, minimize
from scipy.sparse.csgraph import connected_components
from scipy.special import expit, log_expit, logsumexp, softmax

from zoo_bridge.core.errors import InvalidArgumentError, real_number, unknown_id, whole_number
from zoo_bridge.league.table import MAX_TABLE_POLICIES, PayoffTable
from zoo_bridge.selfplay.matchmaking import ELO_PER_LOGIT

MAX_PROFILES = 4096
# What an exact score counts as, and one that comes without a count.
_GAMES_IF_UNKNOWN = 10_000

Mixtures = tuple[np.ndarray, np.ndarray]
# (the row side's payoffs, the column side's, **options) -> weights for the rows and the columns
Solver = Callable[..., Mixtures]
# (a side's running total, its mixture, its policies' payoffs, *settings) -> (total, mixture)
_Rule = Callable[..., tuple[Array, Array]]


def solve(
    matrix: PayoffTable | ArrayLike, method: str | Solver = "nash", **options: Any
) -> Mixtures:
    """Solve a payoff table for each side's meta-strategy.

    Args:
        matrix: A `PayoffTable`; the row side's payoffs `[rows, columns]` in a zero-sum game; or
            both sides' payoffs, as `[rows, columns, 2]` or as a pair of arrays.
        method: A name in `SOLVERS`, or a function like those.
        **options: The solver's own.

    Returns:
        The rows' probabilities `[rows]` and the columns' `[columns]`.

    Raises:
        InvalidArgumentError: The table has NaN or a wrong shape, it is not zero-sum where the
            solver needs that, or an option is not the solver's.
        UnknownIdError: There is no solver of that name.

    Examples:
        >>> rows, columns = solve([[2, -1], [-1, 1]], "nash")
        >>> rows.round(3)
        array([0.4, 0.6])
    """
    solver = find_solver(method)
    rows, columns = _both_sides(matrix)
    try:
        inspect.signature(solver).bind(rows, columns, **options)
    except TypeError as error:
        known = list(inspect.signature(solver).parameters)[2:]
        raise InvalidArgumentError(f"The solver {method!r} takes {known}: {error}.") from error
    weights = [np.asarray(side, float) for side in solver(rows, columns, **options)]
    if [side.shape for side in weights] != [(size,) for size in rows.shape] or not all(
        side.min() >= 0 and 0 < side.sum() < np.inf for side in weights
    ):
        raise InvalidArgumentError(
            f"The solver {method!r} must return weights of at least 0 for the {rows.shape[0]} rows "
            f"and the {rows.shape[1]} columns, not {weights!r}."
        )
    return weights[0] / weights[0].sum(), weights[1] / weights[1].sum()


def find_solver(method: str | Solver) -> Solver:
    """The solver of that name, or the function itself."""
    if callable(method):
        return method
    if not isinstance(method, str) or method not in SOLVERS:
        raise unknown_id("solver", method, SOLVERS)
    return SOLVERS[method]


def _checked_table(values: ArrayLike, name: str, dimensions: tuple[int, ...] = (2,)) -> np.ndarray:
    """`values` as a float array with rows and columns, or an error that says what is wrong."""
    try:
        table = np.array(values, float)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The {name} are not a table of numbers: {error}") from error
    if table.ndim not in dimensions or not table.size or max(table.shape) > MAX_TABLE_POLICIES:
        raise InvalidArgumentError(
            f"The {name} must have from 1 to {MAX_TABLE_POLICIES} rows and columns, not the "
            f"shape {table.shape}."
        )
    if not np.isfinite(table).all():
        where = np.argwhere(~np.isfinite(table))[0].tolist()
        raise InvalidArgumentError(
            f"The {name} hold {table[tuple(where)]} at {where}. Every entry must be finite, and "
            "not NaN: play the missing games, or leave that policy out."
        )
    return table


def _both_sides(matrix: PayoffTable | ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(matrix, PayoffTable):
        matrix = matrix.mean, matrix.column_mean
    table = _checked_table(matrix, "payoffs", (2, 3))
    if table.ndim == 2:
        return table, -table
    if isinstance(matrix, tuple | list) and len(matrix) == 2 and hasattr(matrix[0], "shape"):
        return table[0], table[1]
    if table.shape[2] != 2:
        raise InvalidArgumentError(
            f"Both sides' payoffs have the shape [rows, columns, 2], not {table.shape}."
        )
    return table[..., 0], table[..., 1]


def _uniform(rows: np.ndarray, columns: np.ndarray) -> Mixtures:
    return np.ones(rows.shape[0]), np.ones(rows.shape[1])


def _latest(rows: np.ndarray, columns: np.ndarray) -> Mixtures:
    row, column = (np.arange(size) == size - 1 for size in rows.shape)
    return row, column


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


def fictitious_play(rows: np.ndarray, columns: np.ndarray, steps: int = 100_000) -> Mixtures:
    """Each side plays its best reply to all that the other has played."""
    return _time_average(_best_reply, rows, columns, steps)


def regret_matching(rows: np.ndarray, columns: np.ndarray, steps: int = 100_000) -> Mixtures:
    """Each side plays in proportion to its positive regrets."""
    return _time_average(_match_regrets, rows, columns, steps)


def replicator(
    rows: np.ndarray,
    columns: np.ndarray,
    steps: int = 100_000,
    step_size: float = 1e-3,
    floor: float = 1e-6,
) -> Mixtures:
    """Replicator dynamics, projected so that every policy keeps the probability `floor`."""
    step_size, floor = real_number("step_size", step_size, 0), real_number("floor", floor, 0)
    if not (step_size > 0 and floor < 1 / max(rows.shape)):
        raise InvalidArgumentError(
            f"step_size must be positive and floor from 0 to below 1/{max(rows.shape)}, "
            f"not {step_size!r} and {floor!r}."
        )
    return _time_average(_replicate, rows, columns, steps, step_size, floor)


def _best_reply(total: Array, mixture: Array, payoffs: Array) -> tuple[Array, Array]:
    total = total + payoffs
    best = total == total.max()
    return total, best / best.sum().astype(total.dtype)


def _match_regrets(total: Array, mixture: Array, payoffs: Array) -> tuple[Array, Array]:
    total = total + payoffs - payoffs @ mixture
    weights = jnp.where(total.max() > 0, total.clip(0), 1)
    return total, weights / weights.sum()


def _replicate(
    total: Array, mixture: Array, payoffs: Array, step_size: float, floor: float
) -> tuple[Array, Array]:
    excess = mixture * (1 + step_size * (payoffs - payoffs @ mixture)) - floor
    room = 1 - len(mixture) * floor

    # The nearest allowed point lowers all entries alike. Raising that shift until it is the
    # right one for the entries that stay above the floor takes a round or two, and no sort.
    def raised(shifts: tuple[Array, Array]) -> tuple[Array, Array]:
        above = excess > shifts[1]
        return shifts[1], (jnp.where(above, excess, 0).sum() - room) / above.sum()

    lowest = excess.min() - 1
    _, shift = jax.lax.while_loop(lambda pair: pair[1] > pair[0], raised, raised((lowest, lowest)))
    return total, (excess - shift).clip(0) + floor


def _time_average(
    rule: _Rule, rows: np.ndarray, columns: np.ndarray, steps: int, *settings: float
) -> Mixtures:
    """Let both sides adapt from uniform play by that rule, and add up what they play."""
    steps = whole_number("steps", steps, maximum=10**9)
    with jax.enable_x64():
        row, column = jax.device_get(_summed_play(rule, (rows, columns.T), steps, settings))
    return row, column


@functools.partial(jax.jit, static_argnums=0)
def _summed_play(
    rule: _Rule, tables: tuple[Array, Array], steps: int, settings: tuple[float, ...]
) -> list[Array]:
    def advance(_: Array, sides: list[tuple[Array, ...]]) -> list[tuple[Array, ...]]:
        advanced: list[tuple[Array, ...]] = []
        for table, (total, mixture, played), other in zip(tables, sides, sides[::-1], strict=True):
            total, mixture = rule(total, mixture, table @ other[1], *settings)
            advanced.append((total, mixture, played + mixture))
        return advanced

    uniform = [jnp.ones(len(table)) / len(table) for table in tables]
    start: list[tuple[Array, ...]] = [(0 * mixture, mixture, mixture) for mixture in uniform]
    return [played for _, _, played in jax.lax.fori_loop(0, steps, advance, start)]


def alpha_rank(
    rows: np.ndarray,
    columns: np.ndarray,
    population: int = 50,
    alpha: float = 100.0,
    symmetric: bool | None = None,
) -> Mixtures:
    """Where a population that copies fitter mutants spends its time; of two, the marginals.

    `symmetric` asks for one population. Default: whether the sides have the same table.
    """
    population = whole_number("population", population, 2, 10**9)
    alpha = real_number("alpha", alpha, 0)
    alike = rows.shape == columns.T.shape and np.allclose(rows, columns.T, 0, 1e-9 * np.ptp(rows))
    if symmetric and not alike:
        raise InvalidArgumentError("symmetric=True needs a table that is the same for both sides.")
    symmetric = alike if symmetric is None else symmetric
    profiles = len(rows) if symmetric else rows.size
    if profiles > MAX_PROFILES:
        raise InvalidArgumentError(
            f"Alpha-Rank takes up to {MAX_PROFILES} profiles, and this table has {profiles}. "
            "Use fewer policies, or method='replicator'."
        )
    if symmetric:
        mixture = _stationary(_log_fixation(alpha * (rows.T - rows), population))
        return mixture, mixture
    log_rates = np.full(rows.shape * 2, -np.inf)
    for column, payoffs in enumerate(rows.T):
        log_rates[:, column, :, column] = _log_switches(alpha * payoffs, population)
    for row, payoffs in enumerate(columns):
        log_rates[row, :, row, :] = _log_switches(alpha * payoffs, population)
    joint = _stationary(log_rates.reshape(profiles, profiles)).reshape(rows.shape)
    return joint.sum(axis=1), joint.sum(axis=0)


def _log_switches(fitness: np.ndarray, population: int) -> np.ndarray:
    return _log_fixation(fitness - fitness[:, None], population)


def _log_fixation(gain: np.ndarray, population: int) -> np.ndarray:
    """The log of (1 - e^-gain) / (1 - e^-(population gain)), without overflow."""
    size = np.abs(gain).clip(1e-300)
    favoured = np.log(np.expm1(-size) / np.expm1(-population * size))
    return favoured + (population - 1) * np.minimum(gain, 0)


def _stationary(log_rates: np.ndarray) -> np.ndarray:
    """The stationary distribution of the chain with these rates from row to column."""
    np.fill_diagonal(log_rates, -np.inf)
    likely = log_rates > np.log(1e-4)
    count, component = connected_components(likely, connection="strong")
    leaky = np.unique(component[(likely & (component != component[:, None])).any(axis=1)])
    if count - len(leaky) == 1:  # one sink, so the answer does not hang on rates that underflow
        balance = np.exp(log_rates).T
        np.fill_diagonal(balance, -balance.sum(axis=0))
        balance[0] = 1
        return np.linalg.solve(balance, np.arange(len(balance)) == 0).clip(0)
    # State reduction (Grassmann, Taksar and Heyman) never subtracts, so it works on logarithms.
    for last in range(len(log_rates) - 1, 0, -1):
        log_rates[:last, last] -= logsumexp(log_rates[last, :last])
        rest = log_rates[:last, :last]
        np.logaddexp(rest, log_rates[:last, last, None] + log_rates[last, :last], out=rest)
    log_mass = np.zeros(len(log_rates))
    for state in range(1, len(log_rates)):
        log_mass[state] = logsumexp(log_mass[:state] + log_rates[:state, state])
    return softmax(log_mass)


SOLVERS: dict[str, Solver] = {
    "uniform": _uniform,
    "latest": _latest,
    "nash": nash,
    "max_entropy_nash": max_entropy_nash,
    "fictitious_play": fictitious_play,
    "regret_matching": regret_matching,
    "replicator": replicator,
    "alpha_rank": alpha_rank,
}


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
        scores = _checked_table(table.score, "scores")
        counts = table.count if counts is None and not table.exact else counts
    else:
        scores = _checked_table(scores, "scores")
        shared = scores.shape == scores.T.shape and np.allclose(scores + scores.T, 1, atol=1e-6)
    games = np.full(scores.shape, _GAMES_IF_UNKNOWN) if counts is None else counts
    games = _checked_table(games, "counts")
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
