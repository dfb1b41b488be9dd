"""Opens whatever a user names as policies: a folder of any kind, a model, a game or an object."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnknownIdError,
)
from zoo_bridge.experiments.folder import RECORDS, kind_of, numbered_folders
from zoo_bridge.experiments.leagues import read_league
from zoo_bridge.experiments.lineup import RANDOM_PLAY, Lineup, Member, Sides, sides_of_pools
from zoo_bridge.experiments.run import RANDOM, Run
from zoo_bridge.experiments.seeds import read_runs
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
    other_game: bool | None = None,
) -> Lineup:
    """Open a source. No policy is read and no stored game is built until it is asked for.

    Args:
        source: The folder of a run, of seeds, of a league or of a pool; `"FOLDER:POLICY"`; an SB3
            `.zip`; `"random"`, or a game as for `zb.make` with random play in it; a `Run`; a
            population, `{side: population}`, or anything that `Population.add` takes.
        game: As for `train`. Where a folder names an id, this and the `options` take its place,
            and a note says so. A folder on the user's own game needs that game.
        options: For `zb.make`.
        other_game: Accept any game also in place of the user's own. False is like None, and names
            this choice in the error.

    Raises:
        IncompatibleError: `game` is not the folder's own.
        StorageError: The source is none of those, or its record is damaged.
    """
    lineup = _opened(source)
    if lineup.kind == "game":
        game = source if game is None else game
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
        remedy = "" if other_game is None else " To play it all the same, pass other_game=True."
        try:
            recipe = stored.given(game, options)
        except IncompatibleError as error:
            raise IncompatibleError(f"{error}{remedy}") from None
    if not lineup.knows_options and game is None:
        lineup = _with_doubt(lineup, Path(split_source(lineup.label)[0]))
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
    if against is None:
        run = next((run for run in stored.runs if run.history and run.settings.against), None)
        other = _opened(RANDOM) if run is None else _fixed_pool(run)
    elif against != RANDOM and stored.has(against):
        other = dataclasses.replace(stored.select(against), label=against)
    elif against == RANDOM or _is_stored(against):
        other = _opened(against).select()
    else:
        other = stored.select(against)  # which names the nearest policies
    game = stored.game
    if against is not None and len(game.agents) < 2:
        raise InvalidArgumentError(f"{game.name} has one agent, so nobody plays against it.")
    assert stored.recipe is not None
    players = stored.select(policy, greedy)
    if against is not None and not stored.has(against):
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


def _opened(source: object) -> Lineup:
    """The source with the game that it has stored, if any."""
    label = label_of(source)
    source = source.folder if isinstance(source, Run) else source
    if isinstance(source, Population | Mapping):
        pools = _by_side(source)
        lineup = Lineup(label, "object", sides_of_pools(pools))
        return _with_game(lineup, next(iter(pools.values()))._header())
    if not isinstance(source, str | os.PathLike):
        policy = as_policy(source)
        return Lineup(label, "object", {None: {"policy": Member(lambda: policy)}})
    if source == RANDOM:
        return Lineup(RANDOM_LABEL, "object", RANDOM_PLAY)
    path, chosen = split_source(source)
    if kind := kind_of(path):
        lineup = _OPENERS[kind](label, path)
        if chosen is None:
            return lineup
        picked = lineup.select(chosen)
        # The sides that lack that policy are no part of this source.
        sides = {
            side: own
            for side, own in picked.sides.items()
            if dataclasses.replace(lineup, sides={side: lineup.sides[side]}).has(chosen)
        }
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
    runs = read_runs(path)
    begun = [run for run in runs if run.history]
    if not begun:
        raise StorageError(f"{path} holds no training run that has begun.")
    single = runs[0].folder == path
    sides: dict[str | None, dict[str, Member]] = {}
    notes = [note for run in runs for note in run.notes]
    for run in begun:
        for index in range(len(run.history[0].returns)):
            folder = run.folder / f"pool_{index}"
            pool = _manifest(folder, "run")
            notes += _lost_notes(folder, pool)
            own = sides.setdefault(pool.side, {})
            tags = {entry.id: entry.tags for entry in pool.policies}
            for name in dict.fromkeys([*tags, LATEST]):
                member = _member(folder, name, "run", 0.0, tags.get(name, {}))
                if name == LATEST:
                    member = _member(folder, name, "run", 1 / len(begun), {"steps": run.steps})
                within = run.folder.name if name == LATEST else f"{run.folder.name}/{name}"
                own[name if single else within] = member
    kind = "run" if single else "seeds"
    return Lineup(label, kind, sides, begun[0].recipe, (*runs,), (*dict.fromkeys(notes),))


def _open_league(label: str, path: Path) -> Lineup:
    stored = read_league(path)
    folders = [path / f"pool_{index}" for index in range(len(stored.policies))]
    pools = [_manifest(folder, "league") for folder in folders]
    sides: dict[str | None, dict[str, Member]] = {}
    last = stored.iterations[-1]
    for folder, pool, ids, shares in zip(
        folders, pools, stored.policies, last.mixtures, strict=True
    ):
        tags = {entry.id: entry.tags for entry in pool.policies}
        sides[pool.side] = {
            name: _member(folder, name, "league", shares.get(name, 0.0), tags.get(name, {}))
            for name in ids
        }
    teams = dict(zip(stored.settings.sides, map(tuple, stored.settings.teams), strict=True))
    first = pools[0].model_copy(update={"recipe": stored.recipe(pools[0].recipe, path)})
    return _with_game(Lineup(label, "league", sides, _teams=teams), first)


def _open_pool(label: str, path: Path) -> Lineup:
    pool = read_manifest(path)
    notes = _lost_notes(path, pool)
    return _with_game(Lineup(label, "pool", _stored_sides(path, pool), notes=(*notes,)), pool)


_OPENERS = {"run": _open_runs, "seeds": _open_runs, "league": _open_league, "pool": _open_pool}


def _fixed_pool(run: Run) -> Lineup:
    """The run's own copy of its `against`."""
    sides: dict[str | None, Mapping[str, Member]] = {}
    for folder in numbered_folders(run.folder, "against"):
        sides |= _stored_sides(folder, read_manifest(folder))
    return Lineup(str(run.settings.against), "pool", sides)


