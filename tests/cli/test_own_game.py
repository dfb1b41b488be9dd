"""Games that are given as `file.py:Name` or `package.module:Name`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest

import zoo_bridge as zb
from tests.cli.games import contents
from zoo_bridge.cli.training import run_folder
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import Population
from zoo_bridge.training import Run, train

pytestmark = pytest.mark.usefixtures("_own_imports")

GAME = """
from pathlib import Path

from stakes import table
from zoo_bridge.games import MatrixGame

Path("imported").touch()


class Duel(MatrixGame):
    def __init__(self, stake=1):
        super().__init__(table(stake))

    def _view(self, state, seat):
        return super()._view(state, seat)


def long_duel(rounds):
    return MatrixGame(table(1), rounds)
"""
STAKES = "def table(stake):\n    return [[0, -stake], [stake, 0]]\n"


def write(path, code=GAME):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(code)
    Path(path).with_name("stakes.py").write_text(STAKES)


def test_a_class_or_a_factory_from_a_file_or_a_module(result_of):
    write("a:b/duel.py")
    write("lab/games.py", GAME.replace("from stakes", "from .stakes"))
    assert result_of("info a:b/duel.py:long_duel --set rounds=3")["time_limit"] == 3
    assert (
        result_of("info lab.games:long_duel --set rounds=3 --set max_cycles=2")["time_limit"] == 2
    )
    assert run_folder(None, r"C:\lab\duel.py:Duel") == Path("runs/duel_Duel")


@pytest.mark.parametrize(
    ("game", "code", "words"),
    [
        ("duel.py:Duel", "def broken(:", "SyntaxError"),
        ("duel.py:Duel", "\nimport nowhere", "No module named 'nowhere' (line 2)"),
        ("duel.py:Duel", "raise SystemExit(3)", "cannot be imported"),
        ("duel.py:Duel", "def duel(): ...", "Did you mean 'duel'"),
        ("duel.py:Duel", "def Duel(): return 3", "gives no game"),
        ("duel.py:Duel", "def Duel(): 1 / 0", "ZeroDivisionError"),
        ("duel.py:Duel --set steak=1", "def Duel(stake=1): ...", "['stake', 'max_cycles']"),
        ("duel.py", "", "duel.py:MyGame"),
        ("dual.py:Duel", "", "no file dual.py"),
        ("lost.duel:Duel", "", "No module named 'lost'"),
    ],
)
def test_a_game_that_cannot_be_built_is_one_line(game, code, words, error_of):
    Path("duel.py").write_text(code)
    assert words in error_of(f"train {game}")
    assert list(Path().iterdir()) == [Path("duel.py")]


def test_a_run_names_its_game_and_never_imports_it(shell, error_of):
    write("duel.py")
    arguments = {"copies": 2, "episodes": 0, "progress": lambda *_: False}
    train("duel.py:Duel", "run", options={"stake": 2}, **arguments)
    duel = sys.modules.pop("duel").Duel
    Path("imported").unlink()
    assert "--game duel.py:Duel" in error_of("evaluate run")
    assert "--game duel.py:Duel" in error_of("evaluate run/pool_0")
    assert "another game" in error_of("evaluate zoo/matrix --against run")
    assert "latest" in Run.load("run").populations
    document = json.loads(Path("run/run.json").read_text())
    shutil.copytree("run", "edited")
    Path("edited/run.json").write_text(json.dumps({**document, "game": {"id": "duel.py:Duel"}}))
    assert "never loads" in error_of("evaluate edited")
    assert not Path("imported").exists()

    write("moved/fight.py", f"# A comment.\n{GAME}")
    status, out, err = shell("evaluate run --game moved/fight.py:Duel --episodes 2 --json")
    assert (status, "Warning" in err) == (0, False)
    assert json.loads(out)["nash_conv"] == pytest.approx(2, abs=0.5)  # of stake=2
    before = contents("run")
    assert "'stake': 3" in error_of("evaluate run --game duel.py:Duel --set stake=3")
    assert "'stake': 3" in error_of("train duel.py:Duel --set stake=3 --out run --resume")
    assert "not Duel" in error_of("evaluate run --game duel.py:long_duel --set rounds=1")
    assert "another game" in error_of("evaluate run --game zoo/matrix")
    with pytest.raises(zb.ZooBridgeError, match=r"Duel\.payoffs has other values"):
        train(duel(stake=1), "run", resume=True)
    assert contents("run") == before
    assert train(duel(stake=2), "run", resume=True, **arguments).recipe.id == "duel.py:Duel"
    write("changed.py", GAME.replace("super()._view", "0.5 * super()._view"))
    with pytest.raises(zb.ZooBridgeError, match="computes something else"):
        Run.load("run", "changed.py:Duel")
    assert "--other-game" in error_of("evaluate run --game changed.py:Duel")
    assert "--other-game" in error_of("train changed.py:Duel --out run --resume")
    (said,) = train("changed.py:Duel", "run", resume=True, other_game=True, **arguments).notes
    assert said in shell("evaluate run --game changed.py:Duel --episodes 2").out


@pytest.mark.sweep
def test_a_league_and_a_pool_take_their_game_again(result_of, error_of):
    write("duel.py")
    result_of("league duel.py:Duel --set stake=2 --iterations 0 --solver nash --out it")
    assert "--game" in error_of("evaluate it")
    assert "another game" in error_of("league duel.py:Duel --set stake=1 --out it --resume")
    assert result_of("league duel.py:Duel --out it --resume --iterations 1")["nash_conv"] == 0
    pool = Population(sys.modules["duel"].Duel(2))
    pool.add("random", RandomPolicy())
    pool.save("pool")
    assert "other values" in error_of("evaluate pool --game duel.py:Duel")
    assert (
        result_of("evaluate pool --game duel.py:Duel --set stake=2 --episodes 2")["nash_conv"] == 2
    )


@pytest.mark.sweep
def test_a_file_and_its_siblings_travel_with_the_game(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("lab/duel.py")
    sent = cloudpickle.dumps(zb.make("lab/duel.py:Duel"))
    script = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer))(3).payoffs.max())"
    root = Path(zb.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", script], input=sent, cwd=root) == b"3.0\n"


@pytest.mark.sweep
def test_a_suites_instance_is_trained_and_recognised(tmp_path):
    from jaxmarl.environments import SimpleSpreadMPE

    train(SimpleSpreadMPE(max_steps=3), tmp_path, 1, copies=2, episodes=2)
    assert train(SimpleSpreadMPE(max_steps=3), tmp_path, 65, resume=True).steps == 128
    with pytest.raises(zb.ZooBridgeError, match="another game"):
        Run.load(tmp_path, SimpleSpreadMPE(max_steps=3, local_ratio=0.1))
