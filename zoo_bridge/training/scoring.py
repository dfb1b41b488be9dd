"""A policy's results as plain numbers."""

import dataclasses

from zoo_bridge.core import Env
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.selfplay import Evaluation, evaluate
from zoo_bridge.wrappers import TimeLimit

# A good policy may never end a game that has no limit of its own.
LONGEST_EPISODE = 10_000


@dataclasses.dataclass(frozen=True)
class Score:
    """The mean return per agent with its 95% interval. The rates are None without opponents."""

    episodes: int
    mean_return: float
    low: float
    high: float
    win_rate: float | None = None
    draw_rate: float | None = None
    loss_rate: float | None = None

    @classmethod
    def of(cls, played: Evaluation, opposed: bool) -> "Score":
        rates = (played.win_rate, played.draw_rate, played.loss_rate) if opposed else ()
        # SciPy has no interval for equal returns.
        interval = played.return_interval if played.returns.std() else (played.mean_return,) * 2
        return cls(played.episodes, played.mean_return, *interval, *rates)

    def __str__(self) -> str:
        text = f"return {self.mean_return:.4g} ± {(self.high - self.low) / 2:.2g}"
        if self.win_rate is None:
            return text
        return (
            f"{text}, won {self.win_rate:.1%}, drew {self.draw_rate:.1%}, lost {self.loss_rate:.1%}"
        )


def bounded(game: Env) -> Env:
    """The game with an end to every episode."""
    return game if game.time_limit else TimeLimit(game, LONGEST_EPISODE)


def benchmark_score(game: Env, policy: Policy, side: str | None, episodes: int, seed: int) -> Score:
    """Against random play, or by itself where the game has one side."""
    opponents = RandomPolicy() if len(game.teams) > 1 else None
    played = evaluate(game, policy, opponents, episodes, seed=seed, learner=side)
    return Score.of(played, opponents is not None)
