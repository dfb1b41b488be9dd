"""Policy-space response oracles: respond to the mixture, measure, solve, and again."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zoo_bridge._clock import CLOCK
from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    real_number,
    whole_number,
)
from zoo_bridge.core.seeds import derived_seed
from zoo_bridge.experiments.config import Config, LeagueConfig, write_config
from zoo_bridge.experiments.folder import ExperimentFolder, held, kinds_in, require_writable
from zoo_bridge.experiments.leagues import Iteration
from zoo_bridge.experiments.run import RANDOM, Populations, as_populations, pools_in
from zoo_bridge.experiments.settings import (
    MAX_LEAGUE_POLICIES,
    MODEL_CHOICES,
    LearnerSettings,
    first_difference,
    other_settings,
)
from zoo_bridge.league.exact import is_enumerable
from zoo_bridge.league.league import (
    POOL_FOLDERS,
    League,
    apply_solution,
    begin_league,
    game_settings,
    holds_league,
    league_files,
    save_league,
    tags_of,
)
from zoo_bridge.league.meta_game import GameLike, MetaGame, PoolLike, set_mixture, sides_of, thinned
from zoo_bridge.league.oracles import (
    Oracle,
    OracleLike,
    SB3Oracle,
    exact_oracle,
    find_oracle,
    name_of,
    responses,
)
from zoo_bridge.league.payoffs import payoff_table
from zoo_bridge.league.solvers import Solver, find_solver, solve
from zoo_bridge.league.table import PayoffTable, as_vectors, attach, attached
from zoo_bridge.policies import RandomPolicy
from zoo_bridge.pools import Folder, GameRecipe, PolicySource, Population
from zoo_bridge.pools.teams import Teams, TeamsLike, plain_game
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.storage.files import as_folder
from zoo_bridge.storage.records import validate
from zoo_bridge.storage.signature import fingerprint, known_game
from zoo_bridge.training.executors import Executor
from zoo_bridge.training.games import learnable_recipes
from zoo_bridge.training.reward_structure import is_zero_sum

# What `psro` does not keep among its own settings, and the command keeps in `meta_data`.
_COMMAND = ("iterations", "oracle", "timesteps", "target")


def psro(
    game: GameLike,
    iterations: int,
    *,
    oracle: OracleLike = "exact",
    solver: str | Solver = "nash",
    episodes: int | None = None,
    shared: bool = False,
    initial: PoolLike | None = None,
    target: float | None = None,
    seed: int = 0,
    folder: Folder | None = None,
    resume: bool = False,
    overwrite: bool = False,
    policies: PolicySource | None = None,
    meta_data: Mapping[str, Any] | None = None,
    teams: TeamsLike | None = None,
    executor: Executor | None = None,
    progress: Callable[[League], object] | None = None,
) -> League:
    """Grow a league by policy-space response oracles (PSRO).

    Each iteration adds a best response to the meta-strategy for each side, completes the payoff
    table, and solves it for the next meta-strategy. The solvers "latest", "uniform" and "nash"
    make that self-play, fictitious play and double oracle.

    Args:
        game: The bare game, with two sides.
        iterations: How many rounds of responses in all, those before a resume included.
        oracle: "exact"; "sb3", an SB3 algorithm or its name; an `SB3Oracle`; or any function
            from a `ResponseTask` to a policy.
        solver: As `method` in `solve`.
        episodes: Games for each pair. Default: exact payoffs where the game can be enumerated,
            else 1000.
        shared: One population for both sides, instead of one each.
        initial: A policy or a population to copy, or `{side: either}`. Default: random play.
        target: Stop once the exact NashConv is at most this.
        seed: Decides the training and the games.
        folder: Where each iteration is saved. A league that is there is refused by default.
        resume: Go on with the league in `folder`, if there is one, under the same settings. A
            response whose file is lost is found again.
        overwrite: Replace the league in `folder`, if there is one.
        policies: For resuming, as in `Population.load`.
        meta_data: JSON to keep with the league.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        executor: Where responses are trained and payoff blocks played.
        progress: Called with the league after each iteration is saved.

    Returns:
        The league after its last iteration.

    Raises:
        IncompatibleError: The league to resume has another game, oracle, solver or seed.
        InvalidArgumentError: A count is out of range, or the solver refuses the table.
        StorageError: The folder holds a league and neither `resume` nor `overwrite` is given,
            another process is writing to it, or a file in it is damaged.
        UnsupportedError: The exact oracle or `target` is asked of a game that is too large.

    Examples:
        >>> league = psro("zoo/kuhn_poker", iterations=20, target=1e-9)
        >>> round(league.history[-1].value, 4)  # the first player's value is -1/18
        -0.0556
    """
    game = known_game(plain_game(game))
    sides, oracle = sides_of(game, teams), find_oracle(oracle)
    iterations = whole_number("iterations", iterations, 0, MAX_LEAGUE_POLICIES - 1)
    seed = whole_number("seed", seed, minimum=0)
    target = None if target is None else real_number("target", target, 0)
    enumerable = is_enumerable(game, sides, required=oracle is exact_oracle or target is not None)
    if episodes is not None or not enumerable:
        episodes = whole_number("episodes", 1000 if episodes is None else episodes, 1, MAX_EPISODES)
    settings = {
        **game_settings(game, sides, bool(shared)),
        "oracle": name_of(oracle),
        "solver": solver if isinstance(solver, str) else name_of(solver),
        "episodes": episodes,
        "seed": seed,
    }
    if isinstance(oracle, SB3Oracle):
        settings["oracle_settings"] = oracle._as_json(game)
    algorithm = _PSRO(game, sides, find_solver(solver), episodes, seed, enumerable, executor)
    if resume and folder is None:
        raise InvalidArgumentError("resume=True needs the folder of the league.")
    path = None if folder is None else as_folder(folder)

    def finish(league: League) -> None:
        if path is not None:
            save_league(league, path)
        if progress is not None:
            progress(league)

    def goes_on(league: League) -> bool:
        exact = league.history[-1].nash_conv
        reached = target is not None and exact is not None and exact <= target
        return len(league.history) <= iterations and not reached

    with contextlib.nullcontext() if path is None else held(path):
        if path is not None:
            require_writable(path, ["league"], resume, overwrite, lambda: holds_league(path))
        if path is not None and resume and holds_league(path):
            league = League.load(path, policies)
            if isinstance(oracle, SB3Oracle):
                oracle = oracle._with_defaults_of(league.settings.get("oracle_settings", {}))
                settings["oracle_settings"] = oracle._as_json(game)
            _require_same_league(league, path, game, settings)
            league.settings.update(settings)
            league.meta_data.update(meta_data or {})
            algorithm.reopen(league, path, oracle, initial, policies)
        else:
            if path is not None:
                ExperimentFolder(path, "league").require_free(league_files(shared), overwrite)
            started = CLOCK.now()
            pools = _first_pools(game, sides, shared, initial, iterations)
            table, first = algorithm.evaluate(pools, started)
            league = League.of(pools, table, [first], settings, meta_data)
            if path is not None:
                if kinds_in(path) and goes_on(league):  # it stays until the oracle has answered
                    algorithm.advance(league, oracle)
                begin_league(league, path)
            finish(league)
        while goes_on(league):
            algorithm.advance(league, oracle)
            finish(league)
    return league


def psro_from_config(
    config: LeagueConfig,
    folder: Path,
    executor: Executor | None,
    progress: Callable[[League], object],
) -> League:
    """The command `league`. What it is not given suits the game, or is the resumed league's."""
    stored = League.load(folder) if config.resume and holds_league(folder) else None
    (game, options), given = config.game_and_options(), config.settings
    if stored is not None and stored.recipe is not None:
        recipe = stored.recipe.given(game, options)
    else:
        recipe = GameRecipe.for_game(game, options)
    if stored is None:
        recipe = learnable_recipes(recipe, given.get("network"))[-1]
    else:
        earlier = _resumed_config(stored, given)
        config = config.of(earlier.given | config.given | {"ppo": earlier.ppo | config.ppo})
    game, teams = recipe.env, sides_of(recipe.env, stored.teams if stored else None)
    if len(teams) != 2:
        raise IncompatibleError(
            f"A league is for two sides, and {recipe.id} has {list(teams)}. Use train for it."
        )
    learner = {
        k: v for k, v in config.given.items() if k in LearnerSettings.model_fields and v != {}
    }
    name = config.oracle or ("exact" if not learner and is_enumerable(game, teams) else "sb3")
    solver = config.solver or ("nash" if is_zero_sum(game, teams) else "replicator")
    config = config.changed({"oracle": name, "solver": solver})
    used = config.model_dump(exclude=set(Config.model_fields)) | learner
    oracle: OracleLike = "exact"
    if name.lower() != "exact":
        oracle = SB3Oracle(None if name.lower() == "sb3" else name, config.timesteps, **learner)
    elif learner or "timesteps" in given:
        raise InvalidArgumentError(
            "The exact oracle takes no timesteps and has no networks. Choose one such as PPO."
        )
    else:
        del used["timesteps"]

    def saved(league: League) -> None:
        write_config(ExperimentFolder(folder, "league"), "league", recipe, used)
        progress(league)

    passed_on = {"iterations", "solver", "episodes", "shared", "target", "seed"}
    return psro(
        game,
        oracle=oracle,
        folder=folder,
        meta_data={"command": config.model_dump(include=set(_COMMAND))},
        teams=teams,
        executor=executor,
        progress=saved,
        **config.model_dump(include={*passed_on, "resume", "overwrite"}),
    )


