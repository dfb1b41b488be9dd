"""Building a foreign environment: quietly, and with no option ignored."""

import contextlib
import dataclasses
import inspect
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeVar

import jax
import numpy as np

from zoo_bridge.core.errors import InvalidArgumentError, ZooBridgeError, real_number, whole_number
from zoo_bridge.suites._foreign.records import fields_of, is_number

T = TypeVar("T")

MOST_STEPS = 2**31 - 1  # games count their steps in an int32
_SUITES = ("craftax", "gymnax", "jaxmarl", "jumanji", "pgx", "xminigrid")
# The options that are counts, by their names, and the greatest that the suites' own games take.
# They build lists, and arrays with an entry for each pair, before anything could be refused.
_COUNTS = {
    r"(steps|steps_in_episode|time_limit|episode_length)$": MOST_STEPS,
    r"(agents|allies|enemies|adversaries|size|rows|cols|columns)$|^(height|width)$": 2**12,
    r"(^|_)(num|n|dim)_|(history_length|repeat|tokens|half_height|per_env_step)$": 2**16,
}


def silenced() -> contextlib.AbstractContextManager[object]:
    """Drop what is printed inside the block. Warnings and errors still show."""
    return contextlib.redirect_stdout(io.StringIO())


@contextlib.contextmanager
def silenced_import() -> Iterator[None]:
    """`silenced` for JaxMARL's import, which points the streams at the original ones and prints."""
    original = sys.__stdout__
    with silenced(), contextlib.redirect_stderr(sys.stderr):
        vars(sys)["__stdout__"] = sys.stdout
        try:
            yield
        finally:
            vars(sys)["__stdout__"] = original


@contextlib.contextmanager
def building(game: str, options: Mapping[str, object]) -> Iterator[None]:
    """A silenced block in which a suite's complaint about `options` becomes an error of ours."""
    try:
        with silenced():
            yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        MemoryError,
        TypeError,
        ValueError,
        jax.errors.JaxRuntimeError,
    ) as error:
        if isinstance(error, ZooBridgeError) or not options:
            raise
        raise InvalidArgumentError(
            f"{game} cannot be built with {dict(options)}: {error!r}. Check these values against "
            "the suite's own documentation."
        ) from error


def keyword_names(function: Callable[..., object]) -> list[str]:
    """The keywords that a function or class names. `**kwargs` may swallow, so it adds none."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind in named]


def accepts(function: Callable[..., object], *arguments: object) -> bool:
    """Whether the function's signature takes these arguments."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True


def with_counts(options: Mapping[str, Any], game: Callable[..., object]) -> dict[str, Any]:
    """`options` for the class `game`, with its numbers checked, and counts as ints also if 1e3."""
    defaults = {name: one.default for name, one in inspect.signature(game).parameters.items()}
    package = str(getattr(game, "__module__", "")).partition(".")[0]
    stock = package in _SUITES
    checked = dict(options)
    for name, value in options.items():
        default = defaults.get(name)
        if stock or package == "brax":
            _require_like(name, value, default)
        if not isinstance(value, Real) or isinstance(value, bool) or isinstance(default, float):
            continue
        most = _most(name)
        if most and stock:
            checked[name] = whole_number(name, value, 0, most)
        # Someone else's `step_size=1` may well take a fraction.
        elif (most or type(default) is int) and isinstance(value, float) and value.is_integer():
            checked[name] = int(value)
    return checked


def _require_like(name: str, value: object, default: object) -> None:
    """A game would take the text "false" for true, and spread a list over its arrays."""
    is_single = is_number(value) and np.ndim(value) == 0  # type: ignore[arg-type]
    if isinstance(default, bool) and not (is_single and value in (0, 1)):
        raise InvalidArgumentError(f"{name} must be True or False, not {value!r}.")
    if isinstance(default, Real) and value is not None and not is_single:
        raise InvalidArgumentError(f"{name} must be one number, such as {default}, not {value!r}.")


