"""Coin Game and STORM, in which an episode is several rounds, each on a new board."""

import copy
import inspect
import math
from typing import Any, ClassVar, Self

import gymnasium
import jax
import numpy as np
from jax import Array
from jaxmarl import environments
from jaxmarl.environments import InTheGrid, InTheGrid_2p, InTheMatrix

from zoo_bridge.core.batching import when
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import whole_number
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import box, figure_to_rgb, offscreen_figure, to_gymnasium
from zoo_bridge.suites._foreign.construction import MOST_STEPS
from zoo_bridge.suites.jaxmarl.base import Family, Played
from zoo_bridge.suites.jaxmarl.options import construct, translate


def set_rounds(game: type, options: dict[str, Any], max_cycles: int | None) -> None:
    """Check the numbers of steps and rounds, and allow as many rounds as `max_cycles` needs."""
    usual = inspect.signature(game).parameters["num_inner_steps"].default
    length = whole_number("num_inner_steps", options.get("num_inner_steps", usual), 1, MOST_STEPS)
    whole_number("num_outer_steps", options.get("num_outer_steps", 1), 1, MOST_STEPS)
    if max_cycles is not None:
        translate(options, "max_cycles", {"num_outer_steps": math.ceil(max_cycles / length)})


class Rounds(Family):
    """Each agent is a side of its own. The episode ends by its time limit."""

    def __init__(self, upstream: Any) -> None:
        super().__init__(upstream)
        self.time_limit = int(upstream.num_inner_steps * upstream.num_outer_steps)
        self.teams = {agent: (agent,) for agent in self.agents}

    def _step_env(self, key: Array, state: State, actions: Actions) -> Played:
        played = self._play(key, state, actions)

        def on_the_same_board() -> tuple[PyTree, State]:
            # `step_env` deals a new board even after the last round. It tests its clock for
            # equality, so from a clock that is already past the limit it only makes the moves.
            length = state.step + 1
            moved = self._play(jax.random.clone(key), state.replace(step=length), actions)
            last = moved.state.replace(
                step=length, outer_t=played.state.outer_t, done=played.state.done
            )
            return moved.observations, last

        observations, after = when(
            played.dones["__all__"], on_the_same_board, (played.observations, played.state)
        )
        return played._replace(observations=observations, state=after)

    def _play(self, key: Array, state: State, actions: Actions) -> Played:
        return super()._step_env(key, state, actions)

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
        if inspect.isfunction(step) and inspect.getclosurevars(step).nonlocals.get(
            "shared_rewards"
        ):
            self.teams = {"team": self.agents}

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        set_rounds(cls.games[name], options, max_cycles)
        return cls(construct(name, cls.games[name], options))

    def render(self, state: State) -> np.ndarray:
        # Upstream's drawing calls a method that Matplotlib no longer has.
        figure = offscreen_figure(figsize=(3, 3), dpi=100)
        axes = figure.add_axes((0.02, 0.02, 0.96, 0.96), xticks=range(4), yticks=range(4))
        axes.set(xlim=(0, 3), ylim=(0, 3))
        axes.tick_params(length=0, labelbottom=False, labelleft=False)
        axes.grid(visible=True)
        # Each piece has its own corner of a cell, because all four can share one.
        for colour, across in (("red", 0.3), ("blue", 0.7)):
            for piece, marker, up in (("pos", "s", 0.7), ("coin_pos", "o", 0.3)):
                x, y = np.asarray(getattr(state, f"{colour}_{piece}"))
                axes.plot(x + across, y + up, marker=marker, markersize=20, color=colour)
        return figure_to_rgb(figure)


_MOST_AGENTS = {"storm": 8, "storm_2p": 2}
# Upstream takes these, and plays the same game whatever they are.
_WITHOUT_EFFECT = {"storm_np": ("cnn", "fixed_coin_location")}


class Storm(Rounds):
    """Upstream's agents are the numbers 0, 1, ...; here they are `agent_0`, `agent_1`, ..."""

    games: ClassVar = {"storm": InTheGrid, "storm_2p": InTheGrid_2p, "storm_np": InTheMatrix}
    upstream_types = (InTheGrid, InTheGrid_2p, InTheMatrix)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        whole_number("num_agents", options.get("num_agents", 2), 2, _MOST_AGENTS.get(name))
        game = cls.games[name]
        set_rounds(game, options, max_cycles)
        return cls(construct(name, game, options, without=_WITHOUT_EFFECT.get(name, ())))

    def render(self, state: State) -> np.ndarray:
        painter = copy.copy(self.upstream)
        painter.render_time = self._clock_bars  # upstream's overflows an int8 under NumPy 2
        return np.ascontiguousarray(painter.render(jax.device_get(state)), np.uint8)

    def _clock_bars(self, state: State, width: int) -> np.ndarray:
        game = self.upstream
        spent = np.array([state.step / game.num_inner_steps, state.outer_t / game.num_outer_steps])
        lit = np.arange(width) < np.repeat(spent * width, 32)[:, None]
        return np.where(lit[..., None], np.full(3, 255, np.uint8), 0)

    def _agent_names(self) -> tuple[str, ...]:
        return tuple(f"agent_{number}" for number in self.upstream.agents)

    def _true_action_space(self, agent: str) -> gymnasium.Space:
        return to_gymnasium(self.upstream.action_space(self.agents.index(agent)))

    def _declared_observations(self, agent: str) -> gymnasium.Space:
        declared = to_gymnasium(self.upstream.observation_space(self.agents.index(agent)))
        if isinstance(self.upstream, InTheGrid):
            # Its coins grow back, so an inventory can outgrow the declared 6.
            declared["inventory"] = box(0, np.inf, (), np.float32)  # type: ignore[index]
        return declared

    def _by_agent(self, observations: PyTree) -> list[PyTree]:
        numbers = range(len(self.agents))
        if not isinstance(self.upstream, InTheGrid):
            return [observations[number] for number in numbers]
        views, inventories = observations["observations"], observations["inventory"]
        return [{"observation": views[n], "inventory": inventories[:, n]} for n in numbers]

    def _named(self, observations: PyTree) -> dict[str, PyTree]:
        return dict(zip(self.agents, self._by_agent(observations), strict=True))

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        observations, state = super()._reset_env(key)
        return self._named(observations), state

    def _play(self, key: Array, state: State, actions: Actions) -> Played:
        played = Played(*self.upstream.step_env(key, state, tuple(actions.values())))
        return played._replace(
            observations=self._named(played.observations),
            rewards={agent: played.rewards[n] for n, agent in enumerate(self.agents)},
            # Upstream's discount is 0 on every step.
            info={name: value for name, value in played.info.items() if name != "discount"},
        )
