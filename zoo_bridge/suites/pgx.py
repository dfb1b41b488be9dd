"""Pgx: board games, card games and MinAtar."""

import contextlib
import io
import os
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from gymnasium.spaces import Discrete
from jax import Array

from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep
from zoo_bridge.core.batching import select, strongly_typed
from zoo_bridge.core.errors import InvalidArgumentError, MissingExtraError, import_extra
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import (
    accepts,
    altered,
    check_options,
    defined_in,
    keyword_names,
    with_counts,
)
from zoo_bridge.suites._foreign.values import as_member, box, fitted_space, require_small_state

_FREEWAY = "minatar-freeway"
# The limits that stop a game without a result, which Pgx reports as terminations. Go's is not here:
# it scores the board and pays the winner, so nothing is left to bootstrap.
_MOVE_CAPS = {"animal_shogi": 256, "chess": 512, "gardner_chess": 256, _FREEWAY: 2501, "shogi": 512}
_BRIDGE_TEAMS = {"team_0": ("player_0", "player_1"), "team_1": ("player_2", "player_3")}
_MINATAR_CELL_PIXELS = 32


def env_ids() -> list[str]:
    """Pgx's ids, with the bridge game that `pgx.make` leaves out."""
    return sorted({*pgx.available_envs(), "bridge_bidding"})


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The game `name`. Options are the arguments of its class."""
    if name == "bridge_bidding":
        return PgxEnv(_bridge_bidding(options))
    with jax.enable_x64(False):  # this imports the game, whose constants must not have 64 bits
        game = pgx.make(name)  # type: ignore[arg-type]
    check_options(f"pgx/{name}", options, keyword_names(type(game)))
    options = with_counts(options, type(game))
    if name.startswith("go_"):
        options.setdefault("size", game._game.size)
        if max_cycles is not None:
            if "max_terminal_steps" in options:
                raise InvalidArgumentError(
                    "Give Go one limit: max_terminal_steps scores the board, and max_cycles "
                    "truncates."
                )
            # One step later, so that the episode is cut off before Go would score it.
            options["max_terminal_steps"] = max_cycles + 1
    return PgxEnv(type(game)(**options) if options else game, max_cycles)


def wrap(upstream: object) -> Env | None:
    """The `Env` for any `pgx.Env`."""
    return PgxEnv(upstream) if isinstance(upstream, pgx.Env) else None


def _bridge_bidding(options: dict[str, Any]) -> pgx.Env:
    from pgx.bridge_bidding import BridgeBidding

    check_options("pgx/bridge_bidding", options, keyword_names(BridgeBidding))
    path = options.get("dds_results_table_path", "dds_results/dds_results_10M.npy")
    if not os.path.isfile(path):
        raise MissingExtraError(
            f"pgx/bridge_bidding needs a table of solved deals, and there is none at {path}. "
            "Download it with pgx.bridge_bidding.download_dds_results(), or name your file with "
            "dds_results_table_path=."
        )
    # Pgx reports on stderr, and exits the process where it cannot read the table.
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            return BridgeBidding(os.fspath(path))
        except SystemExit as stop:
            raise InvalidArgumentError(
                f"{path} is not a table of solved deals ({stop.__context__}). "
                "Download it again with pgx.bridge_bidding.download_dds_results()."
            ) from None


class PgxEnv(ForeignEnv):
    """Agent `player_i` is Pgx's player id i. Who moves first is drawn at each reset.

    The state is Pgx's own, with None for the fields that the next step does not read.
    """

    render_fps = 4
    _one_mover = True

    def __init__(self, upstream: pgx.Env, max_cycles: int | None = None) -> None:
        self.upstream = upstream
        self.name = f"pgx/{upstream.id}"
        self.turn_based = upstream.num_players > 1
        if self.turn_based:
            self.agents = tuple(f"player_{index}" for index in range(upstream.num_players))
            alone = {agent: (agent,) for agent in self.agents}
            self.teams = _BRIDGE_TEAMS if upstream.id == "bridge_bidding" else alone

        stock = defined_in("pgx", upstream, "init", "step", "observe", "_init", "_step", "_observe")
        modules = {base.__module__ for base in type(upstream).__mro__} - {"pgx.core"}
        derived = any(module.startswith("pgx.") for module in modules)
        # A game that was written from scratch shares none of the quirks of a namesake.
        self._game = upstream.id if derived else ""
        self._cap = _MOVE_CAPS.get(self._game)
        if self._cap is not None:
            self.time_limit = max_cycles or self._cap
        elif stock:
            self.time_limit = _longest_game(upstream)

        def start() -> State:
            state = upstream.init(self._any_key())
            if not stock:  # to find out whether its step, too, takes this form of key
                upstream.step(state, jnp.int32(0), self._any_key())
            return state

        first = self._with_either_key(lambda: jax.eval_shape(lambda: start()))
        require_small_state(self.name, first)
        unread = ["observation", "rewards", "truncated", *([] if self._cap else ["_step_count"])]
        self._unread = {name: getattr(first, name) for name in unread if stock}
        to_svg = getattr(type(first), "to_svg", None)
        own_drawing = to_svg is not pgx.State.to_svg
        self._drawable = to_svg is not None and (own_drawing or first.env_id in env_ids())
        low, high = -np.inf, np.inf  # Pgx declares no bounds
        if stock and self._game == "backgammon":
            low, high = -16, 16  # 15 checkers, and one more after an illegal move
        elif stock and self._cap:
            low, high = 0, max(1, (max_cycles or 0) / self._cap)  # a plane holds moves / cap
        seen = jax.eval_shape(_as_observation, first.observation)
        observations = fitted_space(box(low, high, (), np.float64), seen)
        self._observation_spaces = dict.fromkeys(self.agents, observations)
        self._action_spaces = dict.fromkeys(self.agents, Discrete(first.legal_action_mask.shape[0]))
        self._state, self._observation = first, ()  # which saves tracing a step
        if not stock:
            self._find_limit("pgx")

    def _reset(self, key: Array) -> Outcome:
        return self._outcome(self.upstream.init(key))

    def _joined(self, actions: Actions) -> list[Array]:
        return [jnp.asarray(actions[agent], jnp.int32) for agent in self.agents]

    def _step(self, state: State, action: list[Array], key: Array) -> Outcome:
        state, move = self._whole(state), action[0]
        for player, chosen in enumerate(action[1:], start=1):
            move = jnp.where(state.current_player == player, chosen, move)
        if self._cap is None:
            return self._outcome(self.upstream.step(state, move, key))
        # Pgx never sees its cap reached, so whatever it ends has ended by the rules.
        moves = state._step_count
        state = self._with_clock(state, moves % (self._cap - 1))
        state = self._with_clock(self.upstream.step(state, move, key), moves + 1)
        return self._outcome(state, state._step_count >= self.time_limit)

    def _ended_by_rules(self, timestep: TimeStep, again: TimeStep) -> Array:
        # A limit at which the game is scored, as Go's is, counts as a rule.
        return again.terminated | jnp.any(timestep.reward != again.reward)

    def _with_clock(self, state: State, moves: Array) -> State:
        """The state as if so many moves had been played."""
        if self._game in ("chess", "shogi"):
            state = state.replace(_x=state._x._replace(step_count=moves))
        elif self._game == _FREEWAY:
            state = state.replace(_terminate_timer=2500 - moves)
        return state.replace(_step_count=moves)

    def _draw(self, state: State) -> np.ndarray:
        state = self._whole(jax.tree.map(jnp.asarray, state))
        if self._unread and not self.turn_based:
            state = state.replace(observation=self.upstream.observe(state))
        if type(state).to_svg.__module__.startswith("pgx.minatar"):
            return _draw_minatar(np.asarray(state.observation))
        return _draw_svg(state.to_svg())

    def _whole(self, state: State) -> State:
        return state.replace(**jax.tree.map(jnp.zeros_like, self._unread))

    def _observe(self, state: State, player: Array) -> PyTree:
        game = self.upstream
        if accepts(game.observe, state, player):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r"\[Pgx\] `player_id`", DeprecationWarning)
                return game.observe(state, player)

        # An override that shows the mover only is told that `player` moves. `_observe` is not.
        def truly(given: State, _: Array) -> PyTree:
            return game._observe(given.replace(current_player=state.current_player), player)

        return altered(game, _observe=truly).observe(state.replace(current_player=player))

    def _view(self, state: State, player: Array) -> PyTree:
        seen = state
        # These two would show a waiting player the mover's side.
        if self._game == "backgammon":
            from pgx.backgammon import _flip_board

            waiting = player != state.current_player
            seen = state.replace(_board=jnp.where(waiting, _flip_board(state._board), state._board))
        elif self._game == "bridge_bidding":
            seen = state.replace(current_player=player)  # whose vulnerability comes first
        view = self._observe(seen, player)
        if not defined_in("pgx", self.upstream, "init", "step"):  # they may change the mover's view
            return select(state.current_player == player, state.observation, view)
        return view

    def _outcome(self, state: State, capped: Array | bool = False) -> Outcome:
        cut_off = jnp.logical_or(state.truncated, capped)
        to_move = jnp.arange(len(self.agents)) == state.current_player
        return Outcome((), state, state.rewards, state.terminated, cut_off, acting=to_move)

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        views = [state.observation]
        if self.turn_based:
            views = [self._view(state, jnp.int32(player)) for player in range(len(self.agents))]
        timestep = timestep.replace(
            observation=dict(zip(self.agents, map(_as_observation, views), strict=True)),
            # The mover's mask can show its hand. A waiting player may send anything: it is ignored.
            action_mask={
                agent: jnp.asarray(state.legal_action_mask, bool) | (state.current_player != player)
                for player, agent in enumerate(self.agents)
            },
        )
        return strongly_typed((state.replace(**dict.fromkeys(self._unread)), timestep))


def _as_observation(view: PyTree) -> PyTree:
    return as_member(None, view, by_name=True)


def _longest_game(upstream: pgx.Env) -> int | None:
    """The number of moves after which the rules have ended every game, where that is known."""
    if upstream.id.startswith("go_"):
        return int(upstream._game.max_termination_steps)
    if upstream.id == "hex":
        return upstream.size**2 + 1  # the swap fills no cell
    known = {"connect_four": 42, "kuhn_poker": 3, "leduc_holdem": 8, "tic_tac_toe": 9}
    return known.get(upstream.id)


def _draw_svg(svg: str) -> np.ndarray:
    resvg, images, matplotlib = (
        import_extra(module, "render", "Drawing a Pgx game")
        for module in ("resvg_py", "PIL.Image", "matplotlib")
    )
    # Text in a font that the machine lacks would be left out, so Matplotlib's stands in.
    fonts = Path(matplotlib.get_data_path(), "fonts", "ttf")
    families = ("font_family", "serif_family", "sans_serif_family", "monospace_family")
    png = resvg.svg_to_bytes(
        svg_string=svg,
        background="white",
        dpi=96,
        font_files=[str(fonts / name) for name in ("DejaVuSansMono.ttf", "DejaVuSans.ttf")],
        **dict.fromkeys(families, "DejaVu Sans Mono"),
    )
    return np.array(images.open(io.BytesIO(png)).convert("RGB"))


def _draw_minatar(channels: np.ndarray) -> np.ndarray:
    # Pgx's own drawing of MinAtar goes through pyplot, which may open a window.
    from pgx.minatar.utils import get_cmap

    count = channels.shape[-1]
    colours = np.round(255 * np.array([(0, 0, 0), *get_cmap(count)])).astype(np.uint8)
    topmost = (channels * np.arange(1, count + 1)).max(axis=-1)
    return colours[topmost].repeat(_MINATAR_CELL_PIXELS, 0).repeat(_MINATAR_CELL_PIXELS, 1)
