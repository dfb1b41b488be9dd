"""Small PettingZoo games that log what they are asked, and refuse what is out of turn."""

import os
from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from mpe2 import simple_spread_v4
from pettingzoo import AECEnv, ParallelEnv

MADE = []  # every instance of this process


class Mishap(Exception):
    def __init__(self, where, why):  # which pickle cannot call with `args`
        super().__init__(f"{why} at {where}")


class Heap(AECEnv):
    """Three players take stones. Who takes three moves again, and who passes twice is out.

    A move pays its stones to the next player, and the last stone costs 5. Masks are in the infos.
    """

    metadata: ClassVar = {"name": "heap", "render_modes": ["rgb_array"]}
    possible_agents = ("ann", "bob", "cy")
    state_space = Box(0, 30, (4,), np.int64)

    def __init__(self, stones=12, render_mode=None, fails_on=None, exits=False):
        self.stones, self.render_mode = stones, render_mode
        self.fails_on, self.exits = fails_on, exits
        self.episodes, self.closed = [], False
        MADE.append(self)

    def observation_space(self, agent):
        return Box(0, 30, (2,), np.float32)

    def action_space(self, agent):
        return Discrete(4)

    def reset(self, seed=None, options=None):
        self.episodes.append((seed, []))
        self.random = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.left = self.stones + int(self.random.integers(3))
        self.passes = dict.fromkeys(self.agents, 0)
        self.rewards, self._cumulative_rewards = dict(self.passes), dict(self.passes)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict(self.terminations)
        self.agent_selection = self.agents[self.random.integers(3)]
        self._inform()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            return self._was_dead_step(action)
        seed, moves = self.episodes[-1]
        assert not self.closed
        assert action <= self.left
        if seed == self.fails_on:
            if self.exits:
                os._exit(1)
            raise Mishap("the heap", "A landslide")
        moves.append((agent, int(action)))
        following = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self.left -= action
        self.passes[agent] += action == 0
        self._clear_rewards()
        self._cumulative_rewards[agent] = 0
        self.rewards[following] += action * self.random.choice([0.5, 1])
        self.rewards[agent] -= 5 * (self.left == 0)
        self.terminations[agent] = self.passes[agent] == 2
        if self.left == 0 or (self.terminations[agent] and len(self.agents) == 2):
            self.terminations = dict.fromkeys(self.agents, True)
        self.agent_selection = agent if action == 3 else following
        self._inform()
        self._accumulate_rewards()
        self._deads_step_first()

    def _inform(self):
        mask = np.int8(np.arange(4) <= self.left)
        self.infos = {
            one: {"action_mask": mask, "passes": self.passes[one], "mood": "calm"}
            for one in self.agents
        }

    def observe(self, agent):
        return np.float32([self.left, self.passes[agent]])

    def state(self):
        return np.array([self.left, *self.passes.values()])

    def render(self):
        return np.full((4, 4, 3), self.left, np.uint8) if self.render_mode == "rgb_array" else None

    def close(self):
        self.closed = True


class Relay(ParallelEnv):
    """Runners with unequal, nested spaces. One is cut off early, and one joins late."""

    metadata: ClassVar = {"name": "relay"}
    possible_agents = ("first", "second", "late")

    def __init__(self, max_cycles=6):
        self.max_cycles, self.episodes = max_cycles, []
        MADE.append(self)

    def observation_space(self, agent):
        if agent == "first":
            return Dict(place=Box(-99, 99, (2,), np.float64), seen=Tuple([Discrete(9)] * 2))
        return Dict(observation=Box(-99, 99, (1,)), action_mask=Box(0, 1, (5,), np.int8))

    def action_space(self, agent):
        return Dict(pace=Box(-1, 1, (2,))) if agent == "first" else MultiDiscrete([2, 3])

    def reset(self, seed=None, options=None):
        self.episodes.append((seed, []))
        self.random, self.time = np.random.default_rng(seed), 0
        self.agents = ["first", "second"]
        return self._seen(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action in self.action_space(agent) for agent, action in actions.items())
        self.episodes[-1][1].append(actions)
        self.time += 1
        paid = {a: float(np.sum(x["pace"] if a == "first" else x)) for a, x in actions.items()}
        present = self.agents + ["late"] * (self.time == 2)
        ended = {agent: agent == "second" and self.time == 4 for agent in present}
        cut = {a: self.time == (3 if a == "first" else self.max_cycles) for a in present}
        self.agents = [agent for agent in present if not (ended[agent] or cut[agent])]
        return self._seen(present), paid, ended, cut, {agent: {} for agent in present}

    def _seen(self, agents):
        def view(agent):
            if agent == "first":
                return {"place": self.random.normal(size=2), "seen": (self.time, 1)}
            mask = np.int8([1, self.time % 2, 0, 1, 1])
            return {"observation": np.float32(self.random.normal(size=1)), "action_mask": mask}

        return {agent: view(agent) for agent in agents}


class Bet(ParallelEnv):
    """One round, which pays what `pay(actions)` says."""

    metadata: ClassVar = {"name": "bet"}

    def __init__(self, pay, players=2, shown=0):
        self.pay, self.shown, self.possible_agents = pay, shown, list(range(players))

    def observation_space(self, agent):
        return Box(0, 1, (), np.int8)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, self.shown), {}

    def step(self, actions):
        agents, self.agents = self.agents, []
        paid = dict(enumerate(self.pay(*map(int, actions.values()))))
        return dict.fromkeys(agents, 1), paid, dict.fromkeys(agents, True), {}, {}


def spread():
    """A factory that hides the game's options."""
    return simple_spread_v4.parallel_env()
