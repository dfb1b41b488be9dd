"""Training on any game with defaults that learn, in a folder that can be resumed."""

import importlib
from typing import Any

from zoo_bridge.experiments import Run, load_runs
from zoo_bridge.training.trainer import train

__all__ = ["Run", "load_runs", "train"]


def __getattr__(name: str) -> Any:
    # Reports are built on this package, so it can offer this plot only once it is imported itself.
    if name == "plot_returns":
        return importlib.import_module("zoo_bridge.report").plot_returns
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
