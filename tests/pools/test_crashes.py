"""A folder always holds a whole pool."""

import errno
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pools.pools import entry, files_in, numbers, pool_of
from tests.support.children import script_variables
from zoo_bridge.core.errors import StorageError
from zoo_bridge.pools.folder import read_weight_file, write_pool


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Gives the folder of a scenario in crashing.py, and the lines that it printed."""
    if sys.platform != "linux":
        pytest.skip("forks, and sets resource limits")
    root, script = tmp_path_factory.mktemp("crashes"), Path(__file__).with_name("crashing.py")
    subprocess.run([sys.executable, script, root], env=script_variables(), check=True)

    def read(scenario):
        lines = (root / f"{scenario}.log").read_text().splitlines()
        assert lines[-1:] == ["done"], "\n".join(lines)
        return root / scenario, lines[:-1]

    return read


def test_kills_at_200_random_moments(outcome):
    in_the_middle = int(outcome("kills")[1][0].split()[0])
    assert in_the_middle > 0


def test_writes_that_the_system_cuts_short(outcome):
    assert numbers(outcome("no_room")[0]) == [("p0", 0), ("p1", 1), ("p2", 2)]


def test_two_processes_lose_nothing_and_a_reader_sees_whole_saves(outcome):
    ids = [id for id, _ in numbers(outcome("writers_and_a_reader")[0]) if id[0] == "a"]
    assert ids == [*map("a{}".format, range(20)), "a"]


def test_limits_under_a_cap_on_memory(outcome):
    limits = ["recursion", "50,000", "16,777,216", "67,108,864"]
    for refusal, limit in zip(outcome("past_the_limits")[1], limits, strict=True):
        assert "limit" in refusal
        assert limit in refusal


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_at_each_sync(tmp_path, monkeypatch, failure):
    old, new, outcomes = [("a", 1)], [("b", 2), ("c", 3)], []
    for failing in range(6):
        folder, calls = tmp_path / str(failing), itertools.count(-failing)
        write_pool(folder, pool_of(entry("a", 1)))
        before = files_in(folder)

        def sync(descriptor, calls=calls):
            if next(calls) == 0:
                raise failure

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync)
            try:
                write_pool(folder, pool_of(entry("b", 2), entry("c", 3), removed=["a-1"]))
            except (StorageError, KeyboardInterrupt):
                assert files_in(folder) == before or numbers(folder) == new
        outcomes.append(numbers(folder))
    assert (outcomes[0], outcomes[4], outcomes[5]) == (old, old, new)


def test_a_save_in_the_middle_of_a_read(tmp_path, monkeypatch):
    write_pool(tmp_path, pool_of(entry("latest", 1)))

    def save_first(*arguments):
        monkeypatch.undo()
        write_pool(tmp_path, pool_of(entry("latest", 2), removed=["latest-1"]))
        return read_weight_file(*arguments)

    monkeypatch.setattr("zoo_bridge.pools.folder.read_weight_file", save_first)
    assert numbers(tmp_path) == [("latest", 2)]
