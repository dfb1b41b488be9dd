"""Manifests as people leave them."""

import hashlib
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.policies.fuzzing import FUZZ, mutated_bytes, mutated_json
from tests.pools.pools import entry, example, manifest_of, numbers, pool_of, weight_file
from zoo_bridge.core.errors import StorageError, ZooBridgeError
from zoo_bridge.pools import policy_file, read_manifest
from zoo_bridge.pools.folder import PoolContents, read_pool, write_pool

FIXTURE = Path(__file__).parents[1] / "fixtures" / "pool_v1"
THREE = [("a", 1), ("b", 2), ("c", 3)]
EVERY_SPACE = Dict(
    [
        ("z", Box(np.float32([0.1, -np.inf]), np.inf)),
        ("a", Tuple([Discrete(3, start=-1), MultiBinary(2), MultiBinary([2, 1])])),
        ("grid", MultiDiscrete([[2, 3]], np.int32, start=[[1, 0]])),
        ("board", Box(0, 1, (2, 2), bool)),
        ("count", Box(0, 2**63 - 1, (), np.int64)),
        ("nothing", Box(0, 1, (0,))),
    ]
)


@pytest.fixture
def folder(tmp_path):
    entries = [entry(*pair) for pair in THREE]
    write_pool(tmp_path, pool_of(*entries, probabilities=[1.0, 0.0, 0.0], max_size=5))
    return tmp_path


def edit(folder, **changes):
    manifest = manifest_of(folder)
    for name, value in changes.items():
        if name in manifest["policies"][0] or name == "pined":
            for policy, part in zip(manifest["policies"], value, strict=True):
                policy[name] = part
        else:
            manifest[name] = value
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_editors_and_sorted_keys(tmp_path, encoding):
    write_pool(tmp_path, pool_of(entry("é", 1), observation_space=EVERY_SPACE))
    text = json.dumps(manifest_of(tmp_path), indent="\t", sort_keys=True, ensure_ascii=False)
    (tmp_path / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert numbers(tmp_path) == [("é", 1)]
    space = read_manifest(tmp_path).observation_space
    assert space == EVERY_SPACE
    assert repr(space) == repr(EVERY_SPACE)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ([1, 0, 0], [1, 0, 0]),
        ([0.333] * 3, [1 / 3] * 3),
        ([0.33] * 3, [1 / 3] * 3),
        ([0.5, None, 0.5], [0.5, 0, 0.5]),
    ],
)
def test_typed_probabilities(folder, typed, meant):
    edit(folder, probability=typed, version=1.0, max_size=5.0)
    pool = read_pool(folder, example).manifest
    np.testing.assert_allclose(pool.mixture.prob_list, meant, rtol=1e-12)
    assert repr(pool.max_size) == "5"


def test_pasted_and_missing_uids_are_replaced(folder):
    edit(folder, uid=["same", "same", None])
    write_pool(folder, read_pool(folder, example))
    assert len({one.uid for one in read_manifest(folder).policies}) == 3
    assert numbers(folder) == THREE


