"""Scores a policy, with confidence intervals."""

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import stdtrit

from zoo_bridge.core import Env, layers
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, whole_number
from zoo_bridge.core.seeds import Stream
from zoo_bridge.policies import NormalizedPolicy, Policy, RandomPolicy, as_policy
from zoo_bridge.policies.inputs import with_training_wrappers
from zoo_bridge.pools import PolicySource, Population
from zoo_bridge.pools.teams import TeamsLike, opposing_teams, plain_game, require_bare
from zoo_bridge.selfplay.matches import MAX_EPISODES, Matches, play_matches
from zoo_bridge.selfplay.opponents.seating import Seating, assign_seats
from zoo_bridge.selfplay.outcome import OutcomeRule, checked_rule, compare_returns, rule_gave_nan
from zoo_bridge.wrappers import RunningNormalizeObservation

_ARRAYS = ("returns", "outcomes", "lengths", "seats", "opponent_ids", "metrics")
_EVALUATED = "the evaluated policy"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """A policy's results. The arrays have an entry for each episode.

    Attributes:
        returns: The mean of its agents' raw returns.
        outcomes: From -1 (lost) to 1 (won). NaN where nobody wins or loses, as in a cooperative
            game without a win flag; then so are the rates and their intervals.
        lengths: Steps of the game, the opponents' moves included.
        seats: The side that it played.
        opponent_ids: Whom it met: an id, or a tuple of ids with several other sides.
        confidence: The coverage of the intervals.
        metrics: The game's own figures by name, such as SMAX's `won_episode`: the numbers in the
            infos of each episode's last step. Of `agent_info`, the mean over the policy's agents.
    """

    returns: np.ndarray
    outcomes: np.ndarray
    lengths: np.ndarray
    seats: np.ndarray
    opponent_ids: np.ndarray
    confidence: float = 0.95
    metrics: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    @property
    def has_outcomes(self) -> bool:
        """Whether the episodes were won, drawn or lost, and did not just earn a return."""
        return not np.isnan(self.outcomes).any()

    @property
    def win_rate(self) -> float:
        return self._rate(self.outcomes > 0)

    @property
    def draw_rate(self) -> float:
        return self._rate(self.outcomes == 0)

    @property
    def loss_rate(self) -> float:
        return self._rate(self.outcomes < 0)

    @property
    def score(self) -> float:
        """The win rate with a draw as half a win."""
        return float((self.outcomes.mean() + 1) / 2)

    @property
    def return_interval(self) -> tuple[float, float]:
        """Student's interval of `mean_return`, widened for results too rare to have shown."""
        if self.episodes < 2:
            return -np.inf, np.inf
        # A result that none of n games showed may still come up in about 3 of n.
        swing = np.abs(self.returns - self.mean_return).max() or 2 * abs(self.mean_return)
        error = np.sqrt(self.returns.var(ddof=1) / self.episodes + 3 * (swing / self.episodes) ** 2)
        reach = stdtrit(self.episodes - 1, (1 + self.confidence) / 2) * error
        return self.mean_return - float(reach), self.mean_return + float(reach)

    @property
    def win_interval(self) -> tuple[float, float]:
        """Wilson's interval of `win_rate`."""
        return self._rate_interval(self.outcomes > 0)

    @property
    def loss_interval(self) -> tuple[float, float]:
        """Wilson's interval of `loss_rate`."""
        return self._rate_interval(self.outcomes < 0)

    @property
    def by_seat(self) -> dict[str, "Evaluation"]:
        return self._split(self.seats)

    @property
    def by_opponent(self) -> dict[str | tuple[str, ...], "Evaluation"]:
        return self._split(self.opponent_ids)

    def first(self, episodes: int) -> "Evaluation":
        """The results of only so many episodes."""
        return _mapped(lambda column: column[:episodes], self)

    def __repr__(self) -> str:
        low, high = self.return_interval
        text = f"return {self.mean_return:.3f} ({low:.3f} to {high:.3f})"
        if self.has_outcomes:
            text += (
                f", won {self.win_rate:.1%}, drew {self.draw_rate:.1%}, lost {self.loss_rate:.1%}"
            )
        return f"<Evaluation of {self.episodes} episodes: {text}>"

    def _rate(self, happened: np.ndarray) -> float:
        return float(happened.mean()) if self.has_outcomes else np.nan

    def _rate_interval(self, happened: np.ndarray) -> tuple[float, float]:
        from scipy import stats

        if not self.has_outcomes:
            return np.nan, np.nan
        test = stats.binomtest(int(happened.sum()), self.episodes)
        low, high = test.proportion_ci(self.confidence, "wilson")
        return float(low), float(high)

    def _split(self, labels: np.ndarray) -> dict[Any, "Evaluation"]:
        rows: dict[Any, list[int]] = {}
        for row, label in enumerate(labels):
            rows.setdefault(label, []).append(row)
        return {label: _mapped(operator.itemgetter(own), self) for label, own in rows.items()}


