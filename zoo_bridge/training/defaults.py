"""The default settings for each kind of game, in runs and leagues alike."""

import math
from typing import Any

from gymnasium import Space

from zoo_bridge.core import Env
from zoo_bridge.core.sessions import is_pure
from zoo_bridge.core.spaces import space_leaves
from zoo_bridge.experiments.settings import Settings
from zoo_bridge.training.games import has_grids, is_board_game, offers_shaping, sides_alike


def default_settings(game: Env, network: str | None = None) -> Settings:
    """Large batches and few epochs: games are cheap here, and gradient steps are not.

    `network` is the user's choice, if any.
    """
    team = max(map(len, game.teams.values()))
    ppo = {
        "n_steps": 32,
        # A team brings more samples to a rollout, and they are more alike.
        "batch_size": 1024 if team <= 3 else 512 * team,
        "n_epochs": 4 if team == 1 else 3,
        "learning_rate": 2e-3,
        # Looking less far ahead in a short game makes the returns less noisy.
        "gamma": round(min(max(1 - 2.5 / (game.time_limit or 1000), 0.9), 0.99), 3),
        "gae_lambda": 0.9,
        "clip_range": 0.2,
        "ent_coef": 0.01,
        "net_arch": [64, 64],
    }
    chosen: dict[str, Any] = {
        "copies": 128,
        "matchmaker": "uniform",
        "critic": _default_critic(game),
    }
    if chosen["critic"] == "global":
        ppo |= {"n_epochs": 2, "learning_rate": 3e-3, "ent_coef": 0.005}
    if len(game.teams) == 1 and has_grids(game.unwrapped):
        # With little chance in the game, a policy soon repeats one route.
        ppo |= {"n_epochs": 2, "gae_lambda": 0.95, "ent_coef": 0.1 if team == 1 else 0.04}
    if game.turn_based and len(game.teams) > 1:
        # The reward comes only at the end. Randomness in play leads into more positions.
        ppo |= {"n_steps": 16, "n_epochs": 2, "learning_rate": 4e-3, "net_arch": [128, 128]}
        ppo |= {"gamma": 0.99, "gae_lambda": 0.8, "ent_coef": 0.05}
        chosen["copies"] = 256
        # On a board, rare positions decide games. A Python game's run is too short to meet them.
        if has_grids(game) and is_pure(game):
            ppo["ent_coef"] = 0.3
    if is_board_game(game):
        ppo |= {"learning_rate": 2e-3, "gae_lambda": 0.6, "ent_coef": 0.3, "net_arch": [128]}
        chosen |= {"copies": 512, "matchmaker": "window", "network": "cnn"}
        if network == "mlp":
            ppo |= {"learning_rate": 1e-3, "net_arch": [256, 256, 256]}
    if not is_pure(game):  # since its steps are slow
        chosen["steps"] = 300_000
    if offers_shaping(game):
        chosen["shaping"] = 0.6
    return Settings(shared=sides_alike(game), ppo=ppo, ignore_inactive=team > 1, **chosen)


def _default_critic(game: Env) -> str:
    """Global for teammates, where the game's state is a summary and not just all observations."""
    team = max(game.teams.values(), key=len)
    if len(team) == 1 or game.state_space is None:
        return "local"
    seen = sum(_size(game.observation_space(agent)) for agent in team)
    return "global" if _size(game.state_space) < seen else "local"


def _size(space: Space) -> int:
    return sum(math.prod(leaf.shape) for _, leaf in space_leaves(space))
