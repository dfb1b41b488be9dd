"""Train with `zoo-bridge train` and its defaults, and print the table of docs/learning.md.

Results gather in build/learning.json, so that rows can be measured one at a time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.pages import replace_section, table


class Row(NamedTuple):
    game: str
    steps: float
    goal: str
    published: str = ""


def smax(scenario, steps, goal, mava, jaxmarl):
    # The options of both published baselines.
    options = "--set see_enemy_actions=true --set walls_cause_death=true --set attack_mode=closest"
    game = f"jaxmarl/HeuristicEnemySMAX --set scenario={scenario} {options}"
    return Row(game, steps, f"{goal}% won", f"Mava {mava}; JaxMARL {jaxmarl}")


OTHER_LAYOUTS = {
    "asymm_advantages": "490",
    "coord_ring": "287",
    "forced_coord": "192",
    "counter_circuit": "146",
}
ROWS = {
    "simple_spread": Row("jaxmarl/MPE_simple_spread_v3", 2e6, "-10.5"),
    "cramped_room": Row("jaxmarl/overcooked --set layout=cramped_room", 2e6, "230"),
    **{
        layout: Row(f"jaxmarl/overcooked --set layout={layout}", 5e6, goal)
        for layout, goal in OTHER_LAYOUTS.items()
    },
    "2s3z": smax("2s3z", 1e6, 98, "89 / 94", "90 / 100"),
    "3s5z": smax("3s5z", 1e7, 90, "100 / 97", "55 / 70"),
    "6h_vs_8z": smax("6h_vs_8z", 1e7, 90, "100 / 100", "95 / 20"),
    "3s_vs_5z": smax("3s_vs_5z", 1e7, 90, "98 / 93", "60 / 0"),
    "10m_vs_11m": smax("10m_vs_11m", 1e7, 60, "31 / 67", "28 / 40"),
    "breakout": Row("gymnax/Breakout-MinAtar", 1e7, "28", "Gymnax 28"),
    "tic_tac_toe": Row("pgx/tic_tac_toe", 1e6, "0 lines lost"),
    "connect_four": Row("pgx/connect_four", 1e7, "0.85 and 0.65"),
}
ONE_SEED_PAST = 600  # seconds
SIMULATIONS = 100, 1000


def trained(name, seed, folder):
    """One run in a new process with no compile cache: its seconds, and its results."""
    row, out = ROWS[name], folder / f"{name}_{seed}"
    command = f"-m zoo_bridge.cli train {row.game} --steps {row.steps:g} --seed {seed} --overwrite"
    began = time.monotonic()
    printed = subprocess.run(
        [sys.executable, *command.split(), "--json", "--out", out],
        env={**os.environ, "JAX_COMPILATION_CACHE_DIR": ""},
        check=True,
        stdout=subprocess.PIPE,
    ).stdout
    found = {"seconds": time.monotonic() - began, "cores": len(os.sched_getaffinity(0))}
    (after,) = json.loads(printed)["after"]
    if name == "connect_four":
        from benchmarks.connect_four import scores_against_mcts

        return found | {"results": scores_against_mcts(out, SIMULATIONS)}
    if name == "tic_tac_toe":
        from benchmarks.tic_tac_toe import lines_lost

        return found | {"results": lines_lost(out)[:1]}
    won = after["win_rate"]
    return found | {"results": [after["mean_return"] if won is None else 100 * won]}


def table_of(found):
    def text(results):
        return " and ".join(f"{result:.3g}" for result in results)

    def cells(name, runs):
        row, results = ROWS[name], [run["results"] for run in runs.values()]
        median = text(map(statistics.median, zip(*results, strict=True)))
        seconds = statistics.median(run["seconds"] for run in runs.values())
        seeds = ", ".join(f"{seed}: {text(run['results'])}" for seed, run in runs.items())
        cores = "/".join(sorted({str(run["cores"]) for run in runs.values()}))
        steps = f"{row.steps:.1e}".replace(".0e", "e").replace("+0", "")
        return [
            name,
            steps,
            f"**{median}**",
            seeds,
            f"{seconds:.0f}",
            cores,
            row.published,
        ]

    columns = ["game", "steps", "median", "by seed", "seconds", "cores", "published"]
    return table(columns, [cells(name, found[name]) for name in ROWS if name in found])


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--folder", type=Path, default=Path("build"))
    parser.add_argument("--write-docs", action="store_true")
    options = parser.parse_args(arguments)
    file = options.folder / "learning.json"

    def stored():
        return json.loads(file.read_text()) if file.exists() else {}

    for name in options.rows:
        for seed in options.seeds:
            run = trained(name, seed, options.folder / "learning")
            print(name, seed, run, "goal:", ROWS[name].goal, flush=True)
            found = stored()
            found.setdefault(name, {})[str(seed)] = run
            file.write_text(json.dumps(found, indent=1, sort_keys=True))
            if run["seconds"] > ONE_SEED_PAST:
                break
    print(made := table_of(stored()))
    if options.write_docs:
        replace_section("learning.md", "results", made)


if __name__ == "__main__":
    main()