def joined(parts: Sequence[Evaluation]) -> Evaluation:
    """The episodes of all the parts."""
    return _mapped(lambda *columns: np.concatenate(columns), *parts)


def _mapped(function: Callable[..., np.ndarray], *parts: Evaluation) -> Evaluation:
    """The first of `parts`, with `function` of all their arrays in place of each array."""
    arrays = [{name: getattr(part, name) for name in _ARRAYS} for part in parts]
    return dataclasses.replace(parts[0], **jax.tree.map(function, *arrays))


def evaluate(
    game: object,
    policy: object,
    opponents: object = None,
    episodes: int = 1000,
    *,
    seed: int = 0,
    learner: str | None = None,
    teams: TeamsLike | None = None,
    policies: PolicySource = None,
    outcome: OutcomeRule = compare_returns,
    confidence: float = 0.95,
    max_steps: int = 100_000,
    batch_size: int | None = None,
) -> Evaluation:
    """Play `episodes` whole games on the device. Every game that is started counts.

    A game that pays NaN or infinity is an error.

    Args:
        game: The bare game, without `OpponentWrapper`. Alone or against random play, a model
            is given the outer wrappers that it trained with. Otherwise they must be there.
        policy: Anything that `Population.add` takes.
        opponents: What `OpponentWrapper` takes, or single policies in place of populations.
            With None, `policy` plays every agent.
        episodes: How many games, up to ten million. The policy takes the seats in turn.
        seed: Decides the opponents and all chance. Training with the same seed plays other games.
        learner: The one side that the policy plays.
        teams: As for `OpponentWrapper`, and so are `policies` and `outcome`.
        confidence: The coverage of the intervals.
        max_steps: A longer game is an error.
        batch_size: The games that run at once. Calls with the same one share compiled code,
            whatever their `episodes`. Default: all, up to 1024.

    Returns:
        The returns, outcomes and lengths, each `[episodes]`, with their means and intervals.

    Examples:
        >>> from zoo_bridge.policies import RandomPolicy
        >>> result = evaluate("zoo/rock_paper_scissors", RandomPolicy(), RandomPolicy(), 1000)
        >>> result.episodes, list(result.by_seat)
        (1000, ['player_0', 'player_1'])
        >>> abs(result.draw_rate - 1 / 3) < 0.05
        True
    """
    game, policy = plain_game(game), as_policy(policy)
    episodes = whole_number("episodes", episodes, maximum=MAX_EPISODES)
    require_bare(game, "Pass the bare game, and the pool as opponents=")
    _require_fixed_view(game, policy, opposed=opponents is not None)
    if opponents is None or isinstance(opponents, RandomPolicy):  # nobody else minds the wrappers
        game = with_training_wrappers(game, policy.trained_on, _EVALUATED)
    if opponents is None and learner is not None:
        raise InvalidArgumentError(f"learner={learner!r} needs opponents= for the other sides.")
    if not (isinstance(confidence, Real) and 0 < confidence < 1):
        raise InvalidArgumentError(f"confidence must lie between 0 and 1, not {confidence!r}.")
    if opponents is None:
        teams, lineups = {"all": game.agents}, [{_EVALUATED: policy}]
        pairings = np.zeros((episodes, 1), int)
        seats, names = np.zeros(episodes, int), np.full(episodes, None)
    else:
        seating = assign_seats(
            game, _as_pools(game, opponents, learner, teams), learner, teams, policies
        )
        teams, generator = seating.teams, Stream.LINEUPS.generator(seed)
        seats, lineups, pairings, names = _line_up(seating, policy, episodes, generator)
    checked_rule(outcome, len(teams))
    subjects = {_EVALUATED: _EVALUATED, "opponent": "the opponent"}
    played = play_matches(
        game,
        lineups,
        pairings,
        seed=seed,
        teams=teams,
        max_steps=max_steps,
        subjects=subjects,
        batch_size=batch_size,
    )

    def own(by_side: np.ndarray) -> np.ndarray:
        return by_side[np.arange(episodes), seats].astype(float)

    outcomes = _outcomes(game, played, seats, outcome)
    sides = np.array(list(teams), object)[seats]
    metrics = {name: own(values) for name, values in played.metrics.items()}
    return Evaluation(
        own(played.returns), outcomes, played.lengths, sides, names, confidence, metrics
    )


