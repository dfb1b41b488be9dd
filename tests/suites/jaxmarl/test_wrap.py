"""`zb.wrap` on what users write themselves."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from jaxmarl import environments
from jaxmarl.environments import spaces
from jaxmarl.wrappers.baselines import LogWrapper

import zoo_bridge as zb
from tests.suites.jaxmarl.rollouts import TERMINATED, flags, play
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError


class ShortWalk(environments.SimpleMPE):
    """Ends by a rule of its own on the third step, and says more than its parent."""

    def get_obs(self, state):
        return {agent: jnp.append(seen, 7.0) for agent, seen in super().get_obs(state).items()}

    def step_env(self, key, state, actions):
        observations, state, rewards, dones, _ = super().step_env(key, state, actions)
        info = {"clock": state.step, "effort": actions, "label": "walk"}
        return observations, state, rewards, dict.fromkeys(dones, state.step == 3), info

    def get_avail_actions(self, state):
        return {"agent_0": jnp.array([0, 0, 1, 0, 0])}


def test_a_subclass_of_a_family_keeps_its_own_observations_masks_infos_and_rules():
    upstream = ShortWalk()
    env = zb.wrap(upstream)
    assert (env.upstream, env.name, env.time_limit) == (upstream, "ShortWalk", 26)
    assert env.observation_space("agent_0").shape == (5,)
    (episode,) = play(env, episodes=1)
    last = episode.steps[-1].timestep
    assert flags(last) == TERMINATED
    assert (episode.first.info, last.info) == ({"clock": 0}, {"clock": 3})
    assert list(last.agent_info["effort"]) == [2]


def test_a_subclass_of_a_family_may_state_a_truncation():
    class Cut(ShortWalk):
        def step_env(self, key, state, actions):
            *results, dones, _ = super().step_env(key, state, actions)
            return *results, dones, {"truncated": dones["__all__"]}

    (episode,) = play(zb.wrap(Cut()), episodes=1)
    assert episode.steps[-1].timestep.truncated.all()


def test_a_subclass_of_hanabi_keeps_its_own_masks():
    class Timid(environments.Hanabi):
        def get_avail_actions(self, state):
            return dict.fromkeys(self.agents, jnp.arange(self.num_moves) == 0)

    env = zb.wrap(Timid())
    masks = jax.jit(lambda key: env.reset(key)[1].action_mask)(jax.random.key(0))
    assert [mask.sum() for mask in masks.values()] == [1, 1]


class MisnamedMasks(environments.SimpleMPE):
    def get_avail_actions(self, state):
        return {"agent0": jnp.ones(5)}


class Clock(NamedTuple):
    step: int


class Race(environments.MultiAgentEnv):
    """An agent is done, for one step only, at its entry of `exits`."""

    max_steps = 4

    def __init__(self, exits, limit_marks_all=True):
        super().__init__(len(exits))
        self.exits, self.limit_marks_all = exits, limit_marks_all
        self.action_spaces = dict.fromkeys(self.agents, spaces.Discrete(2))
        self.observation_spaces = dict.fromkeys(self.agents, spaces.Box(0, 4, (9,)))

    def reset(self, key):
        return dict.fromkeys(self.agents, jnp.zeros(1)), Clock(0)

    def step_env(self, key, state, actions):
        step = state.step + 1
        time_up = step >= self.max_steps
        dones = {
            agent: (step == leaves) | (time_up & self.limit_marks_all)
            for agent, leaves in zip(self.agents, self.exits, strict=True)
        }
        dones["__all__"] = time_up | (step >= max(self.exits))
        observations = dict.fromkeys(self.agents, jnp.full(1, step, jnp.float32))
        return observations, Clock(step), dict.fromkeys(self.agents, 1), dones, self.info(step)

    def info(self, step):
        return {}


class StatedRace(Race):
    def info(self, step):
        return {"truncated": False}

    def get_world_state(self, state):
        return jnp.full(2, state.step, jnp.float32)


@pytest.mark.parametrize(
    ("upstream", "terminated"),
    [
        (Race([1, 3]), [[1, 0], [1, 0], [1, 1]]),
        (Race([2, 9]), [[0, 0], [1, 0], [1, 0], [1, 0]]),
        (Race([4, 9], limit_marks_all=False), [[0, 0], [0, 0], [0, 0], [1, 0]]),
        (StatedRace([9, 9]), [[0, 0], [0, 0], [0, 0], [1, 1]]),
    ],
)
def test_a_direct_subclass_has_flags_that_stay_set(upstream, terminated):
    (episode,) = play(zb.wrap(upstream), episodes=1)
    timesteps = [step.timestep for step in episode.steps]
    np.testing.assert_array_equal([timestep.terminated for timestep in timesteps], terminated)
    assert list(timesteps[-1].truncated) == [not flag for flag in terminated[-1]]
    assert timesteps[-1].observation["agent_1"] == len(terminated)


def test_a_direct_subclass_has_true_spaces_and_a_global_state_only_if_it_defines_one():
    env = zb.wrap(Race([1, 3]))
    assert env.observation_space("agent_0") == Box(0, 4, (1,))
    assert (env.state_space, env.can_render) == (None, False)
    with pytest.raises(UnsupportedError, match="no global state"):
        env.global_state(env.reset(jax.random.key(0))[0])
    assert zb.wrap(StatedRace([1, 3])).state_space.shape == (2,)


class ShapedInStep(environments.SimpleMPE):
    def step(self, key, state, actions):
        observations, state, rewards, dones, info = super().step(key, state, actions)
        return observations, state, jax.tree.map(jnp.tanh, rewards), dones, info


def race_with(**attributes):
    race = Race([1, 3])
    vars(race).update(attributes)
    return race


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: LogWrapper(environments.SimpleMPE()), "LogWrapper is one of JaxMARL's wrappers"),
        (MisnamedMasks, "action masks .*agent0"),
        (ShapedInStep, "Move the change into `step_env`"),
        (lambda: environments.MultiAgentEnv(2), "has no reset"),
        (lambda: race_with(agents=["a", "a"]), "distinct agents"),
        (lambda: race_with(action_spaces={}), "declares no actions"),
    ],
)
def test_what_cannot_be_bridged_faithfully_is_refused(build, message):
    with pytest.raises(IncompatibleError, match=message):
        zb.wrap(build())
