"""The `python` blocks of each page run, in order and in one namespace. `py` marks a fragment."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        # Blank lines keep the page's line numbers, and a long training is cut to one rollout.
        code = re.sub(r"\.learn\(\d+(_000){2}\b", ".learn(1", block[1])
        yield compile("\n" * text.count("\n", 0, block.start(1)) + code, str(page), "exec")


@pytest.mark.parametrize("page", [p for p in PAGES if any(blocks(p))], ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for code in blocks(page):
        exec(code, vars(module))


def test_the_readmes_links_lead_somewhere_and_reach_every_page():
    links = set(re.findall(r"\]\(([^)#]+)", PAGES[0].read_text(encoding="utf-8")))
    assert [link for link in links if not (ROOT / link).exists()] == []
    assert {page.name for page in PAGES[1:] if f"docs/{page.name}" not in links} == {
        "index.md",
        "reference.md",
    }


def test_the_manual_builds_without_a_warning(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    reference = (tmp_path / "reference.html").read_text(encoding="utf-8")
    for name in ("to_sb3", "OpponentWrapper", "FusedPPO", "payoff_table", "get_state"):
        assert name in reference
