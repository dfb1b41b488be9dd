"""What runs and leagues share: their settings, their folders, and the policies stored in them."""

from zoo_bridge.experiments.lineup import Lineup, Member
from zoo_bridge.experiments.run import RANDOM, Checkpoint, Pools, Run, Score, load_runs
from zoo_bridge.experiments.sources import open_source

__all__ = [
    "RANDOM",
    "Checkpoint",
    "Lineup",
    "Member",
    "Pools",
    "Run",
    "Score",
    "load_runs",
    "open_source",
]
