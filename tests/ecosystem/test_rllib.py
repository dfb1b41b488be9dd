"""RLlib's `ParallelPettingZooEnv`. It starts Ray, so it runs in a network namespace."""

import math
import re

from tests.ecosystem.consumers import EXAMPLES, require, run_isolated

require("ray")
require("lz4")  # RLlib itself comes with every Ray, but this only with its extra


def test_the_example_collects_whole_episodes_in_a_worker_and_learns():
    output = run_isolated(EXAMPLES / "with_rllib.py", "--iterations", 2, seconds=600)
    lines = re.findall(r"Return (\S+) in (\S+) steps, loss (\S+)", output)
    assert len(lines) == 2
    for episode_return, length, loss in lines:
        assert float(episode_return) < 0  # the game pays minus distances
        assert float(length) == 26
        assert math.isfinite(float(loss))
