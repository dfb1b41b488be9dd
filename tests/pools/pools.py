"""Small pools whose policies are told apart by one number, and need no JAX backend."""

import json

import numpy as np
from gymnasium.spaces import Box, Discrete

from zoo_bridge.policies import Policy
from zoo_bridge.pools import Entry, Manifest
from zoo_bridge.pools.folder import PoolContents, read_pool
from zoo_bridge.pools.manifest import StoredPolicy
from zoo_bridge.pools.policy_file import kind_of


class Numbered(Policy):
    data_fields = ("weights",)

    def __init__(self, number=0):
        self.weights = np.full(4096, number, np.int32)

    def step(self, memory, observation, mask, key):
        return memory, self.weights[0] % 4


def example(id):
    return Numbered()


def entry(id, number, pinned=False):
    return Entry(id, Numbered(number), 0, pinned, uid=f"{id}-{number}")


def pool_of(*entries, probabilities=None, **fields):
    spaces = {"observation_space": Box(-1, 1, (5,)), "action_space": Discrete(4)}
    listed = [
        StoredPolicy(id=e.id, probability=p, pinned=e.pinned, kind=kind_of(e.policy), uid=e.uid)
        for e, p in zip(entries, probabilities or [None] * len(entries), strict=True)
    ]
    manifest = Manifest.model_construct(identifier="pool", policies=listed, **spaces | fields)
    return PoolContents(manifest, {one.id: one.policy for one in entries})


def numbers(folder, **options):
    """Each id in a folder with its number, in order."""
    policies = read_pool(folder, example, **options).policies
    return [(id, int(policy.weights[-1])) for id, policy in policies.items()]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def weight_file(folder, id):
    (listed,) = (one for one in manifest_of(folder)["policies"] if one["id"] == id)
    return folder / "weights" / f"{listed['sha256']}.safetensors"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}
