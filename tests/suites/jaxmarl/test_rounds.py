"""Coin Game and STORM, whose `step_env` deals a new board after the last move too."""

import jax
import jaxmarl
import numpy as np
import pytest

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import TRUNCATED, flags, play, quickly_compiled, recorded


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "name",
    [
        "coin_game",
        *(
            pytest.param(name, marks=pytest.mark.sweep)
            for name in ("storm", "storm_2p", "storm_np")
        ),
    ],
)
def test_the_last_observation_is_that_of_a_round_that_goes_on(name):
    env = zb.make(f"jaxmarl/{name}", num_inner_steps=7, num_outer_steps=2)
    longer = jaxmarl.make(name, num_inner_steps=50, num_outer_steps=2)

    def longer_step(key, state, actions):
        return longer.step_env(key, state, actions if name == "coin_game" else [*actions.values()])

    observe = quickly_compiled(env.global_state)
    for episode in play(env, upstream_step=longer_step):
        assert len(episode.steps) == env.time_limit == 14
        last, end_of_first_round = episode.steps[-1], episode.steps[6]
        assert flags(last.timestep) == TRUNCATED
        parts = jax.tree.leaves([last.timestep.observation[agent] for agent in env.agents])
        seen = np.concatenate([part.ravel() for part in parts])
        np.testing.assert_array_equal(seen, observe(last.upstream[1]))
        np.testing.assert_array_equal(last.global_state, seen)
        assert (end_of_first_round.state.step, end_of_first_round.state.outer_t) == (0, 1)


def test_max_cycles_adds_rounds():
    (episode,) = play(zb.make("jaxmarl/coin_game", max_cycles=125), episodes=1)
    assert len(episode.steps) == 125
    assert sum(step.timestep.info["inner_episode_done"] for step in episode.steps) == 12


def test_each_player_is_a_side_unless_rewards_are_shared():
    assert recorded("coin_game").env.teams == {"0": ("0",), "1": ("1",)}
    assert zb.make("jaxmarl/storm_2p").teams == {"agent_0": ("agent_0",), "agent_1": ("agent_1",)}
    assert zb.make("jaxmarl/coin_game", shared_rewards=True).teams == {"team": ("0", "1")}


def test_coin_game_reads_actions_by_name_not_by_order():
    env, _, episodes = recorded("coin_game")
    start, right, stay = episodes[0].first_state, 0, 4
    state, _ = quickly_compiled(lambda key: env.step(start, {"1": stay, "0": right}, key))(
        np.zeros(2, np.uint32)
    )
    np.testing.assert_array_equal(state.red_pos, (start.red_pos + np.array([0, 1])) % 3)
    np.testing.assert_array_equal(state.blue_pos, start.blue_pos)
