"""Writes the table of docs/environments.md from the records of the last conformance sweep."""

import itertools

import zoo_bridge as zb
from benchmarks.pages import replace_section, table
from tests.conformance import records

COLUMNS = (
    "id",
    "agents",
    "observations",
    "actions",
    "masks",
    "global state",
    "frames",
    "in `to_sb3`",
)


def row(env_id):
    facts, name = records.read(env_id), f"`{env_id.partition('/')[2]}`"
    if "needs" in facts:
        return [name, "", f"Not run. {facts['needs']}", *[""] * (len(COLUMNS) - 3)]
    sides = f" in {facts['teams']} sides" * (facts["teams"] > 1)
    return [
        name,
        f"{facts['agents']}{sides}{', by turns' * facts['turn_based']}",
        ", ".join(facts["observations"]),
        ", ".join(facts["actions"]),
        "yes" * facts["masks"],
        facts["state"] or "",
        "yes" * facts["frames"],
        f"with {facts['sb3']}" if facts["sb3"] else "as it is",
    ]


def main():
    by_suite = itertools.groupby(zb.env_ids(), lambda env_id: env_id.partition("/")[0])
    sections = [f"## `{suite}/`\n\n{table(COLUMNS, map(row, ids))}" for suite, ids in by_suite]
    replace_section("environments.md", "ids", "\n\n".join(sections))


if __name__ == "__main__":
    main()
