"""Exact values and best responses for games that can be enumerated, in sequence form.

An information state is all that an agent has seen and done at its own decisions. Sequence 0 is
the empty one, and `1 + state * actions + action` takes that action in that state. A realization
plan holds the probability that a strategy plays each sequence, if the others let it. The plan of
a mixture is the mixture of the plans, which weights each policy by its own reach probability.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete
from jax import Array
from scipy import sparse

from zoo_bridge._compat import used_inputs
from zoo_bridge.core import Env, PyTree, State, TimeStep, Wrapper
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError
from zoo_bridge.core.sessions import require_pure
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.league.meta_game import GameLike, MetaGame, Mixture, PoolLike
from zoo_bridge.policies import Policy
from zoo_bridge.policies.lookup import LookupPolicy, observation_code
from zoo_bridge.pools.teams import Teams, TeamsLike, side_index
from zoo_bridge.selfplay.outcome import not_finite, side_outcomes
from zoo_bridge.storage.signature import cached_by_game

MAX_HISTORIES = 1_000_000
MAX_DEPTH = 1_000
MAX_BYTES = 2**28  # of the states and observations at one depth
_CHUNK = 256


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
    """Every way that a game can go, found by stepping it. A seat is an index into `game.agents`."""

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
        chunk = jax.tree.leaves(dealer.eval_shape(np.zeros(_CHUNK, np.int32)))
        node_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in chunk) // _CHUNK
        nodes = _in_chunks(dealer, self._within_limits(np.arange(len(chance)), 0, node_bytes))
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
            outcomes = _in_chunks(judge, returns.astype(np.float32), nodes.timestep)
            paths = paths._replace(returns=returns, outcomes=outcomes)
            done = nodes.timestep.done
            ends.append(_take(paths, done))
            if done.all():
                return _concatenate(ends)
            nodes, paths = _take((nodes, paths), ~done)
            rows, choices = np.arange(len(paths.chance)), np.zeros((len(paths.chance), 0), int)
            sequences = paths.sequences
            for seat in range(seats):
                firsts, options = self._options(seat, nodes, paths, met[seat])
                picked, choice = np.nonzero(options[rows])
                rows = self._within_limits(rows[picked], histories, node_bytes)
                choices, sequences = np.column_stack([choices[picked], choice]), sequences[picked]
                acting = nodes.timestep.to_move[rows, seat]
                sequences[acting, seat] = (firsts[rows] + choice)[acting]
            paths = _take(paths, rows)._replace(sequences=sequences)
            nodes = _in_chunks(step, _take(nodes.state, rows), (choices + starts).astype(np.int32))
        raise self._refusal(f"it can last more than {MAX_DEPTH} steps")

    def _options(
        self, seat: int, nodes: _Nodes, paths: _Histories, met: list[int]
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each node, the sequence of this seat's action 0, and which actions to follow."""
        table, acting = self.information_states[seat], np.asarray(nodes.timestep.to_move[:, seat])
        firsts, options = np.zeros(len(acting), int), np.zeros((len(acting), table.actions), bool)
        options[:, 0] = True
        if acting.any():
            views = _take(_view(nodes.timestep, self._game.agents[seat]), acting)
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

        if _uses_key(first_step):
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


