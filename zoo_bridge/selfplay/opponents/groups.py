"""The policies of one architecture: stacked on the device, or called back on the host."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core import PyTree
from zoo_bridge.core.batching import select
from zoo_bridge.core.node import Node, is_key
from zoo_bridge.core.spaces import bounds, device_dtype, map_space, placeholder
from zoo_bridge.policies import HostPolicy, NetworkPolicy, Policy, StateObservation
from zoo_bridge.pools import Entry
from zoo_bridge.pools.teams import Role
from zoo_bridge.selfplay.opponents.dispatch import dispatch, take

# A group starts with room for this much, so that a growing pool seldom compiles again.
_FIRST_BYTES = 2**24
_FIRST_SLOTS = 64


class PolicyInput(NamedTuple):
    """What a side's policy decides on. Every leaf has a leading axis of the side's agents."""

    observation: PyTree
    mask: Array | None
    key: Array
    due: Array  # the agent is to move
    state: PyTree  # the game's
    agent: Array  # its index in the game

    def observation_for(self, reads_state: bool) -> PyTree:
        if not reads_state:
            return self.observation
        return StateObservation(self.observation, self.state, self.agent)


class PolicyOutput(NamedTuple):
    hidden_state: PyTree
    action: PyTree
    failed: Array  # a decision that was due is NaN, outside its space, or raised


def doubled_until(start: int, needed: int) -> int:
    return start if start >= needed else doubled_until(2 * start, needed)


def _checked(
    role: Role, hidden: PyTree, actions: PyTree, failed: Array, due: Array
) -> PolicyOutput:
    def impossible(space: Space, values: Array) -> Array:
        wrong = ~jnp.isfinite(values)
        if device_dtype(space).kind != "f":
            low, high = bounds(space)
            wrong |= (values < low) | (values > high) | (values != jnp.floor(values))
        return wrong.reshape(len(due), -1).any(axis=1)

    actions = jax.vmap(role.shaped)(actions)
    for wrong in jax.tree.leaves(map_space(impossible, role.action_space, actions)):
        failed |= wrong
    return PolicyOutput(hidden, role.typed(actions), (failed & due).any())


class DeviceGroup(Node):
    """Policies that differ in their weights only, stacked on a leading axis of slots."""

    data_fields = ("stack",)

    def __init__(self, entries: Sequence[Entry], least_slots: int = 0) -> None:
        model = entries[0]
        size = sum(leaf.nbytes for leaf in model.weights)
        first = min(_FIRST_SLOTS, doubled_until(1, _FIRST_BYTES // max(2 * size, 1) + 1))
        slots = doubled_until(max(first, least_slots), len(entries))
        stacks = [np.zeros((slots, *leaf.shape), leaf.dtype) for leaf in model.weights]
        for slot, entry in enumerate(entries):
            for stack, leaf in zip(stacks, entry.weights, strict=True):
                stack[slot] = leaf
        self.stack: Policy = jax.tree.unflatten(
            jax.tree.structure(model.policy), jax.device_put(stacks)
        )

    @property
    def slots(self) -> int:
        return max((len(leaf) for leaf in jax.tree.leaves(self.stack)), default=0)

    def initial_hidden_state(self, slot: Array) -> PyTree:
        return take(self.stack, slot).initial_memory()

    def act(
        self, role: Role, slot: Array, serial: Array, hidden: PyTree, inputs: PolicyInput
    ) -> PolicyOutput:
        observation = inputs.observation_for(self.stack.reads_state)
        mask, key, due = inputs.mask, inputs.key, inputs.due

        def run(method: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
            def for_each_agent(policy: Policy, inputs: PyTree) -> PyTree:
                return jax.vmap(lambda *one: method(policy, *one))(*inputs)

            if not self.slots:  # no weights, so all are the same policy
                return for_each_agent(self.stack, inputs)
            return dispatch(for_each_agent, self.stack, slot, due.any(), inputs)

        failed = jnp.zeros_like(due)
        if isinstance(self.stack, NetworkPolicy):
            updated, outputs = run(type(self.stack).forward, hidden, observation)
            actions = jax.vmap(self.stack.choose)(outputs, mask, key)
            for leaf in jax.tree.leaves(outputs):
                failed |= jnp.isnan(leaf).reshape(len(due), -1).any(axis=1)
        else:
            updated, actions = run(type(self.stack).step, hidden, observation, mask, key)
        updated = jax.tree.map(lambda new, old: new.astype(old.dtype), updated, hidden)
        return _checked(role, select(due, updated, hidden), actions, failed, due)


class EntryRegistry:
    """The entries that running games may still name, and what they raised, by serial number."""

    def __init__(self) -> None:
        self.entries: weakref.WeakValueDictionary[int, Entry] = weakref.WeakValueDictionary()
        self.errors: dict[int, BaseException] = {}

    def __getstate__(self) -> dict[str, dict[int, Entry]]:
        return {"entries": dict(self.entries)}

    def __setstate__(self, state: dict[str, dict[int, Entry]]) -> None:
        self.entries = weakref.WeakValueDictionary(state["entries"])
        self.errors = {}


class HostGroup(Node):
    """Policies that play in Python: one callback a move, and in it one call for each policy."""

    data_fields = ("hidden_states",)

    def __init__(
        self, entries: Sequence[Entry], registry: EntryRegistry, least_slots: int = 0
    ) -> None:
        slots = doubled_until(max(_FIRST_SLOTS, least_slots), len(entries))
        hidden_states = [entry.policy.initial_memory() for entry in entries]
        hidden_states += hidden_states[:1] * (slots - len(entries))
        self.hidden_states = jax.device_put(
            jax.tree.map(lambda *leaves: np.stack(leaves), *hidden_states)
        )
        self.registry, self.reads_state = registry, entries[0].policy.reads_state

    @property
    def slots(self) -> int:
        return max((len(leaf) for leaf in jax.tree.leaves(self.hidden_states)), default=0)

    def initial_hidden_state(self, slot: Array) -> PyTree:
        return take(self.hidden_states, slot)

    def act(
        self, role: Role, slot: Array, serial: Array, hidden: PyTree, inputs: PolicyInput
    ) -> PolicyOutput:
        observation = jax.tree.map(
            lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf,
            inputs.observation_for(self.reads_state),
        )
        mask, key, due = inputs.mask, inputs.key, inputs.due
        idle = jax.tree.map(
            lambda leaf: jnp.stack([leaf] * len(due)), placeholder(role.action_space)
        )
        seeds = jax.vmap(lambda one: jax.random.bits(one, (), jnp.uint32))(key)
        asked = jnp.where(due, serial, -1)
        updated, actions, failed = jax.pure_callback(
            self._decide,
            (hidden, idle, due),
            asked,
            (hidden, idle),
            (observation, mask, seeds),
            vmap_method="broadcast_all",
        )
        return _checked(role, updated, actions, failed, due)

    def _decide(self, asked: np.ndarray, results: PyTree, inputs: PyTree) -> PyTree:
        asked, (hidden, actions), inputs = jax.tree.map(np.array, (asked, results, inputs))
        failed = np.zeros(asked.shape, bool)
        for serial in np.unique(asked[asked >= 0]).tolist():
            rows = asked == serial
            try:
                policy = cast(HostPolicy, self.registry.entries[serial].policy)
                given = jax.tree.map(lambda leaf, rows=rows: leaf[rows], (hidden, *inputs))
                jax.tree.map(
                    lambda whole, part, rows=rows: whole.__setitem__(rows, part),
                    (hidden, actions),
                    policy.decide(*given),
                )
            except BaseException as error:  # raised after the call, since XLA would garble it
                self.registry.errors[serial] = error
                failed |= rows
        return hidden, actions, failed
