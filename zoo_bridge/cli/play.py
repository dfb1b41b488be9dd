"""`play`."""

from typing import Annotated

import typer

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting
from zoo_bridge.cli.output import HEARTBEAT, say, warn_of


def play(
    source: shared_options.Source,
    game: shared_options.SourceGame = None,
    options: shared_options.GameOptions = None,
    policy: shared_options.PolicyId = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The agent that you play. Default: a random one."),
    ] = None,
    greedy: shared_options.Greedy = False,
    seed: Annotated[int | None, counting("Decides all chance. Default: new each time.")] = None,
    other_game: shared_options.OtherGame = False,
) -> None:
    """Play a turn-based game yourself, against a stored policy or pool."""
    game_options = assignments(options)
    from zoo_bridge import league
    from zoo_bridge.experiments.sources import open_match, open_source

    stored = open_source(source, game, game_options, other_game=other_game)
    players, _ = open_match(stored, policy=policy, greedy=greedy)
    warn_of(players.notes)
    lineup = players.every_side()
    league.play(
        players.game, lineup, agent=agent, seed=seed, teams=players.teams, ask=_ask, show=say
    )


def _ask(prompt: str) -> str:
    with HEARTBEAT.paused():
        return input(prompt)
