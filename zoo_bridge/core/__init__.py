"""The protocol and helpers on its types. Imports nothing else of the package."""

from zoo_bridge.core.env import Actions, Env, State, Statistics
from zoo_bridge.core.errors import ZooBridgeError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.timestep import TimeStep
from zoo_bridge.core.wrapper import StatefulWrapper, Wrapper, WrapperState, layers

__all__ = [
    "Actions",
    "Env",
    "PyTree",
    "State",
    "StatefulWrapper",
    "Statistics",
    "TimeStep",
    "Wrapper",
    "WrapperState",
    "ZooBridgeError",
    "layers",
]
