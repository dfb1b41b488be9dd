"""Every way that a game can go, found by stepping it."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jax import Array
from scipy import sparse

from zoo_bridge.core import Env, TimeStep, Wrapper
from zoo_bridge.core.env import State
from zoo_bridge.core.errors import InvalidArgumentError, UnsupportedError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.sessions import require_pure
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.league.exact.information_states import InformationStates
from zoo_bridge.league.exact.tracing import concatenate, in_chunks, take, uses_key
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.lookup import observation_code
from zoo_bridge.selfplay.outcome import not_finite, side_outcomes
from zoo_bridge.storage.signature import cached_by_game

MAX_HISTORIES = 1_000_000
MAX_DEPTH = 1_000
MAX_BYTES = 2**28  # of the states and observations at one depth


class _Histories(NamedTuple):
    """Each history's probability by chance alone, and each agent's sequence and results."""

    chance: np.ndarray
    sequences: np.ndarray
    returns: np.ndarray
    outcomes: np.ndarray  # if the game ended here


class _Nodes(NamedTuple):
    state: State
    timestep: TimeStep
    codes: list[Array]


class GameTree:
    """A game's information states and terminal histories. A seat is an index into `game.agents`."""

    def __init__(self, game: Env) -> None:
        require_pure(game, "An exact value")
        self._game = game
        self.information_states: list[InformationStates] = []
        for agent in game.agents:
            seen, actions = game.observation_space(agent), game.action_space(agent)
            if not isinstance(actions, Discrete) or game.reward_space(agent).shape != ():
                raise self._refusal(f"{agent} needs Discrete actions and one objective")
            alike = (table for table in self.information_states if table.spaces == (seen, actions))
            self.information_states.append(next(alike, InformationStates(seen, actions)))
        met: list[list[int]] = [[] for _ in game.agents]
        self.terminals = self._expand(met)
        if not all(map(len, self.information_states)):
            raise self._refusal("one of its agents never acts")
        for table in set(self.information_states):
            table.finalize()
        self._met = [
            np.isin(np.arange(len(table)), states)
            for table, states in zip(self.information_states, met, strict=True)
        ]
        self._plans: list[weakref.WeakKeyDictionary[Policy, np.ndarray]] = [
            weakref.WeakKeyDictionary() for _ in game.agents
        ]

    def plan(self, seat: int, policy: Policy, policy_id: str) -> np.ndarray:
        """The policy's plan in this seat. It is worked out once."""
        known = self._plans[seat]
        if policy not in known:
            name = f"The policy {policy_id!r}"
            known[policy] = self.information_states[seat].plan(policy, self._met[seat], name)
        return known[policy]

    def payoffs(self, seat: int, plans: Sequence[np.ndarray]) -> np.ndarray:
        """What each of this seat's sequences earns against the other seats' plans."""
        chance, sequences, returns, _ = self.terminals
        weights = chance * returns[:, seat]
        for other, plan in enumerate(plans):
            if other != seat:
                weights = weights * plan[sequences[:, other]]
        return np.bincount(sequences[:, seat], weights, self.information_states[seat].sequences)

    def expectation(self, values: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """The mean of `values` over terminal histories, for each pair of the two seats' plans."""
        chance, sequences, *_ = self.terminals
        shape = first.shape[1], second.shape[1]
        pairs = sparse.csr_array((chance * values, tuple(sequences.T)), shape)
        return first @ (pairs @ second.T)

    def _expand(self, met: list[list[int]]) -> _Histories:
        game, seats = self._game, len(self._game.agents)
        chance, deal = self._deals()
        starts = [table.spaces[1].start for table in self.information_states]

        def described(state: State, timestep: TimeStep) -> _Nodes:
            codes = [observation_code(*_view(timestep, agent)) for agent in game.agents]
            return _Nodes(state, timestep, codes)

        @jax.jit
        @jax.vmap
        def step(state: State, actions: Array) -> _Nodes:
            chosen = dict(zip(game.agents, actions, strict=True))
            return described(*game.step(state, chosen, jax.random.key(0)))

        dealer = jax.jit(jax.vmap(lambda index: described(*deal(index))))
        node_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(dealer(np.zeros(1, np.int32))))
        nodes = in_chunks(dealer, self._within_limits(np.arange(len(chance)), 0, node_bytes))
        zeros = np.zeros((len(chance), seats))
        paths = _Histories(chance, zeros.astype(int), zeros, zeros)
        sides = {agent: (agent,) for agent in game.agents}
        judge = jax.jit(jax.vmap(functools.partial(side_outcomes, game, sides)))
        ends, histories = [], 0
        for depth in range(MAX_DEPTH):
            histories += len(paths.chance)
            returns = paths.returns + nodes.timestep.raw_reward
            if not np.isfinite(returns).all():
                raise not_finite(game, "reward", f"at step {depth} of some line of play")
            outcomes = in_chunks(judge, returns.astype(np.float32), nodes.timestep)
            paths = paths._replace(returns=returns, outcomes=outcomes)
            done = nodes.timestep.done
            ends.append(take(paths, done))
            if done.all():
                return concatenate(ends)
            nodes, paths = take((nodes, paths), ~done)
            rows, choices = np.arange(len(paths.chance)), np.zeros((len(paths.chance), 0), int)
            sequences = paths.sequences
            for seat in range(seats):
                firsts, options = self._options(seat, nodes, paths, met[seat])
                picked, choice = np.nonzero(options[rows])
                rows = self._within_limits(rows[picked], histories, node_bytes)
                choices, sequences = np.column_stack([choices[picked], choice]), sequences[picked]
                acting = nodes.timestep.to_move[rows, seat]
                sequences[acting, seat] = (firsts[rows] + choice)[acting]
            paths = take(paths, rows)._replace(sequences=sequences)
            nodes = in_chunks(step, take(nodes.state, rows), (choices + starts).astype(np.int32))
        raise self._refusal(f"it can last more than {MAX_DEPTH} steps")

    def _options(
        self, seat: int, nodes: _Nodes, paths: _Histories, met: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each node, the sequence of this seat's action 0, and which actions to follow."""
        table, acting = self.information_states[seat], np.asarray(nodes.timestep.to_move[:, seat])
        firsts, options = np.zeros(len(acting), int), np.zeros((len(acting), table.actions), bool)
        options[:, 0] = True
        if acting.any():
            views = take(_view(nodes.timestep, self._game.agents[seat]), acting)
            codes = np.asarray(nodes.codes[seat][acting])
            states = table.identify(paths.sequences[acting, seat], codes, views)
            met += np.unique(states).tolist()
            firsts[acting] = 1 + states * table.actions
            options[acting] = True if views[1] is None else views[1]
            if not options.any(axis=1).all():
                raise self._refusal(f"{self._game.agents[seat]} can be left with no legal action")
        return firsts, options

    def _deals(self) -> tuple[np.ndarray, Callable[[Array], tuple[State, TimeStep]]]:
        game = self._game
        bare: Any = game.unwrapped
        dealt = hasattr(bare, "deal_probabilities")
        chance = np.asarray(bare.deal_probabilities() if dealt else [1], float)
        if chance.ndim != 1 or not ((chance >= 0).all() and abs(chance.sum() - 1) < 1e-5):
            raise InvalidArgumentError(
                f"deal_probabilities() must give a vector that adds up to 1, not {chance!r}."
            )

        def deal(index: Array | np.int32, key: Array | None = None) -> tuple[State, TimeStep]:
            source = _starting_with(game, lambda key: bare.deal(index)) if dealt else game
            return source.reset(jax.random.key(0) if key is None else key)

        def first_step(key: Array) -> PyTree:
            start = deal(np.int32(0), key)
            actions = {agent: placeholder(game.action_space(agent)) for agent in game.agents}
            return start, game.step(start[0], jax.tree.map(jnp.asarray, actions), key)

        if uses_key(first_step):
            raise self._refusal(
                "it draws from its key. A small game can list its chance in "
                "deal_probabilities() and deal(index) instead"
            )
        return chance / chance.sum(), deal

    def _within_limits(self, rows: np.ndarray, before: int, node_bytes: int) -> np.ndarray:
        if before + len(rows) > MAX_HISTORIES or len(rows) * node_bytes > MAX_BYTES:
            raise self._refusal(
                f"it has more than {MAX_HISTORIES} histories, or {MAX_BYTES} bytes at one depth"
            )
        return rows.astype(np.int32)

    def _refusal(self, cause: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self._game.name} cannot be enumerated: {cause}. For any game, use sampled payoffs "
            "and nash_conv_lower_bound."
        )


def _view(timestep: TimeStep, agent: str) -> PyTree:
    return timestep.observation[agent], timestep.action_mask.get(agent)


def _starting_with(game: Env, reset: Callable[[Array], tuple[State, TimeStep]]) -> Env:
    if isinstance(game, Wrapper):
        return game.replace(env=_starting_with(game.env, reset))
    return game.replace(reset=reset)


game_tree = cached_by_game(GameTree)
