"""Matchmakers: who the learner meets next, given how it has fared."""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from scipy.special import expit, log_ndtr, logsumexp, softmax

from zoo_bridge.core.errors import InvalidArgumentError, real_number, unknown_id, whole_number
from zoo_bridge.policies.bandits import (
    BanditPolicyType,
    InfoFields,
    PerArmPolicyInfo,
    PolicyInfo,
    bandit_policy_uniform_mask,
    masked_argmax,
    populate_policy_info,
    set_bandit_policy_type,
)
from zoo_bridge.pools.spec import SpecLike, as_generator

__all__ = [
    "MATCHMAKERS",
    "PFSP",
    "UCB",
    "Boltzmann",
    "EpsilonGreedy",
    "Falcon",
    "Fixed",
    "Matchmaker",
    "Quality",
    "Thompson",
    "Uniform",
    "Window",
    "make_matchmaker",
]

ELO_PER_LOGIT = 400 / math.log(10)
# The rating forgets with every game, whoever it was against. Otherwise an opponent that is no
# longer played would hold it at the level of their last meeting.
_RATING_DECAY = 0.999
# Games against an evicted opponent still end for a while. This many such ids are remembered.
_REMEMBERED_DEPARTURES = 1024
_WEIGHTINGS = {"hard": lambda x: (1 - x) ** 2, "even": lambda x: x * (1 - x)}
# A pinned opponent is played however unlikely it is, and a win against it must stay finite.
_LEAST_PROBABILITY = 1e-12
_TIE = 1e-6  # wider than float32 can tell apart, so rounding never picks between equal arms
_GAME_VARIANCE = 0.25  # the most that a score from 0 to 1 can have
_ARM_VARIANCE = 1 / 12  # that of a loss rate about which nothing is known
_RESIDUAL_VARIANCE = 0.1**2  # how far an arm may lie from what its features predict
_WEIGHT_VARIANCE = 0.25**2

Report = PolicyInfo | PerArmPolicyInfo


def performance_rating(
    ratings: Sequence[float], games: Sequence[float], scores: Sequence[float], prior: float = 0.0
) -> float:
    """The Elo rating at which the expected score is the actual one.

    Args:
        ratings: Each opponent's.
        games: How many were played against each.
        scores: The mean score against each, with a draw as 0.5.
        prior: The rating of one imagined opponent. A draw with it keeps a clean sweep finite.

    Examples:
        >>> round(performance_rating([100], [10**6], [10 / 11]))
        500
    """
    from scipy.optimize import brentq  # which takes 0.2 s to import

    others, counts = np.array([prior, *ratings]), np.array([1.0, *games])
    total = counts @ [0.5, *scores]

    def surplus(rating: float) -> float:
        return counts @ expit((rating - others) / ELO_PER_LOGIT) - total

    return round(brentq(surplus, others.min() - 4000, others.max() + 4000), 6) + 0.0


@dataclasses.dataclass
class _Record:
    """Decayed sums against one opponent. The `rated_` ones were last decayed at game `rated_at`."""

    rating: float
    games: float = 0.0
    score: float = 0.0
    rated_games: float = 0.0
    rated_score: float = 0.0
    rated_at: int = 0


