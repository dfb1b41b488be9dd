import json
import os
import pickle
import re
import shutil
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from examples import psro as example
from tests.league.editing import edited_versions
from tests.league.players import KUHN, RPS, Remote, playing
from tests.selfplay.lottery import Lottery
from tests.support.compiles import counting_compiles
from zoo_bridge.fused import FusedPPO
from zoo_bridge.league import (
    League,
    SB3Oracle,
    best_response,
    nash_conv,
    nash_conv_lower_bound,
    psro,
    ratings,
)
from zoo_bridge.league.league import save_league
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.training.defaults import default_settings

FIXTURE = Path(__file__).parent / "kuhn_league_v1"
V2 = Path(__file__).parents[1] / "experiments" / "v2"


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


@pytest.mark.sweep
def test_double_oracle_brings_leduc_below_a_tenth():
    last = psro("zoo/leduc_poker", 250, target=0.1).history[-1]
    assert last.nash_conv < 0.1
    assert last.value == pytest.approx(-0.085606424078, abs=last.nash_conv)


def test_a_copy_of_a_league_does_not_grow_with_it():
    copies = []
    psro(KUHN, 1, progress=lambda league: copies.append(pickle.loads(pickle.dumps(league))))
    assert [len(league.populations["player_0"]) for league in copies] == [1, 2]
    assert len(pickle.loads(pickle.dumps(League.load(FIXTURE))).populations["player_1"]) == 4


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
    assert lengths == {1, 2, 3}


def test_a_league_is_never_overwritten_or_mixed_with_another(tmp_path):
    def intrude(league):
        with pytest.raises(zb.ZooBridgeError, match="Another run"):
            psro(KUHN, 2, folder=tmp_path, resume=True)

    psro(KUHN, 1, folder=tmp_path, progress=intrude)
    before = (tmp_path / "league.json").read_bytes()
    for game, options, message in [
        (KUHN, {}, "resume=True"),
        (KUHN, {"resume": True, "solver": "uniform"}, "solver 'nash'"),
        (RPS, {"resume": True}, "zoo/kuhn_poker"),
        (zb.make("zoo/kuhn_poker", max_cycles=2), {"resume": True}, "max_cycles"),
    ]:
        with pytest.raises(zb.ZooBridgeError, match=message):
            psro(game, 2, folder=tmp_path, **options)
    assert (tmp_path / "league.json").read_bytes() == before
    (tmp_path / "league.json").unlink()
    with pytest.raises(zb.ZooBridgeError, match=r"has lost its league\.json"):
        psro(KUHN, 1, folder=tmp_path)


def test_a_league_goes_on_with_its_own_algorithm_and_tells_of_other_changes(tmp_path):
    def resume(oracle):
        return psro(RPS, 0, oracle=oracle, folder=tmp_path, resume=True)

    resume(SB3Oracle("PPO", 1e3, n_steps=8e0))
    with pytest.raises(zb.ZooBridgeError, match="algorithm 'PPO', not 'DQN'"):
        resume("DQN")
    with pytest.warns(UserWarning, match="None in place of 8, timesteps=50000 in place of 1000"):
        assert resume("ppo").settings["oracle_settings"]["timesteps"] == 50_000


def first_model(folder=None, iterations=1, **options):
    """The model that a league on rock paper scissors builds for its next response."""

    class Built(Exception):
        pass

    class UntrainedPPO(FusedPPO):
        def learn(self, *_):
            raise Built(self)

    oracle = SB3Oracle(UntrainedPPO, **options)
    try:
        psro(RPS, iterations, oracle=oracle, folder=folder, resume=folder is not None)
    except Built as built:
        return built.args[0]


def test_an_oracle_has_the_defaults_of_a_run_but_for_what_it_is_given():
    ppo, model = default_settings(RPS).ppo, first_model(n_epochs=7)
    assert model.policy.net_arch == ppo.pop("net_arch")
    assert model.clip_range(1) == ppo.pop("clip_range")
    assert {name: getattr(model, name) for name in ppo} == {**ppo, "n_epochs": 7}
    own = first_model(policy_kwargs={"net_arch": [5]})
    assert (own.policy.net_arch, own.policy.activation_fn.__name__) == ([5], "Tanh")


