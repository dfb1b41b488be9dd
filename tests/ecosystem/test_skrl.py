"""skrl's multi-agent trainers on `to_parallel_vector`."""

import numpy as np
import pytest
import torch

import zoo_bridge as zb
from tests.ecosystem.consumers import require, run_example
from tests.ecosystem.tag import assert_both_sides_have_learned
from tests.wrappers.games import PUSH, THREE, VECTOR, Toy

require("skrl")
wrap_env = require("skrl.envs.wrappers.torch").wrap_env


@pytest.mark.parametrize(
    ("wrapper", "array"), [("pettingzoo", "numpy"), ("isaaclab-multi-agent", "torch")]
)
def test_its_wrappers_pass_on_what_the_game_gives(wrapper, array):
    game = Toy([VECTOR, VECTOR], [PUSH, THREE])
    env = wrap_env(zb.to_parallel_vector(game, 4, array=array), wrapper, verbose=False)
    twin = zb.to_parallel_vector(game, 4)
    env.reset()
    twin.set_state(env.get_state())
    for _ in range(8):
        actions = {"zoe": torch.ones(4, 2), "abe": torch.full((4, 1), 2)}
        for theirs, ours in zip(env.step(actions)[:4], twin.step(actions)[:4], strict=True):
            for agent in env.agents:
                np.testing.assert_array_equal(theirs[agent].cpu(), ours[agent].reshape(4, -1))
        np.testing.assert_array_equal(env.state()["abe"].cpu(), twin.state()["clock"])


def test_the_example_learns():
    mappo = run_example("skrl")

    def act(observations):
        seen = {a: torch.tensor(one, device=mappo.device) for a, one in observations.items()}
        return {a: mappo.policies[a].act({"observations": seen[a]})[0].cpu().numpy() for a in seen}

    assert_both_sides_have_learned(act)
