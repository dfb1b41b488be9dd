"""`to_sb3`, against SB3's own `DummyVecEnv` and `Monitor`."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import zoo_bridge as zb
from tests.adapters.games import assert_same, clock
from tests.wrappers.games import NESTED, VECTOR, Toy

sb3 = pytest.importorskip("stable_baselines3")


def test_it_steps_as_dummy_vec_env_does():
    game = clock("solo")
    ours = zb.to_sb3(game, 3, seed=4)
    theirs = sb3.common.vec_env.DummyVecEnv(
        [lambda: sb3.common.monitor.Monitor(zb.to_gymnasium(game))] * 3
    )
    theirs.seed(4)
    assert_same(ours.reset(), theirs.reset())
    cut_off = set()
    for actions in np.random.default_rng(0).integers(0, 3, (30, 3)):
        *got, infos = ours.step(actions)
        *expected, expected_infos = theirs.step(actions)
        assert_same(got, expected)
        assert len(set(map(id, infos))) == 3
        for info, wanted in zip(infos, expected_infos, strict=True):
            for key in ("terminal_observation", "TimeLimit.truncated", "episode", "clock"):
                assert_same(info.get(key), wanted.get(key))
            cut_off.add(info["TimeLimit.truncated"])
        assert_same(*([i["clock"] for i in env.reset_infos] for env in (ours, theirs)))
    assert cut_off == {True, False}


def test_a_seed_applies_at_the_next_reset_only():
    env = zb.to_sb3(clock(), 3)
    assert env.seed(7) == [7, 7, 8, 8, 9, 9]
    first = env.reset()
    assert (env.reset() != first).any()
    env.seed(7)
    assert_same(env.reset(), first)


def test_masks_and_global_states_are_those_of_the_observation_to_act_on():
    env = zb.to_sb3(clock(), 3, seed=0, global_state=True)
    env.reset()
    for _ in range(8):
        seen, _, done, infos = env.step(np.zeros(6, int))
        assert_same(np.stack(env.env_method("action_masks")), np.arange(3) != seen[:, :1] % 3)
        for row, ended, info in zip(seen, done, infos, strict=True):
            assert info["global_state"].tolist() == row[:2].tolist()
            if ended:
                last = info["terminal_observation"]
                assert info["terminal_global_state"].tolist() == last[:2].tolist()


@pytest.mark.parametrize(
    ("observation", "action"),
    [
        (NESTED, Discrete(3, start=-1)),
        (
            Dict({"a.b": VECTOR, "keys": Box(0, 9, (2, 2, 2), np.uint8)}),
            MultiDiscrete([[2, 3]] * 2),
        ),
        (Box(0.0, 1.0, ()), Tuple([Box(-np.inf, np.inf, (2,)), Box(0.0, 1.0, ())])),
    ],
)
def test_ppo_learns_on_awkward_spaces_and_its_actions_are_mapped_back(observation, action):
    env = zb.to_sb3(Toy((observation,), (action,)), 2)
    policy = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
    sb3.PPO(policy, env, n_steps=6, batch_size=12, n_epochs=1, seed=0).learn(12)
    info = env.step(np.stack([env.action_space.sample() for _ in range(2)]))[3][0]
    reached = info["actions"]["zoe"]
    if isinstance(action, Tuple):
        reached = tuple(np.asarray(part) for part in reached.values())
    assert reached in action


def test_what_cannot_reach_the_compiled_game_is_refused():
    env = zb.to_sb3(clock(), 3)
    with pytest.raises(zb.ZooBridgeError, match="set_params"):
        env.set_attr("gravity", 3)
    with pytest.raises(zb.ZooBridgeError, match="slot by slot"):
        env.env_method("reset", indices=[0])
    with pytest.raises(ValueError, match="LinearizeReward"):
        zb.to_sb3(Toy(objectives=(2,)), 2)
    assert not env.has_attr("gravity")
