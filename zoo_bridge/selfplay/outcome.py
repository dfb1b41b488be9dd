"""The result of an episode: who won, the game's own figures, and when there is no result."""

from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, PyTree, TimeStep
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import is_key
from zoo_bridge.pools.teams import Teams, agent_rows

OutcomeRule = Callable[[Array, Array], Array]
WIN_FLAG = "won_episode"
# This info is about one step, and so says nothing about an episode.
_SHAPED_REWARD = "shaped_reward"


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
    """1, 0 or -1 as the seat's return beats the best other side's."""
    own = returns[seat]
    best_other = jnp.where(jnp.arange(len(returns)) == seat, -jnp.inf, returns).max()
    return jnp.where(jnp.isclose(own, best_other, rtol=1e-6, atol=0), 0, jnp.sign(own - best_other))


def win_flag(game: Env, last: TimeStep) -> Array | None:
    """The game's own word on who won, if it has one: a flag for each agent, or for its one team."""
    flag = last.agent_info.get(WIN_FLAG, last.info.get(WIN_FLAG))
    shape = getattr(flag, "shape", None)
    fits = shape == (len(game.agents),) or (shape == () and len(game.teams) == 1)
    return flag if fits else None


def side_outcomes(game: Env, teams: Teams, returns: Array, last: TimeStep) -> Array:
    """Each side's default outcome: by the game's win flag, or else by the sides' `returns`.

    It is NaN for a side that has neither a rival nor a flag of its own.
    """
    flag, alone = win_flag(game, last), len(teams) == 1
    if alone and (flag is None or len(game.teams) > 1):
        return jnp.full(1, jnp.nan, jnp.float32)
    if flag is None:
        return jnp.stack([compare_returns(returns, jnp.int32(seat)) for seat in range(len(teams))])
    flags = jnp.broadcast_to(flag, len(game.agents)).astype(bool)
    won = jnp.stack([flags[agent_rows(game, side)].any() for side in teams.values()])
    # A team that plays against the game itself cannot draw.
    lost = won.any() | alone | (flag.ndim == 0)
    return jnp.where(won, 1, jnp.where(lost, -1, 0)).astype(jnp.float32)


def side_metrics(game: Env, teams: Teams, last: TimeStep) -> dict[str, Array]:
    """The numbers in the infos of an episode's `last` step, each as float32 `[sides]`.

    A side has the mean of its agents' `agent_info`, and all sides have the same `info`.
    """
    agents = len(game.agents)
    by_agent = {name: jnp.full(agents, one) for name, one in _numbers(last.info, ())}
    by_agent |= dict(_numbers(last.agent_info, (agents,)))
    return {name: side_returns(game, teams, values) for name, values in by_agent.items()}


def _numbers(infos: Mapping[str, PyTree], shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    for path, leaf in jax.tree.leaves_with_path(infos):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        if jnp.shape(leaf) == shape and not is_key(leaf) and name != _SHAPED_REWARD:
            yield name, jnp.asarray(leaf, jnp.float32)


def all_finite(tree: PyTree) -> Array:
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], bool).all()


def not_finite(game: Env, field: str, where: str) -> IncompatibleError:
    """The error for a game that cannot be scored, since leaving it out would bias the rest."""
    return IncompatibleError(
        f"{game.name} gave NaN or infinity as {field} {where}, so that game has no result. "
        "Check the game's options and its code."
    )


def rule_gave_nan(returns: np.ndarray) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"outcome= gave NaN for the returns {returns.tolist()}. It must give a number from -1 to 1."
    )
