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

linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets resource limits")


def run(scenario, *arguments):
    command = [sys.executable, Path(__file__).with_name("crashing.py"), scenario, *arguments]
    result = subprocess.run(
        list(map(str, command)), env=script_variables(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@linux
def test_a_few_kills(tmp_path):
    assert "saves" in run("kills", tmp_path, 10)


@linux
@pytest.mark.sweep
def test_kills_at_200_random_moments(tmp_path):
    in_the_middle = int(run("kills", tmp_path, 200).split()[0])
    assert in_the_middle > 0


@linux
def test_writes_that_the_system_cuts_short(tmp_path):
    run("no_room", tmp_path)
    assert numbers(tmp_path) == [("p0", 0), ("p1", 1), ("p2", 2)]


@linux
def test_two_processes_lose_nothing_and_a_reader_sees_whole_saves(tmp_path):
    run("writers_and_a_reader", tmp_path)
    assert [id for id, _ in numbers(tmp_path) if id[0] == "a"] == [
        *map("a{}".format, range(20)),
        "a",
    ]


@linux
def test_limits_under_a_cap_on_memory(tmp_path):
    refusals = run("past_the_limits", tmp_path).splitlines()
    for refusal, limit in zip(
        refusals, ["recursion", "50,000", "16,777,216", "67,108,864"], strict=True
    ):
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
