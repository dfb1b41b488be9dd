import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import zoo_bridge as zb
from tests.league.players import playing
from tests.support.compiles import counting_compiles
from zoo_bridge.experiments.sources import open_match, open_source
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import Population

RPS = "zoo/rock_paper_scissors"
RELEASED_POOL = Path(__file__).parents[1] / "released" / "v1" / "pool"
# Against uniform play, each side gains 0.75 by always choosing its better action.
PAYOFFS = [[3, 0], [0, 0]]


def save_pool(game, **policies):
    pool = Population(game)
    for name, policy in (policies or {"random": RandomPolicy()}).items():
        pool.add(name, policy)
    pool.save("pool")


def test_a_pool_is_scored_on_the_game_that_it_was_made_for(shell):
    save_pool(zb.make("zoo/matrix", payoffs=PAYOFFS))
    status, out, err = shell("evaluate pool --episodes 1 --side player_0")
    assert (status, err) == (0, "")
    assert out.split()[-2:] == ["NashConv", "1.5"]
    assert "±" not in out  # one game has no interval


def test_a_pool_of_the_first_format_asks_for_options_only_until_they_are_given(shell):
    save_pool(zb.make("zoo/matrix", payoffs=PAYOFFS))
    manifest = json.loads(Path("pool/manifest.json").read_text())
    del manifest["recipe"]
    Path("pool/manifest.json").write_text(json.dumps({**manifest, "version": 1}))
    assert "give them with --set" in open_source("pool").notes[0]
    status, out, err = shell("evaluate pool --episodes 2 --json --set", f"payoffs={PAYOFFS}")
    assert (status, err, json.loads(out)["nash_conv"]) == (0, "", pytest.approx(1.5))


def test_a_pool_that_has_lost_a_policy_is_not_scored_without_it(error_of, result_of):
    shutil.copytree(RELEASED_POOL, "pool")
    for path in Path("pool/weights").iterdir():
        path.unlink()
    assert "has lost a policy" in error_of("evaluate pool")
    played = result_of("evaluate pool:random --episodes 2")
    assert played["nash_conv"] == pytest.approx(4.747222)  # uniform play, in OpenSpiel


def test_another_game_is_refused_or_else_named_in_the_output(shell, error_of):
    save_pool(zb.make("zoo/matrix", payoffs=np.eye(3).tolist()))
    assert "--other-game" in error_of(f"evaluate {RPS} --against pool")
    status, out, err = shell(f"evaluate {RPS} --against pool --episodes 2 --other-game")
    assert (status, "another game" in out, "another game" in err) == (0, True, True)
    (said,) = open_source("pool", options={"max_cycles": 1}).notes
    assert "'max_cycles': 1" in said


def test_a_folder_is_never_imported_and_its_options_name_no_file(error_of, result_of):
    save_pool(RPS, latest=RandomPolicy())
    Path("pool/__init__.py").write_text("open('marker', 'w')")
    assert result_of("evaluate pool:latest --episodes 2")["game"] == RPS
    assert "no policy 'Game'" in error_of("evaluate pool:Game")
    manifest = json.loads(Path("pool/manifest.json").read_text())
    options = {"map_id": "Grid-Buffer", "map_params": {"map_size": [5, 5], "dir_path": "pool"}}
    manifest["recipe"] = {"id": "jaxmarl/jaxnav", "options": options}
    Path("pool/manifest.json").write_text(json.dumps(manifest))
    assert "could name a file" in error_of("evaluate pool")
    assert not Path("marker").exists()


@pytest.mark.sweep
def test_the_interval_of_a_mixture_holds_its_return_in_19_of_20_evaluations():
    game = zb.make(RPS)
    pool = Population(game)
    for name, shares in {"rock": (1, 0, 0), "paper": (0, 1, 0), "scissors": (0, 0, 1)}.items():
        pool.add(name, playing(*shares))
    pool.spec.update_prob_list({"rock": 0, "paper": 0.5, "scissors": 0.5})  # worth 0 against rock
    players, rock = open_match(open_source(pool, game), "rock")
    intervals = [players.evaluate(rock, 200, seed)[None].return_interval for seed in range(100)]
    assert sum(low <= 0 <= high for low, high in intervals) >= 90


def test_a_mixture_compiles_once_and_so_do_the_folders_of_one_game(result_of):
    pool = Population(RPS)
    for name in "abc":
        pool.add(name, RandomPolicy())
    pool.save("even")
    pool.spec.update_prob_list({"a": 0.9, "b": 0.09, "c": 0.01})
    pool.save("uneven")
    result_of("evaluate even --episodes 8 --side player_0")
    with counting_compiles() as compiled:
        assert result_of("evaluate uneven --side player_0")["scores"][0]["episodes"] == 1000
    assert not compiled.names


def test_a_remedy_that_takes_python_is_marked(error_of):
    save_pool(RPS, rock=playing(1, 0, 0))
    assert "no flag for policies=" in error_of("evaluate pool")


def test_an_id_cannot_steer_the_terminal(error_of):
    save_pool(RPS, **{"\x1b[2J[bold]\ud800": RandomPolicy()})
    assert r"\x1b[2J" in error_of("evaluate pool --policy other")


def test_a_cooperative_game_has_no_rates(shell):
    status, out, _ = shell("evaluate tests.cli.games:Agree --episodes 2")
    assert (status, "return " in out, "%" in out) == (0, True, False)


def test_a_games_own_win_flag_is_shown_as_wins(result_of):
    (score,) = result_of("evaluate tests.cli.games:Doomed --episodes 32")["scores"]
    assert (score["win_rate"], score["loss_rate"]) == (0, 1)
    assert score["mean_return"] > 0
    assert score["metrics"]["won_episode"] == 0
