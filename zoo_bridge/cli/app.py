"""The table of commands, and how each of them starts and fails."""

import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import typer

from zoo_bridge.cli import games, stored, training
from zoo_bridge.cli.interrupts import INTERRUPTED, INTERRUPTS
from zoo_bridge.cli.output import HEARTBEAT, note

# The library's remedies, as they are typed here.
_FLAGS = {
    "resume=True": "--resume",
    "overwrite=True": "--overwrite",
    "another out=": "another --out",
    "other_game=True": "--other-game",
    **{f"with {name}=": f"with --{name}" for name in ("agent", "game", "policy", "side")},
    "method=": "--solver ",
    "num_envs=": "--copies ",
}
_ONLY_IN_PYTHON = ("initial=", "policies=", "skip_damaged=", "teams=", "trust=", "vec_normalize=")
_CACHE_FOLDER = "JAX_COMPILATION_CACHE_DIR"
_CACHE_SETTINGS = {
    "JAX_COMPILATION_CACHE_MAX_SIZE": str(2**31),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("list")(games.list_ids)
for _command in (
    *(games.info, games.check, training.train, training.league),
    *(stored.evaluate, stored.play, stored.record, stored.report, stored.export, games.bench),
):
    app.command(_command.__name__)(_command)


@app.callback()
def _start(context: typer.Context) -> None:
    """Train and evaluate agents in JAX environments, by PPO, self-play or PSRO."""
    if context.invoked_subcommand != "bench":  # which measures compiling
        _use_compile_cache()


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, by default the process's own, and return its exit status."""
    own_process = arguments is None
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(INTERRUPTS.handled(own_process))
            if arguments is None:
                arguments = sys.argv[1:]
                stack.enter_context(HEARTBEAT.running())
                gc.set_threshold(20_000)  # importing and tracing make many objects, little garbage
                stack.callback(gc.freeze)  # so that Python does not walk them all as it exits
                if isinstance(sys.stdout, io.TextIOWrapper):
                    sys.stdout.reconfigure(errors="backslashreplace")  # as Python does for stderr
            stack.enter_context(warnings.catch_warnings())
            warnings.showwarning = _warn
            return app(list(arguments) or ["--help"], "zoo-bridge", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return INTERRUPTED
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except Exception as error:
        if INTERRUPTS.raised:  # an import that is interrupted may raise anything
            return INTERRUPTED
        from zoo_bridge.core.errors import ZooBridgeError
        from zoo_bridge.core.memory import is_exhaustion

        if isinstance(error, ZooBridgeError | OSError):
            return _fail(str(error), 1)
        # torch has no class of its own for this on the CPU.
        if is_exhaustion(error) or "can't allocate memory" in str(error):
            return _fail(f"Out of memory. Use fewer copies or a smaller game. {error}", 1)
        raise  # a fault in a game or in this package, which needs its traceback


def _warn(message: Warning | str, *_: object, **__: object) -> None:
    """Without the file and the line of code, which mean nothing to the command's user."""
    note(f"Warning: {_as_typed(str(message))}")


def _fail(message: str, status: int) -> int:
    note(f"Error: {_as_typed(message)}")
    return status


def _as_typed(message: str) -> str:
    """One line, whose remedies are the command's own or else marked as Python's."""
    for keyword, flag in _FLAGS.items():
        message = message.replace(keyword, flag)
    keywords = [one for one in _ONLY_IN_PYTHON if one in message and f"--set {one}" not in message]
    if keywords:
        message += f" The command has no flag for {keywords[0]}, so that takes Python."
    return " ".join(message.split())


def _use_compile_cache() -> None:
    """Turn on JAX's persistent cache, through the environment. The user's own values win."""
    if _CACHE_FOLDER in os.environ:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "zoo_bridge")
        # Whoever can write to a cache can run code through it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):  # no home, or one that is read-only
        return
    if os.access(folder, os.W_OK):
        for name, value in {_CACHE_FOLDER: str(folder / "jax"), **_CACHE_SETTINGS}.items():
            os.environ.setdefault(name, value)
