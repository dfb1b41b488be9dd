"""`report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting
from zoo_bridge.cli.output import progress, say, say_table, show

if TYPE_CHECKING:
    from zoo_bridge.report import Report


def report(
    folder: Annotated[
        list[Path],
        typer.Argument(
            metavar="FOLDER...",
            help="A run, seeds, a league or a pool; or several runs or seeds, to compare them.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: report.html in the one folder, or else here."),
    ] = None,
    game: shared_options.SourceGame = None,
    options: shared_options.GameOptions = None,
    other_game: shared_options.OtherGame = False,
    episodes: Annotated[int, counting("Episodes for each pair of policies.")] = 200,
    replay: Annotated[bool, typer.Option(help="Show one episode, if the game renders.")] = True,
    seed: shared_options.Seed = 0,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> None:
    """Write learning curves, scores and payoffs as HTML and CSV."""
    game_options = assignments(options)
    with progress("Writing the report"):
        from zoo_bridge.report import make_report

        written = make_report(
            folder,
            out,
            game=game,
            options=game_options,
            other_game=other_game,
            episodes=episodes,
            replay=replay,
            seed=seed,
            overwrite=overwrite,
        )
    if not as_json:
        _print_tables(written)
    show(_result(written), _rows(written), as_json)


def _print_tables(written: "Report") -> None:
    from zoo_bridge.report.sections import run_tables

    for section in run_tables(written.summaries, written.differences):
        headings, *rows = section.table or [[""]]
        say_table([[section.heading, *headings[1:]], *rows])
        say(f"{section.note}\n")


def _rows(written: "Report") -> dict[str, object]:
    from zoo_bridge.report.sections import cross_play_facts

    several = len(written.cross_play) > 1
    rows: dict[str, object] = {
        f"{label} in {name}" if several else label: text
        for name, matrix in written.cross_play.items()
        for label, text in cross_play_facts(matrix).items()
    }
    return {**rows, "Report": written.file, "CSV": ", ".join(map(str, written.csv_files)) or None}


def _result(written: "Report") -> dict[str, Any]:
    scores = [
        {
            **{name: getattr(one, name) for name in ("folder", "side", "opposition", "seeds")},
            "steps": one.steps[-1],
            "final": {name: vars(estimate) for name, estimate in one.final.items()},
        }
        for one in written.summaries
    ]
    matrices = {
        name: {
            "rows": matrix.table.row_ids,
            "columns": matrix.table.column_ids,
            "mean": matrix.mean,
            "standard_error": matrix.standard_error,
            "margin": matrix.margin,
            "left_out": matrix.left_out,
            "on_diagonal": matrix.on_diagonal and matrix.on_diagonal._asdict(),
            "off_diagonal": matrix.off_diagonal and matrix.off_diagonal._asdict(),
        }
        for name, matrix in written.cross_play.items()
    }
    return {
        "file": written.file,
        "csv": written.csv_files,
        "scores": scores,
        "differences": written.differences,
        "cross_play": matrices,
        "notes": written.notes,
    }
