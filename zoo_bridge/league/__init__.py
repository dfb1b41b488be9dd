"""The game between policies: payoff tables, equilibria, exploitability, PSRO and reports."""

from zoo_bridge.experiments.leagues import Iteration
from zoo_bridge.league.exact.values import BestResponse, best_response, nash_conv
from zoo_bridge.league.interactive import play
from zoo_bridge.league.league import League
from zoo_bridge.league.lower_bound import LowerBound, nash_conv_lower_bound
from zoo_bridge.league.oracles import ResponseTask, SB3Oracle
from zoo_bridge.league.partners import CrossPlay, MeanReturn, cross_play
from zoo_bridge.league.payoffs import payoff_table
from zoo_bridge.league.psro import psro
from zoo_bridge.league.rating import ratings
from zoo_bridge.league.ray import RayExecutor
from zoo_bridge.league.replays import replay
from zoo_bridge.league.review import review
from zoo_bridge.league.solvers import SOLVERS, solve
from zoo_bridge.league.table import PayoffTable
from zoo_bridge.training.executors import Executor, InProcess

__all__ = [
    "SOLVERS",
    "BestResponse",
    "CrossPlay",
    "Estimate",
    "Executor",
    "InProcess",
    "Iteration",
    "League",
    "LowerBound",
    "MeanReturn",
    "PayoffTable",
    "RayExecutor",
    "Report",
    "ResponseTask",
    "SB3Oracle",
    "Summary",
    "best_response",
    "cross_play",
    "make_report",
    "nash_conv",
    "nash_conv_lower_bound",
    "payoff_table",
    "play",
    "plot_cross_play",
    "plot_curves",
    "plot_exploitability",
    "plot_mixtures",
    "plot_payoffs",
    "plot_ratings",
    "psro",
    "ratings",
    "replay",
    "review",
    "solve",
    "write_report",
]
