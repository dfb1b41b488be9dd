"""What it takes to run any id."""

import fnmatch

import pytest

import zoo_bridge as zb
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.runner.views import SlotView
from zoo_bridge.selfplay import OpponentWrapper, Population

# Only these may be refused by `make`. Where what they need is there, they are played too.
NEEDS = {
    "jaxmarl/JaxRobotarium_*": "JaxMARL takes it from the separate package `jaxrobotarium`.",
    "jaxmarl/LearnedPolicyEnemySMAX": "JaxMARL needs the enemy's `policy=` and `params=`.",
    "pgx/bridge_bidding": "Pgx scores it from a table of double-dummy results, a download.",
    "jumanji/Sokoban-v0": "Jumanji downloads its levels, unless it is given a `generator=`.",
    "gymnax/MNISTBandit-bsuite": "Gymnax downloads MNIST.",
}


def made_or_skipped(env_id, on_skip=None, **options):
    try:
        return zb.make(env_id, **options)
    except zb.ZooBridgeError:
        for pattern, reason in NEEDS.items():
            if fnmatch.fnmatch(env_id, pattern):
                if on_skip:
                    on_skip(reason)
                pytest.skip(reason)
        raise


def fits_slots(game):
    try:
        SlotView.require_slots(game)
    except zb.ZooBridgeError:
        return False
    return True


def in_slots(game):
    """The game as the vector adapters take it, and the names of the wrappers that this took."""
    wrappers = []
    if not fits_slots(game) and len(game.teams) > 1:
        learner, *others = game.teams
        pools = {side: Population(game, side=side) for side in others}
        for pool in pools.values():
            pool.add("random", RandomPolicy())
        game = OpponentWrapper(game, pools, learner=learner)
        wrappers.append("OpponentWrapper")
    if not fits_slots(game):
        wrappers.append("Centralize" if game.turn_based else "PadSpaces")
        game = getattr(zb.wrappers, wrappers[-1])(game)
    return game, wrappers
