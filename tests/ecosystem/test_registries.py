"""Our ids through `gymnasium.make`, `make_vec`, SB3's `make_vec_env` and `pettingzoo.make`."""

import gymnasium
import numpy as np
import pettingzoo
import pytest
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.env_util import make_vec_env

import zoo_bridge as zb
from tests.ecosystem.games import Drawn, parallel_episode
from zoo_bridge import games
from zoo_bridge.adapters.gymnasium import VectorAdapter
from zoo_bridge.registration import KNOWN_IDS, registered_id

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Blind(Drawn):
    can_render = False


@pytest.fixture
def own_ids(monkeypatch):
    """`zoo/solo` and `zoo/blind`, registered as a plug-in's ids would be."""
    monkeypatch.setitem(games._GAMES, "solo", lambda: Drawn(1))
    monkeypatch.setitem(games._GAMES, "blind", lambda: Blind(1))
    zb.register("zoo/solo", "zoo/blind")
    yield
    for registry in (gymnasium.registry, pettingzoo.aec_registry, pettingzoo.parallel_registry):
        del registry["zoo/solo"], registry["zoo/blind"]


def test_every_id_of_the_suites_is_in_both_registries():
    installed = tuple({env_id.partition("/")[0] + "/" for env_id in zb.env_ids()})
    assert sorted(one for one in KNOWN_IDS if one.startswith(installed)) == sorted(zb.env_ids())
    for env_id in KNOWN_IDS:
        name = registered_id(env_id)
        specs = gymnasium.spec(name), *(pettingzoo.spec(api, name) for api in ("aec", "parallel"))
        assert [spec.kwargs for spec in specs] == [{"env_id": env_id}] * 3


def test_registering_again_changes_nothing():
    before = gymnasium.spec("zoo/matrix")
    zb.register("zoo/matrix")
    assert gymnasium.spec("zoo/matrix") is before


def test_gymnasium_makes_a_suite_s_game_with_options_a_limit_and_frames():
    env = gymnasium.make(
        "zoo_bridge:jumanji/Snake-v1", num_rows=7, max_cycles=1, render_mode="rgb_array"
    )
    observation, info = env.reset(seed=0)
    assert observation["grid"].shape[:2] == (7, 12)
    *_, terminated, truncated, _ = env.step(env.action_space.sample(info["action_mask"]))
    assert (terminated, truncated) == (False, True)
    assert env.render().shape[2] == 3


@pytest.mark.usefixtures("own_ids")
def test_gymnasium_collects_frames_and_remakes_from_the_spec():
    env = gymnasium.make("zoo/solo", render_mode="rgb_array_list")
    first, _ = env.reset(seed=3)
    env.step(0)
    assert [frame[0, 0, 0] for frame in env.render()] == [0, 40]
    np.testing.assert_array_equal(gymnasium.make(env.spec).reset(seed=3)[0], first)


@pytest.mark.parametrize("limit", ["max_cycles", "max_episode_steps"])
def test_make_vec_gives_the_native_batch(limit):
    options = {"rounds": 9, limit: 2, "autoreset_mode": AutoresetMode.SAME_STEP}
    venv = gymnasium.make_vec("zoo_bridge:zoo/matrix", num_envs=3, **options)
    assert isinstance(venv, VectorAdapter)
    assert (venv.num_envs, venv.metadata["autoreset_mode"]) == (6, AutoresetMode.SAME_STEP)
    venv.reset(seed=0)
    assert [venv.step(np.zeros(6, int))[3].all() for _ in range(4)] == [False, True] * 2


@pytest.mark.usefixtures("own_ids")
def test_the_native_batch_plays_the_games_of_gymnasium_s_own():
    native = gymnasium.make_vec("zoo/solo", num_envs=2)
    looped = gymnasium.make_vec("zoo/solo", num_envs=2, vectorization_mode="sync")
    np.testing.assert_allclose(native.reset(seed=4)[0], looped.reset(seed=4)[0], rtol=1e-6)
    for _ in range(15):
        ours, theirs = (venv.step(np.array([0, 2]))[:4] for venv in (native, looped))
        for found, expected in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.usefixtures("own_ids")
@pytest.mark.parametrize(("name", "render_mode"), [("solo", "rgb_array"), ("blind", None)])
def test_sb3_makes_games_that_can_draw_and_games_that_cannot(name, render_mode):
    venv = make_vec_env(f"zoo_bridge:zoo/{name}", 2, seed=0, env_kwargs={"max_cycles": 1})
    first = venv.reset()
    assert not np.array_equal(*first)
    assert [info["TimeLimit.truncated"] for info in venv.step(np.zeros(2, int))[3]] == [True] * 2
    assert venv.render_mode == render_mode


def test_pettingzoo_makes_both_apis_with_options_and_a_limit():
    options = {"payoffs": [[5, 0], [0, 1]], "rounds": 9, "max_cycles": 3}
    env = pettingzoo.make("parallel", "zoo/matrix", **options)
    _, steps = parallel_episode(env, 0, lambda *_: 0)
    assert [rewards["player_0"] for _, rewards, *_ in steps] == [5] * 3
    assert all(steps[-1][3].values())
    assert pettingzoo.make("aec", "zoo/matrix", **options).action_space("player_1").n == 2


@pytest.mark.parametrize("api", ["aec", "parallel"])
def test_pettingzoo_takes_a_suite_s_own_spelling_and_the_adapter_s_options(api):
    env = pettingzoo.make(api, "jaxmarl/MPE_simple_spread_v3", render_mode="rgb_array")
    assert (len(env.possible_agents), env.render_mode) == (3, "rgb_array")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gymnasium.make("zoo/matrix"), "to_parallel"),
        (lambda: gymnasium.make_vec("zoo/matrix", 2, round=2), "no option 'round'"),
        (lambda: pettingzoo.make("aec", "zoo/matrix", round=2), "no option 'round'"),
        (lambda: pettingzoo.make("aec", "zoo/matrix", render_mode="rgb_array"), "cannot render"),
    ],
)
def test_our_refusals_reach_the_caller(make, message):
    with pytest.raises(zb.ZooBridgeError, match=message):
        make()
