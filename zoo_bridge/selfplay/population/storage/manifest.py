"""A pool as plain data, and `manifest.json`, which holds all of it but the weights."""

import dataclasses
import hashlib
import re
import reprlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import pydantic
from gymnasium import Space

from zoo_bridge.selfplay.population.recipe import GameRecipe
from zoo_bridge.selfplay.population.storage.spaces import SpaceRecord, build_space, space_to_json
from zoo_bridge.storage.documents import Format, is_rounded_distribution
from zoo_bridge.storage.records import Record

MANIFEST = "manifest.json"
FORMAT_NAME = "zoo_bridge pool"
MAX_POOL_SIZE = 50_000

# A `Policy` in memory, or the `Reference` that a manifest has in its place.
P = TypeVar("P")
Q = TypeVar("Q")


class Reference(NamedTuple):
    """A stored policy's kind and weight file. `checksum` is None for one that needs no file."""

    kind: str
    checksum: str | None


@dataclasses.dataclass(frozen=True)
class StoredEntry(Generic[P]):
    """One policy of a pool. `uid` is unique to these weights, and `tags` is JSON."""

    id: str
    policy: P
    pinned: bool
    uid: str
    tags: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredPool(Generic[P]):
    """Everything that a folder says about a pool.

    Attributes:
        game: The id of the game, where it has one.
        recipe: Its options and wrappers too, where they are known.
        meta_data: The spec's, as JSON and without its `prob_list`.
        probabilities: One for each entry, or None for a uniform mixture.
        removed: The uids of entries that were evicted, removed or given new weights. A save keeps
            every other entry that it finds in the folder.
        attachments: JSON by name, such as a payoff table.
        lost: The ids of policies that were left out because they could not be loaded.
        skipped: By uid, the entries that could not be loaded, and whether their file was damaged.
            A save takes them out of the manifest and leaves their files.
    """

    identifier: str
    game: str | None = None
    recipe: GameRecipe | None = None
    side: str | None = None
    observation_space: Space
    action_space: Space
    max_size: int | None = None
    meta_data: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    probabilities: Sequence[float] | None = None
    entries: Sequence[StoredEntry[P]] = ()
    removed: Collection[str] = ()
    attachments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    lost: Sequence[str] = ()
    skipped: Mapping[str, bool] = dataclasses.field(default_factory=dict)

    def with_policies(self, policies: Sequence[Q]) -> "StoredPool[Q]":
        """With one of these in the place of each entry's policy."""
        pairs = zip(self.entries, policies, strict=True)
        entries = [StoredEntry(e.id, policy, e.pinned, e.uid, e.tags) for e, policy in pairs]
        fields: dict[str, Any] = {**vars(self), "entries": tuple(entries)}
        return StoredPool(**fields)

    def with_entries(self, entries: Sequence[StoredEntry[P]]) -> Self:
        """With other entries. New ones get probability 0, and the rest is scaled to sum to 1."""
        probabilities = None
        if self.probabilities is not None:
            known = {e.id: float(p) for e, p in zip(self.entries, self.probabilities, strict=True)}
            probabilities = normalized([known.get(entry.id, 0.0) for entry in entries])
        return dataclasses.replace(self, entries=tuple(entries), probabilities=probabilities)


class _PolicyRecord(Record):
    id: str
    probability: float | None = None
    pinned: bool = False
    tags: dict = pydantic.Field(default_factory=dict)
    kind: str
    sha256: str | None = None
    uid: str | None = None

    @pydantic.field_validator("sha256")
    @classmethod
    def _check_checksum(cls, checksum: str) -> str:
        if not re.fullmatch("[0-9a-fA-F]{64}", checksum):
            raise ValueError(f"it must be 64 hex digits, not {reprlib.repr(checksum)}")
        return checksum.lower()


