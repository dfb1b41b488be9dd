"""A policy as a pool keeps it: a frozen copy that has not diverged, and that fits the game."""

import dataclasses
import uuid
from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space

from zoo_bridge._compat import computes_nan
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import is_key
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.policies import HostPolicy, JaxPolicy, NormalizedPolicy, Policy, as_policy
from zoo_bridge.policies.inputs import Inputs, Wrappers
from zoo_bridge.policies.normalized import without_normalizer
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.simple import own_copy
from zoo_bridge.policies.torch_state import as_array, read_tensors
from zoo_bridge.pools.teams import Role


@dataclasses.dataclass(eq=False)
class Entry:
    """A policy under an id. New weights under an old id make a new entry.

    Attributes:
        id: The user's name for it. It stays when the weights are replaced.
        serial: Names these weights in compiled code, as a number that its pool never uses again.
        uid: Names these weights in files and saved states, for every pool and process.
    """

    id: str
    policy: Policy
    serial: int
    pinned: bool = False
    tags: dict[str, Any] = dataclasses.field(default_factory=dict)
    uid: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def on_host(self) -> bool:
        return isinstance(self.policy, HostPolicy)

    @cached_property
    def weights(self) -> list[np.ndarray]:
        return [np.asarray(leaf) for leaf in jax.tree.leaves(self.policy)]

    @cached_property
    def architecture(self) -> Hashable:
        """Equal for entries that can share compiled code."""
        # All host policies are one callback, as long as they take inputs of one shape.
        tree = self.policy.initial_memory() if self.on_host else self.policy
        leaves, structure = jax.tree.flatten(tree)
        shapes = tuple((x.shape, x.dtype) for x in map(np.asarray, leaves))
        return self.on_host, self.policy.reads_state, structure, shapes

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


class PolicyValidator:
    """Checks policies against one pair of spaces, and makes their entries.

    Args:
        masked: Whether the game has action masks. A pool that was loaded without its game does not
            know, and takes a policy that fits either way.
        wrappers: The game's, as `wrappers_in_play` gives them, or None if they are not known.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        masked: bool | None,
        wrappers: Wrappers | None = None,
    ) -> None:
        self._spaces, self._masked = (observation_space, action_space), masked
        self._wrappers = wrappers
        self._fitting: set[Hashable] = set()  # the architectures that have passed

    def entry(self, policy_id: str, source: object, serial: int) -> Entry:
        """A frozen copy of anything that `as_policy` takes, or an error that names the id."""
        policy = as_policy(source).fitted(*self._spaces)
        if self._wrappers is not None:
            record, masked = policy.trained_on, self._masked is not False
            record.require_game(self._wrappers, masked, repr(policy_id), "the pool's game")
            is_network = isinstance(without_normalizer(policy), SB3Policy | HostedSB3Policy)
            if is_network and record.wrappers is None:  # from now on, it has the pool's
                policy = policy.with_inputs(Inputs(self._wrappers))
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

    def meet(self, wrappers: Wrappers, masked: bool, entries: Iterable[Entry]) -> None:
        """Check what the pool holds against the game that it is to play, and all that follows."""
        for entry in entries:
            entry.policy.trained_on.require_game(wrappers, masked, repr(entry.id), "this game")
        self._wrappers = wrappers
        self._masked = masked if self._masked is None else self._masked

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
        weights += jax.tree.leaves([read_tensors(inner.player), getattr(inner, "normalizer", ())])
    else:
        weights += inner.weights if isinstance(inner, JaxPolicy) else jax.tree.leaves(inner)
    arrays = [np.asarray(leaf) for leaf in weights if not is_key(leaf)]
    non_finite = [
        array[~np.isfinite(array)] for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)
    ]
    if not any(map(len, non_finite)):
        return
    # Minus infinity is also how a table of logits, or a mask among torch's buffers, says "never".
    if all((part == -np.inf).all() for part in non_finite) and not _gives_nan(policy, role):
        return
    raise InvalidArgumentError(
        f"The weights of {subject} hold NaN or infinity, so its training has diverged. "
        "Use an earlier checkpoint instead."
    )


def _gives_nan(policy: Policy, role: Role) -> bool:
    if isinstance(inner := without_normalizer(policy), HostedSB3Policy):
        return not all(np.isfinite(as_array(one)).all() for one in inner.player.parameters())
    if isinstance(inner, SB3Policy):
        blank = placeholder(role.observation_space)
        outputs = policy.forward(policy.initial_memory(), blank)  # type: ignore[attr-defined]
        return any(np.isnan(leaf).any() for leaf in jax.tree.leaves(outputs))
    return role.can_try(policy) and computes_nan(role.trial, policy)
