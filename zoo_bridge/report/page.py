"""The report: one HTML file that loads nothing else."""

import base64
import dataclasses
import io
import itertools
import os
import warnings
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo_bridge.core.errors import InvalidArgumentError, StorageError, import_extra
from zoo_bridge.league import League
from zoo_bridge.report.sections import Section, league_facts, league_sections
from zoo_bridge.storage.files import as_folder
from zoo_bridge.storage.owned import OwnedFiles
from zoo_bridge.storage.tables import printable
from zoo_bridge.storage.upgrade import is_unlisted_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FRAME_PIXELS = 480


@dataclasses.dataclass
class Page:
    """The parts of a report, from top to bottom. The `notes` say what it leaves out."""

    title: str = "Report"
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    sections: list[Section] = dataclasses.field(default_factory=list)
    frames: list[np.ndarray] = dataclasses.field(default_factory=list)
    fps: float = 10
    replay_note: str = ""

    def add_league(self, league: League, rated: bool = True) -> None:
        self.facts |= league_facts(league)
        self.sections += league_sections(league, rated)

    def write(self, file: Path, overwrite: bool, tables: Mapping[str, bytes] = {}) -> list[Path]:
        """Write the page, and beside it the CSV files whose names end in the keys of `tables`."""
        owned = require_free(file, overwrite)
        paths: list[Path] = []
        for ending in tables:
            numbers = (f"_{number}" if number > 1 else "" for number in itertools.count(1))
            names = (f"{file.stem}{ending}{number}.csv" for number in numbers)
            paths.append(file.with_name(next(name for name in names if _is_free(owned, name))))
            if paths[-1].name != (usual := f"{file.stem}{ending}.csv"):
                self.notes.append(
                    f"{usual} is not from a report, or has been changed since, so it stays as it "
                    f"is. This report's table is {paths[-1].name}."
                )
        html = self._html()
        for path, data in zip([*paths, file], [*tables.values(), html], strict=True):
            owned.write(path.name, data)
        return paths

    def _html(self) -> bytes:
        jinja2 = import_extra("jinja2", "report", "A report")
        environment = jinja2.Environment(
            autoescape=True,
            finalize=printable,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters |= {"svg": _svg, "png": _png}
        template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
        return environment.from_string(template).render(vars(self)).encode()


def require_free(file: Path, overwrite: bool) -> OwnedFiles:
    """The list of this page's files, unless a file of the user's is in the page's place."""
    if file.is_dir() or file.suffix.lower() == ".csv" or "*" in file.name:
        raise InvalidArgumentError(f"The report is a file such as report.html, not {file}.")
    owned = OwnedFiles(file.parent, f".{file.name}.files")
    if not (overwrite or _is_free(owned, file.name)):
        raise StorageError(
            f"{file} is your own, or has been changed since a report wrote it. Pass "
            "overwrite=True, or another out=. Either way, that file is kept."
        )
    return owned


def _is_free(owned: OwnedFiles, name: str) -> bool:
    """An earlier release's file may have been changed, so writing keeps it under another name."""
    return not owned.foreign([name]) or (not owned.own and is_unlisted_report(owned.folder / name))


def write_report(
    path: str | os.PathLike[str],
    league: League | None,
    *,
    frames: Iterable[np.ndarray] = (),
    fps: float = 10,
    title: str | None = None,
    facts: Mapping[str, Any] | None = None,
    figures: Mapping[str, "Figure"] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a league's plots, its policies and a replay as one HTML file.

    Partners get a cross-play matrix, and rivals their payoffs. Ratings are shown only where the
    game has winners. For the folders of runs, see `make_report`.

    Args:
        path: The page. An earlier report there is replaced, unless it has been changed.
        league: From `psro`, `League.load` or `review`. With None, the page has only the rest.
        frames: The replay, as from `replay`.
        fps: Its frames per second.
        title: Default: the game's name.
        facts: More lines for the top of the page, as `{label: value}`.
        figures: More plots, by their headings.
        overwrite: If another file is there, keep it under another name.

    Raises:
        InvalidArgumentError: `league` is not a `League`.
        MissingExtraError: The extra `report` is not installed.
        StorageError: Another file is in the way, or the page cannot be written.
    """
    if not isinstance(league, League | None):
        raise InvalidArgumentError(
            f"write_report takes a League, not {league!r}. For a pool, pass review(game, pool)."
        )
    page = Page(title or (league and league.settings.get("game")) or "Report", dict(facts or {}))
    page.sections += [Section(heading, "", figure) for heading, figure in (figures or {}).items()]
    page.frames, page.fps = list(frames), fps
    if league:
        page.add_league(league)
        if lost := league.settings.get("lost"):
            page.notes.append(f"The policies {lost} are lost, and so are left out.")
    page.write(as_folder(path), overwrite)


def _svg(figure: "Figure") -> str:
    matplotlib, file = import_extra("matplotlib", "report", "A report"), io.BytesIO()
    # Text stays text, so the browser's fonts draw the scripts that Matplotlib's lack.
    with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata={"Date": None})
    return _data_url("image/svg+xml", file)


def _png(frame: np.ndarray) -> str:
    image, file = import_extra("PIL.Image", "report", "A replay").fromarray(frame), io.BytesIO()
    image.thumbnail((_FRAME_PIXELS, _FRAME_PIXELS))
    image.quantize().save(file, "png")
    return _data_url("image/png", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
