"""`evaluate` against values that can be worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binomtest

import zoo_bridge as zb
from tests.selfplay.bids import STALL, WIN, Bids, constant, counter, gambler, pool_of
from tests.support.compiles import counting_compiles
from zoo_bridge import wrappers
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import NormalizedPolicy, RandomPolicy
from zoo_bridge.selfplay import Evaluation, OpponentWrapper, evaluate

GAME = Bids(steps=4)


def test_seats_alternate_and_each_result_belongs_to_its_opponent():
    pool = pool_of(GAME, low=constant(1), never=constant(2), same=constant(5), high=constant(6))
    pool.spec.update_prob_list({"low": 0.6, "same": 0.3, "high": 0.1})
    result = evaluate(GAME, constant(5), pool, 1500)  # more than are played at once
    assert {seat: part.episodes for seat, part in result.by_seat.items()} == {
        "player_0": 750,
        "player_1": 750,
    }
    by_opponent = result.by_opponent
    assert {name: set(part.returns) for name, part in by_opponent.items()} == {
        "low": {8},
        "same": {0},
        "high": {-2},
    }
    counts = [by_opponent[name].episodes for name in ("low", "same", "high")]
    assert binomtest(counts[0], 1500, 0.6).pvalue > 0.001
    assert [result.win_rate, result.draw_rate, result.loss_rate] == [n / 1500 for n in counts]
    assert result.score == pytest.approx(result.win_rate + result.draw_rate / 2)
    assert set(result.lengths) == {4}


def test_long_games_count_as_often_as_short_ones_and_the_intervals_cover():
    # On 30% of the cards it wins with its first move, and else it draws a game ten times as long.
    game = Bids(steps=10, at_once=True)
    results = [evaluate(game, gambler(0.3), constant(1), 200, seed=seed) for seed in range(100)]
    lengths = np.concatenate([result.lengths for result in results])
    assert set(lengths) == {1, 10}
    assert binomtest(int((lengths == 1).sum()), 20_000, 0.3).pvalue > 0.001
    for name, truth in (("win_interval", 0.3), ("return_interval", 0.3 * 99)):
        intervals = [getattr(result, name) for result in results]
        covered = sum(low < truth < high for low, high in intervals)
        assert 87 <= covered < 100
    again = evaluate(game, gambler(0.3), constant(1), 200, seed=7)
    np.testing.assert_array_equal(again.returns, results[7].returns)


def test_the_intervals_are_wilsons_and_students():
    outcomes = np.array([1.0] * 8 + [0, -1])
    result = Evaluation(outcomes, outcomes, *np.zeros((3, 10)))
    assert result.win_interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert result.loss_interval == pytest.approx((0.0179, 0.4042), abs=1e-4)
    reach = 2.262157 * outcomes.std(ddof=1) / 10**0.5
    assert result.return_interval == pytest.approx((0.7 - reach, 0.7 + reach))
    assert Evaluation(*np.ones((5, 1))).return_interval == (-np.inf, np.inf)


def test_uniform_kuhn_poker_is_worth_an_eighth_to_the_first_player():
    result = evaluate(
        "zoo/kuhn_poker",
        RandomPolicy(),
        RandomPolicy(),
        20_000,
        learner="player_0",
        confidence=0.999,
    )
    low, high = result.return_interval
    assert 0.05 < low < 1 / 8 < high < 0.2


def test_three_players_with_memory_and_a_rule_of_the_users():
    game = Bids(players=3, steps=6)
    opponents = {"player_0": counter(1), "player_2": counter(7, 2)}
    result = evaluate(game, counter(4), opponents, 5, outcome=lambda r, seat: r[seat] / 100)
    assert set(result.seats) == {"player_1"}
    assert set(result.returns) == {(4 + 5) - (1 + 2) - (7 + 9)}
    assert result.outcomes == pytest.approx([-0.1] * 5)
    assert set(result.opponent_ids) == {("opponent", "opponent")}


def test_without_opponents_the_policy_plays_everyone_for_the_games_own_rewards():
    game = zb.make("zoo/matrix", payoffs=np.full((2, 2, 2), [1, 4]), rounds=3)
    stack = wrappers.VecEnv(wrappers.AutoReset(wrappers.NormalizeVecReward(game, 0.9)))
    result = evaluate(stack, RandomPolicy(), episodes=3)
    assert (result.mean_return, result.draw_rate, result.episodes) == (7.5, 1, 3)


def test_a_bad_player_is_named_and_new_weights_compile_nothing():
    assert evaluate(GAME, constant(2), constant(WIN), 8).loss_rate == 1
    with counting_compiles() as compiles:
        with pytest.raises(OpponentError, match="'broken' gave NaN or an action outside"):
            evaluate(GAME, constant(2), pool_of(GAME, broken=constant(99)), 8)
        with pytest.raises(OpponentError, match="'the evaluated policy' gave NaN"):
            evaluate(GAME, constant(99), constant(2), 8)
        with pytest.raises(OpponentError, match=r"'stalling'.* not over after 50 steps"):
            evaluate(GAME, constant(2), pool_of(GAME, stalling=constant(STALL)), 8, max_steps=50)
    assert compiles.names == []


NORMALIZED = NormalizedPolicy(constant(1), Normalizer(jnp.zeros(4), jnp.ones(4), 5.0, 1e-8))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"episodes": 0}, "episodes"),
        ({"confidence": 95}, "confidence"),
        ({"seed": -1}, "seed"),
        ({"learner": "nobody"}, "no side"),
        ({"opponents": pool_of(GAME)}, "is empty"),
        ({"opponents": None, "learner": "player_0"}, "needs opponents"),
        ({"game": OpponentWrapper(GAME, pool_of(GAME, a=constant(1)))}, "already has opponents"),
        ({"game": wrappers.RunningNormalizeObservation(GAME), "policy": NORMALIZED}, "twice"),
        ({"game": wrappers.RunningNormalizeObservation(GAME)}, "NormalizedPolicy"),
    ],
)
def test_what_cannot_be_scored_is_refused(changes, words):
    with pytest.raises(zb.ZooBridgeError, match=words):
        evaluate(**{"game": GAME, "policy": constant(1), "opponents": constant(2), **changes})
