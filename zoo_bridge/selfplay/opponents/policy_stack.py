"""Many policies and their mixture, as arrays that the compiled step takes as arguments."""

import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.batching import count_below, select, when
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.core.node import HostOnly, Node
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.pools import Entry
from zoo_bridge.pools.teams import Role
from zoo_bridge.selfplay.opponents.groups import (
    DeviceGroup,
    EntryRegistry,
    HostGroup,
    PolicyInput,
    PolicyOutput,
    doubled_until,
)

_NOBODY = np.iinfo(np.int32).max
_FIRST_ROWS = 64


class PolicyStack(Node):
    """Policies by serial number, in a group for each architecture. A new stack is empty.

    A game remembers its opponent's serial and looks its weights up at each move, so a stack can be
    laid out anew while games run.
    """

    data_fields = ("groups", "serials", "places", "candidates", "thresholds")
    groups: tuple[DeviceGroup | HostGroup, ...]
    serials: Array  # in ascending order
    places: Array  # the group and the slot of each of them
    candidates: Array  # the serials in the order of the mixture
    thresholds: Array  # their cumulative probabilities, out of 2**31

    def __init__(self, role: Role, registry: EntryRegistry | None = None) -> None:
        self.role, self.groups = role, ()
        self._registry = HostOnly(registry or EntryRegistry())
        self._members: HostOnly[list[list[Entry]]] = HostOnly([])
        # One policy of each group, which outlives the members and so keeps the group in its place.
        self._examples: HostOnly[list[Entry]] = HostOnly([])
        vars(self).update(_tables({}, {}, _FIRST_ROWS))

    def holding(self, entries: Iterable[Entry], mixture: Mapping[int, float] | None = None) -> Self:
        """This stack with other policies, of which `mixture` draws some by their serials.

        Groups are only ever appended, and keep their size until they are full. So most changes
        give arrays of the same shapes, and compile nothing.
        """
        entries, examples = sorted(entries, key=lambda e: e.serial), list(self._examples.value)
        members: dict[Hashable, list[Entry]] = {entry.architecture: [] for entry in examples}
        for entry in entries:
            if entry.architecture not in members:
                self.role.require_fit(entry.id, entry.policy)
                examples.append(entry)
            members.setdefault(entry.architecture, []).append(entry)
        self._registry.value.entries.update({entry.serial: entry for entry in entries})
        places = {
            entry.serial: (index, slot)
            for index, group in enumerate(members.values())
            for slot, entry in enumerate(group)
        }
        return self.replace(
            groups=tuple(self._group(index, group) for index, group in enumerate(members.values())),
            _members=HostOnly(list(members.values())),
            _examples=HostOnly(examples),
            **_tables(places, mixture or {}, doubled_until(len(self.serials), len(entries))),
        )

    @property
    def entries(self) -> list[Entry]:
        return list(self.group_indices)

    @property
    def group_indices(self) -> dict[Entry, int]:
        return {entry: index for index, group in enumerate(self._members.value) for entry in group}

    def name(self, serial: int) -> str | None:
        entry = self._registry.value.entries.get(serial)
        return None if entry is None else entry.id

    def failure(self, serial: int, subject: str, remedy: str) -> BaseException:
        """The error for a failed move of this policy. The message calls it `subject`."""
        cause = self._registry.value.errors.pop(serial, None)
        if cause is not None and not isinstance(cause, Exception):
            return cause  # such as Ctrl-C
        if self.name(serial) is None:
            return OpponentError(
                "A running game's opponent is not in this environment. Step the env that "
                "env.refreshed(state) returned last."
            )
        what = f"gave NaN or an action outside {self.role.action_space}"
        if cause is not None:
            what = f"raised {type(cause).__name__}: {cause}"
        error = OpponentError(f"{subject} {what}. {remedy}")
        error.__cause__ = cause
        return error

    def draw(self, bits: Array) -> Array:
        """The serial that 31 random bits choose from the mixture."""
        return self.candidates[count_below(self.thresholds, bits + 1)]

    def initial_hidden_state(self, serial: Array, agents: int) -> dict[int, PyTree]:
        """For a side of so many agents, by the index of each group that has a hidden state."""
        slot = self._place(serial)[1]
        states = {
            index: group.initial_hidden_state(slot) for index, group in enumerate(self.groups)
        }
        return {
            index: jax.tree.map(lambda leaf: jnp.stack([leaf] * agents), state)
            for index, state in states.items()
            if jax.tree.leaves(state)
        }

    def act(self, serial: Array, hidden: dict[int, PyTree], inputs: PolicyInput) -> PolicyOutput:
        """The actions of the policy `serial`. A group that no copy needs costs nothing."""
        group_index, slot = self._place(serial)
        idle = placeholder(self.role.action_space)
        actions = idle = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(inputs.due)), idle)
        hidden, failed = dict(hidden), inputs.due.any()
        for index, group in enumerate(self.groups):
            own = inputs._replace(due=inputs.due & (group_index == index))
            before = hidden.get(index, group.initial_hidden_state(slot))
            act = functools.partial(group.act, self.role, slot, serial, before, own)
            after, actions, failed = when(own.due.any(), act, PolicyOutput(before, actions, failed))
            if index in hidden:
                hidden[index] = after
        return PolicyOutput(hidden, select(inputs.due & ~failed, actions, idle), failed)

    def _place(self, serial: Array) -> tuple[Array, Array]:
        index = jnp.minimum(count_below(self.serials, serial), len(self.serials) - 1)
        group, slot = self.places[index]
        return jnp.where(self.serials[index] == serial, group, -1), slot

    def _group(self, index: int, members: list[Entry]) -> DeviceGroup | HostGroup:
        old = self.groups[index] if index < len(self.groups) else None
        if old is not None and members in ([], self._members.value[index]):
            return old
        slots = 0 if old is None else old.slots
        if members[0].on_host:
            return HostGroup(members, self._registry.value, slots)
        return DeviceGroup(members, slots)


def _tables(
    places: Mapping[int, tuple[int, int]], mixture: Mapping[int, float], rows: int
) -> dict[str, Array]:
    def padded(values: Iterable[object], filler: object) -> list[object]:
        values = list(values)
        return values + [filler] * (rows - len(values))

    serials = sorted(places)
    # Draws follow the mixture's order, which a reloaded pool keeps while its serials change.
    cumulative = np.cumsum(np.array(padded(mixture.values(), 0.0)))
    tables = {
        "serials": np.array(padded(serials, _NOBODY), np.int32),
        "places": np.array(padded(map(places.get, serials), (-1, 0)), np.int32),
        "candidates": np.array(padded(mixture, _NOBODY), np.int32),
        # In whole numbers, a probability of 0 is exactly never.
        "thresholds": np.round(cumulative / (cumulative[-1] or 1) * 2**31).astype(np.uint32),
    }
    return jax.device_put(tables)
