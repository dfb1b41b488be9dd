"""Exploitability of a game that is too large to enumerate, as far as a learner can find it."""

from typing import NamedTuple

import numpy as np

from zoo_bridge.core.errors import whole_number
from zoo_bridge.core.seeds import Stream, derived_seed
from zoo_bridge.league.meta_game import GameLike, MetaGame, Mixture, PoolLike
from zoo_bridge.league.oracles import OracleLike, find_oracle, responses
from zoo_bridge.policies import Policy
from zoo_bridge.pools.teams import TeamsLike
from zoo_bridge.selfplay.matches import MAX_EPISODES, play_matches
from zoo_bridge.training.executors import Executor


class LowerBound(NamedTuple):
    """An estimate of a lower bound on NashConv: a better response may gain much more.

    Attributes:
        value: The sum of the `gains` that are positive.
        standard_error: That of `value`, or of the sum of all gains if none is positive.
        gains: For each side, its response's mean return less its mixture's.
        responses: For each side, the policy that was found.
    """

    value: float
    standard_error: float
    gains: dict[str, float]
    responses: dict[str, Policy]

    def __repr__(self) -> str:
        error = f"standard error {self.standard_error:.2g}"
        return f"<NashConv is at least {self.value:.4g} (lower bound, {error})>"


def nash_conv_lower_bound(
    game: GameLike,
    pool: PoolLike,
    oracle: OracleLike = "sb3",
    episodes: int = 10_000,
    seed: int = 0,
    *,
    teams: TeamsLike | None = None,
    executor: Executor | None = None,
) -> LowerBound:
    """Train a response for each side, and measure its gain on fresh games.

    Args:
        game: The bare game.
        pool: A `Population` with its mixture or one policy, or `{side: either}`.
        oracle: As for `psro`.
        episodes: Games for each response, and for the mixtures against each other.
        seed: Decides the training and the games.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        executor: Where the responses are trained.

    Returns:
        The bound with its standard error, and each side's gain and response.

    Raises:
        IncompatibleError: A population is for other spaces or another side.
        InvalidArgumentError: `oracle` is none of those, or a count is out of range.
    """
    meta_game = MetaGame.of(game, pool, teams)
    episodes = whole_number("episodes", episodes, 2, MAX_EPISODES)
    seed = whole_number("seed", seed, minimum=0)
    found = responses(meta_game, find_oracle(oracle), derived_seed(seed, "responses"), executor)
    mixtures = meta_game.mixtures
    before = _returns(meta_game, mixtures, episodes, derived_seed(seed, "mixtures"))
    after = np.empty_like(before)
    for index, (side, policy) in enumerate(found.items()):
        deviating = {**mixtures, side: {"the response": (policy, 1.0)}}
        own_seed = derived_seed(seed, "response", index)
        after[:, index] = _returns(meta_game, deviating, episodes, own_seed)[:, index]
    gains = (after - before).mean(axis=0)
    # In a zero-sum game, the mixtures' noise cancels only if both sides' gains are counted.
    counted = gains > 0 if gains.max() > 0 else np.ones(len(gains), bool)
    error = (after - before)[:, counted].sum(axis=1).std(ddof=1) / np.sqrt(episodes)
    by_side = dict(zip(found, gains.tolist(), strict=True))
    return LowerBound(float(gains.clip(0).sum()), float(error), by_side, found)


def _returns(
    meta_game: MetaGame, mixtures: dict[str, Mixture], episodes: int, seed: int
) -> np.ndarray:
    generator, lineups, drawn = Stream.LINEUPS.generator(seed), [], []
    for mixture in mixtures.values():
        lineups.append({name: policy for name, (policy, _) in mixture.items()})
        shares = np.array([share for _, share in mixture.values()])
        drawn.append(generator.choice(len(shares), episodes, p=shares / shares.sum()))
    pairings = np.column_stack(drawn)
    played = play_matches(meta_game.game, lineups, pairings, seed=seed, teams=meta_game.teams)
    return played.returns.astype(float)
