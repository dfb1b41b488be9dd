"""`evaluate`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

from zoo_bridge.cli import options as shared_options
from zoo_bridge.cli.options import assignments, counting
from zoo_bridge.cli.output import nash_conv_text, progress, show

if TYPE_CHECKING:
    from zoo_bridge.experiments import Lineup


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
    other_game: shared_options.OtherGame = False,
    as_json: shared_options.AsJson = False,
) -> None:
    """Evaluate a policy, by default against random play or with its run's fixed pool."""
    game_options = assignments(options)
    scores: list[dict[str, Any]] = []
    rows: dict[str, Any] = {}
    with progress("Evaluating"):
        from zoo_bridge.experiments import Score, open_source
        from zoo_bridge.experiments.sources import open_match
        from zoo_bridge.training.reward_structure import has_winners, is_zero_sum

        stored = open_source(source, game, game_options, other_game=other_game)
        players, opponents = open_match(
            stored, against, policy=policy, side=side, greedy=greedy, other_game=other_game
        )
        opposed, decided = len(players.teams) > 1, has_winners(players.game, stored.teams)
        for one, played in players.evaluate(opponents, episodes, seed).items():
            seats = played.by_seat if opposed and one is None else {}
            for seat, part in [(one, played), *seats.items()]:
                score = Score.of(part, decided)
                scores.append({"side": seat, **score.model_dump(exclude={"rating"})})
                rows[label := f"As {seat}" if seat else _games(score.episodes)] = score
                if part is played:
                    rows |= {f"{label}: {name}": f"{x:.4g}" for name, x in score.metrics.items()}
        # Teammates have no equilibrium to measure. A game that declares no sides may be of rivals.
        rivals = len(players.game.teams) > 1 or is_zero_sum(players.game, stored.teams)
        exact = _nash_conv(players) if rivals else None
    met = opponents.label if opposed else None
    rows = {"Against" if rivals else "Partners": met, **rows}
    rows["NashConv"] = None if exact is None else nash_conv_text(exact)
    assert players.recipe is not None
    result = {"game": players.recipe.id, "against": met, "scores": scores, "nash_conv": exact}
    show(result, rows, as_json, list(dict.fromkeys((*players.notes, *opponents.notes))))


def _games(count: int) -> str:
    return "1 game" if count == 1 else f"{count:,} games"


def _nash_conv(players: "Lineup") -> float | None:
    from zoo_bridge.core.errors import UnsupportedError
    from zoo_bridge.league import nash_conv

    pools = players.populations()
    if len(players.teams) > 1 and (None in pools or len(pools) == len(players.teams)):
        with contextlib.suppress(UnsupportedError):  # most games are too large
            return nash_conv(players.game, players.every_side(), teams=players.teams)
    return None
