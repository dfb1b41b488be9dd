import numpy as np
import pytest
from open_spiel.python.algorithms import projected_replicator_dynamics
from open_spiel.python.egt import alpharank
from scipy.optimize import minimize
from scipy.special import expit, xlogy

from zoo_bridge.core import ZooBridgeError
from zoo_bridge.league import SOLVERS, ratings, solve

RPS = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]])


def gap(payoffs, row, column):
    """What the two sides would gain by deviating."""
    return (payoffs @ column).max() - (row @ payoffs).min()


def tables(count, largest=9):
    """Random ones of any scale, and ones with few values, which have many equilibria."""
    rng = np.random.default_rng(0)
    for index in range(count):
        shape = rng.integers(1, largest, 2)
        if index % 2:
            yield rng.integers(-1, 2, shape).astype(float)
        else:
            yield rng.normal(size=shape) * 10.0 ** rng.integers(-4, 5)


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("shape", [(1, 1), (4, 3)])
def test_every_solver_gives_two_distributions(method, shape):
    for payoffs in (np.random.default_rng(0).normal(size=shape), np.zeros(shape)):
        for mixture, size in zip(solve(payoffs, method), shape, strict=True):
            assert mixture.shape == (size,)
            assert mixture.min() >= 0
            assert mixture.sum() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("method", ["nash", "max_entropy_nash"])
def test_exact_solvers_leave_nothing_to_gain(method):
    for payoffs in [*tables(40), *tables(4, 80)]:
        assert gap(payoffs, *solve(payoffs, method)) <= 2e-7 * np.abs(payoffs).max()


@pytest.mark.parametrize("method", ["fictitious_play", "regret_matching"])
def test_learning_rules_approach_an_equilibrium(method):
    payoffs = np.random.default_rng(1).normal(size=(4, 3))
    assert gap(payoffs, *solve(payoffs, method)) < 0.02 < gap(payoffs, *solve(payoffs, "uniform"))


def test_max_entropy_agrees_with_a_general_optimiser():
    rng = np.random.default_rng(2)
    for _ in range(15):
        payoffs = np.unique(np.unique(rng.integers(-1, 2, (7, 3)), axis=0), axis=1)
        row, column = solve(payoffs)
        value = row @ payoffs @ column
        expected = minimize(
            lambda x: xlogy(x, x).sum(),
            row,
            method="SLSQP",
            bounds=[(1e-12, 1)] * len(row),
            constraints=[
                {"type": "eq", "fun": lambda x: x.sum() - 1},
                {"type": "ineq", "fun": lambda x, a=payoffs, v=value: x @ a - v + 1e-9},
            ],
            options={"ftol": 1e-12},
        ).x
        assert solve(payoffs, "max_entropy_nash")[0] == pytest.approx(expected, abs=1e-4)


def test_a_duplicate_leaves_max_entropy_nash_unchanged():
    for payoffs in [RPS, np.array([[1.0, 0], [0, 1], [0.5, 0.5]]), *tables(12)]:
        rows, columns = ([*range(size), 0] for size in payoffs.shape)
        doubled = solve(payoffs[np.ix_(rows, columns)], "max_entropy_nash")
        for before, after, copies in zip(
            solve(payoffs, "max_entropy_nash"), doubled, (rows, columns), strict=True
        ):
            assert np.bincount(copies, after) == pytest.approx(before, abs=1e-7)
            assert after[0] == after[-1]


@pytest.mark.parametrize("floor", [1e-6, 0.15])
def test_replicator_dynamics_agree_with_openspiel(floor):
    payoffs = np.random.default_rng(3).normal(size=(2, 4, 3)) * 5
    expected = projected_replicator_dynamics.projected_replicator_dynamics(
        list(payoffs), prd_iterations=4000, prd_gamma=floor
    )
    ours = solve(tuple(payoffs), "replicator", steps=4000, floor=floor)
    for mixture, oracle in zip(ours, expected, strict=True):
        assert mixture == pytest.approx(oracle, abs=1e-9)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("alpha", [0.1, 100])
