"""Matchmakers: who the learner meets next, given how it has fared."""

from collections.abc import Callable
from functools import partial

from zoo_bridge.core.errors import unknown_id
from zoo_bridge.pools.matchmaking.bandits import UCB, Boltzmann, EpsilonGreedy, Falcon, Thompson
from zoo_bridge.pools.matchmaking.base import Matchmaker
from zoo_bridge.pools.matchmaking.rules import PFSP, Fixed, Quality, Uniform, Window

MATCHMAKERS: dict[str, Callable[..., Matchmaker]] = {
    "fixed": Fixed,
    "uniform": Uniform,
    "window": Window,
    "pfsp_hard": partial(PFSP, "hard"),
    "pfsp_even": partial(PFSP, "even"),
    "quality": Quality,
    "epsilon_greedy": EpsilonGreedy,
    "boltzmann": Boltzmann,
    "ucb": UCB,
    "thompson": Thompson,
    "falcon": Falcon,
    "linear_ucb": partial(UCB, linear=True),
    "linear_thompson": partial(Thompson, linear=True),
}


def make_matchmaker(matchmaker: str | Matchmaker) -> Matchmaker:
    """A new matchmaker for a name in `MATCHMAKERS`; an instance as it is."""
    if isinstance(matchmaker, Matchmaker):
        return matchmaker
    if not isinstance(matchmaker, str) or matchmaker not in MATCHMAKERS:
        raise unknown_id("matchmaker", matchmaker, MATCHMAKERS)
    return MATCHMAKERS[matchmaker]()
