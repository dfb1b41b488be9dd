"""What sets each family of JaxMARL's games apart. MPE has a module of its own."""

import functools
import inspect
import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, ClassVar, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl import environments
from jaxmarl.environments import SMAX, InTheGrid, InTheGrid_2p, InTheMatrix
from jaxmarl.environments.overcooked.overcooked import POT_FULL_STATUS
from jaxmarl.environments.smax.heuristic_enemy_smax_env import EnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

from zoo_bridge.core import Actions, PyTree, State, TimeStep
from zoo_bridge.core.batching import when
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    import_extra,
    unknown_id,
    whole_number,
)
from zoo_bridge.suites._foreign.drawing import draw_robot, figure_to_rgb, square_plot
from zoo_bridge.suites._foreign.upstream import (
    MOST_STEPS,
    altered,
    construct,
    defined_in,
    instance_of,
    is_plain,
    keyword_names,
    with_limit,
)
from zoo_bridge.suites._foreign.values import box, fields_of, fitted_space
from zoo_bridge.suites.jaxmarl.base import (
    Family,
    Infos,
    Played,
    check_choice,
    expand_option,
    flattened,
    refuse_beside,
)
from zoo_bridge.wrappers.rewards import with_shaped_reward

_SET_BY_SCENARIO = (
    *("num_allies", "num_enemies"),
    *("smacv2_position_generation", "smacv2_unit_type_generation"),
)
_PER_ROBOT = ("GoalR", "AgentC", "MapC", "TimeO", "NumC", "Return")


class Smax(Family):
    """A dead unit still earns its team's reward, so it stays in the game and stops acting."""

    games: ClassVar = {
        "SMAX": SMAX,
        "HeuristicEnemySMAX": environments.HeuristicEnemySMAX,
        "LearnedPolicyEnemySMAX": environments.LearnedPolicyEnemySMAX,
    }
    upstream_types = (SMAX, EnemySMAX)
    extra_steps = 1
    supports_x64 = False

    def __init__(self, upstream: SMAX | EnemySMAX) -> None:
        self._two_sided = isinstance(upstream, SMAX)
        super().__init__(upstream)
        if self._two_sided:
            allies = upstream.num_allies
            self.teams = {"ally": self.agents[:allies], "enemy": self.agents[allies:]}

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        if name == "LearnedPolicyEnemySMAX" and not {"policy", "params"} <= options.keys():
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
        _check_unit_types(options)
        check_choice(options, "attack_mode", ["closest", "random"])
        return cls(cls._construct(name, max_cycles, options, also=keyword_names(SMAX)))

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, first = super().reset(key)
        return state, first.replace(agent_info={**first.agent_info, "alive": first.acting})

    def _draw(self, state: State) -> np.ndarray:
        # Upstream's drawing needs the actions, and pastes a picture of its axes into those axes.
        from matplotlib.patches import Circle

        game, units = self.upstream, jax.device_get(self._units(state))
        figure, axes = square_plot(5, 0.02, aspect="equal", xticks=[], yticks=[])
        axes.set(xlim=(0, game.map_width), ylim=(0, game.map_height))
        radii = np.asarray(game.unit_type_radiuses)[units.unit_types]
        health = units.unit_health / np.asarray(game.unit_type_health)[units.unit_types]
        for unit in np.flatnonzero(units.unit_alive):
            position = units.unit_positions[unit]
            colour = "blue" if unit < game.num_allies else "green"
            opacity = 0.3 + 0.7 * min(float(health[unit]), 1)
            axes.add_patch(Circle(position, radii[unit], color=colour, alpha=opacity))
            letter = game.unit_type_shorthands[units.unit_types[unit]]
            axes.annotate(letter, position, color="white", size=6, ha="center", va="center")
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
        # The `__getattr__` of an `EnemySMAX` recurses while it is empty, as when it is unpickled.
        return super().__getstate__() | {"upstream": (type(self.upstream), vars(self.upstream))}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, upstream=instance_of(*attributes["upstream"]))


