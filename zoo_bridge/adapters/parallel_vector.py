"""PettingZoo's parallel API over many copies, as skrl and AgileRL take it."""

import copy
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from zoo_bridge.adapters.actions import ActionReader
from zoo_bridge.adapters.array_kinds import ARRAY_KINDS, JaxArrays
from zoo_bridge.adapters.arrays import map_infos, spread
from zoo_bridge.adapters.base import Adapter, all_or_nothing
from zoo_bridge.adapters.vector import as_autoreset_mode
from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    InvalidActionError,
    InvalidArgumentError,
    ResetNeededError,
    UnsupportedError,
    of_agent,
    unknown_id,
)
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.seeds import Seeds
from zoo_bridge.runner import Runner
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.placement import Devices
from zoo_bridge.runner.views import ObservationBatch, ParallelView

ByAgent = dict[str, Any]


class ParallelVectorAdapter(Adapter):
    """Dicts by agent, each value with a leading axis of copies; see `zb.to_parallel_vector`.

    Attributes:
        num_envs: The number of copies.
        agents: All agents, always, as in `possible_agents`.
        observation_spaces: By agent, the space of one copy; `action_spaces` likewise.
        state_space: The space of one row of `state()`, if the game has a global state.
    """

    def __init__(
        self,
        env: Env,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.SAME_STEP,
        *,
        render_mode: str | None = None,
        strict: bool = False,
        global_state: bool = False,
        array: str = "numpy",
        devices: Devices = None,
    ) -> None:
        if array not in list(ARRAY_KINDS):
            raise unknown_id("kind of array", array, ARRAY_KINDS)
        if global_state and env.state_space is None:
            raise UnsupportedError(f"{env.name} has no global state. Leave global_state unset.")
        self._arrays = arrays = ARRAY_KINDS[array]
        view, mode = ParallelView(global_state=global_state), as_autoreset_mode(autoreset_mode)
        runner = Runner(env, view, num_envs, mode, arrays.devices(devices), arrays.on_device)
        self._attach(runner, render_mode, strict)
        self.autoreset_mode = self.metadata["autoreset_mode"] = mode
        self.num_envs, self.num_agents = runner.copies, len(env.agents)
        self.agents, self.possible_agents = list(env.agents), list(env.agents)
        # Each agent gets spaces of its own, since a space holds the generator of its samples.
        self.observation_spaces = {a: copy.deepcopy(env.observation_space(a)) for a in env.agents}
        self.action_spaces = {a: copy.deepcopy(env.action_space(a)) for a in env.agents}
        self._joint_actions = Dict(self.action_spaces)
        self._typed = {a: arrays.typing(space) for a, space in self.observation_spaces.items()}
        self._readers = {
            agent: ActionReader(space, f"{agent}'s action", (self.num_envs,), "sub-environment")
            for agent, space in self.action_spaces.items()
        }
        if env.state_space is not None:
            self.state_space = env.state_space
            self._typed_state = arrays.typing(env.state_space)

    @property
    def unwrapped(self) -> Self:
        return self

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        """The JAX devices that share the copies."""
        return self._runner.devices

    def single_observation_space(self, agent: str) -> Space:
        """The space of one row of this agent's observations."""
        return of_agent(self.observation_spaces, agent)

    def single_action_space(self, agent: str) -> Space:
        """The space of one row of this agent's actions."""
        return of_agent(self.action_spaces, agent)

    def observation_space(self, agent: str) -> Space:
        """The space of this agent's observations, with the axis of copies."""
        return of_agent(self._batched_spaces, agent)[0]

    def action_space(self, agent: str) -> Space:
        """The space of this agent's actions, with the axis of copies."""
        return of_agent(self._batched_spaces, agent)[1]

    @all_or_nothing
    def reset(
        self, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent, ByAgent]:
        """Start all copies, or those that `options={"reset_mask": bools}` marks."""
        self._warn_of([name for name in options or () if name != "reset_mask"])
        chosen = None
        if options is not None and "reset_mask" in options:
            chosen = self._arrays.to_host(options["reset_mask"])
            if chosen.dtype != bool or chosen.shape != (self.num_envs,):
                raise InvalidArgumentError(
                    f"reset_mask must be bools of shape ({self.num_envs},), "
                    f"not {chosen.dtype} of shape {chosen.shape}."
                )
        observed = self._by_agent(self._runner.reset(seed, chosen).observed)
        self._show()
        return self._observations(observed), self._infos(observed)

    @all_or_nothing
    def step(self, actions: ByAgent) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Observations, rewards, terminations, truncations and infos, for every agent's actions."""
        self._runner.require_running("step")
        output, ending = self._play(actions)
        self._show()
        observed = self._by_agent(output.observed)
        infos = self._infos(observed)
        if ending is not None:
            self._add_endings(infos, output, ending)
        rewards, terminated, truncated = (
            dict(zip(self.possible_agents, columns, strict=True))
            for columns in self._columns(*output.feedback[:3])
        )
        return self._observations(observed), rewards, terminated, truncated, infos

    def state(self) -> PyTree:
        """The global state of each copy, for a centralized critic."""
        batch = self._runner.global_state()
        return self._typed_state(self._arrays.handed(batch))

    def render(self) -> tuple[np.ndarray, ...] | None:
        """A frame for each copy. The window of `"human"` shows the first."""
        self._show()
        return tuple(self._frames(self.num_envs)) if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._release()

    @functools.cached_property
    def _batched_spaces(self) -> dict[str, list[Space]]:
        kinds = self.observation_spaces, self.action_spaces
        return {a: [batch_space(kind[a], self.num_envs) for kind in kinds] for a in self.agents}

    def _play(self, actions: ByAgent) -> tuple[StepOutput, dict[str, Any] | None]:
        """The step's output and, if a copy has ended, the last infos that the host has."""
        if not isinstance(self._arrays, JaxArrays):
            output = self._runner.step(self._checked(actions))
            ended = np.count_nonzero(output.feedback.ended)
            return output, output.in_order[0].info if ended else None
        ready = self._arrays.as_given(self._joint_actions, actions, self.num_envs)
        if ready is None or self._strict:
            ready = self._checked(actions)
        output, summary = self._runner.step_on_device(ready)
        if summary.refused:
            self._checked(actions)  # the host's checks word the error
            raise InvalidActionError(f"The actions do not fit {self.action_spaces}.")
        return output, next(iter(summary.infos), {}) if summary.any_ended else None

    def _checked(self, actions: ByAgent) -> ByAgent:
        if not isinstance(actions, Mapping) or actions.keys() != self._readers.keys():
            given = list(actions) if isinstance(actions, Mapping) else type(actions).__name__
            raise InvalidActionError(
                f"step takes a dict with the actions of each of {self.possible_agents}, acting or "
                f"not. It got {given}."
            )
        checked = {agent: read(actions[agent]) for agent, read in self._readers.items()}
        if self._strict or self.autoreset_mode is AutoresetMode.DISABLED:
            self._require_playable(checked, self._runner.latest("step"))
        return checked

    def _require_playable(self, actions: ByAgent, latest: StepOutput) -> None:
        over = latest.feedback.ended[:, 0] & (latest.final is None)
        if self.autoreset_mode is AutoresetMode.DISABLED and over.any():
            raise ResetNeededError(
                f"The episode in sub-environment {over.argmax()} is over and autoreset is "
                'disabled. Call reset(options={"reset_mask": terminated | truncated}) first.'
            )
        for agent, mask in latest.observed.mask.items() if self._strict else ():
            counts = latest.observed.active[:, self.possible_agents.index(agent)] & ~over
            self._readers[agent].require_legal(actions[agent], mask, counts)

    def _columns(self, *parts: PyTree) -> Sequence[PyTree]:
        """Arrays `[copies, agents, ...]`, alone or as infos, so that an index picks an agent."""
        if self._arrays.on_device:
            return self._arrays.handed(_unstacked_on_device(parts))
        return [_agents_first(part) for part in parts]

    def _by_agent(self, observed: ObservationBatch) -> ObservationBatch:
        """In the adapter's kind of array, with `active` and `agent_info` as `_columns`."""
        active, agent_info = self._columns(observed.active, observed.agent_info)
        rest = self._arrays.handed(observed._replace(active=None, agent_info={}, error_code=None))
        return rest._replace(active=active, agent_info=agent_info)

    def _observations(self, observed: ObservationBatch) -> ByAgent:
        return {agent: typed(observed.observation[agent]) for agent, typed in self._typed.items()}

    def _infos(self, observed: ObservationBatch) -> ByAgent:
        (shared, own), infos = self._shown(observed), {}
        for seat, agent in enumerate(self.possible_agents):
            info = infos[agent] = map_infos(self._arrays.own, shared)
            info.update(map_infos(operator.itemgetter(seat), own))
            info["active"] = observed.active[seat]
            if agent in observed.mask:
                mask = observed.mask[agent]
                info["action_mask"] = mask if self._arrays.on_device else mask.view(np.int8)
            if observed.global_state is not None:
                whole = jax.tree.map(self._arrays.own, observed.global_state)
                info["global_state"] = self._typed_state(whole)
        return infos

    def _add_endings(self, infos: ByAgent, output: StepOutput, last: dict[str, Any]) -> None:
        """As in Gymnasium, `_key` marks the rows of `key` that belong to finished copies."""
        ended, notes = self._columns(output.feedback.ended)[0][0], {}
        if last:
            rows = np.flatnonzero(self._arrays.to_host(ended))
            found = self.game.annotate(map_infos(lambda column: column[rows], last))
            notes = spread(found, rows, self.num_envs)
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

    def _own_keys(self, observed: ObservationBatch) -> set[str]:
        states = () if observed.global_state is None else ("global_state",)
        return {*super()._own_keys(observed), "active", *states}


def _agents_first(part: PyTree) -> PyTree:
    return map_infos(_agents_first, part) if isinstance(part, dict) else part.swapaxes(0, 1).copy()


@jax.jit
def _unstacked_on_device(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: tuple(leaf.swapaxes(0, 1)), tree)
