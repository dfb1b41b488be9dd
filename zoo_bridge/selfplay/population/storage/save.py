"""Saving a pool: new weight files first, then the manifest in one move, then the tidying up.

A weight file may be the only copy of a policy. So a save deletes only those that it has named in
a journal, and that still match their checksums: the ones that it wrote itself, and the ones that
it took out of the manifest.
"""

import contextlib
import dataclasses
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from zoo_bridge.core.errors import StorageError
from zoo_bridge.policies import Policy
from zoo_bridge.selfplay.population.storage.manifest import (
    FORMAT_NAME,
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
    delete_weight_file,
    is_intact,
    weight_path,
)
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES
from zoo_bridge.storage.files import (
    as_folder,
    locked,
    read_limited,
    remove_partial_files,
    write_atomically,
)

_JOURNAL = ".zoo_bridge_journal"
_OTHER_KINDS = ("run.json", "seeds.json", "league.json")
# A process that has missed more removals than this brings the oldest ones back.
_REMOVALS_KEPT = 10_000
_REMEDY = "Load that pool and add to it, save to another folder, or pass overwrite=True."


def write_pool(
    folder: str | os.PathLike[str], stored: StoredPool[Policy], overwrite: bool = False
) -> None:
    """Save `stored`, keeping what other processes have added to the same pool in `folder`.

    Whatever goes wrong, the folder holds the pool as it was before or as it is after. With
    `overwrite`, it holds exactly `stored` afterwards, whatever pool it held before.
    """
    path = as_folder(folder)
    if others := [name for name in _OTHER_KINDS if os.path.lexists(path / name)]:
        raise StorageError(
            f"{path} has a {others[0]}, and a folder holds one kind of thing. Save the pool to "
            "another folder."
        )
    with locked(path):
        _require_no_links(path)
        earlier = _read_existing(path, overwrite)
        found = None if overwrite else earlier
        if earlier is None:
            (path / _JOURNAL).unlink(missing_ok=True)  # it may name what a lost manifest listed
        if found is not None:
            _require_same_pool(stored, found, path)
            earlier = found = found.with_entries(
                [entry for entry in found.entries if not _is_lost(path, entry, stored)]
            )
        known = {} if found is None else {entry.uid: entry.policy for entry in found.entries}
        try:
            pool = stored.with_policies([_write_policy(path, e, known) for e in stored.entries])
            if found is None:
                pool = dataclasses.replace(pool, removed=())
            else:
                pool = _merge(pool, found, path)
            manifest = encode_manifest(pool)
            decode_manifest(manifest, "The manifest to be saved")  # write nothing unreadable
            _add_to_journal(path, _checksums(earlier) - _checksums(pool))
            write_atomically(path / MANIFEST, manifest)
        except BaseException:
            # An interrupt may have come after the manifest moved.
            with contextlib.suppress(StorageError):
                _delete_unlisted(path, _read_existing(path))
            raise
        _delete_unlisted(path, pool)


def delete_pool(folder: Path) -> None:
    """Delete a pool's manifest and the unchanged weight files that it lists, and nothing else."""
    if folder.is_symlink() or not folder.is_dir():
        return
    with locked(folder):
        _require_no_links(folder)
        _add_to_journal(folder, _checksums(_read_existing(folder, overwrite=True)))
        (folder / MANIFEST).unlink(missing_ok=True)
        _delete_unlisted(folder, None)
    (folder / ".lock").unlink(missing_ok=True)
    for path in (folder / WEIGHTS, folder):
        with contextlib.suppress(OSError):  # it holds files of the user's
            path.rmdir()


def _require_no_links(folder: Path) -> None:
    for path in (folder / MANIFEST, folder / WEIGHTS, folder / _JOURNAL):
        if path.is_symlink():
            raise StorageError(
                f"{path} is a link, and saving would change what it points to. Put a copy in its "
                "place, or save to another folder."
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
    present = {entry.id for entry in entries}
    return dataclasses.replace(
        ours.with_entries(entries),
        lost=[name for name in dict.fromkeys((*theirs.lost, *ours.lost)) if name not in present],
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


def _read_existing(folder: Path, overwrite: bool = False) -> StoredPool[Reference] | None:
    """None without a manifest, and with `overwrite` also for a damaged one that is a pool's."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return None
    data = read_limited(path, MAX_DOCUMENT_BYTES)
    try:
        return decode_manifest(data, str(path))
    except StorageError as error:
        text = data.replace(b"\0", b"")  # an editor may have saved it as UTF-16
        ours = FORMAT_NAME.encode() in text or not text.strip()
        if ours and overwrite:
            return None
        remedy = "repair it, pass overwrite=True," if ours else "move that file away,"
        raise StorageError(
            f"{error} Nothing was saved: {remedy} or save to another folder."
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
        if os.path.lexists(path := weight_path(folder, checksum)):
            path.rename(path.with_suffix(f".{secrets.token_hex(4)}.damaged"))
        _add_to_journal(folder, [checksum])
        write_atomically(path, data)
    return Reference(kind, checksum)


def _add_to_journal(folder: Path, checksums: Iterable[str]) -> None:
    with open(folder / _JOURNAL, "a") as journal:
        journal.writelines(f"\n{checksum}" for checksum in checksums)


def _delete_unlisted(folder: Path, listed: StoredPool[Reference] | None) -> None:
    """Delete what the journal names and the manifest does not. Files that stay do no harm."""
    remove_partial_files(folder / WEIGHTS)
    with contextlib.suppress(OSError):
        journal = folder / _JOURNAL
        named = journal.read_text(errors="replace") if journal.exists() else ""
        for checksum in set(re.findall("[0-9a-f]{64}", named)) - _checksums(listed):
            delete_weight_file(folder, checksum)
        journal.unlink(missing_ok=True)
