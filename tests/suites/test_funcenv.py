import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.phys2d.cartpole import CartPoleJaxEnv
from gymnasium.envs.phys2d.pendulum import PendulumParams
from gymnasium.experimental.functional import FuncEnv
from gymnasium.spaces import Box, Discrete

import zoo_bridge as zb
from tests.suites.oracles import assert_agrees, ending
from tests.suites.playing import assert_traces_in_every_setting, ids, play
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError

GYMNASIUM_IDS = [
    *(f"phys2d/{name}" for name in ("CartPole-v0", "CartPole-v1", "Pendulum-v0")),
    *(f"tabular/{name}" for name in ("Blackjack-v0", "CliffWalking-v0")),
]


class Countdown(FuncEnv):
    observation_space, action_space = Box(0, 9, (1,), np.int32), Discrete(2)

    def get_default_params(self):
        return {"start": 3}

    def initial(self, rng, params=None):
        return jnp.array([params["start"]])

    def transition(self, state, action, rng, params=None):
        return state - action

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return 0.5 * action

    def terminal(self, state, rng, params=None):
        return state[0] == 0

    def transition_info(self, state, action, next_state, params=None):
        return {"left": next_state[0], "note": "text"}


@pytest.mark.parametrize("theirs", ids(GYMNASIUM_IDS, {"tabular/CliffWalking-v0"}))
def test_every_game_is_gymnasiums_own(theirs):
    env, made = zb.make(f"funcenv/{theirs.partition('/')[2]}"), gymnasium.make(theirs)
    game = made.unwrapped.func_env

    def reset(key):
        return (state := game.initial(key)), game.observation(state, key)

    def step(state, action, key):
        action = action.reshape(made.action_space.shape)
        new = game.transition(state, action, key)
        reward = game.reward(state, action, new, key)
        return new, game.observation(new, key), reward, game.terminal(new, key)

    assert_agrees(env, reset, step)
    assert_traces_in_every_setting(env)
    assert env.time_limit == zb.wrap(made).time_limit == made.spec.max_episode_steps


def test_the_cliff_has_four_moves_and_its_goal_terminates_on_the_last_allowed_step():
    route = [0, *[1] * 11, 2].__getitem__
    env = zb.make("funcenv/CliffWalking-v0", max_cycles=13)
    assert env.action_space("agent_0") == Discrete(4)
    assert ending(play(env, policy=route)) == (13, "terminated")
    assert ending(play(env, policy=lambda step: 0)) == (13, "truncated")


def test_a_subclass_gets_its_params_and_gives_its_infos():
    moves = play(zb.wrap(Countdown()), policy=lambda step: 1)
    assert ending(moves) == (3, "terminated")
    assert [move.timestep.info for move in moves] == [{"left": left} for left in (0, 2, 1, 0)]
    assert [move.timestep.reward[0] for move in moves] == [0, 0.5, 0.5, 0.5]


def test_params_take_effect_or_are_refused():
    env = zb.make("funcenv/Pendulum-v0", params=PendulumParams(high_x=0.0, high_y=0.0))
    assert env.reset(jax.random.key(0))[1].observation["agent_0"].tolist() == [1, 0, 0]
    with pytest.raises(InvalidArgumentError, match="must be a PendulumParams"):
        zb.make("funcenv/Pendulum-v0", params={"g": 1})
    with pytest.raises(InvalidArgumentError, match="no option 'g'"):
        zb.make("funcenv/Pendulum-v0", g=1)


def test_a_python_wrapper_is_refused_and_not_dropped():
    made = gymnasium.wrappers.ClipReward(gymnasium.make("phys2d/Pendulum-v0"), -1, 1)
    with pytest.raises(IncompatibleError, match="ClipReward run in Python"):
        zb.wrap(made)


@pytest.mark.parametrize("method", ["reset", "step"])
def test_a_reset_or_step_of_the_users_own_is_refused_and_not_skipped(method):
    def own(*arguments, **keywords):
        raise AssertionError("it cannot be compiled")

    patched = CartPoleJaxEnv()
    setattr(patched, method, own)
    limit = type("Limit", (gymnasium.wrappers.TimeLimit,), {method: own})
    for made in (
        type("Shaped", (CartPoleJaxEnv,), {method: own})(),
        patched,
        limit(CartPoleJaxEnv(), 5),
    ):
        with pytest.raises(IncompatibleError, match="run in Python"):
            zb.wrap(made)
