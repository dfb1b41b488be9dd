"""Matchmakers: who the learner meets next, given how it has fared."""

from zoo_bridge.pools.matchmaking import MATCHMAKERS, make_matchmaker
from zoo_bridge.pools.matchmaking.bandits import UCB, Boltzmann, EpsilonGreedy, Falcon, Thompson
from zoo_bridge.pools.matchmaking.base import Matchmaker
from zoo_bridge.pools.matchmaking.rules import PFSP, Fixed, Quality, Uniform, Window

__all__ = [
    "MATCHMAKERS",
    "PFSP",
    "UCB",
    "Boltzmann",
    "EpsilonGreedy",
    "Falcon",
    "Fixed",
    "Matchmaker",
    "Quality",
    "Thompson",
    "Uniform",
    "Window",
    "make_matchmaker",
]
