"""The commands that open stored policies: `evaluate`, `play`, `record`, `report` and `export`."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zoo_bridge.cli import flags
from zoo_bridge.cli.flags import assignments, counting, option
from zoo_bridge.cli.output import HEARTBEAT, nash_conv_text, progress, say, say_table, show, warn_of

if TYPE_CHECKING:
    import numpy as np
    import onnx

    from zoo_bridge.experiments import Lineup
    from zoo_bridge.report import Report


def evaluate(
    source: flags.Source,
    game: flags.SourceGame = None,
    options: flags.Options = None,
    policy: flags.Policy = None,
    against: flags.Against = None,
    side: flags.Side = None,
    greedy: flags.Greedy = False,
    episodes: Annotated[int, counting("Episodes to play.")] = 1000,
    seed: flags.Seed = 0,
    other_game: flags.OtherGame = False,
    as_json: flags.AsJson = False,
) -> None:
    """Evaluate a policy, by default against random play or with its run's fixed pool."""
    game_options = assignments(options)
    scores: list[dict[str, Any]] = []
    rows: dict[str, Any] = {}
    with progress("Evaluating"):
        from zoo_bridge.experiments import Score, open_source
        from zoo_bridge.experiments.sources import open_match
        from zoo_bridge.training.reward_structure import has_winners, is_zero_sum

        stored = open_source(source, game, game_options, other_game=other_game)
        players, opponents = open_match(
            stored, against, policy=policy, side=side, greedy=greedy, other_game=other_game
        )
        opposed, decided = len(players.teams) > 1, has_winners(players.game, stored.teams)
        for one, played in players.evaluate(opponents, episodes, seed).items():
            seats = played.by_seat if opposed and one is None else {}
            for seat, part in [(one, played), *seats.items()]:
                score = Score.of(part, decided)
                scores.append({"side": seat, **score.model_dump(exclude={"rating"})})
                games = "1 game" if score.episodes == 1 else f"{score.episodes:,} games"
                rows[label := f"As {seat}" if seat else games] = score
                if part is played:
                    rows |= {f"{label}: {name}": f"{x:.4g}" for name, x in score.metrics.items()}
        # Teammates have no equilibrium to measure. A game that declares no sides may be of rivals.
        rivals = len(players.game.teams) > 1 or is_zero_sum(players.game, stored.teams)
        exact = _nash_conv(players) if rivals else None
    met = opponents.label if opposed else None
    rows = {"Against" if rivals else "Partners": met, **rows}
    rows["NashConv"] = None if exact is None else nash_conv_text(exact)
    assert players.recipe is not None
    result = {"game": players.recipe.id, "against": met, "scores": scores, "nash_conv": exact}
    show(result, rows, as_json, [*players.notes, *opponents.notes])


def _nash_conv(players: "Lineup") -> float | None:
    from zoo_bridge.core.errors import UnsupportedError
    from zoo_bridge.league import nash_conv

    pools = players.populations()
    if len(players.teams) > 1 and (None in pools or len(pools) == len(players.teams)):
        with contextlib.suppress(UnsupportedError):  # most games are too large
            return nash_conv(players.game, players.every_side(), teams=players.teams)
    return None


def play(
    source: flags.Source,
    game: flags.SourceGame = None,
    options: flags.Options = None,
    policy: flags.Policy = None,
    agent: Annotated[
        str | None, option("NAME", "The agent that you play. Default: a random one.")
    ] = None,
    greedy: flags.Greedy = False,
    seed: Annotated[int | None, counting("Decides all chance. Default: new each time.")] = None,
    other_game: flags.OtherGame = False,
) -> None:
    """Play a turn-based game yourself, against a stored policy or pool."""
    game_options = assignments(options)
    from zoo_bridge import league
    from zoo_bridge.experiments.sources import open_match, open_source

    stored = open_source(source, game, game_options, other_game=other_game)
    players, _ = open_match(stored, policy=policy, greedy=greedy)
    warn_of(players.notes)

    def ask(prompt: str) -> str:
        with HEARTBEAT.paused():
            return input(prompt)

    pools, teams = players.every_side(), players.teams
    league.play(players.game, pools, agent=agent, seed=seed, teams=teams, ask=ask, show=say)


