"""A league as Matplotlib figures and as one HTML file. Needs the extra `report`."""

from zoo_bridge.league.report.page import write_report
from zoo_bridge.league.report.plots import (
    plot_exploitability,
    plot_mixtures,
    plot_payoffs,
    plot_ratings,
)

__all__ = ["plot_exploitability", "plot_mixtures", "plot_payoffs", "plot_ratings", "write_report"]
