"""The self-play examples at a small size, and what they learn."""

import itertools
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from zoo_bridge.selfplay import Population

SEEDS = (0, 100_000, 200_000)


def example(name, *arguments):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    return runpy.run_path(str(path))["main"](list(map(str, arguments)))


@pytest.mark.sweep
def test_self_play(tmp_path):
    small = ("--steps", 512, "--copies", 8, "--episodes", 10)
    results = example("self_play", *small, "--save-to", tmp_path)
    assert list(results) == ["random", "snapshot_128"]
    pool = Population.load(tmp_path, "pgx/tic_tac_toe")
    assert pool.ids == ("random", *(f"snapshot_{128 * k}" for k in range(1, 5)))
    assert pool.mixture["random"] == pytest.approx(0.5)
    for name, result in results.items():
        assert {seat: part.episodes for seat, part in result.by_seat.items()} == {
            "player_0": 5,
            "player_1": 5,
        }
        np.testing.assert_array_equal(result.outcomes, result.returns, name)


@pytest.mark.sweep
def test_a_tree_search_hardly_loses_to_random_play():
    result = example("search_opponent", "--episodes", 50)
    assert result.win_rate < 0.05 < 0.75 < result.loss_rate


@pytest.mark.sweep
def test_predator_prey(capsys):
    catches = example(
        "predator_prey", "--rounds", 2, "--steps", 150, "--slots", 6, "--episodes", 500
    )
    assert list(catches) == list(itertools.product(["random", "snapshot_300"], repeat=2))
    assert catches["random", "random"] == pytest.approx(0.17, abs=0.06)
    printed = capsys.readouterr().out
    assert len(re.findall(r"Round \d: \w+ won \d+%", printed)) == 4
    assert re.findall(r"in (\S+) of games", printed) == [f"{p:.1%}" for p in catches.values()]


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_tic_tac_toe_seldom_loses_to_random_play(seed):
    assert example("self_play", "--seed", seed)["random"].loss_interval[1] <= 0.01


@pytest.mark.learning
@pytest.mark.parametrize("seed", SEEDS)
def test_connect_four_beats_random_play_and_its_early_self(seed):
    random, early = example("self_play", "--game", "pgx/connect_four", "--seed", seed).values()
    assert random.win_interval[0] >= 0.97
    assert early.win_interval[0] >= 0.7


@pytest.mark.learning
def test_predators_and_prey_both_improve(capsys):
    untrained, _, hunting, both = example("predator_prey", "--seed", 1).values()
    printed = capsys.readouterr().out
    print(printed)
    assert hunting > untrained + 0.2
    assert both < hunting - 0.1
    # Random predators seldom touch any prey, so against them the gain is in staying in the arena.
    wandering, fleeing, hunted, escaping = map(float, re.findall(r"return is (\S+)", printed))
    assert fleeing > wandering + 5
    assert escaping > hunted + 20
