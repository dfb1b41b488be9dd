"""The commands about a game by itself: `list`, `info`, `check` and `bench`."""

import itertools
from typing import Annotated

import typer

import zoo_bridge as zb
from zoo_bridge.cli import flags
from zoo_bridge.cli.flags import assignments, counting
from zoo_bridge.cli.output import progress, show

_TIMED_GAMES = "simple_spread, smax_3m, smax_5m_vs_6m, connect_four, snake, cartpole"


def list_ids(
    suite: Annotated[str | None, typer.Argument(help="Default: all that are installed.")] = None,
    as_json: flags.AsJson = False,
) -> None:
    """List the ids of the games."""
    ids = zb.env_ids(suite)
    if as_json:
        show({"ids": ids}, {}, as_json)
    elif ids:
        print(*ids, sep="\n")


def info(env_id: flags.Game, options: flags.Options = None, as_json: flags.AsJson = False) -> None:
    """Describe a game's agents, sides and spaces."""
    from zoo_bridge.pools.teams import first_shapes

    game = zb.make(env_id, **assignments(options))
    masked = first_shapes(game)[1].action_mask
    agents = {
        agent: {
            "observation_space": " ".join(str(game.observation_space(agent)).split()),
            "action_space": " ".join(str(game.action_space(agent)).split()),
            "masked": agent in masked,
        }
        for agent in game.agents
    }
    result = {
        "id": env_id,
        "agents": agents,
        "teams": dict(game.teams),
        "turn_based": game.turn_based,
        "time_limit": game.time_limit,
        "global_state": game.state_space is not None,
        "renders": game.can_render,
    }
    rows: dict[str, object] = {
        "game": env_id,
        "sides": "; ".join(f"{side}: {', '.join(team)}" for side, team in game.teams.items()),
        "moves": "in turn" if game.turn_based else "all at once",
        "time limit": game.time_limit or "none",
        "global state": "no" if game.state_space is None else "yes",
        "renders": "yes" if game.can_render else "no",
    }
    for agent, spaces in agents.items():
        first = next(other for other in agents if agents[other] == spaces)
        if first != agent:
            rows[agent] = f"as {first}"
            continue
        rows[f"{agent} sees"] = spaces["observation_space"]
        rows[f"{agent} plays"] = f"{spaces['action_space']}{', masked' if agent in masked else ''}"
    show(result, rows, as_json)


def check(
    env_id: flags.Game,
    options: flags.Options = None,
    episodes: Annotated[int, counting("Episodes to play.")] = 8,
    max_steps: Annotated[int, counting("Where to stop an episode that has not ended.")] = 256,
    seed: flags.Seed = 0,
    as_json: flags.AsJson = False,
) -> int:
    """Play random episodes and report where the game breaks the zb.Env contract."""
    game = zb.make(env_id, **assignments(options))
    found = zb.check(
        game, episodes=episodes, max_steps=max_steps, seed=seed, raise_on_problems=False
    )
    if as_json:
        show({"ok": found.ok, **vars(found)}, {}, as_json)
    else:
        print(found)
    return 0 if found.ok else 1


def bench(
    games: Annotated[
        list[str] | None,
        typer.Argument(metavar="[GAME]...", help=f"{_TIMED_GAMES} or all. Default: the first."),
    ] = None,
    copies: Annotated[
        list[int] | None,
        counting("Sub-environments. May be repeated. Default: 1, 16, 256 and 4096."),
    ] = None,
    rounds: Annotated[int, counting("Timed rounds for each contender.")] = 5,
    seconds: Annotated[float, typer.Option(help="The length of a round.")] = 0.3,
    as_json: flags.AsJson = False,
) -> None:
    """Measure game steps per second on this machine, beside pure JAX."""
    from zoo_bridge.bench import contenders
    from zoo_bridge.bench.games import GAMES
    from zoo_bridge.bench.timing import brief, machine, peak_megabytes, race
    from zoo_bridge.core.errors import real_number, unknown_id, whole_number
    from zoo_bridge.runner.runner import MAX_COPIES

    names = list(GAMES) if games == ["all"] else games or ["simple_spread"]
    if unknown := [name for name in names if name not in GAMES]:
        raise unknown_id("benchmark game", unknown[0], GAMES)
    counts = [whole_number("--copies", n, maximum=MAX_COPIES) for n in copies or (1, 16, 256, 4096)]
    rounds, seconds = whole_number("--rounds", rounds), real_number("--seconds", seconds, 0)
    built = {name: GAMES[name]() for name in names}
    for game in built.values():
        contenders.require_room(game.env, max(counts))
    cells = list(itertools.product(built, counts))
    results, rows = [], {"machine": machine()}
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
    if (peak := peak_megabytes()) is not None:
        rows["peak memory"] = f"{peak:.0f} MB, with all contenders"
    show({"machine": rows["machine"], "peak_megabytes": peak, "results": results}, rows, as_json)
