"""Moved to `zoo_bridge.storage.signature`."""

from zoo_bridge.storage.signature import cached_by_game, fingerprint

__all__ = ["cached_by_game", "fingerprint"]
