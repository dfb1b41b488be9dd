"""Building a foreign game from checked options, and looking into it and its wrappers."""

import contextlib
import dataclasses
import inspect
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeVar

import jax
import numpy as np
from gymnasium import Space

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    ZooBridgeError,
    real_number,
    whole_number,
)
from zoo_bridge.suites._foreign.values import fields_of, is_number, to_gymnasium

T = TypeVar("T")

_COMPLAINTS = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError, MemoryError, TypeError),
    *(ValueError, jax.errors.JaxRuntimeError),
)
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
def building(game: str, options: Mapping[str, object]) -> Iterator[None]:
    """A silenced block in which a suite's complaint about `options` becomes an error of ours."""
    try:
        with silenced():
            yield
    except _COMPLAINTS as error:
        if isinstance(error, ZooBridgeError) or not options:
            raise
        raise InvalidArgumentError(
            f"{game} cannot be built with {dict(options)}: {error!r}. Check these values against "
            "the suite's own documentation."
        ) from error


def keyword_names(function: Any) -> list[str]:
    """The keywords that a function or class names. `**kwargs` may swallow, so it adds none."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # it has no signature
        return []
    return [
        one.name for one in parameters if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    ]


def accepts(function: Any, *arguments: object, **keywords: object) -> bool:
    """Whether this is a function that can be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    except ValueError:  # it has no signature, so the call must tell
        pass
    return True


def declared_space(method: Callable[..., object], argument: object) -> Space | None:
    """What a game's space method gives, if the game has filled it in. It may take no argument."""
    space: object = method  # unless it is a property
    try:
        if callable(method):
            space = method(argument) if accepts(method, argument) else method()
    except (AttributeError, KeyError, NotImplementedError):
        return None
    return None if space is None else to_gymnasium(space)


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


def construct(
    game: str,
    kind: Callable[..., T],
    options: Mapping[str, Any],
    *,
    also: Iterable[str] = (),
    without: Iterable[str] = (),
) -> T:
    """`kind(**options)`, which takes the keywords that it names, `also` some, `without` others."""
    check_options(game, options, {*keyword_names(kind), *also}.difference(without))
    return kind(**with_counts(options, kind))


def with_limit(
    options: Mapping[str, Any], name: str, max_cycles: int | None, extra_steps: int = 0
) -> dict[str, Any]:
    """`options` with the game's own limit, the option `name`, checked or set from `max_cycles`.

    The game plays `extra_steps` more than that option says.
    """
    own = options.get(name)
    wanted = None if max_cycles is None else max_cycles - extra_steps
    limit = wanted if own is None else whole_number(name, own, 1 - extra_steps, MOST_STEPS - 1)
    if wanted not in (None, limit):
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
        and defined_in(package, layer, *replaced_methods(layer))
        for layer in stack_of(upstream)
    )


def replaced_methods(layer: object) -> list[str]:
    return [name for name in vars(layer) if callable(getattr(type(layer), name, None))]


def stack_of(upstream: object, attribute: str = "_env") -> list[Any]:
    """A stack of foreign wrappers, each with the next as its `attribute`, down to the game."""
    inner = getattr(upstream, "__dict__", {}).get(attribute)
    below = [] if inner is None else stack_of(inner, attribute)
    # A game may keep something else under that name, such as another library's simulator.
    foreign = below and _suites_of(upstream) and not _suites_of(upstream) & _suites_of(below[-1])
    return [upstream] if foreign else [upstream, *below]


def _suites_of(upstream: object) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(upstream).__mro__} & set(_SUITES)


def instance_of(kind: type[T], attributes: Mapping[str, Any]) -> T:
    """An object with these attributes, made without its constructor."""
    upstream = object.__new__(kind)
    vars(upstream).update(attributes)
    return upstream


def altered(upstream: T, **changes: object) -> T:
    """A shallow copy with some attributes changed. `copy.copy` recurses in some wrappers."""
    return instance_of(type(upstream), vars(upstream) | changes)


def driver_error(layer: object) -> IncompatibleError:
    """The error for a suite's own wrapper that batches or resets."""
    return IncompatibleError(
        f"{type(layer).__name__} batches or resets the game, which the adapters do themselves. "
        "Pass the game without it, or unwrapped. In pure JAX, add zb.wrappers.AutoReset and "
        "zb.wrappers.VecEnv."
    )
