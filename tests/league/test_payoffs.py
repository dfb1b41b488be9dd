import base64

import numpy as np
import pytest

import zoo_bridge as zb
from tests.league.players import KUHN, RPS, Remote, playing, pool_of
from tests.selfplay.lottery import Lottery
from zoo_bridge.league import payoff_table, payoffs, ratings, solve
from zoo_bridge.league.table import ARRAYS
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import Population
from zoo_bridge.training.reward_structure import has_winners

# General-sum, and better for the first seat, so a wrong seat or a wrong sign shows.
PAYOFFS = np.random.default_rng(0).normal(size=(3, 3, 2)) + np.array([1, 0])
GAME = zb.make("zoo/matrix", payoffs=PAYOFFS)
SHARES = np.random.default_rng(1).dirichlet(np.ones(3), 20)
BOTH = np.einsum("ia,abs,jb->sij", SHARES, PAYOFFS, SHARES)
WINS = SHARES @ (PAYOFFS[..., 0] > PAYOFFS[..., 1]) @ SHARES.T


def pool(count, side=None):
    return pool_of(GAME, {f"p{i}": playing(*SHARES[i]) for i in range(count)}, side)


def assert_same(left, right):
    for name in ARRAYS:
        np.testing.assert_array_equal(getattr(left, name), getattr(right, name))


def assert_errors_are_true(table, expected):
    z = (table.mean - expected) / table.standard_error
    assert abs(z).max() < 4.5
    assert 0.75 < z.std() < 1.25


def test_one_population_plays_both_seats():
    players, expected = pool(20), (BOTH[0] + BOTH[1].T) / 2
    table = payoff_table(GAME, players, episodes=200)
    assert (table.row_ids, table.sides, table.exact) == (players.ids, None, False)
    assert (table.count == 200).all()
    assert_errors_are_true(table, expected)
    np.testing.assert_array_equal(table.column_mean, table.mean.T)
    assert table.score == pytest.approx((WINS + 1 - WINS.T) / 2, abs=0.15)
    exact = payoff_table(GAME, players, exact=True)
    assert exact.exact
    assert exact.mean == pytest.approx(expected, abs=1e-6)
    assert exact.score == pytest.approx((WINS + 1 - WINS.T) / 2, abs=1e-6)


def test_each_side_has_its_own_population():
    pools = {"player_1": pool(5, "player_1"), "player_0": pool(18, "player_0")}
    table = payoff_table(GAME, pools, episodes=200)
    assert table.sides == ("player_0", "player_1")
    assert_errors_are_true(table, BOTH[0, :18, :5])
    assert table.column_mean == pytest.approx(BOTH[1, :18, :5], abs=0.3)
    assert [len(side) for side in ratings(table)] == [18, 5]
    swapped = payoff_table(GAME, pools, exact=True, teams=[["player_1"], ["player_0"]])
    assert swapped.mean == pytest.approx(BOTH[1, :18, :5].T, abs=1e-6)
    with pytest.raises(zb.ZooBridgeError, match="zero-sum"):
        solve(table)


def test_a_new_policy_costs_one_row_and_column_also_after_saving(tmp_path):
    players, executor = pool(4), Remote()
    before = payoff_table(GAME, players, 200)
    players.save(tmp_path)
    players = Population.load(tmp_path, policies=lambda name: playing(1, 0, 0))
    assert_same(payoff_table(GAME, players, 200, executor=executor), before)
    assert not executor.tasks

    players.remove("p0")
    players.add("new", playing(*SHARES[4]))
    after = payoff_table(GAME, players, 200, executor=executor)
    assert sum(len(block.pairs) for block in executor.tasks) == 4
    np.testing.assert_array_equal(after.mean[:3, :3], before.mean[1:, 1:])

    players.add("p1", playing(1, 0, 0), replace=True)
    replaced = payoff_table(GAME, players, 200)
    assert (replaced.mean[0] != after.mean[0]).all()
    np.testing.assert_array_equal(replaced.mean[1:, 1:], after.mean[1:, 1:])


def test_another_game_seed_or_count_is_played_anew():
    players = pool(4)
    first = payoff_table(GAME, players, 200)
    moved = players.for_game(richer := GAME.with_params(2 * PAYOFFS))
    moved.attachments = players.attachments
    moved._entries = players._entries  # with the uids that the stored table knows
    doubled = payoff_table(richer, moved, 200)
    assert doubled.mean == pytest.approx(2 * first.mean)
    assert_same(payoff_table(GAME, players, 200), first)
    assert (payoff_table(GAME, players, 200, seed=1).mean != first.mean).all()
    assert (payoff_table(GAME, players, 201, seed=1).count == 202).all()


def test_the_oldest_part_of_a_very_large_table_is_kept(monkeypatch):
    monkeypatch.setattr("zoo_bridge.league.table.MAX_STORED_ENTRIES", 9)
    players, executor = pool(4), Remote()
    before, after = (payoff_table(GAME, players, 200, executor=one) for one in (None, executor))
    assert sum(len(block.pairs) for block in executor.tasks) == 4
    np.testing.assert_array_equal(after.mean[:3, :3], before.mean[:3, :3])


def test_blocks_give_the_same_results_anywhere_and_in_any_order(monkeypatch):
    monkeypatch.setattr(payoffs, "_GAMES_IN_A_BLOCK", 1000)
    executor = Remote()
    assert_same(
        payoff_table(GAME, pool(4), 200, executor=executor), payoff_table(GAME, pool(4), 200)
    )
    assert len(executor.tasks) == 2


