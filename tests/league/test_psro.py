import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import zoo_bridge as zb
from tests.league.players import Remote, playing
from zoo_bridge.league import League, SB3Oracle, nash_conv, nash_conv_lower_bound, psro
from zoo_bridge.policies import RandomPolicy

KUHN, RPS = zb.make("zoo/kuhn_poker"), zb.make("zoo/rock_paper_scissors")
FIXTURE = Path(__file__).parent / "kuhn_league_v1"


def course(league):
    """All that a league's history says, but for the times."""
    return [{**vars(iteration), "seconds": None} for iteration in league.history]


@pytest.mark.parametrize("shared", [False, True])
def test_double_oracle_solves_kuhn(shared):
    league = psro(KUHN, 30, shared=shared, target=1e-9)
    assert league.history[0].nash_conv == pytest.approx(11 / 12)
    assert league.history[-1].nash_conv == nash_conv(KUHN, league.populations) < 1e-6
    assert league.history[-1].value == pytest.approx(0 if shared else -1 / 18, abs=1e-9)
    for iteration in league.history[:-1]:
        assert iteration.lower_bound == pytest.approx(iteration.nash_conv)


def test_double_oracle_brings_leduc_below_a_tenth():
    last = psro("zoo/leduc_poker", 250, target=0.1).history[-1]
    assert last.nash_conv < 0.1
    assert last.value == pytest.approx(-0.085606424078, abs=last.nash_conv)


def test_self_play_cycles_where_fictitious_play_converges():
    options = {"shared": True, "initial": playing(1, 0, 0)}
    self_play = psro(RPS, 6, solver="latest", **options)
    assert [step.nash_conv for step in self_play.history] == pytest.approx([2] * 7)
    assert self_play.table.mean[0].tolist() == [0, -1, 1, 0, -1, 1, 0]
    assert psro(RPS, 40, solver="uniform", **options).history[-1].nash_conv < 0.4


def test_resuming_on_another_executor_changes_nothing(tmp_path):
    seen, options = [], {"episodes": 300, "seed": 3, "meta_data": {"note": "ä"}}
    straight = psro(KUHN, 3, **options)

    def progress(league):
        seen.append(len(League.load(tmp_path).history))

    psro(KUHN, 1, folder=tmp_path, progress=progress, **options)
    psro(KUHN, 3, folder=tmp_path, resume=True, progress=progress, executor=Remote(), **options)
    stored = League.load(tmp_path)
    assert seen == [1, 2, 3, 4]
    assert course(stored) == course(straight)
    assert stored.meta_data == {"note": "ä"}
    np.testing.assert_array_equal(stored.table.mean, straight.table.mean)
    for side, pool in straight.populations.items():
        assert stored.populations[side].mixture == pool.mixture


def test_a_stop_at_any_write_leaves_a_finished_iteration(tmp_path, monkeypatch):
    straight, replace, folders = psro(KUHN, 2), os.replace, []

    def copy_then_replace(source, target):
        # What a kill at this moment would leave, the temporary file included.
        folders.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(folders))))
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_then_replace)
        psro(KUHN, 2, folder=tmp_path / "run")
    lengths = set()
    for folder in folders:
        if (index := folder / "league.json").exists() and json.loads(index.read_text())["history"]:
            league = League.load(folder)
            lengths.add(length := len(league.history))
            assert league.table.mean.shape == (length, length)
            assert [len(pool) for pool in league.populations.values()] == [length, length]
            assert nash_conv(KUHN, league.populations) == straight.history[length - 1].nash_conv
        else:
            with pytest.raises(zb.ZooBridgeError, match=r"missing|before its first"):
                League.load(folder)
        psro(KUHN, 2, folder=folder, resume=True)
        assert course(League.load(folder)) == course(straight)
        assert not list(folder.rglob("*.partial"))
    assert lengths == {1, 2}


def test_a_league_is_never_overwritten_or_mixed_with_another(tmp_path):
    def intrude(league):
        with pytest.raises(zb.ZooBridgeError, match="Another run"):
            psro(KUHN, 2, folder=tmp_path, resume=True)

    psro(KUHN, 1, folder=tmp_path, progress=intrude)
    before = (tmp_path / "league.json").read_bytes()
    for game, options, message in [
        (KUHN, {}, "resume=True"),
        (KUHN, {"resume": True, "solver": "uniform"}, "solver='nash'"),
        (RPS, {"resume": True}, "zoo/kuhn_poker"),
    ]:
        with pytest.raises(zb.ZooBridgeError, match=message):
            psro(game, 2, folder=tmp_path, **options)
    assert (tmp_path / "league.json").read_bytes() == before
    with pytest.warns(UserWarning, match="not the program"):
        psro(zb.make("zoo/kuhn_poker", max_cycles=2), 1, folder=tmp_path, resume=True)
    (tmp_path / "league.json").unlink()
    with pytest.raises(zb.ZooBridgeError, match="not part of a league"):
        psro(KUHN, 1, folder=tmp_path)


