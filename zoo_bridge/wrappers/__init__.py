"""Pure, jittable transformations of an environment."""

from zoo_bridge.wrappers.actions import Centralize, ClipActions, PadSpaces, RescaleActions
from zoo_bridge.wrappers.episodes import (
    ActionRepeat,
    AutoReset,
    LogWrapper,
    RecordEpisodeMetrics,
    TimeLimit,
    VecEnv,
    get_final_step_metrics,
)
from zoo_bridge.wrappers.observations import (
    AddIDToObs,
    FlattenObservation,
    FrameStack,
    MaskInObservation,
    NormalizeObservation,
)
from zoo_bridge.wrappers.rewards import LinearizeReward, NormalizeVecReward
from zoo_bridge.wrappers.running import (
    RunningNormalizeObservation,
    load_statistics,
    save_statistics,
)

__all__ = [
    "ActionRepeat",
    "AddIDToObs",
    "AutoReset",
    "Centralize",
    "ClipActions",
    "FlattenObservation",
    "FrameStack",
    "LinearizeReward",
    "LogWrapper",
    "MaskInObservation",
    "NormalizeObservation",
    "NormalizeVecReward",
    "PadSpaces",
    "RecordEpisodeMetrics",
    "RescaleActions",
    "RunningNormalizeObservation",
    "TimeLimit",
    "VecEnv",
    "get_final_step_metrics",
    "load_statistics",
    "save_statistics",
]
