"""The spaces of a saved model, from the readable fields that SB3 writes beside their pickles."""

import ast
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from zoo_bridge.policies.sb3.graph import UntranslatableError

MAX_SPACE_SIZE = 2**24

# An entry of a printed dict, `'key': Box(...)`, or of an OrderedDict, `('key', Box(...))`.
_ENTRY = re.compile(r"""('(?:[^'\\]|\\.){0,999}'|"(?:[^"\\]|\\.){0,999}")[:,] (\w+)\(""")
_BOX_END = re.compile(r", (\([\d, ]*\)), (\w+)\)")


def read_space(fields: dict[str, Any]) -> Space:
    """A saved space. Of a large Box of observations, the bounds are only its printed extremes."""
    if _kind(fields) != "Dict":
        return _array_space(_kind(fields), fields)
    text = fields["spaces"]
    entries = list(_ENTRY.finditer(text))
    ends = [entry.start() for entry in entries[1:]] + [len(text)]
    parts = [
        (
            ast.literal_eval(entry[1]),
            _array_space(entry[2], _fields(entry[2], text[entry.end() : end])),
        )
        for entry, end in zip(entries, ends, strict=True)
    ]
    return Dict(parts)  # a list keeps its order


def read_action_space(fields: dict[str, Any]) -> Space:
    """A saved action space, whose bounds have to be exact."""
    space = read_space(fields)
    if isinstance(space, Box):
        _numbers(fields["low"] + fields["high"])
        if not space.is_bounded():
            raise UntranslatableError("the bounds of its actions are not finite")
    return space


def _kind(fields: dict[str, Any]) -> str:
    match = re.fullmatch(r"<class 'gym(?:nasium)?\.spaces\.\w+\.(\w+)'>", fields[":type:"])
    if match is None:
        raise UntranslatableError(f"one of its spaces is a {fields[':type:']}")
    return match[1]


def _fields(kind: str, arguments: str) -> dict[str, Any]:
    """The fields of a space that is known only as `kind(arguments`."""
    if kind == "Box" and (end := _BOX_END.search(arguments)):
        low, high = arguments[: end.start()].split(",")
        return {"low": low, "high": high, "shape": ast.literal_eval(end[1]), "dtype": end[2]}
    first = arguments.partition(")")[0]
    if kind == "MultiBinary":
        return {"shape": [int(size) for size in re.findall(r"\d+", first)]}
    return dict.fromkeys(("n", "nvec"), first.partition(",")[0])


def _array_space(kind: str, fields: dict[str, Any]) -> Space:
    if kind in ("Discrete", "MultiDiscrete"):
        choices = _sizes(_numbers(fields["n" if kind == "Discrete" else "nvec"]))
        return Discrete(choices[0]) if kind == "Discrete" else MultiDiscrete([*choices])
    if kind not in ("Box", "MultiBinary"):
        raise UntranslatableError(f"one of its spaces is a {kind}")
    shape = _sizes(fields["_shape" if "_shape" in fields else "shape"])
    if math.prod(shape) > MAX_SPACE_SIZE:
        raise UntranslatableError(f"it has a space of shape {shape}")
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype, sides = np.dtype(fields["dtype"]), []
    for side, extreme in (("low", min), ("high", max)):
        # NumPy prints only the corners of a large array. `fitted` checks the rest against the game.
        words = fields[side].replace("...", "").replace("True", "1").replace("False", "0")
        numbers = _numbers(words)
        whole = len(numbers) == math.prod(shape)
        sides.append(np.reshape(numbers, shape) if whole else np.full(shape, extreme(numbers)))
    with np.errstate(all="ignore"):
        return Box(sides[0].astype(dtype), sides[1].astype(dtype), dtype=dtype.type)


def _sizes(values: Sequence[float]) -> tuple[int, ...]:
    if not all(1 <= value <= MAX_SPACE_SIZE and value == int(value) for value in values):
        raise UntranslatableError(f"it has a space with the sizes {values}")
    return tuple(map(int, values))


def _numbers(printed: object) -> list[float]:
    if "..." in str(printed):
        raise UntranslatableError("one of its spaces is too large to be readable in the file")
    return [float(word) for word in re.sub(r"[\[\]]", " ", str(printed)).split()]
