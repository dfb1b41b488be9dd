"""Prioritised fictitious self-play."""

from numpy.typing import ArrayLike

from zoo_bridge.core.errors import real_number, unknown_id
from zoo_bridge.selfplay.matchmaking.base import Matchmaker, Spec

_WEIGHTINGS = {"hard": lambda x: (1 - x) ** 2, "even": lambda x: x * (1 - x)}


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
