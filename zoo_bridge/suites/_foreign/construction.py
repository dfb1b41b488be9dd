"""Building a foreign environment: quietly, and with no option ignored."""

import contextlib
import inspect
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zoo_bridge.core.errors import InvalidArgumentError


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop what is printed inside the block. Warnings and errors still show."""
    with contextlib.redirect_stdout(io.StringIO()):
        yield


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
