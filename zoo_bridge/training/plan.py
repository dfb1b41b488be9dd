"""From the arguments of `train` to the runs that it trains. Nothing here writes a file."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, StorageError
from zoo_bridge.selfplay.population import GameRecipe
from zoo_bridge.training.defaults import default_settings
from zoo_bridge.training.games import learnable_recipes
from zoo_bridge.training.learner import require_room
from zoo_bridge.training.loop import RunPlan, open_learners
from zoo_bridge.training.run import (
    Pools,
    Run,
    model_file,
    own_files,
    program_of,
    statistics_file,
    with_game,
)
from zoo_bridge.training.seeds import seed_folder, stored_runs
from zoo_bridge.training.settings import Settings
from zoo_bridge.training.sources import RANDOM, Source, is_model_file, label_of, split_source, takes
from zoo_bridge.training.warm_start import WarmStart

_DEFAULT_STEPS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `train`.

    Attributes:
        given: The fields of `Settings` that the user chose.
        counts: The fields of `Run` that the user chose, which may change at a resume.
    """

    game: object
    options: Mapping[str, Any]
    folder: Path
    given: dict[str, Any]
    counts: dict[str, Any]
    seeds: int | None
    init: object
    against: object
    resume: bool
    overwrite: bool


def plan_runs(request: Request) -> list[RunPlan]:
    """A plan for the one run, or for each seed: those in the folder, and those asked for."""
    stored = [] if request.overwrite else stored_runs(request.folder)
    if not request.resume and any(run.history for run in stored):
        raise StorageError(
            f"{request.folder} holds a run. Pass resume=True or overwrite=True, or use another "
            "folder."
        )
    if stored and request.resume:
        runs = _resumed(request, stored)
        opponents = _stored_opponents(request, runs)
    else:
        first, opponents = _new(request)
        runs = _with_new_seeds(request, first, [])
    settings, game = runs[0].settings, runs[0].game
    settings.require_fit(game)
    settings.sides(game)
    require_room(game, settings)
    for folder in {request.folder, *(run.folder for run in runs)}:
        own_files(folder)  # refuses another's
    plans = [
        RunPlan(dataclasses.replace(run, **request.counts), opponents, _starts(request, run))
        for run in runs
    ]
    new = next((plan for plan in plans if not plan.run.history), None)
    if new and (new.starts or opponents or not isinstance(request.game, str)):
        with open_learners(new):  # only building them shows whether all this goes together
            pass
    return plans


def _new(request: Request) -> tuple[Run, Pools]:
    """The first run, and its fixed opponents."""
    given = {**request.given, **_labels(request)}
    if request.against is None and "side" in given:
        raise InvalidArgumentError("`side` needs `against`: a pool that plays the other sides.")
    if request.against is not None and "matchmaker" in given:
        raise InvalidArgumentError("A fixed pool keeps its own mixture. Leave the matchmaker out.")
    for source in (request.init, request.against):
        _require_outside(source, request.folder)
    init = None if request.init is None else Source.open(request.init, given.get("seed", 0))
    against = None if request.against is None else Source.open(request.against)
    start = None if init is None else _warm_start(init, given.get("side"))
    network = start.settings["network"] if start else given.get("network")
    recipe = _fitting(learnable_recipes(request.game, request.options, network), start, against)
    settings = default_settings(recipe.env, network)
    if init and start:
        settings = _following(settings, recipe.env, init, start)
        _require_network(start, settings.changed(given))
    settings = settings.changed(given)
    opponents: Pools = {}
    if against:
        settings, opponents = _facing(settings, recipe, against)
    run = Run(request.folder, recipe, settings, _DEFAULT_STEPS, [], program=program_of(recipe))
    return run, opponents


def _labels(request: Request) -> dict[str, str]:
    sources = {"init": request.init, "against": request.against}
    return {name: label_of(source) for name, source in sources.items() if source is not None}


def _require_outside(source: object, folder: Path) -> None:
    """A new run replaces what is in its folder, and a source is never changed."""
    if isinstance(source, str | os.PathLike | Run) and source != RANDOM:
        path = split_source(label_of(source))[0].resolve()
        inside = path.is_relative_to(folder.resolve())
        is_part = inside and any(
            path.is_relative_to(part.resolve())
            for part in (*own_files(folder), *folder.glob("seed_*"))
        )
        if is_part or path == folder.resolve():
            raise InvalidArgumentError(
                f"A new run in {folder} would replace its own source. Use another folder."
            )


def _fitting(
    recipes: list[GameRecipe], start: WarmStart | None, against: Source | None
) -> GameRecipe:
    """The game in the form that the stored policies know, or else in the default one."""
    against = None if against and against.label == RANDOM else against
    for recipe in recipes if start or against else ():
        game = recipe.env
        starts = start is None or any(takes(start.policy, game, agent) for agent in game.agents)
        if starts and (against is None or against.fits(game)):
            return recipe
    return recipes[-1]


