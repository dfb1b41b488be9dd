"""A run's learning curve."""

from typing import TYPE_CHECKING

import numpy as np

from zoo_bridge.league.report.plots import AS_TYPED, COLOURS, new_figure
from zoo_bridge.league.report.text import printable
from zoo_bridge.training.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_returns(run: Run) -> "Figure":
    """The mean return of each learner's training episodes, at each save."""
    sides = run.settings.sides(run.game)
    figure, panels = new_figure(len(sides))
    steps = np.array([checkpoint.steps for checkpoint in run.history])
    returns = np.array([checkpoint.returns for checkpoint in run.history], float)
    for index, (axes, side, own) in enumerate(zip(panels, sides, returns.T, strict=False)):
        ended = ~np.isnan(own)
        axes.plot(steps[ended], own[ended], "o-", color=COLOURS[index % len(COLOURS)], markersize=4)
        axes.set_ylabel("return")
        if len(run.game.teams) > 1:
            title = f"{printable(side or 'learner', 20)} against a pool that grows stronger too"
            axes.set_title(title, loc="left", size=10, **AS_TYPED)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.locator_params(axis="x", nbins=6)
        axes.grid(axis="y", alpha=0.3)
    panels[-1].set_xlabel("game steps")
    return figure
