"""Saving a pool: new weight files first, then the manifest in one move, then the tidying up."""

import contextlib
import dataclasses
import os
from pathlib import Path

from zoo_bridge.core.errors import StorageError
from zoo_bridge.core.files import as_folder, locked, write_atomically
from zoo_bridge.selfplay.store.kinds import describe_policy
from zoo_bridge.selfplay.store.manifest import MANIFEST, Reference, decode_manifest, encode_manifest
from zoo_bridge.selfplay.store.merging import check_same_pool, merge
from zoo_bridge.selfplay.store.reading import read_manifest
from zoo_bridge.selfplay.store.records import StoredEntry, StoredPool
from zoo_bridge.selfplay.store.weights import (
    WEIGHTS,
    Arrays,
    checksum_of,
    encode_weights,
    is_intact,
    remove_other_weights,
    weight_path,
)


def write_pool(folder: str | os.PathLike[str], stored: StoredPool, overwrite: bool = False) -> None:
    """Save `stored`, keeping what other processes have added to the same pool in `folder`.

    Whatever goes wrong, the folder holds the pool as it was before or as it is after. With
    `overwrite`, it holds exactly `stored` afterwards, whatever it held before.
    """
    path = as_folder(folder)
    with locked(path):
        found = None if overwrite else _read_existing(path)
        if found is not None:
            check_same_pool(stored, found, path)
        known = {} if found is None else {entry.uid: entry.policy for entry in found.entries}
        created: list[Path] = []
        try:
            entries = [
                dataclasses.replace(entry, policy=_write_policy(path, entry, known, created))
                for entry in stored.entries
            ]
            pool = dataclasses.replace(stored, entries=entries)
            pool = (
                dataclasses.replace(pool, removed=()) if found is None else merge(pool, found, path)
            )
            manifest = encode_manifest(pool)
            decode_manifest(manifest, "The manifest to be saved")  # write nothing unreadable
            write_atomically(path / MANIFEST, manifest)
        except BaseException:
            _remove_unless_listed(path, created)
            raise
        remove_other_weights(path, {entry.policy.checksum for entry in pool.entries})


def _read_existing(folder: Path) -> StoredPool | None:
    if not os.path.lexists(folder / MANIFEST):
        return None
    try:
        return read_manifest(folder)
    except StorageError as error:
        raise StorageError(
            f"{error} Nothing was saved: mend it, save to another folder, or pass overwrite=True."
        ) from error


def _write_policy(
    folder: Path, entry: StoredEntry, known: dict[str, Reference], created: list[Path]
) -> Reference:
    reference = known.get(entry.uid)
    if reference is not None and reference.checksum and is_intact(folder, reference.checksum):
        return reference
    arrays: Arrays = {}
    description = describe_policy(entry.policy, arrays)
    if not arrays and description.keys() == {"kind"}:
        return Reference(description["kind"], None)
    data = encode_weights(description, arrays)
    checksum = checksum_of(data)
    if not is_intact(folder, checksum):
        (folder / WEIGHTS).mkdir(exist_ok=True)
        created.append(weight_path(folder, checksum))
        write_atomically(created[-1], data)
    return Reference(description["kind"], checksum)


def _remove_unless_listed(folder: Path, created: list[Path]) -> None:
    """Give back the space of a failed save. An interrupt may have come after the manifest moved."""
    with contextlib.suppress(OSError, StorageError):
        found = _read_existing(folder)
        listed = set() if found is None else {entry.policy.checksum for entry in found.entries}
        for path in created:
            if path.stem not in listed:
                path.unlink(missing_ok=True)
