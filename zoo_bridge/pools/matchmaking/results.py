"""What the learner has scored against each opponent, and the rating that follows from it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit

ELO_PER_LOGIT = 400 / math.log(10)

# The rating forgets with every game, whoever it was against. Otherwise an opponent that is no
# longer played would hold it at the level of their last meeting.
RATING_DECAY = 0.999

# Games against an evicted opponent still end for a while. This many such ids are remembered.
REMEMBERED_DEPARTURES = 1024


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
    others, counts = np.array([prior, *ratings]), np.array([1.0, *games])
    total = counts @ [0.5, *scores]

    def surplus(rating: float) -> float:
        return counts @ expit((rating - others) / ELO_PER_LOGIT) - total

    return round(brentq(surplus, others.min() - 4000, others.max() + 4000), 6) + 0.0


@dataclasses.dataclass
class Record:
    """Decayed sums against one opponent. The `rated_` ones were last decayed at game `rated_at`."""

    rating: float
    games: float = 0.0
    score: float = 0.0
    rated_games: float = 0.0
    rated_score: float = 0.0
    rated_at: int = 0


class Results:
    """A `Record` for each opponent in the pool."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.records: dict[str, Record] = {}
        self.played = 0
        self._last_inherited = 0.0
        self._departed: dict[str, None] = {}

    def add(self, opponent_ids: Sequence[str], scores: Sequence[float]) -> None:
        self._welcome([name for name in opponent_ids if name not in self._departed])
        for name, score in zip(opponent_ids, scores, strict=True):
            if (record := self.records.get(name)) is None:
                continue
            self.played += 1
            record.games = self.decay * record.games + 1
            record.score = self.decay * record.score + score
            kept = RATING_DECAY ** (self.played - record.rated_at)
            record.rated_games = kept * record.rated_games + 1
            record.rated_score = kept * record.rated_score + score
            record.rated_at = self.played

    def follow(self, opponent_ids: Sequence[str]) -> None:
        """Keep records for exactly these opponents."""
        self._welcome(opponent_ids)
        present = {name: self.records[name] for name in opponent_ids}
        departed = [name for name in (*self._departed, *self.records) if name not in present]
        self._departed = dict.fromkeys(departed[-REMEMBERED_DEPARTURES:])
        self.records = present

    def renew(self, opponent_id: str) -> None:
        if (old := self.records.get(opponent_id)) is not None:
            self._last_inherited = self.rating()
            self.records[opponent_id] = Record(self._last_inherited, old.games, old.score)

    def win_rate(self, opponent_id: str) -> float:
        record = self.records.get(opponent_id)
        return record.score / record.games if record and record.games else 0.5

    def rating(self) -> float:
        """The learner's, by its recent games. Its newest copy in the pool is the prior."""
        records = self.records.values()
        return performance_rating(
            [one.rating for one in records],
            [one.rated_games * RATING_DECAY ** (self.played - one.rated_at) for one in records],
            [one.rated_score / (one.rated_games or 1) for one in records],
            self._last_inherited,
        )

    def get_state(self) -> dict[str, Any]:
        return {
            "records": [[name, dataclasses.asdict(item)] for name, item in self.records.items()],
            "played": self.played,
            "last_inherited": self._last_inherited,
            "departed": list(self._departed),
        }

    def restored(self, state: dict[str, Any]) -> "Results":
        results = Results(self.decay)
        results.played = int(state["played"])
        results._last_inherited = finite(state["last_inherited"])
        results._departed = dict.fromkeys(state["departed"])
        for name, fields in state["records"]:
            numbers: dict[str, Any] = {field: finite(value) for field, value in fields.items()}
            record = results.records[name] = Record(**numbers)
            record.rated_at = int(record.rated_at)
            if not (
                0 <= record.score <= record.games
                and 0 <= record.rated_score <= record.rated_games
                and record.rated_at <= results.played
            ):
                raise ValueError(f"the results against {name!r} are impossible")
        return results

    def _welcome(self, opponent_ids: Sequence[str]) -> None:
        if newcomers := [name for name in opponent_ids if name not in self.records]:
            self._last_inherited = self.rating()
            self.records.update({name: Record(self._last_inherited) for name in newcomers})


def finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not finite")
    return float(value)
