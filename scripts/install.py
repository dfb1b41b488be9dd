"""Installs the last commit as a user would, outside the checkout, and uses each extra on its own.

The base comes from a wheel into an empty environment, and each extra into a layer of its own over
that. `[all]` comes from a git URL into another empty environment. The README's extras come both
ways, and run its examples.
"""

import argparse
import functools
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from urllib.parse import quote

from scripts import isolation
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

FOR_DEVELOPERS = {"demo", "dev", "docs"}
EXTRAS = [name for name in PROJECT["optional-dependencies"] if name not in FOR_DEVELOPERS]
NAMES = ["base", *EXTRAS, "readme-wheel", "readme-git"]
(README_EXTRAS,) = re.findall(
    r'^pip install "\.\[(.*)\]"', (CHECKOUT / "README.md").read_text(), re.M
)
# No built-in game draws itself.
COMPANIONS = {"render": ["pgx"], "video": ["pgx"]}


@functools.cache
def wheel(folder: Path) -> Path:
    source = folder / "source"
    run("git", "clone", "--quiet", CHECKOUT, source)
    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, source)
    (built,) = folder.glob("*.whl")
    tracked = subprocess.check_output(["git", "ls-files", "zoo_bridge"], cwd=source, text=True)
    with zipfile.ZipFile(built) as archive:
        if missing := set(tracked.splitlines()) - set(archive.namelist()):
            raise FileNotFoundError(f"The wheel lacks {sorted(missing)}.")
    return built


@functools.cache
def base(folder: Path) -> Path:
    python = new_environment(folder / "base")
    install(python, str(wheel(folder)))
    return python


def installed(folder: Path, name: str) -> Path:
    if name == "base":
        return base(folder)
    extras = README_EXTRAS if name.startswith("readme") else name
    if name in ("all", "readme-git"):
        python = new_environment(folder / name)
        # Older releases of pip refuse a URL without a host.
        install(python, f"zoo-bridge[{extras}] @ git+file://localhost{quote(CHECKOUT.as_posix())}")
        return python
    python = new_layer(folder / name, below=base(folder))
    install(python, f"{wheel(folder)}[{','.join([extras, *COMPANIONS.get(name, [])])}]")
    return python


def check(folder: Path, name: str) -> None:
    python = installed(folder, name)
    run(python, "-m", "pip", "check")
    use = [python, "-I", CHECKOUT / "scripts" / "uses.py", name.partition("-")[0]]
    if name == "ray":
        if obstacle := isolation.obstacle():
            print(f"Only importing Ray: {obstacle}")
            use = [python, "-I", "-c", "import ray, zoo_bridge.league.ray"]
        else:
            use = isolation.isolated(*use)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["SDL_VIDEODRIVER"] = "dummy"
    run(*use, cwd=tempfile.mkdtemp(dir=folder), env=environment)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(NAMES)}")
    names = chosen(parser, parser.parse_args().names, NAMES)
    with tempfile.TemporaryDirectory() as folder:
        return check_each(names, functools.partial(check, Path(folder)))


if __name__ == "__main__":
    sys.exit(main())
