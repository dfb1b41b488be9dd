"""Who is drawn, what the learner sees and is paid, and how games begin and end."""

from collections import Counter

import jax
import numpy as np
import pytest
from scipy.stats import binomtest, chi2_contingency, chisquare

import zoo_bridge as zb
from tests.selfplay.bids import (
    QUIT,
    STALL,
    WIN,
    Bids,
    constant,
    counter,
    gambler,
    pool_of,
    reactive,
    refill,
)
from tests.selfplay.episodes import Recorder, assert_replays
from tests.support.compiles import counting_compiles
from zoo_bridge import wrappers
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.policies import JaxPolicy, RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population

GAME = Bids(steps=6)
COPIES = 48


@pytest.fixture(scope="module")
def compiled():
    pool = pool_of(GAME, a=constant(1), b=reactive(0), c=counter(0), d=gambler(0))
    recorder = Recorder(OpponentWrapper(GAME, pool, max_opponent_moves=20), COPIES)
    recorder.play(1)
    return pool, recorder


@pytest.fixture
def against(compiled):
    """Starts games against just these policies, in one compiled environment for all tests."""
    pool, recorder = compiled

    def start(**policies):
        refill(pool, **policies)
        recorder.venv.pin()
        recorder.reset(0)
        return pool, recorder

    return start


def test_episodes_are_those_of_the_plain_game(against):
    pool, recorder = against(a=constant(7), b=reactive(1), c=reactive(2), d=counter(3, 2))
    episodes = recorder.play(6)
    assert len({(episode.opponent, episode.seat) for episode in episodes}) == 8
    for episode in episodes:
        assert_replays(GAME, episode, [pool[episode.opponent]])


def test_opponents_and_seats_are_drawn_independently_at_the_specs_probabilities(against):
    pool, recorder = against(**{str(bid): constant(bid) for bid in range(6)})
    chances = {"1": 0.1, "2": 0.3, "4": 0.6}  # the first, the last and one between never play
    pool.spec.update_prob_list(chances)
    recorder.reset(0)
    episodes = recorder.play(240)
    for episode in episodes:
        assert episode.opposing_moves == [int(episode.opponent)] * 3
    counts = Counter((episode.opponent, episode.seat) for episode in episodes)
    cells = [(name, seat) for name in chances for seat in (0, 1)]
    assert counts.keys() == set(cells)
    expected = [len(episodes) * chances[name] / 2 for name, _ in cells]
    assert chisquare([counts[cell] for cell in cells], expected).pvalue > 0.001
    met = np.array([episode.opponent for episode in episodes]).reshape(-1, COPIES)
    for left, right in ((met[:-1], met[1:]), (met[:, :-1], met[:, 1:])):
        table = [[np.sum((left == a) & (right == b)) for b in chances] for a in chances]
        assert chi2_contingency(table).pvalue > 0.001


def test_a_new_mixture_and_a_new_policy_count_from_the_next_episode_without_a_compile(against):
    pool, recorder = against(old=constant(1))
    newcomer = constant(9)
    recorder.play(1)
    with counting_compiles() as compiles:
        pool.add("new", newcomer)
        pool.spec.update_prob_list({"new": 1})
        running, following = recorder.play(2), recorder.play(3)
    assert compiles.names == []
    assert {(e.opponent, *e.opposing_moves) for e in running} == {("old", 1, 1, 1)}
    assert {(e.opponent, *e.opposing_moves) for e in following} == {("new", 9, 9, 9)}


@pytest.mark.parametrize("change", ["remove", "replace"])
def test_running_games_finish_against_an_opponent_that_has_left(against, change):
    pool, recorder = against(old=counter(1))
    recorder.play(1)
    if change == "remove":
        pool.add("other", counter(7))
        pool.remove("old")
    else:
        pool.add("old", counter(7), replace=True)
    recorder.play(1)
    pool.add("unplayed", counter(0))  # would take the old one's slot, were it free
    pool.spec.update_prob_list({pool.ids[0]: 1})
    assert {(e.opponent, *e.opposing_moves) for e in recorder.play(1)} == {("old", 1, 2, 3)}
    assert {(e.opponent, *e.opposing_moves) for e in recorder.play(3)} == {(pool.ids[0], 7, 8, 9)}


