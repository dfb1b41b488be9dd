import pytest

import zoo_bridge as zb
from tests.ecosystem.consumers import require
from tests.suites.oracles import ending
from tests.suites.playing import assert_traces_in_every_setting, ids, play
from tests.suites.test_brax import assert_is_the_robot
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError

playground = require("mujoco_playground")
TASKS = playground.dm_control_suite.ALL_ENVS


def loaded(name="CartpoleBalance", **changes):
    return playground.registry.load(name, config_overrides={"impl": "jax", **changes})


@pytest.mark.parametrize("name", ids(TASKS, {"CartpoleBalance", "ReacherEasy"}))
def test_every_task_is_playgrounds_own(name):
    env = zb.make(f"playground/{name}")
    assert_is_the_robot(env, loaded(name), steps=3)
    assert env.time_limit == 1000


def test_a_task_of_your_own_ends_where_its_config_says():
    env = zb.wrap(loaded(episode_length=6, action_repeat=2))
    assert ending(play(env)) == (3, "truncated")
    assert_traces_in_every_setting(env)


def test_what_cannot_run_copy_by_copy_is_refused():
    with pytest.raises(IncompatibleError, match="VmapWrapper batches"):
        zb.wrap(playground.wrapper.wrap_for_brax_training(loaded()))
    with pytest.raises(InvalidArgumentError, match="no option 'vision'"):
        zb.make("playground/CartpoleBalance", vision=True)
    with pytest.raises(UnsupportedError, match="Warp backend"):
        zb.wrap(loaded(impl="warp"))
