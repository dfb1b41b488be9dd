"""Pure, jittable transformations of an environment."""

from zoo_bridge.wrappers.drivers import AutoReset, VecEnv
from zoo_bridge.wrappers.time_limit import TimeLimit

__all__ = ["AutoReset", "TimeLimit", "VecEnv"]
