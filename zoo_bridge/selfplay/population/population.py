"""`Population`: named policies for one side of a game, and the live spec that mixes them."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self, cast

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, unknown_id, whole_number
from zoo_bridge.core.wrapper import Wrapper, layers
from zoo_bridge.policies import Policy
from zoo_bridge.selfplay.population.entry import Entry
from zoo_bridge.selfplay.population.recipe import GameRecipe
from zoo_bridge.selfplay.population.spec import (
    SpecLike,
    StrategySpec,
    mixture_of,
    origin_of,
    policy_for_spec,
    set_checkpoint_dir,
    spec_for,
    storable_meta_data,
    unregister,
    validate_meta_data,
)
from zoo_bridge.selfplay.population.storage import (
    MAX_POOL_SIZE,
    PolicySource,
    StoredEntry,
    StoredPool,
    read_pool,
    write_pool,
)
from zoo_bridge.selfplay.population.validation import PolicyValidator
from zoo_bridge.selfplay.teams import Role, TeamsLike, checked_teams, first_shapes
from zoo_bridge.storage.documents import json_copy
from zoo_bridge.suites.registry import as_env
from zoo_bridge.wrappers.records import wrappers_in_play

Folder = str | os.PathLike[str]


class Population:
    """Named policies for one side of a game. `pool.spec` says how often each is met.

    Running environments follow the pool: a change counts from each sub-environment's next
    episode. Until the spec has a `prob_list`, all policies are equally likely; after that, a new
    policy has probability 0 until `pool.spec.update_prob_list` gives it one.

    Args:
        game: The game as the policies see it, with its observation and action wrappers: an `Env`,
            an id or a suite's own environment.
        side: The team or agent that they play, where the sides' spaces differ.
        teams: The sides, where `side` names one that the game does not have.
        max_size: Past this size, `add` evicts the oldest policy that is not pinned. The others'
            probabilities are scaled to sum to 1, or made equal if they were all 0.

    Attributes:
        spec: The live `StrategySpec`.
        attachments: JSON data that is saved with the pool, such as its payoff table.
        recipe: The game's id, options and wrappers; `recipe.env` builds it. Your own game has to
            be given again, through `recipe.given(game)`. None for a pool from format version 1.
        lost: The ids of the policies that `skip_damaged` left out, now or before an earlier save.

    Raises:
        UnknownIdError: The game has no such side.
        IncompatibleError: The agents that the pool would play have unequal spaces.

    Examples:
        >>> import tempfile
        >>> from zoo_bridge.policies import RandomPolicy
        >>> pool = Population("zoo/rock_paper_scissors", max_size=2)
        >>> pool.add("first", RandomPolicy(), pinned=True)
        >>> pool.add("second", RandomPolicy())
        >>> pool.add("third", RandomPolicy())  # evicts "second"
        >>> pool.spec.update_prob_list({"first": 0.25, "third": 0.75})
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pool.save(folder)
        ...     Population.load(folder).mixture
        {'first': 0.25, 'third': 0.75}
    """

    def __init__(
        self,
        game: object,
        side: str | None = None,
        *,
        teams: TeamsLike | None = None,
        max_size: int | None = None,
    ) -> None:
        game = as_env(game)
        sides = {**{agent: (agent,) for agent in game.agents}, **checked_teams(game, teams)}
        if side is not None and side not in sides:
            raise unknown_id("side", side, sides)
        agents = game.agents if side is None else sides[side]
        remedy = f"Make one Population(game, side=...) for each of {list(game.teams)}"
        role = Role.of(game, agents, first_shapes(game)[1], remedy)
        limit = (
            None if max_size is None else whole_number("max_size", max_size, maximum=MAX_POOL_SIZE)
        )
        self._start(
            StoredPool(
                identifier=side or game.name,
                game=game.name,
                recipe=GameRecipe.of(game),
                side=side,
                observation_space=role.observation_space,
                action_space=role.action_space,
                max_size=limit,
            ),
            role.masked,
            game,
        )

    def _start(self, stored: StoredPool[Policy], masked: bool | None, game: Env | None) -> None:
        self.game_id, self.side, self.max_size = stored.game, stored.side, stored.max_size
        self.observation_space, self.action_space = stored.observation_space, stored.action_space
        self.recipe, self.lost, self._skipped = stored.recipe, tuple(stored.lost), stored.skipped
        self.attachments: dict[str, Any] = dict(stored.attachments)
        wrappers = None if game is None else wrappers_in_play(game)
        self._validator = PolicyValidator(
            self.observation_space, self.action_space, masked, wrappers
        )
        self._entries = {
            one.id: Entry(one.id, one.policy, serial, one.pinned, dict(one.tags), one.uid)
            for serial, one in enumerate(stored.entries)
        }
        self._next_serial = len(self._entries)
        # The ids, and the same as a set for `in`.
        self._indexed: tuple[tuple[str, ...], frozenset[str]] = (), frozenset()
        self._changes = 0
        # The uids that were saved and are still held, and those that were saved and then removed.
        self._saved = {entry.uid for entry in stored.entries}
        self._removed: list[str] = []
        self._source: PolicySource = None  # for ids that are registered on the spec
        self._expected: Entry | None = None  # see `_expect`
        self._adopt(spec_for(stored))

    def _adopt(self, spec: SpecLike) -> None:
        self.spec = cast(StrategySpec, spec)  # MALib's has the same members
        if isinstance(spec, StrategySpec):
            spec._pool = self

    @classmethod
    def from_spec(
        cls,
        spec: SpecLike,
        game: object,
        policies: PolicySource = None,
        *,
        side: str | None = None,
        teams: TeamsLike | None = None,
    ) -> Self:
        """A pool that follows a spec built elsewhere, ours or MALib's.

        Args:
            spec: Stays live: later changes to it count for the pool.
            game: As for `Population`, and so are `side` and `teams`.
            policies: The policies, as a mapping or a function of the id. Those that it lacks come
                from the spec's `load_from_checkpoint`, never from an untrained `gen_policy()`.

        Raises:
            InvalidArgumentError: The spec is not valid, or there are no weights for one of its ids.
            IncompatibleError: The spec's pool or a policy does not fit the game.
        """
        pool = cls._following(spec, game, policies, side, teams)
        if getattr(spec, "_pool", None) is None:
            pool._adopt(spec)
        return pool

    @classmethod
    def _following(
        cls,
        spec: SpecLike,
        game: object,
        policies: PolicySource,
        side: str | None,
        teams: TeamsLike | None,
    ) -> Self:
        """`from_spec` without a link from the spec to the pool, which would keep it alive."""
        if not all(hasattr(spec, name) for name in ("id", "policy_ids", "meta_data")):
            raise InvalidArgumentError(f"Expected a Population or a StrategySpec, not {spec!r}.")
        if not (policies is None or isinstance(policies, Mapping) or callable(policies)):
            raise InvalidArgumentError(
                f"policies must be a mapping or a function of the id, not {policies!r}."
            )
        validate_meta_data(spec.policy_ids, spec.meta_data)
        game = as_env(game)
        pool = cls(game, side, teams=teams)
        if (origin := origin_of(spec)) is not None:
            role = Role(pool.observation_space, pool.action_space, masked=False)
            role.require_spaces(
                origin.observation_space, origin.action_space, origin.game, game.name
            )
            _require_game(origin.recipe, origin.game, game)
        pool.spec, pool._source = cast(StrategySpec, spec), policies
        for policy_id in spec.policy_ids:
            pool._fetch(policy_id)
        return pool

    @classmethod
    def load(
        cls,
        folder: Folder,
        game: object = None,
        policies: PolicySource = None,
        *,
        skip_damaged: bool = False,
    ) -> Self:
        """Open a saved pool. Nothing in it is unpickled or imported.

        Args:
            folder: What `save` wrote.
            game: If given, it must be the pool's own. For another, see `for_game`.
            policies: By id, the function of each `JaxPolicy` and the object of each host policy.
            skip_damaged: Leave out the policies whose weights are damaged or missing, and scale
                the others' probabilities to sum to 1. The pool lists them as `lost`.

        Raises:
            StorageError: The folder holds no pool, or a file in it is damaged or too new.
            InvalidArgumentError: A policy needs code that `policies` does not give.
            IncompatibleError: The pool is for another game, or `policies` does not fit it.
        """
        pool, stored = cls.__new__(cls), read_pool(folder, policies, skip_damaged)
        if game is None:
            pool._start(stored, None, None)
        else:
            game = as_env(game)
            role = _role_in(game, stored)
            pool._start(stored, role.masked, game)
            pool._require_role(role, game.name)
            pool.require_game(game)
        set_checkpoint_dir(pool.spec, folder)
        return pool

    def save(self, folder: Folder, *, overwrite: bool = False) -> None:
        """Write the pool atomically. Only new weights are written.

        Args:
            folder: Made if it is missing. What other processes have added to the same pool stays.
            overwrite: Replace the pool that is in the folder, whichever that is.

        Raises:
            StorageError: The folder holds another pool or cannot be written. It is unchanged.
            InvalidArgumentError: JSON cannot hold an attachment or the spec's `meta_data`.
        """
        entries = [self.entry(name) for name in self]
        stored = dataclasses.replace(self._stored(entries), meta_data=storable_meta_data(self.spec))
        # Noted first: a save that is interrupted may still have gone through.
        self._saved.update(entry.uid for entry in entries)
        write_pool(folder, stored, overwrite)
        set_checkpoint_dir(self.spec, folder)

    def for_game(self, game: object) -> Self:
        """A copy of the pool for another game, such as its own with other options.

        Args:
            game: As for `Population`. It must have the pool's spaces.

        Returns:
            A pool with the same policies, mixture, pins and tags, and with no attachments.

        Raises:
            IncompatibleError: The game has other spaces.
        """
        game, pool = as_env(game), type(self).__new__(type(self))
        stored = self._stored([self.entry(name) for name in self])
        role = _role_in(game, stored)
        self._require_role(role, game.name)
        empty = dataclasses.replace(
            self._stored([]),
            identifier=self.side or game.name,
            game=game.name,
            recipe=GameRecipe.of(game),
            attachments={},
            skipped={},
        )
        pool._start(empty, role.masked, game)
        for one in stored.entries:
            pool.add(one.id, one.policy, pinned=one.pinned, tags=one.tags)
        if stored.probabilities is not None:
            pool.spec.update_prob_list(self.mixture)
        return pool

    def require_game(self, game: Env) -> None:
        """Refuse any game but the pool's own.

        Args:
            game: It may have further wrappers around it that leave observations and actions alone.

        Raises:
            IncompatibleError: It is another game, or has other options, rules or wrappers.
        """
        _require_game(self.recipe, self.game_id, game)

    def add(
        self,
        policy_id: str,
        policy: object,
        *,
        pinned: bool = False,
        replace: bool = False,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        """Add a frozen copy of a policy.

        Args:
            policy_id: Any text that the pool does not hold yet.
            policy: A `Policy`, an SB3 model or the path of its `.zip`, or for the slower host
                path a Python function or a MALib-style policy.
            pinned: Never evict it.
            replace: An existing id takes the new weights and keeps its place, probability and
                pin. Running games finish against the old weights.
            tags: JSON data to keep with it.

        Raises:
            InvalidArgumentError: The id is taken, the weights hold NaN, or the pool is full of
                pinned policies.
            IncompatibleError: The policy does not fit the pool's spaces.
        """
        validate_meta_data([policy_id], {**self.spec.meta_data, "prob_list": None})
        listed = policy_id in self.spec.policy_ids
        old = self._entries.get(policy_id) if listed else None
        if old is not None and not replace:
            raise InvalidArgumentError(
                f"The pool already holds {policy_id!r}. Choose another id, or pass replace=True."
            )
        if not isinstance(tags, Mapping | None):
            raise InvalidArgumentError(f"tags must be a dict of JSON data, not {tags!r}.")
        own_tags = json_copy(tags or {}, "A policy's tag")
        entry = self._validator.entry(policy_id, policy, self._new_serial())
        entry.pinned, entry.tags = pinned or (old is not None and old.pinned), own_tags
        if not listed:
            evicted = self._to_evict()
            self.spec.register_policy_id(policy_id)
            if len(self.spec.policy_ids) == 1 and self.spec.meta_data.get("prob_list") is not None:
                self.spec.meta_data["prob_list"] = [1.0]
            for name in evicted:
                self.remove(name)
        self._hold(entry)

    def remove(self, policy_id: str) -> None:
        """Take a policy out, as an eviction does. Running games finish against it.

        Raises:
            UnknownIdError: The pool has no such policy.
        """
        if policy_id not in self:
            raise unknown_id("policy", policy_id, self)
        unregister(self.spec, policy_id)
        self._drop(policy_id)

    @property
    def ids(self) -> tuple[str, ...]:
        """The policies' ids, from the oldest to the newest."""
        return tuple(self.spec.policy_ids)

    @property
    def mixture(self) -> dict[str, float]:
        """Each policy's probability."""
        return dict(zip(self.ids, mixture_of(self.spec).tolist(), strict=True))

    def entry(self, policy_id: str) -> Entry:
        """A policy with its `pinned`, `tags` and `uid`. `pool[policy_id]` is the policy alone.

        Raises:
            UnknownIdError: The pool has no such policy.
        """
        if policy_id not in self:
            raise unknown_id("policy", policy_id, self)
        if policy_id not in self._entries:  # registered on the spec, not added here
            self._fetch(policy_id)
        return self._entries[policy_id]

    def __getitem__(self, policy_id: str) -> Policy:
        return self.entry(policy_id).policy

    def __contains__(self, policy_id: object) -> bool:
        ids = self.ids
        if self._indexed[0] is not ids:
            self._indexed = ids, frozenset(ids)
        return isinstance(policy_id, str) and policy_id in self._indexed[1]

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.spec.policy_ids)

    def __repr__(self) -> str:
        lost = f", and lost {self.lost}" if self.lost else ""
        return f"<Population for {self.side or 'any side'} of {self.game_id}: {self.ids}{lost}>"

    def _stored(self, entries: list[Entry]) -> StoredPool[Policy]:
        """The pool as plain data, with all its entries or with none, and no `meta_data`."""
        listed = self.spec.meta_data.get("prob_list")
        return StoredPool(
            identifier=self.spec.id,
            game=self.game_id,
            recipe=self.recipe,
            side=self.side,
            observation_space=self.observation_space,
            action_space=self.action_space,
            max_size=self.max_size,
            probabilities=None if listed is None or not entries else list(map(float, listed)),
            entries=[StoredEntry(e.id, e.policy, e.pinned, e.uid, e.tags) for e in entries],
            removed=self._removed,
            attachments=self.attachments,
            lost=self.lost,
            skipped=self._skipped,
        )

    def _revision(self) -> tuple[object, ...]:
        """Changes with the policies and their mixture, also after a direct edit of the spec."""
        listed = self.spec.meta_data.get("prob_list")
        return self._changes, self.ids, None if listed is None else list(listed)

    def _drawable(self) -> dict[Entry, float]:
        """The entries with their probabilities. An id of probability 0 may still lack weights."""
        for gone in self._entries.keys() - set(self.ids):  # taken off the spec directly
            self._drop(gone)
        chances = {
            self.entry(name): chance
            for name, chance in self.mixture.items()
            if chance > 0 or name in self._entries
        }
        return chances if self._expected is None else {**chances, self._expected: 0.0}

    def _expect(self, policy: object) -> None:
        """Check a policy now, and have games compile for its architecture before it is added."""
        entry = self._validator.entry("the learner", policy, self._new_serial())
        if not any(entry.architecture == held.architecture for held in self._entries.values()):
            self._expected = entry
            self._changes += 1

    def _require_role(self, role: Role, where: str) -> None:
        role.require_spaces(self.observation_space, self.action_space, self.game_id, where)

    _warn_of_another = require_game

    def _new_serial(self) -> int:
        self._next_serial += 1
        return self._next_serial - 1

    def _hold(self, entry: Entry) -> None:
        self._drop(entry.id)
        self._entries[entry.id] = entry
        self.lost = tuple(name for name in self.lost if name != entry.id)
        if self._expected is not None and self._expected.architecture == entry.architecture:
            self._expected = None

    def _drop(self, policy_id: str) -> None:
        old = self._entries.pop(policy_id, None)
        if old is not None and old.uid in self._saved:
            self._saved.remove(old.uid)
            self._removed.append(old.uid)
        self._changes += 1

    def _to_evict(self) -> list[str]:
        if self.max_size is None and len(self) >= MAX_POOL_SIZE:
            raise InvalidArgumentError(
                f"A pool holds at most {MAX_POOL_SIZE} policies. Set max_size."
            )
        excess = 0 if self.max_size is None else max(0, len(self) + 1 - self.max_size)
        unpinned = (name for name in self if not getattr(self._entries.get(name), "pinned", False))
        evicted = list(itertools.islice(unpinned, excess))
        if len(evicted) < excess:
            raise InvalidArgumentError(
                f"The pool is at its max_size of {self.max_size} and its policies are pinned. "
                "Remove one, or raise max_size."
            )
        return evicted

    def _fetch(self, policy_id: str) -> None:
        """Get the weights of an id that only the spec has."""
        found = policy_for_spec(self.spec, policy_id, self._source)
        self._hold(self._validator.entry(policy_id, found, self._new_serial()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt(self.spec)


def _require_game(recipe: GameRecipe | None, name: str | None, game: Env) -> None:
    """A pool of format version 1 has no `recipe`, and knows only its game's `name`."""
    differences = [None if name in (None, game.name) else f"it is {game.name}"]
    if recipe is not None:
        differences = []
        for layer in layers(game.plain()):
            differences.append(recipe.difference(GameRecipe.of(layer)))
            if not (differences[-1] and isinstance(layer, Wrapper)) or layer.changes_play:
                break
    if differences[-1]:
        own = "" if recipe is None or recipe.needs_game else ", which is pool.recipe.env"
        raise IncompatibleError(
            f"The pool was made for {recipe or name}, and this game differs: {differences[0]}. "
            f"Give its own game{own}. To play this one all the same, use pool.for_game(game)."
        )


def _role_in(game: Env, stored: StoredPool[Policy]) -> Role:
    """The role that a stored pool would have in `game`, whether or not it fits."""
    agents = game.teams.get(str(stored.side), (str(stored.side),))
    if not set(agents) <= set(game.agents):
        agents = game.agents  # a side from `teams=` is not the game's to know
    first = first_shapes(game)[1]
    roles = [Role.of(game, [agent], first, "") for agent in agents]
    spaces = stored.observation_space, stored.action_space
    return next((role for role in roles if role[:2] == spaces), roles[0])
