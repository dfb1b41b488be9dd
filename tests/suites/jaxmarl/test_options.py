"""An option takes effect or is refused, and nothing is printed on the way."""

import os
import subprocess
import sys

import pytest

import zoo_bridge as zb
from zoo_bridge.core.errors import InvalidArgumentError, MissingExtraError, UnknownIdError

SPREAD = "MPE_simple_spread_v3"
TALKATIVE = ["ant_4x2", "overcooked_v2", "hanabi", "storm", "storm_2p", "storm_np", "jaxnav"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (SPREAD, {"terminate_on_success": True}, "no option 'terminate_on_success'.*local_ratio"),
        (SPREAD, {"rad": 1}, "no option 'rad'"),
        (SPREAD, {"N": 0}, "N must be a whole number"),
        (SPREAD, {"N": 4, "num_agents": 3}, "N already sets num_agents"),
        (SPREAD, {"max_cycles": 5, "max_steps": 9}, "max_cycles=5 and max_steps=9 contradict"),
        (SPREAD, {"action_type": "continuous"}, "action_type must be one of"),
        (SPREAD, {"continuous_actions": "no"}, "continuous_actions must be one of"),
        (SPREAD, {"local_ratio": 2}, "local_ratio must be between"),
        (SPREAD, {"max_steps": -3}, "max_steps must be a whole number"),
        ("SMAX", {"max_steps": 2.5}, "max_steps must be a whole number"),
        ("overcooked", {"max_steps": 0}, "max_steps must be a whole number"),
        ("MPE_simple_tag_v3", {"N": 4}, "no option 'N'.*num_good"),
        ("MPE_simple_facmac_3a_v1", {"continuous_actions": False}, "no option"),
        ("SMAX", {"scenario": "3m", "num_allies": 4}, "scenario already sets num_allies"),
        ("SMAX", {"enemy_shoots": False}, "no option 'enemy_shoots'"),
        ("HeuristicEnemySMAX", {"attack_mode": "weakest"}, "attack_mode must be one of"),
        ("LearnedPolicyEnemySMAX", {}, "policy=.*OpponentWrapper"),
        ("hopper_3x1", {"auto_reset": True}, "auto_reset must be"),
        ("hopper_3x1", {"batch_size": 4}, "no option 'batch_size'.*healthy_reward"),
        ("hopper_3x1", {"homogenisation_method": "pad"}, "homogenisation_method must be"),
        ("overcooked", {"shaped_reward_weight": float("nan")}, "must be a number"),
        ("hanabi", {"num_moves": 5}, "no option 'num_moves'"),
        ("storm", {"num_agents": 9}, "from 2 to 8"),
        ("storm_2p", {"num_agents": 3}, "from 2 to 2"),
        ("storm_np", {"cnn": False}, "no option 'cnn'"),
        ("coin_game", {"num_inner_steps": 0}, "num_inner_steps must be"),
        ("jaxnav", {"act_type": "discrete"}, "act_type must be one of"),
        ("jaxnav", {"normalise_obs": False}, "no option 'normalise_obs'"),
    ],
)
def test_refused(name, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        zb.make(f"jaxmarl/{name}", **options)


@pytest.mark.parametrize(
    ("name", "options", "nearest"),
    [
        ("SMAX", {"scenario": "2s3"}, "2s3z"),
        ("overcooked_v2", {"layout": "cramped"}, "cramped_room"),
    ],
)
def test_an_unknown_name_gets_the_nearest_ones(name, options, nearest):
    with pytest.raises(UnknownIdError, match=nearest):
        zb.make(f"jaxmarl/{name}", **options)


def test_jaxrobotarium_names_its_package():
    with pytest.raises(MissingExtraError, match="jaxrobotarium"):
        zb.make("jaxmarl/JaxRobotarium_navigation")


def run_python(code):
    # JAX itself would report an accelerator that it cannot use.
    variables = {**os.environ, "JAX_PLATFORMS": "cpu"}
    return subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=variables, check=False
    )


@pytest.mark.sweep
def test_without_brax_only_mabrax_is_refused():
    result = run_python(
        "import sys; sys.modules['brax'] = None; import zoo_bridge as zb\n"
        "print(zb.make('jaxmarl/coin_game').time_limit); zb.make('jaxmarl/ant_4x2')"
    )
    assert result.stdout == "100\n"
    assert "MissingExtraError" in result.stderr
    assert 'pip install ".[mabrax]"' in result.stderr


@pytest.mark.parametrize(
    "names",
    [
        ["jaxmarl/overcooked", "pgx/tic_tac_toe", "jumanji/Snake-v1", "gymnax/CartPole-v1"],
        pytest.param(
            [f"jaxmarl/{name}" for name in TALKATIVE],
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_importing_and_building_print_nothing_and_leave_the_streams_and_backend(names):
    result = run_python(
        "import io, sys, matplotlib, zoo_bridge as zb\n"
        "matplotlib.use('svg')\n"
        "mine = sys.stdout = io.StringIO()\n"
        f"games = [zb.make(name) for name in {names}]\n"
        "import jax; game = zb.make('jaxmarl/coin_game')\n"
        "game.render(jax.jit(game.reset)(jax.random.key(0))[0])\n"
        "print(sys.stdout is mine, repr(mine.getvalue()), matplotlib.get_backend(),"
        " file=sys.__stdout__)"
    )
    assert (result.stdout, result.stderr) == ("True '' svg\n", "")
