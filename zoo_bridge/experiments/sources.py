"""Opens whatever a user names as policies: a folder of any kind, a model, a game or an object."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnknownIdError,
)
from zoo_bridge.experiments.folder import RECORDS, kind_of, numbered_folders
from zoo_bridge.experiments.leagues import read_league
from zoo_bridge.experiments.lineup import (
    PLAY_ANYWAY,
    RANDOM_PLAY,
    Lineup,
    Member,
    Sides,
    sides_of_pools,
)
from zoo_bridge.experiments.run import RANDOM, Run, load_runs
from zoo_bridge.policies import Policy, as_policy, from_sb3
from zoo_bridge.pools import LATEST, GameRecipe, Manifest, Population, read_manifest, read_policy
from zoo_bridge.storage.signature import fingerprint
from zoo_bridge.suites.registry import env_ids, names_code

RANDOM_LABEL = "random play"
_REMEDIES = {
    "run": "train --resume brings a run's latest policy back from its model, and drops snapshots "
    "that are lost.",
    "league": "league --resume finds a lost response again.",
    "pool": "Restore that file, or choose one policy. To drop it for good, load the pool with "
    "skip_damaged=True and save it.",
}


def open_source(
    source: object,
    game: object = None,
    options: Mapping[str, Any] | None = None,
    *,
    other_game: bool = False,
) -> Lineup:
    """Open a source. No policy is read and no stored game is built until it is asked for.

    Args:
        source: The folder of a run, of seeds, of a league or of a pool; `"FOLDER:POLICY"`; an SB3
            `.zip`; `"random"`, or a game as for `zb.make` with random play in it; a `Run`; a
            population, `{side: population}`, or anything that `Population.add` takes.
        game: As for `train`. Where a folder names an id, this and the `options` take its place,
            and a note says so. A folder on the user's own game needs that game.
        options: For `zb.make`.
        other_game: Accept any game also in place of the user's own.

    Raises:
        IncompatibleError: `game` is not the folder's own.
        StorageError: The source is none of those, or its record is damaged.
    """
    lineup = _opened(source)
    if lineup.kind == "game":
        game = source if game is None else game
    if lineup.recipe is not None and lineup.kind != "object" and not lineup.recipe.needs_game:
        shared = _stored_recipe(json.dumps(lineup.recipe.as_json()), jax.enable_x64.value)
        lineup = dataclasses.replace(lineup, recipe=shared)
    stored = lineup.recipe
    if stored is None:
        recipe = None if game is None else GameRecipe.for_game(game, options)
        return dataclasses.replace(lineup, recipe=recipe)
    if game is None and options:
        stored.require_buildable(given=options)
        game = stored.id
    if game is None:
        recipe = stored
    elif stored.signature is None or other_game:
        recipe = stored.varied(game, options)
    else:
        try:
            recipe = stored.given(game, options)
        except IncompatibleError as error:
            raise IncompatibleError(f"{error} {PLAY_ANYWAY}") from None
    if not (lineup.knows_options or game is not None or _payoffs_confirm_game(lineup)):
        doubt = (
            f"{lineup.label} has only the name of its game, so this is {stored}. If it had "
            "options, give them with --set."
        )
        lineup = dataclasses.replace(lineup, notes=(*lineup.notes, doubt))
    if recipe is not stored and recipe == stored:
        runs = tuple(dataclasses.replace(run, recipe=recipe) for run in lineup.runs)
        lineup = dataclasses.replace(lineup, runs=runs)
    return lineup.on(recipe, other_game=True)


def open_match(
    stored: Lineup,
    against: str | None = None,
    *,
    policy: str | None = None,
    side: str | None = None,
    greedy: bool = False,
    other_game: bool = False,
) -> tuple[Lineup, Lineup]:
    """A source's policies as they are to play, and those that they meet.

    Args:
        stored: From `open_source`.
        against: One of its policies, or another source. Default: a run's fixed pool, or else
            random play.
        policy: As `name` in `Lineup.select`, and so is `greedy`.
        side: As in `Lineup.seated`.
        other_game: Accept opponents that were made for another game.
    """
    is_own = against is not None and against != RANDOM and bool(stored.sides_with(against))
    if against is None:
        run = next((run for run in stored.runs if run.history and run.settings.against), None)
        other = _opened(RANDOM) if run is None else _fixed_pool(run)
    elif is_own or not (against == RANDOM or _is_stored(against)):
        other = dataclasses.replace(stored.select(against), label=against)
    else:
        other = _opened(against).select()
    game, players = stored.game, stored.select(policy, greedy)
    assert stored.recipe is not None
    if against is not None and len(game.agents) < 2:
        raise InvalidArgumentError(f"{game.name} has one agent, so nobody plays against it.")
    if against is not None and not is_own:
        other = dataclasses.replace(other, notes=other.on(stored.recipe, other_game).notes)
    recipe = wrapped_for(stored.recipe, [players, other])
    players = dataclasses.replace(players, recipe=recipe).seated(side, against is not None)
    return players, dataclasses.replace(other, recipe=recipe, _teams=players.teams)


def wrapped_for(recipe: GameRecipe, lineups: Sequence[Lineup]) -> GameRecipe:
    """The game with the wrappers that all these policies were trained with."""
    for lineup in (*lineups, *lineups[:-1]):  # again, since a later one may add what another minds
        recipe = lineup.wrap(recipe)
    return recipe


def label_of(source: object) -> str:
    """How a run records a source: its path, or else what kind of object it was."""
    if isinstance(source, Run):
        source = source.folder
    if isinstance(source, str | os.PathLike):
        return os.path.normpath(source)
    if isinstance(source, Population | Mapping):
        return f"<population of {[name for pool in _by_side(source).values() for name in pool]}>"
    return f"<{type(source).__name__.lstrip('_')}>"


def split_source(source: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """The path, and the policy's id in `FOLDER:POLICY`. Either may have colons of its own."""
    text = os.path.expanduser(source)
    start = len(os.path.splitdrive(text)[0])
    if not os.path.lexists(text):
        for at in reversed(range(start, len(text))):
            if text[at] == ":" and os.path.isdir(text[:at]):
                return Path(text[:at]), text[at + 1 :]
    return Path(text), None