def _resumed_config(league: League, given: Mapping[str, Any]) -> LeagueConfig:
    """The config that the league began with, whose oracle and networks `given` must not change."""
    command = validate(dict, league.meta_data.get("command", {}), "The league's meta_data, command")
    trained = league.settings.get("oracle_settings", {})  # all that a league from Python has
    values = {name: trained.get(name) for name in (*LearnerSettings.model_fields, "timesteps")}
    values["oracle"] = trained.get("algorithm")
    values |= {name: command[name] for name in _COMMAND if command.get(name) is not None}
    values |= {name: league.settings[name] for name in ("solver", "episodes", "shared", "seed")}
    config = validate(LeagueConfig, values, "The league's settings")
    for name in config.model_fields_set & given.keys() & {"oracle", *MODEL_CHOICES}:
        if (was := getattr(config, name)).lower() != given[name].lower():
            raise other_settings("The league", f"the {name} {was!r}, not {given[name]!r}")
    return config


@dataclasses.dataclass(frozen=True)
class _PSRO:
    """The steps of an iteration."""

    game: Env
    teams: Teams
    solver: Solver
    episodes: int | None
    seed: int
    enumerable: bool
    executor: Executor | None

    def advance(self, league: League, oracle: Oracle) -> None:
        """Add a response to each population, and then an iteration to the history."""
        started, number = CLOCK.now(), len(league.history)
        meta_game = MetaGame.of(self.game, league.populations, self.teams)
        found = responses(meta_game, oracle, derived_seed(self.seed, number), self.executor)
        for side, pool in zip(found, pools_in(league.populations), strict=False):
            # The side is in the id so that one mapping of `policies` can serve both pools.
            name = f"response_{number}" if meta_game.shared else f"{side}_{number}"
            while name in pool:
                name += "'"
            pool.add(name, found[side], tags={"iteration": number})
        league.tags = tags_of(league.populations)
        league.table, iteration = self.evaluate(league.populations, started)
        before = league.history[-1]
        league.history[-1] = before.model_copy(update={"lower_bound": _gain(league.table, before)})
        league.history.append(iteration)

    def evaluate(self, populations: Populations, started: float) -> tuple[PayoffTable, Iteration]:
        """Complete the table, and give the populations its solution."""
        table = self._payoffs(populations)
        solution = solve(table, self.solver)
        step = apply_solution(self.game, self.teams, populations, table, solution, self.enumerable)
        return table, step.model_copy(update={"seconds": round(CLOCK.now() - started, 3)})

    def reopen(
        self,
        league: League,
        folder: Path,
        oracle: Oracle,
        initial: PoolLike | None,
        policies: PolicySource | None,
    ) -> None:
        """Find lost policies again, and make sure that the league's payoffs still hold.

        Raises:
            IncompatibleError: They do not. The folder is as it was.
        """
        try:
            pools, mended = league.populations, False
        except StorageError:
            paths = [folder / name for name in POOL_FOLDERS[: len(league.tags)]]
            left = [Population.load(path, policies=policies, skip_damaged=True) for path in paths]
            pools, mended = self._mended(league, left, oracle, initial), True
        attachments = pools_in(pools)[0].attachments
        stored = attached(attachments, str(folder))
        if not mended and stored and stored.measured.get("game") == fingerprint(self.game):
            return
        # Another release of a library may write the same game as another program.
        if not _agree(league.table, self._payoffs(pools)):
            cause = (
                "A response that was lost came out differently. Resume with the oracle that the "
                "league had, or restore its file from a backup."
                if mended
                else f"{self.game.name} has other options or rules than it had. Give the league's "
                "own game, or use another folder."
            )
            raise IncompatibleError(f"The payoffs of the league in {folder} do not repeat. {cause}")
        if mended and (measured := attached(attachments, str(folder))):
            attach(attachments, measured._replace(table=league.table))  # its history's own
            league.populations = pools
            save_league(league, folder, mended=True)

    def _mended(
        self, league: League, stored: list[Population], oracle: Oracle, initial: PoolLike | None
    ) -> Populations:
        """New pools of the league's policies, for which lost iterations are done again."""
        shared, table = league.settings["shared"], league.table
        listed = [table.row_ids, table.column_ids][: 2 - shared]
        pools = [Population(self.game, pool.side, teams=self.teams) for pool in stored]
        mended = as_populations(pools, self.teams)
        # Each iteration has added one policy to the end of each pool.
        first = [ids[: len(ids) - len(league.history) + 1] for ids in listed]
        given = pools_in(_first_pools(self.game, self.teams, shared, initial, 0))
        for pool, own, others, ids in zip(pools, stored, given, first, strict=True):
            pool.attachments.update(own.attachments)
            for name in ids:
                if name not in own and name not in others:
                    raise StorageError(
                        f"The league has lost {name!r}, which it began with. Restore its file, "
                        "or give that policy again as initial=."
                    )
                entry = (own if name in own else others).entry(name)
                pool.add(name, entry.policy, tags=entry.tags)
        for number, iteration in enumerate(league.history):
            for pool, mixture in zip(pools, iteration.mixtures, strict=True):
                set_mixture(pool, mixture)
            if number + 1 == len(league.history):
                break
            names = [ids[len(own) + number] for ids, own in zip(listed, first, strict=True)]
            found = [own[name] for own, name in zip(stored, names, strict=True) if name in own]
            if len(found) < len(names):
                meta_game = MetaGame.of(self.game, mended, self.teams)
                seed = derived_seed(self.seed, number + 1)
                found = list(responses(meta_game, oracle, seed, self.executor).values())
            for pool, own, name, policy in zip(pools, stored, names, found, strict=False):
                kept = own.entry(name).policy if name in own else policy
                pool.add(name, kept, tags={"iteration": number + 1})
        return mended

    def _payoffs(self, populations: Populations) -> PayoffTable:
        return payoff_table(
            self.game,
            populations,
            self.episodes or 1,
            self.seed,
            exact=self.episodes is None,
            teams=self.teams,
            executor=self.executor,
        )


