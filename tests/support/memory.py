"""This process's memory, as Linux reports it."""

import os
from pathlib import Path

import pytest


def resident_megabytes():
    statistics = Path("/proc/self/statm")
    if not statistics.exists():
        pytest.skip("only Linux reports memory this way")
    return int(statistics.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
