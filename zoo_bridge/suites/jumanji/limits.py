"""Telling a time limit from an end by the rules. Most Jumanji games give discount 0 for both."""

from numbers import Integral
from typing import Any

import jax.numpy as jnp
from jax import Array

from zoo_bridge.core.batching import strongly_typed, when
from zoo_bridge.core.env import State
from zoo_bridge.suites._foreign import layers


def one_step_longer(upstream: Any) -> Any:
    """A copy of the stack with a later `time_limit`, or None where the game has no such number."""
    *wrappers, game = layers(upstream)
    if not isinstance(vars(game).get("time_limit"), Integral):
        return None
    longer = _copy(game, time_limit=game.time_limit + 1)
    for wrapper in reversed(wrappers):
        longer = _copy(wrapper, _env=longer)
    return longer


def step_to_limit(
    upstream: Any, longer: Any, state: State, action: Any
) -> tuple[State, Any, Array]:
    """The next state, a timestep with discount 0 only by the rules, and whether it is the last."""
    # Each call gets a copy of the state, because some games write into the one that they get.
    if longer is not None and _only_ends_by_limit(upstream, state):
        state, timestep = longer.step(strongly_typed(state), action)
        return state, timestep, timestep.last() | (state.step_count >= upstream.time_limit)
    stepped, timestep = upstream.step(strongly_typed(state), action)
    if longer is not None:

        def discount_by_the_rules() -> Array:
            return jnp.asarray(longer.step(strongly_typed(state), action)[1].discount, jnp.float32)

        discount = jnp.asarray(timestep.discount, jnp.float32)
        ended = timestep.last() & ~discount.any()
        timestep = timestep.replace(discount=when(ended, discount_by_the_rules, discount))
    return stepped, timestep, timestep.last()


def _only_ends_by_limit(upstream: Any, state: State) -> bool:
    """Whether the limit is known to change nothing else, so that one call of `step` will do."""
    stock = all(type(layer).__module__.startswith("jumanji.") for layer in layers(upstream))
    # SearchAndRescue, whose rewards may shrink toward the limit, is the one without a step_count.
    return stock and hasattr(state, "step_count")


def _copy(layer: Any, **changes: Any) -> Any:
    clone = object.__new__(type(layer))
    vars(clone).update(vars(layer), **changes)
    return clone