def check_options(game: str, options: Iterable[str], accepted: Iterable[str]) -> None:
    """Refuse the options whose names are not among `accepted`."""
    known = sorted({*accepted, "max_cycles"})
    unknown = sorted(set(options).difference(known))
    if unknown:
        raise InvalidArgumentError(
            f"{game} has no option {' or '.join(map(repr, unknown))}. It takes: {', '.join(known)}."
        )


def with_limit(options: Mapping[str, Any], name: str, max_cycles: int | None) -> dict[str, Any]:
    """`options` with the game's own limit, the option `name`, checked and set to `max_cycles`."""
    own = options.get(name)
    limit = max_cycles if own is None else whole_number(name, own, maximum=MOST_STEPS - 1)
    if max_cycles not in (None, limit):
        raise InvalidArgumentError(
            f"max_cycles={max_cycles} and {name}={own} contradict each other. Give one of them."
        )
    return dict(options) if limit is None else {**options, name: limit}


def with_fields(record: T, options: Mapping[str, Any]) -> T:
    """A dataclass with those `options` that name its fields, each checked against its old value."""

    def checked(name: str, old: object, new: Any) -> object:
        if isinstance(old, bool) and not isinstance(new, bool):
            raise InvalidArgumentError(f"{name} must be True or False, not {new!r}.")
        if type(old) is int:
            return whole_number(name, new, 0, _most(name) or MOST_STEPS)
        if isinstance(old, float):
            return real_number(name, new, 0)
        if isinstance(old, tuple):
            return tuple(checked(name, *pair) for pair in zip(old, new, strict=True))
        return new

    old = fields_of(record) or {}
    changes = {name: checked(name, old[name], options[name]) for name in old.keys() & options}
    return dataclasses.replace(record, **changes)  # type: ignore[type-var]


def _most(count: str) -> int | None:
    return next((most for pattern, most in _COUNTS.items() if re.search(pattern, count)), None)


def defined_in(package: str, upstream: object, *methods: str) -> bool:
    """Whether all these methods are the package's own, rather than a user's overrides."""
    functions = [getattr(upstream, name) for name in methods]
    return all(_packages_of(function) - {"jax"} == {package} for function in functions)


def _packages_of(function: object) -> set[str]:
    # `functools.wraps` gives an override the `__module__` of what it overrides.
    home = getattr(function, "__globals__", {}).get("__name__")
    module = home or getattr(function, "__module__", None) or ""
    inner = getattr(function, "__wrapped__", None)
    return {module.partition(".")[0]} | (set() if inner is None else _packages_of(inner))


def is_plain(layer: object, *kinds: type) -> bool:
    """Whether `layer` is one of these wrappers, with the `reset` and `step` of its class."""
    return any(
        isinstance(layer, kind)
        and all(
            getattr(type(layer), name) is getattr(kind, name) and name not in vars(layer)
            for name in ("reset", "step")
        )
        for kind in kinds
    )


def is_stock(package: str, upstream: object) -> bool:
    """Whether the game and all its wrappers are the package's own, with no method replaced."""
    return all(
        type(layer).__module__.startswith(f"{package}.")
        and defined_in(package, layer, *_replaced_methods(layer))
        for layer in layers(upstream)
    )


def _replaced_methods(layer: object) -> list[str]:
    return [name for name in vars(layer) if callable(getattr(type(layer), name, None))]


def layers(upstream: object, attribute: str = "_env") -> list[Any]:
    """A stack of foreign wrappers, each with the next as its `attribute`, down to the game."""
    inner = getattr(upstream, "__dict__", {}).get(attribute)
    below = [] if inner is None else layers(inner, attribute)
    # A game may keep something else under that name, such as another library's simulator.
    foreign = below and _suites_of(upstream) and not _suites_of(upstream) & _suites_of(below[-1])
    return [upstream] if foreign else [upstream, *below]


def _suites_of(upstream: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(upstream).__mro__} & set(_SUITES)
