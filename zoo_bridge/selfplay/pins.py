"""Opponents and seats that the user has fixed for some copies."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core.errors import InvalidArgumentError, whole_number
from zoo_bridge.core.node import HostOnly, Node
from zoo_bridge.runner.runner import MAX_COPIES
from zoo_bridge.selfplay.groups import doubled_until
from zoo_bridge.selfplay.population import Population

UNPINNED = -1
_Pin = tuple[int, tuple[str | None, ...]]  # a seat, and a policy id for each chair


class Pins(Node):
    """A table with a row for each copy: its seat, and a serial for each chair.

    The last row serves all copies past the table's end.
    """

    data_fields = ("table",)

    def __init__(self, chairs: int) -> None:
        self._wishes: HostOnly[dict[int | None, _Pin]] = HostOnly({})
        self.table = jax.device_put(np.full((1024, 1 + chairs), UNPINNED, np.int32))

    def of(self, copy: Array) -> Array:
        return self.table[jnp.minimum(copy, len(self.table) - 1)]

    @property
    def serials(self) -> np.ndarray:
        """For each row, a serial for each chair."""
        return np.asarray(self.table)[:, 1:]

    def with_pin(
        self, pin: _Pin, copies: Iterable[int] | None, pools: Sequence[Population]
    ) -> "Pins":
        wishes: dict[int | None, _Pin] = {None: pin}
        old = np.full_like(self.table, UNPINNED)
        if copies is not None:
            if not isinstance(copies, Iterable):
                raise InvalidArgumentError(f"copies must be a list of indices, not {copies!r}.")
            indices = [whole_number("A copy's index", copy, 0, MAX_COPIES - 1) for copy in copies]
            wishes = {**self._wishes.value, **dict.fromkeys(indices, pin)}
            old = np.asarray(self.table)
        rows = doubled_until(len(old), max(copy or 0 for copy in (None, *wishes)) + 2)
        table = np.pad(old, ((0, rows - len(old)), (0, 0)), mode="edge")
        return self.replace(_wishes=HostOnly(wishes), table=table).resolved(pools)

    def saved(self) -> dict[str, Any]:
        """The pins in builtins and NumPy."""
        return {"wishes": dict(self._wishes.value), "table": np.array(self.table)}

    def restored(self, saved: dict[str, Any], serials: np.ndarray) -> "Pins":
        """What `saved` gave, with the `serials` that its opponents have now."""
        table = jax.device_put(np.column_stack([saved["table"][:, 0], serials]))
        return self.replace(_wishes=HostOnly(dict(saved["wishes"])), table=table)

    def resolved(self, pools: Sequence[Population]) -> "Pins":
        """With each id's current serial. An id that has left its pool keeps its last one."""
        if not self._wishes.value:
            return self
        old, table = np.asarray(self.table), np.array(self.table)
        for copy, (seat, ids) in self._wishes.value.items():
            rows = slice(None) if copy is None else copy
            table[rows, 0] = seat
            for column, (name, pool) in enumerate(zip(ids, pools, strict=True), start=1):
                if name is None:
                    table[rows, column] = UNPINNED
                else:
                    table[rows, column] = (
                        pool.entry(name).serial if name in pool else old[rows, column]
                    )
        return self.replace(table=jax.device_put(table))