def _agree(table: PayoffTable, other: PayoffTable) -> bool:
    """Whether two tables of the same policies differ by no more than chance and rounding can."""
    gaps = np.abs([table.mean - other.mean, table.column_mean - other.column_mean])
    # Twice the 95% margins of both is beyond chance even among a million entries.
    margins = 2 * np.add([table.margin, table.column_margin], [other.margin, other.column_margin])
    return not (gaps > margins + 1e-4 * np.abs([table.mean, table.column_mean]).max()).any()


def _gain(table: PayoffTable, before: Iteration) -> float:
    """What the last row and the last column gain over the mixtures that they responded to."""
    row, column = as_vectors(table, before.mixtures)
    rows, columns = table.mean @ column, row @ table.column_mean
    return float(max(0, rows[-1] - rows @ row) + max(0, columns[-1] - columns @ column))


def _first_pools(
    game: Env, teams: Teams, shared: bool, initial: PoolLike | None, iterations: int
) -> Populations:
    """New pools that hold copies of `initial`, or else random play."""
    if shared and isinstance(initial, Mapping):
        raise InvalidArgumentError("With shared=True, initial is one policy or one population.")
    if initial is not None and not (shared or isinstance(initial, Mapping)):
        initial = dict.fromkeys(teams, initial)
    pools = []
    for side in [None] if shared else teams:
        if initial is None:
            pools.append(Population(game, side, teams=teams))
            pools[-1].add(RANDOM, RandomPolicy())
        else:
            given = MetaGame.of(game, initial, teams).pools[side or next(iter(teams))]
            subject, most = "The initial policies and iterations together", MAX_LEAGUE_POLICIES
            whole_number(subject, len(given) + iterations, maximum=most)
            pools.append(thinned(given, game, side, teams, most))
    return as_populations(pools, teams)


def _require_same_league(league: League, folder: Path, game: Env, settings: dict[str, Any]) -> None:
    """Refuse a game or settings that would make it another league."""
    if league.recipe is not None and (difference := league.recipe.difference(GameRecipe.of(game))):
        raise IncompatibleError(
            f"The league in {folder} is for {league.recipe}, and this is another game: "
            f"{difference}. Give its own game, or use another folder."
        )
    training = settings.get("oracle_settings", {})
    trained = league.settings.get("oracle_settings", training)  # version 1 has none
    was, now = (
        {**one, "oracle_settings": None, "algorithm": oracle.get("algorithm")}
        for one, oracle in [(league.settings, trained), (settings, training)]
    )
    if difference := first_difference(was, now):
        raise other_settings(f"The league in {folder}", difference)
    changes = [
        f"{name}={training.get(name)!r} in place of {trained.get(name)!r}"
        for name in {**trained, **training}
        if trained.get(name) != training.get(name)
    ]
    if changes:  # its payoffs and mixtures hold for any policies, however those were found
        warnings.warn(
            f"From here on, responses are trained with {', '.join(changes)}.", stacklevel=3
        )
