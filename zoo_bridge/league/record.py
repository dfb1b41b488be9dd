"""A league as it stands, and its folder.

Pools only grow, and they are saved before `league.json`, which lists the policies that count. So
that file's one atomic move commits an iteration, and whatever a crash left beyond it is ignored.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import filelock

from zoo_bridge.core.errors import StorageError
from zoo_bridge.league.contest import Populations
from zoo_bridge.league.table import PayoffTable
from zoo_bridge.league.table_storage import attached, restricted
from zoo_bridge.selfplay.population import PolicySource, Population
from zoo_bridge.selfplay.store.documents import (
    MAX_DOCUMENT_BYTES,
    Fields,
    decode_document,
    encode_document,
)
from zoo_bridge.selfplay.store.files import (
    as_folder,
    read_limited,
    remove_partial_files,
    write_atomically,
)
from zoo_bridge.selfplay.store.manifest import MANIFEST, decode_manifest
from zoo_bridge.selfplay.store.records import StoredPool

INDEX = "league.json"
FORMAT, VERSION = "zoo_bridge league", 1
POOL_FOLDERS = ("pool_0", "pool_1")
MAX_POLICIES = 1024  # in one population: the table must fit into a manifest

Tags = dict[str, dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Iteration:
    """The league after one round of responses. Iteration 0 is the league as it began.

    Attributes:
        mixtures: For each population, the probability of each policy that has any.
        value: The rows' expected return against the columns under those mixtures.
        nash_conv: Exact, where the game can be enumerated and the policies give probabilities.
        lower_bound: On NashConv: what the next iteration's responses gain, by the payoff table.
        seconds: How long the iteration took.
    """

    mixtures: tuple[dict[str, float], ...]
    value: float
    nash_conv: float | None
    lower_bound: float | None
    seconds: float


@dataclasses.dataclass(eq=False, repr=False)
class League:
    """What `psro` has found so far.

    Attributes:
        settings: `game` (its name), `teams` (each side's agents), `sides`, `shared`, `oracle`,
            `solver`, `episodes` (None for exact payoffs) and `seed`.
        meta_data: The caller's own JSON.
        history: Every iteration, from 0.
        table: The payoffs of all the policies so far.
        tags: For each population, its policies' tags by id.
    """

    settings: dict[str, Any]
    meta_data: dict[str, Any]
    history: list[Iteration]
    table: PayoffTable
    tags: list[Tags]
    _pools: Populations | Callable[[], Populations]

    @cached_property
    def populations(self) -> Populations:
        """The one population, or `{side: population}`, with the last iteration's mixtures."""
        return self._pools() if callable(self._pools) else self._pools

    @property
    def teams(self) -> dict[str, list[str]]:
        """Each side's agents."""
        return dict(zip(self.settings["sides"], self.settings["teams"], strict=True))

    @classmethod
    def of(
        cls,
        populations: Populations,
        table: PayoffTable,
        history: list[Iteration],
        settings: dict[str, Any],
        meta_data: Mapping[str, Any] | None = None,
    ) -> "League":
        """A league in memory."""
        tags = tags_of(populations)
        return cls(settings, dict(meta_data or {}), history, table, tags, populations)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], policies: PolicySource | None = None) -> "League":
        """Open a league at its last finished iteration, also while it runs.

        Weights are read when `populations` is first used; `policies` is as in `Population.load`.
        """
        path = as_folder(folder)
        fields = _read_index(path)
        where = fields.where
        settings = _settings(Fields(fields.take("settings", dict), f"{where}, settings"))
        meta_data = fields.take("meta_data", dict, {})
        listed = [_texts(ids, where) for ids in fields.take("policies", list)]
        entries = fields.take("history", list)
        fields.finish()
        if not entries:
            raise StorageError(f"The league in {path} was stopped before its first iteration.")
        shared = settings["shared"]
        if len(listed) != (1 if shared else 2):
            raise StorageError(f"{where} must list the policies of each population.")
        if len(entries) > MAX_POLICIES:
            raise StorageError(f"{where} has more iterations than the limit of {MAX_POLICIES}.")
        history = [
            _iteration(Fields(entry, f"{where}, iteration {number}"), listed)
            for number, entry in enumerate(entries)
        ]
        manifests = [_read_manifest(path / name) for name in POOL_FOLDERS[: len(listed)]]
        table = _table_in(manifests[0], path / POOL_FOLDERS[0] / MANIFEST, listed[0], listed[-1])
        tags = [{entry.id: dict(entry.tags) for entry in pool.entries} for pool in manifests]
        if table.sides != (None if shared else tuple(settings["sides"])):
            raise StorageError(f"The payoff table in {path} is not this league's.")
        pools = partial(_read_pools, path, table.sides, listed, history[-1], policies)
        return cls(settings, meta_data, history, table, tags, pools)

    def __repr__(self) -> str:
        return f"<League on {self.settings.get('game')} after {len(self.history) - 1} iterations>"


def pools_in(populations: Populations) -> list[Population]:
    return list(populations.values()) if isinstance(populations, dict) else [populations]


def tags_of(populations: Populations) -> list[Tags]:
    return [{name: dict(pool.entry(name).tags) for name in pool} for pool in pools_in(populations)]


def set_mixture(pool: Population, mixture: Mapping[str, float]) -> None:
    pool.spec.update_prob_list({name: mixture.get(name, 0.0) for name in pool})