def _stored_sides(folder: Path, pool: Manifest) -> Sides:
    shares = pool.mixture.shares.values()
    members = {
        entry.id: _member(folder, entry.id, "pool", share, entry.tags)
        for entry, share in zip(pool.policies, shares, strict=True)
    }
    return {pool.side: members} if members else {}


def _with_game(lineup: Lineup, pool: Manifest) -> Lineup:
    if not lineup.sides:
        raise InvalidArgumentError(f"{lineup.label} holds no policy. Give a source that does.")
    recipe = pool.recipe or (GameRecipe(pool.game) if pool.game else None)
    return dataclasses.replace(lineup, recipe=recipe, knows_options=pool.recipe is not None)


def _with_doubt(lineup: Lineup, path: Path) -> Lineup:
    """For a folder that has only its game's name. A payoff table can show that to be enough."""
    assert lineup.recipe is not None
    pool = read_manifest(path / "pool_0" if lineup.kind == "league" else path)
    measured = pool.attachments.get("payoff_table")
    if not lineup.recipe.needs_game and fingerprint(lineup.game) in str(measured):
        return lineup
    note = (
        f"{lineup.label} has only the name of its game, so this is {lineup.recipe}. If it had "
        "options, give them with --set."
    )
    return dataclasses.replace(lineup, notes=(*lineup.notes, note))


def _manifest(folder: Path, kind: str) -> Manifest:
    try:
        return read_manifest(folder)
    except StorageError as error:
        raise StorageError(f"{error} {_REMEDIES[kind] if kind == 'run' else ''}".strip()) from error


def _member(folder: Path, name: str, kind: str, weight: float, tags: Mapping[str, Any]) -> Member:
    @functools.cache
    def read() -> Policy:
        try:
            return read_policy(folder, name)
        except (StorageError, UnknownIdError) as error:
            raise StorageError(f"{folder} has lost a policy. {error} {_REMEDIES[kind]}") from error

    return Member(read, weight, tags)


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
