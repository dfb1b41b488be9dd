"""Building a foreign environment: quietly, and with no option ignored."""

import contextlib
import inspect
import io
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from zoo_bridge.core.errors import InvalidArgumentError, ZooBridgeError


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
def building(game: str, options: Mapping[str, Any]) -> Iterator[None]:
    """A silenced block in which a suite's complaint about `options` becomes an error of ours."""
    try:
        with silenced():
            yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        if isinstance(error, ZooBridgeError) or not options:
            raise
        raise InvalidArgumentError(
            f"{game} cannot be built with {dict(options)}: {error!r}. Check these values against "
            "the suite's own documentation."
        ) from error


def keyword_names(function: Callable[..., Any]) -> list[str]:
    """The keywords that a function or class names. `**kwargs` may swallow, so it adds none."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind in named]


def check_options(game: str, options: Iterable[str], accepted: Iterable[str]) -> None:
    """Refuse the options whose names are not among `accepted`."""
    known = sorted({*accepted, "max_cycles"})
    unknown = sorted(set(options).difference(known))
    if unknown:
        raise InvalidArgumentError(
            f"{game} has no option {' or '.join(map(repr, unknown))}. It takes: {', '.join(known)}."
        )
