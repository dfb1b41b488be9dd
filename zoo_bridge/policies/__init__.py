"""Policies that can play inside the compiled step."""

from zoo_bridge.policies.base import NetworkPolicy, Policy
from zoo_bridge.policies.simple import JaxPolicy, RandomPolicy

__all__ = ["JaxPolicy", "NetworkPolicy", "Policy", "RandomPolicy"]
