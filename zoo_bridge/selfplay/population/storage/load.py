"""Loading a pool. It takes no lock and writes nothing, so a read-only folder will do."""

import dataclasses
import functools
import os
from pathlib import Path

from zoo_bridge.core.errors import StorageError, unknown_id
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.selfplay.population.storage.manifest import (
    MANIFEST,
    Reference,
    StoredEntry,
    StoredPool,
    decode_manifest,
)
from zoo_bridge.selfplay.population.storage.policy_file import KINDS, PolicySource, decode_policy
from zoo_bridge.selfplay.population.storage.weights import read_weight_file, weight_path
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES
from zoo_bridge.storage.files import as_folder, read_limited

# By checksum, a weight file's bytes or the error in reading it.
_Files = dict[str, bytes | StorageError]

_ATTEMPTS = 200
# A spec reads its policies one by one, which must not parse the whole manifest for each.
_decode_once = functools.lru_cache(maxsize=1)(decode_manifest)


class DamagedPoolError(StorageError):
    """Some of a pool's policies cannot be loaded, and the rest can."""

    _REMEDY = "\nTo load the rest, pass skip_damaged=True."

    @property
    def report(self) -> str:
        """Which policies and why, for a caller that has another remedy."""
        return str(self).removesuffix(self._REMEDY)


def read_pool(
    folder: str | os.PathLike[str], policies: PolicySource = None, skip_damaged: bool = False
) -> StoredPool[Policy]:
    """The pool in `folder`, with its policies fitted to its spaces.

    Args:
        folder: What `write_pool` wrote.
        policies: A mapping or a function of the id. It is asked only for policies that have code
            of their own, and the stored weights are put into a copy of what it gives.
        skip_damaged: Leave out the policies whose files are damaged or missing, and list them
            as `lost`.
    """
    path = as_folder(folder)
    pool, files = _read_one_save(path, None)
    loaded, damaged, skipped = {}, [], {}
    for entry in pool.entries:
        try:
            loaded[entry.id] = _load_policy(path, pool, entry, files, policies)
        except StorageError as error:
            damaged.append(str(error))
            skipped[entry.uid] = isinstance(files.get(entry.policy.checksum or ""), StorageError)
    if damaged and not skip_damaged:
        heading = f"{len(damaged)} of the policies in {path} cannot be loaded:"
        raise DamagedPoolError("\n".join([heading, *damaged]) + DamagedPoolError._REMEDY)
    ids = (*pool.lost, *(entry.id for entry in pool.entries))
    lost = tuple(name for name in dict.fromkeys(ids) if name not in loaded)
    pool = pool.with_entries([entry for entry in pool.entries if entry.id in loaded])
    return dataclasses.replace(pool.with_policies([*loaded.values()]), lost=lost, skipped=skipped)


def read_policy(folder: str | os.PathLike[str], id: str, policies: PolicySource = None) -> Policy:
    """One policy of the pool in `folder`. No other's file is read."""
    path = as_folder(folder)
    pool, files = _read_one_save(path, id)
    for entry in pool.entries:
        if entry.id == id:
            return _load_policy(path, pool, entry, files, policies)
    raise unknown_id("stored policy", id, (entry.id for entry in pool.entries))


def read_manifest(folder: str | os.PathLike[str]) -> StoredPool[Reference]:
    """The pool in `folder`, with a reference in place of each policy."""
    path = as_folder(folder) / MANIFEST
    return decode_manifest(read_limited(path, MAX_DOCUMENT_BYTES), str(path))


def _read_one_save(folder: Path, only: str | None) -> tuple[StoredPool[Reference], _Files]:
    """A manifest and its weight files, or those of the id `only`, all from the same save."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        raise StorageError(f"{folder} is not the folder of a saved pool: it has no {MANIFEST}.")
    data = read_limited(path, MAX_DOCUMENT_BYTES)
    files: _Files = {}
    for _ in range(_ATTEMPTS):
        pool = (decode_manifest if only is None else _decode_once)(data, str(path))
        references = (entry.policy for entry in pool.entries if only in (None, entry.id))
        wanted = {reference.checksum for reference in references if reference.checksum}
        files = {checksum: files[checksum] for checksum in wanted & files.keys()}
        errors: _Files = {}
        for checksum in wanted - files.keys():
            try:
                files[checksum] = read_weight_file(folder, checksum)
            except StorageError as error:
                errors[checksum] = error
        # A save that ended meanwhile may have deleted the files that only the old manifest names.
        if not errors or data == (data := read_limited(path, MAX_DOCUMENT_BYTES)):
            return pool, files | errors
    raise StorageError(f"{folder} is being saved to faster than it can be read. Try again.")


def _load_policy(
    folder: Path,
    pool: StoredPool[Reference],
    entry: StoredEntry[Reference],
    files: _Files,
    policies: PolicySource,
) -> Policy:
    """The entry's policy, or a `StorageError` that concerns no other entry."""
    kind, checksum = entry.policy
    if kind not in KINDS:
        raise StorageError(f"{entry.id!r}: its kind {kind!r} is none of {[*KINDS]}.")
    if checksum is None:
        if kind != "random":
            raise StorageError(f"{entry.id!r}: a {kind!r} policy needs the 'sha256' of its file.")
        return RandomPolicy(pool.action_space)
    if isinstance(data := files[checksum], StorageError):
        raise StorageError(f"{entry.id!r}: {data}")
    try:
        policy = decode_policy(data, entry.id, policies, kind=kind)
    except StorageError as error:
        raise StorageError(f"{error} The file is {weight_path(folder, checksum)}.") from error
    return policy.fitted(pool.observation_space, pool.action_space)
