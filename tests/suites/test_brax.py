import jax
import jax.numpy as jnp
import numpy as np
import pytest
from brax import envs, fluid
from brax.envs.wrappers import training
from gymnasium.spaces import Box

import zoo_bridge as zb
from tests.suites.oracles import assert_agrees, ending
from tests.suites.playing import assert_traces_in_every_setting, ids, play
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.suites.brax import working_fluid

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


class Slide(envs.Env):
    """Moves 1 a step whatever the action, and falls off at `edge`."""

    observation_size, action_size, backend = 1, 1, "none"

    def __init__(self, edge):
        self.edge = edge

    def reset(self, rng):
        return envs.State(None, jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {"far": jnp.zeros(())})

    def step(self, state, action):
        place = state.obs + 1
        state.metrics.update(far=place[0])
        return state.replace(obs=place, reward=jnp.ones(()), done=1.0 * (place[0] >= self.edge))


def assert_is_the_robot(env, robot, steps=5):
    def reset(key):
        return (state := robot.reset(jax.random.key_data(key))), state.obs

    def step(state, action, key):
        return (state := robot.step(state, action)), state.obs, state.reward, state.done

    assert env.action_space("agent_0") == Box(-1, 1, (robot.action_size,))
    return assert_agrees(env, reset, step, steps)


@pytest.mark.parametrize("name", ids(envs._envs, {"fast"}))
def test_every_robot_is_braxs_own(name):
    env = zb.make(f"brax/{name}")
    play(env, steps=1)
    assert fluid.jp is jnp
    with working_fluid():  # which Brax's own swimmer needs too
        assert_is_the_robot(env, envs.get_environment(name), steps=3)
    assert env.time_limit == 1000


@pytest.mark.parametrize(
    ("edge", "expected"), [(2, (2, "terminated")), (3, (3, "terminated")), (4, (3, "truncated"))]
)
def test_under_braxs_auto_reset_the_last_step_is_the_true_one(edge, expected):
    env = zb.wrap(training.AutoResetWrapper(training.EpisodeWrapper(Slide(edge), 3, 1)))
    moves = play(env)
    assert ending(moves) == expected
    assert moves[-1].timestep.observation["agent_0"] == expected[0]
    assert moves[-1].timestep.info == {"far": expected[0]}
    assert_traces_in_every_setting(env)


def test_a_robots_own_time_out_truncates():
    class Timed(Slide):
        def reset(self, rng):
            return super().reset(rng).replace(info={"time_out": jnp.zeros(())})

        def step(self, state, action):
            state = super().step(state, action)
            return state.replace(info={"time_out": state.done})

    moves = play(zb.wrap(Timed(2)))
    assert ending(moves) == (2, "truncated")
    assert moves[-1].timestep.info == {"far": 2}


@pytest.mark.sweep
def test_the_pendulums_fall_terminates_although_brax_calls_it_a_time_out():
    assert ending(play(zb.make("brax/inverted_pendulum")))[1] == "terminated"


def test_a_step_leaves_the_state_that_it_was_given():
    env, key = zb.wrap(Slide(9)), jax.random.key(0)
    state, _ = env.reset(key)
    env.step(state, {"agent_0": np.zeros(1)}, key)
    assert state.metrics["far"] == 0


def test_max_cycles_counts_steps_and_not_repeats():
    assert ending(play(zb.make("brax/fast", max_cycles=3, action_repeat=2))) == (3, "truncated")


def test_batching_wrappers_and_unknown_options_are_refused():
    with pytest.raises(IncompatibleError, match="VmapWrapper batches"):
        zb.wrap(training.wrap(Slide(2)))
    with pytest.raises(InvalidArgumentError, match="no option 'mass'"):
        zb.make("brax/ant", mass=2)


@pytest.mark.sweep
def test_the_pendulums_actions_span_its_motors_range():
    env, key = zb.make("brax/inverted_pendulum"), jax.random.key(0)
    robot, (state, _) = env.upstream.unwrapped, env.reset(key)
    pushed = jax.jit(env.step)(state, {"agent_0": np.ones(1, np.float32)}, key)[0]
    hardest = jax.jit(robot.pipeline_step)(
        state.pipeline_state, robot.sys.actuator.ctrl_range[:, 1]
    )
    np.testing.assert_allclose(pushed.pipeline_state.qd, hardest.qd, rtol=1e-4)