@pytest.mark.parametrize("seed", range(5))
def test_alpha_rank_agrees_with_openspiel(seed, alpha):
    rng = np.random.default_rng(seed)
    square, wide = rng.normal(size=(6, 6)), rng.normal(size=(3, 5))
    expected = alpharank.compute([square], alpha=alpha)[2]
    assert solve((square, square.T), "alpha_rank", alpha=alpha)[0] == pytest.approx(
        expected, abs=1e-8
    )
    # OpenSpiel fails on a general-sum table with two sinks, unless selection is weak.
    pair = [wide, -wide if alpha > 1 else rng.normal(size=wide.shape)]
    joint = alpharank.compute(pair, alpha=alpha)[2].reshape(wide.shape)
    row, column = solve(np.stack(pair, axis=-1), "alpha_rank", alpha=alpha)
    assert row == pytest.approx(joint.sum(axis=1), abs=1e-8)
    assert column == pytest.approx(joint.sum(axis=0), abs=1e-8)


def test_alpha_rank_weighs_sinks_whose_exits_underflow():
    # With common payoffs, the stationary mass is proportional to exp(49 alpha payoff).
    common = np.diag([1, 1.0002])
    row, _ = solve((common, common), "alpha_rank", symmetric=False)
    assert row[1] == pytest.approx(expit(49 * 100 * 0.0002))


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        ([[0, np.nan]], {}, r"nan at \[0, 1\]"),
        ([[0, np.inf]], {"method": "uniform"}, "finite"),
        ([1, 2], {}, "shape"),
        ([[]], {}, "shape"),
        ([[1, 2], [3]], {}, "table of numbers"),
        (np.zeros((2, 3, 3)), {}, r"\[rows, columns, 2\]"),
        (np.zeros((5000, 1)), {}, "4096"),
        ((RPS, RPS), {}, "zero-sum"),
        ((RPS, RPS), {"method": "max_entropy_nash"}, "zero-sum"),
        (RPS, {"method": "alpharank"}, "alpha_rank"),
        (RPS, {"method": "replicator", "dt": 1}, "step_size"),
        (RPS, {"method": "replicator", "floor": 0.5}, "floor"),
        (np.zeros((70, 80)), {"method": "alpha_rank"}, "profiles"),
        (RPS, {"method": lambda rows, columns: ([1, 0], [1, 0])}, "3 rows"),
    ],
)
def test_bad_tables_and_options_are_refused(matrix, options, message):
    with pytest.raises(ZooBridgeError, match=message):
        solve(matrix, **options)


def test_a_constant_sum_table_is_as_good_as_a_zero_sum_one():
    assert solve((RPS + 1, 4 - RPS))[1] == pytest.approx([1 / 3] * 3)


def test_ratings_recover_the_model_that_made_the_scores():
    elo = np.array([-300.0, -50, 0, 100, 250])
    scores = 1 / (1 + 10 ** ((elo - elo[:, None]) / 400))
    assert ratings(scores)[0] == pytest.approx(elo, abs=0.1)
    assert np.concatenate(ratings(scores[:2, 2:])) == pytest.approx(elo, abs=0.1)
    counts = np.full(scores.shape, 10_000)
    scores[0, 4], scores[4, 0], counts[0, 4], counts[4, 0] = 1, 0, 0, 0
    assert ratings(scores, counts)[0] == pytest.approx(elo, abs=0.2)


def test_a_clean_sweep_has_a_finite_rating_that_grows_with_the_evidence():
    few, many = (ratings([[0.5, 1], [0, 0.5]], np.full((2, 2), n))[0][0] for n in (10, 1000))
    assert 0 < few < many < 1000
    with pytest.raises(ZooBridgeError, match="win rates"):
        ratings(RPS)
