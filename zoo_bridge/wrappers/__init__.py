"""Pure, jittable transformations of an environment."""

from zoo_bridge.wrappers.actions import ClipActions, RescaleActions
from zoo_bridge.wrappers.agent_id import AddIDToObs
from zoo_bridge.wrappers.centralize import Centralize
from zoo_bridge.wrappers.episodes import ActionRepeat, AutoReset, TimeLimit, VecEnv
from zoo_bridge.wrappers.flatten import FlattenObservation
from zoo_bridge.wrappers.frame_stack import FrameStack
from zoo_bridge.wrappers.masking import MaskInObservation
from zoo_bridge.wrappers.metrics import LogWrapper, RecordEpisodeMetrics, get_final_step_metrics
from zoo_bridge.wrappers.normalize_observation import NormalizeObservation
from zoo_bridge.wrappers.padding import PadSpaces
from zoo_bridge.wrappers.rewards import LinearizeReward, NormalizeVecReward
from zoo_bridge.wrappers.running_observation import RunningNormalizeObservation
from zoo_bridge.wrappers.statistics_file import load_statistics, save_statistics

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
