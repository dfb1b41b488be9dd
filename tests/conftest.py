import gc
import os
import sys
from pathlib import Path

import pytest

# Tests run side by side, one to a core, and on machines without a screen.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("MPLBACKEND", "Agg")

MAPS = Path("/proc/self/maps")
SHARING_FOLDERS = tuple(
    f"tests/{name}/" for name in ("adapters", "cli", "league", "suites/jaxmarl", "wrappers")
)


def pytest_configure(config):
    # Quick tests spend their time compiling. Sweeps and learning runs get the compiler's defaults.
    if "not learning" in config.option.markexpr:
        from tests.support.compiles import compile_quickly

        compile_quickly()


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all of JAX and torch."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under `--dist loadgroup`, tests that share compiled games go to one worker."""
    for item in items:
        file = item.nodeid.partition("::")[0]
        group = next((folder for folder in SHARING_FOLDERS if file.startswith(folder)), file)
        if file != "tests/test_docs.py":  # its pages are long, and fill the gaps at the end
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_code():
    """Each compiled program holds memory maps, of which Linux allows a process about 65,000."""
    yield
    if "jax" in sys.modules and MAPS.exists() and MAPS.read_bytes().count(b"\n") > 25_000:
        sys.modules["jax"].clear_caches()
