"""Runs, leagues and pools as figures, as CSV and as one HTML page. Needs the extra `report`."""

from zoo_bridge.report.folders import Report, make_report
from zoo_bridge.report.page import write_report
from zoo_bridge.report.plots import (
    plot_cross_play,
    plot_curves,
    plot_exploitability,
    plot_mixtures,
    plot_payoffs,
    plot_ratings,
    plot_returns,
)
from zoo_bridge.report.scores import Estimate, Measurement, Summary

__all__ = [
    "Estimate",
    "Measurement",
    "Report",
    "Summary",
    "make_report",
    "plot_cross_play",
    "plot_curves",
    "plot_exploitability",
    "plot_mixtures",
    "plot_payoffs",
    "plot_ratings",
    "plot_returns",
    "write_report",
]