def _following(defaults: Settings, game: Env, source: Source, start: WarmStart) -> Settings:
    """The defaults, with the source's networks."""
    followed = start.settings
    if len(game.teams) > 1 and source.members.keys() == game.teams.keys():
        followed["shared"] = False
    if source.runs and game.state_space is not None:
        followed["critic"] = source.runs[0].settings.critic
    return defaults.changed(followed)


def _require_network(start: WarmStart, settings: Settings) -> None:
    needed = start.settings
    found = {**vars(settings), **settings.ppo}
    for name, value in {**needed.pop("ppo"), **needed}.items():
        if found[name] != value:
            raise IncompatibleError(
                f"{start.label} has {name} {value!r}, not {found[name]!r}, and a run takes its one "
                "network from the source. Leave that setting out, or start from another source."
            )


def _facing(settings: Settings, recipe: GameRecipe, source: Source) -> tuple[Settings, Pools]:
    """The fixed pools, and the settings with the side that they leave to the learner."""
    game = recipe.env
    if len(game.agents) < 2:
        raise IncompatibleError(f"{game.name} has one agent, so a pool has no seat in it.")
    source.require_game(recipe)
    teams = settings.teams(game)
    pools = source.as_opponents(game, teams)
    free = [] if None in pools else [side for side in teams if side not in pools]
    if settings.side is None and len(free) == 1:
        settings = settings.changed({"side": free[0]})
    settings.sides(game)
    if unplayed := [side for side in free if side != settings.side]:
        raise IncompatibleError(
            f"{source.label} has no policies for {unplayed}. Give a source that plays every side "
            "but the learner's."
        )
    needed = {side: pool for side, pool in pools.items() if side is None or side != settings.side}
    return settings, needed


def _resumed(request: Request, stored: list[Run]) -> list[Run]:
    first, given = stored[0], {**request.given, **_labels(request)}
    if request.seeds is None and first.folder != request.folder:
        raise IncompatibleError(
            f"{request.folder} holds {len(stored)} seeds. Resume them with seeds={len(stored)}."
        )
    if request.seeds is not None and first.folder == request.folder:
        raise IncompatibleError(
            f"{request.folder} holds a single run. To add seeds to it, move it to "
            f"{seed_folder(Path('FOLDER'), first.settings.seed)}, and resume that FOLDER."
        )
    if request.seeds is not None:
        given.pop("seed", None)
    recipe = first.recipe.given(request.game, request.options)
    asked = first.settings.changed(given)
    for name in given:
        if (old := getattr(first.settings, name)) != (new := getattr(asked, name)):
            raise IncompatibleError(
                f"The run in {first.folder} has {name} {old!r}, not {new!r}. Resume it with its "
                "own settings, or use another folder."
            )
    runs = [with_game(run, recipe) for run in stored]
    return _with_new_seeds(request, runs[0], runs)


def _with_new_seeds(request: Request, first: Run, runs: list[Run]) -> list[Run]:
    if request.seeds is None:
        return [first]
    start = first.settings.changed({"seed": request.given.get("seed", first.settings.seed)}).seed
    by_seed = {
        seed: dataclasses.replace(
            first,
            folder=seed_folder(request.folder, seed),
            settings=first.settings.changed({"seed": seed}),
            history=[],
        )
        for seed in range(start, start + request.seeds)
    }
    by_seed |= {run.settings.seed: run for run in runs}
    return [by_seed[seed] for seed in sorted(by_seed)]


def _stored_opponents(request: Request, runs: list[Run]) -> Pools:
    """The runs' own copy, so that the source may have changed or gone."""
    run = next((run for run in runs if run.history), runs[0])
    if run.settings.against is None:
        return {}
    if run.history:
        try:
            return run.opponents
        except InvalidArgumentError:  # files hold no code
            pass
    source = Source.open(_given_again(request.against, "against", run))
    return _facing(run.settings, run.recipe, source)[1]


def _warm_start(source: Source, side: str | None) -> WarmStart:
    """From the side's likeliest network, and of equally likely ones the newest."""
    index = list(source.members).index(side) if side in source.members else 0
    members = reversed(list(source.members.values())[index].values())
    policies = [one.policy for one in sorted(members, key=lambda one: -one.weight)]
    if source.runs and source.chosen in (None, "latest"):
        run = source.runs[0]
        return WarmStart.of(
            source.label, policies, model_file(run, index), statistics_file(run, index)
        )
    path = split_source(source.label)[0]
    is_model = not source.pools and is_model_file(path)
    return WarmStart.of(source.label, policies, path if is_model else None)


def _starts(request: Request, run: Run) -> list[WarmStart]:
    """For each learner of a run that has not begun."""
    if run.history or run.settings.init is None:
        return []
    source = Source.open(_given_again(request.init, "init", run), run.settings.seed)
    starts, teams = [], run.settings.teams(run.game)
    for side in run.sides:
        starts.append(start := _warm_start(source, side))
        start.require_fit(run.game, (run.game.agents if side is None else teams[side])[0])
        _require_network(start, run.settings)
    return starts


def _given_again(source: object, name: str, run: Run) -> object:
    if source is None:
        raise InvalidArgumentError(
            f"The run in {run.folder} has no copy of its `{name}` that it can load. Give "
            f"{getattr(run.settings, name)} again."
        )
    return source
