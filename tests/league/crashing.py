"""Scenarios that fork, in a process of their own. The children only save, and never compute."""

import copy
import os
import random
import resource
import shutil
import signal
import sys
import time
import warnings
from pathlib import Path

from tests.support.children import fork, saves_begun_until_killed
from zoo_bridge.core.errors import StorageError
from zoo_bridge.league import League, psro
from zoo_bridge.league.league import save_league


def stages():
    """A league after each of its first iterations."""
    found = []
    psro("zoo/kuhn_poker", 5, progress=lambda league: found.append(copy.deepcopy(league)))
    return found


def stage_in(folder, leagues):
    """Which of `leagues` the folder holds, whole."""
    found = League.load(folder)
    expected = leagues[len(found.history) - 1]
    assert found.history == expected.history
    assert abs(found.table.mean - expected.table.mean).max() < 1e-12  # or a larger table's part
    for side, pool in expected.populations.items():
        assert found.populations[side].mixture == pool.mixture
    return len(found.history) - 1


def kills(leagues, folder, count):
    def keep_saving(pipe):
        for league in leagues[1:]:
            os.write(pipe, b".")
            save_league(league, folder)
        signal.pause()

    rng, half_way = random.Random(0), 0
    for _ in range(count):
        shutil.rmtree(folder, ignore_errors=True)
        start = time.perf_counter()
        save_league(leagues[0], folder)
        duration = time.perf_counter() - start
        begun = saves_begun_until_killed(keep_saving, rng.uniform(0, 8 * duration))
        stage = stage_in(folder, leagues)
        assert stage in (begun - 1, begun)
        half_way += stage < begun
    print(half_way)


def no_room(leagues, folder):
    def save_within(limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        try:
            save_league(leagues[1], folder)
        except StorageError:
            return
        raise AssertionError("saved")

    leagues[1].meta_data["long"] = "x" * 50_000
    save_league(leagues[0], folder)
    for limit in (0, 1500, 40_000):  # within the weights, a manifest and the index
        assert os.waitpid(fork(save_within, limit), 0)[1] == 0
        assert stage_in(folder, leagues) == 0
    print(len(psro("zoo/kuhn_poker", 2, folder=folder, resume=True).history))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "os.fork")
    found = stages()
    kills(found, Path(sys.argv[1], "killed"), int(sys.argv[2]))
    no_room(found, Path(sys.argv[1], "full"))
