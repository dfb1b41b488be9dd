"""What kind of game a learner faces, and the wrappers that make it learnable."""

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.spaces import bounds, space_leaves
from zoo_bridge.experiments.lineup import partner_teams
from zoo_bridge.experiments.settings import LearnerSettings, Settings
from zoo_bridge.policies.sb3.training import critic_state_space
from zoo_bridge.pools import GameRecipe
from zoo_bridge.pools.teams import Teams, first_shapes, require_bare
from zoo_bridge.runner.program import keep_programs
from zoo_bridge.storage.signature import is_known
from zoo_bridge.wrappers import NormalizeVecReward, RunningNormalizeObservation
from zoo_bridge.wrappers.rewards import ShapedReward


def sides_alike(game: Env) -> bool:
    """Whether one policy fits every side."""
    return len(set(map(len, game.teams.values()))) == 1 and alike(game, game.agents)


def has_grids(game: Env) -> bool:
    """Whether every agent observes one array of two or three axes."""
    spaces = map(game.observation_space, game.agents)
    return all(isinstance(space, Box) and len(space.shape) in (2, 3) for space in spaces)


def is_board_game(game: Env) -> bool:
    """Whether sides take turns on a grid that is large enough for convolutions to pay."""
    if not (game.turn_based and len(game.teams) > 1 and has_grids(game)):
        return False
    return min(game.observation_space(game.agents[0]).shape[:2]) >= 5  # type: ignore[index]


def offers_shaping(game: Env) -> bool:
    """Whether it has a shaped reward, and the user has not given that a weight, not even 0."""
    given = "shaped_reward_weight" in GameRecipe.of(game).options
    if given or getattr(game.unwrapped, "shaped_reward_weight", None):
        return False
    return "shaped_reward" in first_shapes(game)[1].agent_info


def learnable_recipes(bare: GameRecipe, network: str | None = None) -> list[GameRecipe]:
    """The forms in which a game can be learned: as it is given, if it can, and last the default.

    Their wrappers let a team share parameters, and opponents see them too.
    """
    env = bare.env
    require_bare(env, "Pass the game without OpponentWrapper")
    if not all(alike(env, agents) for agents in env.teams.values()):
        return [bare.wrapped(["FlattenObservation", "PadSpaces", "AddIDToObs"])]
    if network == "cnn" or all(_is_plain_box(env.observation_space(a)) for a in env.agents):
        return [bare]
    return [bare, bare.wrapped(["FlattenObservation"])]


def require_fit(game: Env, settings: LearnerSettings) -> None:
    """Refuse a critic or a network that the game has no input for."""
    if settings.critic == "global":
        critic_state_space(game)
    if settings.network == "cnn" and not has_grids(game):
        raise IncompatibleError(
            f"The network 'cnn' takes boards and grids, and {game.name} shows "
            f"{game.observation_space(game.agents[0])}. Use the network 'mlp'."
        )


def teams_in_training(game: Env, settings: Settings) -> Teams:
    """The game's own sides, or its one team as learners and partners."""
    if settings.against is None or len(game.teams) > 1:
        return game.teams
    return partner_teams(game.agents, settings.side)


def for_training(
    env: Env, gamma: float, shaped: bool = False, normalize: bool | None = None
) -> Env:
    """`env` with the wrappers that only the learner sees.

    Rewards are normalized, and so are observations, by default if they can lie beyond ±1. With
    `shaped`, the game's shaped reward is added, by the weight that `with_shaping_weight` sets.
    """
    if is_known(env):  # so that a sweep or a league compiles once
        keep_programs(env.unwrapped)
    if shaped:
        env = ShapedReward(env)
    if env.turn_based:
        env = _Simultaneous(env)
    leaves = [leaf for _, leaf in space_leaves(env.observation_space(env.agents[0]))]
    if normalize is None:
        boxes = filter(_is_plain_box, leaves)
        normalize = any(np.abs(np.array(bounds(box), float)).max() > 1 for box in boxes)
    if normalize:
        env = RunningNormalizeObservation(env)
    return NormalizeVecReward(env, gamma)


def with_shaping_weight(stack: Env, weight: float) -> Env:
    """A stack from `for_training` with another weight for its shaped reward."""
    if isinstance(stack, ShapedReward):
        return stack.replace(weight=np.float32(weight))
    assert isinstance(stack, Wrapper), "only for_training(shaped=True) adds a shaped reward"
    return stack.replace(env=with_shaping_weight(stack.env, weight))


class _Simultaneous(Wrapper):
    """Teammates who take turns all act at each step. The action of one who waits is ignored."""

    turn_based = False
    changes_play = False


def _is_plain_box(space: Space) -> bool:
    """Whether it is an array that SB3 does not take for an image, which it would divide by 255."""
    return isinstance(space, Box) and not (len(space.shape) == 3 and space.dtype == np.uint8)
