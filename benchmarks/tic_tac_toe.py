"""A tic-tac-toe policy against every possible opponent."""

import itertools

import jax
import numpy as np

from zoo_bridge.training import Run

LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


def lines_lost(folder):
    """Of all games that a run's greedy moves can lead to, as either player: the lost, and all."""
    policy = Run.load(folder).populations["latest"]
    # 1 is the policy's mark, and 2 its opponent's. Pgx shows its own in the first channel.
    boards = np.array(list(itertools.product(range(3), repeat=9)))
    seen = np.stack([boards == 1, boards == 2], axis=-1).reshape(-1, 3, 3, 2)
    chances = jax.jit(jax.vmap(lambda *one: policy.probabilities((), *one)))(seen, boards == 0)
    moves = dict(zip(map(tuple, boards.tolist()), np.argmax(chances, 1).tolist(), strict=True))

    def ends(board, mover):
        """Whether the policy loses, for each way in which the game can go on."""
        if any(all(board[cell] == 3 - mover for cell in line) for line in LINES):
            yield mover == 1
        elif all(board):
            yield False
        else:
            for cell in [moves[board]] if mover == 1 else (at for at in range(9) if not board[at]):
                yield from ends((*board[:cell], mover, *board[cell + 1 :]), 3 - mover)

    lost = [*ends((0,) * 9, 1), *ends((0,) * 9, 2)]
    return sum(lost), len(lost)
