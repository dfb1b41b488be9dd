"""Scenarios that fork. They run in a process of their own, in which JAX never starts a thread.

Each works in the subfolder of its name, and prints to a log beside it.
"""

import gc
import itertools
import os
import random
import resource
import signal
import sys
import timeit
import traceback
from contextlib import redirect_stdout
from pathlib import Path

from pools import entry, files_in, numbers, pool_of

from tests.support.children import fork, saves_begun_until_killed
from zoo_bridge.core.errors import StorageError
from zoo_bridge.pools.folder import write_pool


def window(last):
    return [(f"p{number}", number) for number in range(last - 2, last + 1)]


def save_window(folder, last):
    """Adds one policy and evicts another."""
    entries = [entry(*pair) for pair in window(last)]
    write_pool(folder, pool_of(*entries, removed=[entry(*window(last - 1)[0]).uid]))


def kills(folder):
    def keep_saving(pipe):
        for number in itertools.count(last + 1):
            os.write(pipe, b".")
            save_window(folder, number)

    rng, last, interrupted = random.Random(0), 2, 0
    save_window(folder, last)
    # The quickest of a few, since a busy machine would let each child save many times.
    others = (folder.with_name(f"timed_{number}") for number in itertools.count())
    duration = min(timeit.repeat(lambda: save_window(next(others), last), number=1))
    for _ in range(200):
        begun = last + saves_begun_until_killed(keep_saving, rng.uniform(0, 3 * duration))
        found = numbers(folder)
        assert found in (window(begun - 1), window(begun))
        last = found[-1][1]
        interrupted += len(files_in(folder)) > 4
    save_window(folder, last + 1)
    assert len(files_in(folder)) == 4
    print(f"{interrupted} kills left files behind, over {last} saves")


def no_room(folder):
    def save_within(limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        pool = pool_of(entry("new", 9), attachments={"long": "x" * 50_000})
        try:
            write_pool(folder, pool)
        except StorageError:
            return
        raise AssertionError("saved")

    save_window(folder, 2)
    before = files_in(folder)
    for limit in (0, 1000, 30_000):  # within the weights, then within the manifest
        assert os.waitpid(fork(save_within, limit), 0)[1] == 0
        assert files_in(folder) == before


def writers_and_a_reader(folder):
    def keep_adding(name):
        entries = []
        for number in range(20):
            entries.append(entry(f"{name}{number}", number))
            latest = entry(name, 1000 * ord(name) + number)
            removed = [entry(name, 1000 * ord(name) + number - 1).uid]
            write_pool(folder, pool_of(*entries, latest, removed=removed))

    write_pool(folder, pool_of())
    running = [fork(keep_adding, name) for name in "ab"]
    while running:
        found = dict(numbers(folder))
        for name in found.keys() & set("ab"):
            assert sum(id.startswith(name) for id in found) == found[name] % 1000 + 2
        pid, status = os.waitpid(running[0], os.WNOHANG)
        assert status == 0
        running = running[bool(pid) :]
    assert len(numbers(folder)) == 42


def past_the_limits(folder):
    manifest = folder / "manifest.json"
    write_pool(folder, pool_of())
    text = manifest.read_text()
    size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (size + 2**29,) * 2)
    signal.alarm(60)
    for changed in (
        "[" * 10**7,
        text.replace('"policies": []', f'"policies": [{"{}," * 10**6}{{}}]'),
        text.replace('"shape": [', '"shape": [100000, 100000,'),
        None,
    ):
        manifest.write_text(changed or "")
        if changed is None:
            os.truncate(manifest, 2**36)
        try:
            numbers(folder)
        except StorageError as error:
            print(error)


def _report_to_file(scenario, folder):
    with open(folder.with_suffix(".log"), "w") as log, redirect_stdout(log):
        try:
            scenario(folder)
            print("done")
        except Exception:
            traceback.print_exc(file=log)


if __name__ == "__main__":
    save_window(Path(sys.argv[1], "warm"), 2)  # so that no child builds pydantic's schemas
    gc.freeze()  # or each child would copy all of its parent's memory
    for scenario in (kills, no_room, writers_and_a_reader, past_the_limits):
        os.waitpid(fork(_report_to_file, scenario, Path(sys.argv[1], scenario.__name__)), 0)
