"""Refuses a count that the machine's memory cannot hold, before anything is allocated."""

import contextlib
import math
import os
import sys
import warnings
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

import jax

from zoo_bridge import _process
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.core.node import PyTree

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def bytes_of(tree: PyTree) -> int:
    """The size of a tree of arrays, or of their shapes and dtypes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_memory(
    name: str, count: int, needed: int, devices: Sequence[jax.Device] = (), *, on_host: int = 0
) -> None:
    """Raise if the bytes that grow with the argument `name` cannot be had.

    `needed` bytes are spread over `devices`, by default JAX's own, and `on_host` come on top.
    """
    devices = devices or available_devices()[:1]
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    if all(limits):
        demands = [("device memory", needed, len(limits) * min(limits))]
    else:  # a CPU, or an accelerator that does not tell
        demands, on_host = [], on_host + needed
    for memory, size, limit in (*demands, ("memory", on_host, _host_memory())):
        if size > limit:
            raise InvalidArgumentError(
                f"{name}={count} needs about {Decimal(size) / 2**30:,.1f} GiB of {memory}, and "
                f"there are {limit / 2**30:,.1f} GiB. Use fewer than "
                f"{max(1, count * limit // size):,}."
            )


def available_devices() -> list[jax.Device]:
    """This process's devices, or the one that `jax.default_device` names."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def warn_of_preallocation() -> None:
    """For an adapter that shares a GPU with torch. JAX cannot give back what it has claimed."""
    if _process.jax_preallocates and jax.default_backend() == "gpu":
        warnings.warn(
            "JAX started before zoo_bridge was imported, so it holds three quarters of the GPU's "
            "memory, and torch gets only the rest. Import zoo_bridge before any suite, or set "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false.",
            stacklevel=1,
        )


def is_exhaustion(error: BaseException) -> bool:
    """Whether NumPy or XLA could not allocate an array."""
    from_xla = (
        isinstance(error, jax.errors.JaxRuntimeError) and "out of memory" in str(error).lower()
    )
    return from_xla or isinstance(error, MemoryError)


def _host_memory() -> int:
    """The least of the machine's memory, its container's, and the address space that is left."""
    limits = [sys.maxsize]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path(path).read_text()))
    with contextlib.suppress(ImportError, OSError):  # Windows has no `resource`, macOS no /proc
        import resource

        page = resource.getpagesize()
        limits.append(os.sysconf("SC_PHYS_PAGES") * page)
        if (allowed := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * page
            limits.append(max(0, allowed - mapped))
    return min(limits)
