"""TorchRL's `PettingZooWrapper`."""

import importlib

import numpy as np
import pytest
from gymnasium.spaces import Box

import zoo_bridge as zb
from tests.ecosystem.consumers import require, run_example
from tests.ecosystem.games import Drawn, Lasting, parallel_episode
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population

require("torchrl")
envs = importlib.import_module("torchrl.envs")

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested using")


def against_random(game):
    pool = Population(game)
    pool.add("random", RandomPolicy())
    return OpponentWrapper(game, pool)


@pytest.mark.parametrize(
    "make",
    [
        lambda: zb.to_parallel(Drawn()),
        lambda: zb.to_parallel(Drawn(3, Box(-1, 1, (2,)), masks=True, knockout=True), strict=True),
        lambda: zb.to_parallel(zb.wrappers.LogWrapper(Drawn())),
        lambda: zb.to_aec("zoo/leduc_poker", strict=True),
        lambda: zb.to_aec(zb.wrappers.MaskInObservation(zb.make("zoo/leduc_poker")), strict=True),
        lambda: zb.to_parallel("zoo/leduc_poker", numeric_infos=True),
        lambda: zb.to_parallel(against_random(zb.make("zoo/kuhn_poker")), numeric_infos=True),
    ],
    ids=["nested infos", "knockout", "log", "turns", "mask inside", "parallel turns", "opponents"],
)
def test_rollouts_match_their_specs_across_episodes(make):
    env = envs.PettingZooWrapper(make(), use_mask=True, done_on_any=False, seed=0)
    envs.check_env_specs(env)
    assert env.rollout(30, break_when_any_done=False)["next", "done"].sum() >= 3


def test_a_rollout_holds_the_game_s_own_episode():
    ours = zb.to_parallel(Lasting())
    _, steps = parallel_episode(ours, 3)
    env = envs.PettingZooWrapper(ours, return_state=True)
    rollout = env.rollout(20, auto_reset=False, tensordict=env.reset(seed=3))["next"]
    for part, key in enumerate(["observation", "reward", "terminated", "truncated"]):
        expected = [step[part]["abe"] for step in steps]
        np.testing.assert_allclose(rollout["abe", key].squeeze(), expected, rtol=1e-6)
    assert rollout["state"][:, 0].tolist() == [1, 2, 3, 4, 5]


def test_the_example_lowers_its_loss():
    losses = run_example("torchrl", "--steps", 500)
    assert len(losses) == 16
    assert losses[7] < losses[0]
