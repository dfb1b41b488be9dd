"""Versioned JSON documents. `Format` is the one place that checks versions and runs migrations."""

import dataclasses
import json
import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from zoo_bridge.core.errors import InvalidArgumentError, StorageError
from zoo_bridge.storage.files import read_limited, write_atomically

MAX_DOCUMENT_BYTES = 2**26

R = TypeVar("R")
# Takes the fields of one version, and returns those of the next.
Migration = Callable[[dict[str, Any]], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Format(Generic[R]):
    """A kind of stored document.

    In every method, `where` names the document in errors, and is usually its path.

    Attributes:
        name: The value of the document's field `format`.
        version: The version that is written. All from 1 up to it are read.
        record: The type of the other fields: a `Record`, or `dict` to leave them unchecked.
        migrations: By version, the step to the next one. A version that only gained fields with
            defaults needs none.
        named: False for a document that is stored inside another, and has no field `format`.

    Examples:
        >>> from zoo_bridge.storage.records import Record
        >>> class Match(Record):
        ...     games: int
        >>> MATCH = Format("match", 2, Match, {1: lambda old: {"games": old["rounds"]}})
        >>> MATCH.decode(b'{"format": "match", "version": 1, "rounds": 3.0}', "old.json")
        Match(games=3)
        >>> MATCH.decode(MATCH.encode({"games": "many"}), "new.json")
        Traceback (most recent call last):
        zoo_bridge.core.errors.StorageError: new.json: 'games' must be a whole number, not 'many'.
    """

    name: str
    version: int
    record: type[R]
    migrations: Mapping[int, Migration] = dataclasses.field(default_factory=dict)
    named: bool = True

    def read(self, path: Path) -> R:
        """The record in a file."""
        return self.decode(read_limited(path, MAX_DOCUMENT_BYTES), str(path))

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        """Replace a file in one move."""
        write_atomically(path, self.encode(fields))

    def decode(self, data: bytes, where: str) -> R:
        """The record in a file's bytes."""
        return self.parse(load_json(data, where), where)

    def encode(self, fields: Mapping[str, Any]) -> bytes:
        """The bytes of a file with these fields, which may hold NumPy values."""
        text = _dump_json(self.document(fields), f"A {self.name}")
        # A lone surrogate is not UTF-8, and its backslash form is JSON's own.
        return f"{text}\n".encode(errors="backslashreplace")

    def document(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The fields, after the format's name and version."""
        name = {"format": self.name} if self.named else {}
        return {**name, "version": self.version, **fields}

    def parse(self, document: object, where: str) -> R:
        """The record in a document of this or an older version.

        Raises:
            StorageError: It has another format or a newer version, or a field is wrong.
        """
        # Here, so that an environment that reads no document starts without pydantic.
        from zoo_bridge.storage.records import validate

        if not isinstance(document, Mapping):
            raise StorageError(f"{where} must be an object, not {reprlib.repr(document)}.")
        written = self.check_version(document, where)
        fields = {key: document[key] for key in document if key not in ("format", "version")}
        for version in range(written, self.version):
            try:
                fields = self.migrations.get(version, dict)(fields)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise StorageError(
                    f"{where} is not a valid {self.name} of version {written}: {error!r}."
                ) from error
        return validate(self.record, fields, where)

    def check_version(self, document: Mapping[str, Any], where: str) -> int:
        """The version of a document, which must have this format and must not be newer."""
        if self.named and (found := document.get("format")) != self.name:
            raise StorageError(
                f"{where} is not a {self.name}: its format is {reprlib.repr(found)}."
            )
        if (given := document.get("version")) is None:
            raise StorageError(f"{where} lacks the field 'version'.")
        if type(given) not in (int, float) or given % 1:
            raise StorageError(
                f"{where}: 'version' must be a whole number, not {reprlib.repr(given)}."
            )
        written = int(given)
        if written > self.version:
            raise StorageError(
                f"{where} has format version {written}, which is newer than the version "
                f"{self.version} that this zoo_bridge reads. Upgrade zoo_bridge."
            )
        if written < 1:
            raise StorageError(f"{where} has format version {written}, and the first is 1.")
        return written


def json_copy(value: object, subject: str) -> Any:
    """`value` as a file would give it back: with lists for tuples and arrays, and text for keys.

    Raises:
        InvalidArgumentError: JSON cannot hold it. The message begins with `subject`.
    """
    return json.loads(_dump_json(value, subject))


def is_rounded_distribution(shares: Collection[float]) -> bool:
    """Whether probabilities sum to 1 but for rounding: by up to 0.005 each, and 0.05 in all."""
    slack = min(0.005 * len(shares), 0.05) + 1e-9
    return abs(sum(shares) - 1) <= slack and min(shares) >= 0


def load_json(data: bytes, where: str) -> object:
    """The value in a file's bytes, in any Unicode encoding."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise StorageError(
            f"{where} has {len(data):,} bytes, and the limit is {MAX_DOCUMENT_BYTES:,}."
        )
    try:
        return json.loads(
            data, object_pairs_hook=_without_repeats, parse_float=_finite, parse_constant=_finite
        )
    except UnicodeDecodeError as error:
        raise StorageError(f"{where} is not Unicode text ({error}). Save it as UTF-8.") from error
    except RecursionError:
        raise StorageError(
            f"{where} is nested beyond Python's recursion limit. Flatten it, or restore a backup."
        ) from None
    except ValueError as error:
        raise StorageError(f"{where} is not valid JSON: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"the field {reprlib.repr(name)} appears twice in one object")
        values[name] = value
    return values


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _dump_json(value: object, subject: str) -> str:
    try:
        return json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{subject} holds only finite JSON values: {error}.") from error


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{reprlib.repr(value)} is not one")
