"""JaxMARL's games. A family is one file, and one entry in `_FAMILIES`."""

from typing import Any

from zoo_bridge.core import Env
from zoo_bridge.suites.jaxmarl import quiet_import  # noqa: F401  (must come first)
from zoo_bridge.suites.jaxmarl.base import Family
from zoo_bridge.suites.jaxmarl.mpe import Mpe
from zoo_bridge.suites.jaxmarl.smax import Smax

__all__ = ["env_ids", "make", "wrap"]

_FAMILIES: tuple[type[Family], ...] = (Mpe, Smax)
_FAMILY_OF_ID = {name: family for family in _FAMILIES for name in family.games}


def env_ids() -> list[str]:
    """The ids, as JaxMARL spells them."""
    return list(_FAMILY_OF_ID)


def make(name: str, /, *, max_cycles: int | None = None, **options: Any) -> Env:
    """Build the game of an id."""
    family = _FAMILY_OF_ID[name]
    return family(family.build(name, max_cycles, options))


def wrap(upstream: Any) -> Env | None:
    """The `Env` for a JaxMARL environment, or None for any other object."""
    for family in _FAMILIES:
        if isinstance(upstream, family.upstream_types):
            return family(upstream)
    return None
