"""What the modules for foreign suites share."""

from zoo_bridge.suites._foreign.construction import (
    building,
    check_options,
    defined_in,
    keyword_names,
    layers,
    silenced,
    with_limit,
)
from zoo_bridge.suites._foreign.drawing import drawn_through_pyplot, figure_to_rgb, offscreen_figure
from zoo_bridge.suites._foreign.outputs import info_like, typed_like
from zoo_bridge.suites._foreign.precision import in_working_precision
from zoo_bridge.suites._foreign.spaces import box, fitted_space, to_gymnasium

__all__ = [
    "box",
    "building",
    "check_options",
    "defined_in",
    "drawn_through_pyplot",
    "figure_to_rgb",
    "fitted_space",
    "in_working_precision",
    "info_like",
    "keyword_names",
    "layers",
    "offscreen_figure",
    "silenced",
    "to_gymnasium",
    "typed_like",
    "with_limit",
]
