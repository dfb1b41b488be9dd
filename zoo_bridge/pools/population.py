"""`Population`: named policies for one side of a game, with the mixture over them."""

import itertools
import os
from collections.abc import Iterator, Mapping, MutableMapping
from functools import cached_property
from typing import Any, Self

from zoo_bridge.core import Env, Wrapper, layers
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, unknown_id, whole_number
from zoo_bridge.policies import Policy
from zoo_bridge.pools.entries import Entry, PolicyValidator
from zoo_bridge.pools.folder import Folder, PoolContents, read_manifest, read_pool, write_pool
from zoo_bridge.pools.manifest import MANIFEST, MAX_POOL_SIZE, Manifest, StoredPolicy
from zoo_bridge.pools.mixture import Mixture
from zoo_bridge.pools.policy_file import PolicySource, kind_of
from zoo_bridge.pools.recipe import GameRecipe
from zoo_bridge.pools.spec import (
    SPACES,
    SpecLike,
    StrategySpec,
    mixture_of,
    new_meta_data,
    policy_for_spec,
    set_mixture,
    shares_of,
    storable_meta_data,
    untrained_policy,
    validate_meta_data,
)
from zoo_bridge.pools.teams import Role, TeamsLike, checked_teams, first_shapes
from zoo_bridge.storage.documents import json_copy
from zoo_bridge.storage.files import as_folder
from zoo_bridge.suites.registry import wrap
from zoo_bridge.wrappers.records import wrappers_in_play

