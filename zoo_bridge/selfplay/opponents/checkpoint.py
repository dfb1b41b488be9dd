"""An `OpponentWrapper`'s part of a saved state.

Running games name their opponents by serial number, and another process or pool numbers them
otherwise. So the state lists those opponents, and restoring it finds each by its uid.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.pools import Entry, decode_policy, encode_policy, needs_code
from zoo_bridge.runner.checkpoint import unpickle
from zoo_bridge.selfplay.opponents.policy_stack import PolicyStack
from zoo_bridge.selfplay.opponents.seating import Seating
from zoo_bridge.selfplay.opponents.sync import Pin, Pins, SyncedPool
from zoo_bridge.selfplay.opponents.turns import Episode


class SavedOpponent(TypedDict):
    """How to find an opponent again, or else to bring it back."""

    id: str
    uid: str
    group: int  # the key of its hidden states
    file: bytes | None  # as a pool stores it
    pickle: bytes | None  # of a policy that a file cannot restore


def save(
    seating: Seating, pools: Sequence[SyncedPool], pins: Pins, episodes: Episode
) -> dict[str, Any]:
    """The pins, and the opponents that they or the running `episodes` name."""
    named = np.concatenate([episodes.opponents, pins.serials])
    saved_pools = []
    for index, pool in enumerate(pools):
        serials, groups = seating.serials_from(index, named), pool.stack.group_indices.items()
        saved_pools.append(
            {e.serial: _saved(e, group) for e, group in groups if e.serial in serials}
        )
    return {
        "seating": _described(seating),
        "pools": saved_pools,
        "pins": {copy: tuple(pin) for copy, pin in pins.by_copy.value.items()},
        "pin_table": np.array(pins.table),
    }


def restore(
    saved: Mapping[str, Any],
    seating: Seating,
    pools: Sequence[SyncedPool],
    episodes: Episode,
    trust: bool,
) -> tuple[tuple[SyncedPool, ...], Pins, Episode]:
    """The pools with all saved opponents, and the pins and `episodes` in their numbering."""
    if saved["seating"] != _described(seating):
        raise IncompatibleError(
            f"The state was saved with the seating {saved['seating']}, but this "
            f"OpponentWrapper has {_described(seating)}. Build it as the saved one was."
        )
    found = [
        _entries_by_old_serial(pool, own, trust)
        for pool, own in zip(pools, saved["pools"], strict=True)
    ]
    pools = tuple(pool.including(own.values()) for pool, own in zip(pools, found, strict=True))
    serials, table, hidden_states = np.array(episodes.opponents), np.array(saved["pin_table"]), []
    for index, seat in enumerate(seating.seats):
        entries, groups = found[seat.pool], pools[seat.pool].stack.group_indices
        moves = {
            serial: (saved["pools"][seat.pool][serial]["group"], groups[entry])
            for serial, entry in entries.items()
        }
        hidden_states.append(_regrouped(episodes.hidden_states[index], serials[:, index], moves))
        _renumber(serials[:, index], entries)
        _renumber(table[:, 1 + index], entries)
    pins = Pins({copy: Pin(*pin) for copy, pin in saved["pins"].items()}, table)
    episodes = episodes._replace(opponents=serials, hidden_states=tuple(hidden_states))  # type: ignore[arg-type]
    stacks = [pools[seat.pool].stack for seat in seating.seats]
    return pools, pins.resolved(seating), with_all_hidden_states(episodes, seating, stacks)


def with_all_hidden_states(
    episodes: Episode, seating: Seating, stacks: Sequence[PolicyStack]
) -> Episode:
    """`episodes`, of any batch shape, with zeros for each kind of hidden state that they lack."""

    def completed(stack: PolicyStack, agents: int, kept: dict[int, PyTree]) -> dict[int, PyTree]:
        shapes = jax.eval_shape(lambda s: s.initial_hidden_state(jnp.int32(0), agents), stack)
        new = {group: shapes[group] for group in shapes.keys() - kept.keys()}
        batch = episodes.rotation.shape
        return kept | jax.tree.map(lambda leaf: jnp.zeros((*batch, *leaf.shape), leaf.dtype), new)

    sizes = map(seating.team_size, seating.seats)
    states = map(completed, stacks, sizes, episodes.hidden_states)
    return episodes._replace(hidden_states=tuple(states))


def _described(seating: Seating) -> dict[str, Any]:
    pools = [seat.pool for seat in seating.seats]
    return {"teams": list(seating.teams.items()), "learner": seating.learner, "pools": pools}


def _saved(entry: Entry, group: int) -> SavedOpponent:
    saved = SavedOpponent(id=entry.id, uid=entry.uid, group=group, file=None, pickle=None)
    if not needs_code(entry.policy):
        saved["file"] = encode_policy(entry.policy)
    else:
        # The user's own object can raise anything, which matters only if its pool loses it.
        with contextlib.suppress(Exception):
            saved["pickle"] = cloudpickle.dumps(entry.policy)
    return saved


def _entries_by_old_serial(
    synced: SyncedPool, saved: Mapping[int, SavedOpponent], trust: bool
) -> dict[int, Entry]:
    known = {entry.uid: entry for entry in (*synced.stack.entries, *synced.pool._drawable())}
    return {
        serial: known.get(one["uid"]) or _revived(synced, one, trust)
        for serial, one in saved.items()
    }


def _revived(synced: SyncedPool, saved: SavedOpponent, trust: bool) -> Entry:
    if saved["file"] is not None:
        policy = decode_policy(saved["file"], saved["id"])
    elif saved["pickle"] is not None:
        what = f"The state's opponent {saved['id']!r}, which this pool lacks,"
        policy = unpickle(saved["pickle"], what, trust)
    else:
        raise IncompatibleError(
            f"A saved game is running against {saved['id']!r}, which this pool does not hold and "
            "which could not be pickled. Use the pool as it was saved with the state."
        )
    policy = policy.fitted(synced.pool.observation_space, synced.pool.action_space)
    return Entry(saved["id"], policy, synced.pool._new_serial(), uid=saved["uid"])


def _renumber(serials: np.ndarray, entries: Mapping[int, Entry]) -> None:
    old = serials.copy()
    for serial, entry in entries.items():
        serials[old == serial] = entry.serial


def _regrouped(
    hidden: Mapping[int, PyTree], serials: np.ndarray, moves: Mapping[int, tuple[int, int]]
) -> dict[int, PyTree]:
    """One seat's hidden states, with each opponent's moved from its old group to its new one."""
    moved: dict[int, PyTree] = {}
    for serial in np.unique(serials).tolist():
        (old, new), rows = moves[serial], serials == serial
        if old not in hidden:
            continue
        if new not in moved:
            moved[new] = jax.tree.map(np.zeros_like, hidden[old])
        for whole, part in zip(*map(jax.tree.leaves, (moved[new], hidden[old])), strict=True):
            whole[rows] = part[rows]
    return moved
