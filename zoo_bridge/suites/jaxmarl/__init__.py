"""JaxMARL's games. A family is one class, and one entry in `_FAMILIES`."""

import warnings
from typing import Any

import jax

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, MissingExtraError
from zoo_bridge.suites._foreign import building, silenced_import

try:
    with (
        silenced_import(),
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

from zoo_bridge.suites.jaxmarl.base import Family
from zoo_bridge.suites.jaxmarl.custom import Custom
from zoo_bridge.suites.jaxmarl.jaxnav import JaxNav
from zoo_bridge.suites.jaxmarl.mabrax import MaBrax
from zoo_bridge.suites.jaxmarl.mpe import Mpe
from zoo_bridge.suites.jaxmarl.overcooked import Overcooked, OvercookedV2
from zoo_bridge.suites.jaxmarl.rounds import CoinGame, Storm
from zoo_bridge.suites.jaxmarl.smax import Smax
from zoo_bridge.suites.jaxmarl.turns import Hanabi, SwitchRiddle

__all__ = ["env_ids", "make", "wrap"]

_FAMILIES: tuple[type[Family], ...] = (
    Mpe,
    Smax,
    MaBrax,
    Overcooked,
    OvercookedV2,
    Hanabi,
    Storm,
    CoinGame,
    SwitchRiddle,
    JaxNav,
    Custom,  # takes any MultiAgentEnv, so it comes last
)
_FAMILY_OF_ID = {name: family for family in _FAMILIES for name in family.games}


def env_ids() -> list[str]:
    """The ids, as JaxMARL spells them."""
    return list(_FAMILY_OF_ID)


def make(name: str, /, *, max_cycles: int | None = None, **options: Any) -> Env:
    """Build the game of an id."""
    family = _FAMILY_OF_ID[name]
    with building(f"jaxmarl/{name}", options), family.running():
        # Upstream's notes that Brax and the first Overcooked have successors.
        warnings.filterwarnings("ignore", "MABrax is deprecated|OvercookedV2 is now|Brax System")
        return family.make(name, max_cycles, dict(options))


def wrap(upstream: object) -> Env | None:
    """The `Env` for a JaxMARL environment, or None for any other object."""
    kind = type(upstream)
    if any(base.__module__.startswith("jaxmarl.wrappers.") for base in kind.__mro__):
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
