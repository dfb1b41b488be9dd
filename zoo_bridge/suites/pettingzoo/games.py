"""Plays instances of a PettingZoo game, here or in a worker, and writes positions into records.

Saved states hold pickles that name this module and its classes.
"""

import contextlib
import dataclasses
import functools
import io
import operator
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import cloudpickle
import loky
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple
from gymnasium.utils import EzPickle
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import aec_to_parallel

MASK = "action_mask"
Path = tuple[str | int, ...]  # the keys that lead to one array of a nested value
Factory = Callable[..., Any]


class Position(NamedTuple):
    """What a game shows after a reset or a step, by its own ids of agents."""

    observations: Mapping[Hashable, Any]
    rewards: Mapping[Hashable, Any]
    terminations: Mapping[Hashable, bool]
    truncations: Mapping[Hashable, bool]
    infos: Mapping[Hashable, Mapping[str, Any]]
    live: list[Hashable]  # empty once the episode is over
    acting: list[Hashable]


class Turns:
    """An `AECEnv`, of which a step is one live agent's move."""

    def __init__(self, env: AECEnv) -> None:
        self.env, self._over = env, False

    def reset(self, seed: int) -> Position:
        # Not sooner, since a game may be unable to draw its last position without its agents.
        if self._over:
            self._over = False
            self._dismiss_finished(len(self.env.agents))
        self.env.reset(seed=seed)
        return self._position({})

    def step(self, actions: Mapping[Hashable, Any]) -> Position:
        (action,) = actions.values()
        self.env.step(action)
        return self._position(dict(self.env.rewards))

    def _position(self, rewards: Mapping[Hashable, Any]) -> Position:
        env = self.env
        ended, cut_off, infos = dict(env.terminations), dict(env.truncations), dict(env.infos)
        agents = list(env.agents)
        live = [agent for agent in agents if not (ended[agent] or cut_off[agent])]
        observations = {agent: env.observe(agent) for agent in agents if agent not in live}
        self._over = not live
        if self._over:
            return Position(observations, rewards, ended, cut_off, infos, [], [])
        if observations:
            self._dismiss_finished(len(observations))
            infos.update(env.infos)
        if (mover := env.agent_selection) not in live:
            raise incompatible(
                f"agent_selection stays at {mover!r}, who is done. Let step(None) for such an "
                "agent call self._was_dead_step(None)."
            )
        observations.update({agent: env.observe(agent) for agent in live})
        return Position(observations, rewards, ended, cut_off, infos, live, [mover])

    def _dismiss_finished(self, count: int) -> None:
        """PettingZoo gives an agent that is done one more turn, with None as its action."""
        env = self.env
        for _ in range(count):
            agent = env.agent_selection
            if agent not in env.agents or not (env.terminations[agent] or env.truncations[agent]):
                return
            env.step(None)


class Rounds:
    """A `ParallelEnv`."""

    def __init__(self, env: ParallelEnv) -> None:
        self.env = env

    def reset(self, seed: int) -> Position:
        observations, infos = self.env.reset(seed=seed)
        live = list(self.env.agents)
        return Position(observations, {}, {}, {}, infos, live, live)

    def step(self, actions: dict[Hashable, Any]) -> Position:
        observations, rewards, ended, cut_off, infos = self.env.step(actions)
        live = [agent for agent in self.env.agents if not (ended.get(agent) or cut_off.get(agent))]
        return Position(observations, rewards, ended, cut_off, infos, live, live)


def driver_of(env: AECEnv | ParallelEnv, turn_based: bool) -> Turns | Rounds:
    if isinstance(env, AECEnv):
        return Turns(env) if turn_based else Rounds(aec_to_parallel(env))
    return Rounds(env)


