"""From the arguments of `train` to the runs that it trains. Nothing here writes a file."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stable_baselines3.common.type_aliases import MaybeCallback

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, StorageError
from zoo_bridge.experiments import RANDOM, Lineup, Pools, Run, open_source
from zoo_bridge.experiments.lineup import takes
from zoo_bridge.experiments.run import CHANGEABLE, new_seed, read_runs
from zoo_bridge.experiments.settings import (
    PolicyArguments,
    Settings,
    first_difference,
    other_settings,
)
from zoo_bridge.experiments.sources import label_of, split_source, wrapped_for
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.pools import GameRecipe
from zoo_bridge.pools.teams import checked_teams, side_index
from zoo_bridge.training.defaults import default_settings
from zoo_bridge.training.games import learnable_recipes, require_fit, sides_alike, teams_in_training
from zoo_bridge.training.learner import require_room
from zoo_bridge.training.loop import RunPlan, last_step
from zoo_bridge.training.warm_start import WarmStart


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `train`.

    Attributes:
        given: The fields of `Settings` that the user chose.
        sources: `init` and `against`, by those names, if they were given.
    """

    game: object
    options: Mapping[str, Any]
    folder: Path
    given: dict[str, Any]
    sources: dict[str, object]
    seeds: int | None
    other_game: bool
    resume: bool


def plan_runs(request: Request, callback: MaybeCallback) -> list[RunPlan]:
    """A plan for the one run, or for each seed: those in the folder, and those asked for."""
    if stored := read_runs(request.folder, lost_too=True) if request.resume else []:
        runs = _resumed_runs(request, stored)
        opponents = _stored_opponents(request, runs)
        waiting = runs[0].settings.init is not None and not all(run.history for run in runs)
        init = _open_again(request, "init", runs) if waiting else None
    else:
        first, init, opponents = _new_run(request)
        runs = _with_new_seeds(request, first, [])
    require_fit(runs[0].game, runs[0].settings)
    require_room(runs[0].game, runs[0].settings)
    plans = [RunPlan(run, opponents, [], callback) for run in runs]
    for plan in plans:
        if init is not None and not plan.run.history:
            for side in plan.run.sides:
                plan.starts.append(WarmStart.of(init, side, plan.run.settings.seed))
                plan.starts[-1].require_fit(plan.run, side)
    return plans


def _open(name: str, source: object) -> Lineup:
    """The policies of `init` or `against`, of which runs stand for all their snapshots."""
    lineup = open_source(source)
    if lineup.kind == "game":
        raise StorageError(f"{lineup.label} is not a run, a league, a pool or an SB3 .zip.")
    if name == "against":
        return lineup.snapshots()
    # A league may give all its weight to policies that are no networks.
    return lineup if lineup.kind in ("league", "pool", "object") else lineup.select()


def _new_run(request: Request) -> tuple[Run, Lineup | None, Pools]:
    """The first run, the source that it starts from, and its fixed opponents."""
    given = dict(request.given)
    given |= {name: label_of(one) for name, one in request.sources.items()}
    if "side" in given and "against" not in given:
        raise InvalidArgumentError("`side` needs `against`: a pool that plays the other sides.")
    if "matchmaker" in given and "against" in given:
        raise InvalidArgumentError("A fixed pool keeps its own mixture. Leave the matchmaker out.")
    for source in request.sources.values():
        _require_outside(source, request.folder)
    sources = {name: _open(name, source) for name, source in request.sources.items()}
    init, against = sources.get("init"), sources.get("against")
    recipe, notes = GameRecipe.for_game(request.game, request.options), []
    checked_teams(recipe.env, None)  # which asks for the sides of a game that does not tell them
    if against is not None:
        if len(recipe.env.agents) < 2:
            raise IncompatibleError(f"{recipe.id} has one agent, so a pool has no seat in it.")
        notes = list(against.on(recipe, request.other_game).notes)
    recipe = wrapped_for(recipe, list(sources.values()))
    followed = {} if init is None else _settings_of_source(init, given, recipe.env)
    network = followed.get("network", given.get("network"))
    recipe = _choose_recipe(recipe, network, list(sources.values()))
    game = recipe.env
    settings = default_settings(game, network).changed(followed).changed(given)
    if settings.shared and not sides_alike(game):
        raise IncompatibleError(
            f"The sides of {game.name} differ in size or spaces, so they cannot share a policy."
        )
    opponents: Pools = {}
    if against is not None:
        settings, opponents = _fixed_pools(settings, recipe, against)
    digests = {name: source.digest() for name, source in sources.items()}
    return Run(request.folder, recipe, settings, [], notes, digests), init, opponents


