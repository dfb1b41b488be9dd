"""JAX's persistent cache, so that a second start does not compile again."""

import os
from pathlib import Path

_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_SETTINGS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**31),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
}


def use_compile_cache() -> None:
    """Through the environment, which JAX reads when it is imported. The user's own values win."""
    if _FOLDER in os.environ:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zoo_bridge")
        # Whoever can write to a cache can run code through it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # no home, or one that is read-only
        return
    if os.access(folder, os.W_OK):
        for name, value in {_FOLDER: str(folder / "jax"), **_SETTINGS}.items():
            os.environ.setdefault(name, value)
