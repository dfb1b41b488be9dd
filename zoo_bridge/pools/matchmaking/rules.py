"""Matchmakers whose weights follow from the order of the pool, or from the learner's results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from zoo_bridge.core.errors import real_number, unknown_id, whole_number
from zoo_bridge.pools.matchmaking.base import Matchmaker, Spec
from zoo_bridge.pools.matchmaking.results import finite

_WEIGHTINGS = {"hard": lambda x: (1 - x) ** 2, "even": lambda x: x * (1 - x)}
# A pinned opponent is played however unlikely it is, and a win against it must stay finite.
_LEAST_PROBABILITY = 1e-12


class Fixed(Matchmaker):
    """The spec's own `prob_list`; uniform without one."""

    def weights(self, spec: Spec) -> ArrayLike:
        given = spec.meta_data.get("prob_list")
        return np.ones(len(spec.policy_ids)) if given is None else given


class Uniform(Matchmaker):
    """All opponents alike: fictitious self-play."""

    def weights(self, spec: Spec) -> ArrayLike:
        return np.ones(len(spec.policy_ids))


class Window(Matchmaker):
    """The newest opponent with probability `latest`, otherwise any of the last `size`."""

    def __init__(self, size: int = 10, latest: float = 0.5, *, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        self.size = whole_number("size", size, maximum=2**31 - 1)
        self.latest = real_number("latest", latest, 0, 1)

    def weights(self, spec: Spec) -> ArrayLike:
        weights = np.zeros(len(spec.policy_ids))
        weights[-self.size :] = (1 - self.latest) / min(self.size, len(weights))
        weights[-1] += self.latest
        return weights


class PFSP(Matchmaker):
    """Weights from the learner's win rate x against each opponent.

    Args:
        weighting: `"hard"` is (1 - x)^2 and favours those that beat the learner. `"even"` is
            x (1 - x) and favours its equals.
        floor: Added to every weight. At 0, an opponent that has never scored is not met again
            while another has any weight, so the learner may forget how to beat it unnoticed.
    """

    def __init__(self, weighting: str = "hard", floor: float = 0.0, *, decay: float = 0.99) -> None:
        super().__init__(decay=decay)
        if weighting not in _WEIGHTINGS:
            raise unknown_id("weighting", weighting, _WEIGHTINGS)
        self.weighting = weighting
        self.floor = real_number("floor", floor, 0)

    def weights(self, spec: Spec) -> ArrayLike:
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

    def weights(self, spec: Spec) -> ArrayLike:
        kept = [self._qualities[name] for name in spec.policy_ids if name in self._qualities]
        highest = max(kept, default=0.0)
        self._qualities = {name: self._qualities.get(name, highest) for name in spec.policy_ids}
        probabilities = softmax(list(self._qualities.values()))
        self._drawn_with = dict(zip(self._qualities, probabilities.tolist(), strict=True))
        return probabilities

    def get_state(self) -> dict[str, Any]:
        rows = [[name, q, self._drawn_with[name]] for name, q in self._qualities.items()]
        return {**super().get_state(), "qualities": rows}

    def _restore(self, state: Mapping[str, Any]) -> None:
        rows = state.get("qualities", [])
        qualities = {name: finite(quality) for name, quality, _ in rows}
        drawn_with = {name: finite(probability) for name, _, probability in rows}
        super()._restore(state)
        self._qualities, self._drawn_with = qualities, drawn_with

    def _learn(self, opponent_ids: list[str], scores: list[float]) -> None:
        super()._learn(opponent_ids, scores)
        for name, score in zip(opponent_ids, scores, strict=True):
            if score > 0.5 and name in self._qualities:
                probability = max(self._drawn_with[name], _LEAST_PROBABILITY)
                self._qualities[name] -= self.learning_rate / (len(self._qualities) * probability)