@functools.lru_cache(maxsize=16)
def _stored_recipe(text: str, x64: bool) -> GameRecipe:
    """One object for all the folders of a game, which is then built and compiled once."""
    return GameRecipe.from_json(json.loads(text), "A stored recipe")


def _opened(source: object) -> Lineup:
    """The source with the game that it has stored, if any."""
    label = label_of(source)
    source = source.folder if isinstance(source, Run) else source
    if isinstance(source, Population | Mapping):
        first = next(iter((pools := _by_side(source)).values()))
        return _lineup_of(label, "object", sides_of_pools(pools), first.recipe, first.game_id)
    if not isinstance(source, str | os.PathLike):
        return Lineup(label, "object", {None: {"policy": Member.of(as_policy(source))}})
    if source == RANDOM:
        return Lineup(RANDOM_LABEL, "object", RANDOM_PLAY)
    path, chosen = split_source(source)
    if kind := kind_of(path):
        lineup = _OPENERS[kind](label, path)
        if chosen is None:
            return lineup
        picked = lineup.select(chosen)
        sides = {side: picked.sides[side] for side in lineup.sides_with(chosen)}
        return dataclasses.replace(picked, sides=sides)
    if _is_model_file(path):
        member = Member(functools.cache(lambda: _read_model(path)))
        return Lineup(label, "model", {None: {path.stem: member}})
    text = os.fspath(source)
    if chosen is None and (names_code(text) or text.endswith(".py") or _starts_with_a_suite(text)):
        return Lineup(text, "game", RANDOM_PLAY)
    hint = f" For random play in a game of yours, give `random --game {text}`." if chosen else ""
    raise StorageError(f"{path} is not a run, a league, a pool, an SB3 .zip or an id.{hint}")


def _read_model(path: Path) -> Policy:
    policy = from_sb3(path)
    in_a_run = os.path.lexists(path.parent / RECORDS["run"]) and path.name.startswith("model_")
    if in_a_run and policy.trained_on.wrappers is None:  # as earlier releases saved it
        raise InvalidArgumentError(
            f"{path} lacks the statistics and wrappers of its run. Give {path.parent} instead."
        )
    return policy


def _open_runs(label: str, path: Path) -> Lineup:
    runs = load_runs(path)
    begun, single = [run for run in runs if run.history], runs[0].folder == path
    sides: dict[str | None, dict[str, Member]] = {}
    notes = [note for run in runs for note in run.notes]
    for run in begun:
        within, latest = ("", LATEST) if single else (f"{run.folder.name}/", run.folder.name)
        for index in range(len(run.history[0].returns)):
            folder = run.folder / f"pool_{index}"
            try:
                pool = read_manifest(folder)
            except StorageError as error:
                raise StorageError(f"{error} {_REMEDIES['run']}") from error
            notes += _lost_notes(folder, pool)
            weights = dict.fromkeys((entry.id for entry in pool.policies), 0.0)
            members = _members(folder, pool, "run", weights | {LATEST: 1 / len(begun)})
            members[LATEST] = dataclasses.replace(members[LATEST], tags={"steps": run.steps})
            named = {latest if id == LATEST else within + id: members[id] for id in members}
            sides.setdefault(pool.side, {}).update(named)
    kind = "run" if single else "seeds"
    return Lineup(label, kind, sides, begun[0].recipe, (*runs,), (*dict.fromkeys(notes),))


