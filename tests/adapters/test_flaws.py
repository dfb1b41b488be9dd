"""NaN, infinity and values that a cast would change: each is named, and none is kept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import zoo_bridge as zb
from tests.adapters.games import assert_same
from zoo_bridge import wrappers

SOUND, NAN_REWARD, INFINITE_REWARD, NAN_SEEN, INFINITE_SEEN, FRACTION, NAN_RAW = range(7)


class Flaky(zb.Env):
    """Each agent's action says what is wrong with its results. An episode has `steps` steps."""

    agents = ("zoe", "abe")

    def __init__(self, steps=1):
        self.steps = steps

    def observation_space(self, agent):
        return Dict({"level": Box(-np.inf, np.inf, (2,)), "lives": Box(0, 9, (1,), np.int8)})

    def action_space(self, agent):
        return Discrete(7)

    def reset(self, key):
        return self.step(jnp.int32(-1), dict.fromkeys(self.agents, SOUND), key)

    def step(self, clock, actions, key):
        chosen = jnp.array([actions[agent] for agent in self.agents])

        def values(unusual):
            return jnp.array([unusual.get(action, 1.0) for action in range(7)])[chosen]

        level = values({NAN_SEEN: np.nan, INFINITE_SEEN: np.inf})
        lives = values({FRACTION: 0.5})
        return clock + 1, zb.TimeStep(
            observation={
                agent: {"level": jnp.stack([level[seat], 3.0]), "lives": lives[seat, None]}
                for seat, agent in enumerate(self.agents)
            },
            reward=values({NAN_REWARD: np.nan, INFINITE_REWARD: -np.inf}),
            raw_reward=values({NAN_RAW: np.nan}),
            terminated=jnp.full(2, clock + 1 >= self.steps),
            truncated=jnp.zeros(2, bool),
        )


GAME = Flaky()
NORMALIZED = wrappers.NormalizeVecReward(wrappers.RunningNormalizeObservation(GAME), 0.5)
NOT_FINITE = {
    NAN_REWARD: "reward is not finite",
    INFINITE_REWARD: "reward is not finite",
    NAN_SEEN: r"observation\['level'\] is not finite",
    INFINITE_SEEN: r"observation\['level'\] is not finite",
}
CUT = {FRACTION: r"observation\['lives'\] holds a value that int8 would change"}


def in_slot_3(action):
    return np.array([SOUND, SOUND, SOUND, action, SOUND, SOUND])


@pytest.mark.parametrize(
    "options", [{"autoreset_mode": "SameStep"}, {"autoreset_mode": "NextStep", "array": "jax"}]
)
def test_the_error_names_game_copy_agent_and_field_and_the_statistics_stay(options):
    env = zb.to_vector(NORMALIZED, 3, **options)
    env.reset(seed=0)
    before = env.get_state()
    for action, words in NOT_FINITE.items():
        with pytest.raises(zb.ZooBridgeError, match=f"environment 1 of Flaky, abe's {words}"):
            env.step(in_slot_3(action))
        assert_same(env.get_state(), before)
    assert np.isfinite(env.step(in_slot_3(SOUND))[1]).all()


def test_one_copy_refuses_flaws_and_takes_whole_floats_for_integers():
    env = zb.to_parallel(GAME)
    assert_same(env.reset()[0]["abe"]["lives"], np.int8([1]))
    for action, words in (NOT_FINITE | CUT).items():
        with pytest.raises(ValueError, match=f"environment 0 of Flaky, abe's {words}"):
            env.step({"zoe": SOUND, "abe": action})


def test_the_ignored_step_of_a_finished_copy_is_no_error():
    env = zb.to_vector(NORMALIZED, 3, "NextStep", array="jax")
    env.reset(seed=0)
    env.step(in_slot_3(SOUND))
    assert not env.step(in_slot_3(NAN_REWARD))[1].any()


@pytest.mark.parametrize("wrap", [lambda game: game, wrappers.PadSpaces, wrappers.FrameStack])
def test_nothing_on_the_way_to_sb3_hides_a_flaw(wrap):
    pytest.importorskip("stable_baselines3")
    env = zb.to_sb3(wrap(GAME), 3)
    env.reset()
    for action, words in (CUT | {NAN_RAW: "raw reward is not finite"}).items():
        with pytest.raises(zb.ZooBridgeError, match=f"environment 1 of Flaky, abe's {words}"):
            env.step(in_slot_3(action))


def test_an_image_is_searched_where_it_feeds_statistics():
    class Blinded(Flaky):
        def observation_space(self, agent):
            return Box(-np.inf, np.inf, (10, 10, 3))

        def step(self, clock, actions, key):
            clock, timestep = super().step(clock, actions, key)
            seen = timestep.observation.items()
            images = {agent: jnp.full((10, 10, 3), parts["level"][0]) for agent, parts in seen}
            return clock, timestep.replace(observation=images)

    env = zb.to_vector(wrappers.RunningNormalizeObservation(Blinded()), 3)
    env.reset(seed=0)
    with pytest.raises(
        zb.ZooBridgeError, match="environment 1 of Blinded, abe's observation is not"
    ):
        env.step(in_slot_3(INFINITE_SEEN))


def test_in_pure_jax_the_statistics_are_those_of_the_finite_samples():
    env = wrappers.RunningNormalizeObservation(Flaky(steps=9))
    env = wrappers.VecEnv(wrappers.NormalizeVecReward(env, 0.5))
    keys, step = jax.random.split(jax.random.key(0), 5), jax.jit(env.step)
    state, _ = jax.jit(env.reset)(keys)
    sound = jnp.zeros(5, int)
    state, first = step(state, {"zoe": sound, "abe": jnp.arange(5)}, keys)
    assert np.isfinite(first.reward[:, 1]).tolist() == [True, False, False, True, True]
    seen = first.observation["abe"]["level"][:, 0]
    assert np.isfinite(seen).tolist() == [True, True, True, False, False]

    state, second = step(state, {"zoe": sound, "abe": sound}, keys)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(second))
    reward, observation = (env.statistics(state)[name] for name in ("reward", "observation"))
    returns = [2] * 3 + [3, 2, 2, 3, 3]
    np.testing.assert_allclose(
        [reward[field] for field in ("count", "mean", "var")],
        [8, np.mean(returns), np.var(returns)],
        rtol=1e-3,
    )
    assert round(float(observation["count"]["level"])) == 18
    np.testing.assert_allclose(observation["mean"]["level"], [1, 3], rtol=1e-4)
