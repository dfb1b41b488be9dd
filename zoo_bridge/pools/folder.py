"""A pool's folder: its manifest, and weight files that are named by their SHA-256.

Loading takes no lock and writes nothing, so a read-only folder will do. Saving writes the new
weight files, replaces the manifest in one move, and then tidies up. A weight file may be the only
copy of a policy, so a save deletes only those that it has named in a journal, and that still match
their checksums: the ones that it wrote itself, and the ones that it took out of the manifest.
"""

import contextlib
import functools
import hashlib
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from zoo_bridge.core.errors import StorageError, unknown_id
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.pools.manifest import FORMAT_NAME, MANIFEST, Manifest, StoredPolicy
from zoo_bridge.pools.policy_file import KINDS, PolicySource, decode_policy, encode_policy
from zoo_bridge.storage.arrays import MAX_ARRAY_FILE_BYTES
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES
from zoo_bridge.storage.files import (
    as_folder,
    locked,
    read_limited,
    remove_partial_files,
    require_no_link,
    write_atomically,
)

Folder = str | os.PathLike[str]
# By checksum, a weight file's bytes or the error in reading it.
_Files = dict[str, bytes | StorageError]

_WEIGHTS, _JOURNAL = "weights", ".zoo_bridge_journal"
_OTHER_KINDS = ("run.json", "seeds.json", "league.json")
_READ_ATTEMPTS = 200
# A process that has missed more removals than this brings the oldest ones back.
_REMOVALS_KEPT = 10_000
_REMEDY = "Load that pool and add to it, save to another folder, or pass overwrite=True."
# Reading policies one by one must not parse the whole manifest for each.
_decode_once = functools.lru_cache(maxsize=1)(Manifest.decode)


class PoolContents(NamedTuple):
    """A pool as it is read and written.

    Attributes:
        manifest: A save fills in the checksums.
        policies: By id, those that the manifest lists.
        skipped: By uid, the policies that could not be loaded, and whether their file was damaged.
            A save takes them out of the folder's manifest and leaves their files.
    """

    manifest: Manifest
    policies: Mapping[str, Policy] = {}
    skipped: Mapping[str, bool] = {}


class DamagedPoolError(StorageError):
    """Some of a pool's policies cannot be loaded, and the rest can."""

    _REMEDY = "\nTo load the rest, pass skip_damaged=True."

    @property
    def report(self) -> str:
        """Which policies and why, for a caller that has another remedy."""
        return str(self).removesuffix(self._REMEDY)


def read_manifest(folder: Folder) -> Manifest:
    """What the folder says about its pool. No weights are read."""
    path = as_folder(folder) / MANIFEST
    return Manifest.decode(read_limited(path, MAX_DOCUMENT_BYTES), str(path))


def is_whole_pool(folder: Path, *needed: str) -> bool:
    """Whether it has a manifest with those ids, and every weight file that this lists."""
    try:
        manifest = read_manifest(folder)
    except StorageError:
        return False
    listed = set(needed) <= set(manifest.mixture.ids)
    return listed and all(_is_intact(folder, checksum) for checksum in _checksums(manifest))


def read_pool(
    folder: Folder, policies: PolicySource = None, skip_damaged: bool = False
) -> PoolContents:
    """The pool in `folder`, with its policies fitted to its spaces, as `Population.load` says."""
    path = as_folder(folder)
    manifest, files = _read_one_save(path, None)
    loaded, errors, skipped = {}, [], {}
    for stored in manifest.policies:
        try:
            loaded[stored.id] = _load_policy(path, manifest, stored, files, policies)
        except StorageError as error:
            errors.append(str(error))
            skipped[stored.uid] = isinstance(files.get(stored.sha256 or ""), StorageError)
    if errors and not skip_damaged:
        heading = f"{len(errors)} of the policies in {path} cannot be loaded:"
        raise DamagedPoolError("\n".join([heading, *errors]) + DamagedPoolError._REMEDY)
    ids = dict.fromkeys((*manifest.lost, *manifest.mixture.ids))
    lost = [policy_id for policy_id in ids if policy_id not in loaded]
    kept = (stored for stored in manifest.policies if stored.id in loaded)
    return PoolContents(manifest.with_policies(kept, lost=lost), loaded, skipped)


def read_policy(folder: Folder, policy_id: str, policies: PolicySource = None) -> Policy:
    """One policy of the pool in `folder`. No other's file is read."""
    path = as_folder(folder)
    manifest, files = _read_one_save(path, policy_id)
    for stored in manifest.policies:
        if stored.id == policy_id:
            return _load_policy(path, manifest, stored, files, policies)
    raise unknown_id("stored policy", policy_id, manifest.mixture.ids)


