"""Cross-play: how well policies do as partners in a cooperative game."""

import dataclasses
from typing import NamedTuple

import numpy as np

from zoo_bridge.core.errors import InvalidArgumentError, UnsupportedError
from zoo_bridge.league.meta_game import GameLike, thinned
from zoo_bridge.league.payoffs import payoff_table
from zoo_bridge.league.table import PayoffTable
from zoo_bridge.pools import Population
from zoo_bridge.pools.teams import Teams, plain_game
from zoo_bridge.training.executors import Executor


class MeanReturn(NamedTuple):
    """The team's return, averaged over some pairs of partners.

    Attributes:
        value: The mean.
        standard_error: From the chance in the games. Other policies may differ by far more.
    """

    value: float
    standard_error: float


@dataclasses.dataclass(frozen=True, eq=False)
class CrossPlay:
    """A cross-play matrix: each row policy with each column policy as its partner.

    Attributes:
        table: The policies' ids, and the returns of each part of the team.
        teams: The agents that the rows play, and those that the columns play.
        left_out: The ids of the population's policies that are not in the matrix.
    """

    table: PayoffTable
    teams: Teams
    left_out: tuple[str, ...] = ()

    @property
    def mean(self) -> np.ndarray:
        """`[rows, columns]`: the mean return per agent."""
        return self._per_agent(self.table.mean, self.table.column_mean)

    @property
    def standard_error(self) -> np.ndarray:
        """That of `mean` where all agents share their reward, and else an upper bound on it."""
        return self._per_agent(self.table.standard_error, self.table.column_standard_error)

    @property
    def margin(self) -> np.ndarray:
        """Half the width of the 95% interval around `mean`, as in `PayoffTable`."""
        return self._per_agent(self.table.margin, self.table.column_margin)

    @property
    def on_diagonal(self) -> MeanReturn | None:
        """The mean of self-play. None if the rows and the columns are other policies."""
        return self._mean_of(self._pairs(diagonal=True))

    @property
    def off_diagonal(self) -> MeanReturn | None:
        """The mean of all the pairs that are not self-play. None if there is no such pair."""
        return self._mean_of(self._pairs(diagonal=False))

    def margin_of_mean(self, diagonal: bool) -> float:
        """Half the width of the 95% interval around one of those two means.

        Args:
            diagonal: Whether it is `on_diagonal`, or else `off_diagonal`.
        """
        pairs = self._pairs(diagonal)
        return float(np.linalg.norm(self.margin[pairs]) / pairs.sum()) if pairs.any() else np.nan

    def _pairs(self, diagonal: bool) -> np.ndarray:
        rows, columns = np.indices(self.mean.shape)
        own = (rows == columns) & (self.table.row_ids == self.table.column_ids)
        if diagonal:
            return own
        # The table of one population has each game on both sides of the diagonal.
        return ~own if self.table.sides else np.triu(~own)

    def _per_agent(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        columns = np.where(np.isnan(columns), rows, columns)  # the first release kept no errors
        return np.average([rows, columns], axis=0, weights=list(map(len, self.teams.values())))

    def _mean_of(self, pairs: np.ndarray) -> MeanReturn | None:
        if not pairs.any():
            return None
        error = np.linalg.norm(self.standard_error[pairs]) / pairs.sum()
        return MeanReturn(float(self.mean[pairs].mean()), float(error))


def cross_play(
    game: GameLike,
    pool: Population,
    episodes: int = 200,
    seed: int = 0,
    *,
    most: int = 32,
    executor: Executor | None = None,
) -> CrossPlay:
    """Pair all the policies of a population as partners.

    The row policy plays the first half of the agents, rounded down, and the column policy the rest.

    Args:
        game: The bare game. Its agents are all on one team, and have the same spaces.
        pool: The policies, such as the last one of each seed. It is not changed.
        episodes: Games for each pair in each order.
        seed: Decides all chance.
        most: Of a larger population, so many policies are taken at even intervals.
        executor: Where blocks of pairs are played.

    Returns:
        The matrix, with self-play on its diagonal.

    Raises:
        IncompatibleError: The policies do not fit every agent.
        InvalidArgumentError: `pool` is not a `Population`, or a count is out of range.
        UnsupportedError: The game has one agent.

    Examples:
        >>> import zoo_bridge as zb
        >>> from zoo_bridge.policies import JaxPolicy
        >>> meeting = zb.make("zoo/matrix", payoffs=[[(1, 1), (0, 0)], [(0, 0), (1, 1)]])
        >>> pool = Population(meeting)
        >>> def go_to(place, observation, mask, key):
        ...     return place
        >>> pool.add("left", JaxPolicy(go_to, np.int32(0)))
        >>> pool.add("right", JaxPolicy(go_to, np.int32(1)))
        >>> result = cross_play(meeting, pool, episodes=10)
        >>> result.on_diagonal.value, result.off_diagonal.value
        (1.0, 0.0)
    """
    game = plain_game(game)
    if not isinstance(pool, Population):
        raise InvalidArgumentError(f"cross_play takes a Population, not {pool!r}.")
    if len(game.agents) < 2:
        raise UnsupportedError(f"{game.name} has one agent, so it has no seat for a partner.")
    half = len(game.agents) // 2
    teams = {_name(agents): agents for agents in (game.agents[:half], game.agents[half:])}
    players = dict.fromkeys(teams, thinned(pool, game, None, teams, most))
    table = payoff_table(game, players, episodes, seed, teams=teams, executor=executor)
    return CrossPlay(
        table, teams, (*(name for name in pool if name not in table.row_ids), *pool.lost)
    )


def _name(agents: tuple[str, ...]) -> str:
    return " and ".join(agents) if len(agents) < 3 else f"{agents[0]} to {agents[-1]}"
