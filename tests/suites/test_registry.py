import sys

import pytest

import zoo_bridge as zb
from tests.suites.playing import assert_cut_off_after, play
from zoo_bridge.core.errors import InvalidArgumentError, MissingExtraError, UnknownIdError
from zoo_bridge.suites.registry import unsafe_options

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


OWN_GAMES = """
import zoo_bridge as zb

def pennies(max_cycles=5):
    return zb.wrappers.TimeLimit(zb.make("zoo/matrix", rounds=99), max_cycles)

def short(steps=5):
    return pennies(steps)

def poker():
    return zb.make("zoo/kuhn_poker")

def lenient(**options):
    return zb.make("zoo/matrix", rounds=options.get("rounds", 1))
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own_games.py").write_text(OWN_GAMES)
    return f"{tmp_path}/own_games.py"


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


def test_max_cycles_takes_effect_in_a_users_game_or_is_refused(own):
    assert zb.make(f"{own}:pennies", max_cycles=20).time_limit == 20
    assert zb.make(f"{own}:short", max_cycles=3).time_limit == 3
    assert zb.make(f"{own}:poker", max_cycles=20).time_limit == 3  # its rules end it
    with pytest.raises(InvalidArgumentError, match="has a limit of 5 steps"):
        zb.make(f"{own}:short", max_cycles=20)


def test_an_option_that_a_users_game_would_swallow_is_refused(own):
    assert zb.make(f"{own}:lenient", rounds=4).time_limit == 4
    with pytest.raises(InvalidArgumentError, match=r"'ronuds' .* never uses it"):
        zb.make(f"{own}:lenient", ronuds=4)


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("jaxmarl/SMAX", {"walls_cause_death": "false"}, "True or False"),
        ("jaxmarl/SMAX", {"unit_type_health": [1, 2]}, "each of the 6 unit types"),
        ("jaxmarl/jaxnav", {"goal_rew": [1, 2]}, "one number"),
        ("brax/ant", {"ctrl_cost_weight": [1, 2]}, "one number"),
    ],
)
def test_an_option_of_another_shape_or_kind_is_refused(env_id, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        zb.make(env_id, **options)


@pytest.mark.parametrize(
    ("env_id", "options", "unsafe"),
    [
        ("jaxmarl/overcooked", {"layout": "coord_ring", "max_steps": 9}, []),
        ("jaxmarl/jaxnav", {"map_params": {"map_size": [5, 5], "fill": None}}, []),
        ("jaxmarl/jaxnav", {"map_params": {"dir_path": "maps"}}, ["map_params"]),
        ("pgx/bridge_bidding", {"dds_results_table_path": "a.npy"}, ["dds_results_table_path"]),
        ("parlour/pennies", {"layout": ["a"], "by": {"a": 1}, "rounds": 2}, ["layout", "by"]),
        ("tag.py:env", {"teams": {"cats": ["cat_0", "cat_1"], "mice": ["mouse"]}}, []),
        ("tag.py:env", {"teams": [["cat_0"], ["mice.pickle"]]}, ["teams"]),
        ("tag.py:env", {"teams": "roster"}, ["teams"]),
    ],
)
def test_text_counts_as_a_file_name_unless_a_suite_takes_it_as_a_word(env_id, options, unsafe):
    assert unsafe_options(env_id, options) == unsafe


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
