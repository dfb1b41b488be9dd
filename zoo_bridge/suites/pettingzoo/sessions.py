"""The host's side of a compiled reset or step.

The state of a sub-environment is a ticket: its session's number, its row there, and how often that
row has been reset or stepped. A ticket is good for one call, so a game never gets a move for a
position that it has left. A ticket of zeros asks for nothing.
"""

import contextlib
import dataclasses
import functools
import pickle
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import ResetNeededError, StorageError, UnsupportedError
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.sessions import Session
from zoo_bridge.suites.pettingzoo.games import Factory, Layout, Shard, Worker, bytes_of


@stored_as("ticket", "active", "global_state")
class TicketState(NamedTuple):
    """The state of one sub-environment of a Python game."""

    ticket: Any
    active: Any
    global_state: PyTree


class PythonSession(Session):
    """Its instances are made when they are first reset."""

    def __init__(self, host: "Host") -> None:
        self._host = host
        # Random, so that a state from another process is never taken for one of this session.
        self.number = 1 + secrets.randbelow(2**31 - 1)
        self.failed = False  # since the last start, so that some instances are ahead of the states
        self.error: BaseException | None = None
        self._counts = np.zeros(0, np.int32)
        self._seeds: dict[int, int] = {}
        self._shard: Shard | None = None
        self._workers: list[Worker] = []
        host.sessions[self.number] = self

    @contextlib.contextmanager
    def starting(self, seeds: Sequence[int | None] = ()) -> Iterator[None]:
        with self._host.lock:
            before, self._host.starting = self._host.starting, self
            self.failed, self.error = False, None
            self._seeds = {row: seed for row, seed in enumerate(seeds) if seed is not None}
            try:
                yield
            finally:
                self._host.starting, self._seeds = before, {}
                self.raise_error()

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error from error.__cause__

    def reset(self, rows: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' new tickets and records."""
        self._counts = np.pad(self._counts, (0, max(0, rows.max() + 1 - len(self._counts))))
        pairs = zip(rows.tolist(), seeds.tolist(), strict=True)
        chosen = np.array([self._seeds.pop(row, drawn) for row, drawn in pairs], object)
        return self._play("reset", rows, chosen)

    def step(self, tickets: np.ndarray, actions: PyTree) -> tuple[np.ndarray, np.ndarray]:
        """The next tickets and records."""
        return self._play("step", self._rows(tickets), actions)

    def render(self, ticket: np.ndarray) -> Any:
        (row,) = self._rows(ticket[None]).tolist()
        return self._call("render", {row % self._shards: (row,)})[0]

    def saved(self, state: TicketState) -> bytes:
        self._rows(np.asarray(state.ticket))
        try:
            parts = self._call("pickles", dict.fromkeys(range(self._shards), ()))
        except Exception as error:  # the game's own objects can raise anything
            raise UnsupportedError(
                f"The state of {self._host.name} cannot be saved, because the game cannot be "
                f"pickled: {error}. Leave that out in its __getstate__, or start new episodes."
            ) from error
        return pickle.dumps(_Instances({row: data for part in parts for row, data in part.items()}))

    def restore(self, instances: "_Instances", state: TicketState) -> TicketState:
        rows = np.arange(len(state.ticket))
        shards = min(self._host.workers, len(rows))
        parts = {
            shard: ({row: data for row, data in instances.items() if row % shards == shard},)
            for shard in range(shards)
        }
        try:
            self._call("unpickle", parts)
        except Exception as error:  # the game's own objects can raise anything
            self.failed = shards > 1 or self.failed
            raise StorageError(f"The saved games cannot be unpickled here: {error!r}.") from error
        self.failed, self._counts = False, np.full(len(rows), self._counts.max(initial=0))
        return state._replace(ticket=self._next_tickets(rows))

    def close(self) -> None:
        try:
            if self._shard is not None:
                with contextlib.suppress(ResetNeededError):  # a worker has died, with its games
                    self._call("close", dict.fromkeys(range(self._shards), ()))
        finally:
            self._discard_shards()

    @property
    def _shards(self) -> int:
        """How many have a row. A worker's process starts with its first call."""
        return min(self._host.workers, len(self._counts))

    def _rows(self, tickets: np.ndarray) -> np.ndarray:
        numbers, rows, counts = tickets.T
        valid = (numbers == self.number).all() and (self._counts[rows] == counts).all()
        if self.failed or not valid or len(set(rows.tolist())) < len(rows):
            raise out_of_step(self._host.name)
        return rows

    def _next_tickets(self, rows: np.ndarray) -> np.ndarray:
        self._counts[rows] += 1
        columns = np.full_like(rows, self.number), rows, self._counts[rows]
        return np.stack(columns, axis=1).astype(np.int32)

    def _play(self, method: str, rows: np.ndarray, inputs: PyTree) -> tuple[np.ndarray, np.ndarray]:
        tickets, owners = self._next_tickets(rows), rows % self._shards
        parts = {shard: owners == shard for shard in set(owners.tolist())}
        calls = {
            shard: (rows[own].tolist(), jax.tree.map(lambda leaf, own=own: leaf[own], inputs))
            for shard, own in parts.items()
        }
        records = np.empty((len(rows), self._host.layout.record.itemsize), np.uint8)
        for own, result in zip(parts.values(), self._call(method, calls), strict=True):
            records[own] = result
        return tickets, records

    def _call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        """Call a method of some shards, by their indices, side by side."""
        host = self._host
        if self._shard is None:
            factory = host.rendering_factory if self.renders else None
            self._shard = Shard(factory or host.factory, host.layout, host.name)
            if host.workers > 1:
                self._workers = [Worker(self._shard) for _ in range(host.workers)]
        if not self._workers:
            return [getattr(self._shard, method)(*own) for own in arguments.values()]
        try:
            calls = [self._workers[shard].submit(method, *own) for shard, own in arguments.items()]
            return [call.result() for call in calls]
        except BrokenExecutor as error:
            self._discard_shards()
            raise ResetNeededError(
                f"A worker process of {host.name} has died, as after a crash in the game or for "
                "lack of memory. Call reset() to go on with new ones, or use workers=1 to debug it."
            ) from error

    def _discard_shards(self) -> None:
        workers, self._workers, self._shard = self._workers, [], None
        self._counts += 1
        for worker in workers:
            worker.stop()


class _Instances(dict[int, bytes]):
    """Their pickles by row. As a class of its own, it is not plain data, and so needs trust."""


def out_of_step(name: str) -> ResetNeededError:
    return ResetNeededError(
        f"{name} runs in Python, and has left the position that this state stands for. That "
        "happens after an error or an interruption, in a copy of an adapter, and when one state is "
        "stepped twice. Call reset() to go on."
    )


@dataclasses.dataclass(eq=False)
class Host:
    """The functions that compiled code calls. Their arguments have any leading batch axes.

    None of them raises, since XLA would garble the error. It stays with the session for `fault`,
    and all sub-environments of the call are truncated with NaN as their rewards.
    """

    name: str
    factory: Factory
    rendering_factory: Factory | None
    layout: Layout
    workers: int

    def __post_init__(self) -> None:
        self.lock = threading.RLock()
        self.sessions = weakref.WeakValueDictionary[int, PythonSession]()
        self.starting: PythonSession | None = None
        failure = self.layout.blank()
        failure["truncated"], failure["acting"], failure["reward"] = True, False, np.nan
        self._blank, self._failure = bytes_of(self.layout.blank()), bytes_of(failure)

    def __reduce__(self) -> tuple[Any, ...]:
        return Host, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def reset(self, seeds: np.ndarray, identity: object) -> PyTree:
        session = self.starting or self._direct
        if self.starting is None:
            session.failed, session.error = False, None
        tickets = np.zeros((np.size(seeds), 3), np.int32)
        tickets[:, 0], tickets[:, 1] = session.number, np.arange(len(tickets))
        return self.restart(tickets.reshape(*np.shape(seeds), 3), seeds)

    def restart(self, tickets: np.ndarray, seeds: np.ndarray) -> PyTree:
        return self._serve("reset", tickets, seeds)

    def step(self, tickets: np.ndarray, actions: PyTree) -> PyTree:
        return self._serve("step", tickets, actions)

    def fault(self, number: int) -> BaseException:
        """The error of a session whose call has failed."""
        session, error = self.sessions.get(number), None
        if session is not None:
            error, session.error = session.error, None
        return error or out_of_step(self.name)

    def render(self, ticket: np.ndarray) -> Any:
        if (session := self.sessions.get(int(ticket[0]))) is None:
            raise out_of_step(self.name)
        return session.render(ticket)

    @functools.cached_property
    def _direct(self) -> PythonSession:
        """For a `reset` that the user calls in JAX."""
        session = PythonSession(self)
        session.renders = True
        return session

    def _serve(self, method: str, tickets: np.ndarray, inputs: PyTree) -> PyTree:
        """The next tickets, the number of the session if it has failed, and the records' fields."""
        batch = np.shape(tickets)[:-1]
        tickets = np.array(tickets).reshape(-1, 3)
        records = np.tile(self._blank, (len(tickets), 1))
        failed, active = np.zeros((len(tickets), 1), np.int32), tickets[:, 0] != 0

        def own_rows(leaf: jax.Array) -> np.ndarray:
            return np.asarray(leaf).reshape(len(tickets), *leaf.shape[len(batch) :])[active]

        if active.any():
            number = int(tickets[active][0, 0])
            # The copy of an adapter has the original's tickets until it is reset.
            session = self.sessions.get(number) or (self.starting if method == "reset" else None)
            try:
                if session is None or session.failed:
                    raise out_of_step(self.name)
                given = tickets[active, 1] if method == "reset" else tickets[active]
                results = getattr(session, method)(given, jax.tree.map(own_rows, inputs))
                tickets[active], records[active] = results
            except BaseException as error:
                if session is not None and not session.failed:
                    session.failed, session.error = True, error
                records[active] = self._failure
                failed[active] = number if session is None else session.number
        records = records.view(self.layout.record)[:, 0]
        arrays = tickets, failed, {name: records[name] for name in records.dtype.names or ()}
        return jax.tree.map(lambda array: array.reshape(batch + array.shape[1:]), arrays)