def test_a_game_lost_on_the_opponents_move_pays_the_loss(against):
    pool, recorder = against(plain=constant(1))
    pool.add("winner", constant(WIN))
    recorder.venv.pin("winner", "player_0")
    recorder.reset(0)
    episodes = recorder.play(1, move=2)
    assert len(episodes) == COPIES
    assert {(*e.rewards, e.info["outcome"], *e.info["raw_returns"]) for e in episodes} == {
        (-98, -1, -98, 98)
    }


def test_a_game_is_played_to_its_end_when_the_learner_is_out_first(against):
    pool, recorder = against(a=counter(2))
    episodes = recorder.play(1, move=QUIT)
    assert len(episodes) == COPIES
    for episode in episodes:
        assert episode.opposing_moves == [2, 3, 4, 5, 6]
        assert_replays(GAME, episode, [pool["a"]])


def test_a_game_that_ends_on_the_opening_move_is_counted_and_dealt_again(against):
    _, recorder = against(rash=gambler(0.6), calm=gambler(0))
    episodes = recorder.play(90, move=1)
    assert min(len(episode.actions) for episode in episodes) == 1
    first = [e for e in episodes if (e.opponent, e.seat) == ("rash", 1)]
    assert all(len(e.actions) == 3 and e.rewards == [-1, 0, 1] for e in first)
    losses, draws, wins = sum(episode.info["redealt"] for episode in first)
    assert draws == wins == 0
    assert binomtest(losses, losses + len(first), 0.6).pvalue > 0.001
    assert sum(episode.info["redealt"].sum() for episode in episodes) == losses
    # Drawing the line-up again as well would make this pairing rarer than the other three.
    assert binomtest(len(first), len(episodes), 0.25).pvalue > 0.001


@pytest.mark.parametrize(
    ("move", "words"),
    [
        (WIN, "Against 'bad', 64 episodes in a row ended"),
        (STALL, "'bad' made 20 moves without giving up the turn"),
        (16, r"'bad' gave NaN or an action outside Discrete\(16\)"),
        (-1, "'bad' gave NaN or an action outside"),
    ],
)
def test_a_bad_opponent_is_named_and_the_games_stay_as_they_were(against, move, words):
    pool, recorder = against(good=counter(1))
    recorder.play(2)
    pool.add("bad", constant(move))
    with pytest.raises(OpponentError, match=words):
        recorder.play(1)
    pool.remove("bad")
    episodes = recorder.play(1)
    assert len(episodes) == COPIES
    for episode in episodes:
        assert_replays(GAME, episode, [pool["good"]])


def test_an_emptied_pool_is_an_error_that_changes_nothing(against):
    pool, recorder = against(only=constant(1))
    recorder.play(1)
    pool.remove("only")
    with pytest.raises(zb.ZooBridgeError, match="is empty"):
        recorder.play(1)
    with pytest.raises(zb.ZooBridgeError, match=r"is empty.*RandomPolicy"):
        OpponentWrapper(GAME, pool)
    pool.add("next", constant(2))
    assert {(e.opponent, *e.opposing_moves) for e in recorder.play(2)} == {("only", 1, 1, 1)}


def test_pins_hold_for_their_copies_from_the_next_episode(against):
    pool, recorder = against(usual=constant(1), rare=constant(2))
    pool.spec.update_prob_list({"usual": 1})
    recorder.reset(0)
    with counting_compiles() as compiles:
        recorder.venv.pin("rare", copies=[3, 40])
        recorder.venv.pin(seat="player_1", copies=[5])
        assert {episode.opponent for episode in recorder.play(3)} == {"usual"}
    assert compiles.names == []

    def lineups(copy, episodes):
        return {(e.opponent, e.opposing_moves[0], e.seat) for e in episodes if e.copy == copy}

    episodes = recorder.play(45)
    assert lineups(3, episodes) == lineups(40, episodes) == {("rare", 2, 0), ("rare", 2, 1)}
    assert lineups(5, episodes) == {("usual", 1, 1)}
    assert lineups(6, episodes) == {("usual", 1, 0), ("usual", 1, 1)}

    pool.add("rare", constant(3), replace=True)
    recorder.play(3)
    pool.remove("rare")
    recorder.play(3)
    assert lineups(3, recorder.play(45)) == {("rare", 3, 0), ("rare", 3, 1)}
    recorder.venv.pin()
    recorder.play(3)
    assert {episode.opponent for episode in recorder.play(3)} == {"usual"}


