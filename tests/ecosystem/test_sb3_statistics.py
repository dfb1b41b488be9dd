"""What SB3 stores, loads and evaluates with is what the model learned with."""

import json
import pickle
import warnings
import zipfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from stable_baselines3 import A2C, DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import zoo_bridge as zb
from tests.adapters.games import assert_same
from tests.ecosystem.games import Drawn
from tests.support.children import run_python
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
    return venv.envs[0].unwrapped if isinstance(venv, DummyVecEnv) else venv.unwrapped


def count_of(venv):
    return round(float(adapter_of(venv).get_statistics()["observation"]["count"]))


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


@pytest.mark.parametrize(
    ("make", "game", "policy"),
    [(batched, BOARD, "MultiInputPolicy"), (looped, FLAT_BOARD, "MlpPolicy")],
)
def test_under_vec_normalize_a_replay_buffer_holds_the_true_observations(make, game, policy):
    def stored(venv):
        options = {"buffer_size": 40, "learning_starts": 99, "seed": 0}
        buffer = DQN(policy, venv, **options).learn(32).replay_buffer
        assert buffer.dones.sum() > 4
        return buffer.observations, buffer.next_observations

    venv = make(game)
    plain, normalized = stored(venv), stored(VecNormalize(venv))
    jax.tree.map(partial(np.testing.assert_array_equal, strict=True), normalized, plain)


def test_a_rare_piece_survives_the_clip_of_vec_normalize():
    def stored(venv):
        model = DQN("MlpPolicy", venv, buffer_size=40, learning_starts=99, seed=0).learn(32)
        return model.replay_buffer.next_observations

    venv = VecNormalize(batched(FLAT_BOARD), training=False)
    venv.obs_rms.mean[:], venv.obs_rms.var[:] = [1e-4, 1e-4, 1 - 1e-4, 1 - 1e-4], 1e-4
    np.testing.assert_array_equal(stored(venv), stored(venv.venv))


def test_sb3_is_changed_only_for_a_board_and_other_environments_do_not_notice():
    run_python(
        """
        import inspect, pickle, sys
        import gymnasium, numpy as np, stable_baselines3 as sb3
        from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
        import zoo_bridge as zb
        from tests.ecosystem.games import Drawn

        def members():
            modules = [m for name, m in sys.modules.items() if name.startswith(sb3.__name__)]
            classes = [c for m in modules for c in vars(m).values() if inspect.isclass(c)]
            return {(o, n): v for o in modules + classes for n, v in vars(o).items() if callable(v)}

        def changed():
            return sorted(key[1] for key, new in members().items() if before.get(key, new) != new)

        def foreign_buffer():
            game = gymnasium.wrappers.FlattenObservation(gymnasium.make("FrozenLake-v1"))
            model = sb3.A2C("MlpPolicy", VecNormalize(DummyVecEnv([lambda: game])), seed=0).learn(5)
            pickle.dumps(model.env.unnormalize_obs)
            return model.rollout_buffer.observations

        before, expected = members(), foreign_buffer()
        zb.to_sb3(zb.wrappers.RunningNormalizeObservation(Drawn(1)), 1), zb.to_gymnasium(Drawn(1))
        assert not changed()
        zb.to_sb3(Drawn(1, gymnasium.spaces.Box(0, 1, (4,), bool)), 1)
        assert changed() == ["_setup_learn", "_store_transition"]
        np.testing.assert_array_equal(foreign_buffer(), expected, strict=True)
        """
    )


@pytest.mark.parametrize("make", [batched, looped])
def test_no_seed_load_or_evaluation_discards_the_statistics(make, tmp_path):
    venv = make(NORMALIZED)
    A2C("MlpPolicy", venv, seed=0).learn(20).save(tmp_path / "model")
    venv.seed(123)
    venv.reset()
    assert count_of(venv) == 20
    if make is looped:
        adapter_of(venv).reset(seed=4)
    model = A2C.load(tmp_path / "model", env=venv).learn(10)
    assert count_of(venv) == 30
    venv.seed(5)
    evaluate_policy(model, venv, n_eval_episodes=1)
    assert count_of(venv) > 30


def test_without_sb3_a_seed_repeats_a_gymnasium_episode():
    env = zb.to_gymnasium(NORMALIZED)
    first, second = ((env.reset(seed=0)[0], env.step(0)[:2]) for _ in range(2))
    assert_same(first, second)


