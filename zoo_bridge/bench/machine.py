"""What a measurement ran on, and how much memory it took."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

import jax


def description() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    devices = jax.devices()
    return (
        f"{cores} cores of {_processor()}; JAX {importlib.metadata.version('jax')} on "
        f"{len(devices)} {devices[0].device_kind} device{'s' * (len(devices) > 1)}; "
        f"Python {platform.python_version()}"
    )


def peak_megabytes() -> float | None:
    """The most memory that this process has held, where the system tells."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def _processor() -> str:
    details = Path("/proc/cpuinfo")
    for line in details.read_text().splitlines() if details.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