class Seat(NamedTuple):
    """Where an agent's arrays are in what the game shows, and in a record."""

    agent: Hashable
    action_space: Space
    observation: dict[str, Path]  # by field of the record
    mask: str | None  # its field
    mask_in_info: bool

    def mask_in(self, position: Position) -> np.ndarray | None:
        """Its action mask as one vector, if the game gives one now."""
        holder = (position.infos if self.mask_in_info else position.observations).get(self.agent)
        mask = holder.get(MASK) if self.mask and holder else None
        if isinstance(mask, tuple):  # as `MultiDiscrete.sample` takes it
            return np.concatenate([np.ravel(part) for part in mask])
        return None if mask is None else np.asarray(mask).ravel()


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to play a game, and the record of one of its positions.

    Attributes:
        record: Has `reward`, `terminated`, `truncated` and `acting`, each with a row for each
            agent, and the fields that the other attributes name.
        infos: By field, the key of the agents' infos.
        state: By field, an array of `state()`.
    """

    turn_based: bool
    record: np.dtype
    seats: tuple[Seat, ...]
    infos: dict[str, str]
    state: dict[str, Path]

    def blank(self) -> np.ndarray:
        """A record of zeros in which all agents act, and may play anything."""
        record = np.zeros((), self.record)
        for field in ("acting", *(seat.mask for seat in self.seats if seat.mask)):
            record[field] = True
        return record


class Instance:
    """One game, with the record of its position. An agent that has left keeps its observation."""

    def __init__(self, layout: Layout, driver: Turns | Rounds, record: np.ndarray) -> None:
        self.driver, self.record, self._layout = driver, record, layout
        self._fields = {name: record[name] for name in layout.record.names or ()}
        self.bytes = bytes_of(record)
        self.live: list[Hashable] = []
        self.out: set[Hashable] = set()

    def reset(self, seed: int) -> None:
        self.bytes[:], self.live, self.out = 0, [], set()
        self._write(self.driver.reset(seed))

    def step(self, actions: Sequence[Any]) -> None:
        """`actions` has one for each agent, acting or not."""
        if not self.live:
            self._fields["reward"][:] = 0
            return
        moves = zip(self._layout.seats, actions, self._fields["acting"].tolist(), strict=True)
        self._write(self.driver.step({seat.agent: move for seat, move, acts in moves if acts}))

    def __reduce__(self) -> tuple[Any, ...]:
        agents = {"live": self.live, "out": self.out}
        return Instance, (self._layout, self.driver, self.record), agents

    def _write(self, position: Position) -> None:
        layout, fields = self._layout, self._fields
        for index, seat in enumerate(layout.seats):
            agent = seat.agent
            fields["reward"][index] = position.rewards.get(agent, 0)
            fields["acting"][index] = acting = agent in position.acting
            self._write_view(seat, position, acting)
            for field, key in layout.infos.items():
                value: Any = (position.infos.get(agent) or {}).get(key)
                fits = is_numeric(value) and np.shape(value) == fields[field].shape[1:]
                if fits or agent not in self.out:
                    fields[field][index] = value if fits else 0
            if agent not in self.out and agent not in position.live:
                self._write_end(index, agent, position)
            elif agent in self.out and acting:
                raise incompatible(
                    f"{agent!r} acts again after it was done. Keep an agent that will return "
                    "in the game, without a termination or truncation."
                )
        self.live = position.live
        if layout.state:
            self._write_arrays(layout.state, self.driver.env.state(), "state()")

    def _write_end(self, index: int, agent: Hashable, position: Position) -> None:
        """For an agent that is not live: it has just left, or has yet to join."""
        ended, cut_off = position.terminations.get(agent), position.truncations.get(agent)
        if ended or cut_off or agent in self.live or not position.live:
            self._fields["truncated" if cut_off and not ended else "terminated"][index] = True
            self.out.add(agent)

    def _write_view(self, seat: Seat, position: Position, acting: bool) -> None:
        observation = position.observations.get(seat.agent)
        if observation is not None:
            self._write_arrays(seat.observation, observation, seat.agent)
        elif acting:
            raise incompatible(f"{seat.agent!r} is to act, and has no observation. Give it one.")
        if seat.mask:
            mask, target = seat.mask_in(position) if acting else None, self._fields[seat.mask]
            if mask is not None and mask.shape != target.shape:
                raise incompatible(
                    f"The action mask of {seat.agent!r} has {mask.size} entries, and its action "
                    f"space {seat.action_space} needs {target.size}."
                )
            target[...] = True if mask is None else mask
        elif seat.mask_in_info and MASK in (position.infos.get(seat.agent) or ()):
            raise incompatible(
                f"{seat.agent!r} gets an action mask now, and got none when the game was wrapped. "
                "Put one into its info from the reset on."
            )

    def _write_arrays(self, paths: Mapping[str, Path], whole: Any, owner: Hashable) -> None:
        for field, path in paths.items():
            value = np.asarray(functools.reduce(operator.getitem, path, whole))
            target = self._fields[field]
            fits = value.shape == target.shape or value.size == target.size == 1
            if fits:
                target[...] = value
                fits = value.dtype == target.dtype or target.dtype.kind == "f"
                fits = fits or bool((target == value).all())
            if not fits:
                what = owner if paths is self._layout.state else f"The observation of {owner!r}"
                raise incompatible(
                    f"{what}{''.join(f'[{key!r}]' for key in path)} is {value.dtype}"
                    f"{list(value.shape)}, and its space, which holds {target.dtype}"
                    f"{list(target.shape)}, cannot take those values. Correct the declared space."
                )


class Shard:
    """The instances that one process plays, by their rows in a session."""

    def __init__(self, factory: Factory, layout: Layout, name: str) -> None:
        self._factory, self._layout, self._name = factory, layout, name
        self._instances: dict[int, Instance] = {}

    def reset(self, rows: list[int], seeds: np.ndarray) -> np.ndarray:
        def reset(index: int, row: int) -> None:
            if row not in self._instances:
                self._instances[row] = self._new_instance()
            self._instances[row].reset(int(seeds[index]))

        return self._records_after(reset, rows)

    def step(self, rows: list[int], actions: Sequence[Any]) -> np.ndarray:
        """`actions` has a batch for each agent."""
        spaces = (seat.action_space for seat in self._layout.seats)
        moves = list(zip(*map(_members, spaces, actions), strict=True))
        return self._records_after(lambda index, row: self._instances[row].step(moves[index]), rows)

    def render(self, row: int) -> Any:
        return self._instances[row].driver.env.render()

    def pickles(self) -> dict[int, bytes]:
        return {row: pickled(instance) for row, instance in self._instances.items()}

    def unpickle(self, pickles: Mapping[int, bytes]) -> None:
        instances = {row: pickle.loads(data) for row, data in pickles.items()}
        self.close()
        self._instances = instances

    def close(self) -> None:
        instances, self._instances = self._instances, {}
        with contextlib.ExitStack() as closing:  # which goes on if one of them raises
            for instance in instances.values():
                closing.callback(instance.driver.env.close)

    def _new_instance(self) -> Instance:
        env = self._factory()
        if any(env.unwrapped is one.driver.env.unwrapped for one in self._instances.values()):
            raise incompatible("The function gives the same game each time. Let it make a new one.")
        return Instance(self._layout, driver_of(env, self._layout.turn_based), self._layout.blank())

    def _records_after(self, play: Callable[[int, int], None], rows: list[int]) -> np.ndarray:
        """The bytes of each row's record. NumPy copies those many times faster than fields."""
        try:
            for index, row in enumerate(rows):
                play(index, row)
        except Exception as error:
            error.add_note(f"This happened in sub-environment {row} of {self._name}.")
            raise
        return np.array([self._instances[row].bytes for row in rows])


