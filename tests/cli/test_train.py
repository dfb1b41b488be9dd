import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO

import zoo_bridge as zb
from tests.cli.games import assert_same, contents, lose
from tests.league.editing import edited_versions
from tests.support.compiles import counting_compiles
from zoo_bridge.cli import training as command
from zoo_bridge.league import payoff_table
from zoo_bridge.policies import from_sb3
from zoo_bridge.selfplay import Population
from zoo_bridge.training import Run, train

FIXTURE = Path(__file__).parent / "matrix_run_v1"
# The second action is the better one for either player, whatever the other does.
GAME = "zoo/matrix --set payoffs=[[0,-1],[1,0]]"
SMALL = "--copies 16 --ppo n_steps=8e0 --ppo net_arch=[8.0] --ppo learning_rate=0.03"
# The higher number wins, and the first side also wins a tie. Its tests share one compiled program.
NUMBERS = np.where(np.subtract.outer(range(8), range(8)) >= 0, 1, -1).tolist()
PPO_OF_NUMBERS = {"n_steps": 4, "net_arch": [8], "learning_rate": 0.05, "n_epochs": 20}


def train_numbers(folder, steps, **settings):
    settings = {"copies": 16, "episodes": 64, "ppo": PPO_OF_NUMBERS, **settings}
    return train("zoo/matrix", folder, steps, options={"payoffs": NUMBERS}, **settings)


def test_ctrl_c_saves_and_resume_goes_on(shell, error_of, monkeypatch):
    def press_ctrl_c(run):
        if len(run.history) == 2 and next(calls) == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return ""

    calls, handler = itertools.count(), signal.getsignal(signal.SIGINT)
    with monkeypatch.context() as patch:
        patch.setattr(command, "_run_state", press_ctrl_c)
        ppo = "--ppo n_steps=4e0 --ppo net_arch=[8.0] --ppo learning_rate=0.05 --ppo n_epochs=20"
        line = f"train zoo/matrix {ppo} --copies 16 --steps 640 --episodes 4e2 --threads 2"
        status, out, err = shell(f"{line} --out run --json --set", f"payoffs={NUMBERS}")
    stopped = json.loads(out)
    assert (status, stopped["interrupted"], stopped["after"]) == (130, True, [])
    assert "--resume" in err
    assert signal.getsignal(signal.SIGINT) is handler
    assert stopped["steps"] == Run.load("run").steps == 128  # the rollout is finished

    before = contents("run")
    assert "--resume or --overwrite" in error_of(f"train {GAME} --out run")
    assert "seed 0, not 1" in error_of("train zoo/matrix --out run --resume --seed 1")
    assert "options" in error_of("train zoo/matrix --set rounds=2 --out run --resume")
    assert "gamma" in error_of(f"train {GAME} --out run --overwrite --ppo gamma=-1")
    assert "holds a run" in error_of("league zoo/matrix --out run --solver nash")
    assert contents("run") == before

    lose("step_64")
    status, out, err = shell("train zoo/matrix --out run --resume --json")
    assert (status, err.startswith("Warning: "), "'step_64'" in err) == (0, True, True)
    done = json.loads(out)
    assert done["steps"] == 640
    assert done["before"] == stopped["before"]
    assert abs(done["before"][0]["mean_return"]) < 0.15
    assert done["after"][0]["mean_return"] > 0.61  # the most is 0.875
    run = Run.load("run")
    assert (done["after"][0]["episodes"], run.episodes, run.threads) == (400, 400, 2)
    snapshots = [f"step_{checkpoint.steps}" for checkpoint in run.history[2:]]
    assert set(Population.load("run/pool_0")) == {"random", "latest", *snapshots}
    saved = from_sb3(PPO.load("run/model_0.zip"))
    for name, weights in run.populations["latest"].weights.items():
        np.testing.assert_array_equal(weights, saved.weights[name])


def test_a_sweep_compiles_once_and_its_trials_leave_no_trace_in_each_other(tmp_path):
    first = train_numbers(tmp_path / "first", 128)
    with counting_compiles() as compiled:
        ppo = PPO_OF_NUMBERS | {"learning_rate": 0.1, "ent_coef": 0.5}
        other = train_numbers(tmp_path / "other", 128, seed=1, ppo=ppo)
        again = train_numbers(tmp_path / "again", 128)
    assert not compiled.names
    assert_same(again.populations["latest"], first.populations["latest"])
    assert again.history[-1].scores == first.history[-1].scores != other.history[-1].scores


@pytest.mark.parametrize("shared", [True, False])
def test_ratings_follow_the_exact_win_rate_against_random_play(shared, tmp_path):
    run = train_numbers(tmp_path, 1280, shared=shared)
    table = payoff_table(run.game, run.populations, exact=True)
    wins = dict(zip(table.row_ids, table.score[:, table.column_ids.index("random")], strict=True))
    elo = {name: 400 * np.log10(share / (1 - share)) for name, share in wins.items()}
    exact = np.array([elo[f"step_{one.steps}"] - elo["random"] for one in run.history[1:]])
    rated = np.array([one.scores[0].rating for one in run.history[1:]])
    assert exact[-1] > 250
    assert np.abs(rated - exact).mean() < 80
    assert "eval/rating" in (tmp_path / "curves" / "progress.csv").read_text()


