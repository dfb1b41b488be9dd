"""Tianshou's `PettingZooEnv`."""

import importlib

import numpy as np

import zoo_bridge as zb
from tests.ecosystem.consumers import require, run_example

require("tianshou")


def test_turns_masks_and_rewards_arrive():
    game = zb.wrappers.MaskInObservation(zb.make("pgx/tic_tac_toe"))
    env = importlib.import_module("tianshou.env").PettingZooEnv(zb.to_aec(game))
    seen, _ = env.reset(seed=0)
    first = env.agent_idx[seen["agent_id"]]
    moves = [0, 3, 1, 4, 2]  # the first to move fills the top row
    for turn, move in enumerate(moves):
        assert seen["agent_id"] == env.agents[(first + turn) % 2]
        assert seen["mask"] == [cell not in moves[:turn] for cell in range(9)]
        seen, rewards, terminated, truncated, _ = env.step(move)
        assert (terminated, truncated) == (turn == 4, False)
    assert (rewards[first], rewards[1 - first]) == (1, -1)


def test_the_example_learns_from_legal_moves():
    losses, returns = run_example("tianshou", "--steps", 500)
    assert len(losses) >= 50
    assert np.isfinite(losses).all()
    assert returns.shape == (100, 2)
    assert returns.any()
    assert not returns.sum(axis=1).any()
