"""`report`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting
from zoo_bridge.cli.output import progress, show

if TYPE_CHECKING:
    from zoo_bridge.league import Report, Summary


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
    episodes: Annotated[int, counting("Episodes for each pair of policies.")] = 200,
    replay: Annotated[bool, typer.Option(help="Show one episode, if the game renders.")] = True,
    seed: shared_options.Seed = 0,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> None:
    """Write learning curves, scores and payoffs as HTML and CSV."""
    game_options = assignments(options)
    with progress("Writing the report"):
        from zoo_bridge.league import make_report

        written = make_report(
            folder,
            out,
            game=game,
            options=game_options,
            episodes=episodes,
            replay=replay,
            seed=seed,
            overwrite=overwrite,
        )
    if not as_json:
        _print_scores(written.summaries)
    show(_result(written), _rows(written), as_json)


def _print_scores(summaries: "list[Summary]") -> None:
    from zoo_bridge.league.report.summary import score_note, score_table
    from zoo_bridge.training.plots import printable

    table = [list(map(printable, row)) for row in score_table(summaries)]
    if not table:
        return
    # A row for each figure, since games have more of those than a terminal has room for columns.
    widths = [max(map(len, column)) for column in table]
    for cells in zip(*table, strict=True):
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
    print(score_note(summaries), end="\n\n")


def _rows(written: "Report") -> dict[str, object]:
    from zoo_bridge.league.report.sections import cross_play_facts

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
            "on_diagonal": matrix.on_diagonal and matrix.on_diagonal._asdict(),
            "off_diagonal": matrix.off_diagonal and matrix.off_diagonal._asdict(),
        }
        for name, matrix in written.cross_play.items()
    }
    return {
        "file": written.file,
        "csv": written.csv_files,
        "scores": scores,
        "cross_play": matrices,
    }
