"""Matplotlib figures as frames, with no screen and whatever the user's backend is."""

import io
from typing import Any

import numpy as np

from zoo_bridge.core.errors import import_extra


def offscreen_figure(**options: Any) -> Any:
    """A `Figure(**options)` that pyplot does not know: it opens no window and needs no closing."""
    figure = import_extra("matplotlib.figure", "render", "Drawing this game").Figure(**options)
    import_extra("matplotlib.backends.backend_agg", "render", "Drawing").FigureCanvasAgg(figure)
    return figure


def figure_to_rgb(figure: Any) -> np.ndarray:
    """Any figure as a fresh uint8 `[H, W, 3]` array."""
    import matplotlib

    pixels = io.BytesIO()
    # A user's `savefig.bbox: tight` would give each frame a size of its own.
    with matplotlib.rc_context({"savefig.bbox": None, "savefig.transparent": False}):
        figure.savefig(pixels, format="rgba", dpi=figure.dpi, backend="agg")
    width, height = figure.canvas.get_width_height(physical=True)
    return np.frombuffer(pixels.getbuffer(), np.uint8).reshape(height, width, 4)[..., :3].copy()