class MaBrax(Family):
    """A robot whose joints are shared out among agents. Brax is optional, and imported late."""

    games: ClassVar = {
        "ant_4x2": "Ant",
        "halfcheetah_6x1": "HalfCheetah",
        "hopper_3x1": "Hopper",
        "humanoid_9|8": "Humanoid",
        "walker2d_2x3": "Walker2d",
    }
    upstream_types = (environments.mabrax.MABraxEnv,) if environments.MABRAX_AVAILABLE else ()

    def __init__(self, upstream: "environments.mabrax.MABraxEnv") -> None:
        from brax.envs.wrappers.training import AutoResetWrapper

        self._episodic = upstream
        if is_plain(upstream.env, AutoResetWrapper):  # it would replace the last observation
            self._episodic = altered(upstream, env=upstream.env.env, auto_reset=False)
        elif isinstance(upstream.env, AutoResetWrapper):
            raise IncompatibleError(
                f"{type(upstream.env).__name__} resets the robot, which the adapters do "
                "themselves. Build it with auto_reset=False."
            )
        super().__init__(upstream)
        self.render_fps = round(1 / (float(upstream.env.dt) * upstream.action_repeat))
        if upstream.episode_length is not None:
            self.time_limit = math.ceil(upstream.episode_length / upstream.action_repeat)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        robots = import_extra("brax.envs", "mabrax", f"jaxmarl/{name}")
        mabrax = import_extra("jaxmarl.environments.mabrax", "mabrax", f"jaxmarl/{name}")
        repeat = whole_number("action_repeat", options.get("action_repeat", 1))
        options = with_limit(options, "episode_length", max_cycles and max_cycles * repeat)
        check_choice(options, "homogenisation_method", [None, "max", "concat"])
        check_choice(options, "auto_reset", [False])
        robot = robots._envs[name.partition("_")[0]]
        also = [*keyword_names(mabrax.MABraxEnv), *keyword_names(robot), "n_frames"]
        game, options = getattr(mabrax, cls.games[name]), options | {"auto_reset": False}
        return cls(construct(f"jaxmarl/{name}", game, options, also=also, without=["env_name"]))

    def _draw(self, state: State) -> np.ndarray:
        return draw_robot(self.upstream.sys.mj_model, state.pipeline_state.q)

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        return self._episodic.reset(key)

    def _step_env(self, key: Array, state: State, actions: dict[str, PyTree]) -> tuple[PyTree, ...]:
        return self._episodic.step_env(key, state, actions)

    def _cut_off(self, played: Played) -> Array:
        return played.info.get("truncation", 0) > 0

    def _infos(self, played: Played) -> Infos:
        bookkeeping = ("steps", "truncation", "episode_done", "episode_metrics")
        info = {name: value for name, value in played.info.items() if name not in bookkeeping}
        return super()._infos(played._replace(info={**played.state.metrics, **info}))

    def _global_state(self, state: State) -> Array:
        return state.obs


class _Kitchen(Family):
    """`shaped_reward_weight` adds that much of upstream's `shaped_reward` to the reward."""

    layouts: ClassVar[dict[str, Any]]
    extra_steps = 0

    def __init__(self, upstream: Any, shaped_reward_weight: float = 0.0) -> None:
        super().__init__(upstream)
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
        upstream = cls._construct(name, max_cycles, options, also=["shaped_reward_weight"])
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

    def _draw(self, state: State) -> np.ndarray:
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

    def _draw(self, state: State) -> np.ndarray:
        with self.running():
            frame = _visualizer()._render_state(state, self.upstream.agent_view_size)
        return np.array(frame, np.uint8)

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        featurized = len(emitted.shape) == 1  # holds signed distances
        return fitted_space(None if featurized else self._declared[agent], emitted)


