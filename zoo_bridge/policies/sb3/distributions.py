"""SB3's action distributions in JAX, from the outputs of a traced network.

Opponents choose one action at a time, as `predict` does but never a masked one. Learners draw and
evaluate batches, in which an action is a flat row, as in SB3's buffer.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.policies.sb3.architecture import Architecture
from zoo_bridge.policies.sb3.operations import EXACT, tanh

Outputs = Mapping[str, Array]

MASKED_LOGIT = -1e8  # as in sb3-contrib
_LOWEST_LOGIT = -1e30  # stands for minus infinity, which would make the entropy NaN
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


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
            _draw(_odds(outputs, logits, legal), unit)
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


def _draw(odds: Array, unit: Array) -> Array:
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
        value = jnp.tanh(value)
    if architecture.rescale:
        value = low + 0.5 * (value + 1) * (high - low)
    return jnp.clip(value, low, high)


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Independent components, each with so many choices."""

    choices: tuple[int, ...]

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        """The random numbers that `sample` turns into actions."""
        return jax.random.uniform(key, shape, jnp.float32)

    def sample(self, outputs: Outputs, mask: Array | None, noise: Array) -> Array:
        parts = zip(self._log_probs(outputs, mask), noise.T, strict=True)
        chosen = [jax.vmap(_draw, (1, 0))(jnp.exp(log_probs), unit) for log_probs, unit in parts]
        return jnp.stack(chosen, axis=1).astype(jnp.int32)

    def evaluate(self, outputs: Outputs, mask: Array | None, actions: Array) -> tuple[Array, Array]:
        """The actions' log-probabilities, and the entropies."""
        log_prob = entropy = jnp.zeros(len(actions), jnp.float32)
        for log_probs, action in zip(self._log_probs(outputs, mask), actions.T, strict=True):
            # The gradient of a gather would be a scatter, which is slow.
            taken = jnp.arange(len(log_probs))[:, None] == action
            log_prob += jnp.where(taken, log_probs, 0).sum(0)
            entropy -= (jnp.exp(log_probs) * log_probs).sum(0)
        return log_prob, entropy

    def _log_probs(self, outputs: Outputs, mask: Array | None) -> list[Array]:
        """`[choices, batch]` for each component: the long axis last fills the vector lanes."""
        logits = outputs["logits"].T
        logits = jnp.where(logits < _LOWEST_LOGIT, _LOWEST_LOGIT, logits)
        if mask is not None:
            logits = jnp.where(mask.T, logits, MASKED_LOGIT)
        parts = jnp.split(logits, np.cumsum(self.choices)[:-1])
        return [jax.nn.log_softmax(part, axis=0) for part in parts]


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """Independent normal components. Under gSDE, the noise is a linear map of a hidden layer.

    Attributes:
        squash: Whether tanh follows. SB3 corrects the density at the action itself, and under gSDE
            at one that is kept off the bounds.
        epsilon: Keeps that correction finite.
    """

    squash: Literal["no", "at the action", "off the bounds"] = "no"
    epsilon: float = 0.0

    def noise(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(key, shape, jnp.float32)

    def sample(self, outputs: Outputs, mask: Array | None, noise: Array) -> Array:
        if "latent" in outputs:
            matrices = outputs["noise_std"] * noise
            noise = jnp.einsum("bl,bla->ba", outputs["latent"], matrices, precision=EXACT)
        else:
            noise = outputs["std"] * noise
        return outputs["mean"] + noise if self.squash == "no" else tanh(outputs["mean"] + noise)

    def evaluate(self, outputs: Outputs, mask: Array | None, actions: Array) -> tuple[Array, Array]:
        """As for `Categorical`. A squashed one's entropy has no formula, so SB3 samples it."""
        std, drawn = outputs["std"], actions
        if self.squash != "no":
            reach = 1 - np.finfo(np.float32).eps
            inside = actions.clip(-reach, reach)
            drawn = 0.5 * (jnp.log1p(inside) - jnp.log1p(-inside))
            actions = actions if self.squash == "at the action" else inside
        log_scale = (jnp.log(std) + _LOG_SQRT_TAU).sum(-1)
        log_prob = -0.5 * jnp.square((drawn - outputs["mean"]) / std).sum(1) - log_scale
        if self.squash == "no":
            return log_prob, jnp.broadcast_to(log_scale + actions.shape[1] / 2, log_prob.shape)
        # The minimum makes XLA round the square as torch does, which matters near the bounds.
        log_prob -= jnp.log(1 - jnp.minimum(actions**2, 1) + self.epsilon).sum(1)
        return log_prob, -log_prob
