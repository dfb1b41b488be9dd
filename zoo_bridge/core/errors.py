"""What a user can get wrong. Each error is also the built-in that fits it."""

import contextlib
import difflib
import importlib
import math
from collections.abc import Iterable, Mapping
from numbers import Real
from types import ModuleType
from typing import TypeVar, cast

import gymnasium

from zoo_bridge import _process

T = TypeVar("T")


class ZooBridgeError(Exception):
    """Base class of every error that this package raises on purpose."""


class InvalidArgumentError(ZooBridgeError, ValueError):
    """An argument has a value that cannot work."""


class InvalidActionError(InvalidArgumentError):
    """An action does not fit its space, or its mask under `strict=True`."""


class IncompatibleError(ZooBridgeError, ValueError):
    """Two things that are each valid do not fit together, such as a policy and a game."""


class UnsupportedError(ZooBridgeError, NotImplementedError, ValueError):
    """The game or policy does not offer what was asked of it."""


class UnknownIdError(ZooBridgeError, KeyError, ValueError):
    """No environment, agent or policy has this name."""

    def __str__(self) -> str:
        # KeyError would show the message in quotes.
        return Exception.__str__(self)


class MissingExtraError(ZooBridgeError, ImportError):
    """An optional package is not installed."""


class ResetNeededError(ZooBridgeError, gymnasium.error.ResetNeeded, RuntimeError):
    """The environment has no running episode."""


class ClosedError(ZooBridgeError, gymnasium.error.ClosedEnvironmentError, RuntimeError):
    """The environment was used after `close`."""


class OpponentError(ZooBridgeError, RuntimeError):
    """An opponent raised, chose an impossible action or never gave up the turn."""


class StorageError(ZooBridgeError, ValueError):
    """A stored file or folder cannot be read or written."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs the package {error.name!r}, which is not installed. "
            f'In your zoo_bridge checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def unknown_id(kind: str, given: object, known: Iterable[str]) -> UnknownIdError:
    """The error for a name that does not exist, with the nearest ones that do."""
    by_lowercase = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(str(given).lower(), by_lowercase, n=3, cutoff=0.5)
    if nearest:
        hint = "Did you mean " + " or ".join(repr(by_lowercase[name]) for name in nearest) + "?"
    else:
        names = list(by_lowercase.values())
        hint = f"Known: {names[:12]}{' and more' if len(names) > 12 else ''}."
    return UnknownIdError(f"There is no {kind} {given!r}. {hint}")


def of_agent(table: Mapping[str, T], agent: str) -> T:
    """The agent's entry, or an error that names the agents that have one."""
    if agent not in table:
        raise unknown_id("agent", agent, table)
    return table[agent]


def whole_number(name: str, value: object, minimum: int = 1, maximum: int | None = None) -> int:
    """`value` as an int, or an error that names the argument and its range.

    A float without a fraction, such as 1e3, counts as whole. Use the result, not `value`.
    """
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError, ValueError):  # infinity and NaN
            number = int(cast(float, value))
            if number == value and number >= minimum and (maximum is None or number <= maximum):
                return number
    bounds = f"of at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    raise InvalidArgumentError(f"{name} must be a whole number {bounds}, not {value!r}.")


def real_number(name: str, value: object, minimum: float, maximum: float = math.inf) -> float:
    """`value` as a float, or an error that names the argument and its range."""
    with contextlib.suppress(OverflowError):  # an int beyond any float
        if isinstance(value, Real) and math.isfinite(value) and minimum <= float(value) <= maximum:
            return float(value)
    bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
    raise InvalidArgumentError(f"{name} must be a finite number {bounds}, not {value!r}.")


def require_own_jax() -> None:
    """Refuse a forked child, which would wait forever for the threads of its parent's JAX."""
    if _process.forked_after_jax:
        raise UnsupportedError(
            "This process was forked after JAX had started, and JAX would hang in it. Run the "
            "copies in one process with zb.to_vector or zb.to_sb3, which is also faster, or start "
            'workers with "spawn": AsyncVectorEnv(context="spawn"), '
            'SubprocVecEnv(start_method="spawn"), or num_cpus=0 in SuperSuit.'
        )
