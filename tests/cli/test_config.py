"""`--config`, and what `--ppo` takes."""

import inspect
from pathlib import Path

import pytest
import torch
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import PPO

from tests.cli.games import assert_same
from zoo_bridge.experiments.config import TrainConfig, merged_config
from zoo_bridge.experiments.settings import PolicyArguments, PPOArguments
from zoo_bridge.league import League
from zoo_bridge.training import Run

TEXT = """\
# A comment.
game: zoo/matrix
steps: 1e2
per-side: no
set:
  rounds: 2
ppo:
  learning_rate: 1e-3
  policy_kwargs: {net_arch: [8], activation_fn: tanh}
"""


def read(data, **flags):
    Path("run.yaml").write_bytes(data)
    return merged_config(
        TrainConfig, Path("run.yaml"), {"game": None, "set": {}, "ppo": {}, **flags}
    )


@pytest.mark.usefixtures("shell")
def test_a_file_means_the_same_however_it_was_saved_and_flags_win():
    config = read(TEXT.encode())
    assert (config.steps, config.shared, config.set) == (100, True, {"rounds": 2})
    assert config.ppo == {"learning_rate": 0.001, "net_arch": [8], "activation_fn": "Tanh"}
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(TEXT.replace("\n", "\r\n").encode(encoding)) == config
    changed = read(TEXT.encode(), steps=7, shared=False, ppo={"net_arch": [4]})
    assert (changed.steps, changed.shared, changed.ppo) == (
        7,
        False,
        config.ppo | {"net_arch": [4]},
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("stepz: 1", "Did you mean 'steps'"),
        ("ppo: {vf_cof: 1}", "Did you mean 'vf_coef'"),
        ("gamma: 0.9", "under `ppo:`"),
        ("steps: 1\nsteps: 2", "duplicate"),
        ("ppo:\n\tgamma: 0.9", "tabs"),
        ("steps: 1,000", "whole number"),
        ("- steps", "lines such as"),
        ("steps: !!python/object/apply:os.getpid []", "not YAML"),
        ("game: mine.py:Game", "give that game as GAME"),
        ("game: jaxmarl/jaxnav\nset: {map_params: {dir_path: maps}}", "give that game as GAME"),
        ("steps: 1", "Give the GAME"),
        ("game: zoo/matrix\nppo: {use_sde: true}", "gSDE"),
        ("game: zoo/matrix\nppo: {activation_fn: os.system}", "activation_fn"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing_behind(text, words, error_of):
    Path("run.yaml").write_text(text)
    assert words in error_of("train --config run.yaml")
    assert list(Path().iterdir()) == [Path("run.yaml")]


def test_every_plain_argument_of_ppo_and_its_policy_is_known():
    spaces = {"observation_space", "action_space", "lr_schedule", "use_sde"}
    of_policy = inspect.signature(RecurrentActorCriticPolicy).parameters.keys() - spaces
    assert of_policy - PolicyArguments.model_fields.keys() == {"features_extractor_class"}
    assert inspect.signature(PPO).parameters.keys() - PPOArguments.model_fields.keys() == {
        *("policy", "env", "policy_kwargs", "seed", "tensorboard_log", "_init_setup_model"),
        *("rollout_buffer_class", "rollout_buffer_kwargs"),
    }


def test_a_runs_config_repeats_it(result_of):
    Path("run.yaml").write_text(TEXT)
    line = "train --config run.yaml --copies 16 --episodes 0 --seed 3 --ppo n_steps=4"
    ppo = "--ppo vf_coef=0.25 --ppo optimizer_kwargs={'eps':1e-3} --ppo"
    result_of(f"{line} --out first {ppo}", "net_arch={'pi': [8], 'vf': [4, 4]}")
    model = PPO.load("first/model_0.zip")
    assert (model.vf_coef, model.policy.optimizer.defaults["eps"]) == (0.25, 1e-3)
    assert (model.policy.value_net.in_features, model.policy.activation_fn) == (4, torch.nn.Tanh)
    result_of("train --config first/config.yaml --out second")
    first, second = Run.load("first"), Run.load("second")
    assert [one.returns for one in first.history] == [one.returns for one in second.history]
    assert_same(first.populations["latest"], second.populations["latest"])
    assert Path("second/config.yaml").read_text() == Path("first/config.yaml").read_text()


def test_a_leagues_config_repeats_it(result_of):
    Path("it.yaml").write_text("iterations: 2\nsolver: uniform\nshared: true\nset: {rounds: 2}")
    first = result_of("league zoo/matrix --config it.yaml --out first")
    assert result_of("league --config first/config.yaml --out it") == {**first, "folder": "it"}
    assert (first["iterations"], League.load("it").recipe.options) == (2, {"rounds": 2})
