"""The meta-game: a game whose strategies are the policies of each side's population."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    UnsupportedError,
    whole_number,
)
from zoo_bridge.policies import Policy
from zoo_bridge.pools import Population
from zoo_bridge.pools.teams import Teams, TeamsLike, checked_teams, plain_game

GameLike = Env | str | Any  # an id, or a suite's own environment, as `zb.wrap` takes them
# A population, a `StrategySpec`, anything that `Population.add` takes, or one of those by side.
PoolLike = Population | Policy | Mapping[str, Population | Policy] | Any
# A meta-strategy: by id, each policy that a side may draw, with its probability.
Mixture = Mapping[str, tuple[Policy, float]]


class MetaGame(NamedTuple):
    """`pools` has an entry for each side, in order; with `shared` they are one population."""

    game: Env
    teams: Teams
    pools: dict[str, Population]
    shared: bool

    @classmethod
    def of(cls, game: GameLike, players: PoolLike, teams: TeamsLike | None) -> Self:
        """Check that the players fit the game, and make a population of each."""
        by_id, game = isinstance(game, str), plain_game(game)
        sides = sides_of(game, teams)
        if not isinstance(players, Mapping):
            pools = dict.fromkeys(sides, _as_pool(game, players, None, sides))
        elif set(players) == set(sides):
            pools = {side: _as_pool(game, players[side], side, sides) for side in sides}
        else:
            raise InvalidArgumentError(
                f"Give one population, or one for each of the sides {list(sides)}, "
                f"not for {list(players)}."
            )
        for side, pool in pools.items():
            _require_fit(game, side, sides[side], pool, shared=not isinstance(players, Mapping))
            if by_id:  # an id stands for the defaults, which may not be the pool's options
                pool.require_game(game)
        return cls(game, sides, pools, not isinstance(players, Mapping))

    @property
    def mixtures(self) -> dict[str, Mixture]:
        """Each side's meta-strategy, without the policies that it never draws."""
        return {
            side: {name: (pool[name], share) for name, share in pool.mixture.items() if share > 0}
            for side, pool in self.pools.items()
        }

    def two_pools(self) -> tuple[Population, Population]:
        """The rows' population and the columns'."""
        if len(self.pools) != 2:
            raise UnsupportedError(
                f"A payoff table is for two sides, and {self.game.name} has {list(self.teams)}. "
                "Group its agents into two with teams=."
            )
        rows, columns = self.pools.values()
        return rows, columns


def sides_of(game: Env, teams: TeamsLike | None) -> Teams:
    """`teams`, else the game's own. Where that is one team, each agent is a side."""
    if teams is None and len(checked_teams(game, None)) == 1:
        teams = [[agent] for agent in game.agents]
    return checked_teams(game, teams)


def _as_pool(game: Env, source: Any, side: str | None, teams: Teams) -> Population:
    if isinstance(source, Population):
        return source
    if hasattr(source, "policy_ids"):
        return Population.from_spec(source, game, side=side, teams=teams)
    pool = Population(game, side, teams=teams)
    pool.add("initial", source)
    return pool


def _require_fit(
    game: Env, side: str, agents: tuple[str, ...], pool: Population, shared: bool
) -> None:
    if not len(pool):
        raise InvalidArgumentError(f"The population for {side!r} is empty. Add a policy to it.")
    if pool.side is not None and pool.side not in (side, *agents):
        remedy = "one for each side, as {side: population}" if shared else "it for its own side"
        raise IncompatibleError(
            f"The population of {pool.side!r} cannot be {side!r}. Pass {remedy}."
        )
    for agent in agents:
        spaces = game.observation_space(agent), game.action_space(agent)
        if spaces != (pool.observation_space, pool.action_space):
            raise IncompatibleError(
                f"The population has observations {pool.observation_space} and actions "
                f"{pool.action_space}, but {agent} of {game.name} has {spaces[0]} and {spaces[1]}. "
                "Use one made for that side of the game, with the same wrappers."
            )


def pool_of(mixture: Mixture, game: Env, side: str | None, teams: Teams) -> Population:
    """A new population for `side` that holds this mixture."""
    pool, total = Population(game, side, teams=teams), sum(share for _, share in mixture.values())
    for name, (policy, _) in mixture.items():
        pool.add(name, policy)
    set_mixture(pool, {name: share / total for name, (_, share) in mixture.items()})
    return pool


def thinned(pool: Population, game: Env, side: str | None, teams: Teams, most: int) -> Population:
    """A copy for `side`, with at most so many of the policies, taken at even intervals."""
    copy, count = Population(game, side, teams=teams), min(whole_number("most", most, 2), len(pool))
    for index in np.linspace(0, len(pool) - 1, count).round().astype(int):
        name = pool.ids[index]
        copy.add(name, pool[name], tags=pool.entry(name).tags)
    return copy


def set_mixture(pool: Population, mixture: Mapping[str, float]) -> None:
    """Give `pool` this mixture. A policy that it leaves out gets 0."""
    pool.spec.update_prob_list({name: mixture.get(name, 0.0) for name in pool})
