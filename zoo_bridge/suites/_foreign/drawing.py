"""Matplotlib figures as frames, with no screen and whatever the user's backend is."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from zoo_bridge.core.errors import UnsupportedError, import_extra

if TYPE_CHECKING:
    import mujoco
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LEAST_REACH = 0.35  # metres in view on each side of the robot
_CORNERS = np.array(list(itertools.product([-1.0, 1.0], repeat=3)))
_SPHERE = np.array(
    [
        (math.cos(turn) * math.cos(rise), math.sin(turn) * math.cos(rise), math.sin(rise))
        for turn in np.linspace(0, 2 * math.pi, 16, endpoint=False)
        for rise in np.linspace(-math.pi / 2, math.pi / 2, 10)
    ]
)


def square_plot(inches: int, margin: float = 0, **settings: Any) -> tuple["Figure", "Axes"]:
    """A figure that pyplot does not know, so that it opens no window, and axes that fill it."""
    figures = import_extra("matplotlib.figure", "render", "Drawing this game")
    figure = figures.Figure(figsize=(inches, inches), dpi=100)
    import_extra("matplotlib.backends.backend_agg", "render", "Drawing").FigureCanvasAgg(figure)
    return figure, figure.add_axes((margin, margin, 1 - 2 * margin, 1 - 2 * margin), **settings)


def figure_to_rgb(figure: "Figure") -> np.ndarray:
    """Any figure as a fresh uint8 `[H, W, 3]` array."""
    import matplotlib

    pixels = io.BytesIO()
    # A user's `savefig.bbox: tight` would give each frame a size of its own.
    with matplotlib.rc_context({"savefig.bbox": None, "savefig.transparent": False}):
        figure.savefig(pixels, format="rgba", dpi=figure.dpi, backend="agg")
    width, height = figure.canvas.get_width_height(physical=True)
    return np.frombuffer(pixels.getbuffer(), np.uint8).reshape(height, width, 4)[..., :3].copy()


def drawn_through_pyplot(draw: Callable[[], Any]) -> np.ndarray:
    """The frame that `draw` returns, or else the figure that it draws through pyplot.

    Meanwhile pyplot makes off-screen figures only, and `draw` does not find the user's own.
    """
    pyplot = import_extra("matplotlib.pyplot", "render", "Drawing this game")
    with contextlib.ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")  # on `show`
        theirs = pyplot.get_fignums()
        if theirs:
            restore.callback(pyplot.figure, pyplot.gcf())
        for figure in map(pyplot.figure, theirs):  # a game may ask for a figure by its name
            restore.callback(figure.set_label, figure.get_label())
            figure.set_label("")
        restore.enter_context(pyplot.ioff())
        restore.callback(pyplot.switch_backend, pyplot.get_backend())
        pyplot.switch_backend("agg")
        pyplot.figure()  # for a game that draws on the current one
        try:
            frame = draw()
            if getattr(frame, "ndim", 0) == 3 and frame.dtype == np.uint8:
                return np.array(frame[..., :3])
            ours = [pyplot.figure(one) for one in pyplot.get_fignums() if one not in theirs]
            if drawn := [figure for figure in ours if figure.axes or figure.images]:
                return figure_to_rgb(drawn[-1])
        finally:
            for number in set(pyplot.get_fignums()) - set(theirs):
                pyplot.close(number)
    raise UnsupportedError(
        "The game's render method neither returned a uint8 image nor left a Matplotlib figure open."
    )


def draw_robot(
    model: "mujoco.MjModel", qpos: ArrayLike, mocap_pos: ArrayLike | None = None
) -> np.ndarray:
    """A view that follows the robot: from above if it moves in the plane, else from the side.

    MuJoCo's own renderer needs OpenGL, which servers lack.
    """
    import mujoco
    from scipy.spatial import ConvexHull

    pose = mujoco.MjData(model)
    mujoco.mj_kinematics(model, pose)
    joints, upright = model.jnt_type, abs(pose.xaxis[:, 2])
    spins = (joints == mujoco.mjtJoint.mjJNT_HINGE) & (upright > 0.99)
    slides = (joints == mujoco.mjtJoint.mjJNT_SLIDE) & (upright < 0.01)
    plane = [0, 1] if (spins | slides).all() else [0, 2]
    parts = np.flatnonzero(model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE)
    moving = parts[model.body_weldid[model.geom_bodyid[parts]] > 0]
    # The robot as it is built fixes the scale, which thus stays the same in every frame.
    offsets = pose.geom_xpos[moving] - pose.xpos[model.geom_bodyid[moving[0]]]
    size = (np.linalg.norm(offsets, axis=1) + model.geom_rbound[moving]).max()
    reach = max(1.5 * size, _LEAST_REACH)

    pose.qpos = np.asarray(qpos)
    if mocap_pos is not None:
        pose.mocap_pos = np.asarray(mocap_pos)
    mujoco.mj_kinematics(model, pose)
    across, up = pose.xpos[model.geom_bodyid[moving[0]], plane]
    figure, axes = square_plot(
        5, xlim=(across - reach, across + reach), ylim=(up - reach, up + reach)
    )
    axes.set_axis_off()
    tile = reach / 2  # of the ground, which shows how far the robot has come
    floors = pose.geom_xpos[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE, 2]
    top = floors.max() if plane == [0, 2] and len(floors) else up + reach
    for index in range(math.floor(across / tile) - 2, math.floor(across / tile) + 3):
        sides, shade = [index * tile, (index + 1) * tile], "0.9" if index % 2 else "0.8"
        axes.fill_between(sides, min(top, up - reach), top, color=shade)
    for part in parts:
        points = _surface(model, int(part)) @ pose.geom_xmat[part].reshape(3, 3).T
        points = (points + pose.geom_xpos[part])[:, plane]
        outline = points[ConvexHull(points, qhull_options="QJ").vertices]
        axes.fill(*outline.T, color="peru" if part in moving else "steelblue", alpha=0.8)
    return figure_to_rgb(figure)


def _surface(model: "mujoco.MjModel", part: int) -> np.ndarray:
    """Points `[N, 3]` on a part, in its own frame. Other than round parts give their boxes."""
    import mujoco

    kind = mujoco.mjtGeom(model.geom_type[part])
    centre, size = model.geom_aabb[part].reshape(2, 3)
    if kind in (mujoco.mjtGeom.mjGEOM_SPHERE, mujoco.mjtGeom.mjGEOM_ELLIPSOID):
        return _SPHERE * size
    radius, half_length, _ = model.geom_size[part]
    ends = np.sign(_SPHERE) * [0, 0, half_length]
    if kind == mujoco.mjtGeom.mjGEOM_CAPSULE:
        return _SPHERE * radius + ends
    if kind == mujoco.mjtGeom.mjGEOM_CYLINDER:
        return _SPHERE * [radius, radius, 0] + ends
    return centre + _CORNERS * size
