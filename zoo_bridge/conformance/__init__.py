"""`check`: whether a game keeps the protocol, found by playing it."""

from zoo_bridge.conformance.playing import check
from zoo_bridge.conformance.report import CheckError, CheckReport

__all__ = ["CheckError", "CheckReport", "check"]
