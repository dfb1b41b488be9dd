"""Chooses an action from an actor's outputs as SB3's `predict` does, but never a masked one."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.policies.sb3.architecture import Architecture

Outputs = dict[str, Array]


def choose(architecture: Architecture, outputs: Outputs, mask: Array | None, key: Array) -> Array:
    """One action in the model's own action space."""
    actions = architecture.interface.actions
    if not actions.choices:
        return _continuous(architecture, outputs, key).reshape(actions.shape)
    components = _components(architecture, outputs, mask)
    if architecture.deterministic:
        choices = [_best(logits, legal) for logits, legal in components]
    else:
        units = jax.random.uniform(key, (len(components),), jnp.float32)
        choices = [
            draw(_odds(outputs, logits, legal), unit)
            for (logits, legal), unit in zip(components, units, strict=True)
        ]
    return jnp.stack(choices).astype(jnp.int32).reshape(actions.shape)


def probabilities(architecture: Architecture, outputs: Outputs, mask: Array | None) -> Array:
    """The probabilities with which `choose` takes each choice of each component."""
    if not architecture.interface.actions.choices:
        raise UnsupportedError("A policy with continuous actions has no action probabilities.")
    parts = []
    for logits, legal in _components(architecture, outputs, mask):
        if architecture.deterministic:
            parts.append(jax.nn.one_hot(_best(logits, legal), len(logits), dtype=logits.dtype))
        else:
            odds = _odds(outputs, logits, legal)
            parts.append(odds / odds.sum())
    return jnp.concatenate(parts)


def _components(
    architecture: Architecture, outputs: Outputs, mask: Array | None
) -> list[tuple[Array, Array]]:
    choices = architecture.interface.actions.choices
    logits = outputs["logits"].reshape(sum(choices))
    legal = jnp.ones(logits.shape, bool) if mask is None else jnp.asarray(mask, bool)
    if legal.shape != logits.shape:
        raise IncompatibleError(
            f"The actions {architecture.interface.actions} take an action mask of shape "
            f"{logits.shape}, not {legal.shape}."
        )
    cuts = np.cumsum(choices)[:-1]
    return list(zip(jnp.split(logits, cuts), jnp.split(legal, cuts), strict=True))


def _best(logits: Array, legal: Array) -> Array:
    top = jnp.where(legal, logits, -jnp.inf).max()
    return jnp.argmax(legal & ~(logits < top))


def _odds(outputs: Outputs, logits: Array, legal: Array) -> Array:
    """Proportional to the probabilities, and exactly 0 where masked."""
    if "epsilon" in outputs:
        greedy = jnp.arange(len(logits)) == _best(logits, legal)
        odds = outputs["epsilon"] / legal.sum() + (1 - outputs["epsilon"]) * greedy
    else:
        odds = jnp.exp(logits - jnp.where(legal, logits, -jnp.inf).max())
    return jnp.where(legal, odds, 0)


def draw(odds: Array, unit: Array) -> Array:
    """The index that the uniform number `unit` selects, with probabilities in ratio to `odds`."""
    index, total = jnp.arange(len(odds)), jnp.cumsum(odds)
    possible = odds != 0
    # Rounding or a NaN can leave no sum above the threshold: then the last possible one is taken.
    last = jnp.where(possible, index, 0).max()
    return jnp.where(possible & (total > unit * total[-1]), index, last).min()


def _continuous(architecture: Architecture, outputs: Outputs, key: Array) -> Array:
    actions = architecture.interface.actions
    low, high = np.array([actions.low, actions.high], np.float32)
    value = outputs["mean"].reshape(len(actions.low))
    if "std" in outputs and not architecture.deterministic:
        value = value + outputs["std"] * jax.random.normal(key, value.shape, value.dtype)
    if architecture.squash:
        value = low + 0.5 * (jnp.tanh(value) + 1) * (high - low)
    return jnp.clip(value, low, high)
