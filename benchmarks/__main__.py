"""Measure the bridge beside pure JAX and its peers, and print the tables of docs/performance.md.

Results gather in build/benchmarks.json, so that parts can be measured one at a time.
"""

import argparse
import contextlib
import itertools
import json
from pathlib import Path

from benchmarks import (
    by_agent,
    opponents,
    results,
    stack,
    start_up,
    suites,
    training,
    training_memory,
)
from benchmarks.peers import peers
from zoo_bridge.bench import contenders
from zoo_bridge.bench.games import GAMES
from zoo_bridge.bench.timing import brief, machine, race
from zoo_bridge.core.errors import MissingExtraError

RACES = {"opponents": opponents, "stack": stack, "by-agent": by_agent}
PARTS = [*GAMES, *training.RACES, *RACES, *suites.GAMES, "start-up", "self-play-start", "memory"]


def measurements(options):
    def run(builders):
        speeds = race(builders, options.rounds, options.seconds)
        print({name: brief(speed.median) for name, speed in speeds.items()}, flush=True)
        return {name: speed._asdict() for name, speed in speeds.items()}

    games = {name: GAMES[name]() for name in options.parts if name in GAMES}
    for (name, game), copies in itertools.product(games.items(), options.copies):
        print(name, copies, end=" ")
        builders = contenders.standard(name, game, copies) | peers(name, game, copies)
        yield f"{name}/{copies}", run(builders)
    for name in RACES.keys() & options.parts:
        yield name, run(RACES[name].contenders())
    for env_id in filter(options.parts.__contains__, suites.GAMES):
        with contextlib.suppress(MissingExtraError):
            yield env_id, run(suites.contenders(env_id))
    for name in filter(options.parts.__contains__, training.RACES):
        yield name, run(training.contenders(name, options.jaxmarl))
    if "memory" in options.parts:
        yield "memory", {name: training_memory.measure(name) for name in training_memory.GAMES}
    if "start-up" in options.parts:
        yield "start-up", start_up.measure_games()
    if "self-play-start" in options.parts:
        yield "self-play-start", start_up.measure_self_play(options.rounds)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--copies", nargs="+", type=int, default=results.COPIES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.3, help="of a turn in a round")
    parser.add_argument("--file", type=Path, default=Path("build/benchmarks.json"))
    parser.add_argument(
        "--write-docs", action="store_true", help="the tables of the measured parts"
    )
    parser.add_argument("--jaxmarl", type=Path, help="a checkout, for the scripts in its baselines")
    options = parser.parse_args(arguments)

    found = json.loads(options.file.read_text()) if options.file.exists() else {}
    if found.get("machine") != machine():
        found = {"machine": machine()}
    options.file.parent.mkdir(parents=True, exist_ok=True)
    for name, figures in measurements(options):
        found[name] = figures
        options.file.write_text(json.dumps(found, indent=1))
    print(*results.tables(found).values(), results.goals(found), sep="\n\n")
    if options.write_docs:
        results.write_docs(found)


if __name__ == "__main__":
    main()