def test_a_league_of_the_first_format_keeps_the_defaults_that_it_began_with(tmp_path):
    first_model(tmp_path, 0)
    assert first_model(tmp_path).n_steps == default_settings(RPS).ppo["n_steps"] == 32
    path = tmp_path / "league.json"
    document = json.loads(path.read_text())
    del document["settings"]["oracle_settings"]
    path.write_text(json.dumps({**document, "version": 1}))
    model = first_model(tmp_path)
    assert (model.n_steps, model.batch_size, model.gamma, model.ent_coef) == (16, 512, 0.99, 0)
    assert model.policy.activation_fn.__name__ == "Tanh"

    saved = psro(RPS, 0, oracle=SB3Oracle(type(model)), folder=tmp_path, resume=True)
    save_league(saved, tmp_path)
    assert json.loads(path.read_text())["version"] == 2
    assert first_model(tmp_path).n_steps == 16


def test_two_teammates_become_sides_that_have_no_ratings():
    league = psro(Lottery(1, pays=(2, 2)), 0, solver="uniform")
    assert (league.table.sides, league.history[0].value) == (("a", "b"), 2)
    with pytest.raises(zb.ZooBridgeError, match="partners"):
        ratings(league.table)


def test_a_league_that_has_only_its_games_name_knows_that_game_by_its_payoffs(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    with pytest.raises(zb.ZooBridgeError, match="other options or rules"):
        psro(zb.make("zoo/kuhn_poker", max_cycles=2), 5, folder=folder, resume=True)
    assert (folder / "league.json").read_bytes() == (FIXTURE / "league.json").read_bytes()


@pytest.mark.parametrize("stored", [FIXTURE, V2 / "league"], ids=["version 1", "version 2"])
def test_resuming_finds_lost_responses_again(stored, tmp_path):
    folder, before = shutil.copytree(stored, tmp_path / "league"), League.load(stored)
    for path in folder.glob("pool_*/weights/*"):
        path.unlink()
    psro(KUHN, 0, episodes=before.settings["episodes"], folder=folder, resume=True)
    after = League.load(folder)
    assert after.history == before.history
    np.testing.assert_allclose(after.table.mean, before.table.mean, atol=1e-9)
    assert nash_conv(KUHN, after.populations) == pytest.approx(before.history[-1].nash_conv)


def test_a_response_that_comes_out_differently_is_not_taken_for_the_lost_one(tmp_path):
    def oracle(task):
        return best_response(RPS, playing(*beaten)).policy

    beaten, options = (1, 0, 0), {"oracle": oracle, "folder": tmp_path, "shared": True}
    psro(RPS, 1, **options)
    beaten = (0, 1, 0)
    psro(RPS, 2, resume=True, **options)
    next(tmp_path.glob("pool_0/weights/*")).unlink()
    beaten = (0, 0, 1)
    with pytest.raises(zb.ZooBridgeError, match="came out differently"):
        psro(RPS, 2, resume=True, **options)


def test_a_league_of_the_first_format_opens_and_goes_on(tmp_path):
    league = League.load(FIXTURE)
    assert len(league.history) == 4
    assert nash_conv(KUHN, league.populations) == pytest.approx(league.history[-1].nash_conv)
    assert league.table.mean[0, 0] == pytest.approx(1 / 8)
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    assert psro(KUHN, 20, folder=folder, resume=True, target=1e-9).history[-1].nash_conv < 1e-6


def test_an_edited_index_opens_or_names_the_cause(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    text = (folder / "league.json").read_text()
    refusals = []
    for document in edited_versions(json.loads(text)):
        (folder / "league.json").write_text(json.dumps(document))
        try:
            League.load(folder)
        except zb.ZooBridgeError as error:
            refusals.append(str(error))
    assert all(str(folder) in message for message in refusals)
    assert any("newer" in message for message in refusals)


def test_an_index_saved_by_another_editor_means_the_same(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    document = json.loads((folder / "league.json").read_text(), parse_int=float)
    document["history"][-1]["mixtures"][0] = dict.fromkeys(document["policies"][0][1:], 0.33)
    document["history"][0]["mixtures"][0]["random"] = 1
    text = json.dumps(document, sort_keys=True, indent="\t")
    (folder / "league.json").write_text(text, "utf-8-sig", newline="\r\n")
    league, original = League.load(folder), League.load(FIXTURE)
    assert (league.settings, league.history[:-1]) == (original.settings, original.history[:-1])
    assert list(league.populations["player_0"].mixture.values()) == pytest.approx([0] + [1 / 3] * 3)


def test_a_policy_that_is_renamed_in_one_place_is_named(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    document = json.loads((folder / "league.json").read_text())
    document["policies"][0][0] = "Random"
    (folder / "league.json").write_text(json.dumps(document))
    with pytest.raises(zb.ZooBridgeError, match="'random', which 'policies' does not list"):
        League.load(folder)


def test_a_damaged_weight_file_is_named_and_the_results_still_open(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    (damaged := next((folder / "pool_1" / "weights").iterdir())).write_bytes(b"")
    league = League.load(folder)
    assert league.table.mean.shape == (4, 4)
    with pytest.raises(zb.ZooBridgeError, match=f"(?s){damaged.stem}.*Resuming"):
        _ = league.populations


def test_overwrite_replaces_a_league_only_once_the_new_one_has_begun(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "league")
    with pytest.raises(zb.ZooBridgeError, match="add up to 1"):
        psro(RPS, 1, folder=folder, overwrite=True, initial=playing(1, 1, 1))
    with pytest.raises(zb.ZooBridgeError, match="cannot play"):
        psro(RPS, 1, folder=folder, overwrite=True, oracle=lambda task: 3)
    assert len(League.load(folder).history) == 4
    psro(RPS, 1, folder=folder, overwrite=True, shared=True)
    assert League.load(folder).populations.ids == ("random", "response_1")
    assert not (folder / "pool_1").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"episodes": 1e10},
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
    here = nash_conv_lower_bound(RPS, opponent, oracle, 1000)
    # The oracle reuses its environment, in which another task must leave no trace.
    other = nash_conv_lower_bound(RPS, playing(0, 1, 0), oracle, 1000, seed=1)
    there = nash_conv_lower_bound(RPS, opponent, oracle, 1000, executor=Remote())
    assert other.value == 2
    assert here.value == pytest.approx(1.4, abs=4 * here.standard_error)
    for name, weights in here.responses["player_0"].weights.items():
        np.testing.assert_array_equal(weights, there.responses["player_0"].weights[name])


def test_a_leagues_responses_share_one_program():
    oracle = SB3Oracle(timesteps=64, num_envs=16, ppo={"n_steps": 4, "net_arch": [8]})
    options = {"oracle": oracle, "shared": True, "solver": "latest"}
    psro(RPS, 1, **options)
    with counting_compiles() as compiled:
        psro(RPS, 3, **options)
    assert not [name for name in compiled.names if "rollout" in name]


@pytest.mark.sweep
@pytest.mark.parametrize("algorithm", ["DQN", "RecurrentPPO"])
def test_other_algorithms_serve_as_oracles(algorithm):
    oracle = SB3Oracle(algorithm, 64, num_envs=32)
    league = psro(RPS, 1, oracle=oracle, shared=True, initial=playing(1, 0, 0))
    assert league.table.row_ids == ("initial", "response_1")
    seen = np.zeros(RPS.observation_space("player_0").shape, np.float32)
    move = league.populations["response_1"].act(seen, None, jax.random.key(0))
    assert league.table.mean[1, 0] == [0, 1, -1][int(move)]  # against rock
    assert league.settings["oracle_settings"]["algorithm"] == algorithm


@pytest.mark.learning
def test_ppo_as_the_oracle_comes_close_on_kuhn():
    reached = []
    for seed in range(3):
        # Fifteen iterations take less than five minutes on two cores.
        start = time.process_time()
        league = psro(KUHN, 15, oracle="PPO", target=0.05, seed=seed)
        reached.append(league.history[-1].nash_conv)
        print(f"{league}: NashConv {reached[-1]:.3f}, {time.process_time() - start:.0f} CPU s")
    assert np.median(reached) <= 0.05


def test_the_example_ranks_the_three_solvers(capsys):
    example.main(["--iterations", "10"])
    self_play, fictitious, double = map(
        float, re.findall(r"NashConv (\S+),", capsys.readouterr().out)
    )
    assert self_play > fictitious > double == 0
