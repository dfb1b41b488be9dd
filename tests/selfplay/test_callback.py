"""`SelfPlayCallback` under real SB3 learners."""

import pickle

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecFrameStack, VecMonitor, VecNormalize
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo_bridge as zb
from tests.policies.models import Noise, assert_close, expected_probabilities, probabilities
from tests.selfplay.bids import Bids, constant, play_constant, pool_of, refill
from tests.selfplay.learners import STEPS, Watcher, learner, make_bid
from tests.support.compiles import counting_compiles
from zoo_bridge import wrappers
from zoo_bridge.fused import FusedMaskablePPO
from zoo_bridge.selfplay import OpponentWrapper, Population, SelfPlayCallback
from zoo_bridge.selfplay.matchmaking import PFSP, Uniform

GAME = Bids(steps=2, at_once=True)
COPIES = 32
ROLLOUT = STEPS * COPIES
GAMES = ROLLOUT // 2
SEEN = np.random.default_rng(0).uniform(0, 3, (8, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def compiled():
    pool = pool_of(GAME, a=constant(1))
    venv = zb.to_sb3(OpponentWrapper(GAME, pool), COPIES)
    learner(venv).learn(1, SelfPlayCallback(pool, every=10**6))
    assert pool.ids == ("a",)
    venv.reset()  # a later reset, which keeps the results so far, has a program of its own
    return pool, venv


@pytest.fixture
def against(compiled):
    pool, venv = compiled
    return lambda **policies: (refill(pool, **policies), venv)


def snapshots(pool):
    """After how many rollouts each snapshot was taken."""
    return [int(name[9:].rstrip("+")) / ROLLOUT for name in pool if name.startswith("snapshot_")]


@pytest.mark.filterwarnings("error:.*collects step by step")
@pytest.mark.parametrize("algorithm", [MaskablePPO, FusedMaskablePPO])
def test_snapshots_are_played_with_the_weights_of_their_moment_and_compile_nothing(
    against, algorithm
):
    pool, venv = against(first=constant(0))
    model, watcher = learner(venv, algorithm), Watcher(bids=range(1, 9))
    model.learn(1, lambda *_: True)  # a rollout that a callback reads is compiled apart
    with counting_compiles() as compiles:
        model.learn(
            7 * ROLLOUT, [SelfPlayCallback(pool, 2 * ROLLOUT, matchmaker="uniform"), watcher]
        )
    assert compiles.names == []
    taken = {f"snapshot_{after * ROLLOUT}": {after + 1} for after in (2, 4, 6)}
    assert watcher.bids_by_opponent() == {"first": {0}, **taken}
    assert [pool.entry(name).tags["timesteps"] for name in taken] == [256, 512, 768]


def test_a_snapshot_holds_the_last_update_and_training_on_does_not_change_it(against):
    pool, venv = against(first=constant(3))
    model, callback = learner(venv, learning_rate=0.1), SelfPlayCallback(pool, ROLLOUT)
    then = expected_probabilities(model.learn(ROLLOUT, callback), SEEN)
    now = expected_probabilities(model.learn(ROLLOUT, callback, reset_num_timesteps=False), SEEN)
    assert np.abs(now - then).max() > 1e-2
    assert_close(probabilities(pool[f"snapshot_{ROLLOUT}"], SEEN), then)
    assert_close(probabilities(pool[f"snapshot_{2 * ROLLOUT}"], SEEN), now)


def test_rollouts_do_not_stretch_the_schedule(against):
    pool, venv = against(first=constant(0))
    learner(venv).learn(6 * ROLLOUT, SelfPlayCallback(pool, every=ROLLOUT * 3 // 2))
    assert snapshots(pool) == [2, 3, 5, 6]


def test_the_schedule_runs_on_through_calls_of_learn_that_set_the_clock_back(against):
    pool, venv = against(first=constant(0))
    model, callback = learner(venv), SelfPlayCallback(pool, every=2 * ROLLOUT)
    sizes = [(model.learn(ROLLOUT, callback), len(pool))[1] for _ in range(4)]
    assert sizes == [1, 2, 2, 3]
    assert pool.ids == ("first", f"snapshot_{ROLLOUT}", f"snapshot_{ROLLOUT}+")


def test_the_gate_opens_on_a_full_window_of_wins_since_the_last_snapshot(against):
    pool, venv = against(first=constant(5))
    callback = SelfPlayCallback(pool, gate=0.9, window=2 * GAMES, matchmaker="fixed")
    pool.spec.update_prob_list({"first": 1})
    bids = [9, 1, 5, 9, 9, 9, 9, 9]  # a win on too few games, a loss, a draw, and then wins
    learner(venv).learn(len(bids) * ROLLOUT, [callback, Watcher(bids)])
    assert snapshots(pool) == [5, 7]


def test_latest_follows_every_update_and_is_newest_and_never_evicted(against):
    pool, venv = against(max_size=2, first=constant(0))
    watcher = Watcher(bids=[1, 2, 3, 4, 5])
    callback = SelfPlayCallback(pool, ROLLOUT, latest=True, matchmaker="window")
    learner(venv).learn(4 * ROLLOUT, [callback, watcher])
    # A rollout's first games were dealt in the last step of the one before.
    assert [watcher.bids_by_opponent(i)["latest"] for i in range(4)] == [
        {1},
        {1, 2},
        {2, 3},
        {3, 4},
    ]
    assert pool.ids == (f"snapshot_{4 * ROLLOUT}", "latest")
    assert pool.mixture["latest"] == 0.75


class Tally(Uniform):
    def __init__(self):
        super().__init__()
        self.games = []

    def record(self, opponent_ids, scores):
        self.games += zip(opponent_ids, scores, strict=True)


def test_the_matchmaker_gets_each_game_once_by_the_games_own_rewards(against):
    pool, venv = against(low=constant(2), same=constant(5), high=constant(8))
    model = make_bid(learner(VecNormalize(VecMonitor(venv), norm_obs=False, clip_reward=0.0)), 5)
    tally, watcher = Tally(), Watcher()
    model.learn(2 * ROLLOUT, [SelfPlayCallback(pool, 10**6, matchmaker=tally), watcher])
    assert not model.rollout_buffer.rewards.any()
    assert [name for name, _ in tally.games] == [game["opponent_id"] for game in watcher.games]
    assert len(tally.games) == 2 * GAMES
    assert set(tally.games) == {("low", 1), ("same", 0.5), ("high", 0)}


@pytest.mark.parametrize("algorithm", [MaskablePPO, FusedMaskablePPO])
def test_the_mixture_turns_to_the_hard_opponent_and_the_games_follow(against, algorithm):
    pool, venv = against(low=constant(2), high=constant(8))
    watcher = Watcher(bids=[5])
    callback = SelfPlayCallback(pool, 10**6, matchmaker=PFSP())
    learner(venv, algorithm).learn(3 * ROLLOUT, [callback, watcher])
    assert pool.mixture == {"low": 0, "high": 1}
    assert [set(watcher.bids_by_opponent(i)) for i in (0, 2)] == [{"low", "high"}, {"high"}]


def test_tensorboard_gets_the_win_rate_pool_size_entropy_and_rating(against, tmp_path):
    pool, venv = against(low=constant(2), high=constant(8))
    model, watcher = learner(venv), Watcher(bids=[5, 9, 9])
    model.set_logger(configure(str(tmp_path), ["tensorboard"]))
    callback = SelfPlayCallback(pool, 2 * ROLLOUT, window=GAMES, matchmaker="uniform")
    model.learn(3 * ROLLOUT, [callback, watcher])
    model.logger.close()
    events = EventAccumulator(str(tmp_path)).Reload()

    def logged(name):
        return [event.value for event in events.Scalars(f"selfplay/{name}")]

    scores = np.reshape([(game["outcome"] + 1) / 2 for game in watcher.games], (3, GAMES))
    assert logged("win_rate") == pytest.approx(scores.mean(axis=1))
    assert logged("pool_size") == [2, 2, 3]
    assert logged("mixture_entropy") == pytest.approx(np.log([2, 2, 3]))
    first, second, _ = logged("rating")
    # Against opponents rated 0, Elo's formula gives the rating from the score.
    assert first == pytest.approx(400 * np.log10(scores[0].mean() / (1 - scores[0].mean())), abs=5)
    assert second > first + 100


def test_the_folder_is_current_when_a_run_dies_and_a_new_run_takes_up_its_results(
    against, tmp_path
):
    class Dying(Watcher):
        def _on_step(self):
            if self.rollout == 2:
                raise KeyboardInterrupt
            return True

    pool, venv = against(low=constant(2))
    with pytest.raises(KeyboardInterrupt):
        learner(venv).learn(9999, [SelfPlayCallback(pool, ROLLOUT, save_to=tmp_path), Dying([7])])
    loaded = Population.load(tmp_path, GAME, {"low": play_constant})
    assert (loaded.ids, loaded.mixture) == (pool.ids, pool.mixture)
    assert snapshots(loaded) == [1, 2]
    assert probabilities(loaded[loaded.ids[-1]], SEEN)[:, 7].min() == 1
    resumed = SelfPlayCallback(loaded, ROLLOUT).matchmaker
    assert [resumed.win_rate(name) for name in loaded.ids[:2]] == [1, 0.5]
    assert resumed.rating > 100


def test_any_save_of_the_pool_has_the_matchmakers_results_so_far(against, tmp_path):
    class Checkpoint(Watcher):
        def _on_step(self):
            if self.n_calls == 2:  # the first games have just ended
                pool.save(tmp_path / "in a rollout")
                self.pickled = pickle.dumps(pool)
            return True

    pool, venv = against(low=constant(2))
    callback, checkpoint = SelfPlayCallback(pool, 10**6), Checkpoint([7])
    learner(venv).learn(ROLLOUT, [callback, checkpoint])
    pool.save(tmp_path / "after")
    pools = [
        Population.load(tmp_path / name, GAME, {"low": play_constant})
        for name in ("in a rollout", "after")
    ]
    for loaded, games in zip(
        [pickle.loads(checkpoint.pickled), *pools], [COPIES, COPIES, GAMES], strict=True
    ):
        for given in ("pfsp_hard", PFSP("even")):
            resumed = SelfPlayCallback(loaded, 1, matchmaker=given).matchmaker
            assert (resumed.win_rate("low"), resumed.get_state()["results"]["played"]) == (1, games)


def test_results_against_another_pool_are_saved_with_the_learners_own(against, tmp_path):
    pool, venv = against(low=constant(2))
    before = dict(pool.attachments)
    callback = SelfPlayCallback(Population(GAME), ROLLOUT, opponents=pool, save_to=tmp_path)
    learner(venv).learn(ROLLOUT, [callback, Watcher([7])])
    own = Population.load(tmp_path, GAME)
    assert SelfPlayCallback(own, 1, opponents=pool).matchmaker.win_rate("low") == 1
    assert SelfPlayCallback(own, 1).matchmaker.win_rate("low") == 0.5
    assert pool.attachments == before

    # The earlier releases kept them with the opponents.
    others = pool_of(GAME, low=constant(2))
    others.attachments["matchmaker"] = own.attachments.popitem()[1]
    assert SelfPlayCallback(own, 1, opponents=others).matchmaker.win_rate("low") == 1


def test_a_folder_that_cannot_take_the_pool_is_found_before_the_first_step(against, tmp_path):
    Population("zoo/rock_paper_scissors").save(tmp_path)
    pool, venv = against(first=constant(0))
    model = learner(venv)
    with pytest.raises(zb.ZooBridgeError, match="different pool"):
        model.learn(ROLLOUT, SelfPlayCallback(pool, ROLLOUT, save_to=tmp_path))
    assert model.num_timesteps == 0


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(A2C, {"n_steps": STEPS}), (DQN, {"learning_starts": 0, "buffer_size": 999, "train_freq": 1})],
)
def test_other_algorithms_fill_a_pool_that_they_do_not_meet(against, algorithm, options):
    pool, venv = against(high=constant(13))
    own = Population(GAME)
    callback = SelfPlayCallback(own, ROLLOUT, latest=True, opponents=pool)
    algorithm("MlpPolicy", venv, seed=0, device="cpu", **options).learn(2 * ROLLOUT, callback)
    assert (snapshots(own), own.ids[-1], pool.ids) == ([1, 2], "latest", ("high",))
    assert callback.matchmaker.win_rate("high") < 0.3


def test_a_snapshot_keeps_its_vec_normalize_statistics(against):
    pool, venv = against(first=constant(3))
    own, normalized = Population(GAME), VecNormalize(venv)
    model = learner(normalized, learning_rate=0.1)
    model.learn(ROLLOUT, SelfPlayCallback(own, ROLLOUT, opponents=pool))
    then = expected_probabilities(model, normalized.normalize_obs(SEEN))
    normalized.obs_rms.update(SEEN * 100)
    assert np.abs(expected_probabilities(model, normalized.normalize_obs(SEEN)) - then).max() > 1e-2
    assert_close(probabilities(own[own.ids[0]], SEEN), then)


def test_a_snapshot_keeps_the_running_moments_that_it_trained_under():
    pool, own = pool_of(GAME, first=constant(9)), Population(GAME)
    env = wrappers.RunningNormalizeObservation(OpponentWrapper(GAME, pool), clip=5.0)
    venv = zb.to_sb3(wrappers.NormalizeVecReward(env, 0.9), 8)
    model, callback = learner(venv, learning_rate=0.1), SelfPlayCallback(own, 1, opponents=pool)
    expected = []
    for bid in (1, 12):
        pool.add("first", constant(bid), replace=True)
        model.learn(8 * STEPS, callback, reset_num_timesteps=False)
        normalizer = env.normalizer(venv.get_statistics(), "agent_0")
        scaled = np.clip((SEEN - normalizer.mean) / np.sqrt(normalizer.variance + 1e-8), -5, 5)
        assert np.abs(scaled - SEEN).max() > 1
        expected.append(expected_probabilities(model, scaled))
    assert_close([probabilities(own[name], SEEN) for name in own], expected)


def test_a_model_that_sees_through_an_outside_wrapper_is_refused(against):
    pool, venv = against(first=constant(0))
    outside = zb.to_sb3(wrappers.NormalizeObservation(OpponentWrapper(GAME, pool)), 2)
    with pytest.raises(zb.ZooBridgeError, match=r"NormalizeObservation.*inside OpponentWrapper"):
        pool.add("snapshot", learner(outside))
    with pytest.raises(zb.ZooBridgeError, match=r"VecFrameStack.*inside OpponentWrapper"):
        learner(VecFrameStack(venv, 1)).learn(1, SelfPlayCallback(pool, 1))
    assert pool.ids == ("first",)


def test_a_pool_that_cannot_take_the_model_is_found_before_the_first_step(against):
    pool, venv = against(first=constant(0))
    model, misfit = learner(venv), Population("zoo/rock_paper_scissors")
    with pytest.raises(zb.ZooBridgeError, match=r"\(7,\)"):
        model.learn(ROLLOUT, SelfPlayCallback(misfit, ROLLOUT, opponents=pool))
    assert model.num_timesteps == 0


def test_a_pool_that_the_model_does_not_meet_is_refused(against):
    pool, venv = against(first=constant(0))
    for model, given in ((learner(venv), Population(GAME)), (A2C("MlpPolicy", Noise()), pool)):
        with pytest.raises(zb.ZooBridgeError, match="never be played"):
            model.learn(1, SelfPlayCallback(given, 1))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "when to take snapshots"),
        ({"every": 0}, "every"),
        ({"gate": 85}, "gate"),
        ({"gate": 0.5, "window": 0}, "window"),
        ({"every": 1, "matchmaker": "pfsp"}, "pfsp_"),
        ({"every": 1, "opponents": "random"}, "takes a Population"),
    ],
)
def test_bad_settings_are_refused(options, words):
    with pytest.raises(zb.ZooBridgeError, match=words):
        SelfPlayCallback(Population(GAME), **options)
