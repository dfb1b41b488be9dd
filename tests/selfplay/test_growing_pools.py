"""Pools of many policies and many kinds, and pools that change under running games."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.selfplay.bids import Bids, constant, counter, pool_of, reactive, refill
from tests.selfplay.episodes import Recorder, assert_replays
from tests.support.compiles import counting_compiles
from zoo_bridge.policies import JaxPolicy
from zoo_bridge.runner.program import keep_programs
from zoo_bridge.selfplay import OpponentWrapper

AT_ONCE = Bids(steps=3, at_once=True)


def test_each_copy_gets_its_own_policys_moves_at_any_pool_size_with_few_compiles():
    pool = pool_of(AT_ONCE, first=reactive(1000))
    recorder = Recorder(OpponentWrapper(AT_ONCE, pool), copies=37)
    snapshots = [reactive(seed) for seed in range(120)]
    episodes = recorder.play(3)
    with counting_compiles() as compiles:
        for index, policy in enumerate(snapshots):
            pool.add(str(index), policy)
            finished = recorder.play(1)
            if index in (5, 23, 62, 65, 98, 119):
                episodes += finished
    assert compiles.count <= 2, compiles.names
    assert len(episodes) == 7 * 37
    assert len({episode.opponent for episode in episodes}) > 50
    for episode in episodes:
        assert_replays(AT_ONCE, episode, [pool[episode.opponent]])

    # With a cap, it reuses its slots and never compiles again.
    refill(pool, max_size=2, **{"0": snapshots[0]})
    recorder.reset(0)
    with counting_compiles() as compiles:
        for index in range(1, 150):
            pool.add(str(index), snapshots[index % 120])
            for episode in recorder.play(1)[:1]:
                assert_replays(AT_ONCE, episode, [snapshots[int(episode.opponent) % 120]])
    assert compiles.names == []


def test_running_games_carry_on_through_a_new_architecture_and_a_new_kind_of_memory():
    def two_bids(_, memory, observation, mask, key):
        return {"queue": memory["queue"][::-1]}, memory["queue"][0]

    pool = pool_of(AT_ONCE, counting=counter(2, 3))
    recorder = Recorder(OpponentWrapper(AT_ONCE, pool), copies=12)
    recorder.play(1)
    pool.add("reactive", reactive(0))
    pool.add("swapping", JaxPolicy(two_bids, memory={"queue": np.array([4, 9], np.int32)}))
    running = recorder.play(2)
    assert [(e.opponent, *e.opposing_moves) for e in running] == [("counting", 2, 5, 8)] * 12
    later = recorder.play(9)
    assert {episode.opponent for episode in later} == set(pool.ids)
    for episode in later:
        assert_replays(AT_ONCE, episode, [pool[episode.opponent]])


@pytest.mark.parametrize("recurrent", [False, True])
def test_memory_grows_with_pool_plus_copies_and_not_with_their_product(recurrent):
    def bid(weights, observation, mask, key):
        return (jnp.tanh(jnp.resize(observation, 256) @ weights) @ weights[:, :13]).argmax()

    def remembering(weights, memory, *seen):
        return memory + 1, bid(weights, *seen)

    weights = np.ones((256, 256), np.float32)
    policy = JaxPolicy(remembering, weights, memory=0) if recurrent else JaxPolicy(bid, weights)
    env = OpponentWrapper(AT_ONCE, pool_of(AT_ONCE, **{str(index): policy for index in range(64)}))
    copies = 2048

    def step_and_restart(env, state, key):
        return env.restart(env.step(state, {"agent_0": jnp.int32(0)}, key)[0], key)

    keys = jax.ShapeDtypeStruct((copies, 2), np.uint32)
    state, _ = jax.eval_shape(jax.vmap(env.reset), keys)
    program = jax.jit(jax.vmap(step_and_restart, (None, 0, 0))).lower(env, state, keys).compile()
    memory = program.memory_analysis()
    # A gather of each copy's weights would take 32 times the pool.
    assert memory.argument_size_in_bytes < 64 * weights.nbytes + copies * 1024
    assert memory.temp_size_in_bytes < 8 * weights.nbytes + copies * 4096


def test_another_pool_of_the_same_kind_compiles_nothing_and_plays_its_own_policies():
    game = Bids(steps=2, at_once=True)
    keep_programs(game)
    Recorder(OpponentWrapper(game, pool_of(game, first=constant(1))), 4).play(1)
    gc.collect()
    with counting_compiles() as compiles:
        episodes = Recorder(OpponentWrapper(game, pool_of(game, other=constant(2))), 4).play(2)
    assert compiles.names == []
    assert {(e.opponent, *e.opposing_moves) for e in episodes} == {("other", 2, 2)}
