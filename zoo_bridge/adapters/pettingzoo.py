"""What PettingZoo's parallel and AEC APIs have in common."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
from gymnasium import Space

from zoo_bridge.adapters.arrays import as_list
from zoo_bridge.adapters.single import SingleCopyAdapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import of_agent
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.views import ObservationBatch


class PettingZooAdapter(SingleCopyAdapter):
    """Agents, their spaces and their infos, as PettingZoo has them."""

    _HOST_STATE: ClassVar[Mapping[str, str]] = {**SingleCopyAdapter._HOST_STATE, "agents": "agents"}

    def __init__(
        self,
        env: Env,
        render_mode: str | None = None,
        strict: bool = False,
        numeric_infos: bool = False,
    ) -> None:
        super().__init__(env, render_mode, strict)
        self.metadata["is_parallelizable"] = not env.turn_based
        self._numeric_infos = numeric_infos
        self.np_random = np.random.default_rng()  # SuperSuit's wrappers draw from it
        self.possible_agents = list(env.agents)
        self.agents: list[str] = []
        self.observation_spaces = self._observation_spaces
        self.action_spaces = self._action_spaces

    def observation_space(self, agent: str) -> Space:
        return of_agent(self._observation_spaces, agent)

    def action_space(self, agent: str) -> Space:
        return of_agent(self._action_spaces, agent)

    def _start(self, seed: int | None) -> StepOutput:
        output = super()._start(seed)
        if seed is not None:
            self.np_random = np.random.default_rng(int(seed))
        return output

    def _rewards_and_flags(
        self, output: StepOutput
    ) -> tuple[dict[str, Any], dict[str, bool], dict[str, bool]]:
        """The live agents' rewards, terminations and truncations."""
        reward, terminated, truncated, _ = output.feedback
        paid, ended, cut_off = as_list(reward), terminated.tolist(), truncated.tolist()
        rewards, terminations, truncations = {}, {}, {}
        for agent in self.agents:
            seat = self._seats[agent]
            rewards[agent] = paid[seat]
            terminations[agent], truncations[agent] = ended[seat], cut_off[seat]
        return rewards, terminations, truncations

    def _own_keys(self, observed: ObservationBatch) -> set[str]:
        return super()._own_keys(observed) | ({"active_agent"} if self.game.turn_based else set())

    def _final_infos(self, output: StepOutput) -> dict[str, Any]:
        return {} if self._numeric_infos else super()._final_infos(output)

    def _info(self, output: StepOutput, agent: str) -> dict[str, Any]:
        # Flat, because TorchRL makes one tensor of each value.
        info = super()._info(output, agent)
        if self._numeric_infos and isinstance(info.get("action_mask"), tuple):
            del info["action_mask"]
        return dict(_flattened(info)) if info else info


def _flattened(info: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in info.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
