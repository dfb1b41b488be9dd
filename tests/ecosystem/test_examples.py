"""The examples that `[dev]` can run. The others are run with their consumer's tests."""

import numpy as np

from tests.ecosystem.consumers import run_example


def test_gymnasium():
    assert 8 <= np.mean(run_example("gymnasium", "--steps", 100, "--copies", 4)) <= 60  # at random


def test_pettingzoo():
    totals = run_example("pettingzoo", "--game", "zoo/kuhn_poker", "--games", 20)
    assert list(totals) == ["player_0", "player_1"]
    assert sum(totals.values()) == 0


def test_sb3():
    assert 8 <= run_example("sb3", "--steps", 1024) <= 500


def test_supersuit():
    model = run_example("supersuit", "--steps", 192, "--copies", 1)
    assert {episode["l"] for episode in model.ep_info_buffer} == {26}
