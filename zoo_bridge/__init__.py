"""JAX environments for PettingZoo, Gymnasium and Stable-Baselines3."""

from zoo_bridge import wrappers
from zoo_bridge.core import Env, StatefulWrapper, TimeStep, Wrapper, WrapperState, ZooBridgeError
from zoo_bridge.suites.registry import env_ids, make, wrap

__all__ = [
    "Env",
    "StatefulWrapper",
    "TimeStep",
    "Wrapper",
    "WrapperState",
    "ZooBridgeError",
    "env_ids",
    "make",
    "wrap",
    "wrappers",
]
