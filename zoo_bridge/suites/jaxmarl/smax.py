"""SMAX: two armies, both played by agents or one by a script."""

import inspect
from typing import Any, ClassVar, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl.environments import MultiAgentEnv
from jaxmarl.environments.smax import SMAX, HeuristicEnemySMAX, LearnedPolicyEnemySMAX
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

from zoo_bridge.core import TimeStep
from zoo_bridge.core.env import State
from zoo_bridge.core.errors import InvalidArgumentError, unknown_id
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import figure_to_rgb, fitted_space, keyword_names, offscreen_figure
from zoo_bridge.suites._foreign.limits import time_limit
from zoo_bridge.suites.jaxmarl.base import Family, Infos, Played
from zoo_bridge.suites.jaxmarl.options import check_choice, construct, refuse_beside, set_limit

_SET_BY_SCENARIO = (
    *("num_allies", "num_enemies"),
    *("smacv2_position_generation", "smacv2_unit_type_generation"),
)


class Smax(Family):
    """A dead unit still earns its team's reward, so it stays in the game and stops acting."""

    games: ClassVar = {
        "SMAX": SMAX,
        "HeuristicEnemySMAX": HeuristicEnemySMAX,
        "LearnedPolicyEnemySMAX": LearnedPolicyEnemySMAX,
    }
    upstream_types = (SMAX, EnemySMAX)
    supports_x64 = False

    def __init__(self, upstream: SMAX | EnemySMAX) -> None:
        self._two_sided = isinstance(upstream, SMAX)
        super().__init__(upstream)
        self.time_limit = time_limit(upstream.max_steps, extra=1)
        if self._two_sided:
            allies = upstream.num_allies
            self.teams = {"ally": self.agents[:allies], "enemy": self.agents[allies:]}

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        game = cls.games[name]
        if game is LearnedPolicyEnemySMAX and not {"policy", "params"} <= options.keys():
            raise InvalidArgumentError(
                f"jaxmarl/{name} needs the enemy's network: pass policy= (a Flax module) and "
                "params=. Or play 'jaxmarl/SMAX' inside an OpponentWrapper."
            )
        scenario = options.get("scenario")
        if isinstance(scenario, str):
            if scenario not in MAP_NAME_TO_SCENARIO:
                raise unknown_id("SMAX scenario", scenario, MAP_NAME_TO_SCENARIO)
            options["scenario"] = MAP_NAME_TO_SCENARIO[scenario]
        if scenario is not None:
            refuse_beside(options, "scenario", _SET_BY_SCENARIO)
        set_limit(options, max_cycles, extra_steps=1)
        _check_unit_types(options)
        check_choice(options, "attack_mode", ["closest", "random"])
        return cls(construct(name, game, options, also=keyword_names(SMAX)))

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, first = super().reset(key)
        return state, first.replace(agent_info={**first.agent_info, "alive": first.acting})

    def render(self, state: State) -> np.ndarray:
        # Upstream's drawing needs the actions, and pastes a picture of its axes into those axes.
        from matplotlib.patches import Circle

        game, units = self.upstream, jax.device_get(self._units(state))
        figure = offscreen_figure(figsize=(5, 5), dpi=100)
        axes = figure.add_axes((0.02, 0.02, 0.96, 0.96), aspect="equal", xticks=[], yticks=[])
        axes.set(xlim=(0, game.map_width), ylim=(0, game.map_height))
        radii = np.asarray(game.unit_type_radiuses)[units.unit_types]
        health = units.unit_health / np.asarray(game.unit_type_health)[units.unit_types]
        for unit in np.flatnonzero(units.unit_alive):
            position = units.unit_positions[unit]
            colour = "blue" if unit < game.num_allies else "green"
            opacity = 0.3 + 0.7 * min(float(health[unit]), 1)
            axes.add_patch(Circle(position, radii[unit], color=colour, alpha=opacity))
            letter = game.unit_type_shorthands[units.unit_types[unit]]
            axes.text(
                position[0], position[1], letter, color="white", size=6, ha="center", va="center"
            )
        figure.text(0.04, 0.96, f"Step {units.step}", va="top")
        return figure_to_rgb(figure)

    def _units(self, state: State) -> Any:
        return state if self._two_sided else state.state

    def _survivors(self, state: State) -> tuple[Array, Array]:
        """Whether the allies, and whether the enemies, have a unit left."""
        alive, allies = self._units(state).unit_alive, self.upstream.num_allies
        return alive[:allies].any(), alive[allies:].any()

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        # Upstream declares [-1, 1], but a unit that is pushed over the edge is further out.
        return fitted_space(None, emitted)

    def _acting(self, state: State) -> Array:
        return self._units(state).unit_alive[: len(self.agents)]

    def _cut_off(self, played: Played) -> Array:
        allies, enemies = self._survivors(played.state)
        return allies & enemies & (self._units(played.state).step > self.upstream.max_steps)

    def _infos(self, played: Played) -> Infos:
        info, agent_info = super()._infos(played)
        allies, enemies = self._survivors(played.state)
        agent_info["alive"] = self._acting(played.state)
        if self._two_sided:
            is_ally = np.arange(len(self.agents)) < self.upstream.num_allies
            agent_info["won_episode"] = jnp.where(is_ally, allies & ~enemies, enemies & ~allies)
        else:
            info["won_episode"] = allies & ~enemies
        return info, agent_info

    def _global_state(self, state: State) -> Array:
        return self.upstream.get_world_state(state)

    def __getstate__(self) -> dict[str, Any]:
        attributes = super().__getstate__()
        if not self._two_sided:
            attributes["upstream"] = _Rebuilt(self.upstream)
        return attributes


def _check_unit_types(options: dict[str, Any]) -> None:
    """JAX would give the types that a short table lacks the values of its last one."""
    parameters = inspect.signature(SMAX).parameters
    tables = {
        name: one.default for name, one in parameters.items() if name.startswith("unit_type_")
    }
    count = len(options.get("unit_type_names", tables["unit_type_names"]))
    for name in tables.keys() & options.keys():
        if np.shape(options[name]) != (count,):
            raise InvalidArgumentError(
                f"{name} needs a value for each of the {count} unit types, not {options[name]!r}."
            )
        if not isinstance(tables[name], list):
            options[name] = jnp.asarray(options[name], jnp.float32)


class _Rebuilt:
    """Unpickles as a copy of an `EnemySMAX`, whose `__getattr__` recurses while it is empty."""

    def __init__(self, upstream: MultiAgentEnv) -> None:
        self.upstream = upstream

    def __reduce__(self) -> tuple[Any, ...]:
        return _filled, (type(self.upstream), vars(self.upstream))


def _filled(kind: type, attributes: dict[str, Any]) -> Any:
    upstream: Any = object.__new__(kind)
    vars(upstream).update(attributes)
    return upstream
