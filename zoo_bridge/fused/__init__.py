"""PPO and MaskablePPO with each rollout collected in one compiled call."""

from zoo_bridge.core.errors import import_extra

import_extra("sb3_contrib", "sb3", "zoo_bridge.fused")

from zoo_bridge.fused.algorithms import FusedMaskablePPO, FusedPPO  # noqa: E402

__all__ = ["FusedMaskablePPO", "FusedPPO"]
