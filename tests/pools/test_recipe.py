"""A pool knows how its game was built."""

import numpy as np
import pgx
import pytest

import zoo_bridge as zb
from tests.selfplay.bids import Bids, pool_of
from zoo_bridge import wrappers
from zoo_bridge.league import League, nash_conv, psro
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import GameRecipe, Population
from zoo_bridge.storage.signature import fingerprint

PAYOFFS = np.array([[0, -1, 5.5], [1, 0, -1], [-5.5, 1, 0]])
GAME = zb.make("zoo/matrix", payoffs=PAYOFFS)


def reloaded(game, folder):
    pool_of(game, random=RandomPolicy()).save(folder)
    return Population.load(folder)


def test_a_saved_pool_is_scored_on_its_own_game(tmp_path):
    pool = reloaded(GAME, tmp_path / "pool")
    assert nash_conv(pool.recipe.env, pool) == pytest.approx(3)  # twice (5.5 - 1) / 3
    with pytest.raises(zb.ZooBridgeError, match=r"5.5.* differs: it has the options {}"):
        Population.load(tmp_path / "pool", "zoo/matrix")
    with pytest.raises(zb.ZooBridgeError, match="was made for"):
        nash_conv("zoo/matrix", pool)
    with pytest.raises(zb.ZooBridgeError, match="different pool"):
        Population("zoo/matrix").save(tmp_path / "pool")
    psro(GAME, 0, folder=tmp_path / "league")
    assert League.load(tmp_path / "league").recipe == pool.recipe


@pytest.mark.parametrize(
    "wrap",
    [
        lambda game: wrappers.FrameStack(wrappers.NormalizeObservation(game, 0, 2), 3),
        lambda game: wrappers.TimeLimit(wrappers.ActionRepeat(wrappers.AddIDToObs(game, 5), 2), 1),
        lambda game: wrappers.VecEnv(wrappers.PadSpaces(wrappers.AutoReset(game))),
    ],
)
def test_the_recipe_builds_the_same_program(wrap, tmp_path):
    game = wrap(zb.make("zoo/matrix", rounds=5, max_cycles=3))
    assert fingerprint(reloaded(game, tmp_path).recipe.env) == fingerprint(game)


class TimeLimit(zb.Wrapper):
    """A user's own, under one of our names."""


@pytest.mark.parametrize(
    ("game", "words"),
    [(TimeLimit(GAME), "the wrapper TimeLimit"), (GAME.with_params(-PAYOFFS), "with_params")],
)
def test_what_a_file_cannot_hold_is_not_left_out_in_silence(game, words, tmp_path):
    recipe = reloaded(game, tmp_path).recipe
    with pytest.raises(zb.ZooBridgeError, match=words):
        _ = recipe.env


@pytest.mark.parametrize(
    ("make", "another", "words"),
    [
        (Bids, lambda: Bids(steps=5), "Bids.steps is 5, not 4"),
        (Bids, lambda: Bids(players=3), "agents or their spaces"),
        (Bids, lambda: GAME, "it is zoo/matrix"),
        (Bids, lambda: TimeLimit(Bids()), "Bids in TimeLimit, not Bids"),
        (lambda: wrappers.TimeLimit(Bids(), 3), lambda: wrappers.TimeLimit(Bids(), 2), "wrappers"),
        (lambda: GAME.with_params(-PAYOFFS), lambda: GAME.with_params(2 * PAYOFFS), "payoffs"),
        (lambda: zb.wrap(pgx.make("kuhn_poker")), lambda: pgx.make("tic_tac_toe"), "not KuhnPoker"),
    ],
)
def test_a_game_that_needs_code_is_recognised_when_it_is_given(make, another, words, tmp_path):
    game = wrappers.FrameStack(make(), 2)
    Population(game).save(tmp_path)
    recipe = Population.load(tmp_path).recipe
    assert recipe.needs_game
    assert GameRecipe.of(recipe.given(make()).env) == GameRecipe.of(game) == recipe
    assert GameRecipe.of(recipe.given(game).env) == recipe  # and not in its wrappers twice
    with pytest.raises(zb.ZooBridgeError, match=f"another game: .*{words}"):
        recipe.given(another())
