"""A PettingZoo game as an `Env`."""

import ast
import contextlib
import functools
import inspect
import itertools
import pickle
import sysconfig
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from jax import Array
from pettingzoo import AECEnv

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.env import Actions, TeamsLike, UnknownTeams, as_teams
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    UnsupportedError,
    of_agent,
    whole_number,
)
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.seeds import derived_seed
from zoo_bridge.core.spaces import device_dtype, map_space, space_leaves
from zoo_bridge.suites._foreign import box
from zoo_bridge.suites.pettingzoo import is_game, probing
from zoo_bridge.suites.pettingzoo.games import MASK, Factory, Layout, Path, Seat, driver_of, pickled
from zoo_bridge.suites.pettingzoo.sessions import Blueprint, Host, PythonSession, TicketState

_FAILED = "failed_session"
_MOST_WORKERS = 256


def copier(instance: object) -> Factory:
    """A function that gives copies of a game, as it is now."""
    try:
        data = pickled(instance)
    except Exception:  # the game's own objects can raise anything
        try:
            data = pickled(instance, rebuilds=True)
        except Exception as error:
            raise InvalidArgumentError(
                f"Each sub-environment needs a game of its own, and {instance} cannot be copied: "
                f"{error}. Pass the function or the class that makes it."
            ) from error
    return functools.partial(pickle.loads, data)