LATEST = "latest"  # the id of the snapshot that follows its learner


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
        game = wrap(game)
        sides = {**{agent: (agent,) for agent in game.agents}, **checked_teams(game, teams)}
        if side is not None and side not in sides:
            raise unknown_id("side", side, sides)
        agents = game.agents if side is None else sides[side]
        remedy = f"Make one Population(game, side=...) for each of {list(game.teams)}"
        role = Role.of(game, agents, first_shapes(game)[1], remedy)
        if max_size is not None:
            max_size = whole_number("max_size", max_size, maximum=MAX_POOL_SIZE)
        self._start(_empty_pool(game, side, role, max_size), game, role.masked)

    def _start(self, contents: PoolContents, game: Env | None, masked: bool | None) -> None:
        manifest, policies, self._skipped = contents
        self._identifier, self.game_id = manifest.identifier, manifest.game
        self.side, self.max_size, self.recipe = manifest.side, manifest.max_size, manifest.recipe
        spaces = manifest.observation_space, manifest.action_space
        self.observation_space, self.action_space = spaces
        self.attachments: dict[str, Any] = dict(manifest.attachments)
        self.lost = tuple(manifest.lost)
        self._meta_data: MutableMapping[str, Any] = new_meta_data(manifest)
        self._own_mixture = manifest.mixture
        self._entries = {
            one.id: Entry(one.id, policies[one.id], serial, one.pinned, dict(one.tags), one.uid)
            for serial, one in enumerate(manifest.policies)
        }
        self._next_serial, self._changes = len(self._entries), 0
        wrappers = None if game is None else wrappers_in_play(game)
        self._validator = PolicyValidator(*spaces, masked, wrappers)
        # The uids that were saved and are still held, and those that were saved and then removed.
        self._saved = {one.uid for one in manifest.policies}
        self._removed: list[str] = []
        self._followed: SpecLike | None = None  # see `from_spec`, and so is the source
        self._source: PolicySource = None
        self._expected: Entry | None = None  # see `_expect`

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
            spec: Stays live: later changes to it count for the pool, and the other way round.
            game: As for `Population`, and so are `side` and `teams`.
            policies: The policies, as a mapping or a function of the id. Those that it lacks come
                from the spec's `load_from_checkpoint`, never from an untrained `gen_policy()`.

        Raises:
            InvalidArgumentError: The spec is not valid, or there are no weights for one of its ids.
            IncompatibleError: The spec's pool or a policy does not fit the game.
        """
        if not all(hasattr(spec, name) for name in ("id", "policy_ids", "meta_data")):
            raise InvalidArgumentError(f"Expected a Population or a StrategySpec, not {spec!r}.")
        if not (policies is None or isinstance(policies, Mapping) or callable(policies)):
            raise InvalidArgumentError(
                f"policies must be a mapping or a function of the id, not {policies!r}."
            )
        validate_meta_data(spec.policy_ids, spec.meta_data)
        game = wrap(game)
        pool = cls(game, side, teams=teams)
        if (origin := _origin_of(spec)) is not None:
            role = Role(pool.observation_space, pool.action_space, masked=False)
            role.require_spaces(
                origin.observation_space, origin.action_space, origin.game, game.name
            )
            _require_game(origin.recipe, origin.game, game)
        pool._followed, pool._source = spec, policies
        pool._identifier, pool._meta_data = spec.id, spec.meta_data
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
        pool, contents = cls.__new__(cls), read_pool(folder, policies, skip_damaged)
        if game is None:
            pool._start(contents, None, None)
        else:
            game = wrap(game)
            pool._start(contents, game, _role_in(game, contents.manifest).masked)
            pool.require_game(game)
        pool._note_folder(folder)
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
        entries = [self.entry(policy_id) for policy_id in self]
        shares = self._mixture.prob_list or [None] * len(entries)
        listed = [
            StoredPolicy.model_construct(
                id=entry.id,
                probability=share,
                pinned=bool(entry.pinned),
                tags=entry.tags,
                kind=kind_of(entry.policy),
                uid=entry.uid,
            )
            for entry, share in zip(entries, shares, strict=True)
        ]
        fields = {"policies": listed, "meta_data": storable_meta_data(self._meta_data)}
        policies = {entry.id: entry.policy for entry in entries}
        contents = PoolContents(self._header().model_copy(update=fields), policies, self._skipped)
        # Noted first: a save that is interrupted may still have gone through.
        self._saved.update(entry.uid for entry in entries)
        write_pool(folder, contents, overwrite)
        self._note_folder(folder)

    def for_game(self, game: object) -> Self:
        """A copy of the pool for another game, such as its own with other options.

        Args:
            game: As for `Population`. It must have the pool's spaces.

        Returns:
            A pool with the same policies, mixture, pins and tags, and with no attachments.

        Raises:
            IncompatibleError: The game has other spaces.
        """
        game, pool = wrap(game), type(self).__new__(type(self))
        role = _role_in(game, self._header())
        pool._start(_empty_pool(game, self.side, role, self.max_size), game, role.masked)
        for entry in map(self.entry, self):
            pool.add(entry.id, entry.policy, pinned=entry.pinned, tags=entry.tags)
        pool._mixture, pool.lost = self._mixture, self.lost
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
        Mixture.checked([policy_id])
        listed = policy_id in self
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
            self._mixture = self._mixture.over([*self, policy_id])
            for oldest in evicted:
                self.remove(oldest)
        self._hold(entry)

    def remove(self, policy_id: str) -> None:
        """Take a policy out, as an eviction does. Running games finish against it.

        Raises:
            UnknownIdError: The pool has no such policy.
        """
        if policy_id not in self:
            raise unknown_id("policy", policy_id, self)
        self._mixture = self._mixture.over(other for other in self if other != policy_id)
        self._drop(policy_id)

    @cached_property
    def spec(self) -> StrategySpec:
        """The pool's ids and mixture as a `StrategySpec`. A change to either shows in both."""
        return PoolSpec(self)

    @property
    def ids(self) -> tuple[str, ...]:
        """The policies' ids, from the oldest to the newest."""
        return self._mixture.ids

    @property
    def mixture(self) -> dict[str, float]:
        """Each policy's probability."""
        return shares_of(self._mixture, self._identifier)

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
        return isinstance(policy_id, str) and policy_id in self._mixture.shares

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __repr__(self) -> str:
        lost = f", and lost {self.lost}" if self.lost else ""
        return f"<Population for {self.side or 'any side'} of {self.game_id}: {self.ids}{lost}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "spec"}

    @property
    def _mixture(self) -> Mixture:
        if (spec := self._followed) is not None:  # it cannot tell us when it is changed
            listed = spec.meta_data.get("prob_list")
            now = Mixture(tuple(spec.policy_ids), None if listed is None else tuple(listed))
            if now != self._own_mixture:
                self._own_mixture = mixture_of(spec)
        return self._own_mixture

    @_mixture.setter
    def _mixture(self, mixture: Mixture) -> None:
        self._own_mixture = mixture
        if self._followed is not None:
            set_mixture(self._followed, mixture)

    def _header(self) -> Manifest:
        """The pool's manifest, without its policies and `meta_data`."""
        return Manifest.model_construct(
            identifier=self._identifier,
            game=self.game_id,
            side=self.side,
            max_size=self.max_size,
            policies=[],
            recipe=self.recipe,
            observation_space=self.observation_space,
            action_space=self.action_space,
            attachments=self.attachments,
            removed=self._removed,
            lost=list(self.lost),
        )

    def _note_folder(self, folder: Folder) -> None:
        """Let a copy of the spec find the weights, in another process too."""
        self._meta_data["checkpoint_dir"] = os.path.abspath(os.path.expanduser(folder))

    def _make_newest(self, policy_id: str) -> None:
        others = (other for other in self if other != policy_id)
        self._mixture = self._mixture.over([*others, policy_id])

    def _revision(self) -> tuple[object, ...]:
        """Changes with the policies and their mixture."""
        return self._changes, self._mixture

    def _drawable(self) -> dict[Entry, float]:
        """The entries with their probabilities. An id of probability 0 may still lack weights."""
        for gone in self._entries.keys() - set(self.ids):  # taken off the spec directly
            self._drop(gone)
        chances = {
            self.entry(policy_id): chance
            for policy_id, chance in self.mixture.items()
            if chance > 0 or policy_id in self._entries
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

    def _new_serial(self) -> int:
        self._next_serial += 1
        return self._next_serial - 1

    def _hold(self, entry: Entry) -> None:
        self._drop(entry.id)
        self._entries[entry.id] = entry
        self.lost = tuple(lost for lost in self.lost if lost != entry.id)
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
        pinned = {entry.id for entry in self._entries.values() if entry.pinned}
        unpinned = (policy_id for policy_id in self if policy_id not in pinned)
        evicted = list(itertools.islice(unpinned, excess))
        if len(evicted) < excess:
            raise InvalidArgumentError(
                f"The pool is at its max_size of {self.max_size} and its policies are pinned. "
                "Remove one, or raise max_size."
            )
        return evicted

    def _fetch(self, policy_id: str) -> None:
        """Get the weights of an id that only the spec has."""
        spec = self.spec if self._followed is None else self._followed
        found = policy_for_spec(spec, policy_id, self._source)
        self._hold(self._validator.entry(policy_id, found, self._new_serial()))


class PoolSpec(StrategySpec):
    """The `spec` of a pool. It holds nothing itself, and a copy or a pickle is a plain spec."""

    def __init__(self, pool: Population) -> None:
        self.pool, self.meta_data = pool, _MetaData(pool)

    @property
    def id(self) -> str:
        return self.pool._identifier

    @id.setter
    def id(self, identifier: str) -> None:
        self.pool._identifier = identifier

    @property
    def policy_ids(self) -> tuple[str, ...]:
        return self.pool.ids

    @policy_ids.setter
    def policy_ids(self, ids: tuple[str, ...]) -> None:
        self.pool._mixture = self.pool._mixture.over(ids)

    def load_from_checkpoint(self, policy_id: str, policies: PolicySource = None) -> Policy:
        if policy_id in self.pool and policy_id in self.pool._entries:
            return self.pool[policy_id]
        return super().load_from_checkpoint(policy_id, policies)

    def __reduce__(self) -> tuple[Any, ...]:
        return StrategySpec, (self.id, self.policy_ids, dict(self.meta_data))


class _MetaData(MutableMapping[str, Any]):
    """A pool's meta data, with its mixture under the key `prob_list`."""

    def __init__(self, pool: Population) -> None:
        self._pool = pool

    def _items(self) -> dict[str, Any]:
        items, listed = dict(self._pool._meta_data), self._pool._mixture.prob_list
        return items if listed is None else {**items, "prob_list": _ProbList(listed, self)}

    def __getitem__(self, key: str) -> Any:
        return self._items()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items())

    def __len__(self) -> int:
        return len(self._items())

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "prob_list":
            self._pool._meta_data[key] = value
        else:
            mixture = Mixture.checked(self._pool.ids, value)
            self._pool._meta_data.pop(key, None)  # of a spec that the pool follows
            self._pool._mixture = mixture

    def __delitem__(self, key: str) -> None:
        if key == "prob_list" and key in self:
            self[key] = None
        else:
            del self._pool._meta_data[key]

    def __repr__(self) -> str:
        return repr(self._items())

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._items(),)


