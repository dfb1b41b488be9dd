"""The SB3 callback that grows a population from its learner and steers the matchmaking."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from scipy.special import entr
from stable_baselines3.common.callbacks import BaseCallback

from zoo_bridge.core import layers
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    real_number,
    whole_number,
)
from zoo_bridge.policies.sb3.training import training_adapter
from zoo_bridge.pools import LATEST, Folder, Population
from zoo_bridge.selfplay.matchmaking import Matchmaker, make_matchmaker
from zoo_bridge.selfplay.opponents import OpponentWrapper
from zoo_bridge.storage.upgrade import EARLIER_MATCHMAKER


class _LiveResults(Mapping[str, Any]):
    """A matchmaker's state as it is when read, so that a save in mid-rollout has every game."""

    def __init__(self, matchmaker: Matchmaker) -> None:
        self._state = matchmaker.get_state

    def __getitem__(self, name: str) -> Any:
        return self._state()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._state())

    def __len__(self) -> int:
        return len(self._state())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._state(),)


class SelfPlayCallback(BaseCallback):
    """Adds snapshots of the learner to a pool, and rewrites the mixture of its opponents.

    Snapshots are taken between rollouts, when the last update is in the weights. SB3's logger
    gets `selfplay/win_rate`, `pool_size`, `mixture_entropy` and `rating`.

    Args:
        pool: Where the snapshots go, as `snapshot_<timesteps>`.
        every: Timesteps between snapshots. With `gate`, the least time between them.
        gate: Take a snapshot only when the win rate is at least this. A draw counts half.
        window: The win rate is over the last so many games. The gate opens only after that many
            games since the last snapshot.
        matchmaker: A `Matchmaker`, or a name from `matchmaking.MATCHMAKERS`. Its results are kept
            with `pool`, and one that has none yet goes on from those that are there.
        latest: Keep a pinned entry `"latest"`, refreshed after every update. It is the newest.
        save_to: A folder that gets the pool at the start, after each snapshot and at the end.
        opponents: The pool that the learner meets, if that is not `pool`, as with unequal sides.
        verbose: As for SB3's callbacks.

    Examples:
        >>> import zoo_bridge as zb
        >>> from stable_baselines3 import PPO
        >>> from zoo_bridge.policies import RandomPolicy
        >>> pool = Population("zoo/rock_paper_scissors")
        >>> pool.add("random", RandomPolicy())
        >>> venv = zb.to_sb3(OpponentWrapper("zoo/rock_paper_scissors", pool), num_envs=8)
        >>> model = PPO("MlpPolicy", venv, n_steps=8).learn(128, SelfPlayCallback(pool, every=64))
        >>> pool.ids
        ('random', 'snapshot_64', 'snapshot_128')
    """

    def __init__(
        self,
        pool: Population,
        every: int | None = None,
        *,
        gate: float | None = None,
        window: int = 1000,
        matchmaker: Matchmaker | str = "uniform",
        latest: bool = False,
        save_to: Folder | None = None,
        opponents: Population | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.pool, self.opponents = pool, pool if opponents is None else opponents
        for given in (self.pool, self.opponents):
            if not isinstance(given, Population):
                raise InvalidArgumentError(
                    f"SelfPlayCallback takes a Population, not {given!r}. For an OpponentWrapper "
                    "made from a spec, pass env.populations[0]."
                )
        if every is None and gate is None and not latest:
            raise InvalidArgumentError("Say when to take snapshots: every=, gate= or latest=True.")
        self.every = None if every is None else whole_number("every", every)
        self.gate = None if gate is None else real_number("gate", gate, 0, 1)
        self.latest, self.save_to = latest, save_to
        self.matchmaker = make_matchmaker(matchmaker)
        self._scores: deque[float] = deque(maxlen=whole_number("window", window, maximum=10**9))
        self._games_since_snapshot = 0
        self._last_snapshot = self._last_seen = 0  # both on the model's clock
        self._updates_in_latest: int | None = None
        met = "itself" if self.opponents is pool else self.opponents.spec.id
        self._attachment = f"matchmaker against {met}"
        earlier = pool.attachments.get(self._attachment)
        if earlier is None and len(pool):  # an empty pool's learner has played nobody yet
            earlier = self.opponents.attachments.get(EARLIER_MATCHMAKER)
        if earlier is not None and isinstance(matchmaker, str):
            self.matchmaker.set_state(earlier)
        elif earlier is not None and not self.matchmaker._played:
            # A subclass may need more than a matchmaker of another kind has left.
            with contextlib.suppress(KeyError, InvalidArgumentError):
                self.matchmaker.set_state(earlier)

    @property
    def win_rate(self) -> float:
        """The learner's mean score over the last `window` games; 0.5 before any."""
        return float(np.mean(self._scores)) if self._scores else 0.5

    def _on_training_start(self) -> None:
        adapter = training_adapter(self.model)
        stack = [] if adapter is None else layers(adapter.game)
        wrappers = [layer for layer in stack if isinstance(layer, OpponentWrapper)]
        if not wrappers or self.opponents not in wrappers[0].populations:
            raise IncompatibleError(
                "The model does not train against this pool, so its snapshots would never be "
                "played. Train on zb.to_sb3(OpponentWrapper(game, pool), ...), or name the pool "
                "that it meets with opponents=."
            )
        self.pool._expect(self.model)
        self._wrapper = wrappers[0]
        # Each `learn` may set the clock back, or bring a model with another. The wait carries on.
        self._last_snapshot += self.model.num_timesteps - self._last_seen
        self._last_seen = self.model.num_timesteps
        self._updates_in_latest = None  # this may be another model
        self._rematch()
        self.pool.attachments[self._attachment] = _LiveResults(self.matchmaker)
        self._save()  # a folder that cannot take the pool is found out now, and not hours in

    def _on_rollout_start(self) -> None:
        self._follow_learner()

    def _on_step(self) -> bool:
        agents = len(self._wrapper.agents)
        infos = self.locals["infos"]
        ids, scores = [], []
        # The slots of a copy all report its one game.
        for copy in np.flatnonzero(self.locals["dones"][::agents]).tolist():
            info = infos[copy * agents]
            results = [(info["outcome"] + 1) / 2]
            if info["redealt"].any():
                results += np.repeat([0.0, 0.5, 1.0], info["redealt"]).tolist()
            self._scores.extend(results)
            self._games_since_snapshot += len(results)
            for name in self._wrapper._ids_from(self.opponents, info):
                ids += [name] * len(results)
                scores += results
        if ids:
            self.matchmaker.record(ids, scores)
        return True

    def _on_rollout_end(self) -> None:
        self.logger.record("selfplay/win_rate", self.win_rate)
        self.logger.record("selfplay/pool_size", len(self.pool))
        entropy = entr(list(self.opponents.mixture.values())).sum()
        self.logger.record("selfplay/mixture_entropy", float(entropy))
        self.logger.record("selfplay/rating", self.matchmaker.rating)

    def _on_training_end(self) -> None:
        self._follow_learner()
        self.pool.attachments[self._attachment] = self.matchmaker.get_state()
        self._save()

    def _follow_learner(self) -> None:
        now = self._last_seen = self.model.num_timesteps
        tags = {"timesteps": int(now)}
        if self.latest and self._updates_in_latest != self.model._n_updates:
            self.pool.add(LATEST, self.model, pinned=True, replace=True, tags=tags)
            self._updates_in_latest = self.model._n_updates
            if self.pool is self.opponents:
                self.matchmaker.renew(LATEST)
        due = self._snapshot_is_due(now)
        if due:
            name = f"snapshot_{now}"
            while name in self.pool:  # from an earlier run whose clock also started at 0
                name += "+"
            self.pool.add(name, self.model, tags={**tags, "rating": self.matchmaker.rating})
            # Counted from the schedule and not from now, so that rollouts do not stretch it.
            late = (now - self._last_snapshot) % (self.every or 1)
            self._last_snapshot = now if self.gate is not None else now - late
            self._games_since_snapshot = 0
        if self.latest:
            self.pool._make_newest(LATEST)  # matchmakers read ages from the order
        self._rematch()
        if due:
            self._save()

    def _snapshot_is_due(self, now: int) -> bool:
        waited = now - self._last_snapshot >= (self.every or 1)
        if self.gate is None:
            return waited and self.every is not None
        enough_games = self._games_since_snapshot >= (self._scores.maxlen or 0)
        return waited and enough_games and self.win_rate >= self.gate

    def _rematch(self) -> None:
        spec = self.opponents.spec
        mixture = self.matchmaker.mixture(spec)
        # A spec without a list is uniform, and stays so for newcomers as long as it gets none.
        if spec.meta_data.get("prob_list") is not None or len(set(mixture.values())) > 1:
            spec.update_prob_list(mixture)

    def _save(self) -> None:
        if self.save_to is not None:
            self.pool.save(self.save_to)
