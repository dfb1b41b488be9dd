"""What SB3's users do with a model: callbacks, saving, and settings that cannot be compiled."""

import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack

import zoo_bridge as zb
from tests.adapters.games import assert_same, clock
from tests.fused.test_beyond_sb3 import Unknown
from tests.fused.twins import SETTINGS, SMALL, Recorder, arrays_of, assert_close, learned
from tests.support.compiles import counting_compiles
from tests.wrappers.games import PUSH, VECTOR, Toy
from zoo_bridge.fused import DivergedError, FusedMaskablePPO, FusedPPO, FusedRecurrentPPO

PUSHING = Toy((VECTOR,) * 2, (PUSH,) * 2)
KEPT = []  # a game's compiled code lives as long as one of its adapters


def made(kind=FusedPPO, wrap=lambda env: env, **options):
    KEPT.append(zb.to_sb3(PUSHING, 3))
    return kind("MlpPolicy", wrap(KEPT[-1]), **{**SETTINGS, "policy_kwargs": SMALL, **options})


class AtRolloutEnd(BaseCallback):
    def __init__(self, act):
        super().__init__()
        self._on_rollout_end = lambda: act(self.model)

    def _on_step(self):
        return True


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_run_is_the_same_whether_or_not_a_callback_looks(recurrent):
    def run(callback):
        if not recurrent:
            return made().learn(144, callback)
        options = {**SETTINGS, "policy_kwargs": {**SMALL, "lstm_hidden_size": 4}}
        return FusedRecurrentPPO("MlpLstmPolicy", env, **options).learn(144, callback)

    env = zb.to_sb3(clock(), 3)
    unwatched, watched = run(None), run(Recorder())
    assert_close(learned(unwatched), learned(watched))
    buffers = [arrays_of(model.rollout_buffer) for model in (unwatched, watched)]
    assert_close(*buffers)
    assert_same(*({name: str(one.dtype) for name, one in buffer.items()} for buffer in buffers))
    assert_same(*([[e["r"], e["l"]] for e in m.ep_info_buffer] for m in (unwatched, watched)))


def test_stock_callbacks_work_without_infos_and_a_second_run_compiles_nothing(tmp_path):
    first = made().learn(96)
    second = made()
    second.get_env()._results = None  # it builds the infos
    judge = EvalCallback(zb.to_sb3(PUSHING, 3), n_eval_episodes=6, eval_freq=8, verbose=0)
    judge.eval_env.reset(), judge.eval_env.step(np.zeros((6, 2)))
    with counting_compiles() as compiles:
        second.learn(96, [judge, CheckpointCallback(12, tmp_path)])
    assert compiles.names == []
    assert np.isfinite(judge.last_mean_reward)
    assert PPO.load(tmp_path / "rl_model_72_steps").num_timesteps == 72
    assert_same(*(model.policy.parameters_to_vector() for model in (first, second)))


def test_models_move_between_here_and_plain_sb3_with_their_optimiser(tmp_path):
    for maker, taker in [(FusedPPO, PPO), (PPO, FusedPPO)]:
        model = made(maker).learn(48)
        model.save(tmp_path / "model")
        loaded = taker.load(tmp_path / "model", model.get_env())
        assert_close(learned(loaded), learned(model), 0)
        loaded.learn(48)
        assert {float(state["step"]) for state in learned(loaded)[1].values()} == {12}


def test_what_a_callback_changes_counts():
    def meddle(model):
        next(model.rollout_buffer.get(4))  # this flattens the arrays
        model.rollout_buffer.advantages *= -1
        model.policy.action_net.bias.data += 0.01
        twin.rollout_buffer.__dict__.update(vars(model.rollout_buffer))
        twin.set_parameters(model.get_parameters())
        twin.set_logger(model.logger)
        np.random.seed(1)
        twin.train()
        np.random.seed(1)

    twin = made(PPO)
    assert_close(learned(made().learn(48, AtRolloutEnd(meddle))), learned(twin))


def test_a_layer_that_is_changed_between_runs_is_translated_anew():
    model = made(learning_rate=0.0).learn(1)
    model.policy.mlp_extractor.value_net[1] = torch.nn.LeakyReLU(0.5)
    buffer = model.learn(1).rollout_buffer
    expected = model.policy.predict_values(torch.as_tensor(buffer.observations[0]))
    assert_close(buffer.values[0], expected.detach().ravel())


def test_after_a_stop_the_wrappers_and_the_model_are_where_the_games_are():
    stacked = {"wrap": lambda env: VecFrameStack(env, 2)}
    stopped = made(**stacked).learn(1000, Recorder(stop_after=5))
    assert stopped.num_timesteps == 5 * 6
    assert_same(stopped._last_obs, made(**stacked).learn(1)._last_obs)


def test_actions_follow_the_policy_and_never_break_a_mask():
    model = FusedMaskablePPO("MlpPolicy", zb.to_sb3(clock(), 200, strict=True), **SETTINGS)
    model.policy.action_net.weight.data.zero_()
    model.policy.action_net.bias.data = torch.tensor([1.0, 2.0, 5.0]).log()
    model.train = lambda: None
    buffer = model.learn(1).rollout_buffer
    for masked in range(3):
        counts = np.bincount(buffer.actions[buffer.action_masks[..., masked] == 0, 0], minlength=3)
        odds = np.delete([1, 2, 5], masked)
        assert counts[masked] == 0
        expected = counts.sum() * odds / odds.sum()
        assert stats.chisquare(np.delete(counts, masked), expected).pvalue > 1e-3


def test_gaussian_actions_have_the_policys_spread():
    model = made(learning_rate=0.0)
    model.policy.action_net.weight.data.zero_()
    model.policy.log_std.data += 1
    model.learn(48 * 20, recorder := Recorder())
    drawn = np.ravel([buffer["actions"] for buffer in recorder.buffers])
    assert stats.kstest(drawn / np.e, "norm").pvalue > 1e-3


def test_weights_that_are_not_finite_leave_the_games_as_they_were():
    model = made().learn(1)
    model.policy.log_std.data[0] = np.nan
    before = model.get_env().get_state()
    with pytest.raises(zb.ZooBridgeError, match="NaN"):
        model.learn(1, reset_num_timesteps=False)
    assert_same(model.get_env().get_state(), before)


@pytest.mark.filterwarnings("ignore:FusedPPO updates in torch")
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.RMSprop])
def test_an_infinite_loss_stops_the_run_before_it_reaches_the_weights(optimizer):
    model = made(policy_kwargs={**SMALL, "optimizer_class": optimizer})
    with pytest.raises(DivergedError, match="48 timesteps"):
        model.learn(96, AtRolloutEnd(lambda model: model.rollout_buffer.returns[3].fill(np.inf)))
    assert np.isfinite(model.policy.parameters_to_vector()).all()


class Sorting(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations).sort().values


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"wrap": Unknown}, "Unknown"),
        ({"policy_kwargs": {"features_extractor_class": Sorting}}, "sort"),
        ({"policy_kwargs": {**SMALL, "optimizer_class": torch.optim.RMSprop}}, "RMSprop"),
    ],
)
def test_what_cannot_be_compiled_trains_with_one_warning(options, words):
    model = made(**options)
    before = model.policy.parameters_to_vector()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.learn(96)
    assert [words in str(warning.message) for warning in caught] == [True]
    assert model._n_updates == 4
    assert (model.policy.parameters_to_vector() != before).any()
