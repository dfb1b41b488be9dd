"""The command `league`: `psro` with the arguments that suit a game, or that a league began with."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.experiments.config import LeagueConfig, config_bytes, write_config
from zoo_bridge.experiments.folder import ExperimentFolder
from zoo_bridge.experiments.settings import MODEL_CHOICES, LeagueSettings, LearnerSettings
from zoo_bridge.league.exact.values import is_enumerable
from zoo_bridge.league.league import League, holds_league
from zoo_bridge.league.meta_game import sides_of
from zoo_bridge.league.oracles import SB3Oracle
from zoo_bridge.league.psro import psro
from zoo_bridge.pools import GameRecipe
from zoo_bridge.storage.records import validate
from zoo_bridge.training.executors import Executor
from zoo_bridge.training.games import learnable_recipes
from zoo_bridge.training.reward_structure import is_zero_sum

# What `psro` does not keep among its own settings, and the command keeps in `meta_data`.
_COMMAND = ("iterations", "oracle", "timesteps", "target")


def grow_league(
    config: LeagueConfig,
    folder: Path,
    executor: Executor | None,
    progress: Callable[[League], object],
) -> League:
    """What the config leaves out comes from the league to resume, or else suits the game."""
    stored = League.load(folder) if config.resume and holds_league(folder) else None
    recipe, given = _recipe(config, stored), config.settings
    settings = LeagueSettings.of({} if stored is None else _stored_settings(stored))
    for name in settings.model_fields_set & given.keys() & {"oracle", *MODEL_CHOICES}:
        if (was := getattr(settings, name)).lower() != given[name].lower():
            raise IncompatibleError(
                f"The league has the {name} {was!r}, not {given[name]!r}. Resume it with its own "
                "settings, or use another folder."
            )
    chosen: dict[str, Any] = settings.given | given | {"ppo": settings.ppo | config.ppo}
    learner = {name: chosen[name] for name in LearnerSettings.model_fields if name in chosen}
    learner = {name: value for name, value in learner.items() if value != {}}
    game = recipe.env
    teams = sides_of(game, None if stored is None else stored.teams)
    if len(teams) != 2:
        raise IncompatibleError(
            f"A league is for two sides, and {recipe.id} has {list(teams)}. Use train for it."
        )
    if "oracle" not in chosen:
        chosen["oracle"] = "exact" if not learner and is_enumerable(game, teams) else "sb3"
    if "solver" not in chosen:
        chosen["solver"] = "nash" if is_zero_sum(game, teams) else "replicator"
    settings, name = LeagueSettings.of(chosen), chosen["oracle"].lower()
    if name == "exact" and (learner or "timesteps" in given):
        raise InvalidArgumentError(
            "The exact oracle takes no timesteps and has no networks. Choose one such as PPO."
        )
    algorithm = None if name == "sb3" else settings.oracle
    oracle = name if name == "exact" else SB3Oracle(algorithm, settings.timesteps, **learner)
    unused = {*LearnerSettings.model_fields, *(["timesteps"] if name == "exact" else [])}
    repeating = config_bytes("league", recipe, settings.model_dump(exclude=unused) | learner)

    def saved(league: League) -> None:
        write_config(ExperimentFolder(folder, "league"), repeating)
        progress(league)

    return psro(
        game,
        oracle=oracle,
        solver=chosen["solver"],
        **settings.model_dump(include={"iterations", "episodes", "shared", "target", "seed"}),
        folder=folder,
        resume=config.resume,
        overwrite=config.overwrite,
        meta_data={"command": settings.model_dump(include=set(_COMMAND))},
        teams=teams,
        executor=executor,
        progress=saved,
    )


def _recipe(config: LeagueConfig, stored: League | None) -> GameRecipe:
    game, options = config.game_and_options()
    if stored is None:
        network = config.settings.get("network")
        return learnable_recipes(GameRecipe.for_game(game, options), network)[-1]
    if stored.recipe is None:  # only the user knows its options, and `psro` checks its payoffs
        return GameRecipe.for_game(game, options)
    return stored.recipe.given(game, options)


def _stored_settings(league: League) -> dict[str, Any]:
    command = validate(dict, league.meta_data.get("command", {}), "The league's meta_data, command")
    trained = league.settings.get("oracle_settings", {})  # all that a league from Python has
    values = {name: trained.get(name) for name in (*LearnerSettings.model_fields, "timesteps")}
    values["oracle"] = trained.get("algorithm")
    values |= {name: command[name] for name in _COMMAND if command.get(name) is not None}
    values |= {name: league.settings[name] for name in ("solver", "episodes", "shared", "seed")}
    return validate(LeagueSettings, values, "The league's settings").given
