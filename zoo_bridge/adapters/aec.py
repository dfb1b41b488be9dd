"""PettingZoo's agent-environment cycle."""

import copy
from collections.abc import Mapping
from typing import Any, ClassVar

from pettingzoo import AECEnv

from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.pettingzoo import PettingZooAdapter
from zoo_bridge.core.errors import InvalidActionError, of_agent
from zoo_bridge.core.node import PyTree
from zoo_bridge.runner.batch import StepOutput


class AECAdapter(PettingZooAdapter, AECEnv):
    """A game as a `pettingzoo.AECEnv`; see `zb.to_aec`."""

    agent_selection: str
    _held: dict[str, PyTree]
    _HOST_STATE: ClassVar[Mapping[str, str]] = {
        **PettingZooAdapter._HOST_STATE,
        **{name: name for name in ("rewards", "terminations", "truncations", "infos")},
        "agent_selection": "agent_selection",
        "skip_agent_selection": "_skip_agent_selection",
        "cumulative_rewards": "_cumulative_rewards",
        "waiting": "_waiting",
        "held": "_held",
    }

    @all_or_nothing
    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        self._check_options(options)
        output = self._start(seed)
        self.agents = list(self.possible_agents)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._begin_round(output)

    def observe(self, agent: str) -> PyTree:
        of_agent(self._observation_spaces, agent)
        return copy.deepcopy(self._observation(self._runner.latest("observe"), agent))

    def last(self, observe: bool = True) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._runner.require_running("last")
        return super().last(observe)

    @all_or_nothing
    def step(self, action: PyTree) -> None:
        self._runner.require_running("step")
        if not self.agents:
            self._require_episode()
        # PettingZoo's helpers edit these in place.
        for name in self._HOST_STATE.values():
            setattr(self, name, copy.copy(getattr(self, name)))
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            if action is not None:
                raise InvalidActionError(
                    f"{agent} is done, so its action must be None: {action!r}."
                )
            self._was_dead_step(None)
            return
        held = dict(self._held)
        if agent in self._acting:
            held[agent] = self._checked(agent, action)
        if len(self._waiting) > 1:
            self._held = held
            self._waiting.pop(0)
            self._cumulative_rewards[agent] = 0.0
            self._clear_rewards()
            self.agent_selection = self._waiting[0]
            return
        output = self._play(held)
        self._cumulative_rewards[agent] = 0.0
        self._begin_round(output)

    def _begin_round(self, output: StepOutput) -> None:
        """Hand out a step's results, and line up the agents who choose before the next one."""
        self.rewards, self.terminations, self.truncations = self._rewards_and_flags(output)
        self.infos = {agent: self._info(output, agent) for agent in self.agents}
        for agent, reward in self.rewards.items():
            # Not in place: a vector reward may already be in a caller's hands.
            self._cumulative_rewards[agent] = self._cumulative_rewards[agent] + reward
        live = [a for a in self.agents if not (self.terminations[a] or self.truncations[a])]
        # In a simultaneous game every live agent has its turn, as conversions to parallel expect.
        everyone = self.metadata["is_parallelizable"] or not self._acting
        self._waiting = live if everyone else list(self._acting)
        self._held = {}
        self._skip_agent_selection = None
        self.agent_selection = (self._waiting or self.agents)[0]
        self._deads_step_first()
