"""A game as a `jumanji.Environment`, shaped as Mava's systems expect.

Jumanji itself is imported only when a view or a spec is asked for.
"""

from typing import TYPE_CHECKING

from gymnasium import Space

from zoo_bridge.adapters.jumanji.stacking import batchify, is_homogenous, merge_space, unbatchify
from zoo_bridge.core import Env
from zoo_bridge.core.errors import import_extra

if TYPE_CHECKING:
    from jumanji.specs import Spec

    from zoo_bridge.adapters.jumanji.view import JumanjiView

__all__ = ["batchify", "is_homogenous", "merge_space", "space_to_spec", "to_jumanji", "unbatchify"]


def to_jumanji(env: Env, global_state: bool = False) -> "JumanjiView":
    """The game as a `jumanji.Environment` with an agent axis. It stays pure and jittable.

    Args:
        env: A game whose agents have equal spaces; see `wrappers.PadSpaces`.
        global_state: Add the global state to the observation, repeated for each agent.
    """
    import_extra("jumanji", "jumanji", "to_jumanji")
    from zoo_bridge.adapters.jumanji.view import JumanjiView

    return JumanjiView(env, global_state)


def space_to_spec(space: Space, name: str = "") -> "Spec":
    """The Jumanji spec of a Gymnasium space's values, in the dtypes that they have in JAX."""
    import_extra("jumanji", "jumanji", "space_to_spec")
    from zoo_bridge.adapters.jumanji.view import spec_of

    return spec_of(space, name)
