"""`manifest.json`, which holds all of a pool but its weights."""

import hashlib
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    PlainValidator,
    field_validator,
    model_validator,
)

from zoo_bridge.core.spaces import map_space
from zoo_bridge.pools.mixture import Mixture, normalized
from zoo_bridge.pools.recipe import GameRecipe
from zoo_bridge.storage.documents import Format, is_rounded_distribution
from zoo_bridge.storage.records import Record

MANIFEST = "manifest.json"
FORMAT_NAME = "zoo_bridge pool"
MAX_POOL_SIZE = 50_000
MAX_SPACE_SIZE = 2**24

# By the type of a space, the fields that it needs. A `Discrete` may also have a `start`.
_SPACE_FIELDS = {
    "Box": {"shape", "low", "high", "dtype"},
    "Discrete": {"n", "dtype"},
    "MultiDiscrete": {"nvec", "start", "dtype"},
    "MultiBinary": {"n"},
    "Dict": {"spaces"},
    "Tuple": {"spaces"},
}
_DType = Literal[
    "bool", "float16", "float32", "float64",
    "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip


class _SpaceRecord(Record):
    """A Gymnasium space. It has a `key` if it is a part of a `Dict`."""

    type: Literal["Box", "Discrete", "MultiDiscrete", "MultiBinary", "Dict", "Tuple"]
    key: Any = None
    dtype: _DType = "int64"
    shape: list = Field(default_factory=list)
    low: Any = None
    high: Any = None
    n: int | float | list = 0
    nvec: list = Field(default_factory=list)
    start: int | float | list = 0
    spaces: "list[_SpaceRecord]" = Field(default_factory=list)

    def checked(self) -> Space:
        try:
            if self._size() > MAX_SPACE_SIZE:
                raise ValueError(f"it has more values than the limit of {MAX_SPACE_SIZE:,}")
            return self._build(keyed=False)
        except (ArithmeticError, AssertionError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"it is not a valid space: {str(error)[:200]}") from error

    def _size(self) -> int:
        """How many values the space has that the file does not list one by one."""
        own = math.prod(_shape(self.n if self.type == "MultiBinary" else self.shape))
        return sum(part._size() for part in self.spaces) or own

    def _build(self, keyed: bool) -> Space:
        needed = _SPACE_FIELDS[self.type] | ({"type", "key"} if keyed else {"type"})
        optional = {"start"} if self.type == "Discrete" else set()
        if self.model_fields_set - optional != needed:
            raise ValueError(f"this {self.type} must have the fields {sorted(needed)}")
        match self.type:
            case "Box":
                low, high = self._bound(self.low), self._bound(self.high)
                return Box(low, high, _shape(self.shape), low.dtype.type)
            case "Discrete":
                # Early releases of Gymnasium 1.2 have no dtype for Discrete.
                options: dict[str, Any] = {} if self.dtype == "int64" else {"dtype": self.dtype}
                n, start = _whole([self.n, self.start], "int64").tolist()
                return Discrete(n, start=start, **options)
            case "MultiDiscrete":
                sizes, start = _whole(self.nvec, self.dtype), _whole(self.start, self.dtype)
                return MultiDiscrete(sizes, self.dtype, start=start)
            case "MultiBinary":
                return MultiBinary(_shape(self.n) if type(self.n) is list else _shape(self.n)[0])
            case "Dict":
                return Dict([(part.key, part._build(keyed=True)) for part in self.spaces])
        return Tuple([part._build(keyed=False) for part in self.spaces])

    def _bound(self, values: object) -> np.ndarray:
        """From one value or a flat list, with "inf" for infinity."""
        with np.errstate(over="raise"):
            floating = self.dtype.startswith("float")
            array = np.array(values, self.dtype) if floating else _whole(values, self.dtype)
        shape = _shape(self.shape)
        return array.reshape(shape) if array.ndim else np.full(shape, array)


_Built = Annotated[_SpaceRecord, AfterValidator(_SpaceRecord.checked)]
_StoredSpace = Annotated[Space, GetPydanticSchema(lambda _, schema_of: schema_of(_Built))]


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
        recipe: The game's options and wrappers too. None if they are not known.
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
    observation_space: _StoredSpace
    action_space: _StoredSpace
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
            "observation_space": _space_to_json(self.observation_space),
            "action_space": _space_to_json(self.action_space),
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


def _space_to_json(space: Space) -> dict[str, Any]:
    """A description from which `_SpaceRecord` makes an equal space, in the same key order."""
    if isinstance(space, Dict):
        parts = [{"key": key, **_space_to_json(part)} for key, part in space.spaces.items()]
        return {"type": "Dict", "spaces": parts}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [_space_to_json(part) for part in space.spaces]}
    return map_space(_array_space_to_json, space)


def _array_space_to_json(space: Box | Discrete | MultiBinary | MultiDiscrete) -> dict[str, Any]:
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": space.n}
    if isinstance(space, Discrete):
        fields = {"type": "Discrete", "n": space.n, "start": space.start}
    elif isinstance(space, MultiDiscrete):
        fields = {"type": "MultiDiscrete", "nvec": space.nvec, "start": space.start}
    else:
        bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
        fields = {"type": "Box", "shape": space.shape, **bounds}
    return fields | {"dtype": str(space.dtype)}


def _bound_to_json(bound: np.ndarray) -> object:
    uniform = bound.size and (bound == bound.flat[0]).all()
    values = (bound.ravel()[:1] if uniform else bound.ravel()).tolist()
    values = [value if math.isfinite(value) else str(value) for value in values]
    return values[0] if uniform else values


def _shape(sizes: object) -> tuple[int, ...]:
    shape = tuple(_whole(sizes, "int64").reshape(-1).tolist())
    if len(shape) > 64 or min(shape, default=0) < 0:
        raise ValueError("its shape is impossible")
    return shape


def _whole(values: Any, dtype: str) -> np.ndarray:
    array = np.array(values, dtype)
    if not np.array_equal(array, values):
        raise ValueError(f"{values} are not values of {dtype}")
    return array
