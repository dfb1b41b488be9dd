"""The wrapper under the user's own jit, vmap and scan."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo_bridge as zb
from tests.selfplay.bids import Bids, constant, counter, pool_of, reactive, refill
from tests.support.compiles import counting_compiles
from zoo_bridge import wrappers
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.policies import JaxPolicy
from zoo_bridge.selfplay import OpponentWrapper, carried_over

GAME = Bids(steps=3, at_once=True)
COPIES = 6
KEYS = jax.random.split(jax.random.PRNGKey(0), COPIES)


def stack(pool):
    return wrappers.LogWrapper(wrappers.AutoReset(OpponentWrapper(GAME, pool, learner="player_0")))


@pytest.fixture(scope="module")
def against():
    """A pool of just these policies, in one stack that is compiled once for all tests."""
    pool = pool_of(GAME, a=constant(0))
    env = stack(pool)
    return lambda **policies: (refill(pool, **policies), env.refreshed())


@jax.jit
def reset(env):
    return jax.vmap(env.reset)(KEYS)[0]


@jax.jit
def scan_one_step(env, state):
    def step(state, keys):
        return jax.vmap(env.step)(state, {"player_0": jnp.zeros(COPIES, jnp.int32)}, keys)

    state, timesteps = jax.lax.scan(step, state, KEYS[None])
    return state, timesteps.info


def bids_of_next_step(env, state):
    """The new state, and the set of the opponents' bids."""
    state, info = scan_one_step(env, state)
    assert env.fault(jax.device_get(info)) is None
    return state, {int(log[log >= 0][-1]) for log in np.asarray(info["log"])[0, :, :, 1]}


def test_only_a_refreshed_env_follows_the_pool_and_it_compiles_nothing(against):
    pool, env = against(a=constant(1))
    newcomer = constant(5)
    state, _ = bids_of_next_step(env, reset(env))
    with counting_compiles() as compiles:
        pool.add("a", newcomer, replace=True)
        seen = {}
        for name, given in (("stale", env), ("fresh", env.refreshed())):
            now, seen[name] = state, []
            for _ in range(4):
                now, bids = bids_of_next_step(given, now)
                seen[name] += bids
    assert seen == {"stale": [1, 1, 1, 1], "fresh": [1, 1, 5, 5]}
    assert compiles.names == []


@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("chained", [False, True])
def test_running_games_keep_their_opponents_however_the_env_is_refreshed(
    against, with_state, chained
):
    pool, env = against(latest=constant(0))
    state, seen = reset(env), []
    for step in range(9):
        pool.add("latest", constant(step + 1), replace=True)
        fresh = env.refreshed(state if with_state else None)
        state, bids = bids_of_next_step(fresh, state)
        seen += bids
        env = fresh if chained else env
        del fresh
        gc.collect(0)
    assert seen == [0, 0, 0, 3, 3, 3, 6, 6, 6]


def test_given_the_state_a_refresh_lets_go_of_old_weights(against):
    pool, env = against(latest=constant(0))
    state, shapes = reset(env), jax.tree.map(jnp.shape, jax.tree.leaves(env))
    for _ in range(100):
        pool.add("latest", constant(1), replace=True)
        fresh = env.refreshed(state)
        state, _ = scan_one_step(fresh, state)
    assert jax.tree.map(jnp.shape, jax.tree.leaves(fresh)) == shapes


@pytest.mark.sweep
def test_a_scan_carries_on_through_new_kinds_of_memory():
    def doubling(_, memory, observation, mask, key):
        return 2 * memory, memory.sum()

    pool = pool_of(GAME, a=constant(0))
    env = stack(pool)
    state, seen = reset(env), []
    changes = {1: counter(4), 4: JaxPolicy(doubling, memory=np.ones(3, np.int32))}
    for step in range(9):
        if step in changes:
            pool.add("a", changes[step], replace=True)
        fresh = env.refreshed(state)
        state, bids = bids_of_next_step(fresh, carried_over(fresh, state))
        seen += bids
    assert seen == [0, 0, 0, 4, 5, 6, 3, 6, 12]


def test_a_fault_is_in_the_info_for_the_user_to_raise(against):
    _, env = against(broken=constant(99))
    _, info = scan_one_step(env, reset(env))
    error = env.fault(jax.device_get(info))
    assert isinstance(error, OpponentError)
    assert "'broken'" in str(error)


def test_one_copy_reports_its_result_once_and_then_stands_still():
    game = Bids(steps=2)
    env = OpponentWrapper(game, pool_of(game, a=reactive(0), b=constant(3))).pinned("b", "player_1")

    @jax.jit
    def play(env, key):
        def step(state, key):
            return env.step(state, {"agent_0": jnp.int32(5)}, key)

        return jax.lax.scan(step, env.reset(key)[0], jax.random.split(key, 3))[1]

    steps = jax.device_get(play(env, jax.random.key(0)))
    assert steps.info["match"]["finished"].tolist() == [True, False, False]
    assert steps.reward.ravel().tolist() == [2, 0, 0]
    assert steps.done.all()
    assert env.annotate(steps.info)["opponent_id"].tolist() == ["b"] * 3


def test_pins_reach_the_copies_of_a_vecenv():
    game = wrappers.VecEnv(wrappers.AutoReset(GAME))
    pool = pool_of(game, usual=constant(1), rare=constant(2))
    pool.spec.update_prob_list({"usual": 1})
    env = OpponentWrapper(game, pool, learner="player_0").pinned("rare", copies=[1, 2000])

    @jax.jit
    def first_rewards(env, keys):
        return env.step(env.reset(keys)[0], {"player_0": jnp.zeros(2100, int)}, keys)[1].reward

    rewards = np.asarray(first_rewards(env, jax.random.split(jax.random.key(0), 2100)))
    assert np.flatnonzero(rewards == -2).tolist() == [1, 2000]


def test_a_games_own_seat_is_kept_beside_the_learners():
    class Seated(zb.Wrapper):
        def reset(self, key):
            state, timestep = self.env.reset(key)
            return state, timestep.replace(info={"seat": jnp.int32(7)})

    game = Seated(GAME)
    env = OpponentWrapper(game, pool_of(game, a=constant(0)), learner="player_1")
    info = jax.jit(env.reset)(jax.random.key(0))[1].info
    assert (info["seat"], info["game_seat"]) == (1, 7)
