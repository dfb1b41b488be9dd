"""What it takes for Stable-Baselines3 to learn any game."""

import contextlib
from collections.abc import Iterator

import numpy as np
from gymnasium.spaces import Box

from zoo_bridge.core import Env, Wrapper
from zoo_bridge.core.errors import import_extra
from zoo_bridge.core.spaces import bounds, space_leaves
from zoo_bridge.wrappers import NormalizeVecReward, RunningNormalizeObservation


def for_training(env: Env, gamma: float) -> Env:
    """`env` as slots, with its rewards and any large observations on a scale of 1."""
    if env.turn_based:
        env = _AllAtOnce(env)
    leaves = [leaf for _, leaf in space_leaves(env.observation_space(env.agents[0]))]
    if any(map(_needs_scaling, leaves)):
        env = RunningNormalizeObservation(env)
    return NormalizeVecReward(env, gamma)


class _AllAtOnce(Wrapper):
    """Teammates who take turns, as slots that all step. The action of one who waits is ignored."""

    turn_based = False
    changes_play = False


def _needs_scaling(space: object) -> bool:
    # SB3 scales pictures itself.
    if not isinstance(space, Box) or is_picture(space):
        return False
    return bool(np.abs(np.array(bounds(space), float)).max() > 1)


def is_picture(space: Box) -> bool:
    """Whether SB3 may take it for one."""
    return len(space.shape) == 3 and space.dtype == np.uint8


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """A block in which torch has so many threads. More than one slow a small network down."""
    torch = import_extra("torch", "sb3", "Training")
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