def _outcomes(game: Env, played: Matches, seats: np.ndarray, rule: OutcomeRule) -> np.ndarray:
    if rule is not compare_returns:
        judged = jax.vmap(rule)(jnp.asarray(played.returns), jnp.asarray(seats, jnp.int32))
        outcomes = np.asarray(judged).astype(float)
        if np.isnan(outcomes).any():
            raise rule_gave_nan(played.returns[np.isnan(outcomes).argmax()])
        return outcomes.clip(-1, 1)
    outcomes = played.outcomes[np.arange(len(seats)), seats].astype(float)
    # Teammates that `teams=` has split share their reward, and that is no draw.
    partners = len(game.teams) == 1 and not outcomes.any()
    return np.full(len(seats), np.nan) if partners else outcomes


def _require_fixed_view(game: Env, policy: Policy, opposed: bool) -> None:
    for layer in layers(game):
        if not isinstance(layer, RunningNormalizeObservation):
            continue
        if isinstance(policy, NormalizedPolicy):
            raise IncompatibleError(
                "The policy carries its own observation statistics, so this game would normalize "
                "twice. Pass the game without RunningNormalizeObservation."
            )
        if opposed or not (layer.frozen or policy.trained_on.statistics):
            raise IncompatibleError(
                "Running statistics would move during the games, or reach the opponents too. Pass "
                "the game without RunningNormalizeObservation, and a live model or a "
                "NormalizedPolicy, which bring their moments along."
            )


def _as_pools(game: Env, opponents: Any, learner: str | None, teams: TeamsLike | None) -> Any:
    def as_pool(source: Any, side: str | None) -> Any:
        if isinstance(source, Population) or hasattr(source, "policy_ids"):
            return source
        pool = Population(game, side, teams=teams)
        pool.add("opponent", source)
        return pool

    if isinstance(opponents, Mapping):
        return {side: as_pool(source, side) for side, source in opponents.items()}
    if learner is None or isinstance(opponents, Population) or hasattr(opponents, "policy_ids"):
        return as_pool(opponents, None)
    others = [side for side in opposing_teams(game, teams) if side != learner]
    return {side: as_pool(opponents, side) for side in others}


def _line_up(
    seating: Seating, policy: Policy, episodes: int, generator: np.random.Generator
) -> tuple[np.ndarray, list[dict[str, Policy]], np.ndarray, np.ndarray]:
    """Each episode's seat, each side's policies, who of them plays, and the opponents' ids."""
    rotations = np.arange(episodes) % len(seating.learner_sides)
    seats = np.array(seating.learner_sides)[rotations]
    own_name = _EVALUATED
    while any(own_name in pool for pool in seating.pools):
        own_name += "'"
    ids = np.full((episodes, len(seating.teams)), own_name, object)
    known: list[dict[str, Policy]] = [{own_name: policy} for _ in seating.teams]
    for seat in seating.seats:
        pool = seating.pools[seat.pool]
        mixture = {name: chance for name, chance in pool.mixture.items() if chance > 0}
        drawn = generator.choice(
            np.array(list(mixture), object), episodes, p=list(mixture.values())
        )
        ids[np.arange(episodes), np.array(seat.sides)[rotations]] = drawn
        for side in seat.sides:
            known[side].update({name: pool[name] for name in mixture})
    ids[np.arange(episodes), seats] = own_name
    lineups, columns = [], []
    for side, column in enumerate(ids.T):
        playing, index = np.unique(column, return_inverse=True)
        lineups.append({name: known[side][name] for name in playing})
        columns.append(index)
    met = (tuple(name for name in row if name != own_name) for row in ids)
    names = np.fromiter((others[0] if len(others) == 1 else others for others in met), object)
    return seats, lineups, np.stack(columns, axis=1), names
