"""Each plot as a new figure, which pyplot knows nothing of."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo_bridge.core.errors import import_extra, unknown_id
from zoo_bridge.experiments import RANDOM, Run
from zoo_bridge.league import CrossPlay, League, PayoffTable, ratings
from zoo_bridge.report.scores import RATING, RETURN, Summary
from zoo_bridge.storage.tables import printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.axis import XAxis, YAxis
    from matplotlib.container import Container
    from matplotlib.figure import Figure

_MAX_NAMES = 24
_MAX_NUMBERS = 10
_COLOURS = ("#2166ac", "#d6604d", "#4d9221", "#762a83", "#b8860b", "#444444")
_DASHES = ("-", "--", ":")
# Matplotlib would otherwise read a name with two dollar signs as a formula.
_AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
# A colour scale reaches at least so many margins to each side, which keeps mere noise pale.
_MARGINS_IN_SCALE = 4
_LEAST_ELO_SHOWN = 200  # for the same reason


def plot_curves(
    summaries: Sequence[Summary], name: str = RETURN, side: str | None = None
) -> "Figure":
    """Learning curves: each folder's mean over its seeds, the interval as a band, and the seeds.

    Args:
        summaries: Those of a `Report`.
        name: The figure, such as "return", "rating", "win_rate" or one of the game's own.
        side: Whose curves, where each side has a learner.

    Returns:
        A new Matplotlib figure.

    Raises:
        MissingExtraError: The extra `report` is not installed.
        UnknownIdError: No folder has that side, or that figure.
    """
    own = [one for one in summaries if one.side == side]
    if not own:
        raise unknown_id("side", side, {str(one.side) for one in summaries})
    if not any(name in one.curves for one in own):
        raise unknown_id("figure", name, {known for one in own for known in one.curves})
    figure, (axes,) = _new_figure()
    folders, lines = list(dict.fromkeys(one.folder for one in summaries)), []
    own = [one for one in own if name in one.curves]
    mixed = len({one.opposition for one in own}) > 1
    for one in own:
        curve, seeds = one.curves[name], len(one.seeds)
        turn, index = divmod(folders.index(one.folder), len(_COLOURS))
        colour, dashes = _COLOURS[index], _DASHES[turn % len(_DASHES)]
        (line,) = axes.plot(one.steps, curve.mean, dashes, color=colour, marker=".", zorder=3)
        label = f"{_cut(one.folder, 32)} ({seeds} seed{'s' * (seeds > 1)})"
        lines.append((line, f"{label} {_cut(one.opposition, 32)}" if mixed else label))
        if seeds > 1:
            axes.fill_between(one.steps, curve.low, curve.high, color=colour, alpha=0.15, lw=0)
            axes.plot(one.steps, curve.values.T, color=colour, alpha=0.35, linewidth=0.5)
    if name == RATING:
        _mark_elo(axes, "random play")
    else:
        label = _cut(name, 40) + ("" if mixed else f" {_cut(own[0].opposition, 32)}")
        axes.set_ylabel(label.strip(), **_AS_TYPED)
    _mark_steps(axes)
    _legend(axes, lines)
    return figure


def plot_returns(run: Run) -> "Figure":
    """The mean return of each learner's training episodes, at each checkpoint.

    Args:
        run: From `train` or `Run.load`.

    Returns:
        A new Matplotlib figure, with a panel for each learner.

    Raises:
        MissingExtraError: The extra `report` is not installed.
    """
    figure, panels = _new_figure(len(run.sides))
    steps = np.array([checkpoint.steps for checkpoint in run.history])
    returns = np.array([checkpoint.returns for checkpoint in run.history], float)
    for axes, side, own in zip(panels, run.sides, returns.T, strict=False):
        axes.plot(steps[~np.isnan(own)], own[~np.isnan(own)], ".-", color=_COLOURS[0])
        axes.set_ylabel("training return")
        _title(axes, f"{_cut(side or '', 20)} {run.training_opposition}".strip())
        _mark_steps(axes)
        axes.label_outer()
    return figure


def plot_payoffs(table: PayoffTable, side: str | None = None) -> "Figure":
    """A heat map of the mean returns of each row policy against each column policy.

    Args:
        table: From `payoff_table`, or a league's.
        side: Whose returns, of a table with a population for each side. Default: the rows'.

    Returns:
        A new Matplotlib figure. A small table has its numbers, with their 95% intervals.

    Raises:
        MissingExtraError: The extra `report` is not installed.
        UnknownIdError: The table has no such side.
    """
    if side is not None and side not in (table.sides or ()):
        raise unknown_id("side", side, table.sides or ())
    index = table.sides.index(side) if table.sides and side is not None else 0
    means = (table.mean, table.column_mean)[index]
    label = f"the {('row', 'column')[index]}'s mean return"
    # White means an even game, which only a zero-sum game has.
    centred = table.zero_sum and means.min() <= 0 <= means.max()
    return _heat_map(table, means, (table.margin, table.column_margin)[index], label, centred)


def plot_cross_play(result: CrossPlay) -> "Figure":
    """A heat map of the team's return for each pair of partners, with self-play outlined.

    Args:
        result: From `cross_play`, or one of a `Report`'s.

    Returns:
        A new Matplotlib figure. A small matrix has its numbers, with their 95% intervals.

    Raises:
        MissingExtraError: The extra `report` is not installed.
    """
    figure = _heat_map(result.table, result.mean, result.margin, "return per agent")
    if result.left_out:
        shown = len(result.mean)
        _title(figure.axes[0], f"{shown} of {shown + len(result.left_out):,} policies")
    if result.on_diagonal is not None:
        square = import_extra("matplotlib.patches", "report", "A plot").Rectangle
        for corner in np.arange(len(result.mean)) - 0.5:
            outline = square((corner, corner), 1, 1, fill=False, color=_COLOURS[1], clip_on=False)
            figure.axes[0].add_patch(outline).set(linewidth=1.5, zorder=3)
    return figure


def plot_side_returns(table: PayoffTable) -> "Figure":
    """Each side's returns with error bars, against the other side's oldest and newest policy."""
    figure, panels = _side_panels(table)
    means, margins = (table.mean, table.column_mean.T), (table.margin, table.column_margin.T)
    for index, (axes, own) in enumerate(panels):
        others, lines = panels[1 - index][1], []
        for colour, other in zip(_COLOURS, sorted({0, len(others) - 1}), strict=False):
            style: dict[str, Any] = {"fmt": ".-", "color": colour, "capsize": 2, "elinewidth": 0.8}
            bars = None if table.exact else margins[index][:, other]
            line = axes.errorbar(range(len(own)), means[index][:, other], bars, **style)
            lines.append((line, f"against {_cut(others[other], 20)}"))
        axes.set_ylabel("return")
        _name_ticks(axes.xaxis, own, 8, slant=20)
        _legend(axes, lines, loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, fontsize=7)
    return figure


def _heat_map(
    table: PayoffTable, means: np.ndarray, margins: np.ndarray, label: str, centred: bool = False
) -> "Figure":
    figure, (axes,) = _new_figure(grid=False)
    middle = 0 if centred else (means.min() + means.max()) / 2
    noise = _MARGINS_IN_SCALE * margins.max(initial=0, where=np.isfinite(margins))
    reach = max(np.abs(means - middle).max(), noise) or 1
    colours, scale = "RdBu" if centred else "YlGnBu", (middle - reach, middle + reach)
    image = axes.imshow(means, colours, clim=scale, aspect="auto", interpolation="none")
    bar = figure.colorbar(image, label=label)
    bar.outline.set_visible(False)
    bar.ax.tick_params(labelsize=8)
    _name_ticks(axes.xaxis, table.column_ids)
    _name_ticks(axes.yaxis, table.row_ids)
    if table.sides:
        axes.set_ylabel(_cut(table.sides[0], 40), **_AS_TYPED)
        axes.set_xlabel(_cut(table.sides[1], 40), **_AS_TYPED)
    if max(means.shape) <= _MAX_NUMBERS:
        style = f"z.{np.clip(2 - int(np.log10(reach) // 1), 0, 2 if reach > 0.1 else 5)}f"
        size = 8 if max(means.shape) < 8 else 6.5
        for (row, column), value in np.ndenumerate(means):
            text, margin = f"{value:{style}}", margins[row, column]
            text += f"\n±{margin:{style}}" if 0 < margin < np.inf else ""
            dark = np.dot(image.to_rgba(value)[:3], (0.3, 0.6, 0.1)) < 0.5
            axes.text(column, row, text, ha="center", va="center", size=size, c="kw"[int(dark)])
    return figure


def plot_ratings(table: PayoffTable) -> "Figure":
    """The Bradley-Terry rating of each policy, from the oldest to the newest.

    A population's policy `"random"` is at 0. Without one, the mean of all policies is.

    Args:
        table: From `payoff_table`, or a league's.

    Returns:
        A new Matplotlib figure, with a panel for each population.

    Raises:
        MissingExtraError: The extra `report` is not installed.
    """
    figure, panels = _side_panels(table)
    for (axes, ids), elo in zip(panels, anchored_ratings(table), strict=False):
        axes.plot(elo, "o-", color=_COLOURS[0], markersize=4 if len(ids) < 60 else 1.5)
        _mark_elo(axes, RANDOM if RANDOM in ids else "mean")
        _name_ticks(axes.xaxis, ids)
    return figure


def anchored_ratings(table: PayoffTable) -> list[np.ndarray]:
    """The rows' and the columns', each with its policy `"random"` at 0 if it has one."""
    sides = zip((table.row_ids, table.column_ids), ratings(table), strict=True)
    return [elo - elo[ids.index(RANDOM)] if RANDOM in ids else elo for ids, elo in sides]


def plot_mixtures(league: League) -> "Figure":
    """Each policy's probability at each iteration.

    Args:
        league: From `psro`, `League.load` or `review`.

    Returns:
        A new Matplotlib figure, with a panel for each population.

    Raises:
        MissingExtraError: The extra `report` is not installed.
    """
    figure, panels = _side_panels(league.table, grid=False)
    for index, (axes, ids) in enumerate(panels):
        shares = [[step.mixtures[index].get(name, 0) for step in league.history] for name in ids]
        # On a scale of square roots, so that a mixture of many policies still shows.
        norm = import_extra("matplotlib.colors", "report", "A plot").PowerNorm(0.5, 0, 1)
        image = axes.imshow(
            shares, cmap="Blues", norm=norm, aspect="auto", origin="lower", interpolation="none"
        )
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        _name_ticks(axes.yaxis, ids, _MAX_NAMES // len(panels))
    axes.set_xlabel("iteration")
    figure.colorbar(image, ax=figure.axes, label="probability").outline.set_visible(False)
    return figure


def plot_exploitability(league: League) -> "Figure":
    """Half the NashConv at each iteration: exact where it is known, or else its lower bound.

    Args:
        league: From `psro`, `League.load` or `review`.

    Returns:
        A new Matplotlib figure.

    Raises:
        MissingExtraError: The extra `report` is not installed.
    """
    figure, (axes,) = _new_figure()
    exact = np.array([step.nash_conv for step in league.history], float) / 2
    bound = np.array([step.lower_bound for step in league.history], float) / 2
    bound[~np.isnan(exact)] = np.nan
    size = 4 if len(exact) < 60 else 0
    if not np.isnan(exact).all():
        axes.plot(exact, "o-", color=_COLOURS[0], markersize=size, label="exact")
    if not np.isnan(bound).all():
        axes.plot(bound, "^--", color=_COLOURS[1], markersize=size, label="lower bound")
    known = np.concatenate([exact[~np.isnan(exact)], bound[~np.isnan(bound)]])
    if known.size:
        axes.legend(frameon=False)
    if known.size and known.max() / 30 > known.min() > 1e-6:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=-0.02 * (known.max(initial=0) or 1))
    axes.set(xlabel="iteration", ylabel="exploitability (NashConv / 2)")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    return figure


def _new_figure(panels: int = 1, grid: bool = True) -> tuple["Figure", list["Axes"]]:
    """A figure in the report's style, and its axes from top to bottom."""
    figures = import_extra("matplotlib.figure", "report", "A plot")
    figure = figures.Figure((5.2, 4.2), layout="constrained")
    for axes in figure.subplots(panels, squeeze=False).flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=8)
        axes.grid(axis="y", alpha=0.3 * grid)
    return figure, figure.axes