def test_the_solution_goes_straight_into_the_spec():
    game = RPS
    players = pool_of(game, {name: playing(*np.eye(3)[i % 3]) for i, name in enumerate("rpsR")})
    table = payoff_table(game, players, episodes=2)
    assert table.mean[1].tolist() == [1, 0, -1, 1]
    players.spec.update_prob_list(table.by_id(solve(table, "max_entropy_nash"))[0])
    assert players.mixture == pytest.approx({"r": 1 / 6, "p": 1 / 3, "s": 1 / 3, "R": 1 / 6})


def test_played_poker_agrees_with_its_tree():
    game = KUHN
    players = pool_of(game, {"random": RandomPolicy(), "bold": playing(0.2, 0.8)})
    table, exact = payoff_table(game, players, 10_000), payoff_table(game, players, exact=True)
    assert abs(table.mean - exact.mean)[0, 1] < 4 * table.standard_error[0, 1] < exact.mean[1, 0]
    np.testing.assert_array_equal(table.mean, -table.mean.T)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"mean": "AAAA"}, "damaged 'mean'"),
        ({"score": base64.b64encode(np.full(4, np.nan).tobytes()).decode()}, "NaN"),
        ({"rows": {}}, "'ids'"),
        ({"sides": ["one"]}, "two sides"),
    ],
)
def test_a_damaged_table_is_named(change, message):
    players = pool(2)
    payoff_table(GAME, players, exact=True)
    players.attachments["payoff_table"].update(change)
    with pytest.raises(zb.ZooBridgeError, match=message):
        payoff_table(GAME, players)


@pytest.mark.parametrize(
    "options", [{"episodes": 0}, {"episodes": 10**9}, {"seed": -1}, {"teams": [GAME.agents]}]
)
def test_bad_arguments_leave_the_pool_alone(options):
    players = pool(2)
    with pytest.raises(zb.ZooBridgeError):
        payoff_table(GAME, players, **options)
    assert not players.attachments


@pytest.mark.parametrize("exact", [False, True])
def test_a_game_that_pays_nan_makes_no_table(exact):
    game = Lottery(2, pays=(1, np.nan))
    players = pool_of(game, {"random": RandomPolicy()})
    with pytest.raises(zb.ZooBridgeError, match="Lottery gave NaN or infinity as reward"):
        payoff_table(game, players, 2, exact=exact)
    assert players.attachments == {}


def test_scores_follow_the_games_own_win_flag():
    game = Lottery(2, flag=True)  # `a` always earns more, but wins as often as it loses
    table = payoff_table(game, dict.fromkeys("ab", RandomPolicy()), 1000)
    assert table.mean > table.column_mean
    assert table.score == pytest.approx(0.5, abs=0.05)


def test_each_side_has_its_own_standard_errors():
    game = zb.make("zoo/matrix", payoffs=PAYOFFS * [1, 10])
    players = pool(15).for_game(game)
    table = payoff_table(game, {"player_0": players, "player_1": players}, episodes=200)
    z = (table.column_mean - 10 * BOTH[1, :15, :15]) / table.column_standard_error
    assert 0.75 < z.std() < 1.25

    stored = players.attachments["payoff_table"]
    del stored["column_standard_error"]  # as the first release wrote it
    for _ in range(2):
        again = payoff_table(game, {"player_0": players, "player_1": players}, episodes=200)
        assert np.isnan(again.column_standard_error).all()
        np.testing.assert_array_equal(again.standard_error, table.standard_error)


@pytest.mark.parametrize(
    ("paid", "winners", "cooperative"),
    [
        ([[(1, -1), (0, 0)], [(-2, 2), (1, -1)]], True, False),
        ([[(1, 0), (0, 1)], [(1, 0), (0, 1)]], True, False),  # a constant sum
        ([[(3, 3), (0, 5)], [(5, 0), (1, 1)]], False, False),
        ([[(2, 2), (0, 0)], [(0, 0), (1, 1)]], False, True),
        ([[(0, 0)] * 2] * 2, False, False),
        ([[(1, 0)] * 2] * 2, False, False),
    ],
)
def test_a_game_and_its_table_agree_on_whether_there_are_winners(paid, winners, cooperative):
    game = zb.make("zoo/matrix", payoffs=paid)
    players = pool_of(game, {"first": playing(1, 0), "second": playing(0, 1)})
    for pools in (players, dict.fromkeys(game.teams, players)):
        table = payoff_table(game, pools, exact=True)
        assert (table.has_winners, table.cooperative) == (winners, cooperative)
    assert has_winners(game) == winners


def test_a_win_flag_makes_winners_of_rivals_and_not_of_teammates():
    players, teams = dict.fromkeys("ab", RandomPolicy()), [["a"], ["b"]]
    rivals, teammates = (
        payoff_table(Lottery(sides, flag=True), players, 8, teams=teams) for sides in (2, 1)
    )
    assert (rivals.has_winners, rivals.zero_sum, rivals.cooperative) == (True, False, False)
    assert (teammates.has_winners, teammates.cooperative) == (False, True)
    assert (has_winners(Lottery(1, flag=True)), has_winners(Lottery(1))) == (True, False)