def _settings_of_source(init: Lineup, given: Mapping[str, Any], game: Env) -> dict[str, Any]:
    """The settings that build the networks of `init`."""
    settings = WarmStart.of(init, given.get("side"), given.get("seed", 0)).settings
    if len(game.teams) > 1 and init.sides.keys() == game.teams.keys():
        settings["shared"] = False
    if init.runs:  # which also know their critic
        own = init.runs[0].settings
        settings["ppo"] |= {k: v for k, v in own.ppo.items() if k in PolicyArguments.model_fields}
        if game.state_space is not None:
            settings["critic"] = own.critic
    return settings


def _require_outside(source: object, folder: Path) -> None:
    """A new run replaces what is in its folder, and a source is never changed."""
    if not isinstance(source, str | os.PathLike | Run) or source == RANDOM:
        return
    path, folder = split_source(label_of(source))[0].resolve(), folder.resolve()
    part = path.relative_to(folder).parts[:1] if path.is_relative_to(folder) else None
    if part == () or (part and re.fullmatch(r"(against|model|pool|seed)_\d+(\.zip)?", part[0])):
        raise InvalidArgumentError(
            f"A new run in {folder} would replace its own source. Use another folder."
        )


def _choose_recipe(recipe: GameRecipe, network: str | None, sources: list[Lineup]) -> GameRecipe:
    """The game in the form that the stored policies know, or else in the default one."""
    forms = learnable_recipes(recipe, network)
    policies = [one for source in sources for one in source.policies]
    policies = [one for one in policies if not isinstance(one, RandomPolicy)]
    for form in forms if policies else ():
        if all(any(takes(one, form.env, agent) for agent in form.env.agents) for one in policies):
            return form
    return forms[-1]


def _fixed_pools(settings: Settings, recipe: GameRecipe, source: Lineup) -> tuple[Settings, Pools]:
    """The settings with the side that the source leaves to the learner, and the pools it meets."""
    teams = teams_in_training(recipe.env, settings)
    if settings.side is not None:
        side_index(teams, settings.side)
    pools = dataclasses.replace(source, recipe=recipe, _teams=teams).populations()
    free = [] if None in pools else [side for side in teams if side not in pools]
    if settings.side is None and len(free) == 1:
        settings = settings.changed({"side": free[0]})
    if unplayed := [side for side in free if side != settings.side]:
        raise IncompatibleError(
            f"{source.label} has no policies for {unplayed}. Give a source that plays every side "
            "but the learner's."
        )
    met = {side: pool for side, pool in pools.items() if side is None or side != settings.side}
    return settings, met


