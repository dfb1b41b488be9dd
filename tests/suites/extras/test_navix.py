import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.ecosystem.consumers import require
from tests.suites.oracles import assert_agrees, ending
from tests.suites.playing import assert_traces_in_every_setting, ids, play
from zoo_bridge.core.errors import InvalidArgumentError, UnknownIdError

navix = require("navix")
EMPTY, DOOR_KEY = "Navix-Empty-5x5-v0", "Navix-DoorKey-5x5-v0"
TO_THE_GOAL = [2, 2, 1, 2, 2].__getitem__
VIEWS = [
    f"{kind}{view}" for kind in ("symbolic", "categorical", "rgb") for view in ("", "_first_person")
]


def assert_is_navix(env, game):
    def reset(key):
        return (first := game.reset(jax.random.key_data(key))), first.observation

    def step(last, action, key):
        return (new := game.step(last, action)), new.observation, new.reward, new.is_done()

    return assert_agrees(env, reset, step)


@pytest.mark.parametrize("name", ids(navix.registry(), {"Navix-Dynamic-Obstacles-5x5-v0"}))
def test_every_task_is_navixs_own(name):
    assert_is_navix(zb.make(f"navix/{name}"), navix.make(name))


@pytest.mark.parametrize("view", VIEWS)
def test_every_view_is_navixs_own_and_lies_in_its_space(view):
    game = navix.make(DOOR_KEY, observation_fn=getattr(navix.observations, view))
    assert_is_navix(zb.make(f"navix/{DOOR_KEY}", observation_fn=view), game)


def test_the_goal_terminates_on_the_last_allowed_step_and_the_limit_truncates():
    env = zb.make(f"navix/{EMPTY}", max_cycles=5)
    assert ending(play(env, policy=TO_THE_GOAL)) == (5, "terminated")
    assert ending(play(env, policy=lambda step: 0)) == (5, "truncated")
    assert_traces_in_every_setting(env)


def test_a_subclass_keeps_its_own_step():
    stock = navix.make(EMPTY)

    class Costly(type(stock)):
        def step(self, timestep, action):
            new = super().step(timestep, action)
            return new.replace(reward=new.reward - 0.25)

    moves = play(
        zb.wrap(Costly.create(5, 5, reward_fn=navix.rewards.on_goal_reached)), policy=TO_THE_GOAL
    )
    np.testing.assert_array_equal([move.timestep.reward[0] for move in moves[-2:]], [-0.25, 0.75])


def test_bad_options_are_refused():
    with pytest.raises(UnknownIdError, match="Did you mean 'symbolic'"):
        zb.make(f"navix/{EMPTY}", observation_fn="symbolik")
    with pytest.raises(InvalidArgumentError, match="no option 'size'"):
        zb.make(f"navix/{EMPTY}", size=3)
