"""A league as it stands, and its folder.

Pools only grow, and they are saved before `league.json`, which lists the policies that count. So
that file's one atomic move commits an iteration, and whatever a crash left beyond it is ignored.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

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
from zoo_bridge.selfplay.store.files import as_folder, read_limited, write_atomically
from zoo_bridge.selfplay.store.manifest import MANIFEST, decode_manifest

INDEX = "league.json"
FORMAT, VERSION = "zoo_bridge league", 1
POOL_FOLDERS = ("pool_0", "pool_1")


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
    """

    settings: dict[str, Any]
    meta_data: dict[str, Any]
    history: list[Iteration]
    table: PayoffTable
    _pools: Callable[[], Populations]

    @cached_property
    def populations(self) -> Populations:
        """The one population, or `{side: population}`, with the last iteration's mixtures."""
        return self._pools()

    @classmethod
    def load(cls, folder: str | os.PathLike[str], policies: PolicySource | None = None) -> "League":
        """Open a league at its last finished iteration, also while it runs.

        Weights are read when `populations` is first used; `policies` is as in `Population.load`.
        """
        path = as_folder(folder)
        fields = _read_index(path)
        where, settings = fields.where, fields.take("settings", dict)
        meta_data = fields.take("meta_data", dict, {})
        listed = [_texts(ids, where) for ids in fields.take("policies", list)]
        entries = fields.take("history", list)
        fields.finish()
        if not entries:
            raise StorageError(f"The league in {path} was stopped before its first iteration.")
        shared = Fields(settings, f"{where}, settings").take("shared", bool)
        if len(listed) != (1 if shared else 2):
            raise StorageError(f"{where} must list the policies of each population.")
        history = [
            _iteration(Fields(entry, f"{where}, iteration {number}"), listed)
            for number, entry in enumerate(entries)
        ]
        table = _read_table(path / POOL_FOLDERS[0], listed[0], listed[-1])
        if shared != (table.sides is None):
            raise StorageError(f"The payoff table in {path} is not this league's.")

        def pools() -> Populations:
            loaded = [
                _read_pool(path / name, ids, mixture, policies)
                for name, ids, mixture in zip(
                    POOL_FOLDERS, listed, history[-1].mixtures, strict=False
                )
            ]
            return dict(zip(table.sides, loaded, strict=True)) if table.sides else loaded[0]

        return cls(settings, meta_data, history, table, pools)

    def __repr__(self) -> str:
        return f"<League on {self.settings.get('game')} after {len(self.history) - 1} iterations>"


def pools_in(populations: Populations) -> list[Population]:
    return list(populations.values()) if isinstance(populations, dict) else [populations]


def set_mixture(pool: Population, mixture: Mapping[str, float]) -> None:
    pool.spec.update_prob_list({name: mixture.get(name, 0.0) for name in pool})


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


def _texts(ids: Any, where: str) -> list[str]:
    if not (isinstance(ids, list) and ids and all(isinstance(name, str) for name in ids)):
        raise StorageError(f"{where}: 'policies' must hold a list of ids for each population.")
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
        if abs(total - 1) > 0.01 or min(mixture.values()) < 0:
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


def _read_table(folder: Path, row_ids: list[str], column_ids: list[str]) -> PayoffTable:
    path = folder / MANIFEST
    manifest = decode_manifest(read_limited(path, MAX_DOCUMENT_BYTES), str(path))
    stored = attached(manifest.attachments, str(path))
    if not (
        stored
        and set(row_ids) <= set(stored.table.row_ids)
        and set(column_ids) <= set(stored.table.column_ids)
    ):
        raise StorageError(f"{path} lacks the payoffs of some policies that {INDEX} lists.")
    return restricted(stored.table, row_ids, column_ids)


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
