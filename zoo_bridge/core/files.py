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
    """Create `folder` and be its only writer. The lock ends with the process that holds it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / ".lock", timeout=LOCK_SECONDS):
            remove_partial_files(folder)
            yield
    except filelock.Timeout as error:
        raise StorageError(
            f"Another process has been saving to {folder} for {LOCK_SECONDS} seconds."
        ) from error
    except OSError as error:
        raise StorageError(f"Cannot save to the folder {folder}: {error}.") from error


@contextlib.contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    """Create `folder`, and keep other runs out of it. The lock ends with its process."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise StorageError(f"Another run is writing to {folder}. Use another folder.") from error
    except OSError as error:
        raise StorageError(f"Cannot write to the folder {folder}: {error}.") from error
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()
