import json
import os
import sys
from typing import NamedTuple

import pytest

from zoo_bridge.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def _own_imports(monkeypatch, tmp_path):
    """Forgets the games that a test imports from its folder."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def shell(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    # With a value here, the command leaves the environment and the user's own cache alone.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ.get("JAX_COMPILATION_CACHE_DIR", ""))

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def result_of(shell):
    def run(line, *more):
        status, out, err = shell(line, *more, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def error_of(shell):
    def run(line, *more):
        status, out, err = shell(line, *more)
        assert (status in (1, 2), out) == (True, "")
        assert err.startswith("Error: ")
        assert err.count("\n") == 1
        return err

    return run
