"""Matchmakers: who the learner meets next, given how it has fared."""

from zoo_bridge.pools.matchmaking import (
    MATCHMAKERS,
    PFSP,
    UCB,
    Boltzmann,
    EpsilonGreedy,
    Falcon,
    Fixed,
    Matchmaker,
    Quality,
    Thompson,
    Uniform,
    Window,
    make_matchmaker,
)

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
