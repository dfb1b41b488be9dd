"""The suite `zoo`: small games whose exact answers are known. They need no extra."""

import inspect
import itertools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core import Actions, Env, TimeStep
from zoo_bridge.core.batching import select
from zoo_bridge.core.errors import InvalidArgumentError, of_agent, whole_number
from zoo_bridge.core.node import stored_as

__all__ = ["KuhnPoker", "LeducPoker", "MatrixGame"]

# The actions are rock, paper and scissors, in that order.
ROCK_PAPER_SCISSORS = ((0, -1, 1), (1, 0, -1), (-1, 1, 0))


@stored_as("rounds_played", "last_actions")
class MatrixState(NamedTuple):
    rounds_played: Array
    last_actions: Array  # -1 before the first round


class MatrixGame(Env):
    """A two-player normal-form game: `player_0` picks a row and `player_1` a column, at once.

    A player observes float32 `[rows + columns + 1]`: its own last action and the other's, each
    one-hot (zeros in the first round), and the fraction of the rounds that has been played. The
    last round terminates.

    Args:
        payoffs: `[rows, columns]`, the row player's payoffs in a zero-sum game, or
            `[rows, columns, 2]`, both players' payoffs. Default: rock-paper-scissors.
        rounds: How often the game is played in an episode.

    Examples:
        >>> dilemma = MatrixGame([[(3, 3), (0, 5)], [(5, 0), (1, 1)]])
        >>> key = jax.random.key(0)
        >>> state, _ = dilemma.reset(key)
        >>> dilemma.step(state, {"player_0": 0, "player_1": 1}, key)[1].reward.tolist()
        [0.0, 5.0]
    """

    agents = ("player_0", "player_1")
    data_fields = ("payoffs",)

    def __init__(self, payoffs: ArrayLike = ROCK_PAPER_SCISSORS, rounds: int = 1) -> None:
        table = _both_payoffs(payoffs)
        self.payoffs = jnp.asarray(table)
        self.rounds = self.time_limit = whole_number("rounds", rounds, maximum=2**31 - 1)
        self.teams = {agent: (agent,) for agent in self.agents}
        self._choices = dict(zip(self.agents, table.shape[:2], strict=True))
        self.state_space = Box(0.0, 1.0, (sum(table.shape[:2]) + 1,), np.float32)

    def observation_space(self, agent: str) -> Space:
        of_agent(self._choices, agent)  # refuses an unknown one
        return Box(0.0, 1.0, (sum(self._choices.values()) + 1,), np.float32)

    def action_space(self, agent: str) -> Space:
        return Discrete(of_agent(self._choices, agent))

    def reset(self, key: Array) -> tuple[MatrixState, TimeStep]:
        state = MatrixState(jnp.int32(0), jnp.full(2, -1, jnp.int32))
        return state, self._timestep(state, jnp.zeros(2))

    def step(
        self, state: MatrixState, actions: Actions, key: Array
    ) -> tuple[MatrixState, TimeStep]:
        chosen = jnp.array([actions[agent] for agent in self.agents], jnp.int32)
        reward = self.payoffs[chosen[0], chosen[1]] * (state.rounds_played < self.rounds)
        state = MatrixState(jnp.minimum(state.rounds_played + 1, self.rounds), chosen)
        return state, self._timestep(state, reward)

    def global_state(self, state: MatrixState) -> Array:
        return self._view(state, 0)

    def with_params(self, params: ArrayLike) -> "MatrixGame":
        """The game with other payoffs of the same shape."""
        table = _both_payoffs(params)
        if table.shape != self.payoffs.shape:
            raise InvalidArgumentError(
                f"New payoffs must keep the shape {self.payoffs.shape[:2]}, not {table.shape[:2]}."
            )
        return self.replace(payoffs=jnp.asarray(table))

    def _view(self, state: MatrixState, player: int) -> Array:
        moves = [
            jax.nn.one_hot(state.last_actions[one], self._choices[self.agents[one]])
            for one in (player, 1 - player)
        ]
        progress = jnp.minimum(state.rounds_played / self.rounds, 1.0)
        return jnp.concatenate([*moves, progress[None]]).astype(jnp.float32)

    def _timestep(self, state: MatrixState, reward: Array) -> TimeStep:
        return TimeStep(
            observation={agent: self._view(state, i) for i, agent in enumerate(self.agents)},
            reward=reward,
            terminated=jnp.full(2, state.rounds_played >= self.rounds),
            truncated=jnp.zeros(2, bool),
        )