def _resumed_runs(request: Request, stored: list[Run]) -> list[Run]:
    first, given = stored[0], dict(request.given)
    if request.seeds is None and first.folder != request.folder:
        raise IncompatibleError(
            f"{request.folder} holds {len(stored)} seeds. Resume them with seeds={len(stored)}."
        )
    if request.seeds is not None and first.folder == request.folder:
        raise IncompatibleError(
            f"{request.folder} holds a single run. To add seeds to it, move it to "
            f"FOLDER/seed_{first.settings.seed}, and resume that FOLDER."
        )
    if request.seeds is not None:
        given.pop("seed", None)
    recipe, notes = _same_game(request, first)
    # A resume that was stopped may have reached only some of the seeds.
    longest = max(stored, key=lambda run: run.target).settings
    counts = {name: given.pop(name, getattr(longest, name)) for name in CHANGEABLE}
    for name, source in request.sources.items():
        if getattr(first.settings, name) is None:  # else it may only have moved
            given[name] = label_of(source)
    if difference := first_difference(first.settings.flat, first.settings.changed(given).flat):
        raise other_settings(f"The run in {first.folder}", difference)
    runs = [
        dataclasses.replace(
            run, recipe=recipe, settings=run.settings.changed(counts), notes=[*run.notes, *notes]
        )
        for run in stored
    ]
    runs = _with_new_seeds(request, runs[0], runs)
    for name, source in request.sources.items():
        if label_of(source) != getattr(first.settings, name):
            _open_again(request, name, runs)
    furthest = max(runs, key=lambda run: run.steps)
    beyond = furthest.steps - last_step(furthest) >= furthest.settings.rollout * len(furthest.sides)
    if beyond and len({run.steps for run in runs}) > 1:
        raise IncompatibleError(
            f"{furthest.folder} has {furthest.steps:,} steps already, and seeds must be equally "
            f"long. Give at least that many steps, not {furthest.target:,}."
        )
    return runs


def _same_game(request: Request, run: Run) -> tuple[GameRecipe, list[str]]:
    """The run's game as it is given now, and a note if the user has accepted new rules."""
    recipe = run.recipe.given(request.game, request.options, rules=False)
    try:
        return run.recipe.given(recipe), []
    except IncompatibleError as error:
        if not request.other_game:
            raise IncompatibleError(
                f"{recipe.id} has changed since this run: its code computes something else, so "
                "earlier scores may not compare with new ones. Start a new run with --init "
                f"{request.folder}, or pass other_game=True to go on all the same."
            ) from error
    return recipe, [f"The code of {recipe.id} was changed after {run.steps:,} steps of training."]


def _with_new_seeds(request: Request, first: Run, runs: list[Run]) -> list[Run]:
    if request.seeds is None:
        return [first]
    start = request.given.get("seed", first.settings.seed)
    seeds = range(start, start + request.seeds)
    by_seed = {seed: new_seed(first, request.folder, seed) for seed in seeds}
    by_seed |= {run.settings.seed: run for run in runs}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _stored_opponents(request: Request, runs: list[Run]) -> Pools:
    """The runs' own copy, so that the source may have changed or gone."""
    if runs[0].settings.against is None:
        return {}
    for run in (run for run in runs if run.history):
        try:
            pools = run.opponents
        except (InvalidArgumentError, StorageError):  # it needs the user's code, or is damaged
            continue
        changed = any(pool.recipe not in (None, run.recipe) for pool in pools.values())
        return {side: pool.for_game(run.game) for side, pool in pools.items()} if changed else pools
    return _fixed_pools(runs[0].settings, runs[0].recipe, _open_again(request, "against", runs))[1]


def _open_again(request: Request, name: str, runs: list[Run]) -> Lineup:
    """The runs' `init` or `against`, where it is now, which they then record."""
    label, digest = getattr(runs[0].settings, name), runs[0].digests.get(name)
    is_there = label == RANDOM or split_source(label)[0].exists()
    if name not in request.sources and not (is_there and digest):
        raise InvalidArgumentError(
            f"The run in {request.folder} has no copy of its `{name}` that it can load. Give "
            f"{label} again, wherever it is now."
        )
    source = request.sources.get(name, label)
    lineup = _open(name, source)
    # A run of version 2 has only the path of its source.
    same = lineup.digest() == digest if digest else label_of(source) == label or not is_there
    if not same:
        raise IncompatibleError(
            f"The run in {request.folder} has {name} {label!r}, and {lineup.label} holds other "
            "policies than that did. Give the same ones, or use another folder."
        )
    for run in runs:
        run.settings = run.settings.changed({name: label_of(source)})
        run.digests = {**run.digests, name: lineup.digest()}
    return lineup