class _PoolRecord(Record):
    identifier: str
    game: str | None = None
    side: str | None = None
    max_size: int | None = pydantic.Field(None, ge=1)
    policies: list[_PolicyRecord] = pydantic.Field(max_length=MAX_POOL_SIZE)
    recipe: dict | None = None  # since version 2
    observation_space: SpaceRecord
    action_space: SpaceRecord
    meta_data: dict = pydantic.Field(default_factory=dict)
    attachments: dict = pydantic.Field(default_factory=dict)
    removed: list[str] = pydantic.Field(default_factory=list)
    lost: list[str] = pydantic.Field(default_factory=list)  # since version 3

    @property
    def probabilities(self) -> list[float] | None:
        """Null in all policies means a uniform mixture, and null in some means 0."""
        shares = [policy.probability for policy in self.policies]
        return None if set(shares) <= {None} else [share or 0.0 for share in shares]

    @pydantic.model_validator(mode="after")
    def _check_policies(self) -> Self:
        counts = Counter(policy.id for policy in self.policies)
        if repeated := [id for id, count in counts.items() if count > 1]:
            raise ValueError(f"it lists these ids more than once: {reprlib.repr(repeated)}")
        if (shares := self.probabilities) and not is_rounded_distribution(shares):
            raise ValueError(
                f"the probabilities must be at least 0 and sum to 1, but {reprlib.repr(shares)} "
                f"sum to {sum(shares):.6g}. For a uniform mixture, set them all to null"
            )
        return self


_FORMAT = Format(FORMAT_NAME, 3, _PoolRecord)


def encode_manifest(pool: StoredPool[Reference]) -> bytes:
    """The manifest's bytes."""
    shares = [None] * len(pool.entries) if pool.probabilities is None else pool.probabilities
    policies = [
        {
            "id": entry.id,
            "probability": share,
            "pinned": bool(entry.pinned),
            "tags": entry.tags,
            "kind": entry.policy.kind,
            "sha256": entry.policy.checksum,
            "uid": entry.uid,
        }
        for entry, share in zip(pool.entries, shares, strict=True)
    ]
    fields = {
        "identifier": pool.identifier,
        "game": pool.game,
        "side": pool.side,
        "max_size": pool.max_size,
        "policies": policies,
        "recipe": pool.recipe and pool.recipe.as_json(),
        "observation_space": space_to_json(pool.observation_space),
        "action_space": space_to_json(pool.action_space),
        "meta_data": pool.meta_data,
        "attachments": pool.attachments,
        "removed": list(pool.removed),
        "lost": list(pool.lost),
    }
    return _FORMAT.encode(fields)


def decode_manifest(data: bytes, where: str) -> StoredPool[Reference]:
    """What a manifest means, or a `StorageError` that names what is wrong with it."""
    record = _FORMAT.decode(data, where)
    entries, uids = [], set()
    for policy in record.policies:
        reference, uid = Reference(policy.kind, policy.sha256), policy.uid
        if uid is None or uid in uids:  # typed or pasted by hand
            uid = hashlib.sha256(ascii((policy.id, *reference)).encode()).hexdigest()[:32]
        uids.add(uid)
        entries.append(StoredEntry(policy.id, reference, policy.pinned, uid, policy.tags))
    return StoredPool(
        identifier=record.identifier,
        game=record.game,
        recipe=None if record.recipe is None else GameRecipe.from_json(record.recipe, where),
        side=record.side,
        observation_space=build_space(record.observation_space, f"{where}, observation_space"),
        action_space=build_space(record.action_space, f"{where}, action_space"),
        max_size=record.max_size,
        meta_data=record.meta_data,
        probabilities=normalized(record.probabilities or []),
        entries=tuple(entries),
        removed=tuple(uid for uid in record.removed if uid not in uids),
        attachments=record.attachments,
        lost=tuple(record.lost),
    )


def normalized(weights: Sequence[float]) -> tuple[float, ...] | None:
    """Scaled to sum to 1, and to the bit as they are if they already do; None if all are 0."""
    total = sum(weights)
    if total == 0:
        return None
    return tuple(weights) if abs(total - 1) < 1e-9 else tuple(w / total for w in weights)
