"""Typed JSON objects that people may edit: lenient about spelling, strict about meaning."""

import difflib
import functools
import reprlib
from collections.abc import Collection
from typing import TypeVar

import pydantic
from pydantic_core import ErrorDetails, PydanticCustomError

from zoo_bridge.core.errors import StorageError, ZooBridgeError

R = TypeVar("R")

# By pydantic's error type, what was expected, in JSON's terms.
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_attributes_type": "an object",
    "model_type": "an object",
    "string_type": "a string",
}


class Record(pydantic.BaseModel):
    """The fields of a JSON object, with their types.

    Unknown fields are refused, since a misspelt one would silently do nothing, and so are `"1"`
    and `true` for a number. `1` and `1.0` are the same, and so are null and an absent field.
    """

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", frozen=True, defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        unknown = [name for name in values if name not in cls.model_fields]
        if unknown and cls.model_config["extra"] == "forbid":
            spelled = str(unknown[0])[:80].lower()
            nearest = difflib.get_close_matches(spelled, cls.model_fields, n=1)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            context = {"name": reprlib.repr(unknown[0]), "hint": hint}
            raise PydanticCustomError("unknown", "has the unknown field {name}.{hint}", context)
        for name, field in cls.model_fields.items():
            value = values.get(name)
            if value is None:
                values.pop(name, None)
            elif field.annotation in (int, int | None) and _is_whole_float(value):
                values[name] = int(value)
        return values


def validate(
    record: type[R], values: object, where: str, kind: type[ZooBridgeError] = StorageError
) -> R:
    """JSON values as a record, or an error of that `kind` that names the first few mistakes."""
    try:
        return _adapter(record).validate_python(values)  # type: ignore[arg-type]
    except pydantic.ValidationError as error:
        mistakes = error.errors(include_url=False)[:3]
        raise kind(" ".join(_explain(one, where) for one in mistakes)) from None


_adapter = functools.cache(pydantic.TypeAdapter)


def _is_whole_float(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 2**53


def _explain(mistake: ErrorDetails, where: str) -> str:
    """One of pydantic's errors as a sentence, such as "f.json, history[2]: 'steps' must be..."."""

    def place(path: Collection[int | str]) -> str:
        steps = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)
        return f"{where}, {steps.removeprefix('.')}" if path else where

    kind, path = mistake["type"], mistake["loc"]
    if kind == "value_error":  # raised by a record's own validator
        text = str(mistake["ctx"]["error"])
        if path and text.startswith(f"{path[-1]} "):  # it names its field by itself
            path = path[:-1]
        return f"{place(path)}: {text}{'' if text.endswith(('.', '?')) else '.'}"
    if kind == "missing":
        return f"{place(path[:-1])} lacks the field {path[-1]!r}."
    if kind == "unknown":
        return f"{place(path)} {mistake['msg']}"
    in_object = path and isinstance(path[-1], str)
    subject = f"{place(path[:-1])}: {reprlib.repr(path[-1])}" if in_object else place(path)
    if kind == "too_long":
        length, limit = mistake["ctx"]["actual_length"], mistake["ctx"]["max_length"]
        return f"{subject} has {length:,} entries, and the limit is {limit:,}."
    if expected := _EXPECTED.get(kind) or mistake["msg"].partition("Input should be ")[2]:
        return f"{subject} must be {expected}, not {reprlib.repr(mistake['input'])}."
    return f"{subject} is wrong: {mistake['msg'][:200]}."
