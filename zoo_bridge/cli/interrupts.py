"""Ctrl-C, which must stop a command whatever that is doing.

Python's `KeyboardInterrupt` is not enough. It is dropped where it lands in a finalizer or in a
callback of the garbage collector, and it waits for as long as XLA compiles.
"""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

INTERRUPTED = 130  # the shell's status for Ctrl-C
_SECONDS_TO_UNWIND = 2.0
_SHOW_CURSOR = "\x1b[?25h"


class Interrupts:
    """The state of one command.

    Attributes:
        deferred: Set by a command that has work to save. The first signal then only sets `asked`.
        asked: A signal has come.
        raised: It was raised as a `KeyboardInterrupt`.
    """

    def __init__(self) -> None:
        self.deferred = self.asked = self.raised = False

    @contextlib.contextmanager
    def handled(self, own_process: bool) -> Iterator[None]:
        """A block for a command. One that has the process to itself may end it by force."""
        self.deferred = self.asked = self.raised = False
        if own_process:
            self._end_by_force_if_need_be()
        with self._handling(signal.SIGINT):
            yield

    def also_sigterm(self) -> contextlib.AbstractContextManager[None]:
        """A block in which a scheduler's request to stop is taken as Ctrl-C is."""
        return self._handling(signal.SIGTERM)

    @contextlib.contextmanager
    def _handling(self, number: int) -> Iterator[None]:
        before = signal.getsignal(number)
        # A shell has its background jobs ignore Ctrl-C.
        if threading.current_thread() is not threading.main_thread() or before == signal.SIG_IGN:
            yield
            return
        signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            signal.signal(number, before)

    def _on_signal(self, *_: object) -> None:
        first, self.asked = not self.asked, True
        if not (first and self.deferred):
            self.raised = True
            raise KeyboardInterrupt

    def _end_by_force_if_need_be(self) -> None:
        """Every file is written in one move, so nothing is left half-done by that."""
        report = sys.unraisablehook

        def on_dropped(dropped: Any) -> None:
            if dropped.exc_type is KeyboardInterrupt:
                _exit()
            report(dropped)

        def watch(signals: socket.socket, _kept_open: socket.socket) -> None:
            may_save = True
            while True:
                if signals.recv(1)[0] in (signal.SIGINT, signal.SIGTERM):
                    if not (self.deferred and may_save):
                        time.sleep(_SECONDS_TO_UNWIND)
                        _exit()
                    may_save = False

        sys.unraisablehook = on_dropped
        # Python writes a signal's number here at once, also while the main thread is in XLA.
        reader, writer = socket.socketpair()
        writer.setblocking(False)
        signal.set_wakeup_fd(writer.fileno())
        threading.Thread(target=watch, args=(reader, writer), daemon=True).start()


def _exit() -> NoReturn:
    with contextlib.suppress(OSError):
        if os.isatty(2):
            os.write(2, f"{_SHOW_CURSOR}\n".encode())  # which the progress bar has hidden
    os._exit(INTERRUPTED)


INTERRUPTS = Interrupts()
