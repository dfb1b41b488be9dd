"""The code blocks of each page run, in order and at a small size.

`python` blocks share one namespace. A block that begins with `# name.py` or `# name.yaml` is saved
as that file. Of `sh` blocks, the `zoo-bridge` lines run here, and the `pip` line in
`make test-install`. A block under `<!-- needs: package -->` stands alone, and runs in
`make test-matrix`.
"""

import io
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest

import zoo_bridge as zb
from scripts.install import README_EXTRAS
from tests.cli.conftest import _own_imports, shell  # noqa: F401
from tests.ecosystem.consumers import require, run_isolated

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"(?:^<!-- (?:input: (?P<input>[^\n]*)|needs: (?P<needs>\S+)) -->\s*)?"
    r"^```(?P<language>\w+)\n(?P<code>.*?)^```",
    re.S | re.M,
)
# By command, the flags that a page gets in place of its own.
SMALL = {
    "train": {"--steps": "32", "--copies": "4", "--episodes": "8"},
    "league": {"--iterations": "1", "--episodes": "8"},
    "evaluate": {"--episodes": "8"},
    "report": {"--episodes": "8"},
}
SMALL_IF_GIVEN = {"--seeds": "2", "--timesteps": "1"}
# Each compiles for a minute. tests/cli runs their commands on small games.
LONG = {"docs/how-to/partners.md", "docs/how-to/unequal-sides.md"}


def blocks(page):
    return list(BLOCK.finditer(page.read_text(encoding="utf-8")))


def compiled(page, block):
    code = re.sub(r"\.learn\(\d+(_000){2}\b", ".learn(1", block["code"])
    code = re.sub(r"\bsteps=\d+(_000)+", "steps=32, copies=4, episodes=8", code)
    lines_before = block.string.count("\n", 0, block.start("code"))
    return compile("\n" * lines_before + code, str(page), "exec")


def small_commands(script):
    for line in script.splitlines():
        if line.startswith("zoo-bridge "):
            words = shlex.split(line, comments=True)[1:]
            given = {flag: value for flag, value in SMALL_IF_GIVEN.items() if flag in words}
            # Of a flag that is repeated, the last one counts.
            yield [*words, *sum({**SMALL.get(words[0], {}), **given}.items(), ())]
        else:
            assert line == f'pip install ".[{README_EXTRAS}]"', "no test runs this line"


NEEDY = [block for page in PAGES for block in blocks(page) if block["needs"]]
PLAIN = [page for page in PAGES if any(not block["needs"] for block in blocks(page))]


def case(page):
    name = page.relative_to(ROOT).as_posix()
    return pytest.param(page, id=name, marks=[pytest.mark.sweep] if name in LONG else [])


@pytest.mark.parametrize("page", [case(page) for page in PLAIN])
@pytest.mark.usefixtures("_own_imports")
def test_a_page_can_be_followed(page, shell, monkeypatch):  # noqa: F811
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.syspath_prepend(Path.cwd())
    for block in blocks(page):
        if block["language"] == "text" or block["needs"]:  # text is output, or a folder's listing
            continue
        if block["language"] == "sh":
            typed = "\n".join((block["input"] or "").split())
            monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
            for words in small_commands(block["code"]):
                status, _, err = shell("", *words)
                assert status == 0, (words, err)
        elif file := re.match(r"# (\w+\.(py|yaml))\n", block["code"]):
            Path(file[1]).write_text(block["code"], encoding="utf-8")
        else:
            exec(compiled(page, block), vars(module))


@pytest.mark.parametrize("package", sorted({block["needs"] for block in NEEDY}))
def test_blocks_that_need_a_package(package, tmp_path):
    require(package.partition(".")[0])
    for block in NEEDY:
        if block["needs"] == package:
            code = f"import os; os.chdir({str(tmp_path)!r})\n{block['code']}"
            run_isolated("-c", code, seconds=600)  # some start Ray


def test_the_readmes_links_lead_somewhere_and_reach_every_page():
    links = set(re.findall(r"\]\(([^)#]+)", PAGES[0].read_text(encoding="utf-8")))
    assert [link for link in links if not (ROOT / link).exists()] == []
    missed = {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} - links
    assert missed == {"docs/index.md", "docs/reference.md"}


def test_the_changelog_begins_with_this_version():
    releases = re.findall("^## (.*)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.M)
    assert next(name for name in releases if name != "Unreleased") == zb.__version__


def test_the_manual_builds_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    reference = (tmp_path / "reference.html").read_text(encoding="utf-8")
    for name in ("to_sb3", "OpponentWrapper", "FusedPPO", "payoff_table", "get_state"):
        assert name in reference
