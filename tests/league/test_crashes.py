"""A league's folder under real kills, a full disk and files past the limits."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest

import zoo_bridge as zb
from tests.support.children import script_variables
from zoo_bridge.league import League, psro

HERE = Path(__file__).parent
linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sets resource limits")


def outcomes_of(*arguments):
    command = [sys.executable, HERE / "crashing.py", *arguments]
    return list(map(int, subprocess.check_output(command, env=script_variables()).split()))


@linux
@pytest.mark.sweep
def test_kills_at_200_random_moments(tmp_path):
    assert outcomes_of(tmp_path, "200")[0] > 0


@linux
def test_a_league_stays_whole_when_it_is_killed_and_goes_on_after_a_full_disk(tmp_path):
    half_way, iterations = outcomes_of(tmp_path, "20")
    assert half_way > 0  # so many kills came in the middle of a save
    assert iterations == 3


def test_a_file_past_a_limit_is_refused_before_the_memory_is_taken(tmp_path):
    folder = shutil.copytree(HERE / "kuhn_league_v1", tmp_path / "league")
    index = folder / "league.json"
    document = json.loads(index.read_text())
    many_policies = {**document, "policies": [list(map(str, range(1025)))] * 2}
    many_iterations = {**document, "history": [{}] * 1025}
    tracemalloc.start()
    try:
        for text in ("[" * 10**5, json.dumps(many_policies), json.dumps(many_iterations), ""):
            index.write_text(text)
            if not text:
                os.truncate(index, 2**27)
            with pytest.raises(zb.ZooBridgeError, match="limit"):
                League.load(folder)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    with pytest.raises(zb.ZooBridgeError, match="1023"):
        psro("zoo/kuhn_poker", 1024)
