"""Fused rollouts against SB3's own collection, which is made to take the same actions."""

import warnings

import jax
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import MaskablePPO
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import zoo_bridge as zb
from tests.adapters.games import assert_same, clock
from tests.support.compiles import counting_compiles
from tests.wrappers.games import NESTED, PUSH, VECTOR, Toy
from zoo_bridge.fused import FusedMaskablePPO, FusedPPO

pytestmark = pytest.mark.filterwarnings("error:Fused")
SETTINGS = {"n_steps": 12, "batch_size": 12, "n_epochs": 1, "gamma": 0.9, "seed": 0}
PICTURE = Box(0, 255, (36, 36, 3), np.uint8)


class Recorder(BaseCallback):
    def __init__(self, stop_after=None):
        super().__init__()
        self.steps, self.buffers, self.stop_after = [], [], stop_after

    def _on_step(self):
        names = "new_obs", "rewards", "dones", "infos", "n_steps"
        copied = jax.tree.map(np.copy, [self.locals[name] for name in names])
        self.steps.append([*copied, self.num_timesteps])
        return self.n_calls != self.stop_after

    def _on_rollout_end(self):
        arrays = vars(self.model.rollout_buffer).items()
        kept = {name: value for name, value in arrays if isinstance(value, np.ndarray | dict)}
        self.buffers.append(jax.tree.map(np.copy, kept))


def forced_to_take(policy, actions):
    """Makes a policy take given actions, with its own values and log-probabilities of them."""
    rows = iter(actions)

    def forward(observation, **masks):
        chosen = torch.as_tensor(next(rows), device=policy.device)
        chosen = chosen.reshape(-1, *policy.action_space.shape)
        exact = chosen if isinstance(policy.action_space, Discrete) else chosen.float()
        return chosen, *policy.evaluate_actions(observation, exact, **masks)[:2]

    policy.forward = forward


@pytest.mark.parametrize(
    ("fused", "plain", "policy", "game"),
    [
        (FusedPPO, PPO, "MlpPolicy", lambda: clock(knockout=True)),
        (FusedPPO, PPO, "MultiInputPolicy", lambda: Toy((NESTED,), (PUSH,))),
        (FusedPPO, PPO, "CnnPolicy", lambda: Toy((PICTURE,), (MultiBinary(2),))),
        (FusedMaskablePPO, MaskablePPO, "MlpPolicy", clock),
        (
            FusedMaskablePPO,
            MaskablePPO,
            "MlpPolicy",
            lambda: Toy(actions=(MultiDiscrete([2, 3]),) * 2),
        ),
    ],
    ids=["discrete", "nested and clipped", "pictures", "masks", "no masks"],
)
def test_buffers_and_callbacks_match_sb3_on_the_same_trajectory(fused, plain, policy, game):
    game = game()
    ours, theirs = (kind(policy, zb.to_sb3(game, 3), **SETTINGS) for kind in (fused, plain))
    got, expected = Recorder(), Recorder()
    for model in (ours, theirs):
        model.train = lambda: None
    ours.learn(24 * ours.n_envs, got)
    forced_to_take(theirs.policy, np.concatenate([buffer["actions"] for buffer in got.buffers]))
    theirs.learn(24 * ours.n_envs, expected)

    assert len(got.buffers) == 2
    assert any(info["TimeLimit.truncated"] for step in got.steps for info in step[3])
    assert_same(got.steps, expected.steps)
    assert_same(list(ours.ep_info_buffer), list(theirs.ep_info_buffer))
    assert {"advantages", "log_probs", "values", "returns"} < got.buffers[0].keys()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-5),
        got.buffers,
        expected.buffers,
    )


def test_actions_follow_the_policy_and_never_break_a_mask():
    model = FusedMaskablePPO("MlpPolicy", zb.to_sb3(clock(), 200, strict=True), **SETTINGS)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data = torch.tensor([1.0, 2.0, 5.0], device=model.device).log()
    model.train, recorder = lambda: None, Recorder()
    model.learn(1, recorder)
    actions, masks = recorder.buffers[0]["actions"][..., 0], recorder.buffers[0]["action_masks"]
    for masked in range(3):
        counts = np.bincount(actions[masks[..., masked] == 0], minlength=3)
        odds = np.delete([1, 2, 5], masked)
        assert counts[masked] == 0
        expected = counts.sum() * odds / odds.sum()
        assert stats.chisquare(np.delete(counts, masked), expected).pvalue > 1e-3


def test_gaussian_actions_have_the_policys_spread():
    model = FusedPPO("MlpPolicy", zb.to_sb3(Toy((VECTOR,), (PUSH,)), 200), **SETTINGS)
    model.policy.action_net.weight.data.zero_()
    model.policy.log_std.data += 1
    model.train, recorder = lambda: None, Recorder()
    model.learn(1, recorder)
    drawn = recorder.buffers[0]["actions"].ravel()
    assert stats.kstest(drawn / np.e, "norm").pvalue > 1e-3
    model.policy.log_std.data[0] = np.nan
    before = model.get_env().get_state()
    with pytest.raises(zb.ZooBridgeError, match="NaN"):
        model.learn(1, reset_num_timesteps=False)
    assert_same(model.get_env().get_state(), before)


def test_a_seed_fixes_the_run_and_a_saved_model_loads_in_plain_sb3(tmp_path):
    first = FusedPPO("MlpPolicy", zb.to_sb3(clock(), 3), **SETTINGS).learn(200)
    with counting_compiles() as compiles:
        second = FusedPPO("MlpPolicy", zb.to_sb3(clock(), 3), **SETTINGS).learn(200)
    assert compiles.names == []
    second.save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model")
    assert_same(*(model.policy.parameters_to_vector() for model in (first, loaded)))


def test_a_callback_stops_the_run_and_learning_goes_on_from_the_games_true_state():
    env = zb.to_sb3(clock(), 3)
    model = FusedPPO("MlpPolicy", env, **SETTINGS).learn(1000, Recorder(stop_after=5))
    assert model.num_timesteps == 5 * 6
    assert_same(model._last_obs, env._observation_now())


class Doubled(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


@pytest.mark.parametrize(
    ("wrap", "options", "words"),
    [
        (VecNormalize, {}, "VecNormalize"),
        (None, {"use_sde": True}, "gSDE"),
        (None, {"policy_kwargs": {"features_extractor_class": Doubled}}, "Doubled"),
    ],
)
def test_what_cannot_be_fused_is_collected_by_sb3_with_one_warning(wrap, options, words):
    env = zb.to_sb3(UNFUSED, 2)
    model = FusedPPO("MlpPolicy", wrap(env) if wrap else env, **SETTINGS, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        model.learn(48)
    assert [words in str(warning.message) for warning in caught] == [True]
    assert model._n_updates == 2


UNFUSED = Toy((VECTOR,), (PUSH,))