class InformationStates:
    """The information states of the agents that share these spaces, and so can share a policy."""

    def __init__(self, observation_space: Space, action_space: Discrete) -> None:
        self.spaces = observation_space, action_space
        self.actions = int(action_space.n)
        self._index: dict[tuple[int, ...], int] = {}
        self._views: list[PyTree] = []

    def __len__(self) -> int:
        return len(self._index)

    def identify(self, sequences: np.ndarray, codes: np.ndarray, views: PyTree) -> np.ndarray:
        """The states in which agents with these pasts have these views: (observation, mask)."""
        keys, firsts, inverse = np.unique(np.column_stack([sequences, codes]), True, True, axis=0)
        known = len(self._index)
        states = np.array(
            [self._index.setdefault(tuple(key), len(self._index)) for key in keys.tolist()]
        )
        self._views.append(_take(views, firsts[states >= known]))
        return states[inverse]

    def finalize(self) -> None:
        """Lay out the states that were identified as arrays."""
        keys = np.array(list(self._index))
        self.parent_sequences, self.codes = keys[:, 0], keys[:, 1:].astype(np.uint32)
        self.parents = (self.parent_sequences - 1) // self.actions
        self.observations, self.masks = _concatenate(self._views)
        self.legal = np.ones((len(keys), self.actions), bool) if self.masks is None else self.masks
        self.sequences = 1 + self.legal.size
        self.levels = [np.flatnonzero(self.parents < 0)]
        while (children := np.flatnonzero(np.isin(self.parents, self.levels[-1]))).size:
            self.levels.append(children)
        self._needs_memory = len(np.unique(self.codes, axis=0)) < len(keys)
        self._views.clear()

    def plan(self, policy: Policy, met: np.ndarray, name: str) -> np.ndarray:
        """The plan of `policy` for an agent that can meet the states marked in `met`."""
        try:
            given = self._probabilities(policy.fitted(*self.spaces)).astype(float)
        except UnsupportedError as error:
            raise UnsupportedError(f"{name} has no exact value. {error}") from error
        if given.shape != self.legal.shape:
            raise IncompatibleError(
                f"{name} gives probabilities of shape {given.shape[1:]}, not ({self.actions},)."
            )
        legal = np.where(self.legal, given, 0)
        total = legal.sum(axis=1)
        valid = (given >= 0).all(axis=1) & (abs(total - 1) + abs(given.sum(axis=1) - total) < 1e-3)
        behaviour = np.where(valid[:, None], legal, 0) / np.where(valid, total, 1)[:, None]
        plan = np.ones(self.sequences)
        by_state = plan[1:].reshape(self.legal.shape)
        for level in self.levels:
            by_state[level] = plan[self.parent_sequences[level], None] * behaviour[level]
        if (wrong := np.flatnonzero(~valid & met & (plan[self.parent_sequences] > 0))).size:
            raise IncompatibleError(
                f"{name} gives the probabilities {given[wrong[0]]} where the legal actions are "
                f"{self.legal[wrong[0]]}. They must add up to 1 over those."
            )
        return plan

    def best_choices(self, payoffs: np.ndarray) -> tuple[np.ndarray, float]:
        """The action in each state that makes the most of the sequences' `payoffs`, and that."""
        values, choices = payoffs.copy(), np.zeros(len(self), int)
        by_state = values[1:].reshape(self.legal.shape)
        for level in reversed(self.levels):
            options = np.where(self.legal[level], by_state[level], -np.inf)
            best = options.max(axis=1)
            # Rounding must not choose between equals, or a run would depend on the machine.
            choices[level] = (options >= (best - 1e-12 * np.abs(payoffs).max())[:, None]).argmax(1)
            np.add.at(values, self.parent_sequences[level], best)
        return choices, float(values[0])

    def as_policy(self, choices: np.ndarray) -> LookupPolicy:
        parents = None
        if self._needs_memory:
            taken = self.parent_sequences == 1 + self.parents * self.actions + choices[self.parents]
            parents = np.where(taken | (self.parents < 0), self.parents, -2)  # -2 never matches
        return LookupPolicy(self.codes, choices, self.actions, int(self.spaces[1].start), parents)

    def _probabilities(self, policy: Policy) -> np.ndarray:
        decide, views = functools.partial(_decide, policy), (self.observations, self.masks)
        first = policy.initial_memory()
        if not jax.tree.leaves(first):
            return _in_chunks(decide, first, *views)[1]
        observation, mask = _take(views, np.array(0))
        if _uses_key(lambda key: policy.step(first, observation, mask, key)[0]):
            raise UnsupportedError("Its hidden state (memory) depends on its random key.")
        # The row after the last, which the parent -1 selects, holds the initial memory.
        count = len(self) + 1
        memories = jax.tree.map(lambda leaf: np.repeat(np.asarray(leaf)[None], count, 0), first)
        parts = []
        for level in self.levels:
            after, part = _in_chunks(
                decide, _take(memories, self.parents[level]), *_take(views, level)
            )
            for memory, new in zip(jax.tree.leaves(memories), jax.tree.leaves(after), strict=True):
                memory[level] = new
            parts.append(part)
        return np.concatenate(parts)[np.concatenate(self.levels).argsort()]


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, 0))
def _decide(
    policy: Policy, memory: PyTree, observation: PyTree, mask: Array | None
) -> tuple[PyTree, Array]:
    probabilities = policy.probabilities(memory, observation, mask)
    return policy.step(memory, observation, mask, jax.random.key(0))[0], probabilities


def _take(tree: PyTree, rows: np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def _concatenate(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def _in_chunks(batched: Callable[..., Any], *arguments: PyTree) -> PyTree:
    """`batched(*arguments)` as NumPy arrays, in calls of one size so that it compiles once."""
    count = len(jax.tree.leaves(arguments)[0])
    rows = np.arange(-(-count // _CHUNK) * _CHUNK).clip(max=count - 1).reshape(-1, _CHUNK)
    results = [jax.device_get(batched(*_take(arguments, chunk))) for chunk in rows]
    return jax.tree.map(lambda leaf: leaf[:count], _concatenate(results))


def _uses_key(function: Callable[[jax.Array], PyTree]) -> bool:
    """Whether the result is computed from the key. Trying keys would miss a rare event."""
    return any(used_inputs(function, jax.random.key(0)))
