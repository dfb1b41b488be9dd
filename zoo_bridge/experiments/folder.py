"""The folder of a run, of seeds or of a league.

It holds one kind of thing, whose record is replaced last and in one move. So after a crash every
file is whole, and none is older than the record says. `files.json` lists the other files that were
written, and only those are ever replaced or deleted.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import count, takewhile
from pathlib import Path

from zoo_bridge.core.errors import InvalidArgumentError, StorageError
from zoo_bridge.pools import MANIFEST
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES
from zoo_bridge.storage.files import only_writer, read_limited, reporting, write_atomically
from zoo_bridge.storage.owned import OwnedFiles
from zoo_bridge.storage.upgrade import unlisted_files

FILE_LIST = "files.json"
# By kind, the file that records what a folder holds.
RECORDS = {"run": "run.json", "seeds": "seeds.json", "league": "league.json", "pool": MANIFEST}
_IN_WORDS = {"run": "a run", "seeds": "seeds", "league": "a league", "pool": "a pool"}


def kinds_in(folder: Path) -> list[str]:
    """What a folder holds. Earlier releases let that be several things."""
    kinds = [kind for kind, record in RECORDS.items() if os.path.lexists(folder / record)]
    if not {"run", "seeds"} & set(kinds) and seed_folders(folder):  # version 2 has no record
        kinds.append("seeds")
    return kinds


def kind_of(folder: Path) -> str | None:
    """What a folder holds: "run", "seeds", "league", "pool", or None.

    Raises:
        StorageError: It holds two of those.
    """
    kinds = kinds_in(folder)
    if len(kinds) > 1:
        raise StorageError(
            f"{folder} holds both {_IN_WORDS[kinds[0]]} and {_IN_WORDS[kinds[1]]}. Move one of "
            "them to a folder of its own."
        )
    return kinds[0] if kinds else None


def seed_folders(folder: Path) -> list[Path]:
    """The folders in this one that are named like seeds, and that hold a run or its remains."""
    signs = (RECORDS["run"], "model_0.zip")
    paths = sorted(folder.iterdir()) if os.path.isdir(folder) else ()
    named = (path for path in paths if re.match(r"seed[_ -]?\d", path.name, re.IGNORECASE))
    return [path for path in named if any(os.path.lexists(path / sign) for sign in signs)]


def numbered_folders(folder: Path, name: str) -> list[Path]:
    """`name_0`, whether it exists or not, and those that follow it."""
    later = (folder / f"{name}_{index}" for index in count(1))
    return [folder / f"{name}_0", *takewhile(Path.is_dir, later)]


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Be a folder's only writer. If nothing gets written, no trace of that remains."""
    new = list(takewhile(lambda path: not os.path.lexists(path), [folder, *folder.parents]))
    with only_writer(folder):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if os.listdir(folder) == [".lock"]:
                    (folder / ".lock").unlink()
                    for path in new:
                        path.rmdir()


def require_writable(
    folder: Path, kinds: Collection[str], resume: bool, overwrite: bool, begun: Callable[[], bool]
) -> None:
    """Refuse a folder that holds another kind of thing, or results that are not to be touched.

    Args:
        folder: Where one of the `kinds` is to be written.
        resume: As the user gave it, and so is `overwrite`.
        begun: Reads whether what the folder holds has any results.
    """
    if resume and overwrite:
        raise InvalidArgumentError("Give resume=True or overwrite=True, not both.")
    found = kinds_in(folder)
    others = [kind for kind in found if kind not in kinds]
    if others and not (resume and len(others) < len(found)):
        raise StorageError(f"{folder} holds {_IN_WORDS[others[0]]}. Use another folder.")
    if found and not (resume or overwrite) and begun():
        raise StorageError(
            f"{folder} holds {_IN_WORDS[found[0]]}. Pass resume=True or overwrite=True, or use "
            "another folder."
        )


def pool_files(name: str) -> list[str]:
    """What saving a pool writes, as `OwnedFiles` names it."""
    return [f"{name}/{MANIFEST}", f"{name}/.lock", f"{name}/weights/*.safetensors"]


def learner_files(index: int) -> tuple[str, str]:
    """The names of a learner's model and of its running statistics, in its run's folder."""
    return f"model_{index}.zip", f"statistics_{index}.safetensors"


class ExperimentFolder(OwnedFiles):
    """A folder to write to, which the caller has `held`.

    Args:
        folder: Its path.
        kind: What it is to hold.
    """

    def __init__(self, folder: Path, kind: str) -> None:
        super().__init__(folder, FILE_LIST)
        self.record = folder / RECORDS[kind]
        if not os.path.lexists(folder / FILE_LIST):
            self.adopt(unlisted_files(folder))

    def require_free(self, names: Iterable[str], overwrite: bool) -> None:
        """Refuse to begin anew where that would cost somebody a file.

        Args:
            names: The files that will be written.
            overwrite: Whether the user has asked to replace what was trained here.
        """
        names = list(names)
        self.require_no_links(names)
        # A pool never replaces another's weight files, or a lock.
        names = [name for name in names if not name.endswith(("*.safetensors", "/.lock"))]
        in_the_way = self.foreign(names)
        for kind in kinds_in(self.folder):
            record = self.folder / RECORDS[kind]
            if os.path.lexists(record) and not _is_record(record, kind):
                in_the_way.append(record)
        if in_the_way:
            raise StorageError(
                f"{in_the_way[0]} was not written by this folder's run or league, or has been "
                "changed since. Move it away, or use another folder."
            )
        if self.own and not overwrite and not kinds_in(self.folder):
            raise StorageError(
                f"{self.folder} has lost its {self.record.name}. Restore that, or else replace "
                "what is left with overwrite=True."
            )

    def begin(self, record: bytes | None) -> None:
        """Delete what was written here, for the record of something that has not begun, or none."""
        if self.own:
            self.save_list()  # an earlier release's files are known only by the record that goes
        if record is not None:
            write_atomically(self.record, record)
        with reporting(self.folder):
            for kind in ("run", "seeds", "league"):
                if record is None or RECORDS[kind] != self.record.name:
                    (self.folder / RECORDS[kind]).unlink(missing_ok=True)
        self.delete()

    def commit(self, record: bytes) -> None:
        """Replace the record, which makes all that was written before it count."""
        write_atomically(self.record, record)


def _is_record(path: Path, kind: str) -> bool:
    """Whether the file is one of ours, even if it is damaged or was edited."""
    text = read_limited(path, MAX_DOCUMENT_BYTES).replace(b"\0", b"")  # as in UTF-16
    return f"zoo_bridge {kind}".encode() in text or not text.strip()
