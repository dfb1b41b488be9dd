"""A clock that stands still while JAX traces or compiles. Importing it does not load JAX."""

import threading
import time
from types import ModuleType

from zoo_bridge._process import when_imported

_EVENTS = "/jax/core/compile/"  # tracing, lowering and XLA's compiler


class _Clock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compilations = 0  # those under way, which may be nested or on other threads
        self._paused = 0.0
        self._began = self._ended = -float("inf")
        when_imported("jax", self._listen)

    def now(self) -> float:
        """Seconds since some moment, without those spent compiling."""
        with self._lock:
            return (self._began if self._compilations else time.monotonic()) - self._paused

    @property
    def is_compiling(self) -> bool:
        # One program's stages have short gaps between them.
        return self._compilations > 0 or time.monotonic() - self._ended < 1

    def _listen(self, jax: ModuleType) -> None:
        jax.monitoring.register_scalar_listener(self._begin)
        jax.monitoring.register_event_duration_secs_listener(self._end)

    def _begin(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(_EVENTS):
            with self._lock:
                if not self._compilations:
                    self._began = time.monotonic()
                self._compilations += 1

    def _end(self, event: str, *_: object, **__: object) -> None:
        if event.startswith(_EVENTS):
            with self._lock:
                if self._compilations == 1:
                    self._ended = time.monotonic()
                    self._paused += self._ended - self._began
                self._compilations = max(0, self._compilations - 1)


CLOCK = _Clock()
