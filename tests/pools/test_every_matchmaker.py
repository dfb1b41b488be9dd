"""What holds for each line of the table."""

import json
from collections import Counter

import jax
import numpy as np
import pytest

from tests.pools.specs import play, spec_of
from zoo_bridge.core import ZooBridgeError
from zoo_bridge.selfplay.matchmaking import MATCHMAKERS, make_matchmaker

WIN_RATES = {"a": 0.7, "b": 0.4, "c": 0.5}


@pytest.fixture(params=MATCHMAKERS)
def name(request):
    return request.param


def test_the_mixture_is_a_distribution_while_ids_come_and_go(name):
    matchmaker, rng = make_matchmaker(name), np.random.default_rng(0)
    for newest in range(1, 40):
        ids = [f"p{index}" for index in range(max(0, newest - 6), newest)]
        mixture = matchmaker.mixture(spec_of(ids))
        assert list(mixture) == ids
        assert min(mixture.values()) >= 0
        assert sum(mixture.values()) == pytest.approx(1, abs=1e-12)
        matchmaker.record(rng.choice([*ids, "p0"], 50), rng.choice([0, 0.5, 1], 50))
    assert matchmaker.win_rate("p0") == 0.5


def test_choices_follow_the_mixture_and_report_their_probability(name):
    matchmaker, spec = play(make_matchmaker(name), WIN_RATES), spec_of("abcd")
    mixture, rng, counts = matchmaker.mixture(spec), np.random.default_rng(0), Counter()
    draws = 600
    for _ in range(draws):
        chosen, info = matchmaker.choose(spec, rng)
        assert np.exp(info.log_probability) == pytest.approx(mixture[chosen])
        counts[chosen] += 1
    for opponent, p in mixture.items():
        assert abs(counts[opponent] / draws - p) <= 4 * np.sqrt(p * (1 - p) / draws)


def test_both_kinds_of_key_give_the_same_choices(name):
    matchmaker, spec = make_matchmaker(name), spec_of("abcd")
    typed, raw = (
        [matchmaker.choose(spec, make_key(seed))[0] for seed in range(8)]
        for make_key in (jax.random.key, jax.random.PRNGKey)
    )
    assert typed == raw


def test_a_restored_matchmaker_goes_on_alike(name):
    original, restored = play(make_matchmaker(name), WIN_RATES), make_matchmaker(name)
    original.mixture(spec_of("bc"))
    restored.set_state(json.loads(json.dumps(original.get_state(), sort_keys=True)))
    for matchmaker in (original, restored):
        matchmaker.record(["a", "b", "c"], [1, 1, 0])
    assert restored.mixture(spec_of("bcd")) == original.mixture(spec_of("bcd"))
    assert restored.rating == original.rating


def test_refused_input_changes_nothing(name):
    matchmaker = play(make_matchmaker(name), WIN_RATES)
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
    matchmaker = make_matchmaker(name)
    with jax.log_compiles():
        for size in range(1, 65):
            matchmaker.mixture(spec_of(map(str, range(size))))
    assert sum(record.message.startswith("Compiling") for record in caplog.records) <= 3
