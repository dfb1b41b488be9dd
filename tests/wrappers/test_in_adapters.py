"""A stack that holds `AutoReset` and `VecEnv`, through every adapter."""

import functools

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import zoo_bridge as zb
from tests.wrappers.games import THREE, VECTOR, Toy
from tests.wrappers.loops import EpisodeLoop, Moments, RewardLoop
from tests.wrappers.rollouts import assert_close, at
from zoo_bridge import wrappers as w
from zoo_bridge.adapters.jumanji import batchify

STEPS = 16
INFO = {"paid": None, "seen": None, **EpisodeLoop().step([0.0], False)}
LOADED = {
    "reward": {"mean": 0.0, "var": 16.0, "count": 50.0},
    "observation": {"mean": np.zeros(3), "var": np.full(3, 100.0), "count": 50.0},
}


class Candid(zb.Wrapper):
    """Shows the loops what the game gave, before any wrapper changed it."""

    def reset(self, key):
        return self._shown(*self.env.reset(key))

    def step(self, state, actions, key):
        return self._shown(*self.env.step(state, actions, key))

    def _shown(self, state, timestep):
        seen = batchify(timestep.observation, self.agents)
        return state, timestep.replace(info={}, agent_info={"paid": timestep.reward, "seen": seen})


@functools.cache
def stack(agents=2):
    env = Candid(Toy((VECTOR,) * agents, (THREE,) * agents))
    env = w.VecEnv(w.AutoReset(w.RecordEpisodeMetrics(w.LogWrapper(env))))
    return w.NormalizeVecReward(w.RunningNormalizeObservation(env), 0.9)


class Loops:
    def __init__(self, copies):
        self.copies = copies
        self.rewards, self.observations = RewardLoop(copies, 0.9), Moments()
        self.episodes = [EpisodeLoop() for _ in range(copies)]

    def compare(self, infos, observations, rewards, done, stepped=None):
        """One step. `infos`, `observations` and `rewards` are by slot, from before any reset."""
        agents = len(infos) // self.copies
        stepped = np.ones(self.copies, bool) if stepped is None else stepped
        slots = stepped.repeat(agents)
        paid = np.array([info["paid"] for info in infos], float).reshape(self.copies, agents)
        seen = np.array([info["seen"] for info in infos], float)
        self.observations.samples += list(seen[slots])
        assert_close(np.array(observations), self.observations.normalize(seen), atol=1e-4)
        scaled = self.rewards.step(paid, done, stepped).ravel()
        assert_close(np.array(rewards), scaled * slots, rtol=1e-4)
        for copy in np.flatnonzero(stepped):
            expected = self.episodes[copy].step(paid[copy], done[copy])
            for info in infos[copy * agents : (copy + 1) * agents]:
                assert_close(like(expected, info), expected)

    def compare_statistics(self, adapter):
        expected = {"reward": self.rewards.moments.read(), "observation": self.observations.read()}
        assert_close(adapter.get_statistics(), expected, rtol=1e-4)
        assert all(episode.last for episode in self.episodes)


def like(model, info):
    return {
        key: like(part, info[key]) if isinstance(part, dict) else np.asarray(info[key])
        for key, part in model.items()
    }


def nested(info):
    """PettingZoo's infos are flat."""
    metrics = {key: info[f"episode_metrics/{key}"] for key in INFO["episode_metrics"]}
    return {**info, "episode_metrics": metrics}


