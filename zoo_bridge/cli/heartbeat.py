"""Says what a command is busy with, whenever it has been silent for a few seconds."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from zoo_bridge._clock import CLOCK

SILENT_SECONDS = 4.0


class Heartbeat:
    """Follows what the process does, and when it last printed.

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
