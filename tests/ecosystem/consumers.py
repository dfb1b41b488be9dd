"""Running a consumer: its package, its example, and a process of its own."""

import importlib.util
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import isolation

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = CHECKOUT / "examples" / "ecosystem"


def require(package):
    """Import a package that `[dev]` leaves out, or skip; in `make test-matrix`, fail."""
    if importlib.util.find_spec(package) is None:
        if os.environ.get("ZOO_BRIDGE_REQUIRE_CONSUMERS"):
            pytest.fail(f"{package} is not installed")
        pytest.skip(f"needs {package}: make test-matrix runs this", allow_module_level=True)
    return importlib.import_module(package)


def run_example(name, *arguments):
    """What the example's `main` returns."""
    return runpy.run_path(str(EXAMPLES / f"with_{name}.py"))["main"](list(map(str, arguments)))


def output_of(command, seconds):
    """Run a command that must succeed in time. If it hangs, it is ended with its children."""
    process = subprocess.Popen(
        command,
        cwd=CHECKOUT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
    except BaseException as interruption:
        os.killpg(process.pid, signal.SIGKILL)
        interruption.add_note(process.communicate()[0])
        raise
    assert process.returncode == 0, f"{output}\nExit status {process.returncode}"
    return output


def run_isolated(*arguments, seconds):
    """The output of Python, run with no route out. Ray is never started in any other way."""
    if obstacle := isolation.obstacle():
        pytest.skip(obstacle)
    return output_of(isolation.isolated(sys.executable, *arguments), seconds)
