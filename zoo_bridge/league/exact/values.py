"""Exact best responses to mixtures, and what they gain."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.league.exact.tree import game_tree
from zoo_bridge.league.meta_game import GameLike, MetaGame, Mixture, PoolLike
from zoo_bridge.policies import Policy
from zoo_bridge.pools.teams import Teams, TeamsLike, side_index


class BestResponse(NamedTuple):
    """The result of `best_response`.

    Attributes:
        policy: A deterministic policy.
        value: Its expected return.
        gain: By how much that beats the mixture's own.
    """

    policy: Policy
    value: float
    gain: float


def nash_conv(game: GameLike, pool: PoolLike, *, teams: TeamsLike | None = None) -> float:
    """The sum of what each player would gain by a best response. Exploitability is half of it.

    Each player draws one policy for the whole episode, independently.

    Args:
        game: A game that can be enumerated: small, with `Discrete` actions and one agent a side,
            and either without chance or with `deal_probabilities` and `deal`.
        pool: A `Population` with its mixture or one policy, or `{side: either}`. The policies
            must give their action probabilities.
        teams: The sides' names, as `{side: [agent]}`. Default: the game's own.

    Returns:
        NashConv, which is 0 at a Nash equilibrium.

    Raises:
        UnsupportedError: The game cannot be enumerated, or a policy gives no probabilities.
        IncompatibleError: A policy does not fit the game, or gives chance to illegal actions.

    Examples:
        >>> from zoo_bridge.policies import RandomPolicy
        >>> round(nash_conv("zoo/kuhn_poker", RandomPolicy()), 4)  # 11/12
        0.9167
    """
    meta_game = MetaGame.of(game, pool, teams)
    game, sides, mixtures = meta_game.game, meta_game.teams, meta_game.mixtures
    return sum(respond(game, sides, mixtures, side).gain for side in sides)


def best_response(
    game: GameLike, pool: PoolLike, side: str | None = None, *, teams: TeamsLike | None = None
) -> BestResponse:
    """The exact best response to the other sides' mixtures.

    Args:
        game: As in `nash_conv`.
        pool: As in `nash_conv`.
        side: Who responds. Default: one policy for all, which does best in a seat drawn at random.
        teams: As in `nash_conv`.

    Returns:
        The policy, its expected return, and its gain over the side's own mixture.

    Raises:
        UnsupportedError: The game cannot be enumerated, or a policy gives no probabilities.
        IncompatibleError: There is no `side`, and the sides have unequal spaces.

    Examples:
        >>> from zoo_bridge.policies import RandomPolicy
        >>> round(best_response("zoo/kuhn_poker", RandomPolicy(), "player_0").value, 3)
        0.5
    """
    meta_game = MetaGame.of(game, pool, teams)
    return respond(meta_game.game, meta_game.teams, meta_game.mixtures, side)


def respond(
    game: Env, teams: Teams, mixtures: Mapping[str, Mixture], side: str | None
) -> BestResponse:
    """`best_response` to mixtures that are known to fit the game."""
    seats = {name: seat_of(game, teams, name) for name in teams}
    own = list(seats.values()) if side is None else [seat_of(game, teams, side)]
    tree = game_tree(game)
    states = tree.information_states[own[0]]
    if any(tree.information_states[seat] is not states for seat in own):
        raise IncompatibleError(
            f"The sides of {game.name} have unequal spaces. Pass side=, one of {list(teams)}."
        )
    plans = [np.zeros(table.sequences) for table in tree.information_states]
    for name, seat in seats.items():
        total = sum(share for _, share in mixtures[name].values())
        for policy_id, (policy, share) in mixtures[name].items():
            plans[seat] += share / total * tree.plan(seat, policy, policy_id)
    payoffs = np.array([tree.payoffs(seat, plans) for seat in own]) / len(own)
    choices, value = states.best_choices(payoffs.sum(axis=0))
    now = sum(payoff @ plans[seat] for payoff, seat in zip(payoffs, own, strict=True))
    return BestResponse(states.as_policy(choices), value, float(value - now))


def seat_of(game: Env, teams: Teams, side: str) -> int:
    """The index in `game.agents` of the side's one agent."""
    side_index(teams, side)
    if len(teams[side]) > 1:
        raise UnsupportedError(
            f"Exact values need one agent a side, and {side!r} has {list(teams[side])}. "
            "Use sampled payoffs and nash_conv_lower_bound."
        )
    return game.agents.index(teams[side][0])


def is_enumerable(game: Env, teams: Teams, required: bool = False) -> bool:
    """Whether the game has exact values. With `required`, an error says why it has none."""
    try:
        for side in teams:
            seat_of(game, teams, side)
        game_tree(game)
    except UnsupportedError as error:
        if required:
            raise UnsupportedError(
                f"{error} A league on it needs another oracle, such as 'sb3', and no target."
            ) from error
        return False
    return True
