import jax
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import advance, recorded


def with_one_robot_at_its_goal(step, **options):
    env, _, episodes = recorded("jaxnav", **options)
    state = episodes[0].first_state
    goal = np.stack([state.pos[0], state.pos[1] + 3])
    standing = dict.fromkeys(env.agents, 2 if options else np.zeros(2, np.float32))
    return env, *advance(env, state.replace(goal=goal, step=np.int32(step)), standing), standing


def test_the_limit_truncates_only_a_robot_that_is_still_on_its_way():
    _, _, timestep, _ = with_one_robot_at_its_goal(step=499)
    assert list(timestep.terminated) == [True, False]
    assert list(timestep.truncated) == list(timestep.agent_info["TimeO"]) == [False, True]
    assert list(timestep.agent_info["GoalR"]) == [1, 0]


def test_a_crashed_robot_stays_in_the_game_and_does_not_act():
    _, _, episodes = recorded("jaxnav")
    running = [step for episode in episodes for step in episode.steps[:-1]]
    assert any(step.state.move_term.any() for step in running)
    for step in running:
        assert list(step.timestep.acting) == list(~step.state.move_term)
        assert not step.timestep.terminated.any()


@pytest.mark.sweep
def test_an_evaporated_robot_waits_for_the_end_and_then_terminates():
    options = {"act_type": "Discrete", "evaporating": True, "info_by_agent": False}
    env, state, timestep, standing = with_one_robot_at_its_goal(step=498, **options)
    assert (list(timestep.acting), timestep.terminated.any()) == ([False, True], False)
    _, timestep = advance(env, state, standing)
    assert (list(timestep.terminated), list(timestep.truncated)) == ([True, False], [False, True])


def test_discrete_actions_have_no_mask_and_print_nothing(capsys):
    env = zb.make("jaxmarl/jaxnav", act_type="Discrete")
    assert jax.eval_shape(env.reset, jax.random.key(0))[1].action_mask == {}
    assert capsys.readouterr().out == ""
