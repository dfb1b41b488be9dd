"""Which files in a folder are ours to replace: those that we wrote, and nobody has changed."""

import contextlib
import hashlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated

from pydantic import AfterValidator, Field

from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import reporting, require_no_link, write_atomically
from zoo_bridge.storage.records import Record


def _inside(name: str) -> str:
    path = PureWindowsPath(name)  # which takes both kinds of slash, and knows drives
    if path.anchor or not path.parts or ".." in path.parts or "\0" in name:
        raise ValueError(f"{name[:80]!r} is not a path inside the folder")
    return name


_Name = Annotated[str, AfterValidator(_inside)]


class _ListRecord(Record):
    files: dict[_Name, str]
    writing: list[_Name] = Field(default_factory=list)


_FORMAT = Format("zoo_bridge files", 1, _ListRecord)


class OwnedFiles:
    """The list of the files that were written to a folder, with their checksums.

    Files are named by their paths within the folder, with `*` in the last part for any text.

    Args:
        folder: It has one writer at a time.
        list_name: The file in it that holds the list.

    Attributes:
        own: By name, the checksum of each file as it was written.

    Raises:
        StorageError: That file is damaged, or is not such a list.
    """

    def __init__(self, folder: Path, list_name: str) -> None:
        self.folder, self._list = folder, folder / list_name
        self.own: dict[str, str] = {}
        if os.path.lexists(self._list):
            stored = _FORMAT.read(self._list)
            self.own = dict(stored.files)
            self.adopt(stored.writing)  # the writer was killed before it could list them

    def adopt(self, names: Iterable[str]) -> None:
        """Take these files for ours, as they are now."""
        for name in self.present(names):
            if checksum := _checksum(self.folder / name):
                self.own[name] = checksum

    def foreign(self, names: Iterable[str]) -> list[Path]:
        """Those of these files that are there, and that somebody else has written or changed."""
        return [self.folder / name for name in self.present(names) if not self._is_ours(name)]

    def require_no_links(self, names: Iterable[str]) -> None:
        """Refuse names that lead out of the folder, through a link to another one."""
        for name in names:
            if link := self._link_above(name):
                require_no_link(link)

    def write(self, name: str, data: bytes) -> None:
        """Replace a file in one move. One that is not ours is first kept under another name."""
        with self.writing(name):
            self.set_aside(name)
            write_atomically(self.folder / name, data)

    def set_aside(self, *names: str) -> None:
        """Rename those of these files that are not ours, since they are about to be replaced."""
        for path in self.foreign(names):
            labels = (f"kept{number or ''}" for number in itertools.count())
            others = (path.with_name(f"{path.stem}.{label}{path.suffix}") for label in labels)
            kept = next(other for other in others if not os.path.lexists(other))
            with reporting(self.folder):
                path.rename(kept)
            warnings.warn(f"{path} may have changed, and is kept as {kept.name}.", stacklevel=2)

    @contextlib.contextmanager
    def writing(self, *names: str) -> Iterator[None]:
        """A block that writes some of these files. Those that it makes or changes become ours."""
        self.require_no_links(names)
        with reporting(self.folder):
            for name in names:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        before = {name: self._stamp(name) for name in self.present(names)}
        self.save_list(names)
        try:
            yield
        finally:
            after = self.present(names)
            self.adopt(name for name in after if self._stamp(name) != before.get(name))
            for name in before.keys() - after:
                self.own.pop(name, None)
            self.save_list()

    def delete(self, names: Iterable[str] | None = None) -> None:
        """Delete those of these files that are ours, and the folders that this leaves empty.

        By default that is all of them, and the list too.
        """
        listed = list(self.own) if names is None else self.present(names)
        with reporting(self.folder):
            for name in filter(self._is_ours, listed):
                (self.folder / name).unlink()
                del self.own[name]
                with contextlib.suppress(OSError):  # it holds other files
                    for parent in PurePosixPath(name).parents[:-1]:
                        (self.folder / parent).rmdir()
            if names is None:
                self.own.clear()
                self._list.unlink(missing_ok=True)

    def save_list(self, writing: Iterable[str] = ()) -> None:
        """Write the list, with the files that are about to change."""
        _FORMAT.write(self._list, {"files": self.own, "writing": list(writing)})

    def present(self, names: Iterable[str]) -> list[str]:
        """The files of these names that are there, whoever wrote them."""
        found = []
        for name in map(PurePosixPath, names):
            if "*" in name.name:
                matches = sorted((self.folder / name.parent).glob(name.name))
                found += [str(name.with_name(path.name)) for path in matches]
            elif os.path.lexists(self.folder / name):
                found.append(str(name))
        return found

    def _link_above(self, name: str) -> Path | None:
        parents = (self.folder / parent for parent in PurePosixPath(name).parents[:-1])
        return next(filter(Path.is_symlink, parents), None)

    def _is_ours(self, name: str) -> bool:
        if name not in self.own or self._link_above(name):
            return False
        return _checksum(self.folder / name) == self.own[name]

    def _stamp(self, name: str) -> tuple[int, ...]:
        status = (self.folder / name).lstat()
        return status.st_ino, status.st_size, status.st_mtime_ns


def _checksum(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None