def test_a_run_of_the_first_format_is_scored_and_reported(result_of, error_of):
    shutil.copytree(FIXTURE, "run")
    run = Run.load("run")
    assert run.history[-1].scores[0].mean_return > 0.35
    assert (run.episodes, run.threads) == (run.history[-1].scores[0].episodes, 1)
    greedy = result_of("evaluate run --greedy --against latest --side player_1")
    assert [score["loss_rate"] for score in greedy["scores"]] == [0]
    assert greedy["nash_conv"] == 0
    assert "Give run instead" in error_of("evaluate run/model_0.zip --game zoo/matrix")
    shutil.copy("run/model_0.zip", "model.zip")
    assert "--game" in error_of("evaluate model")
    assert result_of(f"evaluate model --greedy --game {GAME}")["nash_conv"] == 0

    page = Path(result_of("report run")["file"]).read_text()
    assert all(text in page for text in ("Training return", "Exploitability", f"step_{run.steps}"))


@pytest.mark.parametrize("lost", ["latest", "manifest.json"])
def test_resuming_brings_a_lost_policy_back_from_the_model(lost, shell, monkeypatch):
    def refuse_pickles(*_):
        raise AssertionError("a pickle was run")

    monkeypatch.setattr("cloudpickle.loads", refuse_pickles)
    shutil.copytree(FIXTURE, "run")
    if lost == "latest":
        lose(lost)
        assert "train --resume brings" in shell("evaluate run").err
    else:
        Path("run/pool_0", lost).unlink()
    kept = contents("run/pool_0/weights")
    status, _, err = shell("train zoo/matrix --out run --resume")
    assert (status, "lost the snapshots" in err) == (0, lost != "latest")
    assert kept.items() <= contents("run/pool_0/weights").items()
    latest = Population.load("run/pool_0")["latest"]
    for name, weights in Run.load(FIXTURE).populations["latest"].weights.items():
        np.testing.assert_array_equal(latest.weights[name], weights)


def test_a_damaged_model_is_named_and_nothing_is_lost(error_of):
    shutil.copytree(FIXTURE, "run")
    Path("run/model_0.zip").write_bytes(b"PK")
    before = contents("run")
    assert "model_0.zip" in error_of("train zoo/matrix --out run --resume --steps 1e4")
    assert contents("run") == before
    Path("run/run.json").unlink()
    assert "was not written by this folder" in error_of("train zoo/matrix --out run --episodes 0")


def test_an_edited_run_opens_or_names_the_cause(tmp_path):
    path, text = tmp_path / "run.json", (FIXTURE / "run.json").read_text()
    document = {**json.loads(text), "version": 2, "episodes": 8, "threads": 2}
    document["history"] = document["history"][-2:]
    refusals = []
    for version in edited_versions(document):
        path.write_text(json.dumps(version))
        try:
            assert Run.load(tmp_path).steps >= 0
        except zb.ZooBridgeError as error:
            refusals.append(str(error))
    assert all(str(tmp_path) in message for message in refusals)
    assert any("newer" in message for message in refusals)

    retyped = json.dumps(json.loads(text, parse_int=float), sort_keys=True, indent="\t")
    path.write_text(retyped, "utf-8-sig", newline="\r\n")
    assert vars(Run.load(tmp_path)) == {**vars(Run.load(FIXTURE)), "folder": tmp_path}


@pytest.mark.sweep
def test_unequal_sides_get_a_model_each_and_a_run_can_be_replaced(result_of):
    shutil.copytree(FIXTURE, "run")
    Path("run/notes.txt").write_text("mine")
    game = "zoo/matrix --set payoffs=[[0,-1,0],[1,0,1]]"
    done = result_of(f"train {game} {SMALL} --steps 5120 --out run --overwrite")
    assert done["sides"] == ["player_0", "player_1"]
    for before, after in zip(done["before"], done["after"], strict=True):
        assert after["mean_return"] > before["mean_return"] + 0.3
    assert [len(pool) for pool in Run.load("run").populations.values()] == [22, 22]
    assert Path("run/notes.txt").read_text() == "mine"
    assert result_of("evaluate run --greedy")["nash_conv"] == 0
    page = Path(result_of("report run")["file"]).read_text()
    assert all(f"After as {side}" in page for side in done["sides"])


@pytest.mark.parametrize("place", ["gc.callbacks.append(press); gc.collect()", "swallow()"])
def test_ctrl_c_stops_a_command_that_drops_the_exception(place):
    script = f"""
import gc, signal, sys, time
import zoo_bridge
from zoo_bridge.cli import main

def press(*_):
    signal.raise_signal(signal.SIGINT)

def swallow():
    try:
        press()
    except BaseException:
        pass

def env_ids(suite):
    {place}
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
zoo_bridge.env_ids, sys.argv[1:] = env_ids, ["list"]
sys.exit(main())
"""
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": ""}
    assert subprocess.run([sys.executable, "-c", script], env=env, timeout=120).returncode == 130


@pytest.mark.sweep
@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_bar_and_sigterm_saves(tmp_path):
    ours, theirs = os.openpty()
    line = f"-m zoo_bridge.cli train {GAME} --steps 1e9 --episodes 0 --json --out".split()
    env = {"JAX_COMPILATION_CACHE_DIR": "", **os.environ, "TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(
        [sys.executable, *line, tmp_path], stdout=subprocess.PIPE, stderr=theirs, env=env
    ) as process:
        os.close(theirs)
        try:
            screen = b""
            while b"0%" not in screen:
                screen += os.read(ours, 4096)
        finally:
            process.terminate()
        with open(ours, "rb") as terminal, pytest.raises(OSError, match="Input/output"):
            terminal.read()  # until the process has gone
        result = json.load(process.stdout)
    assert (process.returncode, result["interrupted"]) == (130, True)
    assert Run.load(tmp_path).steps == result["steps"]
