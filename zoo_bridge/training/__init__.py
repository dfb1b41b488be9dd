"""Training on any game with defaults that learn, in a folder that can be resumed."""

from zoo_bridge.training.loop import train
from zoo_bridge.training.plots import plot_returns
from zoo_bridge.training.run import Run

__all__ = ["Run", "plot_returns", "train"]