class Matchmaker(ABC):
    """Turns the learner's results into the mixture that its opponents are drawn from.

    A subclass defines `weights`. A matchmaker serves one learner and one pool.

    Args:
        decay: What each game against an opponent leaves of the earlier results against it.

    Examples:
        >>> from zoo_bridge.selfplay import StrategySpec
        >>> class Unbeaten(Matchmaker):
        ...     def weights(self, spec):
        ...         return [self.win_rate(name) <= 0.5 for name in spec.policy_ids]
        >>> meta_data = {"policy_cls": None, "kwargs": {}, "experiment_tag": "demo"}
        >>> matchmaker, spec = Unbeaten(), StrategySpec("pool", ["weak", "strong"], meta_data)
        >>> matchmaker.mixture(spec)
        {'weak': 0.5, 'strong': 0.5}
        >>> matchmaker.record(["weak", "strong"], [1, 0])
        >>> matchmaker.mixture(spec)
        {'weak': 0.0, 'strong': 1.0}
    """

    def __init__(self, *, decay: float = 0.99) -> None:
        self._decay = real_number("decay", decay, 0, 1)
        self._records: dict[str, _Record] = {}  # in the pool's order
        self._departed: dict[str, None] = {}
        self._played, self._last_inherited = 0, 0.0

    @abstractmethod
    def weights(self, spec: SpecLike) -> ArrayLike:
        """A weight of at least 0 for each of `spec.policy_ids`, oldest first. All 0 is uniform."""

    def record(self, opponent_ids: Iterable[str], scores: ArrayLike) -> None:
        """Take in finished games. Those against an opponent that has left the pool are ignored.

        Args:
            opponent_ids: Each game's opponent, in the order of play.
            scores: `[games]`: the learner's, 1 for a win, 0.5 for a draw and 0 for a loss.
        """
        names = [opponent_ids] if isinstance(opponent_ids, str) else list(map(str, opponent_ids))
        try:
            values = np.atleast_1d(np.asarray(scores, float))
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"scores must be numbers, not {scores!r}.") from error
        if values.shape != (len(names),) or not ((values >= 0) & (values <= 1)).all():
            raise InvalidArgumentError(
                f"record takes one score from 0 to 1 for each of the {len(names)} ids, "
                f"not {values!r}."
            )
        self._welcome([name for name in names if name not in self._departed])
        for name, score in zip(names, values.tolist(), strict=True):
            if name in self._records:
                self._learn(name, score)

    def mixture(self, spec: SpecLike) -> dict[str, float]:
        """The probability of meeting each policy of `spec`. It forgets those that have left."""
        names = list(spec.policy_ids)
        if not names:
            raise InvalidArgumentError("There is no opponent to choose. Add a policy to the pool.")
        self._welcome(names)
        present = {name: self._records[name] for name in names}
        departed = [name for name in (*self._departed, *self._records) if name not in present]
        self._records, self._departed = present, dict.fromkeys(departed[-_REMEMBERED_DEPARTURES:])
        weights = np.asarray(self.weights(spec), float)
        if weights.shape != (len(names),) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise InvalidArgumentError(
                f"{type(self).__name__}.weights must give a finite weight of at least 0 for each "
                f"of the {len(names)} policies, not {weights!r}."
            )
        if not weights.any():
            weights = np.ones(len(names))
        return dict(zip(names, (weights / weights.sum()).tolist(), strict=True))

    def choose(self, spec: SpecLike, key: Array | np.random.Generator) -> tuple[str, Report]:
        """One opponent drawn from `mixture(spec)`, with its log-probability.

        Args:
            spec: The pool's spec.
            key: A JAX key or a NumPy generator.

        Returns:
            The opponent's id, and a record of how it was chosen.
        """
        generator = as_generator(key)
        probabilities = np.array(list(self.mixture(spec).values()))
        chosen = int(generator.choice(len(probabilities), p=probabilities))
        info = self._report(chosen, generator)
        return spec.policy_ids[chosen], info._replace(log_probability=np.log(probabilities[chosen]))

    def win_rate(self, opponent_id: str) -> float:
        """The learner's decayed mean score against this opponent; 0.5 before they have met."""
        record = self._records.get(opponent_id)
        return record.score / record.games if record and record.games else 0.5

    @property
    def rating(self) -> float:
        """The learner's Elo rating, from 0. An opponent inherits it when it first appears."""
        records = self._records.values()
        return performance_rating(
            [one.rating for one in records],
            [one.rated_games * _RATING_DECAY ** (self._played - one.rated_at) for one in records],
            [one.rated_score / (one.rated_games or 1) for one in records],
            prior=self._last_inherited,
        )

    def renew(self, opponent_id: str) -> None:
        """Say that this id now holds the learner's latest weights, and so has its rating."""
        if (old := self._records.get(opponent_id)) is not None:
            self._last_inherited = self.rating
            self._records[opponent_id] = _Record(self._last_inherited, old.games, old.score)

    def get_state(self) -> dict[str, Any]:
        """All that was learned, in a form that JSON can hold. Settings are not part of it."""
        results = {
            "records": [[name, dataclasses.asdict(one)] for name, one in self._records.items()],
            "played": self._played,
            "last_inherited": self._last_inherited,
            "departed": list(self._departed),
        }
        return {"results": results}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from `get_state()`, which may come from a matchmaker of another kind."""
        try:
            vars(self).update(self._attributes_in(state))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"This is not a state from Matchmaker.get_state(): {error!r}."
            ) from error

    def _attributes_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        results, records = state["results"], {}
        played = int(results["played"])
        for name, fields in results["records"]:
            numbers = {field: _finite(value) for field, value in fields.items()}
            one = records[name] = _Record(**numbers)
            possible = 0 <= one.score <= one.games and 0 <= one.rated_score <= one.rated_games
            if not possible or one.rated_at > played:
                raise ValueError(f"the results against {name!r} are impossible")
        return {
            "_records": records,
            "_departed": dict.fromkeys(results["departed"]),
            "_played": played,
            "_last_inherited": _finite(results["last_inherited"]),
        }

    def _welcome(self, opponent_ids: Sequence[str]) -> None:
        if newcomers := [name for name in opponent_ids if name not in self._records]:
            self._last_inherited = self.rating
            self._records |= {name: _Record(self._last_inherited) for name in newcomers}

    def _learn(self, opponent_id: str, score: float) -> None:
        record = self._records[opponent_id]
        self._played += 1
        record.games = self._decay * record.games + 1
        record.score = self._decay * record.score + score
        kept = _RATING_DECAY ** (self._played - record.rated_at)
        record.rated_games = kept * record.rated_games + 1
        record.rated_score = kept * record.rated_score + score
        record.rated_at = self._played

    def _report(self, chosen: int, generator: np.random.Generator) -> Report:
        return PolicyInfo()


def _finite(number: Any) -> Any:
    if not math.isfinite(number):
        raise ValueError(f"{number} is not finite")
    return number


class Fixed(Matchmaker):
    """The spec's own `prob_list`; uniform without one."""

    def weights(self, spec: SpecLike) -> ArrayLike:
        given = spec.meta_data.get("prob_list")
        return np.ones(len(spec.policy_ids)) if given is None else given


