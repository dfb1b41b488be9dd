"""Every 95% interval holds the truth about 95% of the time, on games whose truth is known."""

import numpy as np
import pytest

import zoo_bridge as zb
from tests.league.players import RPS, playing, pool_of
from zoo_bridge.league import cross_play, nash_conv_lower_bound, payoff_table, solve
from zoo_bridge.report import Estimate

# The row wins with its first action and loses with its second, whatever the column does.
BET = zb.make("zoo/matrix", payoffs=[[1, 1], [-1, -1]])
MEETING = zb.make("zoo/matrix", payoffs=[[(1, 1), (0, 0)], [(0, 0), (1, 1)]])


def assert_covers(held, most=1.0):
    """Not below 95% by more than three standard errors of the simulation itself."""
    held = np.asarray(held)
    assert 0.95 - 3 * np.sqrt(0.95 * 0.05 / held.size) <= held.mean() <= most


def copies(game, count, *shares):
    return pool_of(game, {str(index): playing(*shares) for index in range(count)})


@pytest.mark.parametrize("seeds", [2, 3, 5, 30])
def test_means_over_seeds(seeds):
    estimate = Estimate.of(np.random.default_rng(0).normal(7, 3, (seeds, 10_000)))
    assert_covers((estimate.low <= 7) & (estimate.high >= 7), 0.96)


@pytest.mark.parametrize(
    ("losing", "games", "most"), [(0.5, 200, 0.975), (0.01, 200, 1), (0.003, 200, 1), (0.1, 10, 1)]
)
def test_payoffs_of_even_and_of_lopsided_pairs(losing, games, most):
    pools = dict.fromkeys(BET.teams, copies(BET, 32, 1 - losing, losing))
    table = payoff_table(BET, pools, games)
    assert_covers(abs(table.mean - (1 - 2 * losing)) <= table.margin, most)
    assert_covers(abs(table.column_mean + (1 - 2 * losing)) <= table.column_margin, most)


def test_payoffs_of_a_rare_prize():
    game = zb.make("zoo/matrix", payoffs=[[(0, 0)] * 2, [(50, 1)] * 2])
    table = payoff_table(game, dict.fromkeys(game.teams, copies(game, 32, 0.985, 0.015)), 200)
    assert_covers(abs(table.mean - 0.75) <= table.margin)
    assert_covers(abs(table.column_mean - 0.015) <= table.column_margin)


def test_payoffs_over_both_seats():
    table = payoff_table(BET, copies(BET, 48, 0.8, 0.2), 200)
    assert_covers((abs(table.mean) <= table.margin)[np.triu_indices(48, 1)], 0.98)
    assert not table.margin.diagonal().any()


def test_equal_policies_seem_to_exploit_each_other_only_by_chance():
    pool, seen = copies(RPS, 8, 1 / 3, 1 / 3, 1 / 3), []
    for seed in range(60):
        table = payoff_table(RPS, pool, 50, seed)
        seen += [table.least_gain([{"0": 1.0}]), table.least_gain(table.by_id(solve(table)))]
    assert_covers(np.equal(seen, 0))


@pytest.mark.sweep
@pytest.mark.parametrize("left", [0.5, 0.995])
def test_cross_play_and_its_means(left):
    pool, truth = copies(MEETING, 4, left, 1 - left), left**2 + (1 - left) ** 2
    results = [cross_play(MEETING, pool, 200, seed) for seed in range(100)]
    assert_covers([abs(one.mean - truth) <= one.margin for one in results])
    for diagonal in (True, False):
        means = [(one.on_diagonal if diagonal else one.off_diagonal).value for one in results]
        margins = [one.margin_of_mean(diagonal) for one in results]
        assert_covers(abs(np.subtract(means, truth)) <= margins)


@pytest.mark.sweep
@pytest.mark.parametrize(("losing", "truth"), [(0.5, 1.0), (0.2, 0.4)])
def test_the_error_of_a_lower_bound(losing, truth):
    """The rows' response always wins, and the columns' gains nothing."""
    pool, response = copies(BET, 1, 1 - losing, losing), playing(1, 0)
    bounds = [
        nash_conv_lower_bound(BET, pool, lambda _: response, 500, seed) for seed in range(100)
    ]
    assert_covers([abs(one.value - truth) <= 1.96 * one.standard_error for one in bounds])