@pytest.mark.parametrize("make", [batched, looped])
def test_a_trained_model_is_refused_on_blank_or_missing_statistics(make, tmp_path):
    training, other = make(NORMALIZED), make(NORMALIZED)
    model = A2C("MlpPolicy", training, seed=0)
    evaluate_policy(model, other, n_eval_episodes=2)  # which gathers those of untrained play
    model.learn(20).save(tmp_path / "model")
    frozen = make(NORMALIZED)
    adapter_of(frozen).set_statistics(frozen=True)
    for venv in (other, frozen, make(NORMALIZED)):
        with pytest.raises(zb.ZooBridgeError, match="set_statistics"):
            evaluate_policy(model, venv, n_eval_episodes=1)
        with pytest.raises(zb.ZooBridgeError, match="set_statistics"):
            A2C.load(tmp_path / "model", env=venv).learn(5)
    with pytest.raises(zb.ZooBridgeError, match="Wrap it in RunningNormalizeObservation"):
        evaluate_policy(A2C.load(tmp_path / "model"), make(NORMALIZED.unwrapped))

    adapter_of(other).set_statistics(adapter_of(training).get_statistics(), frozen=True)
    evaluate_policy(model, other, n_eval_episodes=1)
    A2C.load(tmp_path / "model", env=other).learn(5)
    assert count_of(other) == 20


@pytest.mark.parametrize("wrap", [lambda venv: venv, VecMonitor])
def test_eval_callback_scores_on_the_statistics_of_training(wrap):
    training, scoring = (wrap(batched(NORMALIZED)) for _ in range(2))
    callback = EvalCallback(scoring, n_eval_episodes=2, eval_freq=10, verbose=0)
    model = A2C("MlpPolicy", training, seed=0).learn(20, callback)
    assert_same(scoring.get_statistics(), training.get_statistics())
    model.set_env(scoring)
    model.learn(5)
    assert count_of(scoring) == 25


def test_eval_callback_on_the_training_environment_does_not_freeze_it():
    venv = batched(NORMALIZED)
    A2C("MlpPolicy", venv).learn(10, EvalCallback(venv, n_eval_episodes=1, eval_freq=5, verbose=0))
    assert venv.training
    assert count_of(venv) > 10


@pytest.mark.parametrize(
    ("make", "game", "error"),
    [(batched, NORMALIZED.unwrapped, AssertionError), (looped, NORMALIZED, zb.ZooBridgeError)],
)
def test_eval_callback_picks_no_best_model_where_it_cannot_copy_them(make, game, error):
    callback = EvalCallback(make(game), eval_freq=5, verbose=0)
    warnings.filterwarnings("ignore", "Training and eval env are not of the same type")
    with pytest.raises(error, match=r"wrapped the same way|zb\.to_sb3"):
        A2C("MlpPolicy", make(NORMALIZED)).learn(10, callback)
    assert callback.best_mean_reward == -np.inf


def test_sb3_saves_and_loads_the_statistics_as_those_of_a_vec_normalize(tmp_path):
    venv = batched(NORMALIZED)
    callback = CheckpointCallback(20, tmp_path, "at", save_vecnormalize=True)
    A2C("MlpPolicy", venv).learn(20, callback)
    file = tmp_path / "at_vecnormalize_20_steps.pkl"
    loaded = VecNormalize.load(file, batched(NORMALIZED))
    assert_same(loaded.get_statistics(), venv.get_statistics())
    A2C.load(tmp_path / "at_20_steps.zip", env=loaded).learn(5)
    loaded.training = False
    clone = pickle.loads(pickle.dumps(loaded))
    assert_same(clone.step([0])[:3], loaded.step([0])[:3])
    assert count_of(loaded) == count_of(clone) == 25
    with pytest.raises(zb.ZooBridgeError, match="game with that wrapper"):
        VecNormalize.load(file, batched(NORMALIZED.unwrapped))


def test_a_replay_buffer_holds_what_the_policy_saw_or_the_stack_is_refused():
    stacked = VecFrameStack(batched(NORMALIZED), 2)
    with pytest.raises(zb.ZooBridgeError, match="norm_obs=False"):
        DQN("MlpPolicy", stacked, buffer_size=9).learn(1)
    for venv in (batched(NORMALIZED), VecNormalize(stacked, norm_obs=False, norm_reward=False)):
        model, seen = DQN("MlpPolicy", venv, buffer_size=9), []
        model.learn(8, lambda found, _, seen=seen: seen.append(found["new_obs"].copy()) or True)
        np.testing.assert_array_equal(model.replay_buffer.observations[1:8], seen[:7])


@pytest.mark.parametrize("make", [batched, looped])
def test_a_plain_zip_names_what_shaped_its_inputs(make, tmp_path):
    def record(model):
        model.save(tmp_path / "model.zip")
        with zipfile.ZipFile(tmp_path / "model.zip") as archive:
            return json.loads(archive.read("data"))["action_space"]["zoo_bridge"]

    venv = make(NORMALIZED)
    doubly = DQN("MlpPolicy", VecNormalize(venv), buffer_size=9).learn(1)
    stacked = A2C("MlpPolicy", VecFrameStack(venv, 2)).learn(5)
    normalizer = {"name": "RunningNormalizeObservation", "arguments": {"clip": 10, "epsilon": 1e-8}}
    expected = {"version": 1, "wrappers": [normalizer], "masks": False}
    assert record(stacked) == expected | {"vec_normalize": False}
    assert record(doubly) == expected | {"vec_normalize": True}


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
