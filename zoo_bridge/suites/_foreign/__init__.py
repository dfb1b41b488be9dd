"""What the modules for foreign suites share."""

from zoo_bridge.suites._foreign.construction import (
    accepts,
    building,
    check_options,
    defined_in,
    is_plain,
    is_stock,
    keyword_names,
    layers,
    silenced,
    silenced_import,
    with_counts,
    with_fields,
    with_limit,
)
from zoo_bridge.suites._foreign.drawing import (
    draw_robot,
    drawn_through_pyplot,
    figure_to_rgb,
    offscreen_figure,
)
from zoo_bridge.suites._foreign.env import AGENT, ForeignEnv, Transition, objectives
from zoo_bridge.suites._foreign.outputs import require_room, templates, typed_like
from zoo_bridge.suites._foreign.precision import in_working_precision
from zoo_bridge.suites._foreign.records import (
    as_info,
    as_member,
    as_tree,
    fields_of,
    from_tree,
    is_number,
    is_sequence,
)
from zoo_bridge.suites._foreign.spaces import box, declared_space, fitted_space, to_gymnasium

__all__ = [
    "AGENT",
    "ForeignEnv",
    "Transition",
    "accepts",
    "as_info",
    "as_member",
    "as_tree",
    "box",
    "building",
    "check_options",
    "declared_space",
    "defined_in",
    "draw_robot",
    "drawn_through_pyplot",
    "fields_of",
    "figure_to_rgb",
    "fitted_space",
    "from_tree",
    "in_working_precision",
    "is_number",
    "is_plain",
    "is_sequence",
    "is_stock",
    "keyword_names",
    "layers",
    "objectives",
    "offscreen_figure",
    "require_room",
    "silenced",
    "silenced_import",
    "templates",
    "to_gymnasium",
    "typed_like",
    "with_counts",
    "with_fields",
    "with_limit",
]
