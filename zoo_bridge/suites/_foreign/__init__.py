"""What the modules for foreign suites share."""

from zoo_bridge.suites._foreign.construction import building, check_options, keyword_names, silenced
from zoo_bridge.suites._foreign.drawing import figure_to_rgb, offscreen_figure
from zoo_bridge.suites._foreign.spaces import box, fitted_space, to_gymnasium

__all__ = [
    "box",
    "building",
    "check_options",
    "figure_to_rgb",
    "fitted_space",
    "keyword_names",
    "offscreen_figure",
    "silenced",
    "to_gymnasium",
]
