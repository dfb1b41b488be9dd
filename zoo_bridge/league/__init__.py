"""The game between policies: payoff tables, equilibria, exploitability and PSRO."""

import importlib
from typing import Any

from zoo_bridge.experiments.leagues import Iteration
from zoo_bridge.league.exact import BestResponse, best_response, nash_conv
from zoo_bridge.league.interactive import play, replay
from zoo_bridge.league.league import League, review
from zoo_bridge.league.oracles import LowerBound, ResponseTask, SB3Oracle, nash_conv_lower_bound
from zoo_bridge.league.payoffs import cross_play, payoff_table
from zoo_bridge.league.psro import psro
from zoo_bridge.league.ray import RayExecutor
from zoo_bridge.league.solvers import SOLVERS, ratings, solve
from zoo_bridge.league.table import CrossPlay, MeanReturn, PayoffTable
from zoo_bridge.training.executors import Executor, InProcess

__all__ = [
    "SOLVERS",
    "BestResponse",
    "CrossPlay",
    "Executor",
    "InProcess",
    "Iteration",
    "League",
    "LowerBound",
    "MeanReturn",
    "PayoffTable",
    "RayExecutor",
    "ResponseTask",
    "SB3Oracle",
    "best_response",
    "cross_play",
    "nash_conv",
    "nash_conv_lower_bound",
    "payoff_table",
    "play",
    "psro",
    "ratings",
    "replay",
    "review",
    "solve",
]

_IN_REPORT = ("Estimate", "Report", "Summary", "make_report", "write_report")


def __getattr__(name: str) -> Any:
    # Reports are built on this package, so it can offer them only once it is imported itself.
    if name in _IN_REPORT or name.startswith("plot_"):
        return getattr(importlib.import_module("zoo_bridge.report"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
