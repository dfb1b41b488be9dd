"""PettingZoo's parallel API over many copies, as skrl and AgileRL take it."""

import copy
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from zoo_bridge.adapters.actions import ActionReader
from zoo_bridge.adapters.arrays import map_infos, spread
from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.vectorized import VectorizedAdapter
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import InvalidActionError, of_agent
from zoo_bridge.core.seeds import Seeds
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.views import ObservationBatch, ParallelView

ByAgent = dict[str, Any]


class ParallelVectorAdapter(VectorizedAdapter):
    """Dicts by agent, each value with a row for each sub-environment; see `zb.to_parallel_vector`.

    Attributes:
        num_envs: The number of sub-environments.
        agents: All agents, always, as in `possible_agents`.
        observation_spaces: By agent, the space of one row; `action_spaces` likewise.
        state_space: The space of one row of `state()`, if the game has a global state.
    """

    _ROW = "sub-environment"

    def _view(self, env: Env, global_state: bool) -> ParallelView:
        return ParallelView(global_state)

    def _declare_spaces(self, env: Env) -> None:
        self.num_envs, self.num_agents = self._runner.copies, len(env.agents)
        self.agents, self.possible_agents = list(env.agents), list(env.agents)
        # Each agent gets spaces of its own, since a space holds the generator of its samples.
        self.observation_spaces = {a: copy.deepcopy(env.observation_space(a)) for a in env.agents}
        self.action_spaces = {a: copy.deepcopy(env.action_space(a)) for a in env.agents}
        self._typed = {a: self._arrays.typing(s) for a, s in self.observation_spaces.items()}
        self._readers = {
            agent: ActionReader(space, f"{agent}'s action", (self.num_envs,), self._ROW)
            for agent, space in self.action_spaces.items()
        }

    @property
    def unwrapped(self) -> Self:
        return self

    def single_observation_space(self, agent: str) -> Space:
        """The space of one row of this agent's observations."""
        return of_agent(self.observation_spaces, agent)

    def single_action_space(self, agent: str) -> Space:
        """The space of one row of this agent's actions."""
        return of_agent(self.action_spaces, agent)

    def observation_space(self, agent: str) -> Space:
        """The space of this agent's observations, with all its rows."""
        return of_agent(self._batched_spaces, agent)[0]

    def action_space(self, agent: str) -> Space:
        """The space of this agent's actions, with all its rows."""
        return of_agent(self._batched_spaces, agent)[1]

    @all_or_nothing
    def reset(
        self, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        """Start all sub-environments, or those that `options={"reset_mask": bools}` marks."""
        chosen = self._chosen_copies(options)
        observed = self._by_agent(self._runner.reset(seed, chosen).observed)
        self._show()
        return self._observations(observed), self._infos(observed)

    @all_or_nothing
    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Observations, rewards, terminations, truncations and infos, for every agent's actions."""
        output, ending = self._play(actions)
        observed = self._by_agent(output.observed)
        infos = self._infos(observed)
        if ending is not None:
            self._add_endings(infos, output, ending)
        rewards, terminated, truncated = (
            dict(zip(self.possible_agents, columns, strict=True))
            for columns in self._agent_columns(*output.feedback[:3])
        )
        return self._observations(observed), rewards, terminated, truncated, infos

    def state(self) -> PyTree:
        """The global state of each sub-environment, for a centralized critic."""
        batch = self._runner.global_state()
        return self._typed_state(self._arrays.handed(batch))

    def render(self) -> tuple[np.ndarray, ...] | None:
        """A frame for each sub-environment. The window of `"human"` shows the first."""
        self._show()
        return tuple(self._frames(self.num_envs)) if self.render_mode == "rgb_array" else None

    @functools.cached_property
    def _batched_spaces(self) -> dict[str, list[Space]]:
        kinds = self.observation_spaces, self.action_spaces
        return {a: [batch_space(kind[a], self.num_envs) for kind in kinds] for a in self.agents}

    def _checked(self, actions: ByAgent) -> ByAgent:
        if not isinstance(actions, Mapping) or actions.keys() != self._readers.keys():
            given = list(actions) if isinstance(actions, Mapping) else type(actions).__name__
            raise InvalidActionError(
                f"step takes a dict with the actions of each of {self.possible_agents}, acting or "
                f"not. It got {given}."
            )
        checked = {agent: one.read(actions[agent]) for agent, one in self._readers.items()}
        if self._strict:
            latest = self._runner.latest("step")
            over = latest.feedback.ended[:, 0] & (latest.final is None)
            for agent, mask in latest.observed.mask.items():
                counts = latest.observed.active[:, self.possible_agents.index(agent)] & ~over
                self._readers[agent].require_legal(checked[agent], mask, counts)
        return checked

    def _agent_columns(self, *parts: PyTree) -> Sequence[PyTree]:
        """Arrays `[copies, agents, ...]`, alone or as infos, so that an index picks an agent."""
        if self._arrays.on_device:
            return self._arrays.handed(_unstacked_on_device(parts))
        return [_agents_first(part) for part in parts]

    def _by_agent(self, observed: ObservationBatch) -> ObservationBatch:
        """In the adapter's kind of array, with `active` and `agent_info` as `_agent_columns`."""
        active, agent_info = self._agent_columns(observed.active, observed.agent_info)
        rest = self._arrays.handed(observed._replace(active=None, agent_info={}, error_code=None))
        return rest._replace(active=active, agent_info=agent_info)

    def _observations(self, observed: ObservationBatch) -> ByAgent:
        return {agent: typed(observed.observation[agent]) for agent, typed in self._typed.items()}

    def _infos(self, observed: ObservationBatch) -> ByAgent:
        (shared, own), infos = self._renamed_infos(observed), {}
        for seat, agent in enumerate(self.possible_agents):
            info = infos[agent] = map_infos(self._arrays.own, shared)
            info.update(map_infos(operator.itemgetter(seat), own))
            info["active"] = observed.active[seat]
            if agent in observed.mask:
                info["action_mask"] = self._arrays.as_mask(observed.mask[agent])
            if observed.global_state is not None:
                whole = jax.tree.map(self._arrays.own, observed.global_state)
                info["global_state"] = self._typed_state(whole)
        return infos

    def _add_endings(self, infos: ByAgent, output: StepOutput, last: dict[str, Any]) -> None:
        """As in Gymnasium, `_key` marks the rows of `key` that belong to finished copies."""
        ended, notes = self._agent_columns(output.feedback.ended)[0][0], {}
        if last:
            rows = np.flatnonzero(self._arrays.to_host(ended))
            notes = spread(self._final_infos(last, rows), rows, self.num_envs)
        endings = {agent: copy.deepcopy(notes) for agent in infos}
        if output.final is not None:
            final = self._by_agent(output.final)
            observations = self._observations(final)
            endings = {
                agent: {"final_obs": observations[agent], "final_info": info | endings[agent]}
                for agent, info in self._infos(final).items()
            }
        for agent, ending in endings.items():
            infos[agent] |= ending | {f"_{key}": self._arrays.own(ended) for key in ending}


def _agents_first(part: PyTree) -> PyTree:
    return map_infos(_agents_first, part) if isinstance(part, dict) else part.swapaxes(0, 1).copy()


@jax.jit
def _unstacked_on_device(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: tuple(leaf.swapaxes(0, 1)), tree)
