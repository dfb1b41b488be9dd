"""`zoo-bridge bench`."""

import itertools
from typing import Annotated

import typer

from zoo_bridge.cli.options import AsJson, counting
from zoo_bridge.cli.output import progress, show

_GAMES = "simple_spread, smax_3m, smax_5m_vs_6m, connect_four, snake, cartpole"


def bench(
    games: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GAME]...", help=f"{_GAMES} or all. Default: the first."),
    ] = None,
    copies: Annotated[
        list[int] | None,
        counting("Sub-environments. May be repeated. Default: 1, 16, 256 and 4096."),
    ] = None,
    rounds: Annotated[int, counting("Timed rounds for each contender.")] = 5,
    seconds: Annotated[float, typer.Option(help="The length of a round.")] = 0.3,
    as_json: AsJson = False,
) -> None:
    """Measure game steps per second on this machine, beside pure JAX."""
    from zoo_bridge.bench import contenders, machine
    from zoo_bridge.bench.games import GAMES
    from zoo_bridge.bench.timing import brief, race
    from zoo_bridge.core.errors import real_number, unknown_id, whole_number
    from zoo_bridge.runner.runner import MAX_COPIES

    names = list(GAMES) if games == ["all"] else games or ["simple_spread"]
    for name in set(names) - GAMES.keys():
        raise unknown_id("benchmark game", name, GAMES)
    counts = [whole_number("--copies", n, maximum=MAX_COPIES) for n in copies or (1, 16, 256, 4096)]
    rounds, seconds = whole_number("--rounds", rounds), real_number("--seconds", seconds, 0)
    built = {name: GAMES[name]() for name in names}
    for game in built.values():
        contenders.require_room(game.env, max(counts))
    cells = list(itertools.product(built, counts))
    results, rows = [], {"machine": machine.description()}
    with progress("Measuring") as advance:
        for done, (name, count) in enumerate(cells):
            advance(done, len(cells), f"{name} x {count}")
            speeds = race(contenders.standard(name, built[name], count), rounds, seconds)
            for contender, speed in speeds.items():
                cell = {"game": name, "copies": count, "contender": contender}
                results.append(cell | speed._asdict())
                rows[f"{name} x {count}, {contender}"] = (
                    f"{brief(speed.median):>6} steps/s "
                    f"({brief(speed.low)} to {brief(speed.high)}), "
                    f"{speed.median / speeds[contenders.PURE_JAX].median:.2f} of pure JAX, "
                    f"started in {speed.start_up:.1f} s"
                )
    if (peak := machine.peak_megabytes()) is not None:
        rows["peak memory"] = f"{peak:.0f} MB, with all contenders"
    show({"machine": rows["machine"], "peak_megabytes": peak, "results": results}, rows, as_json)
