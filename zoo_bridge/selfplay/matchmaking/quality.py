"""The quality scores of OpenAI Five."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike
from scipy.special import softmax

from zoo_bridge.core.errors import real_number
from zoo_bridge.selfplay.matchmaking.base import Matchmaker, Spec
from zoo_bridge.selfplay.matchmaking.results import finite

# A pinned opponent is played however unlikely it is, and a win against it must stay finite.
_LEAST_PROBABILITY = 1e-12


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
