"""Pools: named policies, the mixture over them, and the folders that store them."""

from zoo_bridge.pools.entries import Entry
from zoo_bridge.pools.folder import (
    DamagedPoolError,
    Folder,
    is_whole_pool,
    read_manifest,
    read_policy,
)
from zoo_bridge.pools.manifest import MANIFEST, Manifest
from zoo_bridge.pools.mixture import normalized
from zoo_bridge.pools.policy_file import PolicySource, decode_policy, encode_policy, needs_code
from zoo_bridge.pools.population import LATEST, PoolSpec, Population
from zoo_bridge.pools.recipe import GameRecipe
from zoo_bridge.pools.spec import StrategySpec, validate_meta_data

__all__ = [
    "LATEST",
    "MANIFEST",
    "DamagedPoolError",
    "Entry",
    "Folder",
    "GameRecipe",
    "Manifest",
    "PolicySource",
    "PoolSpec",
    "Population",
    "StrategySpec",
    "decode_policy",
    "encode_policy",
    "is_whole_pool",
    "needs_code",
    "normalized",
    "read_manifest",
    "read_policy",
    "validate_meta_data",
]