class PettingZooEnv(Env):
    """Plays instances from `factory`. `first` is one, which is explored at random and closed.

    Attributes:
        settings: The classes of the game and its wrappers, and the game's plain arguments.
    """

    annotated_info = (_FAILED,)

    def __init__(self, factory: Factory, first: Any, teams: TeamsLike | None, workers: int) -> None:
        with contextlib.closing(first):
            workers = whole_number("workers", workers, maximum=_MOST_WORKERS)
            self._declare(first)
            given = None if teams is None else as_teams(self.agents, teams)
            self.settings = _settings(first)
            self.turn_based = isinstance(first, AECEnv) and not probing.moves_at_once(first)
            needs_sides = given is None and len(self.agents) > 1
            driver = driver_of(first, self.turn_based)
            found, sample = probing.explore(driver, needs_sides), probing.sample_of_play(driver)
            layout = self._layout(first, found)
            rendering = _rendering_factory(factory, first)
        self._one_mover, self._truncated_after = self.turn_based, found.truncated_after
        self.teams = given or {"team": self.agents}
        if needs_sides:
            self.teams = probing.plain_sides(found, self.agents) or UnknownTeams(self.teams)
        # Compiled into the reset, so that whatever hashes a game's program tells games apart.
        self._identity_code = derived_seed(self.settings, _own_code(first), sample)
        self._host = Host(Blueprint(self.name, factory, rendering, layout, workers))
        if workers > 1:
            _require_portable(factory)

    def observation_space(self, agent: str) -> Space:
        return of_agent(self._observation_spaces, agent)

    def action_space(self, agent: str) -> Space:
        return of_agent(self._action_spaces, agent)

    def reset(self, key: Array) -> tuple[TicketState, TimeStep]:
        return self._call(self._host.reset, _seed(key), np.int32(self._identity_code))

    def restart(self, state: TicketState, key: Array) -> tuple[TicketState, TimeStep]:
        return self._advance(self._host.restart, state, _seed(key))

    def step(
        self, state: TicketState, actions: Actions, key: Array
    ) -> tuple[TicketState, TimeStep]:
        def typed(leaf: Space, value: Array) -> Array:
            return jnp.asarray(value).astype(device_dtype(leaf)).reshape(leaf.shape or ())

        moves = [map_space(typed, self.action_space(one), actions[one]) for one in self.agents]
        return self._advance(self._host.step, state, moves)

    def active_where(self, state: TicketState, flag: Array, anew: bool = False) -> TicketState:
        return state._replace(active=flag & (state.active | anew))

    def open_session(self) -> PythonSession:
        return PythonSession(self._host)

    def fault(self, info: Any) -> BaseException | None:
        number = np.max(info[_FAILED], initial=0)
        return self._host.fault(int(number)) if number else None

    def global_state(self, state: TicketState) -> PyTree:
        return super().global_state(state) if self.state_space is None else state.global_state

    @property
    def can_render(self) -> bool:
        return self._host.blueprint.rendering_factory is not None

    def render(self, state: TicketState) -> np.ndarray:
        frame = self._host.render(np.asarray(state.ticket)) if self.can_render else None
        if np.ndim(frame) != 3:  # type: ignore[arg-type]
            raise UnsupportedError(
                f"{self.name} gives no picture. Make it with render_mode='rgb_array'."
            )
        return np.array(frame, np.uint8)[..., :3]

    def require_no_earlier_limit(self, max_cycles: int) -> None:
        if self._truncated_after < max_cycles:
            raise InvalidArgumentError(
                f"max_cycles={max_cycles} cannot take effect, because {self.name} has a limit of "
                f"{self._truncated_after} steps. Raise that with the game's own option."
            )

    def _advance(
        self, function: Callable[..., PyTree], state: TicketState, inputs: PyTree
    ) -> tuple[TicketState, TimeStep]:
        new, timestep = self._call(function, jnp.where(state.active, state.ticket, 0), inputs)
        ticket = jnp.where(state.active, new.ticket, state.ticket)
        return new._replace(ticket=ticket, active=state.active), timestep

    def _call(
        self, function: Callable[..., PyTree], *arguments: PyTree
    ) -> tuple[TicketState, TimeStep]:
        layout = self._host.blueprint.layout
        record = layout.blank()
        blank = {name: record[name] for name in record.dtype.names or ()}
        shapes = np.zeros(3, np.int32), np.zeros(1, np.int32), blank
        # The tickets put the calls in order. A callback with effects would slow every dispatch.
        ticket, failed, fields = jax.pure_callback(
            function, shapes, *arguments, vmap_method="broadcast_all"
        )

        def member(space: Space, names: Any) -> PyTree:
            arrays = (fields[name] for name in names)
            return map_space(lambda _: next(arrays), space)

        seats = dict(zip(self.agents, layout.seats, strict=True))
        timestep = TimeStep(
            observation={
                agent: member(self.observation_space(agent), seat.observation)
                for agent, seat in seats.items()
            },
            action_mask={agent: fields[seat.mask] for agent, seat in seats.items() if seat.mask},
            info={_FAILED: failed},
            agent_info={key: fields[field] for field, key in layout.infos.items()},
            **{name: fields[name] for name in ("reward", "terminated", "truncated", "acting")},
        )
        whole = () if self.state_space is None else member(self.state_space, layout.state)
        return TicketState(ticket, jnp.bool(True), whole), timestep

    def _declare(self, game: Any) -> None:
        metadata = getattr(game.unwrapped, "metadata", {})
        self.name = str(metadata.get("name") or type(game.unwrapped).__name__)
        self.render_fps = metadata.get("render_fps") or self.render_fps
        ids = list(getattr(game, "possible_agents", ()))
        self.agents = tuple(map(str, ids))
        if not ids or len(set(self.agents)) < len(ids):
            raise IncompatibleError(
                f"{self.name} must list all its agents in possible_agents, each once, not {ids}."
            )
        self._action_spaces = {str(agent): game.action_space(agent) for agent in ids}
        self._observation_spaces = {str(agent): _without_mask(game, agent)[0] for agent in ids}
        for space in (*self._action_spaces.values(), *self._observation_spaces.values()):
            space_leaves(space)  # which refuses those without a fixed shape

    def _layout(self, game: Any, found: probing.Findings) -> Layout:
        count, numbers = len(self.agents), itertools.count()
        fields: list[tuple[str, Any, tuple[int, ...]]] = [("reward", np.float32, (count,))]
        fields += [(name, bool, (count,)) for name in ("terminated", "truncated", "acting")]

        def field(dtype: Any, shape: tuple[int, ...]) -> str:
            fields.append((f"array_{next(numbers)}", dtype, shape))
            return fields[-1][0]

        def fields_of(space: Space, root: Path = ()) -> dict[str, Path]:
            leaves = space_leaves(space, root)
            return {field(device_dtype(leaf), leaf.shape): path for path, leaf in leaves}

        seats = []
        for agent, actions in zip(game.possible_agents, self._action_spaces.values(), strict=True):
            choices = sum(component_sizes(actions))
            in_observation = probing.has_mask_in_observation(game, agent)
            if agent in found.masked_by_info and not choices:
                raise IncompatibleError(
                    f"{agent!r} has an action mask, and those go with Discrete and MultiDiscrete "
                    f"actions, not {actions}. Declare one of these."
                )
            masked = in_observation or agent in found.masked_by_info
            mask = field(bool, (choices,)) if masked else None
            seen = fields_of(*_without_mask(game, agent))
            seats.append(Seat(agent, actions, seen, mask, not in_observation))
        kinds = sorted((key, kind) for key, kind in found.infos.items() if kind)
        infos = {field(dtype, (count, *shape)): key for key, (shape, dtype) in kinds}
        if found.state is not None:
            declared = getattr(game, "state_space", None)
            self.state_space = (
                declared
                if isinstance(declared, Space)
                else box(-np.inf, np.inf, np.shape(found.state), np.result_type(found.state))
            )
        state = {} if self.state_space is None else fields_of(self.state_space)
        return Layout(self.turn_based, np.dtype(fields, align=True), tuple(seats), infos, state)