@pytest.mark.parametrize(
    ("mode", "copies"),
    [
        (AutoresetMode.NEXT_STEP, 40),
        (AutoresetMode.DISABLED, 3),
        pytest.param(AutoresetMode.NEXT_STEP, 3, marks=pytest.mark.sweep),
        pytest.param(AutoresetMode.SAME_STEP, 3, marks=pytest.mark.sweep),  # as in `test_sb3`
    ],
)
def test_vector(mode, copies):
    venv, loops = zb.to_vector(stack(), copies, mode), Loops(copies)
    venv.reset(seed=0)
    actions, stepped = np.zeros(venv.num_envs, int), np.ones(copies, bool)
    for _ in range(STEPS):
        observations, rewards, terminated, truncated, columns = venv.step(actions)
        done = terminated | truncated
        infos = [at(like(INFO, columns), slot) for slot in range(venv.num_envs)]
        if mode is AutoresetMode.SAME_STEP:
            for slot in np.flatnonzero(done):
                infos[slot] = at(like(INFO, columns["final_info"]), slot)
                observations[slot] = columns["final_obs"][slot]
        loops.compare(infos, observations, rewards, done[::2], stepped)
        if mode is AutoresetMode.NEXT_STEP:
            stepped = ~done[::2]
        if mode is AutoresetMode.DISABLED and done.any():
            venv.reset(options={"reset_mask": done})
    loops.compare_statistics(venv)

    venv.set_statistics(LOADED, frozen=True)
    venv.reset(seed=1)
    observations, rewards, _, _, columns = venv.step(actions)
    assert_close((observations, rewards), (columns["seen"] / 10, columns["paid"] / 4))
    assert_close(venv.get_statistics(), LOADED)


def test_sb3():
    venv, loops = zb.to_sb3(stack(), 3, seed=0), Loops(3)
    venv.reset()
    for _ in range(STEPS):
        observations, rewards, done, infos = venv.step(np.zeros(6, int))
        for slot in np.flatnonzero(done):
            observations[slot] = infos[slot]["terminal_observation"]
        loops.compare(infos, observations, rewards, done[::2])
    loops.compare_statistics(venv)
    venv.set_statistics(LOADED, frozen=True)
    _, rewards, _, infos = venv.step(np.zeros(6, int))
    assert_close(rewards, np.array([info["paid"] for info in infos]) / 4)


def test_parallel(tmp_path):
    env, loops = zb.to_parallel(stack()), Loops(1)
    agents = env.possible_agents
    env.reset(seed=0)
    for _ in range(STEPS):
        observations, rewards, _, _, infos = env.step(dict.fromkeys(agents, 0))
        infos = {agent: nested(info) for agent, info in infos.items()}
        by_slot = ([part[agent] for agent in agents] for part in (infos, observations, rewards))
        loops.compare(*by_slot, [not env.agents])
        if not env.agents:
            env.reset()
    loops.compare_statistics(env)
    w.save_statistics(env.get_statistics(), tmp_path / "statistics")
    env.reset(seed=0)
    assert env.get_statistics()["reward"]["count"] < 1
    env.set_statistics(w.load_statistics(tmp_path / "statistics"))
    loops.compare_statistics(env)


def test_aec():
    env, loops = zb.to_aec(stack()), Loops(1)
    agents = env.possible_agents
    env.reset(seed=0)
    for _ in range(STEPS):
        for _ in agents:
            env.step(0)
        done = env.terminations["zoe"] or env.truncations["zoe"]
        infos = [nested(env.infos[agent]) for agent in agents]
        rewards = [env.rewards[agent] for agent in agents]
        loops.compare(infos, [env.observe(agent) for agent in agents], rewards, [done])
        if done:
            env.reset()
    loops.compare_statistics(env)
    env.set_statistics(LOADED)
    assert_close(env.get_statistics(), LOADED)


def test_gymnasium():
    env, loops = zb.to_gymnasium(stack(agents=1)), Loops(1)
    env.reset(seed=0)
    for _ in range(STEPS):
        observation, reward, terminated, truncated, info = env.step(0)
        loops.compare([info], [observation], [reward], [terminated or truncated])
        if terminated or truncated:
            env.reset()
    loops.compare_statistics(env)
    env.set_statistics(LOADED)
    assert_close(env.get_statistics(), LOADED)


def test_each_slot_gets_its_own_vector_reward():
    venv = zb.to_vector(w.LinearizeReward(Toy(objectives=(3,)), [1, 2, 3]), 2)
    venv.reset(seed=0)
    _, rewards, _, _, infos = venv.step(np.zeros(4, int))
    assert_close(rewards, infos["vector_reward"] @ [1, 2, 3])