def _read_one_save(folder: Path, only: str | None) -> tuple[Manifest, _Files]:
    """A manifest and its weight files, or that of the id `only`, all from the same save."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        raise StorageError(f"{folder} is not the folder of a saved pool: it has no {MANIFEST}.")
    data = read_limited(path, MAX_DOCUMENT_BYTES)
    files: _Files = {}
    for _ in range(_READ_ATTEMPTS):
        manifest = (Manifest.decode if only is None else _decode_once)(data, str(path))
        wanted = {one.sha256 for one in manifest.policies if one.sha256 and only in (None, one.id)}
        files = {checksum: files[checksum] for checksum in wanted & files.keys()}
        errors: _Files = {}
        for checksum in wanted - files.keys():
            try:
                files[checksum] = read_weight_file(folder, checksum)
            except StorageError as error:
                errors[checksum] = error
        # A save that ended meanwhile may have deleted the files that only the old manifest names.
        if not errors or data == (data := read_limited(path, MAX_DOCUMENT_BYTES)):
            return manifest, files | errors
    raise StorageError(f"{folder} is being saved to faster than it can be read. Try again.")


def _load_policy(
    folder: Path, manifest: Manifest, stored: StoredPolicy, files: _Files, policies: PolicySource
) -> Policy:
    """The policy, or a `StorageError` that concerns no other."""
    kind, checksum = stored.kind, stored.sha256
    if kind not in KINDS:
        raise StorageError(f"{stored.id!r}: its kind {kind!r} is none of {[*KINDS]}.")
    if checksum is None:
        if kind != "random":
            raise StorageError(f"{stored.id!r}: a {kind!r} policy needs the 'sha256' of its file.")
        return RandomPolicy(manifest.action_space)
    if isinstance(data := files[checksum], StorageError):
        raise StorageError(f"{stored.id!r}: {data}")
    try:
        policy = decode_policy(data, stored.id, policies, kind=kind)
    except StorageError as error:
        raise StorageError(f"{error} The file is {_weight_path(folder, checksum)}.") from error
    return policy.fitted(manifest.observation_space, manifest.action_space)


def write_pool(folder: Folder, pool: PoolContents, overwrite: bool = False) -> None:
    """Save a pool, keeping what other processes have added to the same pool in `folder`.

    Whatever goes wrong, the folder holds the pool as it was before or as it is after. With
    `overwrite`, it holds exactly this pool afterwards, whichever it held before.
    """
    path = as_folder(folder)
    if others := [name for name in _OTHER_KINDS if os.path.lexists(path / name)]:
        raise StorageError(
            f"{path} has a {others[0]}, and a folder holds one kind of thing. Save the pool to "
            "another folder."
        )
    with locked(path):
        for name in (MANIFEST, _WEIGHTS, _JOURNAL):
            require_no_link(path / name)
        earlier = _read_existing(path, overwrite)
        theirs = None if overwrite else earlier
        if earlier is None:
            (path / _JOURNAL).unlink(missing_ok=True)  # it may name what a lost manifest listed
        if theirs is not None:
            _require_same_pool(pool.manifest, theirs, path)
            kept = (one for one in theirs.policies if not _is_still_lost(path, one, pool.skipped))
            earlier = theirs = theirs.with_policies(kept)
        known = {one.uid: one.sha256 for one in theirs.policies} if theirs else {}
        try:
            ours = pool.manifest.with_policies(
                _write_policy(path, one, pool.policies[one.id], known.get(one.uid))
                for one in pool.manifest.policies
            )
            ours = _merge(ours, theirs, path) if theirs else ours.model_copy(update={"removed": []})
            data = ours.encode()
            Manifest.decode(data, "The manifest to be saved")  # write nothing unreadable
            _add_to_journal(path, _checksums(earlier) - _checksums(ours))
            write_atomically(path / MANIFEST, data)
        except BaseException:
            # An interrupt may have come after the manifest moved.
            with contextlib.suppress(StorageError):
                _delete_unlisted(path, _read_existing(path))
            raise
        _delete_unlisted(path, ours)


def _require_same_pool(ours: Manifest, theirs: Manifest, folder: Path) -> None:
    for name in ("identifier", "game", "side", "observation_space", "action_space", "recipe"):
        mine, found = getattr(ours, name), getattr(theirs, name)
        if mine != found and not (name in ("game", "recipe") and None in (mine, found)):
            raise StorageError(
                f"{folder} holds a different pool: its {name} is {found}, not {mine}. {_REMEDY}"
            )


def _read_existing(folder: Path, overwrite: bool = False) -> Manifest | None:
    """None without a manifest, and with `overwrite` also for a damaged one that is a pool's."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        return None
    data = read_limited(path, MAX_DOCUMENT_BYTES)
    try:
        return Manifest.decode(data, str(path))
    except StorageError as error:
        text = data.replace(b"\0", b"")  # an editor may have saved it as UTF-16
        ours = FORMAT_NAME.encode() in text or not text.strip()
        if ours and overwrite:
            return None
        remedy = "repair it, pass overwrite=True," if ours else "move that file away,"
        raise StorageError(
            f"{error} Nothing was saved: {remedy} or save to another folder."
        ) from error


