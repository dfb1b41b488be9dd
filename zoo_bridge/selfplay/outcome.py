"""Who won."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.selfplay.sides import Teams, agent_rows

OutcomeRule = Callable[[Array, Array], Array]


def side_returns(game: Env, teams: Teams, returns: Array) -> Array:
    """Each side's mean of its agents' returns."""
    return jnp.stack([returns[agent_rows(game, side)].mean() for side in teams.values()])


def checked_rule(rule: OutcomeRule, sides: int) -> OutcomeRule:
    """`rule`, if it turns the returns of so many sides into one number."""
    expected = "outcome must be a JAX function of (returns, seat) that gives one number"
    returns, seat = jax.ShapeDtypeStruct((sides,), np.float32), jax.ShapeDtypeStruct((), np.int32)
    try:
        result = jax.eval_shape(lambda *given: jnp.asarray(rule(*given)), returns, seat)
    except Exception as error:
        raise InvalidArgumentError(f"{expected}, but {rule!r} fails: {error}") from error
    if result.shape:
        raise InvalidArgumentError(f"{expected}, but {rule!r} gives the shape {result.shape}.")
    return rule


def compare_returns(returns: Array, seat: Array) -> Array:
    """The default outcome: 1, 0 or -1 as the seat's return beats the best other side's."""
    own = returns[seat]
    best_other = jnp.where(jnp.arange(len(returns)) == seat, -jnp.inf, returns).max()
    return jnp.where(jnp.isclose(own, best_other, rtol=1e-6, atol=0), 0, jnp.sign(own - best_other))
