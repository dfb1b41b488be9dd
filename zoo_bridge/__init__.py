"""JAX environments for PettingZoo, Gymnasium and Stable-Baselines3.

Each name is imported when it is first used, so the command line starts without loading JAX.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from zoo_bridge import _process
from zoo_bridge.registration import register

if TYPE_CHECKING:
    from zoo_bridge import wrappers
    from zoo_bridge.api import (
        check,
        to_aec,
        to_gymnasium,
        to_jumanji,
        to_parallel,
        to_parallel_vector,
        to_sb3,
        to_torchrl,
        to_vector,
    )
    from zoo_bridge.core import (
        Env,
        StatefulWrapper,
        TimeStep,
        Wrapper,
        WrapperState,
        ZooBridgeError,
    )
    from zoo_bridge.suites.registry import env_ids, make, wrap

__version__ = "0.3.0"

__all__ = [
    "Env",
    "StatefulWrapper",
    "TimeStep",
    "Wrapper",
    "WrapperState",
    "ZooBridgeError",
    "check",
    "env_ids",
    "make",
    "register",
    "to_aec",
    "to_gymnasium",
    "to_jumanji",
    "to_parallel",
    "to_parallel_vector",
    "to_sb3",
    "to_torchrl",
    "to_vector",
    "wrap",
    "wrappers",
]

_NAMES_BY_MODULE = {
    "api": ("check", *(name for name in __all__ if name.startswith("to_"))),
    "core": ("Env", "StatefulWrapper", "TimeStep", "Wrapper", "WrapperState", "ZooBridgeError"),
    "suites.registry": ("env_ids", "make", "wrap"),
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and importlib.util.find_spec(f"{__name__}.{name}"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_process.prepare()