class Uniform(Matchmaker):
    """All opponents alike: fictitious self-play."""

    def weights(self, spec: SpecLike) -> ArrayLike:
        return np.ones(len(spec.policy_ids))


class Window(Matchmaker):
    """The newest opponent with probability `latest`, otherwise any of the last `size`."""

    def __init__(self, size: int = 10, latest: float = 0.5, *, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        self.size = whole_number("size", size, maximum=2**31 - 1)
        self.latest = real_number("latest", latest, 0, 1)

    def weights(self, spec: SpecLike) -> ArrayLike:
        weights = np.zeros(len(spec.policy_ids))
        weights[-self.size :] = (1 - self.latest) / min(self.size, len(weights))
        weights[-1] += self.latest
        return weights


class PFSP(Matchmaker):
    """Weights from the learner's win rate x against each opponent.

    Args:
        weighting: `"hard"` is (1 - x)^2 and favors those that beat the learner. `"even"` is
            x (1 - x) and favors its equals.
        floor: Added to every weight. At 0, an opponent that has never scored is not met again
            while another has any weight, so the learner may forget how to beat it unnoticed.
    """

    def __init__(self, weighting: str = "hard", floor: float = 0.0, *, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        if weighting not in _WEIGHTINGS:
            raise unknown_id("weighting", weighting, _WEIGHTINGS)
        self.weighting = weighting
        self.floor = real_number("floor", floor, 0)

    def weights(self, spec: SpecLike) -> ArrayLike:
        weight = _WEIGHTINGS[self.weighting]
        return [weight(self.win_rate(name)) + self.floor for name in spec.policy_ids]


class Quality(Matchmaker):
    """A softmax of qualities. A newcomer starts at the highest.

    A win lowers the opponent's quality by `learning_rate / (N p)`, where p is its probability
    among the N opponents in the last mixture, the one that the game was drawn from.
    """

    def __init__(self, learning_rate: float = 0.01, *, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        self.learning_rate = real_number("learning_rate", learning_rate, 0)
        self._qualities: dict[str, float] = {}
        self._drawn_with: dict[str, float] = {}

    def weights(self, spec: SpecLike) -> ArrayLike:
        kept = [self._qualities[name] for name in spec.policy_ids if name in self._qualities]
        highest = max(kept, default=0.0)
        self._qualities = {name: self._qualities.get(name, highest) for name in spec.policy_ids}
        probabilities = softmax(list(self._qualities.values()))
        self._drawn_with = dict(zip(self._qualities, probabilities.tolist(), strict=True))
        return probabilities

    def get_state(self) -> dict[str, Any]:
        rows = [[name, q, self._drawn_with[name]] for name, q in self._qualities.items()]
        return {**super().get_state(), "qualities": rows}

    def _attributes_in(self, state: Mapping[str, Any]) -> dict[str, Any]:
        rows = state.get("qualities", [])
        return super()._attributes_in(state) | {
            "_qualities": {name: _finite(quality) for name, quality, _ in rows},
            "_drawn_with": {name: _finite(probability) for name, _, probability in rows},
        }

    def _learn(self, opponent_id: str, score: float) -> None:
        super()._learn(opponent_id, score)
        if score > 0.5 and opponent_id in self._qualities:
            share = len(self._qualities) * max(self._drawn_with[opponent_id], _LEAST_PROBABILITY)
            self._qualities[opponent_id] -= self.learning_rate / share


class _Estimates(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    games: np.ndarray
    features: np.ndarray  # [arms, 2]: age and rating; [arms, 0] without the linear model


class _Reason(NamedTuple):
    field: str  # of the report
    maximized: np.ndarray  # the arms' values in that field
    explored: bool = False


class _Bandit(Matchmaker):
    """A rule of choice whose arms are the opponents, and whose reward is the learner's loss.

    Args:
        linear: Share a linear model over the opponents' age and rating, so that a new snapshot
            starts from an informed estimate. Its own games then take over.
    """

    _policy_type: ClassVar[BanditPolicyType] = BanditPolicyType.GREEDY

    def __init__(self, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        self.linear = bool(linear)

    def weights(self, spec: SpecLike) -> ArrayLike:
        return self._distribution(self._estimates())

    @abstractmethod
    def _distribution(self, arms: _Estimates) -> np.ndarray:
        """Weights in proportion to the chance that the rule chooses each arm."""

    def _explain(self, arms: _Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        """How the rule came to an arm that was drawn from its distribution."""
        return _Reason(InfoFields.PREDICTED_REWARDS_MEAN, arms.mean)

    def _report(self, chosen: int, generator: np.random.Generator) -> Report:
        arms = self._estimates()
        field, maximized, explored = self._explain(arms, chosen, generator)
        per_arm = InfoFields.PREDICTED_REWARDS_MEAN, field
        arrays = map(_padded, (arms.features, maximized, arms.mean))
        info = _full_report(per_arm, self.linear, self._policy_type, chosen, explored, *arrays)
        info = jax.device_get(info)
        return info._replace(**{name: getattr(info, name)[: len(arms.mean)] for name in per_arm})

    def _estimates(self) -> _Estimates:
        """The posterior of `loss = 0.5 + weights @ [1, *features] + the arm's own offset`.

        Without `linear` only the offset is left, so arms learn nothing from each other.
        """
        records = list(self._records.values())
        games = np.array([record.games for record in records])
        excess = 0.5 - np.array([self.win_rate(name) for name in self._records])
        features = design = np.empty((len(records), 0))
        if self.linear:
            age = np.log1p(np.arange(len(records))[::-1])
            lead = (np.array([record.rating for record in records]) - self.rating) / 400
            features = np.column_stack([age, lead])
            design = np.column_stack([np.ones(len(records)), features])
        own_variance = _RESIDUAL_VARIANCE if self.linear else _ARM_VARIANCE
        precision = games / (games * own_variance + _GAME_VARIANCE)
        covariance = np.linalg.inv(
            np.eye(design.shape[1]) / _WEIGHT_VARIANCE + (design.T * precision) @ design
        )
        predicted = design @ covariance @ design.T.dot(precision * excess)
        doubt = 1 - own_variance * precision  # the prediction's share in the estimate
        mean = 0.5 + doubt * predicted + (1 - doubt) * excess
        variance = doubt * own_variance + doubt**2 * ((design @ covariance) * design).sum(axis=1)
        return _Estimates(np.clip(mean, 0, 1), np.sqrt(variance), games, features)


class EpsilonGreedy(_Bandit):
    """The hardest opponent, but any with probability `epsilon`. Equals share alike."""

    def __init__(self, epsilon: float = 0.1, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.epsilon = real_number("epsilon", epsilon, 0, 1)

    def _distribution(self, arms: _Estimates) -> np.ndarray:
        best = _tied_for_best(arms.mean)
        return self.epsilon / len(best) + (1 - self.epsilon) * best / best.sum()

    def _explain(self, arms: _Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        by_exploring = self.epsilon / len(arms.mean) / self._distribution(arms)[chosen]
        return _Reason(
            InfoFields.PREDICTED_REWARDS_MEAN, arms.mean, generator.random() < by_exploring
        )


class Boltzmann(_Bandit):
    """A softmax of the estimated losses over `temperature`."""

    _policy_type = BanditPolicyType.BOLTZMANN

    def __init__(
        self, temperature: float = 0.1, *, linear: bool = False, decay: float = 0.99
    ) -> None:
        super().__init__(linear=linear, decay=decay)
        self.temperature = real_number("temperature", temperature, 1e-9)

    def _distribution(self, arms: _Estimates) -> np.ndarray:
        return softmax(arms.mean / self.temperature)


class UCB(_Bandit):
    """The highest estimate plus `alpha` standard deviations. Equals share alike."""

    def __init__(self, alpha: float = 2.0, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.alpha = real_number("alpha", alpha, 0)

    def _optimistic(self, arms: _Estimates) -> np.ndarray:
        return arms.mean + self.alpha * arms.deviation

    def _distribution(self, arms: _Estimates) -> np.ndarray:
        return _tied_for_best(self._optimistic(arms)).astype(float)

    def _explain(self, arms: _Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        return _Reason(InfoFields.PREDICTED_REWARDS_OPTIMISTIC, self._optimistic(arms))


class Thompson(_Bandit):
    """The highest of one draw from each arm's belief, whose deviation is scaled by `alpha`."""

    def __init__(self, alpha: float = 1.0, *, linear: bool = False, decay: float = 0.99) -> None:
        super().__init__(linear=linear, decay=decay)
        self.alpha = real_number("alpha", alpha, 1e-3)

    def _distribution(self, arms: _Estimates) -> np.ndarray:
        return chance_of_highest(arms.mean, self.alpha * arms.deviation)

    def _explain(self, arms: _Estimates, chosen: int, generator: np.random.Generator) -> _Reason:
        # Over all choices, this takes as many tries on average as there are arms.
        while True:
            sampled = generator.normal(arms.mean, self.alpha * arms.deviation)
            if sampled.argmax() == chosen:
                return _Reason(InfoFields.PREDICTED_REWARDS_SAMPLED, sampled)


class Falcon(_Bandit):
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

    def _distribution(self, arms: _Estimates) -> np.ndarray:
        count, best = len(arms.mean), _best(arms.mean)
        gamma = np.sqrt(count * arms.games.sum()) if self.gamma is None else self.gamma
        probabilities = 1 / (count + gamma * (arms.mean.max() - arms.mean))
        probabilities[best] += 1 - probabilities.sum()
        return probabilities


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


def _padded(per_arm: np.ndarray) -> np.ndarray:
    """Zeros up to a power of two of arms, so that a growing pool seldom compiles."""
    missing = max(16, 1 << (len(per_arm) - 1).bit_length()) - len(per_arm)
    return np.pad(per_arm, [(0, missing)] + [(0, 0)] * (per_arm.ndim - 1))


def _best(values: np.ndarray) -> int:
    return int(_argmax(_padded(values), _padded(np.ones(len(values), bool))))


def _tied_for_best(values: np.ndarray) -> np.ndarray:
    return values >= values[_best(values)] - _TIE


_argmax = jax.jit(masked_argmax)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _full_report(
    fields: tuple[str, ...], linear: bool, kind: int, chosen: int, explored: bool, *per_arm: Array
) -> Report:
    features, maximized, mean = per_arm
    info = populate_policy_info(features, chosen, maximized, mean, fields, linear)
    return set_bandit_policy_type(info, bandit_policy_uniform_mask(np.array([kind]), explored))


MATCHMAKERS: dict[str, Callable[..., Matchmaker]] = {
    "fixed": Fixed,
    "uniform": Uniform,
    "window": Window,
    "pfsp_hard": functools.partial(PFSP, "hard"),
    "pfsp_even": functools.partial(PFSP, "even"),
    "quality": Quality,
    "epsilon_greedy": EpsilonGreedy,
    "boltzmann": Boltzmann,
    "ucb": UCB,
    "thompson": Thompson,
    "falcon": Falcon,
    "linear_ucb": functools.partial(UCB, linear=True),
    "linear_thompson": functools.partial(Thompson, linear=True),
}


def make_matchmaker(matchmaker: str | Matchmaker) -> Matchmaker:
    """A new matchmaker for a name in `MATCHMAKERS`; an instance as it is."""
    if isinstance(matchmaker, Matchmaker):
        return matchmaker
    if not isinstance(matchmaker, str) or matchmaker not in MATCHMAKERS:
        raise unknown_id("matchmaker", matchmaker, MATCHMAKERS)
    return MATCHMAKERS[matchmaker]()
