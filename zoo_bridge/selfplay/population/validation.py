"""What a policy must be before a pool takes it: a frozen copy, not diverged, that fits the game."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from zoo_bridge._compat import computes_nan
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import is_key
from zoo_bridge.policies import HostPolicy, JaxPolicy, NormalizedPolicy, Policy
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.simple import own_copy
from zoo_bridge.policies.torch_state import read_tensors
from zoo_bridge.selfplay.population.entry import Entry
from zoo_bridge.selfplay.snapshots import frozen_policy
from zoo_bridge.selfplay.teams import Role


class PolicyValidator:
    """Checks policies against one pair of spaces, and makes their entries.

    Args:
        masked: Whether the game has action masks. A pool that was loaded without its game does not
            know, and takes a policy that fits either way.
    """

    def __init__(self, observation_space: Space, action_space: Space, masked: bool | None) -> None:
        self._spaces, self._masked = (observation_space, action_space), masked
        self._fitting: set[Hashable] = set()  # the architectures that have passed

    def entry(self, policy_id: str, source: object, serial: int) -> Entry:
        """A frozen copy of anything that `as_policy` takes, or an error that names the id."""
        policy = frozen_policy(source).fitted(*self._spaces)
        if not isinstance(policy, HostPolicy):
            if any(map(is_key, jax.tree.leaves(policy))):
                raise InvalidArgumentError(
                    f"The weights or hidden state of {policy_id!r} hold a JAX key, which a pool "
                    "cannot stack. Keep jax.random.key_data(key), or use the key that each step "
                    "is given."
                )
            policy = jax.tree.map(own_copy, policy)
        entry = Entry(policy_id, policy, serial)
        if entry.architecture not in self._fitting:
            self._require_fit(entry)
            self._fitting.add(entry.architecture)
        require_finite(policy, Role(*self._spaces, bool(self._masked)), repr(policy_id))
        return entry

    def _require_fit(self, entry: Entry) -> None:
        try:
            Role(*self._spaces, bool(self._masked)).require_fit(entry.id, entry.policy)
        except IncompatibleError:
            if self._masked is not None:
                raise
            Role(*self._spaces, True).require_fit(entry.id, entry.policy)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fitting": set()}


def require_finite(policy: Policy, role: Role, subject: str) -> None:
    """Refuse a policy whose training has diverged."""
    weights: list[jax.Array | np.ndarray] = []
    inner = policy
    while isinstance(inner, NormalizedPolicy):
        inner, weights = inner.policy, weights + jax.tree.leaves(inner.normalizer)
    if isinstance(inner, HostPolicy):
        weights += jax.tree.leaves([read_tensors(inner.player), getattr(inner, "statistics", ())])
    else:
        weights += inner.weights if isinstance(inner, JaxPolicy) else jax.tree.leaves(inner)
    arrays = [np.asarray(leaf) for leaf in weights if not is_key(leaf)]
    non_finite = [
        array[~np.isfinite(array)] for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)
    ]
    if not any(map(len, non_finite)):
        return
    # Minus infinity is also how a table of logits, or a mask among torch's buffers, says "never".
    if all((part == -np.inf).all() for part in non_finite) and not (
        isinstance(inner, SB3Policy | HostedSB3Policy) or _gives_nan(policy, role)
    ):
        return
    raise InvalidArgumentError(
        f"The weights of {subject} hold NaN or infinity, so its training has diverged. "
        "Use an earlier checkpoint instead."
    )


def _gives_nan(policy: Policy, role: Role) -> bool:
    return role.can_try(policy) and computes_nan(role.trial, policy)
