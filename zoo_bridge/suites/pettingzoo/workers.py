"""A process that plays a shard of a session's instances."""

import os
import pickle
import signal
import threading
import time
from concurrent.futures import Future
from typing import Any

import cloudpickle
import loky

from zoo_bridge.suites.pettingzoo.games import Shard

_shard: Shard  # in a worker


class Worker:
    """Unlike a fork, it can start after JAX has. Unlike a spawn, it leaves `__main__` alone."""

    def __init__(self, shard: Shard) -> None:
        # Loky replaces a worker whose memory has grown, and that would lose its games.
        unlimited = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        self._pool = loky.ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(),), env=unlimited
        )
        self._shard: bytes | None = cloudpickle.dumps(shard)

    def submit(self, method: str, *arguments: Any) -> Future[Any]:
        """Call a method of the shard. The first call brings it along, and reports its errors."""
        shard, self._shard = self._shard, None
        return self._pool.submit(_call, shard, method, arguments)

    def stop(self) -> None:
        self._pool.shutdown(kill_workers=True)


def _start(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle

    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _call(shard: bytes | None, method: str, arguments: tuple[Any, ...]) -> Any:
    global _shard
    if shard is not None:
        _shard = pickle.loads(shard)
    try:
        return getattr(_shard, method)(*arguments)
    except Exception as error:
        try:
            pickle.loads(cloudpickle.dumps(error))
        except Exception:  # as for a class whose constructor takes other arguments than its `args`
            raise _Portable(error) from error
        raise


class _Portable(Exception):
    """Unpickles as the given error, without a call of its constructor."""

    def __reduce__(self) -> tuple[Any, ...]:
        (error,) = self.args
        return _rebuilt, (type(error), str(error), getattr(error, "__notes__", []))


def _rebuilt(kind: type[Exception], message: str, notes: list[str]) -> Exception:
    error = kind.__new__(kind, message)
    error.args, error.__notes__ = (message,), notes
    return error
