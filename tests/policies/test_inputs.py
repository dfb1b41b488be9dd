"""A model plays on the inputs that it trained on, or is refused."""

import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import zoo_bridge as zb
from tests.adapters.games import assert_same
from tests.policies.models import assert_close, build, draw, expected_probabilities, probabilities
from tests.wrappers.games import PUSH, THREE, VECTOR, Toy
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.fused import FusedPPO
from zoo_bridge.policies import RandomPolicy, from_sb3
from zoo_bridge.selfplay import Population, evaluate
from zoo_bridge.wrappers import (
    ClipActions,
    FrameStack,
    NormalizeObservation,
    RescaleActions,
    RunningNormalizeObservation,
)


class Paid(Toy):
    """Each action is its own reward, so a return shows what the policy saw."""

    def step(self, state, actions, key):
        state, timestep = super().step(state, actions, key)
        reward = timestep.reward * 0 + sum(action.sum() for action in actions.values())
        return state, timestep.replace(reward=reward, raw_reward=reward)


ALONE, PUSHING, DUEL = Paid((VECTOR,), (THREE,)), Paid((VECTOR,), (PUSH,)), Toy(rivals=True)
SEEN = draw(VECTOR)
RUNNING = RunningNormalizeObservation(ALONE)
ENVS = {
    "ours": lambda: zb.to_sb3(RUNNING, 2),
    "SB3's": lambda: VecNormalize(zb.to_sb3(ALONE, 2), clip_obs=1.5),
}


def returns(game, policy):
    return evaluate(game, policy, episodes=8).returns


def normalized(venv, seen):
    if type(venv) is VecNormalize:
        return venv.normalize_obs(seen)
    moments = venv.get_statistics()["observation"]
    return ((seen - moments["mean"]) / np.sqrt(moments["var"] + 1e-8)).clip(-10, 10)


@pytest.fixture(scope="module", params=ENVS)
def trained(request, tmp_path_factory):
    """A model under each kind of normalizer, its file, and a way to make its environment anew."""
    model = build(FusedPPO, ENVS[request.param]()).learn(32)
    model.save(path := tmp_path_factory.mktemp("model") / "model.zip")
    return model, path, ENVS[request.param]


def test_a_saved_model_brings_its_statistics_and_plain_sb3_takes_the_same_input(trained):
    model, path, _ = trained
    seen = normalized(model.get_env(), SEEN)
    expected = expected_probabilities(model, seen)
    for source in (model, path, FusedPPO.load(path)):
        assert_close(probabilities(from_sb3(source), SEEN), expected)
    assert_close(expected_probabilities(PPO.load(path), seen), expected)


def test_loading_gives_an_environment_the_statistics_and_scoring_keeps_them(trained):
    model, path, make_env = trained
    loaded = FusedPPO.load(path, fresh := make_env())
    assert_same(normalized(fresh, SEEN), normalized(model.get_env(), SEEN))
    fresh.seed(3)
    evaluate_policy(loaded, fresh, 2)
    assert fresh.obs_rms.count > model.get_env().obs_rms.count > 32
    later = FusedPPO.load(path)
    later.set_env(fresh := make_env())
    assert_same(normalized(fresh, SEEN), normalized(model.get_env(), SEEN))


def test_an_environment_without_the_normalizer_is_refused(trained):
    with pytest.raises(zb.ZooBridgeError, match="Normalize"):
        FusedPPO.load(trained[1], zb.to_sb3(ALONE, 2))


def test_nothing_is_normalized_twice(trained):
    with pytest.raises(IncompatibleError, match="RunningNormalizeObservation"):
        evaluate(RUNNING, trained[1])


@pytest.mark.parametrize("kind", ENVS)
def test_a_plain_file_without_its_statistics_is_refused(kind, tmp_path):
    model = build(PPO, ENVS[kind]()).learn(32)
    model.save(path := tmp_path / "model.zip")
    with pytest.raises(IncompatibleError, match="vec_normalize="):
        from_sb3(path)
    given = from_sb3(path, vec_normalize=model.get_env())
    assert_close(probabilities(given, SEEN), probabilities(from_sb3(model), SEEN))
    with pytest.raises(IncompatibleError, match="vec_normalize="):
        from_sb3(path, vec_normalize=zb.to_sb3(ALONE, 2).get_statistics())  # which are none
    moments = {"mean": np.float32([0, 1, 20]), "var": np.float32([1, 4, 9]), "count": 9.0}
    typed = from_sb3(path, vec_normalize={"observation": moments})
    expected = expected_probabilities(model, (SEEN - moments["mean"]) / np.float32([1, 2, 3]))
    assert_close(probabilities(typed, SEEN), expected)
    insisted = from_sb3(path, vec_normalize=False)
    assert_close(probabilities(insisted, SEEN), expected_probabilities(model, SEEN))


