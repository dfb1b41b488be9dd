"""Environments written to CrazyRL's protocol, recognised by their shape."""

from typing import Any

from zoo_bridge.core import Env


def env_ids() -> list[str]:
    """None: CrazyRL is no dependency, so its environments come through `wrap`."""
    return []


def wrap(upstream: Any) -> Env | None:
    return None
