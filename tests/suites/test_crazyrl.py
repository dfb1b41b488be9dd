from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import zoo_bridge as zb
from tests.suites import playing
from tests.suites.playing import assert_cut_off_after, assert_same, play
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError


class Climb:
    """Drones gain height, at a cost. One that passes its ceiling crashes."""

    num_drones = 3

    def __init__(self, ceilings=(9.0, 9.0, 9.0)):
        self.ceilings = jnp.array(ceilings)

    def observation_space(self, index):
        return SimpleNamespace(low=0, high=10 + index, shape=(2,), dtype=jnp.float32)

    def action_space(self, index):
        return SimpleNamespace(low=0.5, high=1.0, shape=(1,), dtype=jnp.float32)

    def reward_space(self, index):
        return SimpleNamespace(low=np.array([0, -1]), high=np.array([10, 0]), shape=(2,))

    def observe(self, state):
        return jnp.stack([state["height"], jnp.arange(3.0)], axis=1)

    def state(self, state):
        return state["height"]

    def reset(self, key):
        state = {"height": jax.random.uniform(key, (3,), maxval=0.1), "time": 0}
        return self.observe(state), {}, state

    def step(self, state, actions, key):
        state = {"height": state["height"] + actions[:, 0], "time": state["time"] + 1}
        rewards = jnp.stack([state["height"], -actions[:, 0]], axis=1)
        crashed = (state["height"] > self.ceilings) * 1.0
        out_of_time = jnp.ones(3) * (state["time"] == 5)
        info = {"top": state["height"].max()}
        return self.observe(state), rewards, crashed, out_of_time, info, state


class Forwarding:
    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


def test_same_numbers_as_the_game_itself():
    game = Climb()
    env = zb.wrap(game)
    assert env.upstream is game
    moves = play(env)
    observation, _, state = game.reset(moves[0].key)
    assert moves[0].timestep.reward.shape == (3, 2)
    for actions, key, ours, timestep in moves:
        if actions is not None:
            stacked = np.stack(list(actions.values()))
            observation, rewards, _, _, info, state = game.step(state, stacked, key)
            assert_same((timestep.reward, timestep.info), (rewards, info))
        assert_same(np.stack([timestep.observation[agent] for agent in env.agents]), observation)
        assert_same(env.global_state(ours), state["height"])
        playing.assert_inside(env.state_space, env.global_state(ours))
    assert_cut_off_after(moves, 5)
    playing.assert_traces_in_every_setting(env)


def test_spaces_are_each_agents_own():
    env = zb.wrap(Forwarding(Climb()))
    assert env.observation_space("agent_2") == Box(0, 12, (2,), np.float32)
    assert env.action_space("agent_0") == Box(0.5, 1, (1,), np.float32)
    assert env.reward_space("agent_0") == Box(np.float32([0, -1]), np.float32([10, 0]))


def test_the_first_crash_truncates_the_others():
    moves = play(zb.wrap(Climb(ceilings=(9.0, 0.4, 9.0))))
    assert len(moves) == 2
    assert moves[-1].timestep.terminated.tolist() == [False, True, False]
    assert moves[-1].timestep.truncated.tolist() == [True, False, True]


def test_scalar_rewards_and_no_global_state():
    class Plain(Climb):
        def state(self, state):
            raise NotImplementedError

        def step(self, state, actions, key):
            observation, rewards, *rest = super().step(state, actions, key)
            return observation, rewards[:, 0], *rest

    env = zb.wrap(Plain())
    assert env.reward_space("agent_0").shape == ()
    last = play(env)[-1]
    assert last.timestep.reward.shape == (3,)
    assert env.state_space is None
    with pytest.raises(UnsupportedError):
        env.global_state(last.state)


def test_one_reward_for_all_is_refused():
    class Shared(Climb):
        def step(self, state, actions, key):
            observation, rewards, *rest = super().step(state, actions, key)
            return observation, rewards.sum(), *rest

    with pytest.raises(IncompatibleError, match=r"shape \(3,\)"):
        zb.wrap(Shared())


@pytest.mark.parametrize("driver", ["AutoReset", "VecEnv"])
def test_crazyrls_own_resets_and_batches_are_refused(driver):
    with pytest.raises(IncompatibleError, match=f"zb.wrappers.{driver}"):
        zb.wrap(Forwarding(type(driver, (Forwarding,), {})(Climb())))
