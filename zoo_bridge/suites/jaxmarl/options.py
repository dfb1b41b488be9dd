"""Building an upstream environment so that each option takes effect or is refused."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.suites._foreign import check_options, silenced


def translated(options: Mapping[str, Any], ours: str, theirs: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with the upstream ones that the option `ours` stands for."""
    for name in theirs.keys() & options.keys():
        raise InvalidArgumentError(f"{ours} and {name} set the same thing. Pass one of them.")
    return {**options, **theirs}


def check_choice(options: Mapping[str, Any], name: str, choices: Iterable[Any]) -> None:
    """Refuse a value that upstream would take for another one, or fail on much later."""
    choices = list(choices)
    if name in options and options[name] not in choices:
        raise InvalidArgumentError(f"{name} must be one of {choices}, not {options[name]!r}.")


def construct(
    name: str, constructor: Callable[..., Any], options: Mapping[str, Any], accepted: Iterable[str]
) -> Any:
    """`constructor(**options)`, silently, if all options are among the accepted ones."""
    check_options(f"jaxmarl/{name}", options, list(accepted))
    with silenced():
        return constructor(**options)
