"""What a policy must be before a pool takes it: a frozen copy, free of NaN, that fits the game."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.policies import HostPolicy
from zoo_bridge.policies.simple import is_key, own_copy
from zoo_bridge.selfplay.entry import Entry
from zoo_bridge.selfplay.role import Role
from zoo_bridge.selfplay.snapshots import frozen_policy


class Admission:
    """Makes entries for one pair of spaces.

    Args:
        masked: Whether the game has masks. A pool that was loaded without its game does not know,
            and takes a policy that fits either way.
    """

    def __init__(self, observation_space: Space, action_space: Space, masked: bool | None) -> None:
        self._spaces, self._masked = (observation_space, action_space), masked
        self._fitting: set[Hashable] = set()

    def entry(self, policy_id: str, source: Any, serial: int) -> Entry:
        policy = frozen_policy(source).fitted(*self._spaces)
        if not isinstance(policy, HostPolicy):
            if any(map(is_key, jax.tree.leaves(policy))):
                raise InvalidArgumentError(
                    f"The weights or memory of {policy_id!r} hold a JAX key, which a pool cannot "
                    "stack. Keep jax.random.key_data(key), or use the key that each step is given."
                )
            policy = jax.tree.map(own_copy, policy)
        entry = Entry(policy_id, policy, serial)
        if any(jnp.issubdtype(w.dtype, jnp.inexact) and np.isnan(w).any() for w in entry.weights):
            raise InvalidArgumentError(
                f"The weights of {policy_id!r} hold NaN, so its training has diverged. "
                "Add an earlier checkpoint instead."
            )
        if entry.architecture not in self._fitting:
            self._require_fit(entry)
            self._fitting.add(entry.architecture)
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
