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
from zoo_bridge.adapters.arrays import ARRAY_KINDS, as_list, map_infos
from zoo_bridge.adapters.base import Adapter
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import ResetNeededError, whole_number
from zoo_bridge.core.masks import split_mask
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.runner import Runner
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.views import AgentView, ObservationBatch

# What is observed, and in the order of the agents their rewards, terminations and truncations.
Turn = tuple[ObservationBatch, list[Any], list[bool], list[bool]]


class SingleCopyAdapter(Adapter):
    """Starts and steps one game, and reads each agent's share of a step's output.

    A small game's step takes about as long as thirty Python calls, so this code makes few.
    """

    _HOST_STATE: ClassVar[Mapping[str, str]] = {"acting": "_acting", "over": "_over"}

    def __init__(self, env: Env, render_mode: str | None, strict: bool) -> None:
        super().__init__(Runner(env, AgentView(), 1, AutoresetMode.DISABLED), render_mode, strict)
        typing = ARRAY_KINDS["numpy"].typing
        self._seats = {agent: seat for seat, agent in enumerate(env.agents)}
        # Each agent gets spaces of its own, since a space holds the generator of its samples.
        self._observation_spaces = {a: copy.deepcopy(env.observation_space(a)) for a in env.agents}
        self._action_spaces = {a: copy.deepcopy(env.action_space(a)) for a in env.agents}
        self._typed = {a: typing(space) for a, space in self._observation_spaces.items()}
        self._readers = {a: ActionReader(env.action_space(a), f"{a}'s action") for a in env.agents}
        self._idle_actions = {a: placeholder(space) for a, space in self._action_spaces.items()}
        self._acting: list[str] = []
        self._over = False
        if env.state_space is not None:
            self.state_space, self._typed_state = env.state_space, typing(env.state_space)

    def state(self) -> PyTree:
        """The global state, in `state_space`."""
        batch = self._runner.global_state()
        return self._typed_state(jax.tree.map(lambda leaf: leaf[0, ...], batch))

    def render(self) -> np.ndarray | None:
        self._show()
        return self._frames(1)[0] if self.render_mode == "rgb_array" else None

    def _start(self, seed: int | None) -> Turn:
        if seed is not None:
            seed = whole_number("seed", seed, minimum=0)
        return self._record_turn(self._reset_games(seed, seed is not None))

    def _require_episode(self) -> None:
        self._runner.require_running("step")
        if self._over:
            raise ResetNeededError("The episode is over. Call reset() to start the next one.")

    def _checked(self, actions: Mapping[str, PyTree], agents: list[str]) -> dict[str, PyTree]:
        """The actions of these agents, as the game takes them."""
        checked = {}
        for agent in agents:
            checked[agent] = self._readers[agent].read(actions[agent])
            if self._strict and agent in (masks := self._runner.latest("step").observed.mask):
                self._readers[agent].require_legal(checked[agent], masks[agent])
        return checked

    def _play(self, checked: dict[str, PyTree]) -> Turn:
        return self._record_turn(self._runner.step([*(self._idle_actions | checked).values()]))

    def _record_turn(self, output: StepOutput) -> Turn:
        observed, (reward, terminated, truncated, _), _ = output
        terminated, truncated = terminated.tolist(), truncated.tolist()
        self._acting = [*itertools.compress(self._seats, observed.active.tolist())]
        self._over = not self._acting and all(map(operator.or_, terminated, truncated))
        if self.render_mode == "human":
            self._show()
        return observed, as_list(reward), terminated, truncated

    def _info(
        self, observed: ObservationBatch, agent: str, annotated: bool = True
    ) -> dict[str, Any]:
        info: dict[str, Any] = {}
        if observed.info or observed.agent_info:
            (shared, own), seat = self._renamed_infos(observed), self._seats[agent]
            info = map_infos(_own_value, shared)
            info.update(map_infos(lambda column: _own_value(column[seat]), own))
        if agent in observed.mask:
            info["action_mask"] = _sampling_mask(self._action_spaces[agent], observed.mask[agent])
        if self._over and annotated:
            added = self.game.annotate(map_infos(lambda value: value[None], observed.info))
            info.update({key: as_list(column)[0] for key, column in added.items()})
        return info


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
