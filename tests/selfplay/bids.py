"""A tiny game that logs every move, and policies whose moves give them away."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import zoo_bridge as zb
from zoo_bridge.policies import JaxPolicy
from zoo_bridge.selfplay import Population

BIDS = 13
WIN, QUIT, STALL = 13, 14, 15
SEAT, STEPS, LAST, CARD = range(4)


class BidsState(NamedTuple):
    card: jax.Array
    steps: jax.Array
    mover: jax.Array
    last: jax.Array
    out: jax.Array
    log: jax.Array


class Bids(zb.Env):
    """A bid pays its bidder and costs everyone else as much.

    WIN is a bid of 100 that ends the game, QUIT puts the player out, and STALL keeps the turn.
    The mask rules out STALL. `info["log"][step, player]` is the move made, or -1.
    """

    def __init__(self, players=2, steps=4, at_once=False):
        self.agents = tuple(f"player_{index}" for index in range(players))
        self.teams = {agent: (agent,) for agent in self.agents}
        self.turn_based, self.steps = not at_once, steps

    def observation_space(self, agent):
        return Box(0, 16, (4,), np.float32)

    def action_space(self, agent):
        return Discrete(16)

    def reset(self, key):
        zero, count = jnp.int32(0), len(self.agents)
        log = jnp.full((self.steps, count), -1, jnp.int32)
        card = jax.random.uniform(key, dtype=jnp.float32)
        state = BidsState(card, zero, zero, zero, jnp.zeros(count, bool), log)
        return state, self._timestep(state, jnp.zeros(count))

    def step(self, state, actions, key):
        count = len(self.agents)
        chosen = jnp.array([actions[agent] for agent in self.agents], jnp.int32)
        moves = jnp.where(self._acting(state), chosen, -1)
        bids = jnp.where(moves == WIN, 100, jnp.where(moves < BIDS, moves.clip(0), 0))
        stalled = (moves == STALL).any()
        steps = state.steps + ~stalled
        out = state.out | (moves == QUIT) | (moves == WIN).any() | (steps >= self.steps)
        following = (state.mover + 1 + jnp.arange(count, dtype=jnp.int32)) % count
        mover = jnp.where(stalled, state.mover, following[jnp.argmin(out[following])])
        log = state.log.at[state.steps].set(moves, mode="drop")
        state = BidsState(state.card, steps, mover, moves.max(), out, log)
        return state, self._timestep(state, 2 * bids - bids.sum())

    def _acting(self, state):
        in_turn = jnp.arange(len(self.agents)) == state.mover
        return ~state.out & (in_turn | (not self.turn_based))

    def _timestep(self, state, reward):
        return zb.TimeStep(
            observation={
                agent: jnp.array([seat, state.steps, state.last.clip(0), state.card], jnp.float32)
                for seat, agent in enumerate(self.agents)
            },
            action_mask=dict.fromkeys(self.agents, jnp.arange(16) != STALL),
            reward=reward,
            terminated=state.out,
            truncated=jnp.zeros_like(state.out),
            acting=self._acting(state),
            info={"log": state.log},
        )


def play_constant(move, observation, mask, key):
    return move


def _react(weights, observation, mask, key):
    return (weights @ observation[:CARD]).astype(jnp.int32) % BIDS


def _gamble(chance, observation, mask, key):
    return jnp.where(observation[CARD] < chance, WIN, 1)


def _count(stride, memory, observation, mask, key):
    return memory + stride, memory % BIDS


def constant(move):
    return JaxPolicy(play_constant, np.int32(move))


def reactive(seed):
    """Bids a function of its seat, the step and the last move."""
    return JaxPolicy(_react, np.random.default_rng(seed).integers(1, 99, 3).astype(np.float32))


def gambler(chance):
    """Ends the game at once on that share of the cards."""
    return JaxPolicy(_gamble, np.float32(chance))


def counter(start, stride=1):
    """Bids start, start + stride, ... from its memory."""
    return JaxPolicy(_count, np.int32(stride), memory=np.int32(start))


def pool_of(game, side=None, max_size=None, **policies):
    return refill(Population(game, side, max_size=max_size), max_size, **policies)


def refill(pool, max_size=None, **policies):
    """The pool as if new, so that tests can share an environment that is compiled for it."""
    for name in pool.ids:
        pool.remove(name)
    pool.spec.meta_data.pop("prob_list", None)
    pool.attachments.clear()
    pool.max_size = max_size
    for name, policy in policies.items():
        pool.add(name, policy)
    return pool
