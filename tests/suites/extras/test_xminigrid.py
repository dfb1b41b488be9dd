import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo_bridge as zb
from tests.ecosystem.consumers import require
from tests.suites import playing
from tests.suites.oracles import assert_agrees, ending
from tests.support.compiles import counting_compiles
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError

xminigrid = require("xminigrid")
constants, goals, rules = (
    require(f"xminigrid.core.{one}") for one in ("constants", "goals", "rules")
)
wrappers = require("xminigrid.wrappers")
EMPTY, ROOM = "MiniGrid-Empty-5x5", "XLand-MiniGrid-R1-9x9"
TO_THE_GOAL = [0, 0, 1, 0, 0].__getitem__


def ruleset(colour=constants.Colors.RED):
    """Walk up to the ball."""
    ball = constants.TILES_REGISTRY[constants.Tiles.BALL, colour]
    goal, no_rule = goals.AgentNearGoal(tile=ball).encode(), rules.EmptyRule().encode()
    return xminigrid.types.RuleSet(goal, no_rule[None], ball[None])


@pytest.mark.parametrize("name", playing.ids(xminigrid.registered_environments(), {EMPTY, ROOM}))
def test_every_task_is_the_suites_own(name):
    options = {"ruleset": ruleset()} if name.startswith("XLand") else {}
    game, params = xminigrid.make(name, **options)

    def reset(key):
        return (first := game.reset(params, jax.random.key_data(key))), first.observation

    def step(last, action, key):
        return (new := game.step(params, last, action)), new.observation, new.reward, new.last()

    assert_agrees(zb.make(f"xminigrid/{name}", **options), reset, step, draw=params.height < 20)


def test_under_its_auto_reset_the_goal_terminates_and_the_limit_truncates():
    game, params = xminigrid.make(EMPTY, max_steps=5)
    wrapped = wrappers.GymAutoResetWrapper(wrappers.DirectionObservationWrapper(game))
    env = zb.wrap((wrapped, params))
    moves = playing.play(env, policy=TO_THE_GOAL)
    assert ending(moves) == (5, "terminated")
    assert moves[-1].timestep.observation["agent_0"]["direction"].tolist() == [0, 0, 1, 0]
    assert ending(playing.play(env, policy=lambda step: 1)) == (5, "truncated")
    playing.assert_traces_in_every_setting(env)


def test_a_new_ruleset_counts_from_the_next_episode_and_compiles_nothing():
    venv = zb.to_vector(zb.make(f"xminigrid/{ROOM}", ruleset=ruleset()), 2)
    venv.reset(seed=0)
    blue = ruleset(constants.Colors.BLUE)

    def goal():
        return venv.get_state()["copies"]["game"]["state"]["goal_encoding"][0].tolist()

    venv.set_params(blue)
    assert goal() == ruleset().goal.tolist()
    with counting_compiles() as compiles:
        venv.reset()
    assert (goal(), compiles.count) == (blue.goal.tolist(), 0)
    with pytest.raises(InvalidArgumentError, match="Pad the ruleset"):
        venv.set_params(blue.replace(rules=jnp.tile(blue.rules, (2, 1))))


def test_each_episode_draws_a_ruleset_from_a_benchmark():
    both = jax.tree.map(lambda *parts: jnp.stack(parts), ruleset(), ruleset(constants.Colors.BLUE))
    tasks = xminigrid.benchmarks.Benchmark(both.goal, both.rules, both.init_tiles, jnp.ones(2, int))
    env = zb.make(f"xminigrid/{ROOM}", ruleset=tasks)
    states, _ = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(0), 16))
    np.testing.assert_array_equal(
        np.unique(states.state.goal_encoding, axis=0), np.unique(both.goal, axis=0)
    )


def test_a_subclass_plays_with_its_default_params():
    class Small(type(xminigrid.make(EMPTY)[0])):
        def default_params(self, **kwargs):
            return super().default_params(height=5, width=5)

    assert ending(playing.play(zb.wrap(Small()), policy=TO_THE_GOAL)) == (5, "terminated")


def test_what_would_play_another_game_is_named():
    game, params = xminigrid.make(EMPTY)
    with pytest.raises(InvalidArgumentError, match=r"zb.wrap\(\(env, params\)\)"):
        zb.wrap(game)
    with pytest.raises(IncompatibleError, match="DmEnvAutoResetWrapper batches or resets"):
        zb.wrap((wrappers.Wrapper(wrappers.DmEnvAutoResetWrapper(game)), params))
    with pytest.raises(InvalidArgumentError, match="load_benchmark"):
        zb.make(f"xminigrid/{ROOM}", ruleset="trivial-21k")
    with pytest.raises(InvalidArgumentError, match="never gives a reward"):
        zb.make(f"xminigrid/{ROOM}")

    class Shaped(wrappers.GymAutoResetWrapper):
        def step(self, params, timestep, action):
            return super().step(params, timestep, action).replace(reward=jnp.float32(1))

    with pytest.raises(IncompatibleError, match="Shaped batches or resets"):
        zb.wrap((Shaped(game), params))
