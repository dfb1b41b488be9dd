"""Our ids in the registries of Gymnasium and PettingZoo.

Importing those two takes longer than all the rest of `zoo-bridge --help`, so each registry is
filled when somebody else imports its library. Nothing here imports JAX or a suite.
"""

from collections.abc import Iterable
from functools import partial
from types import ModuleType

from zoo_bridge._process import when_imported
from zoo_bridge.registration.ids import KNOWN_IDS

__all__ = ["register", "registered_id"]

_ENTRY_POINTS = "zoo_bridge.registration.entry_points"


def registered_id(env_id: str) -> str:
    """The id that the two registries know a game by: ours, with `-` for the illegal `|`."""
    return env_id.replace("|", "-")


def register(*env_ids: str) -> None:
    """Register games with Gymnasium and PettingZoo, so that their `make` functions build them.

    `import zoo_bridge` registers the games of the known suites, so only a plug-in suite needs this.
    A library that is not imported yet gets the ids once it is.

    Args:
        *env_ids: Ids that `zb.make` takes. One that is registered already is left alone.

    Examples:
        >>> import gymnasium
        >>> register("my_suite/Maze-v0")
        >>> gymnasium.registry.pop("my_suite/Maze-v0").kwargs
        {'env_id': 'my_suite/Maze-v0'}
    """
    when_imported("gymnasium", partial(_with_gymnasium, env_ids))
    when_imported("pettingzoo", partial(_with_pettingzoo, env_ids))


def _with_gymnasium(env_ids: Iterable[str], gymnasium: ModuleType) -> None:
    for env_id in env_ids:
        if registered_id(env_id) not in gymnasium.registry:
            gymnasium.register(
                registered_id(env_id),
                entry_point=f"{_ENTRY_POINTS}:gymnasium_env",
                vector_entry_point=f"{_ENTRY_POINTS}:vector_env",
                kwargs={"env_id": env_id},
            )


def _with_pettingzoo(env_ids: Iterable[str], pettingzoo: ModuleType) -> None:
    registries = {"aec": pettingzoo.aec_registry, "parallel": pettingzoo.parallel_registry}
    for env_id in env_ids:
        name = pettingzoo.EnvSpec(registered_id(env_id)).id  # it reads `_v3` as `-v3`
        for api, registry in registries.items():
            if name not in registry:
                entry_point = f"{_ENTRY_POINTS}:{api}_env"
                pettingzoo.register(api, name, entry_point, kwargs={"env_id": env_id})


register(*KNOWN_IDS)
