"""Whether a game is zero-sum and whether it has winners, judged by what it pays."""

import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.pools.teams import Teams, first_shapes
from zoo_bridge.selfplay.matches import play_matches
from zoo_bridge.selfplay.outcome import win_flag
from zoo_bridge.wrappers import TimeLimit

ROUNDING = 1e-5  # of the largest return, which is a sum in float32
_GAMES, _LONGEST_GAME = 64, 10_000


def has_winners(game: Env, teams: Teams | None = None) -> bool:
    """Whether it has a win flag, or sides whose returns are zero-sum.

    In any other game, such as simple_tag, the higher return is no win.
    """
    return win_flag(game, first_shapes(game)[1]) is not None or is_zero_sum(game, teams)


def is_zero_sum(game: Env, teams: Teams | None = None) -> bool:
    """Whether the sides' returns in random play have a constant sum. False if nobody earns any."""
    teams = teams or game.teams
    if len(teams) < 2:
        return False
    played = play_matches(
        game if game.time_limit else TimeLimit(game, _LONGEST_GAME),
        [{"random": RandomPolicy()}] * len(teams),
        np.zeros((_GAMES, len(teams)), int),
        teams=teams,
        max_steps=2**31 - 1,
    )
    return constant_sum(played.returns)


def constant_sum(returns: np.ndarray) -> bool:
    """Whether `returns`, `[results, sides]`, show that what one side gains the others lose."""
    rounding, sums = ROUNDING * np.abs(returns).max(), returns.sum(axis=1)
    # Results that are all alike have a constant sum in any game, so there it must be 0.
    varied = np.ptp(returns, axis=0).max() > rounding
    return bool(np.ptp(sums) < rounding and (varied or abs(sums[0]) < rounding))