class Hanabi(Family):
    """Upstream indexes hands and the turn by seat, and `seat_order` says who sits there."""

    games: ClassVar = {"hanabi": environments.Hanabi}
    upstream_types = (environments.Hanabi,)
    turn_based = _one_mover = True

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        dropped = "action_spaces", "observation_spaces", "num_moves"  # upstream never uses them
        return cls(cls._construct(name, max_cycles, options, without=dropped))

    def _masks(self, state: State) -> Mapping[str, Array]:
        legal = self.upstream.get_legal_moves(state)
        return {**legal, **super()._masks(state)}

    def _acting(self, state: State) -> Array:
        return jnp.arange(len(self.agents)) == state.seat_order[state.cur_player_idx.argmax()]

    def _global_state(self, state: State) -> Array:
        table = (state.fireworks, state.info_tokens, state.life_tokens, state.discard_pile.sum(0))
        seats = (state.cur_player_idx, jax.nn.one_hot(state.seat_order, len(self.agents)))
        hands = (state.player_hands, state.card_knowledge)
        return flattened([hands, table, seats, state.last_round_count])


class SwitchRiddle(Family):
    """Only the agent in the room acts."""

    games: ClassVar = {"switch_riddle": environments.SwitchRiddle}
    upstream_types = (environments.SwitchRiddle,)
    turn_based = True
    extra_steps = 0

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        upstream = cls._construct(name, None, options)
        if max_cycles is not None:
            upstream.max_steps = max_cycles  # the constructor has no option for it
        return cls(upstream)

    def _play(self, key: Array, state: State, actions: Actions) -> Played:
        played = super()._play(key, state, actions)
        # The reward does not show it: an answer may be worth 0, as running out of time is.
        told = self._stacked(actions)[state.agent_in_room] == self.upstream.game_actions["TELL"]
        return played._replace(dones={**played.dones, "__told__": told})

    def _cut_off(self, played: Played) -> Array:
        return (played.state.step >= self.upstream.max_steps) & ~played.dones["__told__"]

    def _acting(self, state: State) -> Array:
        return jnp.arange(len(self.agents)) == state.agent_in_room

    def _global_state(self, state: State) -> Array:
        return flattened([state.bulb_state, self._acting(state), state.has_been, state.step])


class Rounds(Family):
    """An episode is several rounds, each on a new board. Each agent is a side of its own."""

    def __init__(self, upstream: Any) -> None:
        super().__init__(upstream)
        self.time_limit = int(upstream.num_inner_steps * upstream.num_outer_steps)
        self.teams = {agent: (agent,) for agent in self.agents}

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        usual = inspect.signature(cls.games[name]).parameters["num_inner_steps"].default
        given = options.get("num_inner_steps", usual)
        length = whole_number("num_inner_steps", given, 1, MOST_STEPS)
        whole_number("num_outer_steps", options.get("num_outer_steps", 1), 1, MOST_STEPS)
        if max_cycles is not None:
            expand_option(
                options, "max_cycles", {"num_outer_steps": math.ceil(max_cycles / length)}
            )
        # Upstream takes these, and plays the same game whatever they are.
        ignored = ("cnn", "fixed_coin_location") if name == "storm_np" else ()
        return cls(cls._construct(name, None, options, without=ignored))

    def _play(self, key: Array, state: State, actions: Actions) -> Played:
        play = super()._play
        played = play(key, state, actions)

        def on_the_same_board() -> tuple[PyTree, State]:
            # `step_env` deals a new board even after the last round. It tests its clock for
            # equality, so from a clock that is already past the limit it only makes the moves.
            length = state.step + 1
            moved = play(jax.random.clone(key), state.replace(step=length), actions)
            last = moved.state.replace(
                step=length, outer_t=played.state.outer_t, done=played.state.done
            )
            return moved.observations, last

        observations, after = when(
            played.dones["__all__"], on_the_same_board, (played.observations, played.state)
        )
        return played._replace(observations=observations, state=after)

    def _cut_off(self, played: Played) -> Array:
        return played.state.outer_t >= self.upstream.num_outer_steps


