"""Matchmakers whose arms are the opponents and whose reward is the learner's loss."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from zoo_bridge.core.errors import real_number
from zoo_bridge.policies.policy_info import (
    BanditPolicyType,
    InfoFields,
    PerArmPolicyInfo,
    PolicyInfo,
    bandit_policy_uniform_mask,
    populate_policy_info,
    set_bandit_policy_type,
)
from zoo_bridge.policies.selection import masked_argmax
from zoo_bridge.selfplay.matchmaking.base import Matchmaker, Spec
from zoo_bridge.selfplay.matchmaking.estimates import Estimates, chance_of_highest, estimate

_argmax = jax.jit(masked_argmax)
_populate = jax.jit(populate_policy_info, static_argnums=(4, 5))
_ALWAYS_REPORTED = (InfoFields.PREDICTED_REWARDS_MEAN, InfoFields.BANDIT_POLICY_TYPE)
_TIE = 1e-6  # wider than float32 can tell apart, so rounding never picks between equal arms


class _Move(NamedTuple):
    """What one choice maximises, and over which arms."""

    values: np.ndarray
    allowed: np.ndarray | None = None
    exploring: bool = False


def _padded(per_arm: np.ndarray) -> np.ndarray:
    """Zeros up to a power of two of arms, so that a growing pool seldom compiles."""
    missing = max(16, 1 << (len(per_arm) - 1).bit_length()) - len(per_arm)
    return np.pad(per_arm, [(0, missing)] + [(0, 0)] * (per_arm.ndim - 1))


def _best(values: np.ndarray, allowed: np.ndarray | None = None) -> int:
    allowed = np.ones(len(values), bool) if allowed is None else allowed
    return int(_argmax(_padded(values), _padded(allowed)))


def _tied_for_best(values: np.ndarray) -> np.ndarray:
    return values >= values[_best(values)] - _TIE


class Bandit(Matchmaker):
    """A rule of choice over estimates of the learner's loss against each opponent.

    Args:
        linear: Share a linear model over the opponents' age and rating, so that a new snapshot
            starts from an informed estimate. Its own games then take over.
    """

    _policy_type: ClassVar[BanditPolicyType] = BanditPolicyType.GREEDY

    def __init__(self, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        self.linear = bool(linear)

    def weights(self, spec: Spec) -> ArrayLike:
        return self._distribution(estimate(self._results, self.linear))

    @abstractmethod
    def _distribution(self, arms: Estimates) -> np.ndarray:
        """Weights in proportion to the chance that `_move` leads to each arm."""

    def _move(self, arms: Estimates, generator: np.random.Generator) -> _Move:
        # The largest log-weight after Gumbel noise is a draw in proportion to the weights.
        weights = self._distribution(arms)
        noisy = np.log(np.where(weights > 0, weights, 1)) + generator.gumbel(size=len(weights))
        return _Move(noisy, weights > 0)

    def _maximised(self, arms: Estimates, move: _Move) -> dict[str, np.ndarray]:
        """The field of the report that holds what the rule maximised, if it has one."""
        return {}

    def _draw(
        self, probabilities: np.ndarray, generator: np.random.Generator
    ) -> tuple[int, PolicyInfo | PerArmPolicyInfo]:
        arms = estimate(self._results, self.linear)
        move = self._move(arms, generator)
        index = _best(move.values, move.allowed)
        maximised = self._maximised(arms, move)
        info = _populate(
            _padded(arms.features),
            index,
            _padded(next(iter(maximised.values()), arms.mean)),
            _padded(arms.mean),
            (*_ALWAYS_REPORTED, *maximised),
            self.linear,
        )
        kind = bandit_policy_uniform_mask(np.array([self._policy_type], np.int32), move.exploring)
        info = jax.device_get(set_bandit_policy_type(info, kind))
        per_arm = (InfoFields.PREDICTED_REWARDS_MEAN, *maximised)
        unpadded = {field: getattr(info, field)[: len(probabilities)] for field in per_arm}
        return index, info._replace(log_probability=np.log(probabilities[index]), **unpadded)


class EpsilonGreedy(Bandit):
    """The hardest opponent, but any with probability `epsilon`. Equals share alike."""

    def __init__(self, epsilon: float = 0.1, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.epsilon = real_number("epsilon", epsilon, 0, 1)

    def _distribution(self, arms: Estimates) -> np.ndarray:
        best = _tied_for_best(arms.mean)
        return self.epsilon / len(best) + (1 - self.epsilon) * best / best.sum()

    def _move(self, arms: Estimates, generator: np.random.Generator) -> _Move:
        exploring = generator.random() < self.epsilon
        candidates = None if exploring else _tied_for_best(arms.mean)
        return _Move(generator.random(len(arms.mean)), candidates, exploring)


class Boltzmann(Bandit):
    """A softmax of the estimated losses over `temperature`."""

    _policy_type = BanditPolicyType.BOLTZMANN

    def __init__(
        self, temperature: float = 0.1, *, linear: bool = False, decay: float = 0.99
    ) -> None:
        super().__init__(linear=linear, decay=decay)
        self.temperature = real_number("temperature", temperature, 1e-9)

    def _distribution(self, arms: Estimates) -> np.ndarray:
        return softmax(arms.mean / self.temperature)


class UCB(Bandit):
    """The highest estimate plus `alpha` standard deviations. Equals share alike."""

    def __init__(self, alpha: float = 2.0, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.alpha = real_number("alpha", alpha, 0)

    def _optimistic(self, arms: Estimates) -> np.ndarray:
        return arms.mean + self.alpha * arms.deviation

    def _distribution(self, arms: Estimates) -> np.ndarray:
        return _tied_for_best(self._optimistic(arms)).astype(float)

    def _maximised(self, arms: Estimates, move: _Move) -> dict[str, np.ndarray]:
        return {InfoFields.PREDICTED_REWARDS_OPTIMISTIC: self._optimistic(arms)}


class Thompson(Bandit):
    """The highest of one draw from each arm's belief, whose deviation is scaled by `alpha`."""

    def __init__(self, alpha: float = 1.0, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.alpha = real_number("alpha", alpha, 1e-3)

    def _distribution(self, arms: Estimates) -> np.ndarray:
        return chance_of_highest(arms.mean, self.alpha * arms.deviation)

    def _move(self, arms: Estimates, generator: np.random.Generator) -> _Move:
        return _Move(generator.normal(arms.mean, self.alpha * arms.deviation))

    def _maximised(self, arms: Estimates, move: _Move) -> dict[str, np.ndarray]:
        return {InfoFields.PREDICTED_REWARDS_SAMPLED: move.values}


class Falcon(Bandit):
    """Each of K arms gets `1 / (K + gamma * its gap to the best)`, and the best gets the rest.

    Args:
        gamma: Default: the square root of K times the decayed number of games.
    """

    _policy_type = BanditPolicyType.FALCON

    def __init__(
        self, gamma: float | None = None, *, linear: bool = False, decay: float = 0.99
    ) -> None:
        super().__init__(linear=linear, decay=decay)
        self.gamma = None if gamma is None else real_number("gamma", gamma, 0)

    def _distribution(self, arms: Estimates) -> np.ndarray:
        count, best = len(arms.mean), _best(arms.mean)
        gamma = np.sqrt(count * arms.games.sum()) if self.gamma is None else self.gamma
        probabilities = 1 / (count + gamma * (arms.mean.max() - arms.mean))
        probabilities[best] += 1 - probabilities.sum()
        return probabilities
