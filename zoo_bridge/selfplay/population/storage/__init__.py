"""Pools on disk: a readable manifest, and weight files that are named by their checksums."""

from zoo_bridge.selfplay.population.storage.load import (
    DamagedPoolError,
    read_manifest,
    read_policy,
    read_pool,
)
from zoo_bridge.selfplay.population.storage.manifest import (
    MANIFEST,
    MAX_POOL_SIZE,
    StoredEntry,
    StoredPool,
    normalized,
)
from zoo_bridge.selfplay.population.storage.policy_file import (
    PolicySource,
    decode_policy,
    encode_policy,
    needs_code,
)
from zoo_bridge.selfplay.population.storage.save import delete_pool, write_pool

__all__ = [
    "MANIFEST",
    "MAX_POOL_SIZE",
    "DamagedPoolError",
    "PolicySource",
    "StoredEntry",
    "StoredPool",
    "decode_policy",
    "delete_pool",
    "encode_policy",
    "needs_code",
    "normalized",
    "read_manifest",
    "read_policy",
    "read_pool",
    "write_pool",
]
