"""PettingZoo's parallel API and its agent-environment cycle."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space
from pettingzoo import AECEnv, ParallelEnv

from zoo_bridge.adapters.arrays import as_it_is
from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.single import SingleCopyAdapter, Turn
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import InvalidActionError, of_agent, unknown_id
from zoo_bridge.runner.views import ObservationBatch

ByAgent = dict[str, Any]


class PettingZooAdapter(SingleCopyAdapter):
    """Agents, their spaces and their infos, as PettingZoo has them."""

    _HOST_STATE: ClassVar[Mapping[str, str]] = {**SingleCopyAdapter._HOST_STATE, "agents": "agents"}

    def __init__(
        self, env: Env, render_mode: str | None, strict: bool, numeric_infos: bool
    ) -> None:
        super().__init__(env, render_mode, strict)
        self.metadata["is_parallelizable"] = not env.turn_based
        self._numeric_infos = numeric_infos
        self._names_mover = env.turn_based and not numeric_infos
        self.np_random = np.random.default_rng()  # SuperSuit's wrappers draw from it
        self.possible_agents = list(env.agents)
        self.agents: list[str] = []
        self.observation_spaces = self._observation_spaces
        self.action_spaces = self._action_spaces

    def observation_space(self, agent: str) -> Space:
        return of_agent(self._observation_spaces, agent)

    def action_space(self, agent: str) -> Space:
        return of_agent(self._action_spaces, agent)

    def _begin_episode(self, seed: int | None, options: dict[str, Any] | None) -> Turn:
        self._check_options(options)
        turn = self._start(seed)
        self.agents = list(self.possible_agents)
        if seed is not None:
            self.np_random = np.random.default_rng(int(seed))
        return turn

    def _rewards_and_flags(self, turn: Turn) -> tuple[ByAgent, ByAgent, ByAgent]:
        """The live agents' rewards, terminations and truncations."""
        _, paid, ended, cut_off = turn
        rewards, terminated, truncated = {}, {}, {}
        for agent in self.agents:
            seat = self._seats[agent]
            rewards[agent] = paid[seat]
            terminated[agent], truncated[agent] = ended[seat], cut_off[seat]
        return rewards, terminated, truncated

    def _own_keys(self) -> set[str]:
        return super()._own_keys() | ({"active_agent"} if self.game.turn_based else set())

    def _flat_info(self, observed: ObservationBatch, agent: str) -> dict[str, Any]:
        """Without nested dicts, because TorchRL makes one tensor of each value."""
        info = self._info(observed, agent, annotated=not self._numeric_infos)
        if self._numeric_infos and isinstance(info.get("action_mask"), tuple):
            del info["action_mask"]
        return dict(_flattened(info)) if info else info


def _flattened(info: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


class ParallelAdapter(PettingZooAdapter, ParallelEnv):
    """A game as a `pettingzoo.ParallelEnv`; see `zb.to_parallel`."""

    @all_or_nothing
    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        return self._observations_and_infos(self._begin_episode(seed, options)[0])

    @all_or_nothing
    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        if self._over and isinstance(actions, Mapping) and not actions:
            return {}, {}, {}, {}, {}  # as in PettingZoo's own games; `black_death` relies on it
        if self._over or type(actions) is not dict or [*actions] != self._acting:
            self._require_episode()
            self._require_acting_agents(actions)
        turn = self._play(self._checked(actions, self._acting))
        observations, infos = self._observations_and_infos(turn[0])
        rewards, terminated, truncated = self._rewards_and_flags(turn)
        if self._acting == self.agents:
            self.agents = [*self._acting]
        else:
            self.agents = [one for one in self.agents if not terminated[one] | truncated[one]]
        return observations, rewards, terminated, truncated, infos

    def _require_acting_agents(self, actions: ByAgent) -> None:
        if not isinstance(actions, Mapping):
            raise InvalidActionError(
                f"step takes a dict with an action for each of {self._acting}, not {actions!r}."
            )
        if unknown := [agent for agent in actions if agent not in self._seats]:
            raise InvalidActionError(str(unknown_id("agent", unknown[0], self._seats)))
        if missing := [agent for agent in self._acting if agent not in actions]:
            raise InvalidActionError(f"step needs an action for {missing}, who must act now.")

    def _observations_and_infos(self, observed: ObservationBatch) -> tuple[ByAgent, ByAgent]:
        observations, infos = {}, {}
        has_infos = observed.info or observed.agent_info or observed.mask or self._over
        for agent in self.agents:
            typed, observation = self._typed[agent], observed.observation[agent]
            observations[agent] = observation if typed is as_it_is else typed(observation)
            infos[agent] = self._flat_info(observed, agent) if has_infos else {}
        if self._names_mover and self._acting:
            for info in infos.values():
                info["active_agent"] = self._acting[0]
        return observations, infos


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
        turn = self._begin_episode(seed, options)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self._begin_round(turn)

    def observe(self, agent: str) -> PyTree:
        typed = of_agent(self._typed, agent)
        return copy.deepcopy(typed(self._runner.latest("observe").observed.observation[agent]))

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
        held = self._held | self._checked({agent: action}, [agent] if agent in self._acting else [])
        self._cumulative_rewards[agent] = 0.0
        if len(self._waiting) > 1:
            self._held = held
            self._waiting.pop(0)
            self._clear_rewards()
            self.agent_selection = self._waiting[0]
        else:
            self._begin_round(self._play(held))

    def _begin_round(self, turn: Turn) -> None:
        """Hand out a step's results, and line up the agents who choose before the next one."""
        self.rewards, self.terminations, self.truncations = self._rewards_and_flags(turn)
        self.infos = {agent: self._flat_info(turn[0], agent) for agent in self.agents}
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