def _seed(key: Array) -> Array:
    return (jax.random.bits(key, (), jnp.uint32) >> 1).astype(jnp.int32)


def _without_mask(game: Any, agent: Any) -> tuple[Space, Path]:
    """An agent's observation space without its action mask, and the keys that lead to that."""
    space = game.observation_space(agent)
    if not probing.has_mask_in_observation(game, agent):
        return space, ()
    rest = {key: part for key, part in space.spaces.items() if key != MASK}
    if list(rest) == ["observation"]:
        return rest["observation"], ("observation",)
    return (Dict(list(rest.items())) if rest else space), ()


def _rendering_factory(factory: Factory, game: Any) -> Factory | None:
    if getattr(game.unwrapped, "render_mode", None) == "rgb_array":
        return factory
    if "rgb_array" in getattr(game.unwrapped, "metadata", {}).get("render_modes", ()):
        with contextlib.suppress(TypeError, ValueError):
            inspect.signature(factory).bind(render_mode="rgb_array")
            return functools.partial(factory, render_mode="rgb_array")
    return None


def _require_portable(factory: Factory) -> None:
    try:
        cloudpickle.dumps(factory)
    except Exception as error:  # the user's own objects can raise anything
        raise InvalidArgumentError(
            f"Workers get a pickle of the function that makes the game, and that fails: {error}. "
            "Let the function make such things itself, or use workers=1."
        ) from error


def _settings(game: Any) -> str:
    """Attributes count only if they are arguments, since others may be drawn at random."""
    bare = game.unwrapped
    names = inspect.signature(type(bare).__init__).parameters
    values = {name: getattr(bare, name) for name in names if name in vars(bare)}
    if hasattr(bare, "_ezpickle_args"):
        given = dict(zip(list(names)[1:], bare._ezpickle_args, strict=False))
        values = given | bare._ezpickle_kwargs | values
    plain = [
        f"{name}={value!r}"
        for name, value in sorted(values.items())
        if _is_plain(value) and not name.startswith(("render_", "screen_"))
    ]
    return f"{type(bare).__name__}({', '.join(plain)})" + "".join(
        f" in {name}" for name in reversed(list(_wrapper_names(game)))
    )


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, str):
        return not {"/", "\\"} & set(value)  # a path changes when the files are moved
    return isinstance(value, int | float | None)


def _wrapper_names(game: Any) -> Iterator[str]:
    """From the outside in, but for those that only check or convert calls."""
    while game is not game.unwrapped and is_game(inner := _inner(game)):
        if not type(game).__name__.startswith(
            ("OrderEnforcing", "Assert", "aec_to", "parallel_to")
        ):
            yield type(game).__name__
        game = inner


def _inner(wrapper: Any) -> object:
    return vars(wrapper).get("env", vars(wrapper).get("aec_env"))


def _own_code(game: Any) -> str:
    """The game's class without comments and layout, unless it comes from an installed package."""
    kind = type(game.unwrapped)
    try:
        if inspect.getfile(kind).startswith(sysconfig.get_path("purelib")):
            return ""
        tree = ast.parse(textwrap.dedent(inspect.getsource(kind)))
    except (OSError, SyntaxError, TypeError):  # it was typed at a prompt
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)
