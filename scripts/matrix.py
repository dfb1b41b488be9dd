"""Runs tests on other versions of what we depend on, and with the consumers outside `[dev]`."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from scripts.environments import (
    CHECKOUT,
    PROJECT,
    check_each,
    chosen,
    install,
    new_environment,
    new_layer,
    run,
)

FOLDER = CHECKOUT / ".venv-matrix"
CORE_TESTS = (
    "tests/test_check.py",
    "tests/test_compat.py",
    "tests/core",
    "tests/runner",
    "tests/tuning/test_kernel.py",
    "tests/tuning/test_replay.py",
    "tests/adapters",
    "--ignore=tests/adapters/test_jumanji.py",
    "tests/ecosystem/test_gymnasium.py",
    "tests/ecosystem/test_pettingzoo.py",
)
TYPER_AND_SCIPY = ("tests/cli/test_basics.py", "tests/league/test_solvers.py")
SMALL_INSTALL = ("-e", ".[pgx,render]", "hypothesis", "pytest")
SUITES = tuple(
    requirement
    for suite in ("craftax", "navix", "playground", "xminigrid")
    for requirement in PROJECT["optional-dependencies"][suite]
    if not requirement.startswith("zoo-bridge")
)
NEEDS = "tests/test_docs.py::test_blocks_that_need_a_package[{}]".format
OLDEST = tuple(bound.replace(">=", "==") for bound in PROJECT["dependencies"] if ">=" in bound)


class Row(NamedTuple):
    """Without `python`, the requirements are layered over the environment that runs this script."""

    requirements: tuple[str, ...]
    tests: tuple[str, ...]
    python: str | None = None


ROWS = {
    "oldest": Row(OLDEST, (*CORE_TESTS, *TYPER_AND_SCIPY)),
    "gymnasium-1.3": Row(("gymnasium==1.3.*",), CORE_TESTS),
    # Gymnax, in the environment below, asks for an older one.
    "gymnasium-1.4": Row(("--no-warn-conflicts", "gymnasium==1.4.*"), CORE_TESTS),
    # This gets the newest JAX that pyproject.toml allows. Pass it before raising that bound.
    "python-3.13": Row(SMALL_INSTALL, CORE_TESTS, "3.13"),
    # What Gymnax, and so JaxMARL, holds users of a recent Python to.
    "jax-0.11": Row((*SMALL_INSTALL, "jax==0.11.*"), CORE_TESTS, "3.13"),
    "moviepy": Row(("moviepy",), ("tests/ecosystem/test_video.py",)),
    "pettingzoo": Row(("chess", "rlcard"), ("tests/suites/pettingzoo/test_agreement.py",)),
    "sbx": Row(("sbx-rl",), ("tests/ecosystem/test_sbx.py",)),
    "torchrl": Row(("torchrl",), ("tests/ecosystem/test_torchrl.py", NEEDS("torchrl"))),
    "skrl": Row(("skrl",), ("tests/ecosystem/test_skrl.py", NEEDS("skrl"))),
    "suites": Row(SUITES, ("tests/suites/extras",)),
    "suites-learning": Row(SUITES, ("-m", "learning", "tests/cli/test_learning.py", "-k", "suite")),
    "tianshou": Row(("tianshou",), ("tests/ecosystem/test_tianshou.py", NEEDS("tianshou"))),
    "ray": Row(("ray",), ("tests/ecosystem/test_ray.py", NEEDS("ray"))),
    "rllib": Row(("ray[rllib]",), ("tests/ecosystem/test_rllib.py", NEEDS("ray.rllib"))),
}


def find_python(version: str) -> Path:
    """That Python from the PATH, else from conda-forge."""
    found = shutil.which(f"python{version}")
    # A version manager's shim is on the PATH even when it has nothing to run.
    if found and subprocess.run([found, "-V"], capture_output=True, check=False).returncode == 0:
        return Path(found)
    python = FOLDER / f"conda-{version}" / "bin" / "python"
    if not python.exists():
        if not shutil.which("micromamba"):
            raise FileNotFoundError(f"Put python{version} or micromamba on the PATH.")
        channel = ["--override-channels", "--channel", "conda-forge"]
        run("micromamba", "create", "-qy", "-p", python.parents[1], *channel, f"python={version}")
    return python


def prepare(name: str) -> Path:
    """The row's interpreter. Its environment is kept until the requirements change."""
    row, folder = ROWS[name], FOLDER / name
    stamp = folder / "installed.txt"
    wanted = repr((row.requirements, row.python, PROJECT["dependencies"], sys.prefix))
    if stamp.exists() and stamp.read_text() == wanted:
        return folder / "bin" / "python"
    if row.python is None:
        python = new_layer(folder, below=sys.executable)
    else:
        python = new_environment(folder, find_python(row.python))
    install(python, *row.requirements)
    stamp.write_text(wanted)
    return python


def test(name: str) -> None:
    python = prepare(name)
    # A consumer that is missing from its own row is a failure, not a reason to skip.
    environment = {**os.environ, "ZOO_BRIDGE_REQUIRE_CONSUMERS": "1"}
    run(python, "-m", "pytest", "-q", "--tb=short", "-rfEs", *ROWS[name].tests, env=environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--install-only", action="store_true")
    options = parser.parse_args()
    os.chdir(CHECKOUT)
    return check_each(chosen(parser, options.rows, ROWS), prepare if options.install_only else test)


if __name__ == "__main__":
    sys.exit(main())
