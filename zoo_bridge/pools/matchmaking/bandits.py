"""Matchmakers whose arms are the opponents and whose reward is the learner's loss."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import log_ndtr, logsumexp, softmax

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
from zoo_bridge.pools.matchmaking.base import Matchmaker, Spec
from zoo_bridge.pools.matchmaking.results import Results

_argmax = jax.jit(masked_argmax)
_populate = jax.jit(populate_policy_info, static_argnums=(4, 5))
_ALWAYS_REPORTED = (InfoFields.PREDICTED_REWARDS_MEAN, InfoFields.BANDIT_POLICY_TYPE)
_TIE = 1e-6  # wider than float32 can tell apart, so rounding never picks between equal arms
_GAME_VARIANCE = 0.25  # the most that a score from 0 to 1 can have
_ARM_VARIANCE = 1 / 12  # that of a loss rate about which nothing is known
_RESIDUAL_VARIANCE = 0.1**2  # how far an arm may lie from what its features predict
_WEIGHT_VARIANCE = 0.25**2


class Estimates(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    games: np.ndarray
    features: np.ndarray  # [arms, 2]: age and rating; [arms, 0] without the linear model


def estimate(results: Results, linear: bool) -> Estimates:
    """The posterior of `loss = 0.5 + weights @ [1, *features] + the arm's own offset`.

    Without `linear` only the offset is left, so arms learn nothing from each other.
    """
    records = list(results.records.values())
    games = np.array([record.games for record in records])
    excess = 0.5 - np.array([results.win_rate(name) for name in results.records])
    features = design = np.empty((len(records), 0))
    if linear:
        age = np.log1p(np.arange(len(records))[::-1])
        lead = (np.array([record.rating for record in records]) - results.rating()) / 400
        features = np.column_stack([age, lead])
        design = np.column_stack([np.ones(len(records)), features])
    own_variance = _RESIDUAL_VARIANCE if linear else _ARM_VARIANCE
    precision = games / (games * own_variance + _GAME_VARIANCE)
    covariance = np.linalg.inv(
        np.eye(design.shape[1]) / _WEIGHT_VARIANCE + (design.T * precision) @ design
    )
    predicted = design @ covariance @ design.T.dot(precision * excess)
    doubt = 1 - own_variance * precision  # the prediction's share in the estimate
    mean = 0.5 + doubt * predicted + (1 - doubt) * excess
    variance = doubt * own_variance + doubt**2 * ((design @ covariance) * design).sum(axis=1)
    return Estimates(np.clip(mean, 0, 1), np.sqrt(variance), games, features)


def chance_of_highest(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """For independent normal draws, the probability that each is the highest, by quadrature."""
    low, high = (mean - 7 * deviation).max(), (mean + 7 * deviation).max()
    # An arm matters only within 14 of its own deviations above `low`, so a grid that widens with
    # the distance from there resolves narrow and wide arms alike.
    scale = 7 * deviation.min()
    steps = np.linspace(0, np.arcsinh((high - low) / scale), 384)
    z = (low + scale * np.sinh(steps) - mean[:, None]) / deviation[:, None]
    log_below = log_ndtr(z)
    log_density = -0.5 * z**2 - np.log(deviation)[:, None] + np.log(np.cosh(steps))
    log_chance = logsumexp(log_density + log_below.sum(axis=0) - log_below, axis=1)
    return np.exp(log_chance - logsumexp(log_chance))


class _Reason(NamedTuple):
    maximised: Mapping[str, np.ndarray] = {}  # the values of the arms, by their field in the report
    explored: bool = False


def _padded(per_arm: np.ndarray) -> np.ndarray:
    """Zeros up to a power of two of arms, so that a growing pool seldom compiles."""
    missing = max(16, 1 << (len(per_arm) - 1).bit_length()) - len(per_arm)
    return np.pad(per_arm, [(0, missing)] + [(0, 0)] * (per_arm.ndim - 1))


def _best(values: np.ndarray) -> int:
    return int(_argmax(_padded(values), _padded(np.ones(len(values), bool))))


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
        """Weights in proportion to the chance that the rule chooses each arm."""

    def _explain(self, arms: Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        """How the rule came to an arm that was drawn from its distribution."""
        return _Reason()

    def _report(self, chosen: int, generator: np.random.Generator) -> PolicyInfo | PerArmPolicyInfo:
        arms = estimate(self._results, self.linear)
        maximised, explored = self._explain(arms, chosen, generator)
        info = _populate(
            _padded(arms.features),
            chosen,
            _padded(next(iter(maximised.values()), arms.mean)),
            _padded(arms.mean),
            (*_ALWAYS_REPORTED, *maximised),
            self.linear,
        )
        kind = bandit_policy_uniform_mask(np.array([self._policy_type], np.int32), explored)
        info = jax.device_get(set_bandit_policy_type(info, kind))
        per_arm = (InfoFields.PREDICTED_REWARDS_MEAN, *maximised)
        return info._replace(**{name: getattr(info, name)[: len(arms.mean)] for name in per_arm})


class EpsilonGreedy(Bandit):
    """The hardest opponent, but any with probability `epsilon`. Equals share alike."""

    def __init__(self, epsilon: float = 0.1, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.epsilon = real_number("epsilon", epsilon, 0, 1)

    def _distribution(self, arms: Estimates) -> np.ndarray:
        best = _tied_for_best(arms.mean)
        return self.epsilon / len(best) + (1 - self.epsilon) * best / best.sum()

    def _explain(self, arms: Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        by_exploring = self.epsilon / len(arms.mean) / self._distribution(arms)[chosen]
        return _Reason(explored=generator.random() < by_exploring)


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

    def _explain(self, arms: Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        return _Reason({InfoFields.PREDICTED_REWARDS_OPTIMISTIC: self._optimistic(arms)})


class Thompson(Bandit):
    """The highest of one draw from each arm's belief, whose deviation is scaled by `alpha`."""

    def __init__(self, alpha: float = 1.0, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.alpha = real_number("alpha", alpha, 1e-3)

    def _distribution(self, arms: Estimates) -> np.ndarray:
        return chance_of_highest(arms.mean, self.alpha * arms.deviation)

    def _explain(self, arms: Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        # Over all choices, this takes as many tries on average as there are arms.
        while True:
            sampled = generator.normal(arms.mean, self.alpha * arms.deviation)
            if sampled.argmax() == chosen:
                return _Reason({InfoFields.PREDICTED_REWARDS_SAMPLED: sampled})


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
