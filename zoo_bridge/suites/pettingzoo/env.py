"""A PettingZoo game as an `Env`. What it does not declare is found out by random play."""

import ast
import contextlib
import copy
import dataclasses
import functools
import hashlib
import inspect
import itertools
import pickle
import sysconfig
import textwrap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from jax import Array
from pettingzoo import AECEnv

from zoo_bridge.core import Actions, Env, PyTree, TimeStep
from zoo_bridge.core.env import TeamsLike, UnknownTeams, as_teams
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    UnsupportedError,
    of_agent,
    whole_number,
)
from zoo_bridge.core.masks import component_sizes, split_mask
from zoo_bridge.core.seeds import derived_seed
from zoo_bridge.core.spaces import device_dtype, map_space, space_leaves
from zoo_bridge.suites._foreign.upstream import accepts
from zoo_bridge.suites._foreign.values import box
from zoo_bridge.suites.pettingzoo import is_game
from zoo_bridge.suites.pettingzoo.games import (
    MASK,
    Factory,
    Layout,
    Path,
    Position,
    Rounds,
    Seat,
    Turns,
    driver_of,
    is_numeric,
    pickled,
)
from zoo_bridge.suites.pettingzoo.sessions import Host, PythonSession, TicketState

_FAILED = "failed_session"
_MOST_WORKERS = 256
_STEPS, _EPISODES = 500, 2
# To tell the sides. It goes on longer while no reward has come, as in random games of chess.
_EPISODES_FOR_SIDES, _MOST_STEPS, _MOST_EPISODES = 16, 5000, 64
_TURNS = 200  # to tell whether they are really simultaneous
_SAMPLE = 50  # the steps by which games are told apart


@dataclasses.dataclass
class _Exploration:
    """What random play has shown.

    Attributes:
        masked_by_info: The agents that had an action mask in their info.
        infos: For each key that always held numbers of one shape, that shape and a dtype.
        state: A result of `state()`, if it gives any.
        rewards: Of each step, a row by agent. `returns` likewise, of each finished episode.
        truncated_after: The steps of the shortest episode that was truncated.
    """

    masked_by_info: set[Hashable] = dataclasses.field(default_factory=set)
    infos: dict[str, tuple[tuple[int, ...], type] | None] = dataclasses.field(default_factory=dict)
    state: Any = None
    rewards: list[np.ndarray] = dataclasses.field(default_factory=list)
    returns: list[np.ndarray] = dataclasses.field(default_factory=list)
    truncated_after: float = np.inf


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
            self.turn_based = isinstance(first, AECEnv) and not _moves_at_once(first)
            needs_sides = given is None and len(self.agents) > 1
            driver = driver_of(first, self.turn_based)
            found, sample = _explore(driver, needs_sides), _sample_of_play(driver)
            layout = self._layout(first, found)
            rendering = _rendering_factory(factory, first)
        self._one_mover, self._truncated_after = self.turn_based, found.truncated_after
        self.teams = given or {"team": self.agents}
        if needs_sides:
            self.teams = _plain_sides(found, self.agents) or UnknownTeams(self.teams)
        # Compiled into the reset, so that whatever hashes a game's program tells games apart.
        self._identity_code = derived_seed(self.settings, _own_code(first), sample)
        self._host = Host(self.name, factory, rendering, layout, workers)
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
        return self._host.rendering_factory is not None

    def render(self, state: TicketState) -> np.ndarray:
        frame = self._host.render(np.asarray(state.ticket)) if self.can_render else None
        if np.ndim(frame) != 3:  # type: ignore[arg-type]
            raise UnsupportedError(
                f"{self.name} gives no picture. Make it with render_mode='rgb_array'."
            )
        return np.array(frame, np.uint8)[..., :3]

    def _advance(
        self, function: Callable[..., PyTree], state: TicketState, inputs: PyTree
    ) -> tuple[TicketState, TimeStep]:
        new, timestep = self._call(function, jnp.where(state.active, state.ticket, 0), inputs)
        ticket = jnp.where(state.active, new.ticket, state.ticket)
        return new._replace(ticket=ticket, active=state.active), timestep

    def _call(
        self, function: Callable[..., PyTree], *arguments: PyTree
    ) -> tuple[TicketState, TimeStep]:
        layout = self._host.layout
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

    def _layout(self, game: Any, found: _Exploration) -> Layout:
        count, numbers = len(self.agents), itertools.count()
        fields: list[tuple[str, Any, tuple[int, ...]]] = [("reward", np.float32, (count,))]
        fields += [(name, bool, (count,)) for name in ("terminated", "truncated", "acting")]

        def field(dtype: Any, shape: tuple[int, ...]) -> str:
            fields.append((f"array_{next(numbers)}", dtype, shape))
            return fields[-1][0]

        def fields_for(space: Space, root: Path = ()) -> dict[str, Path]:
            leaves = space_leaves(space, root)
            return {field(device_dtype(leaf), leaf.shape): path for path, leaf in leaves}

        seats = []
        for agent, actions in zip(game.possible_agents, self._action_spaces.values(), strict=True):
            choices = sum(component_sizes(actions))
            in_observation = _has_mask_in_observation(game, agent)
            if agent in found.masked_by_info and not choices:
                raise IncompatibleError(
                    f"{agent!r} has an action mask, and those go with Discrete and MultiDiscrete "
                    f"actions, not {actions}. Declare one of these."
                )
            masked = in_observation or agent in found.masked_by_info
            mask = field(bool, (choices,)) if masked else None
            seen = fields_for(*_without_mask(game, agent))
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
        state = {} if self.state_space is None else fields_for(self.state_space)
        return Layout(self.turn_based, np.dtype(fields, align=True), tuple(seats), infos, state)


