"""Forked children, for the scripts that crash a save."""

import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path


def script_variables():
    """The environment in which a script that runs by its path can import `tests`."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def run_python(code):
    """Run `code` in an interpreter of its own, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env=script_variables(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        signal.alarm(100)  # never outlive a failed test
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def saves_begun_until_killed(keep_saving, seconds):
    """Kill `keep_saving(pipe)` so long after its first save began. It writes a byte before each."""
    reader, writer = os.pipe()
    pid = fork(keep_saving, writer)
    os.close(writer)
    with open(reader, "rb") as pipe:
        pipe.read(1)
        time.sleep(seconds)
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        return 1 + len(pipe.read())