def _side_panels(
    table: PayoffTable, grid: bool = True
) -> tuple["Figure", list[tuple["Axes", tuple[str, ...]]]]:
    """A figure with a panel for each population, and each panel with its policies' ids."""
    figure, panels = _new_figure(2 if table.sides else 1, grid)
    for axes, side in zip(panels, table.sides or (), strict=False):
        _title(axes, side)
    return figure, list(zip(panels, (table.row_ids, table.column_ids), strict=False))


def _title(axes: "Axes", text: str) -> None:
    axes.set_title(_cut(text, 64), loc="left", size=10, **_AS_TYPED)


def _mark_steps(axes: "Axes") -> None:
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.set_xlabel("game steps")


def _mark_elo(axes: "Axes", zero: str) -> None:
    low, high = axes.get_ylim()
    lacking = max(0, _LEAST_ELO_SHOWN - (high - low)) / 2
    axes.set(ylim=(low - lacking, high + lacking), ylabel=f"Elo, {zero} = 0")


def _legend(axes: "Axes", lines: Sequence[tuple["Artist | Container", str]], **style: Any) -> None:
    """The texts are set afterwards, since Matplotlib may drop one that begins with `_`."""
    style = {"frameon": False, "fontsize": 8, **style}
    legend = axes.legend([line for line, _ in lines], ["-"] * len(lines), **style)
    for text, (_, label) in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, **_AS_TYPED)


def _name_ticks(
    axis: "XAxis | YAxis", ids: Sequence[str], most: int = _MAX_NAMES, slant: int = 45
) -> None:
    at = range((len(ids) - 1) % (gap := -(-len(ids) // most)), len(ids), gap)
    slanted: dict[str, Any] = {"rotation": slant, "ha": "right", "rotation_mode": "anchor"}
    style = slanted if axis.axis_name == "x" else {}
    axis.set_ticks(at, [_cut(ids[index], 20) for index in at], **style, **_AS_TYPED)


def _cut(text: str, longest: int) -> str:
    """Printable, and without its middle if it is too long."""
    text = printable(text)
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