class _ProbList(list[float]):
    """A copy of a pool's probabilities, through which an assignment reaches the pool."""

    def __init__(self, values: tuple[float, ...], meta_data: _MetaData) -> None:
        super().__init__(values)
        self._meta_data = meta_data

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self._meta_data["prob_list"] = list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _empty_pool(game: Env, side: str | None, role: Role, max_size: int | None) -> PoolContents:
    manifest = Manifest.model_construct(
        identifier=side or game.name,
        game=game.name,
        side=side,
        max_size=max_size,
        policies=[],
        recipe=GameRecipe.of(game),
        observation_space=role.observation_space,
        action_space=role.action_space,
    )
    return PoolContents(manifest)


def _origin_of(spec: SpecLike) -> Manifest | None:
    """The game and the spaces of the pool that a spec stands for, if it stands for one."""
    if isinstance(spec, PoolSpec):
        return spec.pool._header()
    folder = spec.meta_data.get("checkpoint_dir") if isinstance(spec, StrategySpec) else None
    if folder is not None and (as_folder(folder) / MANIFEST).is_file():
        return read_manifest(folder)
    if spec.meta_data["policy_cls"] is untrained_policy:
        return Manifest.model_construct(**{key: spec.meta_data["kwargs"][key] for key in SPACES})
    return None


def _require_game(recipe: GameRecipe | None, name: str | None, game: Env) -> None:
    """Without a `recipe`, only the game's `name` is compared."""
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


def _role_in(game: Env, pool: Manifest) -> Role:
    """The role that a pool has in `game`, which must have its spaces."""
    agents = game.teams.get(str(pool.side), (str(pool.side),))
    if not set(agents) <= set(game.agents):
        agents = game.agents  # a side from `teams=` is not the game's to know
    first = first_shapes(game)[1]
    roles = [Role.of(game, [agent], first, "") for agent in agents]
    spaces = pool.observation_space, pool.action_space
    role = next((role for role in roles if role[:2] == spaces), roles[0])
    role.require_spaces(*spaces, pool.game, game.name)
    return role
