"""Who may sit at each of a game's chairs: the pools as they are now, and the user's pins."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import Node
from zoo_bridge.selfplay.bank import Bank
from zoo_bridge.selfplay.following import PoolView
from zoo_bridge.selfplay.pins import UNPINNED, Pins
from zoo_bridge.selfplay.population import Population
from zoo_bridge.selfplay.resuming import readmitted, records_of, regrouped, renumbered
from zoo_bridge.selfplay.seating import Seating
from zoo_bridge.selfplay.sides import side_index
from zoo_bridge.selfplay.table import Match


class Roster(Node):
    """The part of an `OpponentWrapper` that changes between steps."""

    data_fields = ("views", "pins")

    def __init__(self, seating: Seating) -> None:
        self.seating = seating
        self.views = tuple(map(PoolView, seating.pools, seating.roles))
        self.pins = Pins(len(seating.chairs))

    @property
    def banks(self) -> list[Bank]:
        """The opponents of each chair."""
        return [self.views[chair.pool].bank for chair in self.seating.chairs]

    @property
    def outdated(self) -> bool:
        return any(view.outdated for view in self.views)

    def refreshed(self, match: Match | None) -> "Roster":
        """With the pools as they are now, and the former members that `match` still plays."""
        views = []
        for index, view in enumerate(self.views):
            playing = None if match is None else self._drawn_from(index, match.serials)
            views.append(view.refreshed(playing, self._drawn_from(index, self.pins.serials)))
        return self.replace(views=tuple(views), pins=self.pins.resolved(self._pools))

    def pinned(self, opponent: Any, seat: str | None, copies: Iterable[int] | None) -> "Roster":
        """With a pin; see `OpponentWrapper.pinned`."""
        seating, turn = self.seating, UNPINNED
        if seat is not None:
            index = side_index(seating.teams, seat)
            if index not in seating.seats:
                raise InvalidArgumentError(f"The learner always plays {seating.learner!r}.")
            turn = seating.seats.index(index)
        pin = turn, seating.ids_by_chair(opponent)
        return self.replace(pins=self.pins.with_pin(pin, copies, self._pools))

    def opponent_id(self, seat: int, serials: Sequence[int]) -> Any:
        """The opponent's id, or with several other sides a tuple in the order of the sides."""
        others = tuple(
            self.views[chair.pool].bank.name(serials[index])
            for index, chair in self.seating.facing[seat]
        )
        return others[0] if len(others) == 1 else others

    def with_all_memories(self, match: Match) -> Match:
        """`match`, of any batch shape, with a blank memory for each kind that is new to it."""

        def blank(leaf: Any) -> Array:
            return jnp.zeros((*match.turn.shape, *leaf.shape), leaf.dtype)

        memories = []
        for chair, bank, kept in zip(self.seating.chairs, self.banks, match.memories, strict=True):
            shapes = bank.memory_shapes(len(self.seating.members[chair.sides[0]]))
            new = {group: shapes[group] for group in shapes.keys() - kept.keys()}
            memories.append({**kept, **jax.tree.map(blank, new)})
        return match._replace(memories=tuple(memories))

    def saved(self, match: Match) -> dict[str, Any]:
        """The pins, and the opponents that they or the running games name."""
        named = np.concatenate([match.serials, self.pins.serials])
        pools = [records_of(v.bank, self._drawn_from(i, named)) for i, v in enumerate(self.views)]
        return {"seating": self.seating.described(), "pools": pools, "pins": self.pins.saved()}

    def restored(self, saved: Mapping[str, Any], match: Match) -> tuple["Roster", Match]:
        """With what `saved` gave, and the saved games in this roster's numbering."""
        records = saved["pools"]
        if saved["seating"] != self.seating.described():
            raise IncompatibleError(
                f"The state was saved with the seating {saved['seating']}, but this "
                f"OpponentWrapper has {self.seating.described()}. Build it as the saved one was."
            )
        views, entries = zip(*map(readmitted, self.views, records), strict=True)
        serials, pinned, memories = [], [], []
        for index, (pool, _) in enumerate(self.seating.chairs):
            old, now = np.asarray(match.serials)[:, index], entries[pool]
            serials.append(renumbered(old, now))
            pinned.append(renumbered(saved["pins"]["table"][:, 1 + index], now))
            memory = match.memories[index]
            memories.append(regrouped(memory, old, records[pool], now, views[pool].bank))
        pins = self.pins.restored(saved["pins"], np.stack(pinned, axis=1)).resolved(self._pools)
        roster = self.replace(views=views, pins=pins)
        stacked: Any = np.stack(serials, axis=1)
        match = match._replace(serials=stacked, memories=tuple(memories))
        return roster, roster.with_all_memories(match)

    @property
    def _pools(self) -> list[Population]:
        return [self.seating.pools[chair.pool] for chair in self.seating.chairs]

    def _drawn_from(self, pool: int, serials: Any) -> set[int]:
        """Of `serials`, whose last axis is the chairs, those that belong to that pool."""
        own = np.array([chair.pool == pool for chair in self.seating.chairs])
        return set(np.unique(np.asarray(serials)[..., own]).tolist())
