"""What SB3 stores, loads and evaluates with is what the model learned with."""

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import A2C, DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import zoo_bridge as zb
from tests.adapters.games import assert_same
from tests.ecosystem.games import Drawn
from zoo_bridge.wrappers import NormalizeVecReward, RunningNormalizeObservation, TimeLimit

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BOARD = Drawn(1, Dict({"board": Box(0, 1, (4,), bool), "score": Box(0, 9, (1,), np.int32)}))
FLAT_BOARD = Drawn(1, Box(0, 1, (4,), bool))
NORMALIZED = NormalizeVecReward(RunningNormalizeObservation(Drawn(1)))


def batched(game):
    return zb.to_sb3(game, 1)


def looped(game):
    return DummyVecEnv([lambda: Monitor(zb.to_gymnasium(game))])


def adapter_of(venv):
    return venv.envs[0].unwrapped if isinstance(venv, DummyVecEnv) else venv


def count_of(venv):
    return round(float(adapter_of(venv).get_statistics()["observation"]["count"]))


@pytest.fixture(scope="module", autouse=True)
def _shared_compiled_code():
    alive = [make(game) for make in (batched, looped) for game in (FLAT_BOARD, NORMALIZED)]
    yield
    alive.clear()


@pytest.mark.parametrize("make", [batched, looped, lambda game: VecFrameStack(batched(game), 2)])
def test_under_vec_normalize_the_buffer_holds_what_the_policy_saw(make, tmp_path):
    venv = VecNormalize(make(FLAT_BOARD))
    A2C("MlpPolicy", venv).learn(5).save(tmp_path / "model")
    model = A2C.load(tmp_path / "model", env=venv, force_reset=False)
    assert model.observation_space.dtype == bool
    seen = []
    model.policy.register_forward_pre_hook(lambda _, given: seen.append(given[0].numpy().copy()))
    model.learn(10, reset_num_timesteps=False)
    np.testing.assert_array_equal(model.rollout_buffer.observations, np.concatenate(seen[-5:]))


def test_under_vec_normalize_a_replay_buffer_holds_the_true_last_observations():
    def stored(wrap):
        options = {"buffer_size": 40, "learning_starts": 99, "seed": 0}
        return DQN("MultiInputPolicy", wrap(batched(BOARD)), **options).learn(32).replay_buffer

    alive = batched(BOARD)
    plain, normalized = stored(lambda venv: venv), stored(VecNormalize)
    for key in alive.observation_space:
        np.testing.assert_allclose(
            normalized.next_observations[key], plain.next_observations[key], atol=1e-5
        )
    assert plain.observations["board"].dtype == bool


@pytest.mark.parametrize("make", [batched, looped])
def test_a_loaded_model_keeps_the_statistics_and_a_new_one_starts_afresh(make, tmp_path):
    venv = make(NORMALIZED)
    for _ in range(2):
        A2C("MlpPolicy", venv, seed=0).learn(20).save(tmp_path / "model")
        assert count_of(venv) == 20
    model = A2C.load(tmp_path / "model", env=venv).learn(10)
    assert count_of(venv) == 30
    venv.seed(5)
    evaluate_policy(model, venv, n_eval_episodes=1)
    assert count_of(venv) > 30

    with pytest.warns(UserWarning, match="statistics of its environment are blank"):
        A2C.load(tmp_path / "model", env=make(NORMALIZED)).learn(5)


def test_a_loaded_model_keeps_the_statistics_through_the_users_own_reset(tmp_path):
    venv = batched(NORMALIZED)
    A2C("MlpPolicy", venv, seed=0).learn(20).save(tmp_path / "model")
    A2C.load(tmp_path / "model", env=venv).get_env().reset()
    assert count_of(venv) == 20


@pytest.mark.parametrize("make", [batched, looped])
def test_evaluation_uses_the_statistics_of_training(make):
    training, scoring, blank, own = (make(NORMALIZED) for _ in range(4))
    callback = EvalCallback(scoring, n_eval_episodes=2, eval_freq=10, verbose=0)
    model = A2C("MlpPolicy", training, seed=0).learn(20, callback)
    learned = adapter_of(training).get_statistics()
    assert_same(adapter_of(scoring).get_statistics(), learned)

    given = {"observation": {**learned["observation"], "count": 7.0}}
    adapter_of(own).set_statistics(given, frozen=True)
    evaluate_policy(model, own, n_eval_episodes=1)
    assert count_of(own) == 7
    with pytest.warns(UserWarning, match="evaluated, but the observation statistics"):
        evaluate_policy(model, blank, n_eval_episodes=1)

    model.set_env(scoring)
    model.learn(5)
    assert count_of(scoring) == 25


class Reach(zb.Env):
    """Walks along a line, and pays -1 wherever it is not at its goal."""

    agents = ("walker",)

    def observation_space(self, agent):
        return Dict(
            dict.fromkeys(("observation", "achieved_goal", "desired_goal"), Box(-9, 9, (1,)))
        )

    def action_space(self, agent):
        return Discrete(2)

    def compute_reward(self, achieved, desired, info):
        return -1.0 * jnp.not_equal(achieved, desired)[..., 0]

    def reset(self, key):
        return self._at(jnp.zeros(1))

    def step(self, place, actions, key):
        return self._at(place + 2 * actions["walker"] - 1)

    def _at(self, place):
        seen = {"observation": place, "achieved_goal": place, "desired_goal": jnp.full(1, 2.0)}
        flags = dict.fromkeys(("terminated", "truncated"), jnp.zeros(1, bool))
        return place, zb.TimeStep(observation={"walker": seen}, reward=-1.0 * (place != 2), **flags)


@pytest.mark.parametrize("make", [lambda game: zb.to_sb3(game, 2), zb.to_gymnasium])
def test_hindsight_replay_pays_what_the_game_would(make):
    env = make(TimeLimit(Reach(), 5))
    if make is zb.to_gymnasium:
        check_env(env, warn=False)
    options = {"learning_starts": 20, "buffer_size": 100, "seed": 0}
    model = DQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **options).learn(32)
    batch = model.replay_buffer.sample(64)
    missed = batch.next_observations["achieved_goal"] != batch.observations["desired_goal"]
    assert batch.rewards.tolist() == (-1.0 * missed).tolist()
    assert set(batch.rewards.ravel().tolist()) == {-1, 0}


@pytest.mark.parametrize("wrapper", [RunningNormalizeObservation, NormalizeVecReward])
def test_hindsight_rewards_are_refused_where_a_wrapper_would_make_them_wrong(wrapper):
    venv = zb.to_sb3(wrapper(Reach()), 1)
    with pytest.raises(zb.ZooBridgeError, match=f"{wrapper.__name__} changes the goals or rewards"):
        venv.env_method("compute_reward", np.zeros((1, 1)), np.zeros((1, 1)), [{}])
