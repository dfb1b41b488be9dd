"""Files that are either whole or absent, whenever a process dies or a disk fills up."""

import contextlib
import os
import re
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

import filelock

from zoo_bridge.core.errors import InvalidArgumentError, StorageError

LOCK_SECONDS = 600
_TEMPORARY = re.compile(r"\.[0-9a-f]{16}\.partial")


def as_folder(folder: object) -> Path:
    """The path that a caller gave."""
    if not isinstance(folder, str | os.PathLike) or not str(folder) or "\0" in str(folder):
        raise InvalidArgumentError(f"A folder is given by its path, not by {folder!r}.")
    return Path(folder).expanduser()


def require_no_link(path: Path) -> None:
    """Refuse to write through a link, which a folder from somebody else may hold."""
    if path.is_symlink():
        raise StorageError(
            f"{path} is a link, and writing there would change what it points to. Put a copy in "
            "its place, or use another folder."
        )


def read_limited(path: Path, limit: int) -> bytes:
    """The bytes of a regular file that has at most `limit` of them."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"{path} is not a regular file.")
        if status.st_size > limit:
            raise StorageError(f"{path} has {status.st_size:,} bytes, and the limit is {limit:,}.")
        return path.read_bytes()
    except FileNotFoundError as error:
        raise StorageError(f"{path} is missing.") from error
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}.") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Put `data` at `path` in one move, and only once it is on the disk."""
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(temporary, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise StorageError(
            f"{path} cannot be written: {error.strerror}. What was saved before is unchanged."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError):
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left behind. The caller holds the folder's lock."""
    with contextlib.suppress(OSError):
        for path in folder.iterdir():
            if _TEMPORARY.fullmatch(path.name):
                path.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` for one save, after waiting for other savers."""
    busy = f"Another process has been saving to {folder} for {LOCK_SECONDS} seconds."
    with _holding(folder, LOCK_SECONDS, busy), reporting(folder):
        yield


def only_writer(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Hold `folder` for a whole run. Another run is refused at once."""
    return _holding(folder, 0, f"Another run is writing to {folder}. Use another folder.")


@contextlib.contextmanager
def _holding(folder: Path, seconds: float, busy: str) -> Iterator[None]:
    """Create `folder` and be its only writer. The lock ends with the process that holds it."""
    path = folder / ".lock"
    lock = filelock.FileLock(path, timeout=seconds)
    with reporting(folder):
        if path.is_symlink():
            raise StorageError(f"{path} is a link, and not the file of a lock. Remove it.")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise StorageError(busy) from error
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """A block in which the system's errors become a `StorageError` that names the folder."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot save to the folder {folder}: {error}.") from error