@contextlib.contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    """Create `folder`, and keep other runs out of it. The lock ends with its process."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise StorageError(f"Another run is writing to {folder}. Use another folder.") from error
    except OSError as error:
        raise StorageError(f"Cannot write to the folder {folder}: {error}.") from error
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def has_history(folder: Path) -> bool:
    return os.path.lexists(folder / INDEX) and bool(_read_index(folder).take("history", list))


def claim(folder: Path, settings: Mapping[str, Any], meta_data: Mapping[str, Any]) -> None:
    """Mark the folder as a league's, before any pool is saved in it."""
    fields = {"settings": settings, "meta_data": meta_data, "policies": [], "history": []}
    write_atomically(folder / INDEX, encode_document(FORMAT, VERSION, fields))


def save(league: League, folder: Path) -> None:
    pools = pools_in(league.populations)
    fields = {
        "settings": league.settings,
        "meta_data": league.meta_data,
        "policies": [pool.ids for pool in pools],
        "history": [vars(iteration) for iteration in league.history],
    }
    index = encode_document(FORMAT, VERSION, fields)
    for name, pool in zip(POOL_FOLDERS, pools, strict=False):
        pool.save(folder / name)
    write_atomically(folder / INDEX, index)


def _read_index(folder: Path) -> Fields:
    path = folder / INDEX
    return decode_document(read_limited(path, MAX_DOCUMENT_BYTES), FORMAT, VERSION, str(path))


def _settings(fields: Fields) -> dict[str, Any]:
    kinds = {"game": str, "sides": list, "teams": list, "shared": bool, "oracle": str}
    kinds |= {"solver": str, "seed": int}
    settings = {name: fields.take(name, kind) for name, kind in kinds.items()}
    settings["episodes"] = fields.take("episodes", int, None)
    fields.finish()
    sides, teams = settings["sides"], settings["teams"]
    if not (all(map(_are_texts, [sides, *teams])) and len(set(sides)) == len(sides) == len(teams)):
        raise StorageError(f"{fields.where} must name the 'sides', and in 'teams' their agents.")
    return settings


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and {type(value) for value in values} == {str}


def _texts(ids: Any, where: str) -> list[str]:
    if not _are_texts(ids):
        raise StorageError(f"{where}: 'policies' must hold a list of ids for each population.")
    if len(ids) > MAX_POLICIES:
        raise StorageError(f"{where} lists {len(ids):,} policies, and the limit is {MAX_POLICIES}.")
    if len(set(ids)) < len(ids):
        raise StorageError(f"{where}: 'policies' lists an id more than once.")
    return ids


def _iteration(fields: Fields, listed: list[list[str]]) -> Iteration:
    given = fields.take("mixtures", list)
    if len(given) != len(listed):
        raise StorageError(f"{fields.where} must have a mixture for each population.")
    mixtures = []
    for shares, ids in zip(given, listed, strict=True):
        part = Fields(shares, f"{fields.where}, mixture")
        mixture = {name: part.take(name, float) for name in ids if name in shares}
        part.finish()
        total = sum(mixture.values())
        # As far off as rounding each to two places can be, like a manifest's.
        if abs(total - 1) > min(0.005 * len(mixture), 0.05) + 1e-9 or min(mixture.values()) < 0:
            raise StorageError(f"{part.where} must have probabilities that sum to 1.")
        scale = 1 if abs(total - 1) < 1e-9 else total
        mixtures.append({name: share / scale for name, share in mixture.items()})
    iteration = Iteration(
        tuple(mixtures),
        value=fields.take("value", float),
        nash_conv=fields.take("nash_conv", float, None),
        lower_bound=fields.take("lower_bound", float, None),
        seconds=fields.take("seconds", float),
    )
    fields.finish()
    return iteration


def _read_manifest(folder: Path) -> StoredPool:
    path = folder / MANIFEST
    return decode_manifest(read_limited(path, MAX_DOCUMENT_BYTES), str(path))


def _table_in(
    manifest: StoredPool, path: Path, row_ids: list[str], column_ids: list[str]
) -> PayoffTable:
    stored = attached(manifest.attachments, str(path))
    if not (
        stored
        and set(row_ids) <= set(stored.table.row_ids)
        and set(column_ids) <= set(stored.table.column_ids)
    ):
        raise StorageError(f"{path} lacks the payoffs of some policies that {INDEX} lists.")
    return restricted(stored.table, row_ids, column_ids)


def _read_pools(
    folder: Path,
    sides: tuple[str, str] | None,
    listed: list[list[str]],
    last: Iteration,
    policies: PolicySource | None,
) -> Populations:
    pools = [
        _read_pool(folder / name, ids, mixture, policies)
        for name, ids, mixture in zip(POOL_FOLDERS, listed, last.mixtures, strict=False)
    ]
    return dict(zip(sides, pools, strict=True)) if sides else pools[0]


def _read_pool(
    folder: Path, ids: list[str], mixture: Mapping[str, float], policies: PolicySource | None
) -> Population:
    pool = Population.load(folder, policies=policies)
    if lost := [name for name in ids if name not in pool]:
        raise StorageError(f"{folder} lacks the policies {lost}, which {INDEX} lists.")
    for name in set(pool) - set(ids):
        pool.remove(name)
    set_mixture(pool, mixture)
    return pool