def test_one_set_of_statistics_does_not_pass_for_two(tmp_path):
    model = build(PPO, venv := VecNormalize(ENVS["ours"]())).learn(32)
    model.save(path := tmp_path / "model.zip")
    for given in (None, venv, venv.venv.get_statistics()):
        with pytest.raises(IncompatibleError, match="under both"):
            from_sb3(path, vec_normalize=given)
    expected = expected_probabilities(model, normalized(venv, normalized(venv.venv, SEEN)))
    assert_close(probabilities(from_sb3(PPO.load(path, venv)), SEEN), expected)


@pytest.mark.parametrize(("algorithm", "game"), [(DQN, "CartPole-v1"), (SAC, "Pendulum-v1")])
def test_so_is_an_off_policy_file_from_any_environment(algorithm, game, tmp_path):
    for name, wrap in {"plain": lambda venv: venv, "normalized": VecNormalize}.items():
        build(algorithm, wrap(make_vec_env(game))).learn(16).save(tmp_path / name)
    from_sb3(tmp_path / "plain")
    with pytest.raises(IncompatibleError, match="VecNormalize"):
        from_sb3(tmp_path / "normalized")


def test_evaluate_supplies_the_wrappers_that_a_model_trained_with(tmp_path):
    stack = RescaleActions(FrameStack(NormalizeObservation(PUSHING), 2))
    model = build(PPO, zb.to_sb3(stack, 2))
    model.save(path := tmp_path / "model.zip")
    expected = returns(stack, model)
    assert_same(returns(PUSHING, path), expected)
    with pytest.raises(IncompatibleError, match=r"trained with NormalizeObservation.*FrameStack"):
        evaluate(RescaleActions(FrameStack(PUSHING, 2)), model)


def test_statistics_count_wherever_their_wrapper_stands():
    found = []
    for stack in (
        RunningNormalizeObservation(ClipActions(PUSHING)),
        ClipActions(RunningNormalizeObservation(PUSHING)),
        FrameStack(RunningNormalizeObservation(PUSHING), 1),
    ):
        model = build(PPO, venv := zb.to_sb3(stack, 2), log_std_init=-9)
        moments = {"mean": np.float32([0, 1, 20]), "var": np.float32([1, 4, 9]), "count": 9.0}
        venv.set_statistics({"observation": moments})
        with torch.no_grad():
            model.policy.log_std.fill_(-20)
        found.append(returns(PUSHING, model))
    assert np.ptp(found[0]) > 0.1
    assert_close(found[1:], [found[0]] * 2)


def test_a_pool_takes_no_model_that_trained_on_other_inputs():
    scaled = NormalizeObservation(DUEL)
    model = build(PPO, zb.to_sb3(scaled, 2))
    Population(scaled).add("fits", model)
    with pytest.raises(IncompatibleError, match="NormalizeObservation"):
        Population(DUEL).add("other", model)
    with pytest.raises(IncompatibleError, match="NormalizeObservation"):
        evaluate(DUEL, RandomPolicy(), model)
    Population(DUEL).add("insisted", from_sb3(model, check_wrappers=False))


def test_a_saved_pool_keeps_the_record(tmp_path):
    pool = Population(scaled := NormalizeObservation(DUEL))
    pool.add("a", build(PPO, zb.to_sb3(scaled, 2)))
    pool.save(tmp_path)
    loaded = Population.load(tmp_path)
    with pytest.raises(IncompatibleError, match="NormalizeObservation"):
        Population(DUEL).add("a", loaded["a"])


def test_a_wrapper_that_we_cannot_supply_is_refused():
    model = build(PPO, VecFrameStack(zb.to_sb3(ALONE, 2), 1))
    with pytest.raises(IncompatibleError, match="VecFrameStack"):
        evaluate(ALONE, model)


def test_a_model_that_trained_with_masks_is_not_played_without_them():
    model = build(MaskablePPO, zb.to_sb3(Toy(rivals=True, masks=True), 2))
    with pytest.raises(IncompatibleError, match="action masks"):
        evaluate(DUEL, model)
    with pytest.raises(IncompatibleError, match="MaskableEvalCallback"):
        evaluate_policy(model, model.get_env(), 1)
    model.learn(1, use_masking=False)
    evaluate_policy(model, model.get_env(), 1)
    assert not from_sb3(model).trained_on.masked