def _seed(key: Array) -> Array:
    return (jax.random.bits(key, (), jnp.uint32) >> 1).astype(jnp.int32)


def _without_mask(game: Any, agent: Any) -> tuple[Space, Path]:
    """An agent's observation space without its action mask, and the keys that lead to that."""
    space = game.observation_space(agent)
    if not _has_mask_in_observation(game, agent):
        return space, ()
    rest = {key: part for key, part in space.spaces.items() if key != MASK}
    if list(rest) == ["observation"]:
        return rest["observation"], ("observation",)
    return (Dict(list(rest.items())) if rest else space), ()


def _rendering_factory(factory: Factory, game: Any) -> Factory | None:
    if getattr(game.unwrapped, "render_mode", None) == "rgb_array":
        return factory
    modes = getattr(game.unwrapped, "metadata", {}).get("render_modes", ())
    if "rgb_array" in modes and accepts(factory, render_mode="rgb_array"):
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
        if _is_plain_value(value) and not name.startswith(("render_", "screen_"))
    ]
    return " in ".join([f"{type(bare).__name__}({', '.join(plain)})", *_wrapper_names(game)])


def _is_plain_value(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain_value, value))
    if isinstance(value, str):
        return not {"/", "\\"} & set(value)  # a path changes when the files are moved
    return isinstance(value, int | float | None)


def _wrapper_names(game: Any) -> list[str]:
    """From the inside out, but for those that only check or convert calls."""
    inner = vars(game).get("env", vars(game).get("aec_env"))
    if game is game.unwrapped or not is_game(inner):
        return []
    name = type(game).__name__
    only_passes_on = name.startswith(("OrderEnforcing", "Assert", "aec_to", "parallel_to"))
    return _wrapper_names(inner) + ([] if only_passes_on else [name])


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


def _has_mask_in_observation(env: Any, agent: Hashable) -> bool:
    space = env.observation_space(agent)
    has_entry = isinstance(space, Dict) and MASK in space.spaces
    return has_entry and bool(component_sizes(env.action_space(agent)))


def _moves_at_once(env: AECEnv) -> bool:
    """Whether the game says that its turns are simultaneous moves, and plays like that."""
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        return False

    def view(position: Position, agent: Hashable) -> bytes:
        mask = (position.infos.get(agent) or {}).get(MASK)
        return pickle.dumps((position.observations[agent], mask, position.live))

    waiting: dict[Hashable, bytes] = {}  # what they saw when the round began
    for _, position in itertools.islice(_random_play(Turns(env)), _TURNS):
        waiting = waiting or {agent: view(position, agent) for agent in position.live}
        if waiting:
            agent = next(iter(waiting))
            if position.acting != [agent] or waiting.pop(agent) != view(position, agent):
                return False
    return True


def _explore(driver: Turns | Rounds, needs_sides: bool) -> _Exploration:
    found, agents = _Exploration(), driver.env.possible_agents
    episodes, rewarded = _EPISODES_FOR_SIDES if needs_sides else _EPISODES, False
    for step, position in _random_play(driver):
        _note_infos(found, position.infos)
        if not step:
            found.state = _state_of(driver.env)
            continue
        found.rewards.append(np.array([_reward(position, agent) for agent in agents]))
        rewarded = rewarded or bool(found.rewards[-1].any())
        if not position.live:
            found.returns.append(np.sum(found.rewards[-step:], axis=0))
            if any(position.truncations.values()) and not any(position.terminations.values()):
                found.truncated_after = min(found.truncated_after, step)
        most_steps, most_episodes = (
            (_STEPS, episodes) if rewarded or not needs_sides else (_MOST_STEPS, _MOST_EPISODES)
        )
        if len(found.rewards) >= most_steps or len(found.returns) >= most_episodes:
            break
    return found


