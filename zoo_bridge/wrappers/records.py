"""A wrapper as data that a file can hold: its name and its arguments."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic

from zoo_bridge import wrappers as _wrappers
from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.errors import InvalidArgumentError, StorageError
from zoo_bridge.storage.documents import json_copy
from zoo_bridge.storage.records import Record, validate

WrapperSpec = str | dict[str, Any]

# A file names a row of this table and nothing else.
_WRAPPERS = {
    name: kind
    for name, kind in vars(_wrappers).items()
    if isinstance(kind, type) and issubclass(kind, Wrapper)
}


class _WrapperRecord(Record):
    name: str
    arguments: dict = pydantic.Field(default_factory=dict)


def with_wrappers(game: Env, wrappers: Iterable[WrapperSpec]) -> Env:
    for wrapper in wrappers:
        kind, arguments = wrapper_call(wrapper, game.name)
        game = kind(game, **arguments)
    return game


def wrapper_spec(layer: Env) -> WrapperSpec | None:
    """The item of `wrappers` for this layer, if a file can hold it."""
    name = type(layer).__name__
    if _WRAPPERS.get(name) is not type(layer):
        return None
    arguments, unstored = storable(_arguments(layer))
    if unstored:
        return None
    return {"name": name, "arguments": arguments} if arguments else name


def wrapper_call(wrapper: object, where: str) -> tuple[type[Wrapper], dict[str, Any]]:
    """The class and the arguments of an item of `wrappers`."""
    values = {"name": wrapper} if isinstance(wrapper, str) else wrapper
    record = validate(_WrapperRecord, values, f"{where}, wrapper")
    name, arguments = record.name, record.arguments
    if name not in _WRAPPERS:
        raise StorageError(f"{where}: 'wrappers' may list {[*_WRAPPERS]}, not {name[:80]!r}.")
    try:
        inspect.signature(_WRAPPERS[name]).bind(None, **arguments)
    except TypeError as error:
        raise StorageError(f"{where}: the arguments of {name} are wrong: {error}.") from error
    return _WRAPPERS[name], arguments


def _arguments(layer: Env) -> dict[str, Any]:
    """Our wrappers keep each argument that affects play under its own name."""
    names = list(inspect.signature(type(layer)).parameters)[1:]
    return {name: getattr(layer, name) for name in names if hasattr(layer, name)}


def storable(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The values as a file gives them back, and the names of those that it cannot hold."""
    stored, unstored = {}, []
    for name, value in values.items():
        try:
            stored[name] = json_copy(value, name)
        except InvalidArgumentError:
            unstored.append(name)
    return stored, unstored
