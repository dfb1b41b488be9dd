"""Each matchmaker's rule, and what holds for all of them."""

import json
from collections import Counter
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import softmax

from zoo_bridge import ZooBridgeError
from zoo_bridge.policies import BanditPolicyType
from zoo_bridge.selfplay import matchmaking as mm

WIN_RATES = {"a": 0.9, "b": 0.2, "c": 0.5}
CLOSE_RATES = {"a": 0.7, "b": 0.4, "c": 0.5}


def spec_of(ids, **meta_data):
    """All that a matchmaker reads of a StrategySpec."""
    return SimpleNamespace(policy_ids=tuple(ids), meta_data=meta_data)


def play(matchmaker, win_rates, games=20):
    """Record `games` games against each opponent, each scored at its win rate."""
    matchmaker.mixture(spec_of(win_rates))
    for name, win_rate in win_rates.items():
        matchmaker.record([name] * games, [win_rate] * games)
    return matchmaker


def shares(matchmaker, ids="abc", **meta_data):
    return np.array(list(matchmaker.mixture(spec_of(ids, **meta_data)).values()))


def report(matchmaker, ids="abc"):
    return matchmaker.choose(spec_of(ids), np.random.default_rng(0))[1]


def test_rules_that_ignore_results():
    assert shares(mm.Fixed(), prob_list=[0.25, 0.75, 0]).tolist() == [0.25, 0.75, 0]
    assert shares(mm.Fixed()) == pytest.approx([1 / 3] * 3)
    assert shares(mm.Uniform(), prob_list=[1, 0, 0]) == pytest.approx([1 / 3] * 3)
    assert shares(mm.Window(), "abcdefghijkl") == pytest.approx([0, 0, *[0.05] * 9, 0.55])
    assert shares(mm.Window(), "ab") == pytest.approx([0.25, 0.75])


@pytest.mark.parametrize(
    ("name", "weights"),
    [("pfsp_hard", [0.01, 0.64, 0.25, 0.25]), ("pfsp_even", [0.09, 0.16, 0.25, 0.25])],
)
def test_pfsp(name, weights):
    assert shares(play(mm.make_matchmaker(name), WIN_RATES), "abcd") == pytest.approx(
        np.array(weights) / sum(weights)
    )
    assert shares(play(mm.make_matchmaker(name), {"a": 1, "b": 1}), "ab").tolist() == [0.5, 0.5]


def test_quality_falls_with_wins_and_a_newcomer_starts_at_the_top():
    matchmaker = mm.Quality()
    shares(matchmaker, "ab")
    matchmaker.record(["a"] * 30 + ["b"] * 12, [1] * 40 + [0.5, 0])
    first = shares(matchmaker)
    assert first == pytest.approx(softmax([-0.3, -0.1, -0.1]))
    matchmaker.record(["a"], [1])
    assert shares(matchmaker) == pytest.approx(softmax([-0.3 - 0.01 / (3 * first[0]), -0.1, -0.1]))


def test_win_rates_decay_with_each_game():
    scores = np.random.default_rng(0).choice([0, 0.5, 1], 300)
    matchmaker = mm.Uniform()
    matchmaker.record(["a", "b"] * 150, scores)
    expected = np.average(scores[::2], weights=0.99 ** np.arange(150)[::-1])
    assert matchmaker.win_rate("a") == pytest.approx(expected)


def test_the_rating_climbs_a_ladder_of_snapshots():
    matchmaker, rung = mm.Uniform(), 400 * np.log10(3)
    assert matchmaker.rating == 0
    for count in (1, 2, 3):
        shares(matchmaker, "abc"[:count])
        matchmaker.record(["abc"[count - 1]] * 8000, [0.75] * 8000)
        assert matchmaker.rating == pytest.approx(count * rung, abs=2)
    shares(matchmaker, "d")
    matchmaker.record(["a"] * 100, [1] * 100)
    assert matchmaker.rating == pytest.approx(3 * rung, abs=2)


