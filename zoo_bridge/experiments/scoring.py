"""A policy's results as plain numbers."""

import math
from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from zoo_bridge.core import Env
from zoo_bridge.policies import Policy
from zoo_bridge.selfplay import Evaluation, Population, evaluate
from zoo_bridge.storage.records import Record
from zoo_bridge.wrappers import TimeLimit

# A good policy may never end a game that has no limit of its own.
LONGEST_EPISODE = 10_000


class Score(Record):
    """The mean return per agent with its 95% interval, and how the episodes ended.

    One episode has no interval, and a game that nobody wins or loses has no rates. `metrics` has
    the mean of each of the game's own figures in `Evaluation.metrics`, where that is finite.
    In self-play, `rating` is the policy's Elo rating on a scale that has random play at 0.
    """

    episodes: int
    mean_return: float
    low: float | None = None
    high: float | None = None
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None
    metrics: dict[str, float] = Field(default_factory=dict)
    rating: float | None = None

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if 0 < [self.win_rate, self.draw_rate, self.loss_rate].count(None) < 3:
            raise ValueError("a score must have all three rates, or none")
        return self

    @classmethod
    def of(cls, played: Evaluation, has_winners: bool = True, rating: float | None = None) -> Self:
        """The summary of an evaluation. Without `has_winners`, a higher return is no win."""
        low, high = played.return_interval if played.episodes > 1 else (None, None)
        rates = ("win_rate", "draw_rate", "loss_rate") if has_winners else ()
        means = {name: float(values.mean()) for name, values in played.metrics.items()}
        return cls(
            episodes=played.episodes,
            mean_return=played.mean_return,
            low=low,
            high=high,
            metrics={name: mean for name, mean in means.items() if math.isfinite(mean)},
            rating=rating,
            **{name: getattr(played, name) for name in rates if played.has_outcomes},
        )

    def __str__(self) -> str:
        text = f"return {self.mean_return:.4g}"
        if self.low is not None and self.high is not None:
            text += f" ± {(self.high - self.low) / 2:.2g}"
        if self.win_rate is None:
            return text
        return (
            f"{text}, won {self.win_rate:.1%}, drew {self.draw_rate:.1%}, lost {self.loss_rate:.1%}"
        )


def bounded(game: Env) -> Env:
    """The game with an end to every episode."""
    return game if game.time_limit else TimeLimit(game, LONGEST_EPISODE)


def evaluate_to_end(
    game: Env,
    policy: Policy,
    opponents: Policy | Population | Mapping[str, Population] | None,
    episodes: int,
    **settings: Any,
) -> Evaluation:
    """`evaluate` on the `bounded` game, however long its own time limit is."""
    return evaluate(bounded(game), policy, opponents, episodes, max_steps=2**31 - 1, **settings)
