"""Writes the table of docs/environments.md from the records of the last conformance sweep."""

import itertools

import zoo_bridge as zb
from benchmarks.pages import replace_section, table
from tests.conformance import records

COLUMNS = ("id", "agents", "observations", "actions", "masks", "global state", "frames")
COLUMNS += ("`to_sb3` needs",)


def cells(env_id):
    facts = records.read(env_id)
    if "needs" in facts:
        return ["", f"Not run. {facts['needs']}", *[""] * (len(COLUMNS) - 3)]
    sides = f" in {facts['teams']} sides" * (facts["teams"] > 1)
    return [
        f"{facts['agents']}{sides}{', by turns' * facts['turn_based']}",
        ", ".join(facts["observations"]),
        ", ".join(facts["actions"]),
        "yes" * facts["masks"],
        facts["state"] or "",
        "yes" * facts["frames"],
        facts["sb3"],
    ]


def rows(ids):
    """Ids with the same facts share a row."""
    names = {}
    for env_id in ids:
        names.setdefault(tuple(cells(env_id)), []).append(f"`{env_id.partition('/')[2]}`")
    return [[", ".join(alike), *facts] for facts, alike in names.items()]


def main():
    by_suite = itertools.groupby(zb.env_ids(), lambda env_id: env_id.partition("/")[0])
    sections = [f"## `{suite}/`\n\n{table(COLUMNS, rows(ids))}" for suite, ids in by_suite]
    replace_section("environments.md", "ids", "\n\n".join(sections))


if __name__ == "__main__":
    main()
