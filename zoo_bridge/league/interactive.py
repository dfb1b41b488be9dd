"""One episode for a person: to play in the terminal, or to watch as pictures."""

import math
from collections.abc import Callable, Iterator, Mapping

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from zoo_bridge.api import to_gymnasium
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import UnsupportedError, unknown_id, whole_number
from zoo_bridge.core.seeds import Stream
from zoo_bridge.league.meta_game import GameLike, MetaGame, PoolLike, pool_of
from zoo_bridge.pools.teams import TeamsLike, checked_teams, plain_game
from zoo_bridge.selfplay import OpponentWrapper
from zoo_bridge.selfplay.matches import replay_states

_QUIT = ("q", "quit", "exit")
# For the planes of a board. By convention, the first two are the player's and the opponent's.
_PIECES = "XOabcdefghijklmnpqrstuvwyz"


def play(
    game: GameLike,
    players: PoolLike,
    *,
    agent: str | None = None,
    seed: int | None = None,
    teams: TeamsLike | None = None,
    ask: Callable[[str], str] = input,
    show: Callable[[str], None] = print,
) -> float | None:
    """Let a person play one episode of a turn-based game. They see what their agent observes.

    Args:
        game: The bare game. A method `describe(observation) -> str` or a sequence `action_names`
            on it takes the place of the default board and of the bare numbers of actions.
        players: Who plays all other agents: a policy or a `Population`, or `{side: either}`.
        agent: The person's agent. Default: drawn at random.
        seed: Decides that draw, the opponents and all chance. Default: other ones each time.
        teams: The sides that `players` names. Default: the game's own.
        ask: Shows a prompt, and returns what the person typed.
        show: Shows some lines.

    Returns:
        The person's return, or None if they quit.

    Raises:
        UnsupportedError: The game is not turn-based, or a move is not one number.
    """
    game = plain_game(game)
    if not game.turn_based or len(game.agents) < 2:
        raise UnsupportedError(
            f"{game.name} is not a game of players who take turns. Use record to watch it."
        )
    seed = None if seed is None else whole_number("seed", seed, minimum=0)
    if agent is None:
        agent = game.agents[np.random.default_rng(seed).integers(len(game.agents))]
    elif agent not in game.agents:
        raise unknown_id("agent", agent, game.agents)
    space = game.action_space(agent)
    if not isinstance(space, Discrete):
        raise UnsupportedError(f"A person types one number, but a move of {game.name} is {space}.")
    names = getattr(game.unwrapped, "action_names", None)
    sides = checked_teams(game, teams)

    with to_gymnasium(_against(game, players, agent, sides)) as env:
        observation, info = env.reset(seed=seed)
        show(f"You are {agent} in {game.name}. Type a move, or q to quit.")
        over = False
        while not over:
            legal = np.flatnonzero(env.action_masks()).tolist()
            moves = {int(space.start) + i: names[i] if names else None for i in legal}
            show(f"\n{_described(game, agent, observation, legal)}")
            if (move := _asked(moves, ask, show)) is None:
                return None
            observation, _, terminated, truncated, info = env.step(move)
            over = terminated or truncated
    returns = dict(zip(game.agents, info["raw_returns"].tolist(), strict=True))
    show(f"\n{_described(game, agent, observation, [])}")
    show(_result(returns, agent, sides))
    return returns[agent]


def replay(
    game: GameLike,
    players: PoolLike,
    seed: int = 0,
    *,
    teams: TeamsLike | None = None,
    max_steps: int = 1000,
) -> Iterator[np.ndarray]:
    """Render one episode between policies.

    Args:
        game: A game that can draw itself.
        players: A policy or a `Population`, from whose mixture each side draws; or
            `{side: either}`.
        seed: Decides those draws and all chance.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        max_steps: The replay stops here if the episode has not ended.

    Returns:
        The frames, each uint8 `[H, W, 3]`. The game is played as they are asked for.

    Raises:
        UnsupportedError: The game cannot render.
    """
    game = plain_game(game)
    if not game.can_render:
        raise UnsupportedError(f"{game.name} cannot render, so it has no replay.")
    meta_game = MetaGame.of(game, players, checked_teams(game, teams))
    generator = Stream.REPLAY_LINEUP.generator(seed)
    policies = []
    for mixture in meta_game.mixtures.values():
        candidates, shares = zip(*mixture.values(), strict=True)
        policies.append(candidates[generator.choice(len(shares), p=np.divide(shares, sum(shares)))])
    members = tuple(meta_game.teams.values())
    max_steps = whole_number("max_steps", max_steps, maximum=2**31 - 1)
    return map(
        meta_game.game.render, replay_states(meta_game.game, members, policies, seed, max_steps)
    )