def _members(space: Any, batch: Any) -> list[Any]:
    """Each row of a batch of actions, as a member of `space`."""
    if isinstance(space, Dict):
        parts = (_members(part, batch[key]) for key, part in space.spaces.items())
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*parts, strict=True)]
    if isinstance(space, Tuple):
        return list(zip(*map(_members, space.spaces, batch), strict=True))
    if isinstance(space, Discrete):  # Python computes faster with its own ints than with NumPy's
        return batch.tolist()
    return list(batch.astype(space.dtype))


def bytes_of(record: np.ndarray) -> np.ndarray:
    return record.reshape(1).view(np.uint8)


def is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, int | float)


def incompatible(message: str) -> Exception:
    from zoo_bridge.core.errors import IncompatibleError  # its package imports JAX

    return IncompatibleError(message)


class _Pickler(cloudpickle.Pickler):
    """`EzPickle`, which PettingZoo's games use, keeps only the arguments of the constructor."""

    rebuilds = False

    def reducer_override(self, value: Any) -> Any:
        if getattr(type(value), "__getstate__", None) is not EzPickle.__getstate__:
            return super().reducer_override(value)
        if not self.rebuilds:
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        kept = {name: one for name, one in vars(value).items() if _can_pickle(one)}
        kind: Factory = value.__class__
        build = functools.partial(kind, *value._ezpickle_args, **value._ezpickle_kwargs)
        return build, (), kept, None, None, _set_attributes


def pickled(value: object, rebuilds: bool = False) -> bytes:
    """A pickle that has all attributes of the games in `value`.

    Args:
        value: Anything.
        rebuilds: Let a game's constructor make those that cannot be pickled, such as its screen.
            That will do for a game that is reset next.
    """
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.rebuilds = rebuilds
    pickler.dump(value)
    return file.getvalue()


def _can_pickle(value: object) -> bool:
    try:
        pickled(value)
    except Exception:  # the game's own objects can raise anything
        return False
    return True


def _set_attributes(game: object, attributes: dict[str, Any]) -> None:
    vars(game).update(attributes)


_shard: Shard  # in a worker


class Worker:
    """Unlike a fork, it can start after JAX has. Unlike a spawn, it leaves `__main__` alone."""

    def __init__(self, shard: Shard) -> None:
        # Loky replaces a worker whose memory has grown, and that would lose its games.
        unlimited = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(),), env=unlimited
        )
        self._shard: bytes | None = cloudpickle.dumps(shard)

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the shard. The first call brings it along, and reports its errors."""
        shard, self._shard = self._shard, None
        return self._pool.submit(_call, shard, method, arguments)

    def stop(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _start(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _call(shard: bytes | None, method: str, arguments: tuple[Any, ...]) -> Any:
    global _shard
    if shard is not None:
        _shard = pickle.loads(shard)
    try:
        return getattr(_shard, method)(*arguments)
    except Exception as error:
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:  # as for a class whose constructor takes other arguments than its `args`
            raise _Portable(error) from error
        raise


class _Portable(Exception):
    """Unpickles as the given error, without a call of its constructor."""

    def __reduce__(self) -> tuple[Any, ...]:
        (error,) = self.args
        return _rebuilt, (type(error), str(error), getattr(error, "__notes__", []))


def _rebuilt(kind: type[Exception], message: str, notes: list[str]) -> Exception:
    error = kind.__new__(kind, message)
    error.args, error.__notes__ = (message,), notes
    return error