def _is_still_lost(folder: Path, stored: StoredPolicy, skipped: Mapping[str, bool]) -> bool:
    """Whether it was skipped in loading, and nobody has mended its file since."""
    if stored.uid not in skipped:
        return False
    return not (skipped[stored.uid] and stored.sha256 and _is_intact(folder, stored.sha256))


def _merge(ours: Manifest, theirs: Manifest, folder: Path) -> Manifest:
    """Every policy that neither side removed. In all else, the side that saves last is right."""
    we_removed, they_removed = set(ours.removed), set(theirs.removed)
    kept = {one.id: one for one in ours.policies if one.uid not in they_removed}
    id_by_uid = {one.uid: one.id for one in kept.values()}
    dropped = []
    # The policies that only they have, by the id of ours that they follow.
    added: dict[str | None, list[StoredPolicy]] = defaultdict(list)
    previous = None
    for one in theirs.policies:
        if one.uid in id_by_uid:
            previous = id_by_uid[one.uid]
        elif one.uid in we_removed:
            dropped.append(one.uid)
        elif one.id not in kept:
            added[previous].append(one)
        elif (one.kind, one.sha256) == (kept[one.id].kind, kept[one.id].sha256):
            previous = one.id
        else:
            raise StorageError(
                f"{folder} holds other weights under the id {one.id!r}, which another run or "
                f"process saved. Give each process ids of its own. Or else: {_REMEDY}"
            )
    policies = added[None] + [one for own in kept.values() for one in (own, *added[own.id])]
    present = {one.id for one in policies}
    return ours.with_policies(
        policies,
        lost=[lost for lost in dict.fromkeys((*theirs.lost, *ours.lost)) if lost not in present],
        game=ours.game or theirs.game,
        recipe=ours.recipe or theirs.recipe,
        removed=[*theirs.removed, *dropped][-_REMOVALS_KEPT:],
        attachments={**theirs.attachments, **ours.attachments},
    )


def _write_policy(
    folder: Path, stored: StoredPolicy, policy: Policy, checksum: str | None
) -> StoredPolicy:
    """With the checksum of its file, which is written unless the given one's is intact."""
    if stored.kind != "random" and not (checksum and _is_intact(folder, checksum)):
        data = encode_policy(policy)
        checksum = hashlib.sha256(data).hexdigest()
        if not _is_intact(folder, checksum):
            (folder / _WEIGHTS).mkdir(exist_ok=True)
            if os.path.lexists(path := _weight_path(folder, checksum)):
                path.rename(path.with_suffix(f".{secrets.token_hex(4)}.damaged"))
            _add_to_journal(folder, [checksum])
            write_atomically(path, data)
    return stored.model_copy(update={"sha256": checksum})


def _checksums(manifest: Manifest | None) -> set[str]:
    return {one.sha256 for one in manifest.policies if one.sha256} if manifest else set()


def _add_to_journal(folder: Path, checksums: Iterable[str]) -> None:
    with open(folder / _JOURNAL, "a") as journal:
        journal.writelines(f"\n{checksum}" for checksum in checksums)


def _delete_unlisted(folder: Path, listed: Manifest | None) -> None:
    """Delete what the journal names and the manifest does not. Files that stay do no harm."""
    remove_partial_files(folder / _WEIGHTS)
    with contextlib.suppress(OSError):
        journal = folder / _JOURNAL
        named = journal.read_text(errors="replace") if journal.exists() else ""
        for checksum in set(re.findall("[0-9a-f]{64}", named)) - _checksums(listed):
            path = _weight_path(folder, checksum)
            if not path.is_symlink() and _is_intact(folder, checksum):  # or else it is not ours
                path.unlink()
        journal.unlink(missing_ok=True)


def _weight_path(folder: Path, checksum: str) -> Path:
    return folder / _WEIGHTS / f"{checksum}.safetensors"


def read_weight_file(folder: Path, checksum: str) -> bytes:
    """The file's bytes, if they are the ones that were saved."""
    path = _weight_path(folder, checksum)
    data = read_limited(path, MAX_ARRAY_FILE_BYTES)
    if (found := hashlib.sha256(data).hexdigest()) != checksum:
        raise StorageError(f"{path} is damaged: its SHA-256 is {found}.")
    return data


def _is_intact(folder: Path, checksum: str) -> bool:
    """Whether the file is as it was saved. An untouched one is read once in a process."""
    try:
        status = _weight_path(folder, checksum).stat()
        _verify(folder, checksum, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, StorageError):
        return False
    return True


@functools.lru_cache(maxsize=4096)
def _verify(folder: Path, checksum: str, stamp: tuple[int, ...]) -> None:
    read_weight_file(folder, checksum)