@pytest.mark.filterwarnings("ignore:.*not the program")
def test_a_league_of_the_first_format_opens_and_goes_on(tmp_path):
    league = League.load(FIXTURE)
    assert len(league.history) == 4
    assert nash_conv(KUHN, league.populations) == pytest.approx(league.history[-1].nash_conv)
    assert league.table.mean[0, 0] == pytest.approx(1 / 8)
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    assert psro(KUHN, 20, folder=folder, resume=True, target=1e-9).history[-1].nash_conv < 1e-6


def places(document, path=()):
    yield path
    if isinstance(document, dict | list):
        keys = document if isinstance(document, dict) else range(len(document))
        for key in keys:
            yield from places(document[key], (*path, key))


def test_an_edited_index_opens_or_names_the_cause(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    text = (folder / "league.json").read_text()
    refusals = []
    for path, value in itertools.product(
        [*places(json.loads(text))][1:], [None, -1, "x", [], {}, 2]
    ):
        part = document = json.loads(text)
        for key in path[:-1]:
            part = part[key]
        part[path[-1]] = value
        (folder / "league.json").write_text(json.dumps(document))
        try:
            League.load(folder)
        except zb.ZooBridgeError as error:
            refusals.append(str(error))
    assert all(str(folder) in message for message in refusals)
    assert any("newer" in message for message in refusals)


@pytest.mark.parametrize(
    "options",
    [
        {"oracle": 3},
        {"oracle": "PPOO"},
        {"solver": "nashh"},
        {"episodes": 0},
        {"target": "low"},
        {"shared": True, "initial": {"player_0": RandomPolicy()}},
        {"meta_data": {"game": KUHN}},
    ],
)
def test_bad_arguments_save_nothing(options, tmp_path):
    with pytest.raises(zb.ZooBridgeError):
        psro(KUHN, 1, folder=tmp_path, **options)
    assert not list(tmp_path.glob("[!.]*"))


def test_a_game_that_cannot_be_enumerated_is_sampled():
    game = zb.make("pgx/kuhn_poker")
    with pytest.raises(zb.ZooBridgeError, match="another oracle"):
        psro(game, 1)
    league = psro(game, 1, oracle=lambda task: playing(1, 0), initial=playing(0, 1), shared=True)
    assert (league.table.count == 1000).all()
    assert league.history[0].nash_conv is None
    assert league.history[0].lower_bound == 2  # betting wins the ante in either seat


def test_the_lower_bound_of_an_exact_response_is_nash_conv():
    bound = nash_conv_lower_bound(KUHN, RandomPolicy(), "exact", 20_000)
    assert bound.value == pytest.approx(11 / 12, abs=4 * bound.standard_error)
    assert bound.standard_error < 0.03
    assert "lower bound" in repr(bound)


def test_ppo_finds_a_response_and_finds_the_same_one_anywhere():
    oracle, opponent = SB3Oracle(timesteps=4096), playing(0.8, 0.1, 0.1)
    here, there = (
        nash_conv_lower_bound(RPS, opponent, oracle, 1000, executor=executor)
        for executor in (None, Remote())
    )
    assert here.value == pytest.approx(1.4, abs=4 * here.standard_error)
    for name, weights in here.responses["player_0"].weights.items():
        np.testing.assert_array_equal(weights, there.responses["player_0"].weights[name])


@pytest.mark.parametrize("algorithm", ["DQN", "RecurrentPPO"])
def test_other_algorithms_serve_as_oracles(algorithm):
    oracle = SB3Oracle(algorithm, 64, num_envs=32)
    league = psro(RPS, 1, oracle=oracle, shared=True, initial=playing(1, 0, 0))
    assert league.table.row_ids == ("initial", "response_1")
    assert league.table.mean[1, 0] in (-1, 0, 1)


@pytest.mark.learning
def test_ppo_as_the_oracle_comes_close_on_kuhn():
    reached = [
        psro(KUHN, 20, oracle="PPO", target=0.05, seed=seed).history[-1].nash_conv
        for seed in (0, 1_000_000, 2_000_000)
    ]
    assert np.median(reached) <= 0.05