def _both_payoffs(payoffs: ArrayLike) -> np.ndarray:
    expected = "payoffs must be finite numbers of shape [rows, columns] or [rows, columns, 2]"
    try:
        table = np.array(payoffs, np.float32)
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"{expected}, not {payoffs!r}.") from error
    both = np.stack([table, -table], axis=-1) if table.ndim == 2 else table
    if both.ndim != 3 or both.shape[2] != 2 or both.size == 0 or not np.isfinite(both).all():
        raise InvalidArgumentError(f"{expected}, not {payoffs!r}, of shape {table.shape}.")
    return both


@stored_as("cards", "stakes", "moves", "round", "turn", "over")
class PokerState(NamedTuple):
    cards: Array  # each player's, then the public one if the game has it
    stakes: Array  # what each player has put in
    moves: Array  # [rounds, turns]: 0 or 1 as the observation shows a move, -1 for none
    round: Array
    turn: Array  # moves made in this round
    over: Array


class _LimitPoker(Env):
    """Two players ante 1 and bet fixed amounts. `player_0` opens every round."""

    agents = ("player_0", "player_1")
    turn_based = _one_mover = True

    action_names: ClassVar[tuple[str, ...]]
    _deck: ClassVar[int]
    _bets: ClassVar[tuple[int, ...]]  # the size of a bet in each round
    _most_bets: ClassVar[int]  # in one round
    _actions: ClassVar[int]  # the last one bets

    def __init__(self) -> None:
        self.teams = {agent: (agent,) for agent in self.agents}
        self._rounds, self._turns = len(self._bets), self._most_bets + 2
        self.time_limit = self._rounds * self._turns
        self._view_size = 2 + self._rounds * self._deck + 2 * self.time_limit
        self.state_space = Box(0.0, 1.0, (2 * self._view_size,), np.float32)

    @abstractmethod
    def _strengths(self, cards: Array) -> Array:
        """A number for each player's hand; the higher one wins."""

    @abstractmethod
    def _legal(self, state: PokerState) -> Array:
        """The mask of the player to move."""

    @abstractmethod
    def _move_code(self, bets: Array, folds: Array, facing_bet: Array) -> Array:
        """How a move is written into `moves`."""

    def observation_space(self, agent: str) -> Space:
        of_agent(dict.fromkeys(self.agents), agent)  # refuses an unknown one
        return Box(0.0, 1.0, (self._view_size,), np.float32)

    def action_space(self, agent: str) -> Space:
        of_agent(dict.fromkeys(self.agents), agent)  # refuses an unknown one
        return Discrete(self._actions)

    def deal_probabilities(self) -> np.ndarray:
        """`[deals]`: the probability of each way to deal all the cards that the game can use."""
        count = len(self._deals())
        return np.full(count, 1 / count)

    def deal(self, index: Array) -> tuple[PokerState, TimeStep]:
        """Start an episode with chosen cards, as `reset` does with random ones.

        Args:
            index: The deal's place in `deal_probabilities()`, in the lexical order of the cards.
        """
        state = PokerState(
            cards=jnp.asarray(self._deals())[index],
            stakes=jnp.ones(2, jnp.int32),
            moves=jnp.full((self._rounds, self._turns), -1, jnp.int32),
            round=jnp.int32(0),
            turn=jnp.int32(0),
            over=jnp.bool_(False),
        )
        return state, self._timestep(state, jnp.zeros(2))

    def reset(self, key: Array) -> tuple[PokerState, TimeStep]:
        return self.deal(jax.random.randint(key, (), 0, len(self._deals()), jnp.int32))

    def step(self, state: PokerState, actions: Actions, key: Array) -> tuple[PokerState, TimeStep]:
        player = state.turn % 2
        action = jnp.array([actions[agent] for agent in self.agents], jnp.int32)[player]
        bets = (action == self._actions - 1) & self._may_bet(state)
        folds = (action == 0) & _facing_bet(state)
        closes = ~bets & ~folds & (state.turn > 0)
        over = folds | (closes & (state.round == self._rounds - 1))
        next_round = closes & ~over

        stake = state.stakes.max() + bets * jnp.array(self._bets, jnp.int32)[state.round]
        stakes = jnp.where(folds, state.stakes, state.stakes.at[player].set(stake))
        move = self._move_code(bets, folds, _facing_bet(state)).astype(jnp.int32)
        moved = PokerState(
            cards=state.cards,
            stakes=stakes,
            moves=state.moves.at[state.round, state.turn].set(move),
            round=state.round + next_round,
            turn=jnp.where(next_round, 0, state.turn + 1),
            over=over,
        )
        strengths = self._strengths(state.cards)
        first_wins = jnp.where(folds, 2 * player - 1, jnp.sign(strengths[0] - strengths[1]))
        won = first_wins * stakes.min() * (over & ~state.over)
        state = select(state.over, state, moved)
        return state, self._timestep(state, jnp.stack([won, -won]))

    def global_state(self, state: PokerState) -> Array:
        return jnp.concatenate([self._view(state, player) for player in range(2)])

    def describe(self, observation: np.ndarray) -> str:
        """An observation in words, as `zoo-bridge play` shows it."""
        cards, moves = np.split(np.asarray(observation)[2:], [self._rounds * self._deck])
        dealt = [card for card in cards.reshape(-1, self._deck) if card.any()]
        ranks = ["JQK"[card.argmax() * 3 // self._deck] for card in dealt]
        lines = [f"Your card: {ranks[0]}", *(f"Public card: {rank}" for rank in ranks[1:])]
        for number, round_ in enumerate(moves.reshape(self._rounds, -1, 2), start=1):
            if played := [self.action_names[-2:][move.argmax()] for move in round_ if move.any()]:
                lines.append(f"Round {number}: {', '.join(played)}")
        return "\n".join(lines)

    def _may_bet(self, state: PokerState) -> Array:
        return (state.moves[state.round] == 1).sum() < self._most_bets

    def _deals(self) -> np.ndarray:
        return np.array(list(itertools.permutations(range(self._deck), self._rounds + 1)), np.int32)

    def _view(self, state: PokerState, player: int) -> Array:
        public = jnp.where(jnp.arange(1, self._rounds) <= state.round, state.cards[2:], -1)
        parts = [
            (player, 2),
            (state.cards[player], self._deck),
            (public, self._deck),
            (state.moves, 2),
        ]
        return jnp.concatenate(
            [jax.nn.one_hot(value, size, dtype=jnp.float32).ravel() for value, size in parts]
        )

    def _timestep(self, state: PokerState, reward: Array) -> TimeStep:
        return TimeStep(
            observation={agent: self._view(state, i) for i, agent in enumerate(self.agents)},
            reward=reward,
            terminated=jnp.full(2, state.over),
            truncated=jnp.zeros(2, bool),
            action_mask=dict.fromkeys(self.agents, self._legal(state)),
            acting=(jnp.arange(2) == state.turn % 2) & ~state.over,
        )


def _facing_bet(state: PokerState) -> Array:
    return state.stakes[0] != state.stakes[1]


class KuhnPoker(_LimitPoker):
    """Kuhn poker: three cards, an ante of 1 and one bet of 1. `player_0` moves first.

    The actions are 0, pass (check or fold), and 1, bet (or call). A player observes float32 `[11]`:
    its seat, its card and each move so far, all one-hot. The reward is the chips won, and comes at
    the end of the game.

    Examples:
        >>> env = KuhnPoker()
        >>> env.turn_based, env.action_space("player_0"), env.observation_space("player_0").shape
        (True, Discrete(2), (11,))
    """

    action_names = ("pass", "bet")
    _deck, _bets, _most_bets, _actions = 3, (1,), 1, 2

    def _strengths(self, cards: Array) -> Array:
        return cards

    def _legal(self, state: PokerState) -> Array:
        return jnp.ones(2, bool)

    def _move_code(self, bets: Array, folds: Array, facing_bet: Array) -> Array:
        return bets | (facing_bet & ~folds)


class LeducPoker(_LimitPoker):
    """Leduc hold'em: three ranks in two suits, an ante of 1, two rounds and one public card.

    A round has up to two bets, of 2 in the first and 4 in the second. The actions are 0, fold, 1,
    call (or check), and 2, raise; an illegal one counts as a call. A player observes float32
    `[30]`: its seat, its card, the public card and each call or raise, all one-hot. The reward is
    the chips won, and comes at the end of the game.
    """

    action_names = ("fold", "call", "raise")
    _deck, _bets, _most_bets, _actions = 6, (2, 4), 2, 3

    def _strengths(self, cards: Array) -> Array:
        ranks = cards // 2
        return ranks[:2] + 3 * (ranks[:2] == ranks[2])

    def _legal(self, state: PokerState) -> Array:
        return jnp.stack([_facing_bet(state), jnp.bool_(True), self._may_bet(state)])

    def _move_code(self, bets: Array, folds: Array, facing_bet: Array) -> Array:
        return jnp.where(folds, -1, bets)


_GAMES: dict[str, Callable[..., Env]] = {
    "kuhn_poker": KuhnPoker,
    "leduc_poker": LeducPoker,
    "matrix": MatrixGame,
    "rock_paper_scissors": lambda: MatrixGame(ROCK_PAPER_SCISSORS),
}


def env_ids() -> list[str]:
    return list(_GAMES)


def make(name: str, **options: Any) -> Env:
    known = list(inspect.signature(_GAMES[name]).parameters)
    if unknown := [option for option in options if option not in known]:
        raise InvalidArgumentError(
            f"zoo/{name} has no option {unknown[0]!r}. It takes: {[*known, 'max_cycles']}."
        )
    return _GAMES[name](**options)


def wrap(upstream: object) -> None:
    return None
