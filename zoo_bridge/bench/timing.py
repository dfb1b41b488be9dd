"""Times contenders in turns, so that a change in the machine's speed reaches all of them."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import jax

# Plays for a moment and returns the number of game steps that it played.
Play = Callable[[], int]


class Speed(NamedTuple):
    """Game steps per second over the rounds, and the seconds of the first, compiling call."""

    median: float
    low: float
    high: float
    start_up: float


def race(
    contenders: Mapping[str, Callable[[], Play]], rounds: int = 5, seconds: float = 0.3
) -> dict[str, Speed]:
    """Build and warm up each contender, then give each about `seconds` in each round."""
    ready, start_up = {}, {}
    for name, build in contenders.items():
        began = time.perf_counter()
        ready[name] = build()
        ready[name]()
        start_up[name] = time.perf_counter() - began
        _rate(ready[name], seconds / 3)
    rates: dict[str, list[float]] = {name: [] for name in ready}
    for _ in range(rounds):
        for name, play in ready.items():
            rates[name].append(_rate(play, seconds))
    return {
        name: Speed(statistics.median(found), min(found), max(found), start_up[name])
        for name, found in rates.items()
    }


def brief(rate: float) -> str:
    """Three digits, such as `12.3k`."""
    rounded = float(f"{rate:.3g}")
    power = min(2, max(0, int(math.log10(max(rounded, 1)) // 3)))
    return f"{rounded / 1000**power:g}{('', 'k', 'M')[power]}"


def _rate(play: Play, seconds: float) -> float:
    began, steps = time.perf_counter(), play()
    while (elapsed := time.perf_counter() - began) < seconds:
        steps += play()
    return steps / elapsed


def machine() -> str:
    """What a measurement ran on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    processor = _reported("/proc/cpuinfo", "model name") or platform.machine()
    devices = jax.devices()
    return (
        f"{cores} cores of {processor}; JAX {jax.__version__} on "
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
