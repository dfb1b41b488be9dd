import os
import subprocess
import sys

import pytest

import zoo_bridge as zb
from tests.suites.playing import assert_cut_off_after, play
from zoo_bridge.core.errors import InvalidArgumentError, MissingExtraError, UnknownIdError

PLUGIN = """
from zoo_bridge import make as built_in

class Table:
    rounds = 4

def env_ids():
    return ["pennies"]

def make(name, rounds=1):
    return built_in("zoo/matrix", payoffs=[[1, -1], [-1, 1]], rounds=rounds)

def wrap(upstream):
    return make("pennies", upstream.rounds) if isinstance(upstream, Table) else None
"""


def run_python(code):
    # JAX itself would report an accelerator that it cannot use.
    variables = {**os.environ, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=variables, check=False
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("pgx/connect4", "pgx/connect_four"),
        ("pxg/connect_four", "pgx/connect_four"),
        ("connect_four", "pgx/connect_four"),
        ("gymnax/cartpole-v1", "gymnax/CartPole-v1"),
        ("jumanji/Snake-v0", "jumanji/Snake-v1"),
    ],
)
def test_a_bad_id_suggests_the_nearest(given, meant):
    with pytest.raises(UnknownIdError, match=f"{given!r}. Did you mean {meant!r}"):
        zb.make(given)


def test_a_bad_suite_suggests_the_nearest():
    with pytest.raises(UnknownIdError, match="Did you mean 'jumanji'"):
        zb.env_ids("jumanjii")


def test_what_is_no_id_or_no_game_is_refused():
    with pytest.raises(InvalidArgumentError, match=r"zb\.wrap"):
        zb.make(3)
    with pytest.raises(InvalidArgumentError, match="not an environment of a known suite"):
        zb.wrap(object())


def test_wrap_takes_an_id_too():
    assert zb.wrap("zoo/kuhn_poker").name == "zoo/kuhn_poker"


def test_ids_are_unique_and_carry_their_suite():
    ids = zb.env_ids()
    assert len(ids) == len(set(ids))
    assert {name.partition("/")[0] for name in ids} >= {
        "brax",
        "funcenv",
        "gymnax",
        "jaxmarl",
        "jumanji",
        "pgx",
        "zoo",
    }
    assert zb.env_ids("pgx") == [name for name in ids if name.startswith("pgx/")]


@pytest.mark.parametrize(
    "env_id",
    ["pgx/hex", "jumanji/Snake-v1", "gymnax/CartPole-v1", "jaxmarl/MPE_simple_spread_v3"],
)
def test_a_missing_extra_gives_the_install_command(env_id, monkeypatch):
    suite = env_id.partition("/")[0]
    zb.env_ids()
    for module in list(sys.modules):
        if f"{module}.".startswith((f"zoo_bridge.suites.{suite}.", f"{suite}.")):
            monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, suite, None)
    with pytest.raises(MissingExtraError, match=rf'pip install "\.\[{suite}\]"'):
        zb.make(env_id)
    assert env_id not in zb.env_ids()


def test_max_cycles_cuts_off_a_game_without_a_limit_of_its_own():
    env = zb.make("pgx/tic_tac_toe", max_cycles=3)
    assert (env.name, env.time_limit) == ("pgx/tic_tac_toe", 3)
    assert_cut_off_after(play(env), 3)


def test_an_end_by_the_rules_on_the_last_cycle_terminates():
    moves = play(zb.make("pgx/tic_tac_toe", max_cycles=7), policy=lambda index: index)
    assert len(moves) - 1 == 7
    assert moves[-1].timestep.terminated.all()


@pytest.mark.parametrize("max_cycles", [0, -1, 2.5, True, "3", 10**10, float("inf")])
def test_a_bad_max_cycles_is_refused(max_cycles):
    with pytest.raises(InvalidArgumentError, match="max_cycles must be a whole number"):
        zb.make("pgx/tic_tac_toe", max_cycles=max_cycles)


def test_a_third_party_adds_a_suite_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "parlour_games.py").write_text(PLUGIN)
    metadata = tmp_path / "parlour_games-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: parlour-games\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[zoo_bridge.suites]\nparlour = parlour_games\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert zb.env_ids("parlour") == ["parlour/pennies"]
    assert "parlour/pennies" in zb.env_ids()
    assert_cut_off_after(play(zb.make("parlour/pennies", rounds=5, max_cycles=2)), 2)
    assert len(play(zb.wrap(sys.modules["parlour_games"].Table()))) - 1 == 4
    with pytest.raises(UnknownIdError, match="parlour/pennies"):
        zb.make("parlour/penies")


def test_importing_loads_no_suite_and_making_prints_nothing():
    result = run_python(
        "import sys, zoo_bridge as zb\n"
        "heavy = {'jaxmarl', 'pgx', 'jumanji', 'gymnax', 'torch', 'matplotlib'}\n"
        "assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()\n"
        "for name in ['pgx/tic_tac_toe', 'jumanji/Snake-v1', 'gymnax/CartPole-v1']:\n"
        "    zb.make(name)\n"
        "print('still heard')\n"
    )
    assert (result.stdout, result.stderr) == ("still heard\n", "")
