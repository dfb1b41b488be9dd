"""A pool's folder of weight files, each named by its SHA-256."""

import functools
import hashlib
from pathlib import Path

from zoo_bridge.core.errors import StorageError
from zoo_bridge.storage.arrays import MAX_ARRAY_FILE_BYTES
from zoo_bridge.storage.files import read_limited

WEIGHTS = "weights"


def checksum_of(data: bytes) -> str:
    """The name of a weight file with these bytes."""
    return hashlib.sha256(data).hexdigest()


def weight_path(folder: Path, checksum: str) -> Path:
    """Where a pool keeps the file."""
    return folder / WEIGHTS / f"{checksum}.safetensors"


def read_weight_file(folder: Path, checksum: str) -> bytes:
    """The file's bytes, if they are the ones that were saved."""
    path = weight_path(folder, checksum)
    data = read_limited(path, MAX_ARRAY_FILE_BYTES)
    if (found := checksum_of(data)) != checksum:
        raise StorageError(f"{path} is damaged: its SHA-256 is {found}.")
    return data


def is_intact(folder: Path, checksum: str) -> bool:
    """Whether the file is as it was saved. An untouched one is read once in a process."""
    try:
        status = weight_path(folder, checksum).stat()
        _verify(folder, checksum, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, StorageError):
        return False
    return True


@functools.lru_cache(maxsize=4096)
def _verify(folder: Path, checksum: str, stamp: tuple[int, ...]) -> None:
    read_weight_file(folder, checksum)


def delete_weight_file(folder: Path, checksum: str) -> None:
    """Delete the file if it is as it was saved. A changed one, or a link, is not ours."""
    path = weight_path(folder, checksum)
    if not (path.is_symlink() or path.parent.is_symlink()) and is_intact(folder, checksum):
        path.unlink()
