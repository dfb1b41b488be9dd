import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo_bridge as zb
from tests.ecosystem.consumers import require
from tests.suites import playing
from tests.suites.oracles import assert_agrees, ending
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError

require("craftax")
make_theirs = require("craftax.craftax_env").make_craftax_env_from_name
CLASSIC = "Craftax-Classic-Symbolic-v1"


@pytest.fixture(scope="module")
def classic():
    return zb.make(f"craftax/{CLASSIC}", max_cycles=5)


@pytest.mark.parametrize("env_id", playing.ids(zb.env_ids("craftax"), {f"craftax/{CLASSIC}"}))
def test_every_game_is_craftaxs_own(env_id):
    game = make_theirs(env_id.partition("/")[2], auto_reset=False)
    params = game.default_params.replace(max_timesteps=20)

    def step(state, action, key):
        observation, state, reward, done, _ = game.step(key, state, action, params)
        return state, observation, reward, done

    env = zb.make(env_id, max_cycles=20)
    moves = assert_agrees(env, lambda key: game.reset(key, params)[::-1], step)
    assert ending(moves) == (20, "truncated")


@pytest.mark.parametrize(
    ("clock", "health", "flags"),
    [(1, 0, (True, False)), (4, 0, (True, False)), (4, 9, (False, True))],
)
def test_death_terminates_also_at_the_limit_and_the_end_has_the_achievements(
    classic, clock, health, flags
):
    key = jax.random.key(0)
    state, _ = playing.reset(classic, key)
    state = state.replace(
        timestep=jnp.int32(clock),
        player_health=jnp.int32(health),
        achievements=state.achievements.at[0].set(True),
    )
    _, last = playing.step(classic, state, {"agent_0": np.int32(0)}, key)
    assert (last.terminated[0], last.truncated[0]) == flags
    assert (last.info["Achievements/collect_wood"], last.info["Achievements/eat_cow"]) == (100, 0)


def test_an_episode_that_a_wrapper_cuts_off_has_its_achievements(classic):
    key, env = jax.random.key(0), zb.wrappers.TimeLimit(classic, 1)
    state, _ = playing.reset(env, key)
    game = state.inner.replace(achievements=state.inner.achievements.at[0].set(True))
    _, last = playing.step(env, state._replace(inner=game), {"agent_0": np.int32(0)}, key)
    assert last.truncated[0]
    assert (last.info["Achievements/collect_wood"], last.info["Achievements/eat_cow"]) == (100, 0)
    assert last.info["score"] == pytest.approx(101 ** (1 / 22) - 1, rel=1e-4)


@pytest.mark.sweep
def test_a_strong_player_stays_inside_the_space():
    env = zb.make("craftax/Craftax-Symbolic-v1")
    state, _ = playing.reset(env, jax.random.key(0))
    seen = env.upstream.get_obs(state.replace(sword_enchantment=2, player_health=13.0))
    assert seen.max() == 2
    assert env.observation_space("agent_0").contains(np.asarray(seen))


def test_a_subclass_keeps_its_step_env_and_loses_the_auto_reset():
    class Generous(type(make_theirs(CLASSIC, auto_reset=True))):
        def step_env(self, key, state, action, params):
            seen, state, _, _, info = super().step_env(key, state, action, params)
            return seen, state, 7.0, state.timestep == 2, info

    moves = playing.play(zb.wrap(Generous()))
    assert ending(moves) == (2, "terminated")
    assert (moves[-1].timestep.reward[0], moves[-1].state.timestep) == (7, 2)

    Generous.step = lambda *arguments: None
    with pytest.raises(IncompatibleError, match="may reset by itself"):
        zb.wrap(Generous())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zombies": 1}, "no option 'zombies'"),
        ({"max_cows": 1.5}, "max_cows must be a whole number"),
        ({"always_diamond": "no"}, "True or False"),
        ({"max_timesteps": 5, "max_cycles": 6}, "contradict"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        zb.make(f"craftax/{CLASSIC}", **options)


def test_options_reach_both_records():
    env = zb.make(f"craftax/{CLASSIC}", map_size=[32, 32], max_timesteps=1e3)
    assert jax.eval_shape(env.reset, jax.random.key(0))[0].map.shape == (32, 32)
    assert env.time_limit == 1000
