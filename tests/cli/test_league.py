import json
import sys
from pathlib import Path

import imageio.v2 as imageio
import pytest

import zoo_bridge as zb
from tests.league.players import playing
from zoo_bridge.cli import training as command
from zoo_bridge.league import League, SB3Oracle, psro
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import Population

RPS = "zoo/rock_paper_scissors"


def test_a_league_is_stopped_resumed_scored_and_reported(shell, result_of, error_of, monkeypatch):
    def press_ctrl_c(league):
        if len(league.history) == 3:
            raise KeyboardInterrupt
        return ""

    folder = "runs/zoo_kuhn_poker_league"
    with monkeypatch.context() as patch:
        patch.setattr(command, "_league_state", press_ctrl_c)
        status, out, _ = shell("league zoo/kuhn_poker --iterations 30 --target 1e-9 --json")
    stopped = json.loads(out)
    assert (status, stopped["iterations"]) == (130, 2)
    # Exact responses gain all that there is to gain.
    assert stopped["previous_lower_bound"] == pytest.approx(
        League.load(folder).history[1].nash_conv
    )
    assert "--resume or --overwrite" in error_of("league zoo/kuhn_poker --solver nash")
    assert "solver" in error_of("league zoo/kuhn_poker --resume --solver uniform")
    assert "oracle" in error_of("league zoo/kuhn_poker --resume --oracle PPO")
    assert "zoo/kuhn_poker" in error_of(f"league {RPS} --resume --out {folder}")

    solved = result_of("league zoo/kuhn_poker --resume")
    assert solved["iterations"] < 30
    assert (solved["value"], solved["nash_conv"]) == pytest.approx((-1 / 18, 0), abs=1e-9)
    played = result_of(f"evaluate {folder} --against {folder} --side player_0 --episodes 2e4")
    assert played["nash_conv"] < 1e-9
    assert played["scores"][0]["mean_return"] == pytest.approx(-1 / 18, abs=0.04)

    Path("thesis.html").write_text("mine")
    assert "--overwrite" in error_of(f"report {folder} --out thesis.html")
    Path(folder, "report.html").write_text('<meta name="generator" content="zoo_bridge">')
    assert "player_1_2" in Path(result_of(f"report {folder}")["file"]).read_text()
    again = shell("league zoo/kuhn_poker --overwrite --iterations 0 --solver nash").out
    assert "0.917" in again


def test_a_general_sum_game_gets_a_solver_that_takes_it(result_of):
    dilemma = "payoffs=[[[3,3],[0,5]],[[5,0],[1,1]]]"
    grown = result_of("league zoo/matrix --iterations 1 --out it --set", dilemma)
    assert grown["nash_conv"] < 0.2
    assert grown["values"] == pytest.approx([1, 1], abs=0.2)  # both defect
    assert League.load("it").settings["solver"] == "replicator"


def test_a_league_whose_policies_need_code_is_reported_without_a_replay(shell):
    psro(RPS, 1, initial=playing(1, 0, 0), solver="uniform", folder="it")
    status, _, err = shell("report it")
    assert status == 0
    assert "no replay" in err
    assert "player_0_1" in Path("it/report.html").read_text()


def test_a_league_of_teammates_shows_their_return_and_no_exploitability(shell):
    game = "tests.cli.games:Agree"
    status, out, err = shell(f"league {game} --iterations 0 --episodes 2 --solver uniform")
    assert (status, "Value" in out, "NashConv" in out + err) == (0, True, False)


def test_a_league_from_python_is_resumed_with_its_own_game_and_oracle(shell):
    oracle = SB3Oracle("A2C", 77)
    psro(zb.make("zoo/matrix", payoffs=[[3, 0], [0, 0]]), 0, oracle=oracle, folder="it")
    status, out, err = shell("league zoo/matrix --out it --resume --iterations 0 --json")
    assert (status, json.loads(out)["value"]) == (0, pytest.approx(0.75))
    assert "Warning" not in err


def test_ray_is_an_extra(error_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert '".[ray]"' in error_of(f"league {RPS} --solver nash --ray auto")


@pytest.mark.parametrize("name", ["films/game.gif", "game.MP4"])
def test_a_film_has_a_frame_for_each_position(name, result_of, error_of):
    count = result_of("record pgx/tic_tac_toe --out", name)["frames"]
    with imageio.get_reader(name) as reader:
        frames = [frame[..., :3].astype(float) for frame in reader]
    assert 6 <= len(frames) == count <= 10
    ink = [(abs(frame - frames[0]) > 60).sum() for frame in frames]
    assert ink == sorted(set(ink))
    assert "--overwrite" in error_of("record pgx/tic_tac_toe --out", name)


def test_a_pool_is_reported_with_a_replay(result_of):
    pool = Population(zb.make("pgx/tic_tac_toe"))
    for name in ("one", "two"):
        pool.add(name, RandomPolicy(), tags={"note": f"<{name}>"})
    pool.save("pool")
    page = Path(result_of("report pool")["file"]).read_text()
    assert all(text in page for text in ("Replay", "200 games a pair", "note: &lt;two&gt;"))


@pytest.mark.sweep
def test_a_league_of_trained_responses_on_unequal_teams(result_of):
    game = "jaxmarl/MPE_simple_tag_v3 --set max_cycles=5"
    grown = result_of(f"league {game} --iterations 1 --timesteps 2048 --episodes 64 --out it")
    assert (grown["sides"], grown["nash_conv"]) == (["adversary", "agent"], None)
    table = League.load("it").table
    assert (table.row_ids, table.column_ids) == (("random", "adversary_1"), ("random", "agent_1"))
    # The predators all get a reward for each catch, which the prey loses.
    assert table.mean.min() >= 0 >= table.column_mean.max()
    gains = table.mean[1, 0] - table.mean[0, 0], table.column_mean[0, 1] - table.column_mean[0, 0]
    assert grown["previous_lower_bound"] == pytest.approx(sum(max(gain, 0) for gain in gains))
    assert (table.count == 64).all()
    assert result_of("record it --against random --side agent")["frames"] == 6
