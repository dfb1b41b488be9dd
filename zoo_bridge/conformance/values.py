"""Faults in what a game emits as it is played. All arrays have a leading axis of episodes."""

import functools
import operator
from typing import Any

import jax
import numpy as np
from gymnasium import Space

from zoo_bridge.conformance.report import Findings
from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.masks import split_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import bounds, space_leaves


class ValueChecker:
    """Checks the timesteps of a batch of episodes from their start, until each one is done."""

    def __init__(self, env: Env, episodes: int, start: str, findings: Findings) -> None:
        self._env, self._start, self._findings = env, start, findings
        self._flags = np.zeros((2, episodes, len(env.agents)), bool)
        self._step = 0
        self.running = np.ones(episodes, bool)

    def check(self, timestep: PyTree, global_state: PyTree) -> None:
        """Judge a `TimeStep` of NumPy arrays, with a leading axis of episodes."""
        flags: Any = np.stack([timestep.terminated, timestep.truncated])
        out = flags.any(axis=0)
        going_on = ~out.all(axis=1)
        for index, agent in enumerate(self._env.agents):
            space = self._env.observation_space(agent)
            self._in_space(f"{agent}'s observation", space, timestep.observation[agent])
            self._check_reward(agent, timestep.reward[:, index])
            acts = timestep.acting[:, index] & going_on
            self._flag(acts & out[:, index], f"{agent} is acting although it is done")
            cleared = (self._flags & ~flags)[..., index].any(axis=0)
            self._flag(cleared, f"{agent}'s terminated or truncated flag was set and then cleared")
            if agent in timestep.action_mask:
                for part in split_mask(self._env.action_space(agent), timestep.action_mask[agent]):
                    self._flag(acts & ~part.any(axis=1), f"{agent} is acting with no legal action")
        if self._env.state_space is not None:
            self._in_space("The global state", self._env.state_space, global_state)
        self._check_infos(timestep)
        self._check_progress(timestep.acting.sum(axis=1), going_on)
        self._flags = flags
        self._step += 1
        self.running = self.running & going_on

    def _check_reward(self, agent: str, reward: np.ndarray) -> None:
        # The zeros of a reset, and of an agent that was out already, need not be in the space.
        counts = (self._step > 0) & ~self._flags[..., self._env.agents.index(agent)].any(axis=0)
        self._in_space(f"{agent}'s reward", self._env.reward_space(agent), reward, counts)

    def _check_infos(self, timestep: TimeStep) -> None:
        for field in ("raw_reward", "info", "agent_info"):
            values = getattr(timestep, field)
            if field == "raw_reward" and np.array_equal(values, timestep.reward, equal_nan=True):
                continue
            for path, leaf in jax.tree.leaves_with_path(values):
                if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
                    self._flag(np.isnan(leaf), f"{field}{jax.tree_util.keystr(path)} is NaN")
        running_infos = jax.tree.map(lambda leaf: leaf[self.running], timestep.info)
        if (fault := self._env.fault(running_infos)) is not None:
            self._findings.add(f"The game reports a fault: {fault}", about="fault")

    def _check_progress(self, actors: np.ndarray, going_on: np.ndarray) -> None:
        if self._step == 0:
            self._flag(~going_on, "The episode is over before its first step")
        if self._step == self._env.time_limit:
            self._flag(going_on, f"The episode goes on past its time_limit of {self._step}")
        if self._env.turn_based:
            self._flag(going_on & (actors == 0), "The game is turn-based, but nobody is acting")
            self._flag(going_on & (actors > 1), "The game is turn-based, but several agents act")

    def _in_space(
        self, what: str, space: Space, value: PyTree, counts: np.ndarray | np.bool_ | bool = True
    ) -> None:
        for path, leaf in space_leaves(space):
            values = functools.reduce(operator.getitem, path, value)
            label = what + "".join(f"[{key!r}]" for key in path)
            if values.dtype.kind == "f":
                self._flag(np.isnan(values), f"{label} is NaN")
                self._flag(np.isinf(values), f"{label} is infinite")
            low, high = bounds(leaf)
            outside = ((values < low) | (values > high)) & np.isfinite(values)
            if len(places := np.argwhere((outside.T & self.running & counts).T)):
                at = tuple(places[0])
                entry = f"entry {[int(index) for index in at[1:]]}" if len(at) > 1 else "it"
                detail = f": {entry} is {values[at]!s}, not in [{low[at[1:]]!s}, {high[at[1:]]!s}]"
                self._add(f"{label} is outside its space", at[0], detail)

    def _flag(self, faulty: np.ndarray, problem: str) -> None:
        episodes = faulty.any(axis=tuple(range(1, faulty.ndim))) & self.running
        if episodes.any():
            self._add(problem, episodes.argmax())

    def _add(self, problem: str, episode: int | np.integer, detail: str = "") -> None:
        moment = f"step {self._step}" if self._step else self._start
        self._findings.add(f"{problem}{detail} (episode {episode}, {moment}).", about=problem)
