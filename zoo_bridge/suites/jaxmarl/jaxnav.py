"""JaxNav: robots with lidar that drive to their goals."""

import warnings
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl import environments

from zoo_bridge.core.env import State
from zoo_bridge.suites._foreign import defined_in, figure_to_rgb, offscreen_figure
from zoo_bridge.suites._foreign.limits import time_limit
from zoo_bridge.suites.jaxmarl.base import Family, Infos, Played
from zoo_bridge.suites.jaxmarl.options import check_choice, construct, set_limit

_PER_ROBOT = ("GoalR", "AgentC", "MapC", "TimeO", "NumC", "Return")
# Upstream fails in its first step with any value of these but the default.
_UNFINISHED = ("do_sep_reward", "normalise_obs")


class JaxNav(Family):
    """A robot that has stopped still earns a share of the others' reward, so it stays in."""

    games: ClassVar = {"jaxnav": environments.JaxNav}
    upstream_types = (environments.JaxNav,)
    supports_x64 = False
    prints = True

    def __init__(self, upstream: environments.JaxNav) -> None:
        super().__init__(upstream)
        self.time_limit = time_limit(upstream.max_steps)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        check_choice(options, "act_type", ["Continuous", "Discrete"])
        set_limit(options, max_cycles)
        with warnings.catch_warnings():
            if "max_dist_to_goal" not in options.get("map_params", ()):  # its default is too far
                warnings.filterwarnings("ignore", "max_dist_to_goal")
            return cls(construct(name, cls.games[name], options, without=_UNFINISHED))

    def render(self, state: State) -> np.ndarray:
        figure = offscreen_figure(figsize=(5, 5), dpi=100)
        axes = figure.add_axes((0, 0, 1, 1))
        with self.running():
            state = jax.tree.map(jnp.asarray, state)
            self.upstream.init_render(axes, state, lidar=False, ticks_off=True)
        return figure_to_rgb(figure)

    def _cut_off(self, played: Played) -> Array:
        state = played.state
        finished = state.goal_reached | state.move_term | state.term
        return (state.step >= self.upstream.max_steps) & ~finished

    def _masks(self, state: State) -> Mapping[str, Array]:
        # Upstream's is a pair of ones, whatever the action space.
        inherited = defined_in("jaxmarl", self.upstream, "get_avail_actions")
        return {} if inherited else super()._masks(state)

    def _acting(self, state: State) -> Array:
        return ~state.move_term

    def _infos(self, played: Played) -> Infos:
        info, agent_info = super()._infos(played)
        if self.upstream.info_by_agent:
            agent_info |= {name: info.pop(name) for name in _PER_ROBOT if name in info}
        # It means "was done a step ago", and would be read as the timestep's flag.
        info.pop("terminated", None)
        agent_info.pop("terminated", None)
        return info, agent_info

    def _global_state(self, state: State) -> Array:
        return self.upstream.get_world_state(state)
