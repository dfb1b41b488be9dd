"""Saving a pool: new weight files first, then the manifest in one move, then the tidying up.

A weight file may be the only copy of a policy. So a save deletes only those that it has named in
a journal: the ones that it wrote itself, and the ones that it took out of the manifest.
"""

import contextlib
import dataclasses
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from zoo_bridge.core.errors import StorageError
from zoo_bridge.policies import Policy
from zoo_bridge.selfplay.population.storage.load import read_manifest
from zoo_bridge.selfplay.population.storage.manifest import (
    MANIFEST,
    Reference,
    StoredEntry,
    StoredPool,
    decode_manifest,
    encode_manifest,
)
from zoo_bridge.selfplay.population.storage.policy_file import encode_policy, kind_of
from zoo_bridge.selfplay.population.storage.weights import (
    WEIGHTS,
    checksum_of,
    is_intact,
    stored_checksums,
    weight_path,
)
from zoo_bridge.storage.files import as_folder, locked, remove_partial_files, write_atomically

_JOURNAL = ".journal"
# A process that has missed more removals than this brings the oldest ones back.
_REMOVALS_KEPT = 10_000
_REMEDY = "Load that pool and add to it, save to another folder, or pass overwrite=True."


def write_pool(
    folder: str | os.PathLike[str], stored: StoredPool[Policy], overwrite: bool = False
) -> None:
    """Save `stored`, keeping what other processes have added to the same pool in `folder`.

    Whatever goes wrong, the folder holds the pool as it was before or as it is after. With
    `overwrite`, it holds exactly `stored` afterwards, whatever it held before.
    """
    path = as_folder(folder)
    with locked(path):
        found = None if overwrite else _read_existing(path)
        if found is None:
            (path / _JOURNAL).unlink(missing_ok=True)  # it may name what a lost manifest listed
            before = stored_checksums(path)
        else:
            _require_same_pool(stored, found, path)
            found = found.with_entries([e for e in found.entries if not _is_lost(path, e, stored)])
            before = _checksums(found)
        known = {} if found is None else {entry.uid: entry.policy for entry in found.entries}
        try:
            pool = stored.with_policies([_write_policy(path, e, known) for e in stored.entries])
            if found is None:
                pool = dataclasses.replace(pool, removed=())
            else:
                pool = _merge(pool, found, path)
            manifest = encode_manifest(pool)
            decode_manifest(manifest, "The manifest to be saved")  # write nothing unreadable
            unlisted = before - _checksums(pool)
            if found is not None:
                _add_to_journal(path, unlisted)
            write_atomically(path / MANIFEST, manifest)
        except BaseException:
            # An interrupt may have come after the manifest moved.
            with contextlib.suppress(StorageError):
                _delete_unlisted(path, _read_existing(path))
            raise
        _delete_unlisted(path, pool, also=unlisted if overwrite else ())
    if unlisted and found is None and not overwrite:
        warnings.warn(
            f"{path} had no {MANIFEST}, but {len(unlisted)} weight files that this pool does not "
            f"use. They stay in {path / WEIGHTS}.",
            stacklevel=3,
        )


def _require_same_pool(
    ours: StoredPool[Policy], theirs: StoredPool[Reference], folder: Path
) -> None:
    """Refuse a folder that holds some other pool."""
    for name in ("identifier", "game", "side", "observation_space", "action_space", "recipe"):
        mine, found = getattr(ours, name), getattr(theirs, name)
        if mine != found and not (name in ("game", "recipe") and None in (mine, found)):
            raise StorageError(
                f"{folder} holds a different pool: its {name} is {found}, not {mine}. {_REMEDY}"
            )


def _merge(
    ours: StoredPool[Reference], theirs: StoredPool[Reference], folder: Path
) -> StoredPool[Reference]:
    """Every entry that neither side removed. In all else, the side that saves last is right."""
    we_removed, they_removed = set(ours.removed), set(theirs.removed)
    kept = {entry.id: entry for entry in ours.entries if entry.uid not in they_removed}
    id_by_uid = {entry.uid: entry.id for entry in kept.values()}
    dropped = []
    # The entries that only they have, by the id of ours that they follow.
    added: dict[str | None, list[StoredEntry[Reference]]] = defaultdict(list)
    previous = None
    for entry in theirs.entries:
        if entry.uid in id_by_uid:
            previous = id_by_uid[entry.uid]
        elif entry.uid in we_removed:
            dropped.append(entry.uid)
        elif entry.id not in kept:
            added[previous].append(entry)
        elif entry.policy == kept[entry.id].policy:
            previous = entry.id
        else:
            raise StorageError(
                f"{folder} holds other weights under the id {entry.id!r}, which another run or "
                f"process saved. Give each process ids of its own. Or else: {_REMEDY}"
            )
    entries = added[None] + [entry for own in kept.values() for entry in (own, *added[own.id])]
    return dataclasses.replace(
        ours.with_entries(entries),
        game=ours.game or theirs.game,
        recipe=ours.recipe or theirs.recipe,
        removed=(*theirs.removed, *dropped)[-_REMOVALS_KEPT:],
        attachments={**theirs.attachments, **ours.attachments},
    )


def _checksums(pool: StoredPool[Reference] | None) -> set[str]:
    entries = () if pool is None else pool.entries
    return {entry.policy.checksum for entry in entries if entry.policy.checksum}


def _is_lost(folder: Path, entry: StoredEntry[Reference], ours: StoredPool[Policy]) -> bool:
    """Whether `ours` was loaded without this entry, and nobody has mended its file since."""
    if entry.uid not in ours.skipped:
        return False
    checksum = entry.policy.checksum
    return not (ours.skipped[entry.uid] and checksum and is_intact(folder, checksum))


def _read_existing(folder: Path) -> StoredPool[Reference] | None:
    if not os.path.lexists(folder / MANIFEST):
        return None
    try:
        return read_manifest(folder)
    except StorageError as error:
        raise StorageError(
            f"{error} Nothing was saved: repair it, save to another folder, or pass overwrite=True."
        ) from error


def _write_policy(
    folder: Path, entry: StoredEntry[Policy], known: dict[str, Reference]
) -> Reference:
    reference = known.get(entry.uid)
    if reference is not None and reference.checksum and is_intact(folder, reference.checksum):
        return reference
    if (kind := kind_of(entry.policy)) == "random":
        return Reference(kind, None)
    data = encode_policy(entry.policy)
    checksum = checksum_of(data)
    if not is_intact(folder, checksum):
        (folder / WEIGHTS).mkdir(exist_ok=True)
        _add_to_journal(folder, [checksum])
        write_atomically(weight_path(folder, checksum), data)
    return Reference(kind, checksum)


def _add_to_journal(folder: Path, checksums: Iterable[str]) -> None:
    with open(folder / _JOURNAL, "a") as journal:
        journal.writelines(f"\n{checksum}" for checksum in checksums)


def _delete_unlisted(
    folder: Path, listed: StoredPool[Reference] | None, also: Iterable[str] = ()
) -> None:
    """Delete what the journal names and the manifest does not. Files that stay do no harm."""
    remove_partial_files(folder / WEIGHTS)
    with contextlib.suppress(OSError):
        journal = folder / _JOURNAL
        named = journal.read_text(errors="replace").split() if journal.exists() else []
        for checksum in ({*named, *also} & stored_checksums(folder)) - _checksums(listed):
            weight_path(folder, checksum).unlink()
        journal.unlink(missing_ok=True)
