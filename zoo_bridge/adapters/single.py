"""One copy of a game, by agent: the part that PettingZoo's two APIs and Gymnasium's share."""

import copy
import itertools
import operator
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import MultiDiscrete
from gymnasium.vector import AutoresetMode

from zoo_bridge.adapters.actions import ActionReader
from zoo_bridge.adapters.arrays import InSpaceDtypes, as_list, map_infos
from zoo_bridge.adapters.base import Adapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import ResetNeededError, whole_number
from zoo_bridge.core.masks import split_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.runner import Runner
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.views import AgentView


class SingleCopyAdapter(Adapter):
    """Starts and steps one game, and reads each agent's share of a step's output."""

    _HOST_STATE: ClassVar[Mapping[str, str]] = {"acting": "_acting", "over": "_over"}

    def __init__(self, env: Env, render_mode: str | None = None, strict: bool = False) -> None:
        self._attach(Runner(env, AgentView(), 1, AutoresetMode.DISABLED), render_mode, strict)
        self._seats = {agent: seat for seat, agent in enumerate(env.agents)}
        # Each agent gets spaces of its own, since a space holds the generator of its samples.
        self._observation_spaces = {a: copy.deepcopy(env.observation_space(a)) for a in env.agents}
        self._action_spaces = {a: copy.deepcopy(env.action_space(a)) for a in env.agents}
        self._typed = {a: InSpaceDtypes(space) for a, space in self._observation_spaces.items()}
        self._readers = {
            agent: ActionReader(space, f"{agent}'s action")
            for agent, space in self._action_spaces.items()
        }
        self._idle_actions = {a: placeholder(space) for a, space in self._action_spaces.items()}
        self._acting: list[str] = []
        self._over = False
        if env.state_space is not None:
            self.state_space = env.state_space
            self._typed_state = InSpaceDtypes(env.state_space)

    def state(self) -> PyTree:
        """The global state, in `state_space`."""
        batch = self._runner.global_state()
        return self._typed_state(jax.tree.map(lambda leaf: leaf[0, ...], batch))

    def render(self) -> np.ndarray | None:
        return self._render_first()

    def close(self) -> None:
        self._release()

    def _start(self, seed: int | None) -> StepOutput:
        if seed is not None:
            seed = whole_number("seed", seed, minimum=0)
        return self._record_turn(self._reset_games(seed, seed is not None))

    def _require_episode(self) -> None:
        self._runner.require_running("step")
        if self._over:
            raise ResetNeededError("The episode is over. Call reset() to start the next one.")

    def _checked(self, agent: str, action: PyTree) -> PyTree:
        checked = self._readers[agent].read(action)
        if self._strict and agent in (masks := self._runner.latest("step").observed.mask):
            self._readers[agent].require_legal(checked, masks[agent])
        return checked

    def _play(self, checked: dict[str, PyTree]) -> StepOutput:
        actions = [*(self._idle_actions | checked).values()]
        return self._record_turn(self._runner.step(actions))

    def _record_turn(self, output: StepOutput) -> StepOutput:
        observed, (_, terminated, truncated, _), _ = output
        self._acting = [*itertools.compress(self._seats, observed.active.tolist())]
        self._over = all(map(operator.or_, terminated.tolist(), truncated.tolist()))
        if self._window is not None:
            self._show()
        return output

    def _observation(self, output: StepOutput, agent: str) -> PyTree:
        return self._typed[agent](output.observed.observation[agent])

    def _info(self, output: StepOutput, agent: str) -> dict[str, Any]:
        observed, seat = output.observed, self._seats[agent]
        info: dict[str, Any] = {}
        if observed.info or observed.agent_info:
            shared, own = self._renamed_infos(observed)
            info = map_infos(_own_value, shared)
            info.update(map_infos(lambda column: _own_value(column[seat]), own))
        if agent in observed.mask:
            info["action_mask"] = _sampling_mask(self._action_spaces[agent], observed.mask[agent])
        if self._over:
            info.update(self._final_infos(output))
        return info

    def _final_infos(self, output: StepOutput) -> dict[str, Any]:
        """The infos that only a finished episode has."""
        added = self.game.annotate(map_infos(lambda value: value[None], output.observed.info))
        return {key: as_list(column)[0] for key, column in added.items()}


def _own_value(value: np.ndarray) -> np.ndarray | float:
    return value.item() if value.ndim == 0 else value.copy()


def _sampling_mask(space: Space, mask: np.ndarray) -> PyTree:
    """A mask in the form that `space.sample(mask)` takes."""
    mask = mask.astype(np.int8)
    if not isinstance(space, MultiDiscrete):
        return mask
    parts = iter(split_mask(space, mask))

    def nest(sizes: np.ndarray) -> PyTree:
        return next(parts) if sizes.ndim == 0 else tuple(nest(row) for row in sizes)

    return nest(space.nvec)
