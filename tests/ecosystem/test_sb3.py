"""Stable-Baselines3's algorithms, vector wrappers and evaluation on `to_sb3`, with no warning."""

import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecCheckNan,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

import zoo_bridge as zb
from tests.ecosystem.games import Drawn, episode_totals
from tests.wrappers.games import PUSH

pytestmark = pytest.mark.filterwarnings("error", "ignore::pytest.PytestUnraisableExceptionWarning")

SOLO = Drawn(1)
ON_POLICY = {"n_steps": 16, "batch_size": 32, "n_epochs": 1}
OFF_POLICY = {"learning_starts": 16, "batch_size": 16, "buffer_size": 256}


@pytest.fixture(scope="module")
def envs():
    return {
        "solo": zb.to_sb3(SOLO, 2),
        "continuous": zb.to_sb3(Drawn(action=PUSH), 2),
        # With strict, an action that ignored its mask would raise.
        "masked": zb.to_sb3(Drawn(masks=True, knockout=True), 2, strict=True),
    }


@pytest.fixture(scope="module")
def looped():
    """The same games as `envs["solo"]`, batched by SB3 itself."""
    return DummyVecEnv([lambda: Monitor(zb.to_gymnasium(SOLO))] * 2)


def play(venv, steps=20):
    venv.seed(1)
    venv.reset()
    return [venv.step(np.array([step % 3, 0])) for step in range(steps)]


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


@pytest.mark.parametrize(
    ("algorithm", "kind", "options"),
    [
        (PPO, "continuous", ON_POLICY),
        (A2C, "solo", {}),
        (DQN, "solo", OFF_POLICY),
        (SAC, "continuous", OFF_POLICY),
        (TD3, "continuous", OFF_POLICY),
        (MaskablePPO, "masked", ON_POLICY),
        (RecurrentPPO, "solo", ON_POLICY),
    ],
)
def test_an_algorithm_trains_and_a_seed_repeats_it(envs, algorithm, kind, options):
    def trained():
        policy = "MlpLstmPolicy" if algorithm is RecurrentPPO else "MlpPolicy"
        model = algorithm(policy, envs[kind], seed=0, policy_kwargs={"net_arch": [8]}, **options)
        before = weights(model)
        model.learn(64)
        assert not torch.equal(weights(model), before)
        assert {episode["l"] for episode in model.ep_info_buffer} <= {2, 3, 4, 5}
        assert model.ep_info_buffer
        return weights(model)

    assert torch.equal(trained(), trained())


def test_ppo_learns_exactly_what_it_learns_on_sb3_s_own_batch(envs, looped):
    ours, theirs = (
        weights(PPO("MlpPolicy", venv, seed=0, **ON_POLICY).learn(96))
        for venv in (envs["solo"], looped)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "wrap",
    [
        VecNormalize,
        lambda venv: VecFrameStack(venv, 3),
        lambda venv: VecCheckNan(venv, raise_exception=True),
    ],
)
def test_a_wrapper_gives_the_same_as_on_sb3_s_own_batch(envs, looped, wrap):
    endings = set()
    for ours, theirs in zip(play(wrap(envs["solo"])), play(wrap(looped)), strict=True):
        for found, expected in zip(ours[:3], theirs[:3], strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
        for slot in np.flatnonzero(ours[2]):
            found, expected = ours[3][slot], theirs[3][slot]
            for key in ("terminal_observation", "TimeLimit.truncated"):
                np.testing.assert_allclose(found[key], expected[key], rtol=1e-4, atol=1e-5)
            endings.add(found["TimeLimit.truncated"])
    assert endings == {False, True}


@pytest.mark.parametrize("between", [lambda venv: venv, lambda venv: VecFrameStack(venv, 2)])
def test_vec_monitor_writes_the_true_episodes(envs, between, tmp_path):
    venv = VecMonitor(between(envs["solo"]), str(tmp_path))
    play(venv)
    venv.results_writer.close()
    written = load_results(str(tmp_path))[["r", "l"]].to_numpy()
    for episode in episode_totals(SOLO, [1, 2], 3).reshape(-1, 2):
        assert np.isclose(written, episode, atol=1e-4).all(axis=1).any()


@pytest.mark.parametrize("wrap", [lambda venv: venv, VecMonitor, VecNormalize])
def test_evaluate_policy_reports_the_game_s_own_returns(envs, wrap):
    venv = wrap(envs["solo"])
    model = PPO("MlpPolicy", venv, seed=1)
    found = evaluate_policy(model, venv, n_eval_episodes=6, return_episode_rewards=True)
    expected = episode_totals(SOLO, [1, 2], 3).reshape(-1, 2).tolist()
    np.testing.assert_allclose(sorted(zip(*found, strict=True)), sorted(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "kind", "callback_class"),
    [(PPO, "solo", EvalCallback), (MaskablePPO, "masked", MaskableEvalCallback)],
)
def test_eval_callbacks_follow_normalisation_and_keep_the_best_model(
    envs, algorithm, kind, callback_class, tmp_path
):
    training = VecNormalize(envs[kind])
    evaluation = VecNormalize(zb.to_sb3(envs[kind].game.unwrapped, 2, seed=9), training=False)
    callback = callback_class(
        evaluation, eval_freq=8, n_eval_episodes=4, best_model_save_path=tmp_path, verbose=0
    )
    algorithm("MlpPolicy", training, seed=0, **ON_POLICY).learn(64, callback=callback)
    np.testing.assert_array_equal(evaluation.obs_rms.mean, training.obs_rms.mean)
    algorithm.load(tmp_path / "best_model.zip", env=training).learn(32)
    training.save(tmp_path / "statistics.pkl")
    loaded = VecNormalize.load(tmp_path / "statistics.pkl", envs[kind])
    np.testing.assert_array_equal(loaded.obs_rms.var, training.obs_rms.var)
