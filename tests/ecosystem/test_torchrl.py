"""TorchRL's `PettingZooWrapper`, and `to_torchrl`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete

import zoo_bridge as zb
from tests.ecosystem.consumers import require, run_example
from tests.ecosystem.games import Drawn, Lasting, parallel_episode
from tests.ecosystem.tag import COPIES, assert_both_sides_have_learned
from tests.wrappers.games import IMAGE, PUSH, THREE, VECTOR, Toy
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population

require("torchrl")
envs, TensorDict = require("torchrl.envs"), require("tensordict").TensorDict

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


@pytest.mark.parametrize(
    "make",
    [
        lambda: Drawn(3, masks=True, knockout=True),
        lambda: Toy([VECTOR, Dict(grid=IMAGE, die=THREE)], [PUSH, MultiDiscrete([2, 3])]),
        lambda: Drawn(rivals=True, objectives=(2,)),
        lambda: against_random(zb.make("zoo/kuhn_poker")),
    ],
    ids=["knockout", "unequal", "objectives", "opponents"],
)
def test_batched_rollouts_match_their_specs_across_episodes(make):
    env = zb.to_torchrl(make(), 4)
    envs.check_env_specs(env)
    assert env.rollout(12, break_when_any_done=False)["next", "done"].sum(1).min() >= 2


def test_a_batched_rollout_holds_each_copys_episodes():
    game = Drawn()
    env, twin = zb.to_torchrl(game, 4), zb.to_parallel_vector(game, 4)
    env.set_seed(3)
    rollout = env.rollout(12, break_when_any_done=False).cpu()
    observations, _ = twin.reset(seed=3)
    for step in rollout.unbind(1):
        np.testing.assert_array_equal(step["team", "observation"][:, 1], observations["abe"])
        actions = dict(zip(game.agents, step["team", "action"].unbind(1), strict=True))
        observations, rewards, terminated, truncated, infos = twin.step(actions)
        expected = {
            ("team", "observation"): infos["abe"].get("final_obs", observations["abe"]),
            ("team", "reward"): rewards["abe"][:, None],
            ("team", "truncated"): truncated["abe"][:, None],
        }
        for key, value in expected.items():
            np.testing.assert_array_equal(step["next"][key][:, 1], value)
        np.testing.assert_array_equal(step["next", "terminated"][:, 0], terminated["abe"])


def test_the_example_learns():
    policy = run_example("torchrl")
    groups = {"adversary": [f"adversary_{index}" for index in range(3)], "agent": ["agent_0"]}

    def act(observations):
        seen = {
            (group, "observation"): np.stack([observations[one] for one in agents], 1)
            for group, agents in groups.items()
        }
        batch = TensorDict(seen, COPIES, next(policy.parameters()).device)
        with envs.set_exploration_type(envs.ExplorationType.RANDOM):
            chosen = policy(batch).cpu()
        return {
            agent: chosen[group, "action"][:, seat].numpy()
            for group, agents in groups.items()
            for seat, agent in enumerate(agents)
        }

    assert_both_sides_have_learned(act)
