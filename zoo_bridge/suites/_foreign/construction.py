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

from zoo_bridge.core.errors import InvalidArgumentError, ZooBridgeError, real_number, whole_number
from zoo_bridge.suites._foreign.records import fields_of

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


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop what is printed inside the block. Warnings and errors still show."""
    streams = {
        name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__", "__stderr__")
    }
    sink = io.StringIO()
    # Some packages point the streams back at the original ones while they are imported.
    vars(sys).update(stdout=sink, __stdout__=sink, __stderr__=sys.stderr)
    try:
        yield
    finally:
        vars(sys).update(streams)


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
    """`options` for the class `game`, with its counts checked, and as ints also if written 1e3."""
    defaults = {name: one.default for name, one in inspect.signature(game).parameters.items()}
    stock = str(getattr(game, "__module__", "")).partition(".")[0] in _SUITES
    checked = dict(options)
    for name, value in options.items():
        default = defaults.get(name)
        if not isinstance(value, Real) or isinstance(value, bool) or isinstance(default, float):
            continue
        most = _most(name)
        if most and stock:
            checked[name] = whole_number(name, value, 0, most)
        # Someone else's `step_size=1` may well take a fraction.
        elif (most or type(default) is int) and isinstance(value, float) and value.is_integer():
            checked[name] = int(value)
    return checked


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
    modules = (getattr(getattr(upstream, name), "__module__", None) or "" for name in methods)
    return all(module.startswith(f"{package}.") for module in modules)


def is_stock(package: str, upstream: object) -> bool:
    """Whether the game and all its wrappers are of the package's own classes."""
    return all(type(layer).__module__.startswith(f"{package}.") for layer in layers(upstream))


def layers(upstream: object, attribute: str = "_env") -> list[Any]:
    """A stack of foreign wrappers, each with the next as its `attribute`, down to the game."""
    inner = getattr(upstream, "__dict__", {}).get(attribute)
    below = [] if inner is None else layers(inner, attribute)
    # A game may keep something else under that name, such as another library's simulator.
    foreign = below and _suites_of(upstream) and not _suites_of(upstream) & _suites_of(below[-1])
    return [upstream] if foreign else [upstream, *below]


def _suites_of(upstream: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(upstream).__mro__} & set(_SUITES)
