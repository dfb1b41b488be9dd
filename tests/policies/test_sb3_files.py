"""SB3 .zip files as users have them, and as nobody should."""

import base64
import io
import json
import pickle
import zipfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3 import DQN, PPO

from tests.policies.fuzzing import FUZZ, mutated_bytes, mutated_json
from tests.policies.models import (
    FORCE,
    SINE,
    VECTOR,
    Noise,
    actions,
    assert_close,
    build,
    draw,
    expected_probabilities,
    probabilities,
)
from zoo_bridge.core.errors import StorageError, UnsupportedError, ZooBridgeError
from zoo_bridge.policies import HostPolicy, Policy, as_policy, from_sb3
from zoo_bridge.policies.sb3 import archive

OLDER = Path(__file__).parents[1] / "fixtures" / "sb3"
pytestmark = pytest.mark.filterwarnings("ignore::zoo_bridge.policies.HostPolicyWarning")


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def members_of(model):
    model.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as saved:
        return {name: saved.read(name) for name in ("data", "policy.pth")}


def zipped(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, data in members.items():
            file.writestr(zipfile.ZipInfo(name), data, compression)
    return path


def torch_bytes(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture(scope="module")
def model():
    return build(PPO)


@pytest.fixture(scope="module")
def members(model):
    return members_of(model)


def assert_plays_as(policy, model):
    assert_close(probabilities(policy, draw(VECTOR)), expected_probabilities(model, draw(VECTOR)))


@pytest.mark.parametrize("name", ["model", "run_0.5"])
def test_the_suffix_may_be_left_out(model, tmp_path, name):
    model.save(tmp_path / f"{name}.zip")
    (tmp_path / name).mkdir()  # as a log folder of the same name is
    assert_plays_as(as_policy(str(tmp_path / name)), model)


def test_tensors_saved_from_a_gpu(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        members = members_of(model)
    assert b"cuda:0" in members["policy.pth"]
    assert_plays_as(from_sb3(zipped(tmp_path / "gpu.zip", members)), model)


@pytest.mark.parametrize("name", ["ppo-1.6.2", "sac-1.6.2", "dqn-2.0.0"])
def test_files_of_older_releases(name):
    recorded = json.loads((OLDER / f"{name}.json").read_text())
    observations = recorded["observations"]
    if isinstance(observations, dict):
        observations = {key: np.array(value) for key, value in observations.items()}
    else:
        observations = np.array(observations)
    policy = from_sb3(OLDER / name, deterministic=True)
    assert_close(actions(policy, observations), recorded["actions"])


@pytest.mark.filterwarnings("error", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("algorithm", [PPO, DQN])
def test_a_model_trained_without_statistics_gets_no_warning(algorithm, tmp_path):
    model = build(algorithm, gymnasium.make("CartPole-v1")).learn(8)
    seen = draw(Box(-1, 1, (4,)))
    model.save(tmp_path / "model")
    live, saved = (probabilities(from_sb3(m), seen) for m in (model, tmp_path / "model"))
    assert_close(live, saved)


def test_no_pickle_runs(model, members, tmp_path):
    data, marker = json.loads(members["data"]), tmp_path / "ran"
    for field in data.values():
        if isinstance(field, dict) and ":serialized:" in field:
            field[":serialized:"] = base64.b64encode(pickle.dumps(Touch(marker))).decode()
    path = zipped(tmp_path / "a.zip", members | {"data": json.dumps(data)})
    assert_plays_as(from_sb3(path), model)
    path = zipped(tmp_path / "b.zip", members | {"policy.pth": torch_bytes(Touch(marker))})
    with pytest.raises(StorageError):
        from_sb3(path)
    assert not marker.exists()


class Doubled(PPO.policy_aliases["MlpPolicy"]):
    def _get_action_dist_from_latent(self, latent):
        return super()._get_action_dist_from_latent(2 * latent)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (SINE, "SineExtractor"),
        ({"policy": Doubled}, "policy class"),
        ({"activation_fn": lambda: torch.nn.LeakyReLU(0.5)}, "activation"),
        ({"activation_fn": torch.nn.Tanhshrink}, "Tanhshrink"),
    ],
)
def test_custom_parts_need_trust(tmp_path, options, reason):
    model, observations = build(PPO, **options), draw(VECTOR, 64)
    model.save(tmp_path / "custom")
    with pytest.raises(UnsupportedError, match=f"{reason}.*trust=True"):
        from_sb3(tmp_path / "custom")
    before = torch.get_rng_state()
    policy = from_sb3(tmp_path / "custom", deterministic=True, trust=True)
    assert torch.equal(before, torch.get_rng_state())
    assert isinstance(policy, HostPolicy) == (options is SINE)
    expected = model.predict(observations, deterministic=True)[0]
    np.testing.assert_array_equal(actions(policy, observations), expected)


def test_bounds_that_are_not_printed_in_full_are_not_guessed(tmp_path):
    high = np.ones(1001, np.float32)
    high[500] = 0.01
    model = build(PPO, Noise(VECTOR, Box(-high, high)))
    model.save(tmp_path / "wide")
    with pytest.raises(UnsupportedError, match="trust=True"):
        from_sb3(tmp_path / "wide")
    policy = from_sb3(tmp_path / "wide", deterministic=True, trust=True)
    assert_close(actions(policy, draw(VECTOR)), model.predict(draw(VECTOR), deterministic=True)[0])


def test_files_that_are_not_models(members, tmp_path):
    with pytest.raises(StorageError, match="no file"):
        from_sb3(tmp_path / "absent")
    (tmp_path / "text.zip").write_text("version https://git-lfs")
    with pytest.raises(StorageError, match="not a zip"):
        from_sb3(tmp_path / "text.zip")
    with pytest.raises(StorageError, match=r"policy\.pth"):
        from_sb3(zipped(tmp_path / "half.zip", {"data": members["data"]}))
    with pytest.raises(StorageError):
        from_sb3(zipped(tmp_path / "deep.zip", members | {"data": "[" * 10**6}))


def test_a_tensor_whose_name_is_not_text(members, tmp_path):
    tensors = {**torch.load(io.BytesIO(members["policy.pth"])), 7: torch.zeros(())}
    zipped(tmp_path / "odd.zip", {**members, "policy.pth": torch_bytes(tensors)})
    with pytest.raises(ZooBridgeError, match="named 7"):
        from_sb3(tmp_path / "odd.zip")


def test_limits_on_what_a_file_unpacks_to(members, tmp_path, monkeypatch):
    view = torch_bytes({"action_net.weight": torch.zeros(1).expand(2**20, 2**20)})
    with pytest.raises(StorageError, match="the limit is 1,073,741,824"):
        from_sb3(zipped(tmp_path / "view.zip", members | {"policy.pth": view}))
    with pytest.raises(StorageError, match="deflate"):
        from_sb3(zipped(tmp_path / "bzip.zip", members, zipfile.ZIP_BZIP2))
    monkeypatch.setattr(archive, "MAX_WEIGHT_BYTES", 10**5)
    inner = zipped(io.BytesIO(), {"archive/data/0": bytes(10**6)}).getvalue()
    for weights in (bytes(10**6), inner):
        with pytest.raises(StorageError, match="1,000,000 bytes"):
            from_sb3(zipped(tmp_path / "bomb.zip", members | {"policy.pth": weights}))


@pytest.fixture(scope="module")
def rich_members():
    env = Noise(Dict(a=VECTOR, b=Discrete(3)), FORCE)
    members = members_of(build(PPO, env, "MultiInputPolicy", activation_fn=torch.nn.ELU))
    read = ("policy_class", "policy_kwargs", "observation_space", "action_space")
    data = json.loads(members["data"])
    return {name: data[name] for name in read}, members["policy.pth"]


@settings(FUZZ, max_examples=200)
@given(choices=st.data())
def test_any_file_gives_a_policy_or_our_error(rich_members, tmp_path_factory, choices):
    data, weights = rich_members
    target = choices.draw(st.sampled_from(["data", "data", "tensors", "weights", "zip"]))
    if target == "data":
        data = choices.draw(mutated_json(data))
    if target == "weights":
        weights = choices.draw(mutated_bytes(weights))
    if target == "tensors":
        tensors = torch.load(io.BytesIO(weights))
        name = choices.draw(st.sampled_from([*tensors, "other", 7]))
        tensors[name] = torch.zeros(choices.draw(st.lists(st.integers(0, 8), max_size=3)))
        weights = torch_bytes(tensors)
    path = tmp_path_factory.getbasetemp() / "fuzzed.zip"
    zipped(path, {"data": json.dumps(data), "policy.pth": weights})
    if target == "zip":
        path.write_bytes(choices.draw(mutated_bytes(path.read_bytes())))
    try:
        policy = from_sb3(path)
    except ZooBridgeError:
        return
    assert isinstance(policy, Policy)
