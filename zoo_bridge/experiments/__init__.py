"""What runs and leagues share: their settings, their folders, and the policies stored in them."""

from zoo_bridge.experiments.folder import kind_of
from zoo_bridge.experiments.lineup import Lineup, Member
from zoo_bridge.experiments.run import Checkpoint, Pools, Populations, Run, run_facts
from zoo_bridge.experiments.scoring import Score
from zoo_bridge.experiments.seeds import finished, load_runs, read_runs
from zoo_bridge.experiments.sources import RANDOM, open_source

__all__ = [
    "RANDOM",
    "Checkpoint",
    "Lineup",
    "Member",
    "Pools",
    "Populations",
    "Run",
    "Score",
    "finished",
    "kind_of",
    "load_runs",
    "open_source",
    "read_runs",
    "run_facts",
]
