"""Stable-Baselines3 policies as opponents. Torch is imported only when one is converted."""

from zoo_bridge.policies.sb3.architecture import ACTIVATIONS
from zoo_bridge.policies.sb3.conversion import from_sb3

__all__ = ["ACTIVATIONS", "from_sb3"]
