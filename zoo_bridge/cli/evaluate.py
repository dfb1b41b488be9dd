"""`evaluate`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting
from zoo_bridge.cli.output import nash_conv_text, progress, show

if TYPE_CHECKING:
    from zoo_bridge.league.sources import Players


def evaluate(
    source: shared_options.Source,
    game: shared_options.SourceGame = None,
    options: shared_options.GameOptions = None,
    policy: shared_options.PolicyId = None,
    against: shared_options.Against = None,
    side: shared_options.Side = None,
    greedy: shared_options.Greedy = False,
    episodes: Annotated[int, counting("Episodes to play.")] = 1000,
    seed: shared_options.Seed = 0,
    as_json: shared_options.AsJson = False,
) -> None:
    """Evaluate a policy, by default against random play or with its run's fixed pool."""
    game_options = assignments(options)
    scores: list[dict[str, Any]] = []
    rows: dict[str, Any] = {}
    with progress("Evaluating") as advance:
        from zoo_bridge.league.sources import Players
        from zoo_bridge.training.reward_structure import has_winners, is_zero_sum
        from zoo_bridge.training.scoring import Score

        stored = Players.open(source, game, game_options, side)
        split, side = stored.seated(against, side)
        players, opponents = split.select(policy, greedy), split.opponents(against)
        sides, opposed = players.sides(side), len(players.teams) > 1
        decided = has_winners(stored.game, stored.teams)
        for done, one in enumerate(sides, 1):
            played = players.evaluate(one, opponents, episodes, seed)
            seats = played.by_seat if opposed and one is None else {}
            for seat, part in [(one, played), *seats.items()]:
                score = Score.of(part, decided)
                scores.append({"side": seat, **vars(score)})
                rows[label := f"As {seat}" if seat else _games(score.episodes)] = score
                if part is played:
                    rows |= {f"{label}: {name}": f"{x:.4g}" for name, x in score.metrics.items()}
            advance(done, len(sides), "")
        # Teammates have no equilibrium to measure. A game that declares no sides may be of rivals.
        rivals = len(stored.game.teams) > 1 or is_zero_sum(stored.game, stored.teams)
        exact = _nash_conv(players) if rivals else None
    rows["NashConv"] = None if exact is None else nash_conv_text(exact)
    show({"game": players.recipe.id, "scores": scores, "nash_conv": exact}, rows, as_json)


def _games(count: int) -> str:
    return "1 game" if count == 1 else f"{count:,} games"


def _nash_conv(players: "Players") -> float | None:
    from zoo_bridge.core.errors import UnsupportedError
    from zoo_bridge.league import nash_conv

    complete = None in players.pools or len(players.pools) == len(players.teams)
    if complete and len(players.teams) > 1:
        with contextlib.suppress(UnsupportedError):  # most games are too large
            return nash_conv(players.game, players.lineup(), teams=players.teams)
    return None
