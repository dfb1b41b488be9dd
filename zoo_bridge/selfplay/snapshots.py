"""The id of the snapshot that follows its learner."""

from zoo_bridge.policies import as_policy as frozen_policy

__all__ = ["LATEST", "frozen_policy"]
LATEST = "latest"
