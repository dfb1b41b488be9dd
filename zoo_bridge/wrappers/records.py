"""A wrapper as data that a file can hold: its name and its arguments."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import pydantic
from gymnasium.spaces import Box

from zoo_bridge import wrappers as _wrappers
from zoo_bridge.core import Env, Wrapper, layers
from zoo_bridge.core.env import alike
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
# These map each observation or action by itself, so opponents in between change nothing for them.
_SAME_AROUND_OPPONENTS = (
    *(_wrappers.FlattenObservation, _wrappers.MaskInObservation, _wrappers.RescaleActions),
    *(_wrappers.NormalizeObservation, _wrappers.RunningNormalizeObservation),
)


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


def wrappers_in_play(game: Env) -> list[dict[str, Any]]:
    """The wrappers that shape what a policy sees and does in this stack, from the inside out.

    Each is `{"name": ..., "arguments": ...}`. One that a file cannot build also has `"own": True`.
    """
    found: list[dict[str, Any]] = []
    opposed = False
    for layer in reversed(layers(game)):
        if has_opponents(layer):
            opposed = True
        elif isinstance(layer, Wrapper) and layer.changes_play and not _has_no_effect(layer):
            record = _in_play(layer)
            if opposed and type(layer) not in _SAME_AROUND_OPPONENTS:
                record |= {"name": f"{record['name']} outside OpponentWrapper", "own": True}
            found.append(record)
    return found


def has_opponents(layer: Env) -> bool:
    return hasattr(layer, "populations")


def _in_play(layer: Wrapper) -> dict[str, Any]:
    name = type(layer).__name__
    if wrapper_spec(layer) is not None:
        return {"name": name, "arguments": storable(_arguments(layer))[0]}
    inherited = vars(Wrapper(layer.env))
    settings = {
        key: value
        for key, value in vars(layer).items()
        if key not in inherited and not key.startswith("_") and key not in layer._traced
    }
    return {"name": name, "arguments": storable(settings)[0], "own": True}


def _has_no_effect(layer: Wrapper) -> bool:
    if type(layer) is _wrappers.FlattenObservation:
        spaces = map(layer.env.observation_space, layer.agents)
        return all(isinstance(space, Box) and len(space.shape) == 1 for space in spaces)
    if type(layer) is _wrappers.PadSpaces:
        return alike(layer.env, layer.agents)
    return type(layer) is _wrappers.ClipActions  # SB3 clips its actions by itself
