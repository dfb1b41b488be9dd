import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import typer

from zoo_bridge.cli.flags import assignments, count
from zoo_bridge.cli.output import show
from zoo_bridge.cli.training import run_folder
from zoo_bridge.games import KuhnPoker


def test_help_imports_nothing_heavy():
    script = """
import sys
from zoo_bridge.cli import main
from zoo_bridge.cli.app import app
assert main([]) == 0
for command in app.registered_commands:
    assert main([command.name, "--help"]) == 0
print({"jax", "numpy", "torch", "gymnasium", "matplotlib"} & sys.modules.keys())
"""
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": ""}
    out = subprocess.check_output([sys.executable, "-c", script], text=True, env=env)
    assert out.endswith("set()\n")
    for name in ("list", "info", "check", "train", "league", "evaluate", "record", "report"):
        assert f"Usage: zoo-bridge {name} " in out


def test_a_second_start_reuses_the_compiled_code(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env |= {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_LOG_COMPILES": "1",
        "JAX_EXPLAIN_CACHE_MISSES": "1",
    }
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"  # or the machine's speed would decide
    command = [sys.executable, "-m", "zoo_bridge.cli", "check", "zoo/rock_paper_scissors"]
    first, second = (
        subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr.lower()
        for _ in range(2)
    )
    assert "compilation cache miss" in first
    assert "compilation cache hit" in second
    assert "compilation cache miss" not in second
    assert list((tmp_path / "zoo_bridge" / "jax").iterdir())


def test_list_and_info(shell, result_of):
    assert "zoo/kuhn_poker" in shell("list zoo").out.splitlines()
    assert result_of("list zoo")["ids"] == shell("list zoo").out.split()
    assert "Discrete(2), masked" in shell("info zoo/kuhn_poker").out
    game = result_of("info zoo/matrix --set rounds=5e0 --set", "payoffs=[[1, 2, 3], [4, 5, 6]]")
    assert (game["time_limit"], game["turn_based"]) == (5, False)
    actions = [agent["action_space"] for agent in game["agents"].values()]
    assert actions == ["Discrete(2)", "Discrete(3)"]


def test_check_fails_for_a_game_that_breaks_the_protocol(shell, result_of, monkeypatch):
    assert result_of("check zoo/rock_paper_scissors")["ok"]
    view = KuhnPoker._view
    monkeypatch.setattr(KuhnPoker, "_view", lambda *arguments: 2 * view(*arguments))
    status, out, _ = shell("check zoo/kuhn_poker")
    assert status == 1
    assert "observation" in out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("info", "Missing argument"),
        ("info zoo/kuhn", "zoo/kuhn_poker"),
        ("list zo", "Did you mean 'zoo'"),
        ("info zoo/matrix --set round=2", "rounds"),
        ("info zoo/matrix --set rounds", "key=value"),
        ("info zoo/matrix --set rounds=1 --set rounds=2", "twice"),
        ("info zoo/matrix --set payoffs=[[1,2]", "neither JSON nor Python"),
        ("train zoo/matrix --steps 1.5", "whole number"),
        ("train zoo/matrix --steps 0", "steps"),
        ("train zoo/matrix --copies 1e9", "copies"),
        ("train zoo/matrix --copies 5e5 --set payoffs=[[" + "0," * 50_000 + "0]]", "GiB of memory"),
        ("train zoo/matrix --ppo n_epochs=1e30", "n_epochs must be a whole number from 1 to"),
        ("train zoo/matrix --ppo batch_size=2.5", "whole number"),
        ("train zoo/matrix --seed 1e30", "from 0 to 9e18"),
        ("train zoo/matrix --ppo gama=0.9", "Did you mean 'gamma'"),
        ("train zoo/matrix --ppo gamma=2", "from 0 to 1"),
        ("train zoo/matrix --ppo net_arch=64", "list"),
        ("train zoo/matrix --set rounds=NaN", "finite"),
        ("train zoo/matrix --matchmaker pfsp", "pfsp_hard"),
        ("train zoo/matrix --resume --overwrite", "--resume or --overwrite"),
        ("league zoo/kuhn_poker --solver nsah", "Did you mean 'nash'"),
        ("league zoo/kuhn_poker --solver nash --timesteps 5", "exact oracle"),
        ("evaluate nowhere", "not a run"),
        ("evaluate zoo/kuhn_poker --side dealer", "player_0"),
        ("evaluate zoo/kuhn_poker --against best", "no policy 'best'"),
        ("evaluate zoo/kuhn_poker --episodes 0", "episodes"),
        ("evaluate zoo/kuhn_poker --greedy", "SB3"),
        ("evaluate gymnax/Pendulum-v1 --set l=0 --episodes 4 --json", "NaN"),
        ("record zoo/kuhn_poker", "cannot render"),
        ("record zoo/kuhn_poker --out film.avi", ".gif or .mp4"),
        ("record zoo/kuhn_poker --fps nan", "from 0.1 to 50"),
        ("bench snek", "'snake'"),
        ("bench --seconds inf", "finite"),
        ("bench --copies 1e7", "from 1 to"),
        ("report nowhere", "not the folder"),
        ("report .", "not a run"),
    ],
    ids=lambda text: text[:50],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(line, message, error_of, tmp_path):
    assert message in error_of(line)
    assert not list(tmp_path.iterdir())


def test_an_allocation_that_fails_all_the_same_is_one_line(error_of, monkeypatch):
    monkeypatch.setattr(KuhnPoker, "_view", lambda *_: np.empty(2**60, np.uint8))
    assert "Out of memory" in error_of("info zoo/kuhn_poker")


def test_json_has_null_for_what_is_not_finite(capsys):
    show({"values": np.array([1.5, np.nan, -np.inf]), "name": "NaN"}, {}, as_json=True)
    assert capsys.readouterr().out == '{"values": [1.5, null, null], "name": "NaN"}\n'


def test_text_that_the_output_cannot_encode_is_escaped():
    script = (
        "from zoo_bridge.cli import main, output; main(); "
        r"output.show({}, {'name': 'caf\xe9\x1b'}, as_json=False)"
    )
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    out = subprocess.check_output([sys.executable, "-c", script], text=True, env=env)
    assert out.splitlines()[-1] == r"name  caf\xe9\x1b"


def test_the_default_folder_suits_windows_unless_the_run_has_one_already(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_folder(None, "jaxmarl/humanoid_9|8") == Path("runs/jaxmarl_humanoid_9_8")
    assert run_folder(None, 'own/a<>:"\\?*', "_league") == Path("runs/own_a________league")
    (earlier := Path("runs/jaxmarl_humanoid_9|8")).mkdir(parents=True)
    assert run_folder(None, "jaxmarl/humanoid_9|8") == earlier


def test_values_as_people_type_them():
    texts = [
        "a=3",
        "b=1e-3",
        "c=False",
        "d=TRUE",
        "e=None",
        "f=2s3z",
        "g = [1, 2]",
        "h='3'",
        "i=x=y",
    ]
    expected = [3, 0.001, False, True, None, "2s3z", [1, 2], "3", "x=y"]
    assert list(assignments(texts).items()) == list(zip("abcdefghi", expected, strict=True))
    assert [count(text) for text in ("2e6", "2_000_000", "1.5e3")] == [2_000_000, 2_000_000, 1500]
    for text in ("-1", "nan", "inf", "1e999999999", "1,000", ""):
        with pytest.raises(typer.BadParameter):
            count(text)
