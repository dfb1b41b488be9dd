"""Training on any game with defaults that learn, in a folder that can be resumed."""

from zoo_bridge.experiments import Run, load_runs
from zoo_bridge.training.trainer import train

__all__ = ["Run", "load_runs", "train"]
