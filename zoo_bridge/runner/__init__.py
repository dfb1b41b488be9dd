"""The one place that owns device state and crosses to the host. Every adapter drives it."""

from zoo_bridge.runner.runner import Runner

__all__ = ["Runner"]
