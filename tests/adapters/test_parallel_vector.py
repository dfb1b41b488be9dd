"""`to_parallel_vector`, held to single copies in `to_parallel`."""

import functools
import pickle

import jax
import numpy as np
import pytest
from gymnasium.spaces import Discrete

import zoo_bridge as zb
from tests.adapters.games import ACTION, CLOCK, assert_same, clock, flags_of
from tests.wrappers.games import NESTED, PUSH, THREE, VECTOR, Toy
from zoo_bridge.core.errors import InvalidActionError, ResetNeededError
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.selfplay import OpponentWrapper, Population

COPIES = 3
unequal = functools.cache(lambda: Toy([VECTOR, NESTED], [PUSH, THREE]))


def row(tree, index):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[index], tree)


def assert_equal(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


def zeros(env):
    return {agent: np.zeros(env.num_envs, int) for agent in env.agents}


@pytest.mark.parametrize("array", ["numpy", "torch", pytest.param("jax", marks=pytest.mark.sweep)])
def test_each_copy_plays_the_episodes_of_a_single_environment(array):
    kind = {"numpy": np.ndarray, "jax": jax.Array}.get(array) or pytest.importorskip(array).Tensor
    env = zb.to_parallel_vector(unequal(), COPIES, array=array, global_state=True)
    singles = [zb.to_parallel(unequal()) for _ in range(COPIES)]

    def on_host(result):
        assert all(isinstance(leaf, kind) for leaf in jax.tree.leaves(result))
        return jax.tree.map(
            lambda leaf: np.asarray(leaf.cpu() if array == "torch" else leaf), result
        )

    observations, _ = on_host(env.reset(seed=5))
    for index, single in enumerate(singles):
        assert_equal(row(observations, index), single.reset(seed=5 + index)[0])
    ends = 0
    for _ in range(8):
        actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        observations, *outcomes, infos = on_host(env.step(actions))
        for index, single in enumerate(singles):
            seen, *expected, theirs = single.step(row(actions, index))
            assert_equal(row(outcomes, index), expected)
            own = row(infos, index)
            if not single.agents:
                ends += 1
                assert all(own[agent]["_final_obs"] for agent in own)
                assert_equal({agent: own[agent]["final_obs"] for agent in own}, seen)
                own = {agent: own[agent]["final_info"] for agent in own}
            assert_equal(own["abe"]["global_state"], single.state())
            assert_equal(own["abe"]["actions"]["zoe"], theirs["abe"]["actions/zoe"])
            assert own["abe"]["seat"] == 1
            if not single.agents:
                seen = single.reset()[0]
            assert_equal(row(observations, index), seen)
            assert_equal(row(on_host(env.state()), index), single.state())
    assert ends >= COPIES


def test_the_spaces_come_batched_and_single():
    env = zb.to_parallel_vector(unequal(), COPIES)
    observations, _ = env.reset(seed=0)
    assert all(observations[agent] in env.observation_space(agent) for agent in env.agents)
    assert env.single_action_space("abe") == env.action_spaces["abe"] == Discrete(3)
    assert env.action_space("zoe").shape == (COPIES, 2)


def test_an_agent_that_is_out_waits_for_its_copy_and_its_mask_counts_no_more():
    env = zb.to_parallel_vector(clock(knockout=True), 1, strict=True)
    assert env.reset(seed=0)[1]["abe"]["action_mask"].tolist() == [[0, 1, 1]]
    with pytest.raises(InvalidActionError, match="abe's action in sub-environment 0 is 0"):
        env.step({"zoe": [1], "abe": [0]})
    _, rewards, terminated, _, infos = env.step({"zoe": [1], "abe": [1]})
    assert (rewards["abe"], terminated["abe"], infos["abe"]["active"]) == (11, False, False)
    for now in range(1, 4):
        _, rewards, terminated, truncated, _ = env.step({"zoe": [(now + 1) % 3], "abe": [now % 3]})
        assert rewards["abe"] == 0
        assert terminated["abe"] == terminated["zoe"] | truncated["zoe"]
        if terminated["abe"]:
            return
    pytest.fail("the episode did not end")


def test_without_autoreset_finished_copies_are_reset_by_a_mask():
    env = zb.to_parallel_vector(clock(), COPIES, "Disabled")
    env.reset(seed=0)
    done = np.zeros(COPIES, bool)
    while not done.any():
        observations, _, terminated, truncated, _ = env.step(zeros(env))
        assert_equal((terminated["zoe"], truncated["zoe"]), flags_of(observations["zoe"]))
        done = terminated["zoe"] | truncated["zoe"]
    with pytest.raises(ResetNeededError, match=f"sub-environment {done.argmax()} is over"):
        env.step(zeros(env))
    after = env.reset(options={"reset_mask": done})[0]["zoe"][:, CLOCK]
    assert_equal(after, np.where(done, 0, observations["zoe"][:, CLOCK]))


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({"zoe": [0, 0, 0]}, r"each of \['zoe', 'abe'\]"),
        (np.zeros(6), "It got ndarray"),
        ({"zoe": [0, 0, 0], "abe": [0, 0]}, "for each of 3 sub-environments"),
        ({"zoe": [0, 0, 0], "abe": [0, 0, 3]}, "abe's action in sub-environment 2 is 3"),
    ],
)
def test_bad_actions_are_refused_and_change_nothing(actions, message):
    env = zb.to_parallel_vector(clock(), COPIES)
    env.reset(seed=0)
    with pytest.raises(InvalidActionError, match=message):
        env.step(actions)
    seen = env.step({"zoe": [0, 1, 2], "abe": np.ones((COPIES, 1))})[0]
    assert seen["zoe"][:, [CLOCK, ACTION]].tolist() == [[1, 0], [1, 1], [1, 2]]


def test_a_state_and_a_pickle_go_on_bit_for_bit():
    env, new = (zb.to_parallel_vector(clock(), COPIES) for _ in range(2))
    env.reset()
    env.step(zeros(env))
    new.set_state(env.get_state())
    clone = pickle.loads(pickle.dumps(env))
    expected = [env.step(zeros(env)) for _ in range(10)]
    for resumed in (new, clone):
        assert_same([resumed.step(zeros(env)) for _ in range(10)], expected)
    with pytest.raises(zb.ZooBridgeError):
        zb.to_vector(clock(), COPIES, "SameStep").set_state(env.get_state())


@pytest.mark.sweep
@pytest.mark.parametrize("array", ["numpy", "jax"])
def test_the_last_info_names_the_opponent(array):
    game = zb.make("zoo/rock_paper_scissors")
    pool = Population(game)
    pool.add("random", RandomPolicy())
    env = zb.to_parallel_vector(OpponentWrapper(game, pool), 2, array=array)
    env.reset(seed=0)
    assert list(env.step(zeros(env))[4]["agent_0"]["final_info"]["opponent_id"]) == ["random"] * 2
