"""PettingZoo's parallel API."""

from collections.abc import Mapping
from typing import Any

from pettingzoo import ParallelEnv

from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.pettingzoo import PettingZooAdapter
from zoo_bridge.core.errors import InvalidActionError, unknown_id
from zoo_bridge.runner.batch import StepOutput

ByAgent = dict[str, Any]


class ParallelAdapter(PettingZooAdapter, ParallelEnv):
    """A game as a `pettingzoo.ParallelEnv`; see `zb.to_parallel`."""

    @all_or_nothing
    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        self._check_options(options)
        output = self._start(seed)
        self.agents = list(self.possible_agents)
        return self._observations_and_infos(output)

    @all_or_nothing
    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if self._over and isinstance(actions, Mapping) and not actions:
            return {}, {}, {}, {}, {}  # as in PettingZoo's own games; `black_death` relies on it
        self._require_episode()
        output = self._play(self._checked_actions(actions))
        observations, infos = self._observations_and_infos(output)
        rewards, terminated, truncated = self._rewards_and_flags(output)
        self.agents = [agent for agent in self.agents if not terminated[agent] | truncated[agent]]
        return observations, rewards, terminated, truncated, infos

    def _checked_actions(self, actions: ByAgent) -> ByAgent:
        if type(actions) is not dict or [*actions] != self._acting:
            self._require_acting_agents(actions)
        checked = {}
        for agent in self._acting:
            checked[agent] = self._checked(agent, actions[agent])
        return checked

    def _require_acting_agents(self, actions: ByAgent) -> None:
        if not isinstance(actions, Mapping):
            raise InvalidActionError(
                f"step takes a dict with an action for each of {self._acting}, not {actions!r}."
            )
        if unknown := [agent for agent in actions if agent not in self._seats]:
            raise InvalidActionError(str(unknown_id("agent", unknown[0], self._seats)))
        if missing := [agent for agent in self._acting if agent not in actions]:
            raise InvalidActionError(f"step needs an action for {missing}, who must act now.")

    def _observations_and_infos(self, output: StepOutput) -> tuple[ByAgent, ByAgent]:
        observed, observations, infos = output.observed, {}, {}
        has_infos = observed.info or observed.agent_info or observed.mask or self._over
        for agent in self.agents:
            typed, observation = self._typed[agent], observed.observation[agent]
            observations[agent] = typed(observation) if typed.needed else observation
            infos[agent] = self._info(output, agent) if has_infos else {}
        if self._acting and not (self.metadata["is_parallelizable"] or self._numeric_infos):
            for info in infos.values():
                info["active_agent"] = self._acting[0]
        return observations, infos
