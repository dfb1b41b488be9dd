"""Policies, pools and an executor for the league's tests."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np

import zoo_bridge as zb
from zoo_bridge.policies import JaxPolicy
from zoo_bridge.selfplay import Population

# One object for all files, since each is compiled by itself.
KUHN, RPS = zb.make("zoo/kuhn_poker"), zb.make("zoo/rock_paper_scissors")


def _odds(shares, observation, mask):
    return shares


def _draw(shares, observation, mask, key):
    return jax.random.categorical(key, jnp.log(shares))


def playing(*shares):
    """A policy that takes each action with a fixed probability."""
    return JaxPolicy(_draw, np.array(shares, np.float32), probabilities=_odds)


def pool_of(game, policies, side=None, shares=None):
    pool = Population(game, side)
    for name, policy in policies.items():
        pool.add(name, policy)
    if shares is not None:
        pool.spec.update_prob_list(dict(zip(policies, shares, strict=True)))
    return pool


class Remote:
    """An executor that sees only copies of its tasks, and runs the last one first."""

    def __init__(self):
        self.tasks = []

    def map(self, function, tasks):
        def sent(value):
            return cloudpickle.loads(cloudpickle.dumps(value))

        self.tasks += (tasks := list(tasks))
        return [sent(sent(function)(sent(task))) for task in tasks[::-1]][::-1]
