"""A run's learning curves, as CSV and for TensorBoard.

`run.json` is the record, and these files are written anew from it whenever a run goes on, since
after a crash they may not agree with its last checkpoint.
"""

import io
import time

from zoo_bridge.experiments import Checkpoint, Run
from zoo_bridge.experiments.folder import ExperimentFolder
from zoo_bridge.storage.files import reporting, write_atomically
from zoo_bridge.storage.tables import csv_bytes, printable

TABLE, EVENTS = "curves/progress.csv", "curves/events.out.tfevents.*"


class Curves:
    """Writes a row for each checkpoint of a run."""

    def __init__(self, run: Run, folder: ExperimentFolder) -> None:
        self._run, self._folder, self._written = run, folder, 0
        self._events = run.folder / EVENTS.replace("*", f"{time.time():.6f}")

    def update(self) -> None:
        """Bring the files up to date. The caller is `writing` them."""
        rows = [_row(checkpoint, self._run.sides) for checkpoint in self._run.history]
        names = list(dict.fromkeys(name for row in rows for name in row))
        self._folder.set_aside(TABLE)
        table = csv_bytes(names, ([row.get(name) for name in names] for row in rows))
        write_atomically(self._run.folder / TABLE, table)
        if events := _events(rows[self._written :]):
            # TensorBoard keeps the file open, so it is appended to and not replaced.
            with reporting(self._run.folder), self._events.open("ab") as file:
                file.write(events)
        self._written = len(rows)


def _row(checkpoint: Checkpoint, sides: list[str | None]) -> dict[str, float]:
    """Under SB3's own names, where it has them. With several learners, each ends in its side."""
    row = {"time/game_steps": checkpoint.steps, "time/time_elapsed": checkpoint.seconds}
    for index, side in enumerate(sides):
        values = {"rollout/ep_rew_mean": checkpoint.returns[index]}
        if checkpoint.logs:
            values.update(checkpoint.logs[index])
        if checkpoint.scores:
            score = checkpoint.scores[index]
            values |= {"eval/mean_reward": score.mean_return, "eval/episodes": score.episodes}
            for name in ("win_rate", "draw_rate", "loss_rate", "rating"):
                values[f"eval/{name}"] = getattr(score, name)
            values |= {f"game/{name}": mean for name, mean in score.metrics.items()}
        end = f"/{side}" if len(sides) > 1 else ""
        row |= {name + end: value for name, value in values.items() if value is not None}
    return row


def _events(rows: list[dict[str, float]]) -> bytes:
    """The rows in TensorBoard's format, or nothing if that is not installed."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        return b""
    writer = RecordWriter(file := io.BytesIO())
    for row in rows:
        event = Event(wall_time=time.time(), step=row["time/game_steps"])
        for name, value in row.items():
            event.summary.value.add(tag=printable(name), simple_value=value)
        writer.write(event.SerializeToString())
    return file.getvalue()
