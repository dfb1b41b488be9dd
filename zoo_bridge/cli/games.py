"""`list`, `info` and `check`."""

from typing import Annotated

import typer

import zoo_bridge as zb
from zoo_bridge.cli.options import AsJson, GameId, GameOptions, Seed, assignments, counting
from zoo_bridge.cli.output import show


def list_ids(
    suite: Annotated[str | None, typer.Argument(help="Default: all that are installed.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the ids of the games."""
    ids = zb.env_ids(suite)
    if as_json:
        show({"ids": ids}, {}, as_json)
    elif ids:
        print(*ids, sep="\n")


def info(env_id: GameId, options: GameOptions = None, as_json: AsJson = False) -> None:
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
    env_id: GameId,
    options: GameOptions = None,
    episodes: Annotated[int, counting("Episodes to play.")] = 8,
    max_steps: Annotated[int, counting("Where to stop an episode that has not ended.")] = 256,
    seed: Seed = 0,
    as_json: AsJson = False,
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
