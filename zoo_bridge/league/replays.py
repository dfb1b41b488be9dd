"""One game between policies, as pictures."""

from collections.abc import Iterator

import numpy as np

from zoo_bridge.core.errors import UnsupportedError, whole_number
from zoo_bridge.core.seeds import Stream
from zoo_bridge.league.meta_game import GameLike, MetaGame, PoolLike
from zoo_bridge.pools.teams import TeamsLike, checked_teams, plain_game
from zoo_bridge.selfplay.matches import replay_states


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
