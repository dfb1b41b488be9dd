"""Results go to standard output. Progress, notes and errors go to standard error."""

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from zoo_bridge._clock import CLOCK

SILENT_SECONDS = 4.0

Advance = Callable[[float, float, str], None]  # (done, total, a few words on how it goes)


class Heartbeat:
    """Says what a command is busy with, whenever it has been silent for a few seconds.

    Attributes:
        work: What to say while nothing is being compiled.
    """

    def __init__(self) -> None:
        self.work = "working"
        self._started = self._last_output = time.monotonic()
        self._pauses = 0

    def printed(self) -> None:
        self._last_output = time.monotonic()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a time in which a progress bar moves, or a person is asked."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            self.printed()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Print from a thread of its own, since compiling does not return to Python."""
        stop = threading.Event()
        thread = threading.Thread(target=self._beat, args=(stop,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(0.25):
            now = time.monotonic()
            if not self._pauses and now - self._last_output >= SILENT_SECONDS:
                doing = "compiling" if CLOCK.is_compiling else self.work
                sys.stderr.write(f"[{now - self._started:.0f} s] {doing}\n")
                sys.stderr.flush()
                self.printed()


HEARTBEAT = Heartbeat()


def show(
    result: Mapping[str, object],
    rows: Mapping[str, object],
    as_json: bool,
    notes: Sequence[str] = (),
) -> None:
    """Print `result` as JSON, or else `rows` as labelled lines, with what a reader must know."""
    warn_of(notes := list(dict.fromkeys(notes)))
    if as_json:
        result = {**result, "notes": notes} if notes else result
        # JSON has no NaN and no infinity, so they become null.
        plain = json.loads(json.dumps(result, default=_plain), parse_constant=lambda _: None)
        print(json.dumps(plain))
        return
    shown = {_safe(label): _safe(value) for label, value in rows.items() if value is not None}
    width = max(map(len, shown))
    for label, value in shown.items():
        say(f"{label:{width}}  {value}")
    for text in () if sys.stdout.isatty() else notes:  # so that a file of results has them too
        say(f"{'Note':{width}}  {text}")


def warn_of(notes: Sequence[str]) -> None:
    for text in notes:
        note(f"Warning: {text}")


def say(text: str) -> None:
    """Print a result of any number of lines."""
    print(*map(_safe, text.split("\n")), sep="\n", flush=True)
    HEARTBEAT.printed()


def say_table(rows: Sequence[Sequence[object]]) -> None:
    """Print a row of headings and the others. Long cells wrap only on a terminal; none is cut."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    cells = [[Text(_safe(cell)) for cell in row] for row in rows]
    columns = [Column(heading, overflow="fold") for heading in cells[0]]
    table = Table(*columns, box=None, pad_edge=False)
    for row in cells[1:]:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 2**20)
    with console.capture() as drawn:
        console.print(table)
    print(*map(str.rstrip, drawn.get().splitlines()), sep="\n", flush=True)
    HEARTBEAT.printed()


def nash_conv_text(value: float) -> str:
    """Three digits, with what rounding leaves of an exact 0 as 0."""
    return f"{round(value, 9):z.3g}"


def note(text: str) -> None:
    print(_safe(text), file=sys.stderr, flush=True)
    HEARTBEAT.printed()


@contextlib.contextmanager
def progress(title: str) -> Iterator[Advance]:
    """A bar on a terminal. Elsewhere, as in a log file, a line whenever the words change."""
    if not sys.stderr.isatty():
        said = {""}

        def log(done: float, total: float, words: str) -> None:
            HEARTBEAT.work = _safe(f"{title}: {done:,} of {total:,}")
            if words not in said:
                said.add(words)
                note(f"{HEARTBEAT.work}, {words}")

        HEARTBEAT.work = _safe(title)
        yield log
        return
    from rich import progress as bars
    from rich.console import Console
    from rich.text import Text

    class Activity(bars.ProgressColumn):
        def render(self, task: bars.Task) -> Text:
            return Text("compiling" if CLOCK.is_compiling else task.fields["words"])

    with (
        HEARTBEAT.paused(),
        bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            Activity(),
            console=Console(stderr=True),
            refresh_per_second=4,
            redirect_stdout=False,
        ) as bar,
    ):
        task = bar.add_task(_safe(title), total=None, words="")
        yield lambda done, total, words: bar.update(
            task, completed=done, total=total, words=_safe(words)
        )


def _safe(value: object) -> str:
    """`value` as text, with the characters that could steer a terminal escaped."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
