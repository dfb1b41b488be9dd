"""`record`."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting
from zoo_bridge.cli.output import progress, show

if TYPE_CHECKING:
    import numpy as np

_SUFFIXES = (".gif", ".mp4")


def record(
    source: shared_options.Source,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .gif or .mp4.")] = Path("replay.gif"),
    game: shared_options.SourceGame = None,
    options: shared_options.GameOptions = None,
    policy: shared_options.PolicyId = None,
    against: shared_options.Against = None,
    side: shared_options.Side = None,
    greedy: shared_options.Greedy = False,
    max_steps: Annotated[int, counting("Where to stop an episode that has not ended.")] = 500,
    fps: Annotated[
        float | None, typer.Option(metavar="X", help="From 0.1 to 50. Default: the game's own.")
    ] = None,
    seed: shared_options.Seed = 0,
    other_game: shared_options.OtherGame = False,
    overwrite: shared_options.Overwrite = False,
    as_json: shared_options.AsJson = False,
) -> None:
    """Record one episode as a video, by default in self-play or with the fixed pool."""
    out, game_options = out.expanduser(), assignments(options)
    if out.suffix.lower() not in _SUFFIXES:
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
    notes = list(dict.fromkeys((*players.notes, *opponents.notes)))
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
