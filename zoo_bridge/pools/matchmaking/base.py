"""The interface of a matchmaker."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from zoo_bridge.core.errors import InvalidArgumentError, real_number
from zoo_bridge.policies.policy_info import PerArmPolicyInfo, PolicyInfo
from zoo_bridge.pools.matchmaking.results import Results
from zoo_bridge.pools.spec import as_generator


class Spec(Protocol):
    """What a matchmaker reads of a `StrategySpec`. The ids run from the oldest to the newest."""

    @property
    def policy_ids(self) -> Sequence[str]: ...

    @property
    def meta_data(self) -> Mapping[str, Any]: ...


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
        self._results = Results(real_number("decay", decay, 0, 1))

    @abstractmethod
    def weights(self, spec: Spec) -> ArrayLike:
        """A weight of at least 0 for each of `spec.policy_ids`. All 0 means uniform."""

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
        self._learn(names, values.tolist())

    def mixture(self, spec: Spec) -> dict[str, float]:
        """The probability of meeting each policy of `spec`. It forgets those that have left."""
        names = list(spec.policy_ids)
        if not names:
            raise InvalidArgumentError("There is no opponent to choose. Add a policy to the pool.")
        self._results.follow(names)
        weights = np.asarray(self.weights(spec), float)
        if weights.shape != (len(names),) or not (np.isfinite(weights) & (weights >= 0)).all():
            raise InvalidArgumentError(
                f"{type(self).__name__}.weights must give a finite weight of at least 0 for each "
                f"of the {len(names)} policies, not {weights!r}."
            )
        if not weights.any():
            weights = np.ones(len(names))
        return dict(zip(names, (weights / weights.sum()).tolist(), strict=True))

    def choose(
        self, spec: Spec, key: Array | np.random.Generator
    ) -> tuple[str, PolicyInfo | PerArmPolicyInfo]:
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
        return self._results.win_rate(opponent_id)

    @property
    def rating(self) -> float:
        """The learner's Elo rating, from 0. An opponent inherits it when it first appears."""
        return self._results.rating()

    def renew(self, opponent_id: str) -> None:
        """Say that this id now holds the learner's latest weights, and so has its rating."""
        self._results.renew(opponent_id)

    def get_state(self) -> dict[str, Any]:
        """All that was learned, in a form that JSON can hold. Settings are not part of it."""
        return {"results": self._results.get_state()}

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Go on from `get_state()`, which may come from a matchmaker of another kind."""
        try:
            self._restore(state)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"This is not a state from Matchmaker.get_state(): {error!r}."
            ) from error

    def _restore(self, state: Mapping[str, Any]) -> None:
        self._results = self._results.restored(state["results"])

    def _learn(self, opponent_ids: list[str], scores: list[float]) -> None:
        self._results.add(opponent_ids, scores)

    def _report(self, chosen: int, generator: np.random.Generator) -> PolicyInfo | PerArmPolicyInfo:
        return PolicyInfo()