def _against(game: Env, players: PoolLike, agent: str, sides: Mapping[str, tuple[str, ...]]) -> Env:
    """The game with each other agent, teammates too, drawn from the mixture of its side."""
    alone, pools = {name: (name,) for name in game.agents}, {}
    for side, mixture in MetaGame.of(game, players, sides).mixtures.items():
        for other in set(sides[side]) - {agent}:
            pools[other] = pool_of(mixture, game, other, alone)
    return OpponentWrapper(game, pools, learner=agent, teams=alone)


def _asked(
    moves: Mapping[int, str | None], ask: Callable[[str], str], show: Callable[[str], None]
) -> int | None:
    """A legal move, typed as its number or its name. None if the person quits."""
    listed = ", ".join(f"{move} {name}" if name else str(move) for move, name in moves.items())
    by_text = {name.casefold(): move for move, name in moves.items() if name}
    by_text |= {str(move): move for move in moves}
    show(f"Legal moves: {listed}")
    while True:
        try:
            text = ask("Your move: ").strip().casefold()
        except EOFError:
            return None
        if text in by_text or text in _QUIT:
            return by_text.get(text)
        show(f"{text[:40]!r} is not a legal move. Type one of {listed}, or q to quit.")


def _result(
    returns: Mapping[str, float],
    agent: str,
    sides: Mapping[str, tuple[str, ...]],
) -> str:
    text = f"Your return is {returns[agent]:g}."
    rivals = [returns[other] for side in sides.values() if agent not in side for other in side]
    if not rivals or not math.isclose(sum(returns.values()), 0, abs_tol=1e-6):
        return text
    lead = np.sign(returns[agent] - max(rivals))
    return f"{('You lost.', 'A draw.', 'You won.')[int(lead) + 1]} {text}"


def _described(game: Env, agent: str, observation: PyTree, legal: list[int]) -> str:
    bare, space = game.unwrapped, game.unwrapped.observation_space(agent)
    if game.observation_space(agent) != space:
        if np.shape(observation) != (gymnasium.spaces.flatdim(space),):
            return _as_numbers(observation)
        observation = gymnasium.spaces.unflatten(space, observation)
    if hasattr(bare, "describe"):
        return str(bare.describe(observation))
    is_board = isinstance(space, Box) and len(space.shape) == 3
    if is_board and np.isin(observation[..., :2], (0, 1)).all():
        return _as_board(observation, gymnasium.spaces.flatdim(game.action_space(agent)), legal)
    return _as_numbers(observation)


def _as_board(planes: np.ndarray, actions: int, legal: list[int]) -> str:
    """A letter for each cell's first plane. Moves that are cells or columns stand on the board."""
    rows, columns = planes.shape[:2]
    by_cell, by_column = actions - rows * columns in (0, 1), actions == columns  # 1: a pass
    # Where stones are placed, further planes are earlier positions and whose turn it is.
    planes = planes[..., : 2 if by_cell or by_column else len(_PIECES)].astype(bool)
    if not (by_cell or by_column):
        planes = planes & ~planes.all(axis=(0, 1))
    cells = np.where(planes.any(-1), np.array(list(_PIECES))[planes.argmax(-1)], ".").astype(object)
    for move in legal if by_cell else ():
        if move < cells.size:
            cells.flat[move] = str(move)
    lines = [*cells.tolist(), *([list(map(str, range(columns)))] if by_column else [])]
    width = len(str(actions - 1)) if by_cell or by_column else 1
    board = "\n".join(" ".join(cell.rjust(width) for cell in line) for line in lines)
    legend = "You are X." if by_cell or by_column else f"The planes, in order: {_PIECES[:12]}..."
    return f"{board}\n{legend}"


def _as_numbers(observation: PyTree) -> str:
    if isinstance(observation, Mapping):
        return "\n".join(f"{key}: {_as_numbers(part)}" for key, part in observation.items())
    if isinstance(observation, tuple):
        return "\n".join(map(_as_numbers, observation))
    return np.array2string(np.asarray(observation) * 1, precision=3, suppress_small=True)
