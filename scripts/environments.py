"""Virtual environments for the checks, and the loop that runs one check in each."""

import argparse
import shlex
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def run(*command: object, **options: Any) -> None:
    """Show a command and run it. A failure raises."""
    words = [str(word) for word in command]
    print("$", shlex.join(words), flush=True)
    subprocess.run(words, check=True, **options)


def new_environment(folder: Path, python: object = sys.executable) -> Path:
    """The interpreter of an empty environment."""
    run(python, "-m", "venv", "--clear", folder)
    return folder / "bin" / "python"


def new_layer(folder: Path, below: object) -> Path:
    """The interpreter of an environment that falls back on the packages of the one `below`.

    pip leaves those alone: another version of one is installed in the layer, where it wins.
    """
    run(below, "-m", "venv", "--clear", "--without-pip", folder)
    python = folder / "bin" / "python"
    fallback = f"import site; site.addsitedir({str(_site_packages(below))!r})\n"
    (_site_packages(python) / "below.pth").write_text(fallback)
    return python


def install(python: Path, *requirements: str) -> None:
    # Most modules are never imported, so compiling them all would take longer than the checks.
    options = ["--quiet", "--no-compile", "--constraint", CHECKOUT / "constraints.txt"]
    run(python, "-m", "pip", "install", *options, *requirements)


def _site_packages(python: object) -> Path:
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(subprocess.check_output([str(python), "-c", code], text=True).strip())


def chosen(parser: argparse.ArgumentParser, names: list[str], known: Iterable[str]) -> list[str]:
    """The names from the command line, or all that are `known`."""
    known = list(known)
    if unknown := [name for name in names if name not in known]:
        parser.error(f"there is no {unknown[0]!r}; choose from {', '.join(known)}")
    return names or known


def check_each(names: Iterable[str], check: Callable[[str], None]) -> int:
    """Run every check, also after a failure. Prints a summary and returns the exit status."""
    outcomes = []
    for name in names:
        print(f"\n=== {name}", flush=True)
        started = time.monotonic()
        try:
            check(name)
            outcome = "ok"
        except (subprocess.CalledProcessError, OSError) as error:
            print(error, flush=True)
            outcome = "FAILED"
        outcomes.append((name, outcome, time.monotonic() - started))
    print()
    for name, outcome, seconds in outcomes:
        print(f"{name:16}{outcome:8}{seconds:4.0f} s")
    return int(any(outcome != "ok" for _, outcome, _ in outcomes))
