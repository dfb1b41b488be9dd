"""What a measurement ran on, and how much memory it took."""

import importlib.metadata
import os
import platform
from pathlib import Path

import jax


def description() -> str:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processor = _reported("/proc/cpuinfo", "model name") or platform.machine()
    devices = jax.devices()
    return (
        f"{cores} cores of {processor}; JAX {importlib.metadata.version('jax')} on "
        f"{len(devices)} {devices[0].device_kind} device{'s' * (len(devices) > 1)}; "
        f"Python {platform.python_version()}"
    )


def peak_megabytes() -> float | None:
    """This process's greatest memory so far, on Linux. `getrusage` counts its parent's too."""
    peak = _reported("/proc/self/status", "VmHWM")
    return None if peak is None else int(peak.split()[0]) / 1024


def _reported(file: str, field: str) -> str | None:
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), None)
