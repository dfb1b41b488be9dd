"""JaxMARL's games. A family is one class, and one entry in `_FAMILIES`."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, MissingExtraError
from zoo_bridge.suites._foreign.upstream import silenced


@contextlib.contextmanager
def _silenced_import() -> Iterator[None]:
    """JaxMARL's import puts the process's original streams in place of any others, and prints."""
    with silenced(), contextlib.redirect_stderr(sys.stderr), contextlib.ExitStack() as restore:
        # A Windows console does not survive the swap of its descriptor.
        if (original := sys.__stdout__) is not None and os.name == "posix":
            original.flush()
            kept = restore.enter_context(open(os.dup(original.fileno()), "wb"))
            restore.callback(os.dup2, kept.fileno(), original.fileno())
            restore.callback(original.flush)
            os.dup2(restore.enter_context(open(os.devnull, "wb")).fileno(), original.fileno())
        yield


try:
    with (
        _silenced_import(),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        jax.enable_x64(False),  # some of its games fail on 64-bit constants
    ):
        from jaxmarl.environments import MultiAgentEnv
except AttributeError as error:
    if getattr(error.obj, "__name__", None) != "mujoco":
        raise
    raise MissingExtraError(
        "JaxMARL imports Brax, and the installed mujoco and mujoco-mjx do not match. Uninstall "
        'brax, or in your zoo_bridge checkout run: pip install ".[mabrax]"'
    ) from error
else:
    from zoo_bridge.suites.jaxmarl import base, families, mpe

_FAMILIES: tuple[type[base.Family], ...] = (
    *(mpe.Mpe, families.Smax, families.MaBrax, families.Overcooked, families.OvercookedV2),
    *(families.Hanabi, families.Storm, families.CoinGame, families.SwitchRiddle, families.JaxNav),
    base.Custom,  # takes any MultiAgentEnv, so it comes last
)
_FAMILY_OF_ID = {name: family for family in _FAMILIES for name in family.games}


def env_ids() -> list[str]:
    """The ids, as JaxMARL spells them."""
    return list(_FAMILY_OF_ID)


def make(name: str, /, *, max_cycles: int | None = None, **options: Any) -> Env:
    """Build the game of an id."""
    family = _FAMILY_OF_ID[name]
    with family.running():
        # Upstream's notes that Brax and the first Overcooked have successors.
        warnings.filterwarnings("ignore", "MABrax is deprecated|OvercookedV2 is now|Brax System")
        return family.make(name, max_cycles, options)


def wrap(upstream: object) -> Env | None:
    """The `Env` for a JaxMARL environment, or None for any other object."""
    kind = type(upstream)
    if any(one.__module__.startswith("jaxmarl.wrappers.") for one in kind.__mro__):
        raise IncompatibleError(
            f"{kind.__name__} is one of JaxMARL's wrappers. They work in `step`, which resets by "
            "itself and loses the last observation. Pass the environment inside it (its `_env`), "
            "and use zb.wrappers, such as LogWrapper."
        )
    if not isinstance(upstream, MultiAgentEnv):
        return None
    if type(upstream).step is not MultiAgentEnv.step or "step" in vars(upstream):
        raise IncompatibleError(
            f"{kind.__name__} overrides `step`, which would be left out: it resets by itself, so "
            "only `step_env` is called. Move the change into `step_env`."
        )
    family = next(family for family in _FAMILIES if isinstance(upstream, family.upstream_types))
    with family.running():
        return family(upstream)
