import gymnasium
import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from tests.wrappers.games import IMAGE, NESTED, THREE, VECTOR, Toy
from tests.wrappers.rollouts import (
    COPIES,
    STEPS,
    assert_close,
    assert_observations_in_space,
    at,
    moments,
    play,
)
from zoo_bridge.wrappers import (
    AddIDToObs,
    FlattenObservation,
    FrameStack,
    MaskInObservation,
    NormalizeObservation,
)

MIXED = Toy((VECTOR, IMAGE, NESTED), (THREE, MultiDiscrete([2, 3]), THREE), masks=True)


@pytest.fixture(scope="module")
def bare():
    return play(MIXED)[0]


def observed(env):
    trace, _ = play(env)
    assert_observations_in_space(env, trace)
    return trace


def test_flatten_agrees_with_gymnasium(bare):
    env = FlattenObservation(MIXED)
    trace = observed(env)
    for agent in env.agents:
        space = MIXED.observation_space(agent)
        assert_close(env.observation_space(agent).high, gymnasium.spaces.flatten_space(space).high)
        for moment in moments():
            expected = gymnasium.spaces.flatten(space, at(bare.observation[agent], *moment))
            assert_close(trace.observation[agent][moment], expected)
    assert_close(trace.info["final_global_state"], bare.info["final_global_state"]["clock"])
    assert env.state_space == Box(0, 5, (2,), np.float32)


def test_ids_join_vectors_images_and_dicts(bare):
    env = AddIDToObs(MIXED, num_agents=4)
    trace = observed(env)
    for moment in moments():
        seen, raw = at(trace.observation, *moment), at(bare.observation, *moment)
        assert_close(seen["zoe"], np.append(raw["zoe"], [1, 0, 0, 0]))
        assert_close(seen["abe"], np.dstack([raw["abe"], np.tile([0, 255, 0, 0], (2, 3, 1))]))
        assert_close(seen["max"], {**raw["max"], "agent_id": np.array([0, 0, 1, 0])})
    assert env.observation_space("abe") == Box(0, 255, (2, 3, 7), np.uint8)


def test_ids_join_grids_tuples_and_discrete_values():
    game = Toy((Box(0, 1, (2, 2), bool), Tuple([THREE]), THREE), (THREE,) * 3)
    seen, raw = (
        at(trace.observation, 3, 1) for trace in (observed(AddIDToObs(game)), play(game)[0])
    )
    assert_close(seen["zoe"], np.dstack([raw["zoe"], np.tile([1, 0, 0], (2, 2, 1))]))
    assert_close(seen["abe"], (*raw["abe"], np.array([0, 1, 0])))
    assert_close(seen["max"], (raw["max"], np.array([0, 0, 1])))


def test_bounds_map_onto_the_range_for_each_agent_and_the_state(bare):
    env = NormalizeObservation(MIXED, low=-2, high=4)
    trace, raw = observed(env), bare.observation

    def mapped(values, low, high):
        return -2 + 6 * (values.astype(float) - low) / (high - low)

    assert_close(trace.observation["zoe"], mapped(raw["zoe"], VECTOR.low, VECTOR.high))
    assert_close(trace.observation["abe"], mapped(raw["abe"], 0, 255))
    nested = raw["max"]
    expected = {
        "where": mapped(nested["where"], -3, 5),
        "bag": (*nested["bag"][:2], mapped(nested["bag"][2], 0, 9)),
        "grid": mapped(nested["grid"], 0, 1),
        "dice": nested["dice"],
    }
    assert_close(trace.observation["max"], expected)
    clock = bare.info["final_global_state"]["clock"]
    assert_close(trace.info["final_global_state"]["clock"], mapped(clock, 0, 5))
    assert env.state_space["clock"] == Box(-2, 4, (2,), np.float32)


def test_missing_and_equal_bounds_give_no_nan():
    largest = np.finfo(np.float32).max
    space = Box(
        np.float32([-np.inf, 0, -largest, 7, 0]), np.float32([np.inf, np.inf, largest, 7, 2])
    )
    game = Toy((space,), (THREE,))
    seen, raw = (
        t.observation["zoe"] for t in (observed(NormalizeObservation(game)), play(game)[0])
    )
    assert_close(seen, np.dstack([raw[..., :3], 0 * raw[..., 3], raw[..., 4] - 1]))


def last_frames(trace, agent, copy, count, counts_as_frame=lambda step: True):
    history = []
    for step in range(1 + STEPS):
        frame = at(trace.observation[agent], step, copy)
        if step == 0 or trace.done[step, copy]:
            history = [frame] * count
        yield step, [*history, frame][-count:]
        if counts_as_frame(step):
            history.append(frame)


def test_frames_stack_oldest_first_and_restart_with_the_episode(bare):
    env = FrameStack(MIXED, 3)
    trace = observed(env)
    for copy in range(COPIES):
        for agent in ("zoe", "abe"):
            for step, frames in last_frames(bare, agent, copy, 3):
                assert_close(trace.observation[agent][step, copy], np.concatenate(frames, axis=-1))
        for step, frames in last_frames(bare, "max", copy, 3):
            seen = at(trace.observation["max"], step, copy)
            assert_close(seen["grid"], np.dstack([frame["grid"] for frame in frames]))
            assert_close(seen["bag"][0], np.array([frame["bag"][0] for frame in frames]))
    assert env.observation_space("abe") == Box(0, 255, (2, 3, 9), np.uint8)
    assert env.observation_space("max")["bag"][0] == MultiDiscrete([3] * 3, start=[1] * 3)


def test_in_turns_the_earlier_frames_are_the_agents_own():
    game = Toy(turn_based=True)
    trace, raw = observed(FrameStack(game, 2)), play(game)[0]
    for copy, seat in np.ndindex(COPIES, 2):
        agent = game.agents[seat]
        for step, frames in last_frames(raw, agent, copy, 2, raw.acting[:, copy, seat].item):
            assert_close(trace.observation[agent][step, copy], np.concatenate(frames))


def test_the_mask_moves_into_the_observation(bare):
    trace = observed(MaskInObservation(MIXED))
    for agent in MIXED.agents:
        expected = {"observation": bare.observation[agent], "action_mask": bare.action_mask[agent]}
        assert_close(trace.observation[agent], expected)
        assert trace.observation[agent]["action_mask"].dtype == np.int8
    assert_close(trace.action_mask, bare.action_mask)


def test_without_masks_an_actor_may_do_anything_and_who_waits_one_thing():
    trace = observed(MaskInObservation(Toy(actions=(Discrete(4),) * 2, turn_based=True)))
    legal = trace.observation["zoe"]["action_mask"].sum(axis=-1)
    np.testing.assert_array_equal(legal, np.where(trace.acting[..., 0], 4, 1))


def test_one_space_serves_with_and_without_x64():
    env, kept = FlattenObservation(Toy((MultiDiscrete([2, 3]),), (THREE,))), []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            kept.append(reset := jax.jit(jax.vmap(jax.jit(lambda key: env.reset(key)))))
            (seen,) = reset(jax.random.split(jax.random.key(0), 2))[1].observation.values()
        assert np.asarray(seen).sum(axis=1).tolist() == [2, 2]