def _sample_of_play(driver: Turns | Rounds) -> str:
    """A hash of what the game shows and pays in a few steps; empty if a seed does not repeat it."""

    def sample() -> str:
        digest = hashlib.sha256()
        for _, position in itertools.islice(_random_play(driver), _SAMPLE):
            for agent in driver.env.possible_agents:
                seen = position.observations.get(agent), position.rewards.get(agent, 0)
                values = np.hstack([*map(np.ravel, jax.tree.leaves(seen))])
                with np.errstate(over="ignore"):  # coarse, since machines may round otherwise
                    digest.update(values.astype(np.float16).tobytes())
        return digest.hexdigest()

    first = sample()
    return first if sample() == first else ""


def _plain_sides(found: _Exploration, agents: Sequence[str]) -> dict[str, tuple[str, ...]] | None:
    """One team that always shares its reward, or two such whose rewards cancel. Else None."""
    for table in map(np.array, (found.rewards, found.returns)):
        if not table.any():
            continue
        tolerance = 1e-6 * np.abs(table).max()
        groups: dict[int, list[str]] = {}
        for column, agent in zip(table.T, agents, strict=True):
            alike = (np.abs(table.T - column) <= tolerance).all(axis=1)
            groups.setdefault(int(alike.argmax()), []).append(agent)
        # A cost that all agents pay at every step says nothing of who wins.
        if len(groups) == 1 and np.ptp(table) > tolerance:
            return {"team": tuple(agents)}
        sums = table[:, list(groups)].sum(axis=1), table.sum(axis=1)
        if len(groups) == 2 and any((np.abs(one) <= tolerance).all() for one in sums):
            return {members[0]: tuple(members) for members in groups.values()}
    return None


def _random_play(driver: Turns | Rounds) -> Iterator[tuple[int, Position]]:
    """The positions of endless episodes, each with the number of steps that led to it."""
    env, seats = driver.env, {}
    for index, agent in enumerate(env.possible_agents):
        space = copy.deepcopy(env.action_space(agent))
        space.seed(index)
        in_info = not _has_mask_in_observation(env, agent)
        seats[agent] = Seat(agent, space, {}, MASK if component_sizes(space) else None, in_info)
    for seed in itertools.count():
        position = driver.reset(seed)
        if not position.live:
            raise IncompatibleError("An episode is over before its first step. Check reset().")
        for step in itertools.count():
            yield step, position
            if not position.live:
                break
            if unknown := [agent for agent in position.live if agent not in seats]:
                raise IncompatibleError(f"{unknown} play, so list them in possible_agents.")
            position = driver.step(
                {one: _random_action(seats[one], position) for one in position.acting}
            )


def _random_action(seat: Seat, position: Position) -> Any:
    space: Any = seat.action_space
    if (mask := seat.mask_in(position)) is None or mask.size != sum(component_sizes(space)):
        return space.sample()  # a mask of another size is reported once the game is played
    legal = [np.flatnonzero(part) for part in split_mask(space, mask)]
    choices = [space.np_random.choice(one) if len(one) else 0 for one in legal]
    return (np.reshape(choices, space.shape) + space.start).astype(space.dtype)


def _reward(position: Position, agent: Hashable) -> float:
    reward = position.rewards.get(agent, 0)
    if np.ndim(reward) or not is_numeric(np.asarray(reward)):
        raise IncompatibleError(f"The reward of {agent!r} must be one number, not {reward!r}.")
    return float(reward)


def _note_infos(found: _Exploration, infos: Mapping[Hashable, Any]) -> None:
    for agent, info in infos.items():
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if key == MASK:
                found.masked_by_info.add(agent)
            elif isinstance(key, str) and is_numeric(value):
                shape, is_flag = np.shape(value), np.result_type(value) == np.bool_
                known = found.infos.setdefault(key, (shape, bool))
                if known is None or known[0] != shape:
                    found.infos[key] = None
                elif not is_flag:  # also an int, which may be the 0 that a sum of floats starts at
                    found.infos[key] = shape, np.float32


def _state_of(env: Any) -> Any:
    declared = isinstance(getattr(env, "state_space", None), Space)
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except Exception:  # many games use the name `state` for something else
        if declared:
            raise
        return None
    return state if declared or is_numeric(state) else None
