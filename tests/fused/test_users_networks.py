"""Networks that users write: compiled and equal to SB3's, or left to torch with the cause."""

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.distributions import SquashedDiagGaussianDistribution
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecMonitor
from torch import nn

from tests.fused.test_against_sb3 import PLAIN_GAME, slots
from tests.fused.twins import SETTINGS, SMALL, assert_close, assert_learns_as_sb3
from tests.wrappers.games import PUSH
from zoo_bridge.fused import FusedPPO

pytestmark = pytest.mark.filterwarnings("error:Fused", "ignore:Fused.*IndexError")


class Applying(BaseFeaturesExtractor):
    def __init__(self, space, function):
        super().__init__(space, 4)
        self.function, self.table = function, nn.Embedding(2, 4)
        self.first, self.second, self.third = (nn.Linear(space.shape[0], 4) for _ in range(3))
        self.attention = nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True)
        self.register_buffer("mean", torch.zeros(space.shape))

    def forward(self, seen):
        return self.function(self, seen)


def applying(function, **options):
    extractor = {"features_extractor_kwargs": {"function": function}}
    return {**SMALL, "features_extractor_class": Applying, **extractor, **options}


def model_with(function, kind=FusedPPO):
    return kind("MlpPolicy", PLAIN_GAME(), policy_kwargs=applying(function), **SETTINGS)


def partly_frozen(net, seen):
    if net.training:
        net.mean = 0.9 * net.mean + 0.1 * seen.mean(0)
    with torch.no_grad():
        pretrained = net.first(seen)
    tokens = [pretrained, net.second(seen).detach(), net.third(seen - net.mean)]
    return net.attention(torch.stack(tokens, 1)).max(1).values


def test_frozen_parts_attention_and_running_means_learn_as_in_sb3():
    network = applying(partly_frozen, optimizer_kwargs={"weight_decay": 0.1, "eps": 1e-3})
    models = assert_learns_as_sb3(FusedPPO, "MlpPolicy", PLAIN_GAME, policy_kwargs=network)
    ours, theirs = ({name: w.grad for name, w in m.policy.named_parameters()} for m in models)
    assert ours["features_extractor.first.weight"] is None
    assert_close(ours, theirs, 1e-4)


class Trunk(nn.Module):
    latent_dim_pi = latent_dim_vf = 8

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Flatten())

    def forward(self, planes):
        return (self.body(planes),) * 2

    def forward_actor(self, planes):
        return self.body(planes)

    forward_critic = forward_actor


class NeverFirst(nn.Module):
    def forward(self, logits):
        return logits.masked_fill(torch.arange(3) == 0, -torch.inf)


class Board(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Trunk()


def test_a_shared_convolutional_trunk_and_infinite_logits():
    def rule_out(model):
        model.policy.action_net = nn.Sequential(model.policy.action_net, NeverFirst())

    network = applying(lambda net, seen: net.first(seen / 10).view(-1, 1, 2, 2))
    options = {"policy_kwargs": network, "prepare": rule_out, "ent_coef": 0.1}
    ours, _ = assert_learns_as_sb3(FusedPPO, Board, PLAIN_GAME, **options)
    assert ours.rollout_buffer.actions.min() == 1


def test_a_squashed_gaussian():
    def squash(model):
        model.policy.action_dist = SquashedDiagGaussianDistribution(model.action_space.shape[0])

    options = {"prepare": squash, "ent_coef": 0.1}
    ours, _ = assert_learns_as_sb3(FusedPPO, "MlpPolicy", slots(action=PUSH), **options)
    assert np.abs(ours.rollout_buffer.actions).max() <= 1


def test_gsde_learns_as_in_sb3_and_keeps_its_noise_for_some_steps():
    network = {**SMALL, "squash_output": True, "log_std_init": -1}
    options = {"use_sde": True, "sde_sample_freq": 4, "policy_kwargs": network, "ent_coef": 0.1}
    ours, _ = assert_learns_as_sb3(FusedPPO, "MlpPolicy", slots(action=PUSH), **options)
    ours.policy.mlp_extractor.policy_net[0].weight.data.zero_()  # every observation is now alike
    ours.policy.mlp_extractor.policy_net[0].bias.data.fill_(0.3)
    actions = ours.learn(1).rollout_buffer.actions
    assert np.ptp(actions[:4], axis=0).max() == np.ptp(actions[4:], axis=0).max() == 0
    assert len(np.unique(actions[[0, 4], :, 0])) == 12


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda context, x: (x > 0).float())
    backward = staticmethod(lambda context, gradient: gradient)


def mask_a_gradient(model):
    model.policy.action_net.weight.register_hook(torch.zeros_like)


def halve_after_each_step(model):
    bias = model.policy.action_net.bias
    model.policy.optimizer.register_step_post_hook(lambda *_: bias.data.mul_(0.5))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"policy_kwargs": applying(lambda net, seen: StraightThrough.apply(net.first(seen)))},
            "backward pass of its own",
        ),
        ({"prepare": mask_a_gradient}, "action_net.weight has a hook"),
        ({"prepare": halve_after_each_step}, "optimizer has a hook"),
    ],
)
def test_torch_does_the_update_that_jax_would_get_wrong(options, words):
    with pytest.warns(UserWarning, match=words):
        assert_learns_as_sb3(FusedPPO, "MlpPolicy", PLAIN_GAME, 1, **options)


def test_dropout_outside_training_is_left_to_torch():
    model = model_with(lambda net, seen: nn.functional.dropout(net.first(seen), 0.1))
    with pytest.warns(UserWarning, match="random numbers"):
        assert model.learn(48)._n_updates == 2


@pytest.mark.parametrize("kind", [PPO, FusedPPO])
def test_an_index_beyond_a_table_is_an_error(kind):
    model = model_with(lambda net, seen: net.table((seen[:, 0] > seen[:, 1]).long() * 2), kind)
    with pytest.raises(IndexError):
        model.learn(48)


class Activations(BaseCallback):
    """Watches a layer during the second rollout."""

    seen = ()

    def _on_rollout_start(self):
        if self.num_timesteps == 48:
            self.seen, layer = [], self.model.policy.mlp_extractor.policy_net[1]
            self.handle = layer.register_forward_hook(lambda *call: self.seen.append(call[2]))

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        if self.num_timesteps == 96:
            self.handle.remove()


def test_a_hook_that_a_callback_adds_is_called():
    model = FusedPPO("MlpPolicy", PLAIN_GAME(), policy_kwargs=SMALL, **SETTINGS)
    with pytest.warns(UserWarning, match="policy_net.1 has a hook"):
        model.learn(144, callback := Activations())
    assert len(callback.seen) == 8


def test_a_stored_observation_is_the_one_that_was_acted_on_after_others_have_played():
    options = {**SETTINGS, "policy_kwargs": SMALL, "learning_rate": 0.0}
    model = FusedPPO("MlpPolicy", VecMonitor(PLAIN_GAME()), **options).learn(48)
    evaluate_policy(model, model.get_env(), n_eval_episodes=6)
    batch = next(model.learn(48, reset_num_timesteps=False).rollout_buffer.get(48))
    assert_close(model.policy.predict_values(batch.observations).detach().ravel(), batch.old_values)


def centred_on_the_batch(net, seen):
    return net.first(seen - 1e-3 * seen.mean(0))


def test_a_network_whose_rows_affect_each_other_learns_as_in_sb3():
    options = {"policy_kwargs": applying(centred_on_the_batch)}
    assert_learns_as_sb3(FusedPPO, "MlpPolicy", PLAIN_GAME, **options)
