"""`evaluate` against values that can be worked out by hand."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import binomtest

import zoo_bridge as zb
from tests.selfplay.bids import STALL, WIN, Bids, constant, counter, gambler, pool_of
from tests.selfplay.lottery import Lottery
from tests.support.compiles import counting_compiles
from zoo_bridge import wrappers
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import JaxPolicy, NormalizedPolicy, RandomPolicy
from zoo_bridge.selfplay import Evaluation, OpponentWrapper, evaluate

GAME = Bids(steps=4)
ECHO = JaxPolicy(lambda _, observation, mask, key: observation[0])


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
    runs = [evaluate(game, gambler(0.3), constant(1), 10_000, seed=seed) for seed in (0, 7, 7)]
    assert (runs[0].returns != runs[1].returns).any()
    np.testing.assert_array_equal(runs[1].returns, runs[2].returns)
    returns, outcomes, lengths = (
        np.concatenate([getattr(run, name) for run in runs[:2]]).reshape(100, 200)
        for name in ("returns", "outcomes", "lengths")
    )
    results = [
        Evaluation(*rows, None, None) for rows in zip(returns, outcomes, lengths, strict=True)
    ]
    assert set(lengths.flat) == {1, 10}
    assert binomtest(int((lengths == 1).sum()), 20_000, 0.3).pvalue > 0.001
    for name, truth in (("win_interval", 0.3), ("return_interval", 0.3 * 99)):
        intervals = [getattr(result, name) for result in results]
        covered = sum(low < truth < high for low, high in intervals)
        assert 87 <= covered < 100


def test_the_intervals_are_wilsons_and_students():
    outcomes = np.array([1.0] * 8 + [0, -1])
    result = Evaluation(outcomes, outcomes, *np.zeros((3, 10)))
    assert result.win_interval == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert result.loss_interval == pytest.approx((0.0179, 0.4042), abs=1e-4)
    reach = 2.262157 * (outcomes.var(ddof=1) / 10 + 3 * (1.7 / 10) ** 2) ** 0.5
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
    assert (result.mean_return, result.episodes, result.has_outcomes) == (7.5, 3, False)
    assert np.isnan([result.draw_rate, result.score, *result.win_interval]).all()
    # Three equal returns do not show that the game has no others.
    assert repr(result) == "<Evaluation of 3 episodes: return 7.500 (-29.762 to 44.762)>"
    judged = evaluate(stack, RandomPolicy(), episodes=3, outcome=lambda r, seat: r[seat] - 7)
    assert judged.outcomes.tolist() == [0.5] * 3


def test_partners_who_share_their_reward_do_not_draw():
    apart = [[agent] for agent in Lottery.agents]
    result = evaluate(Lottery(1, pays=(2, 2)), constant(0), constant(0), 8, teams=apart)
    assert (result.mean_return, result.has_outcomes) == (2, False)
    assert evaluate(Lottery(1), constant(0), constant(0), 8, teams=apart).win_rate == 0.5


def test_a_games_own_win_flag_is_the_outcome_whatever_it_pays():
    # The first agent always earns more. The first card in three wins for it, the second for b.
    game = Lottery(2, flag=True)
    result = evaluate(game, constant(0), constant(0), 64, learner="a")
    cards = result.returns
    np.testing.assert_array_equal(result.outcomes, np.select([cards < 2, cards < 3], [1, -1], 0))
    assert set(result.outcomes) == {-1, 0, 1}
    together = evaluate(Lottery(1, flag=True), constant(0), episodes=64)
    np.testing.assert_array_equal(together.outcomes, np.where(together.returns < 1, 1, -1))
    assert 0 < together.win_rate < 1

    venv = zb.to_sb3(
        OpponentWrapper(game, pool_of(game, idle=constant(0)), learner="a"), 16, seed=0
    )
    venv.reset()
    _, cards, _, infos = venv.step(np.zeros(16, int))
    assert [info["outcome"] for info in infos] == list(
        np.select([cards < 2, cards < 3], [1, -1], 0)
    )


def test_evaluation_does_not_replay_the_episodes_of_training():
    game = Lottery(1, flag=True, pays=(1, 1))
    venv = zb.to_vector(game, num_envs=2, autoreset_mode="SameStep")
    venv.reset(seed=0)
    trained_on = np.array([venv.step(np.zeros(4, int))[1] for _ in range(16)])
    scored_on = evaluate(game, constant(0), episodes=64, seed=0).returns
    assert len(set(scored_on)) == 64
    assert not set(scored_on) & set(trained_on.ravel().tolist())


@pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")
def test_only_the_episodes_asked_for_are_played_and_a_second_call_compiles_nothing():
    asked = []

    def rock(observation):
        asked.append(observation)
        return 0

    evaluate("zoo/rock_paper_scissors", rock, RandomPolicy(), 3)
    assert len(asked) == 3
    with counting_compiles() as compiles:
        evaluate("zoo/rock_paper_scissors", rock, RandomPolicy(), 4e0)
    assert (len(asked), compiles.names) == (7, [])


def test_an_id_is_compiled_once():
    evaluate("gymnax/CartPole-v1", RandomPolicy(), episodes=1)
    with counting_compiles() as compiles:
        assert evaluate("gymnax/CartPole-v1", RandomPolicy(), episodes=1, seed=1).mean_return > 5
    assert compiles.names == []


@pytest.mark.parametrize(
    ("game", "rule", "words"),
    [
        (Lottery(2, pays=(1, np.nan)), {}, "Lottery gave NaN or infinity as reward in"),
        (Lottery(2, shows=np.nan), {}, "Lottery gave NaN or infinity as observation in"),
        (Lottery(2), {"outcome": lambda returns, seat: jnp.log(-returns[0])}, "outcome= gave NaN"),
    ],
)
def test_a_game_without_a_result_is_an_error_that_blames_no_player(game, rule, words):
    pool = pool_of(game, echo=ECHO)
    with pytest.raises(zb.ZooBridgeError, match=words):
        evaluate(game, ECHO, pool, 2, learner="a", **rule)
    venv = zb.to_sb3(OpponentWrapper(game, pool, learner="a", **rule), 2)
    with pytest.raises(zb.ZooBridgeError, match=words):
        venv.reset(), venv.step(np.zeros(2, int))


def test_a_bad_player_is_named_and_new_weights_compile_nothing():
    assert evaluate(GAME, constant(2), constant(WIN), 8).loss_rate == 1
    with counting_compiles() as compiles:
        with pytest.raises(OpponentError, match="'broken' gave NaN or an action outside"):
            evaluate(GAME, constant(2), pool_of(GAME, broken=constant(99)), 8)
        with pytest.raises(
            OpponentError, match=r"^In Bids, the evaluated policy gave NaN.* its code\.$"
        ):
            evaluate(GAME, constant(99), constant(2), 8)
        with pytest.raises(OpponentError, match=r"'stalling'.* not over after 50 steps"):
            evaluate(GAME, constant(2), pool_of(GAME, stalling=constant(STALL)), 8, max_steps=50)
    assert compiles.names == []


NORMALIZED = NormalizedPolicy(constant(1), Normalizer(jnp.zeros(4), jnp.ones(4), 5.0, 1e-8))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"episodes": 0}, "episodes"),
        ({"episodes": 1e10}, "episodes"),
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