def test_a_renewed_opponent_has_the_learners_rating():
    matchmaker = play(mm.Uniform(), {"latest": 0.75}, 1000)
    reached = matchmaker.rating
    matchmaker.renew("latest")
    matchmaker.record(["latest"] * 1000, [0.5] * 1000)
    assert matchmaker.rating == pytest.approx(reached)


def test_bandit_formulas():
    losses = report(play(mm.UCB(), WIN_RATES, 500)).predicted_rewards_mean
    assert losses == pytest.approx([0.1, 0.8, 0.5], abs=0.02)

    def after_play(matchmaker):
        return shares(play(matchmaker, WIN_RATES, 500))

    assert after_play(mm.EpsilonGreedy(0.3)) == pytest.approx([0.1, 0.8, 0.1])
    assert after_play(mm.Boltzmann(0.5)) == pytest.approx(softmax(losses / 0.5), abs=1e-6)
    a, _, c = 1 / (3 + 10 * (losses[1] - losses))
    assert after_play(mm.Falcon(10)) == pytest.approx([a, 1 - a - c, c], abs=1e-6)
    assert after_play(mm.UCB()).tolist() == [0, 1, 0]
    assert shares(play(mm.UCB(), WIN_RATES, 500), "abcde").tolist() == [0, 0, 0, 0.5, 0.5]


def test_thompsons_distribution_is_the_integral():
    mean, deviation = np.array([0.5, 0.52, 0.521, 0.3]), np.array([0.3, 0.001, 0.002, 0.1])

    def chance(arm):
        def others_lower(z):
            below = stats.norm.cdf(mean[arm] + deviation[arm] * z, mean, deviation)
            return stats.norm.pdf(z) * np.delete(below, arm).prod()

        bends = np.clip((np.array([0.51, 0.52, 0.53]) - mean[arm]) / deviation[arm], -8, 8)
        return integrate.quad(others_lower, -9, 9, points=bends)[0]

    expected = [chance(arm) for arm in range(4)]
    assert mm.chance_of_highest(mean, deviation) == pytest.approx(expected, abs=1e-7)


def test_bandits_report_what_they_maximised():
    rng, spec = np.random.default_rng(0), spec_of("abc")
    for matchmaker, field in [
        (mm.UCB(), "predicted_rewards_optimistic"),
        (mm.Thompson(5), "predicted_rewards_sampled"),
    ]:
        play(matchmaker, WIN_RATES)
        for _ in range(20):
            chosen, info = matchmaker.choose(spec, rng)
            assert chosen == "abc"[getattr(info, field).argmax()]
    for matchmaker, kind in [
        (mm.EpsilonGreedy(0), BanditPolicyType.GREEDY),
        (mm.EpsilonGreedy(1), BanditPolicyType.UNIFORM),
        (mm.Boltzmann(), BanditPolicyType.BOLTZMANN),
        (mm.Falcon(), BanditPolicyType.FALCON),
    ]:
        assert report(matchmaker).bandit_policy_type.tolist() == [kind]


def test_epsilon_greedy_reports_exploring_as_often_as_it_explores():
    matchmaker, rng = play(mm.EpsilonGreedy(0.3), WIN_RATES), np.random.default_rng(0)
    choices = [matchmaker.choose(spec_of("abc"), rng) for _ in range(600)]
    explored = [id for id, info in choices if info.bandit_policy_type == BanditPolicyType.UNIFORM]
    counts = [*map(explored.count, "abc"), len(choices) - len(explored)]
    assert stats.chisquare(counts, [60, 60, 60, 420]).pvalue > 0.001


def test_the_linear_model_informs_a_newcomers_estimate():
    # The loss falls with age along a line that reaches 0.8 at the newcomer.
    win_rates = {name: 0.2 + 0.3 * np.log1p(8 - index) for index, name in enumerate("abcdefgh")}
    plain, linear = (
        report(play(mm.UCB(linear=linear), win_rates, 200), "abcdefghi") for linear in (False, True)
    )
    assert plain.predicted_rewards_mean[-1] == 0.5
    assert linear.predicted_rewards_mean[-1] == pytest.approx(0.8, abs=0.12)
    assert linear.chosen_arm_features[0] == 0


