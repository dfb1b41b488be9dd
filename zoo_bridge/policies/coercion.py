"""Whatever a user offers as an opponent, as a `Policy`."""

import dataclasses
import os
from typing import Any

from zoo_bridge.core.errors import InvalidArgumentError, UnsupportedError
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.host import HostPolicy
from zoo_bridge.policies.malib import MalibPolicy
from zoo_bridge.policies.normalized import NormalizedPolicy
from zoo_bridge.policies.sb3.conversion import from_sb3, is_sb3
from zoo_bridge.policies.sb3.network import SB3Policy


def as_policy(opponent: Any) -> Policy:
    """Convert any kind of opponent to a `Policy`, with default settings.

    Args:
        opponent: A `Policy`, which is returned as it is. An SB3 model, its policy or the path of
            its `.zip` goes through `from_sb3`. An object with MALib's `compute_action` becomes a
            `MalibPolicy`, and a Python function a `HostPolicy`.

    Raises:
        InvalidArgumentError: If it is none of these.
    """
    if isinstance(opponent, Policy):
        return opponent
    if isinstance(opponent, type):
        raise InvalidArgumentError(
            f"{opponent.__name__} is a class. Pass an instance: {opponent.__name__}(...)."
        )
    if isinstance(opponent, str | os.PathLike) or is_sb3(opponent):
        return from_sb3(opponent)
    if callable(getattr(opponent, "compute_action", None)):
        return MalibPolicy(opponent)
    if callable(opponent):
        return HostPolicy(opponent)
    raise InvalidArgumentError(
        f"A {type(opponent).__name__} cannot play. Pass a Policy such as JaxPolicy(apply, params), "
        "an SB3 model or the path of its .zip, an object with MALib's compute_action, or a "
        "function of (observation, mask)."
    )


def as_greedy(policy: Policy) -> Policy:
    """An SB3 policy that takes its most likely action."""
    if isinstance(policy, NormalizedPolicy):
        return policy.replace(policy=as_greedy(policy.policy))
    if not isinstance(policy, SB3Policy):
        raise UnsupportedError(
            f"Only an SB3 policy can play greedily, not a {type(policy).__name__}."
        )
    return policy.replace(architecture=dataclasses.replace(policy.architecture, deterministic=True))
