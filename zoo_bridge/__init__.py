"""JAX environments for PettingZoo, Gymnasium and Stable-Baselines3."""

from zoo_bridge import wrappers
from zoo_bridge.api import check, to_aec, to_gymnasium, to_jumanji, to_parallel, to_sb3, to_vector
from zoo_bridge.core import Env, StatefulWrapper, TimeStep, Wrapper, WrapperState, ZooBridgeError
from zoo_bridge.suites.registry import env_ids, make, wrap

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
    "to_aec",
    "to_gymnasium",
    "to_jumanji",
    "to_parallel",
    "to_sb3",
    "to_vector",
    "wrap",
    "wrappers",
]
