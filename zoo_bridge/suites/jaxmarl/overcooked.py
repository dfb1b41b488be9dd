"""Overcooked, both versions: cooks who share one reward."""

import functools
import math
from numbers import Real
from typing import Any, ClassVar, Self

import gymnasium
import jax
import numpy as np
from jax import Array
from jaxmarl import environments
from jaxmarl.environments.overcooked.overcooked import POT_FULL_STATUS

from zoo_bridge.core import TimeStep
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import InvalidArgumentError, import_extra, unknown_id
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import box, fitted_space
from zoo_bridge.suites._foreign.limits import time_limit
from zoo_bridge.suites.jaxmarl.base import Family, Played
from zoo_bridge.suites.jaxmarl.options import construct, refuse_beside, set_limit
from zoo_bridge.wrappers.rewards import with_shaped_reward


class _Kitchen(Family):
    """`shaped_reward_weight` adds that much of upstream's `shaped_reward` to the reward."""

    layouts: ClassVar[dict[str, Any]]

    def __init__(
        self,
        upstream: environments.Overcooked | environments.OvercookedV2,
        shaped_reward_weight: float = 0.0,
    ) -> None:
        super().__init__(upstream)
        self.time_limit = time_limit(upstream.max_steps)
        self.shaped_reward_weight = shaped_reward_weight

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        weight = options.pop("shaped_reward_weight", 0.0)
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise InvalidArgumentError(f"shaped_reward_weight must be a number, not {weight!r}.")
        layout = options.get("layout")
        if isinstance(layout, str):
            if layout not in cls.layouts:
                raise unknown_id("layout", layout, cls.layouts)
            options["layout"] = cls.layouts[layout]
        if options.get("random_reset"):
            refuse_beside(options, "random_reset", ["random_agent_positions"])
        set_limit(options, max_cycles)
        upstream = construct(name, cls.games[name], options, also=["shaped_reward_weight"])
        return cls(upstream, float(weight))

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        state, timestep = super().step(state, actions, key)
        if not self.shaped_reward_weight:
            return state, timestep
        return state, with_shaped_reward(timestep, self.shaped_reward_weight)

    def _cut_off(self, played: Played) -> Array:
        return played.state.step >= self.upstream.max_steps


class Overcooked(_Kitchen):
    games: ClassVar = {"overcooked": environments.Overcooked}
    upstream_types = (environments.Overcooked,)
    layouts = environments.overcooked_layouts

    def render(self, state: State) -> np.ndarray:
        from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

        state = jax.device_get(state)
        margin = (len(state.maze_map) - self.upstream.height) // 2
        # The public `render` shows its frame in a window and returns nothing.
        return OvercookedVisualizer._render_grid(
            state.maze_map[margin:-margin, margin:-margin],
            agent_dir_idx=state.agent_dir_idx,
            agent_inv=state.agent_inv,
        )

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        if type(self.upstream).get_obs is not environments.Overcooked.get_obs:
            return super()._true_observation_space(agent, emitted)
        # With the declared bound of 255, learners take these counts for pixels and scale them.
        return box(0, POT_FULL_STATUS, emitted.shape, emitted.dtype)


class OvercookedV2(_Kitchen):
    games: ClassVar = {"overcooked_v2": environments.OvercookedV2}
    upstream_types = (environments.OvercookedV2,)
    layouts = environments.overcooked_v2_layouts
    supports_x64 = False
    prints = True

    def render(self, state: State) -> np.ndarray:
        with self.running():
            frame = _visualizer()._render_state(state, self.upstream.agent_view_size)
        return np.array(frame, np.uint8)

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        featurized = len(emitted.shape) == 1  # holds signed distances
        if featurized:
            return fitted_space(None, emitted)
        return super()._true_observation_space(agent, emitted)


@functools.cache
def _visualizer() -> Any:
    """One for all games, because each instance compiles its drawing anew."""
    module = import_extra("jaxmarl.viz.overcooked_v2_visualizer", "render", "Drawing Overcooked")
    return module.OvercookedV2Visualizer()