class CoinGame(Rounds):
    """Two players on a 3 by 3 torus, each tempted by the other's coin."""

    games: ClassVar = {"coin_game": environments.CoinGame}
    upstream_types = (environments.CoinGame,)

    def __init__(self, upstream: environments.CoinGame) -> None:
        super().__init__(upstream)
        # Upstream keeps this option nowhere but in the closure of its step.
        step = upstream.step_env
        closure = inspect.getclosurevars(step).nonlocals if inspect.isfunction(step) else {}
        if closure.get("shared_rewards"):
            self.teams = {"team": self.agents}

    def _draw(self, state: State) -> np.ndarray:
        # Upstream's drawing calls a method that Matplotlib no longer has.
        figure, axes = square_plot(3, 0.02, xticks=range(4), yticks=range(4))
        axes.set(xlim=(0, 3), ylim=(0, 3))
        axes.tick_params(length=0, labelbottom=False, labelleft=False)
        axes.grid(visible=True)
        # Each piece has its own corner of a cell, because all four can share one.
        for colour, across in (("red", 0.3), ("blue", 0.7)):
            for piece, marker, up in (("pos", "s", 0.7), ("coin_pos", "o", 0.3)):
                x, y = np.asarray(getattr(state, f"{colour}_{piece}"))
                axes.plot(x + across, y + up, marker=marker, markersize=20, color=colour)
        return figure_to_rgb(figure)


class Storm(Rounds):
    """Upstream's agents are the numbers 0, 1, ...; here they are `agent_0`, `agent_1`, ..."""

    games: ClassVar = {"storm": InTheGrid, "storm_2p": InTheGrid_2p, "storm_np": InTheMatrix}
    upstream_types = (InTheGrid, InTheGrid_2p, InTheMatrix)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        most = {"storm": 8, "storm_2p": 2}.get(name)
        whole_number("num_agents", options.get("num_agents", 2), 2, most)
        return super().make(name, max_cycles, options)

    def _draw(self, state: State) -> np.ndarray:
        # Upstream's `render_time` overflows an int8 under NumPy 2.
        painter = altered(self.upstream, render_time=self._clock_bars)
        return np.ascontiguousarray(painter.render(jax.device_get(state)), np.uint8)

    def _clock_bars(self, state: State, width: int) -> np.ndarray:
        game = self.upstream
        spent = np.array([state.step / game.num_inner_steps, state.outer_t / game.num_outer_steps])
        lit = np.arange(width) < np.repeat(spent * width, 32)[:, None]
        return np.where(lit[..., None], np.full(3, 255, np.uint8), 0)

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        space: Any = super()._true_observation_space(agent, emitted)
        if isinstance(self.upstream, InTheGrid):
            # Its coins grow back, so an inventory can outgrow the declared 6.
            space["inventory"] = box(
                0, np.inf, space["inventory"].shape, emitted["inventory"].dtype
            )
        return space

    def _by_agent(self, values: PyTree) -> dict[str, PyTree]:
        if not (isinstance(self.upstream, InTheGrid) and "inventory" in (fields_of(values) or ())):
            return super()._by_agent(values)
        return {
            agent: {
                "observation": values["observations"][n],
                "inventory": values["inventory"][:, n],
            }
            for agent, n in self._keys.items()
        }

    def _step_env(self, key: Array, state: State, actions: dict[int, PyTree]) -> tuple[PyTree, ...]:
        seen, *results, info = self.upstream.step_env(key, state, tuple(actions.values()))
        info = {name: x for name, x in info.items() if name != "discount"}  # it is always 0
        return self._by_agent(seen), *results, info


class JaxNav(Family):
    """A robot that has stopped still earns a share of the others' reward, so it stays in."""

    games: ClassVar = {"jaxnav": environments.JaxNav}
    upstream_types = (environments.JaxNav,)
    extra_steps = 0
    supports_x64 = False
    prints = True

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        check_choice(options, "act_type", ["Continuous", "Discrete"])
        with warnings.catch_warnings():
            if "max_dist_to_goal" not in options.get("map_params", ()):  # its default is too far
                warnings.filterwarnings("ignore", "max_dist_to_goal")
            unfinished = "do_sep_reward", "normalise_obs"  # any but the default fails in a step
            return cls(cls._construct(name, max_cycles, options, without=unfinished))

    def _draw(self, state: State) -> np.ndarray:
        figure, axes = square_plot(5)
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


@functools.cache
def _visualizer() -> Any:
    """One for all games, because each instance compiles its drawing anew."""
    module = import_extra("jaxmarl.viz.overcooked_v2_visualizer", "render", "Drawing Overcooked")
    return module.OvercookedV2Visualizer()