def test_bad_settings_are_refused():
    for build in (
        lambda: mm.make_matchmaker("pfsp"),
        lambda: mm.make_matchmaker(mm.UCB),
        lambda: mm.PFSP("soft"),
        lambda: mm.Window(size=0),
        lambda: mm.EpsilonGreedy(1.5),
        lambda: mm.Boltzmann(0),
        lambda: mm.Uniform(decay=float("nan")),
    ):
        with pytest.raises(ZooBridgeError):
            build()


@pytest.fixture(params=mm.MATCHMAKERS)
def name(request):
    return request.param


def test_the_mixture_is_a_distribution_while_ids_come_and_go(name):
    matchmaker, rng = mm.make_matchmaker(name), np.random.default_rng(0)
    for newest in range(1, 40):
        ids = [f"p{index}" for index in range(max(0, newest - 6), newest)]
        mixture = matchmaker.mixture(spec_of(ids))
        assert list(mixture) == ids
        assert min(mixture.values()) >= 0
        assert sum(mixture.values()) == pytest.approx(1, abs=1e-12)
        matchmaker.record(rng.choice([*ids, "p0"], 50), rng.choice([0, 0.5, 1], 50))
    assert matchmaker.win_rate("p0") == 0.5


def test_choices_follow_the_mixture_and_report_their_probability(name):
    matchmaker, spec = play(mm.make_matchmaker(name), CLOSE_RATES), spec_of("abcd")
    mixture, rng, counts = matchmaker.mixture(spec), np.random.default_rng(0), Counter()
    draws = 600
    for _ in range(draws):
        chosen, info = matchmaker.choose(spec, rng)
        assert np.exp(info.log_probability) == pytest.approx(mixture[chosen])
        counts[chosen] += 1
    for opponent, p in mixture.items():
        assert abs(counts[opponent] / draws - p) <= 4 * np.sqrt(p * (1 - p) / draws)


def test_both_kinds_of_key_give_the_same_choices(name):
    matchmaker, spec = mm.make_matchmaker(name), spec_of("abcd")
    typed, raw = (
        [matchmaker.choose(spec, make_key(seed))[0] for seed in range(8)]
        for make_key in (jax.random.key, jax.random.PRNGKey)
    )
    assert typed == raw


def test_a_restored_matchmaker_goes_on_alike(name):
    original, restored = play(mm.make_matchmaker(name), CLOSE_RATES), mm.make_matchmaker(name)
    original.mixture(spec_of("bc"))
    restored.set_state(json.loads(json.dumps(original.get_state(), sort_keys=True)))
    for matchmaker in (original, restored):
        matchmaker.record(["a", "b", "c"], [1, 1, 0])
    assert restored.mixture(spec_of("bcd")) == original.mixture(spec_of("bcd"))
    assert restored.rating == original.rating


def test_refused_input_changes_nothing(name):
    matchmaker = play(mm.make_matchmaker(name), CLOSE_RATES)
    before = matchmaker.get_state()
    impossible = json.loads(json.dumps(before))
    impossible["results"]["records"][1][1]["score"] = 1e6
    for refused in (
        lambda: matchmaker.record(["a", "b"], [1]),
        lambda: matchmaker.record(["a", "b"], [1, -1]),
        lambda: matchmaker.record(["a", "b"], [1, np.nan]),
        lambda: matchmaker.record(["a"], ["won"]),
        lambda: matchmaker.mixture(spec_of([])),
        lambda: matchmaker.choose(spec_of("a"), 0),
        lambda: matchmaker.set_state({"results": {}}),
        lambda: matchmaker.set_state(impossible),
    ):
        with pytest.raises(ZooBridgeError):
            refused()
        assert matchmaker.get_state() == before


def test_a_growing_pool_seldom_compiles(name, caplog):
    matchmaker = mm.make_matchmaker(name)
    with jax.log_compiles():
        for size in range(1, 65):
            matchmaker.mixture(spec_of(map(str, range(size))))
    assert sum(record.message.startswith("Compiling") for record in caplog.records) <= 3
