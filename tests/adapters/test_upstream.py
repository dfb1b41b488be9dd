"""From the same state and actions, an adapter gives the numbers of the suite stepped directly."""

import jax
import numpy as np
import pytest

import zoo_bridge as zb
from zoo_bridge.core.seeds import key_at


@pytest.mark.parametrize(
    "name", ["MPE_simple_spread_v3", pytest.param("HeuristicEnemySMAX", marks=pytest.mark.sweep)]
)
def test_jaxmarl(name):
    pytest.importorskip("jaxmarl")
    game = zb.make(f"jaxmarl/{name}", max_cycles=6)
    env, agents = zb.to_vector(game, 2, "SameStep"), game.agents
    step = jax.jit(jax.vmap(game.upstream.step_env))
    env.reset(seed=0)
    rng = np.random.default_rng(0)
    for count in range(1, 13):
        state = env._runner.game_states("a test")
        keys = jax.vmap(key_at)(env.get_state()["copies"]["position"] + np.uint32([0, 1]))
        actions = (rng.random(env.action_masks().shape) * env.action_masks()).argmax(axis=1)
        by_agent = dict(zip(agents, actions.reshape(2, -1).T, strict=True))
        expected, _, paid, done, _ = step(keys, state, by_agent)
        seen, reward, terminated, truncated, info = env.step(actions)
        assert truncated.tolist() == [count % 6 == 0] * env.num_envs
        assert truncated.all() == done["__all__"].all()
        assert not terminated.any()
        seen = np.stack(info["final_obs"]) if truncated.any() else seen
        for ours, theirs in ((seen, expected), (reward, paid)):
            theirs = np.stack([theirs[agent] for agent in agents], axis=1)
            np.testing.assert_allclose(ours, theirs.reshape(ours.shape), atol=1e-5)


def test_pgx():
    pytest.importorskip("pgx")
    game = zb.make("pgx/tic_tac_toe")
    env, step, rng = zb.to_aec(game), jax.jit(game.upstream.step), np.random.default_rng(0)
    for seed in range(10):
        env.reset(seed=seed)
        state = jax.jit(game.upstream.init)(jax.random.key(seed))
        first, paid = int(state.current_player), {}
        for agent in env.agent_iter():
            seen, paid[agent], terminated, truncated, info = env.last()
            assert (terminated, truncated) == (state.terminated, False)
            if terminated:
                env.step(None)
                continue
            if state._step_count == 0:
                opener = agent
            np.testing.assert_array_equal(seen, state.observation)
            np.testing.assert_array_equal(info["action_mask"], state.legal_action_mask)
            action = rng.choice(np.flatnonzero(info["action_mask"]))
            env.step(action)
            state = step(state, action)
        assert paid[opener] == state.rewards[first] == -paid[({*paid} - {opener}).pop()]
