"""What may change between two steps: a pool's policies and mixture, and the user's pins."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core.errors import InvalidArgumentError, whole_number
from zoo_bridge.core.node import HostOnly, Node
from zoo_bridge.pools import Entry, Population
from zoo_bridge.runner.runner import MAX_COPIES
from zoo_bridge.selfplay.opponents.groups import doubled_until
from zoo_bridge.selfplay.opponents.policy_stack import PolicyStack
from zoo_bridge.selfplay.opponents.seating import Seating

UNPINNED = -1


@dataclasses.dataclass
class _History:
    """What all versions of a `SyncedPool` share, since a caller may refresh any of them."""

    newest: PolicyStack
    # Kept because `refreshed()` got no state, so an episode may still use them.
    lent: dict[int, Entry] = dataclasses.field(default_factory=dict)


class SyncedPool(Node):
    """A live population, with the stack of its policies as they were at the last refresh."""

    data_fields = ("stack",)

    def __init__(self, pool: Population, stack: PolicyStack) -> None:
        self.pool, self.stack = pool, stack
        self._history = HostOnly(_History(stack))
        self._revision: HostOnly[tuple[object, ...] | None] = HostOnly(None)

    @property
    def outdated(self) -> bool:
        return self._revision.value != self.pool._revision()

    def refreshed(self, playing: Collection[int] | None, pinned: Collection[int]) -> Self:
        """The pool as it is now, with those of its former members that are `playing` or `pinned`.

        Both hold serial numbers. With `playing` unknown, every former member stays.
        """
        if not self.outdated:
            return self
        history = self._history.value
        former = [*self.stack.entries, *history.newest.entries, *history.lent.values()]
        if playing is not None:
            return self.including(e for e in former if e.serial in playing or e.serial in pinned)
        synced = self.including(former)
        history.lent.update({entry.serial: entry for entry in synced.stack.entries})
        return synced

    def including(self, extras: Iterable[Entry]) -> Self:
        """The pool as it is now, and `extras`, which are never drawn unless they are members."""
        history, drawable = self._history.value, self.pool._drawable()
        mixture = {entry.serial: chance for entry, chance in drawable.items()}
        entries = {entry.serial: entry for entry in (*extras, *drawable)}
        # Each stack extends the newest, so a group's index means the same in all of them.
        history.newest = history.newest.holding(entries.values(), mixture)
        return self.replace(stack=history.newest, _revision=HostOnly(self.pool._revision()))


class Pin(NamedTuple):
    """What a user has fixed. `UNPINNED` and None are drawn as usual."""

    rotation: int
    ids: tuple[str | None, ...]  # for each seat


class Pins(Node):
    """The pins by copy, where None stands for all copies, and as a table for the compiled step.

    A row of the table has a copy's rotation, and a serial number for each seat. The last row
    serves all copies past the table's end.
    """

    data_fields = ("table",)

    def __init__(self, by_copy: dict[int | None, Pin], table: np.ndarray) -> None:
        self.by_copy, self.table = HostOnly(by_copy), jax.device_put(table)

    @classmethod
    def empty(cls, seats: int) -> Self:
        return cls({}, np.full((1024, 1 + seats), UNPINNED, np.int32))

    def of(self, copy: Array) -> Array:
        return self.table[jnp.minimum(copy, len(self.table) - 1)]

    @property
    def serials(self) -> np.ndarray:
        """`[rows, seats]`: the pinned opponents."""
        return np.asarray(self.table)[:, 1:]

    def with_pin(self, pin: Pin, copies: Iterable[int] | None) -> "Pins":
        """With `pin` for `copies`, or in place of all other pins. It counts once `resolved`."""
        if copies is None:
            return Pins({None: pin}, np.full_like(self.table, UNPINNED))
        if not isinstance(copies, Iterable):
            raise InvalidArgumentError(f"copies must be a list of indices, not {copies!r}.")
        indices = [whole_number("An index in copies", copy, 0, MAX_COPIES - 1) for copy in copies]
        more = doubled_until(len(self.table), max(indices, default=0) + 2) - len(self.table)
        table = np.pad(np.asarray(self.table), ((0, more), (0, 0)), mode="edge")
        return Pins({**self.by_copy.value, **dict.fromkeys(indices, pin)}, table)

    def resolved(self, seating: Seating) -> "Pins":
        """With each id's serial in the pool of its seat. An id that has left keeps its last one."""
        if not self.by_copy.value:
            return self
        old, table = np.asarray(self.table), np.array(self.table)
        pools = [seating.pools[seat.pool] for seat in seating.seats]
        for copy, pin in self.by_copy.value.items():
            rows = slice(None) if copy is None else copy
            table[rows, 0] = pin.rotation
            for column, (name, pool) in enumerate(zip(pin.ids, pools, strict=True), start=1):
                if name is None:
                    table[rows, column] = UNPINNED
                elif name in pool:
                    table[rows, column] = pool.entry(name).serial
                else:
                    table[rows, column] = old[rows, column]
        return Pins(self.by_copy.value, table)