FLOAT_BOX = {"type": "Box", "shape": [5], "low": 0, "high": 1, "dtype": "float32"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 4, "policies": "of another form"}, "version 4.*newer.*Upgrade"),
        ({"recipe": {"id": "zoo/matrix", "wrappers": ["os.system"]}}, "may list.*not 'os.system'"),
        ({"recipe": {"id": "zoo/matrix", "wrappers": ["TimeLimit"]}}, "TimeLimit.*max_steps"),
        ({"format": "zoo_bridge league"}, "not a zoo_bridge pool"),
        ({"probability": [0.3] * 3}, "sum to 0.9"),
        ({"probability": [1.5, -0.5, 0]}, "at least 0"),
        ({"probability": ["50%", 0, 0.5]}, r"policies\[0\]: 'probability' must be a number"),
        ({"probability": [True, 0, 0]}, "must be a number"),
        ({"probability": [float("nan"), 0, 1]}, "NaN"),
        ({"pinned": ["false"] * 3}, "true or false"),
        ({"pined": [True] * 3}, "pined"),
        ({"id": "aab"}, r"more than once: \['a'\]"),
        ({"sha256": ["../manifest"] * 3}, "64 hex digits"),
        ({"kind": ["os.system"] * 3}, "os.system"),
        ({"sha256": [None] * 3}, "needs the 'sha256'"),
        ({"max_size": 2.5}, "whole number"),
        ({"action_space": {"type": "Discrete", "n": 0, "dtype": "int64"}}, "action_space"),
        ({"action_space": {"type": "Text"}}, "action_space.*'Box'.*not 'Text'"),
        ({"action_space": FLOAT_BOX | {"n": 3}}, "action_space.*Box must have the fields"),
        ({"action_space": {"type": "Dict", "spaces": [FLOAT_BOX]}}, "action_space.*'key'"),
        ({"action_space": FLOAT_BOX | {"dtype": "object"}}, "'dtype' must be 'bool'"),
        ({"observation_space": FLOAT_BOX | {"high": 1e39}}, "observation_space.*overflow"),
    ],
)
def test_a_mistake_is_named(folder, changes, cause):
    edit(folder, **changes)
    with pytest.raises(StorageError, match=cause):
        read_pool(folder, example)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [('"max_size": 5', '"max_size": 5,', "line 7"), ('"side"', '"game"', "'game' appears twice")],
)
def test_broken_json_is_named(folder, old, new, cause):
    path = folder / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(StorageError, match=cause):
        read_pool(folder, example)


def linear(params, observation, mask, key):
    return (observation.ravel() @ params["weights"]).argmax()


def test_the_pool_of_the_first_format_still_opens():
    recorded = json.loads((FIXTURE.parent / "pool_v1.json").read_text())
    manifest, policies, _ = read_pool(FIXTURE, {"linear": linear})
    assert manifest.game == "pgx/tic_tac_toe"
    shares = [("random", 0.1), ("ppo", 0.4), ("normalized", 0.3), ("linear", 0.2)]
    assert list(manifest.mixture.shares.items()) == shares
    observation = np.array(recorded["observation"], bool)
    for id in ("random", "ppo", "normalized"):
        found = jax.jit(policies[id].probabilities)((), observation, np.array(recorded["mask"]))
        np.testing.assert_allclose(found, recorded[id], atol=1e-5)
    assert policies["linear"].act(observation, None, None) == recorded["linear"]


@pytest.fixture(scope="module")
def fuzzed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    entries = entry("a", 1), entry("b", 2)
    write_pool(folder, pool_of(*entries, probabilities=[0.5, 0.5], observation_space=EVERY_SPACE))
    return folder, manifest_of(folder)


def outcome(folder, policies):
    try:
        return read_pool(folder, policies)
    except ZooBridgeError as error:
        return error


@settings(FUZZ, max_examples=600)
@given(choices=st.data())
def test_any_manifest_gives_a_pool_or_our_error(fuzzed, choices):
    folder, manifest = fuzzed
    as_bytes = mutated_json(manifest).map(lambda changed: json.dumps(changed).encode())
    data = choices.draw(as_bytes | as_bytes.flatmap(mutated_bytes))
    (folder / "manifest.json").write_bytes(data)
    assert isinstance(outcome(folder, example), PoolContents | ZooBridgeError)


@settings(FUZZ, max_examples=150)
@given(choices=st.data())
def test_any_description_gives_a_pool_or_our_error(tmp_path_factory, choices):
    folder = shutil.copytree(FIXTURE, tmp_path_factory.mktemp("described"), dirs_exist_ok=True)
    path = weight_file(folder, choices.draw(st.sampled_from(["ppo", "normalized", "linear"])))
    description, arrays = policy_file._unpack(path.read_bytes())
    try:
        data = policy_file._pack(choices.draw(mutated_json(description)), arrays)
    except ZooBridgeError:
        data = choices.draw(mutated_bytes(path.read_bytes()))
    path.with_stem(checksum := hashlib.sha256(data).hexdigest()).write_bytes(data)
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(path.stem, checksum))
    assert isinstance(outcome(folder, {"linear": linear}), PoolContents | ZooBridgeError)
