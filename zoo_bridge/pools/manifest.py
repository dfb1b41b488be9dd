"""`manifest.json`, which holds all of a pool but its weights."""

import hashlib
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Self

from pydantic import Field, PlainValidator, field_validator, model_validator

from zoo_bridge.pools.mixture import Mixture, normalized
from zoo_bridge.pools.recipe import GameRecipe
from zoo_bridge.storage.documents import Format, is_rounded_distribution
from zoo_bridge.storage.records import Record
from zoo_bridge.storage.spaces import StoredSpace, space_to_json

MANIFEST = "manifest.json"
FORMAT_NAME = "zoo_bridge pool"
MAX_POOL_SIZE = 50_000


class StoredPolicy(Record):
    """An `Entry` as a manifest lists it. `sha256` names its weight file, if it needs one."""

    id: str
    probability: float | None = None
    pinned: bool = False
    tags: dict = Field(default_factory=dict)
    kind: str
    sha256: str | None = None
    uid: str = ""

    @field_validator("sha256")
    @classmethod
    def _check_checksum(cls, checksum: str) -> str:
        if not re.fullmatch("[0-9a-fA-F]{64}", checksum):
            raise ValueError(f"it must be 64 hex digits, not {reprlib.repr(checksum)}")
        return checksum.lower()


class Manifest(Record):
    """Everything that a folder says about a pool.

    Attributes:
        identifier: The id of its spec.
        game: The id of its game.
        recipe: The game's options and wrappers too. Version 1 has none.
        meta_data: The spec's, as JSON and without its `prob_list`.
        attachments: JSON by name, such as a payoff table.
        removed: The uids of policies that were evicted, removed or given new weights. A save keeps
            every other policy that it finds in the folder.
        lost: The ids of policies that were left out because they could not be loaded.
    """

    identifier: str
    game: str | None = None
    side: str | None = None
    max_size: int | None = Field(None, ge=1)
    policies: list[StoredPolicy] = Field(max_length=MAX_POOL_SIZE)
    recipe: Annotated[GameRecipe | None, PlainValidator(lambda fields: fields)] = None  # see decode
    observation_space: StoredSpace
    action_space: StoredSpace
    meta_data: dict = Field(default_factory=dict)
    attachments: dict = Field(default_factory=dict)
    removed: list[str] = Field(default_factory=list)
    lost: list[str] = Field(default_factory=list)

    @classmethod
    def decode(cls, data: bytes, where: str) -> "Manifest":
        """What a file means, or a `StorageError` that names what is wrong with it."""
        found = _FORMAT.decode(data, where)
        recipe = None if found.recipe is None else GameRecipe.from_json(found.recipe, where)
        present = {policy.uid for policy in found.policies}  # perhaps pasted back in
        removed = [uid for uid in found.removed if uid not in present]
        return found.model_copy(update={"recipe": recipe, "removed": removed})

    def encode(self) -> bytes:
        """The file's bytes."""
        as_json = {
            "policies": [dict(policy) for policy in self.policies],
            "recipe": self.recipe and self.recipe.as_json(),
            "observation_space": space_to_json(self.observation_space),
            "action_space": space_to_json(self.action_space),
        }
        return _FORMAT.encode(dict(self) | as_json)

    @property
    def mixture(self) -> Mixture:
        """A probability of null in all policies means a uniform mixture, and in some means 0."""
        shares = normalized([policy.probability or 0.0 for policy in self.policies])
        return Mixture(tuple(policy.id for policy in self.policies), shares)

    def with_policies(self, policies: Iterable[StoredPolicy], **changes: Any) -> Self:
        """With other policies, whose probabilities follow from this mixture, and other fields."""
        by_id = {policy.id: policy for policy in policies}
        shares = self.mixture.over(by_id).prob_list or [None] * len(by_id)
        listed = [
            policy.model_copy(update={"probability": share})
            for policy, share in zip(by_id.values(), shares, strict=True)
        ]
        return self.model_copy(update={"policies": listed, **changes})

    @field_validator("policies")
    @classmethod
    def _give_distinct_uids(cls, policies: list[StoredPolicy]) -> list[StoredPolicy]:
        by_uid: dict[str, StoredPolicy] = {}
        counts = Counter(policy.id for policy in policies)
        if repeated := [policy_id for policy_id, count in counts.items() if count > 1]:
            raise ValueError(f"it lists these ids more than once: {reprlib.repr(repeated)}")
        for policy in policies:
            uid, described = policy.uid, ascii((policy.id, policy.kind, policy.sha256))
            while not uid or uid in by_uid:  # typed or pasted by hand
                described = uid = hashlib.sha256(described.encode()).hexdigest()[:32]
            by_uid[uid] = policy if uid == policy.uid else policy.model_copy(update={"uid": uid})
        return [*by_uid.values()]

    @model_validator(mode="after")
    def _check_probabilities(self) -> Self:
        shares = [policy.probability or 0.0 for policy in self.policies]
        given = any(policy.probability is not None for policy in self.policies)
        if given and not is_rounded_distribution(shares):
            raise ValueError(
                f"the probabilities must be at least 0 and sum to 1, but {reprlib.repr(shares)} "
                f"sum to {sum(shares):.6g}. For a uniform mixture, set them all to null"
            )
        return self


_FORMAT = Format(FORMAT_NAME, 3, Manifest)