@pytest.mark.parametrize(
    ("pin", "words"),
    [
        ({"opponent": "nobody"}, "no policy 'nobody'"),
        ({"seat": "player_9"}, "no side 'player_9'"),
        ({"seat": "player_1"}, "always plays 'player_0'"),
        ({"opponent": {"player_0": "a"}}, "no population of its own"),
        ({"opponent": "a", "copies": [-1]}, "index"),
        ({"opponent": "a", "copies": 3}, "list"),
    ],
)
def test_a_bad_pin_is_refused(pin, words):
    env = OpponentWrapper(GAME, pool_of(GAME, a=constant(1)), learner="player_0")
    with pytest.raises(zb.ZooBridgeError, match=words):
        env.pinned(**pin)


def test_copy_i_plays_the_episodes_of_a_single_game_seeded_i_further(against):
    pool, recorder = against(a=reactive(1), b=reactive(2), c=reactive(3))
    single = Recorder(OpponentWrapper(GAME, pool), copies=1, seed=41)
    alone = single.play(24, move=2)
    among = [episode for episode in recorder.play(24, move=2) if episode.copy == 41]
    assert [(e.opponent, e.seat) for e in alone] == [(e.opponent, e.seat) for e in among]
    np.testing.assert_array_equal(*([e.observations for e in run] for run in (alone, among)))


def test_opponents_get_the_inner_wrappers_and_results_use_raw_rewards():
    class Doubled(zb.Wrapper):
        def step(self, state, actions, key):
            state, timestep = self.env.step(state, actions, key)
            return state, timestep.replace(reward=-2 * timestep.reward)

    game = wrappers.AddIDToObs(Doubled(Bids(steps=2, at_once=True)))
    by_id = JaxPolicy(lambda _, seen, mask, key: 3 + seen[-2:].argmax())
    for episode in Recorder(OpponentWrapper(game, pool_of(game, a=by_id)), 8).play(2, move=1):
        bid = 4 - episode.seat
        assert episode.opposing_moves == [bid, bid]
        assert episode.rewards == [2 * (bid - 1)] * 2
        assert episode.info["raw_returns"][episode.seat] == 2 * (1 - bid)
        assert episode.info["outcome"] == -1


def test_a_rule_of_the_users_decides_the_outcome_also_in_64_bits():
    with jax.enable_x64():
        game = Bids(steps=3, at_once=True)
        pool = pool_of(game, a=counter(4), b=RandomPolicy())
        pool.spec.update_prob_list({"a": 1})
        env = OpponentWrapper(
            game, pool, learner="player_1", outcome=lambda returns, seat: returns[seat] / -24
        )
        assert env.agents == ("player_1",)
        assert {e.info["outcome"] for e in Recorder(env, 2).play(3, move=1)} == {0.5}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda pool: OpponentWrapper(GAME, constant(1)), "Population or a StrategySpec"),
        (lambda pool: OpponentWrapper(GAME, pool, learner="player_7"), "no side"),
        (lambda pool: OpponentWrapper(GAME, pool, policies={}), "goes with a StrategySpec"),
        (lambda pool: OpponentWrapper(GAME, pool, teams=[["player_0"]]), "exactly one side"),
        (lambda pool: OpponentWrapper(GAME, pool, teams=2), "exactly one side"),
        (lambda pool: OpponentWrapper(GAME, pool, teams=[GAME.agents]), "who opposes whom"),
        (lambda pool: OpponentWrapper(GAME, pool, outcome="sign"), "outcome"),
        (lambda pool: OpponentWrapper(GAME, pool, outcome=lambda r, s: r), "outcome"),
        (lambda pool: OpponentWrapper(Bids(players=1), pool), "one agent"),
        (
            lambda pool: OpponentWrapper(Bids(3), {"player_0": pool_of(Bids(3))}),
            "No population",
        ),
        (lambda pool: OpponentWrapper(wrappers.AddIDToObs(GAME), pool), r"\(4,\).*\(6,\)"),
        (lambda pool: OpponentWrapper(OpponentWrapper(GAME, pool), pool), "already"),
        (
            lambda pool: OpponentWrapper(wrappers.RunningNormalizeObservation(GAME), pool),
            "go outside OpponentWrapper",
        ),
        (
            lambda pool: OpponentWrapper(GAME, Population(GAME, "player_0"), learner="player_0"),
            "made for the side 'player_0'",
        ),
    ],
)
def test_a_setup_that_cannot_work_is_refused(build, words):
    with pytest.raises(zb.ZooBridgeError, match=words):
        build(pool_of(GAME, a=constant(1)))