def record(
    source: flags.Source,
    out: Annotated[Path, option("FILE", "A .gif or .mp4.")] = Path("replay.gif"),
    game: flags.SourceGame = None,
    options: flags.Options = None,
    policy: flags.Policy = None,
    against: flags.Against = None,
    side: flags.Side = None,
    greedy: flags.Greedy = False,
    max_steps: Annotated[int, counting("Where to stop an episode that has not ended.")] = 500,
    fps: Annotated[float | None, option("X", "From 0.1 to 50. Default: the game's own.")] = None,
    seed: flags.Seed = 0,
    other_game: flags.OtherGame = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> None:
    """Record one episode as a video, by default in self-play or with the fixed pool."""
    out, game_options = out.expanduser(), assignments(options)
    if out.suffix.lower() not in (".gif", ".mp4"):
        raise typer.BadParameter(f"{out} must end in .gif or .mp4.", param_hint="--out")
    if os.path.lexists(out) and not overwrite:
        raise typer.TyperException(f"{out} exists. Pass --overwrite, or another --out.")
    with progress("Recording") as advance:
        from zoo_bridge.core.errors import real_number
        from zoo_bridge.experiments.sources import RANDOM_LABEL, open_match, open_source
        from zoo_bridge.league import replay

        fps = None if fps is None else real_number("--fps", fps, 0.1, 50)
        stored = open_source(source, game, game_options, other_game=other_game)
        players, opponents = open_match(
            stored, against, policy=policy, side=side, greedy=greedy, other_game=other_game
        )
        lineup = players.every_side()
        if against is not None or opponents.label != RANDOM_LABEL:
            own = players.seats(opponents)[0]
            lineup = {**opponents.every_side(), own: lineup[own]}
        frames = replay(players.game, lineup, seed, teams=players.teams, max_steps=max_steps)
        count = _write_film(out, frames, fps or min(players.game.render_fps, 50))
        advance(count, count, "")
    notes = [*players.notes, *opponents.notes]
    show({"file": out, "frames": count}, {"Frames": count, "Saved as": out}, as_json, notes)


def _write_film(path: Path, frames: Iterable["np.ndarray"], fps: float) -> int:
    import numpy as np

    from zoo_bridge.core.errors import import_extra
    from zoo_bridge.storage.files import write_atomically

    imageio, suffix = import_extra("imageio.v2", "render", "A film"), path.suffix.lower()
    settings: dict[str, float] = {"duration": 1000 / fps, "loop": 0}
    if suffix == ".mp4":
        import_extra("imageio_ffmpeg", "video", "An MP4 film")
        # Or it would fork to start ffmpeg, of which JAX warns.
        os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")
        settings = {"fps": fps, "macro_block_size": 2}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        draft, count = Path(folder, f"film{suffix}"), 0
        with imageio.get_writer(draft, mode="I", **settings) as writer:
            for frame in frames:
                odd = [(0, size % 2 if suffix == ".mp4" else 0) for size in frame.shape[:2]]
                writer.append_data(np.pad(frame, [*odd, (0, 0)], "edge"))  # H.264 needs even sizes
                count += 1
        write_atomically(path, draft.read_bytes())
    return count


def report(
    folder: Annotated[
        list[Path],
        typer.Argument(
            metavar="FOLDER...",
            help="A run, seeds, a league or a pool; or several runs or seeds, to compare them.",
        ),
    ],
    out: Annotated[
        Path | None, option("FILE", "Default: report.html in the one folder, or else here.")
    ] = None,
    game: flags.SourceGame = None,
    options: flags.Options = None,
    other_game: flags.OtherGame = False,
    episodes: Annotated[int, counting("Episodes for each pair of policies.")] = 200,
    replay: Annotated[bool, typer.Option(help="Show one episode, if the game renders.")] = True,
    seed: flags.Seed = 0,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> None:
    """Write learning curves, scores and payoffs as HTML and CSV."""
    game_options = assignments(options)
    with progress("Writing the report"):
        from zoo_bridge.report import make_report
        from zoo_bridge.report.sections import cross_play_facts, run_tables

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
    for section in () if as_json else run_tables(written.summaries, written.differences):
        headings, *cells = section.table or [[""]]
        say_table([[section.heading, *headings[1:]], *cells])
        say(f"{section.note}\n")
    rows: dict[str, object] = {
        f"{label} in {name}" if len(written.cross_play) > 1 else label: text
        for name, matrix in written.cross_play.items()
        for label, text in cross_play_facts(matrix).items()
    }
    rows |= {"Report": written.file, "CSV": ", ".join(map(str, written.csv_files)) or None}
    show(_report_result(written), rows, as_json)


def _report_result(written: "Report") -> dict[str, Any]:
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


def export(
    source: flags.Source,
    out: Annotated[Path, option("FILE", "The file to write.")] = Path("agent.onnx"),
    game: flags.SourceGame = None,
    options: flags.Options = None,
    policy: flags.Policy = None,
    side: Annotated[str | None, option("NAME", "The side, where the sides differ.")] = None,
    agent: Annotated[
        str | None, option("NAME", "The one agent. Default: all that the policy plays.")
    ] = None,
    other_game: flags.OtherGame = False,
    overwrite: flags.Overwrite = False,
    as_json: flags.AsJson = False,
) -> None:
    """Write a policy as an ONNX file, which plays without this package."""
    game_options = assignments(options)
    from zoo_bridge.export import export_onnx

    model = export_onnx(
        source,
        out,
        game,
        options=game_options,
        policy=policy,
        side=side,
        agent=agent,
        other_game=other_game,
        overwrite=overwrite,
    )
    ports = {
        "inputs": {port.name: _type_of(port) for port in model.graph.input},
        "outputs": {port.name: _type_of(port) for port in model.graph.output},
    }
    rows = {
        kind: ", ".join(f"{name} {text}" for name, text in own.items())
        for kind, own in ports.items()
    }
    show({"file": str(out), **ports}, {"file": out, **rows}, as_json, model.doc_string.splitlines())


def _type_of(port: "onnx.ValueInfoProto") -> str:
    from onnx.helper import tensor_dtype_to_np_dtype

    tensor = port.type.tensor_type
    sizes = (str(axis.dim_param or axis.dim_value or "any") for axis in tensor.shape.dim)
    return f"{tensor_dtype_to_np_dtype(tensor.elem_type)}[{', '.join(sizes)}]"
