"""Scripted players for `pgx/tic_tac_toe`, as tables over all boards."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from zoo_bridge.policies import JaxPolicy

# A board is nine cells as its mover sees them.
EMPTY, OWN, OTHER = range(3)
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
PLACE_VALUES = 3 ** np.arange(8, -1, -1, dtype=np.int32)
BOARDS = np.array(list(itertools.product(range(3), repeat=9)))


def turned(board):
    """The board as the other player sees it."""
    return tuple((EMPTY, OTHER, OWN)[mark] for mark in board)


def after(board, cell):
    return turned((*board[:cell], OWN, *board[cell + 1 :]))


@functools.cache
def is_lost(board):
    return any(board[a] == board[b] == board[c] == OTHER for a, b, c in LINES)


def moves(board):
    return [] if is_lost(board) else [cell for cell in range(9) if board[cell] == EMPTY]


@functools.cache
def value(board):
    """1, 0 or -1 for the mover, under perfect play."""
    return max((-value(after(board, cell)) for cell in moves(board)), default=-is_lost(board))


def perfect(board):
    """Any move that keeps the game's value."""
    return [cell for cell in moves(board) if -value(after(board, cell)) == value(board)]


@functools.cache
def chance_of_a_blunder(board):
    """How often the mover, playing at random, loses to `trapper`."""
    if not moves(board):
        return float(is_lost(board))
    replies = (after(board, cell) for cell in moves(board))
    return np.mean(
        [chance_of_a_blunder(after(one, trapper(one)[0])) if moves(one) else 0 for one in replies]
    )


@functools.cache
def trapper(board):
    """Of the perfect moves, those that leave the most ways to go wrong."""
    chances = {cell: chance_of_a_blunder(after(board, cell)) for cell in perfect(board)}
    return [cell for cell, chance in chances.items() if chance > max(chances.values()) - 1e-9]


def blocker(board):
    """Completes its own line, else blocks one, else anything."""
    for view in (board, turned(board)):
        if urgent := [cell for cell in moves(board) if is_lost(after(view, cell))]:
            return urgent
    return moves(board)


def central(board):
    """As `blocker`, but the centre before a corner, and a corner before an edge."""
    cells = blocker(board)
    return [cell for cell in cells if cell == 4] or [c for c in cells if c % 2 == 0] or cells


def row_of(observation):
    """The index of a board among all 3**9, from one or many of Pgx's observations."""
    marks = observation.reshape(*observation.shape[:-3], 9, 2).astype(np.int32)
    return marks @ np.array([OWN, OTHER], np.int32) @ PLACE_VALUES


def _look_up(params, observation, mask, key):
    table, epsilon = params
    noise = jax.random.uniform(key, (10,))
    cells = jnp.where(noise[9] < epsilon, mask, table[row_of(observation)])
    return jnp.where(cells, noise[:9], -1).argmax()


def table_policy(table, epsilon=0.0):
    """Plays any cell that is set in its board's row, or with chance `epsilon` any free one."""
    return JaxPolicy(_look_up, (table, np.float32(epsilon)))


def as_policy(rule):
    table = np.zeros(BOARDS.shape, bool)
    for row, board in enumerate(map(tuple, BOARDS.tolist())):
        if board.count(OTHER) - board.count(OWN) in (0, 1) and moves(board):
            table[row, rule(board)] = True
    return table_policy(table)


def scripted_players():
    return {rule.__name__: as_policy(rule) for rule in (blocker, central, perfect, trapper)}
