"""The `zoo-bridge` command. Its modules import JAX only once a command runs."""

from zoo_bridge.cli.app import main

__all__ = ["main"]