def _open_league(label: str, path: Path) -> Lineup:
    stored, sides = read_league(path), {}
    for index, shares in enumerate(stored.iterations[-1].mixtures):
        pool = read_manifest(folder := path / f"pool_{index}")
        weights = dict.fromkeys(stored.policies[index], 0.0) | shares
        sides[pool.side] = _members(folder, pool, "league", weights)
    teams = dict(zip(stored.settings.sides, map(tuple, stored.settings.teams), strict=True))
    lineup = _lineup_of(label, "league", sides, stored.recipe(pool.recipe, path), pool.game)
    return dataclasses.replace(lineup, _teams=teams)


def _open_pool(label: str, path: Path) -> Lineup:
    pool = read_manifest(path)
    members = _members(path, pool, "pool", pool.mixture.shares)
    lineup = _lineup_of(label, "pool", {pool.side: members}, pool.recipe, pool.game)
    return dataclasses.replace(lineup, notes=(*_lost_notes(path, pool),))


_OPENERS = {"run": _open_runs, "seeds": _open_runs, "league": _open_league, "pool": _open_pool}


def _fixed_pool(run: Run) -> Lineup:
    """The run's own copy of its `against`."""
    pools = [_open_pool(str(one), one) for one in numbered_folders(run.folder, "against")]
    sides = {side: own for pool in pools for side, own in pool.sides.items()}
    return Lineup(str(run.settings.against), "pool", sides)


def _lineup_of(
    label: str, kind: str, sides: Sides, recipe: GameRecipe | None, name: str | None
) -> Lineup:
    """The line-up of some pools, which in version 1 have their game's `name` and no recipe."""
    if not any(sides.values()):
        raise InvalidArgumentError(f"{label} holds no policy. Give a source that does.")
    by_name = GameRecipe(name) if name else None
    return Lineup(label, kind, sides, recipe or by_name, knows_options=recipe is not None)


def _payoffs_confirm_game(lineup: Lineup) -> bool:
    """Whether a stored payoff table was measured on the game that its name alone builds."""
    if lineup.kind == "object" or lineup.recipe is None or lineup.recipe.needs_game:
        return False
    path = split_source(lineup.label)[0]
    pool = read_manifest(path / "pool_0" if lineup.kind == "league" else path)
    return fingerprint(lineup.game) in str(pool.attachments.get("payoff_table"))


def _members(
    folder: Path, pool: Manifest, kind: str, weights: Mapping[str, float]
) -> dict[str, Member]:
    """The policies that `weights` names, which are read from that pool when they are needed."""

    @functools.cache
    def read(id: str) -> Policy:
        try:
            return read_policy(folder, id)
        except (StorageError, UnknownIdError) as error:
            raise StorageError(f"{folder} has lost a policy. {error} {_REMEDIES[kind]}") from error

    tags = {entry.id: entry.tags for entry in pool.policies}
    return {
        id: Member(functools.partial(read, id), p, tags.get(id, {})) for id, p in weights.items()
    }


def _lost_notes(folder: Path, pool: Manifest) -> list[str]:
    return [f"{folder} has lost the policies {list(pool.lost)}."] if pool.lost else []


def _is_stored(source: str) -> bool:
    path = split_source(source)[0]
    return kind_of(path) is not None or _is_model_file(path)


def _is_model_file(path: Path) -> bool:
    """As for SB3, its suffix may be left out."""
    return path.suffix != ".py" and (os.path.isfile(path) or os.path.isfile(f"{path}.zip"))


def _starts_with_a_suite(text: str) -> bool:
    try:
        return bool(env_ids(text.partition("/")[0]))
    except UnknownIdError:
        return False


def _by_side(source: Population | Mapping[str | None, Population]) -> dict[str | None, Population]:
    pools = {source.side: source} if isinstance(source, Population) else dict(source)
    if not pools or not all(isinstance(pool, Population) for pool in pools.values()):
        raise InvalidArgumentError(f"Give a Population for each side, not {source!r}.")
    return pools
