"""A fork after JAX has started fails at once with the remedy, and the remedy works."""

import json
import re
import sys

import numpy as np
import pytest

from tests.ecosystem.consumers import output_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="fork is the default on Linux only")


@pytest.fixture(scope="module")
def printed():
    return output_of([sys.executable, "-m", "tests.ecosystem.subprocesses", "fork", "spawn"], 400)


@pytest.fixture(scope="module")
def outcomes(printed):
    return json.loads(re.search("^outcomes: (.*)$", printed, re.MULTILINE)[1])


def test_supersuit_raises_the_remedy_after_a_fork(outcomes):
    assert "spawn" in outcomes["ss fork"]


@pytest.mark.parametrize(
    ("tool", "file"), [("gym", "async_vector_env"), ("sb3", "subproc_vec_env")]
)
def test_a_forked_worker_prints_the_remedy_and_its_parent_raises(outcomes, printed, tool, file):
    """These two do not pass on an error from making the environment: they see the pipe close."""
    assert outcomes[f"{tool} fork"].startswith(("EOFError", "ConnectionReset", "BrokenPipe"))
    assert re.search(rf"{file}\.py.*\n( .*\n)+zoo_bridge.*spawn", printed)


@pytest.mark.parametrize("tool", ["gym", "sb3", "ss"])
def test_spawned_workers_play_the_same_game(outcomes, tool):
    np.testing.assert_array_equal(outcomes[f"{tool} spawn"], outcomes["here"])
