"""Keeps the generated parts of the manual up to date."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", r"\|") for cell in line) + " |" for line in lines
    )


def replace_section(page, name, text):
    """Put `text` between the page's two markers of this name."""
    start, end = f"<!-- generated: {name} -->", f"<!-- end: {name} -->"
    old = (DOCS / page).read_text(encoding="utf-8")
    new = f"{old[: old.index(start)]}{start}\n\n{text}\n\n{old[old.index(end) :]}"
    (DOCS / page).write_text(new, encoding="utf-8")
