"""Opens the SOURCE of a command with its game: runs, a league, a pool, an SB3 model or an id."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    InvalidArgumentError,
    StorageError,
    UnknownIdError,
    unknown_id,
    whole_number,
)
from zoo_bridge.core.seeds import Stream
from zoo_bridge.league.league import LEAGUE_FILE, League
from zoo_bridge.league.meta_game import pools_in, sides_of
from zoo_bridge.league.plan import recipe_of, stored_recipe
from zoo_bridge.league.table import attached
from zoo_bridge.policies import RandomPolicy, from_sb3
from zoo_bridge.policies.coercion import as_greedy
from zoo_bridge.selfplay import Evaluation, Population
from zoo_bridge.selfplay.evaluation import joined
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.selfplay.population import GameRecipe
from zoo_bridge.selfplay.population.storage import MANIFEST
from zoo_bridge.selfplay.snapshots import LATEST
from zoo_bridge.selfplay.teams import Teams, checked_teams, side_index
from zoo_bridge.suites.registry import env_ids, names_code
from zoo_bridge.training.fingerprint import fingerprint
from zoo_bridge.training.games import partner_teams, sides_alike
from zoo_bridge.training.run import RUN_FILE, Pools, Populations, Run, with_game
from zoo_bridge.training.scoring import evaluate_to_end
from zoo_bridge.training.seeds import load_runs, seed_folders
from zoo_bridge.training.sources import RANDOM, is_model_file, require_same_code, split_source


@dataclasses.dataclass(frozen=True)
class Players:
    """Populations on a game.

    Attributes:
        default: The id that stands for each population; None for its mixture.
        run: The run that they come from, or the first of several seeds.
    """

    recipe: GameRecipe
    teams: Teams
    pools: Pools
    default: str | None = None
    run: Run | None = None

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str],
        game: object = None,
        options: Mapping[str, Any] | None = None,
        side: str | None = None,
    ) -> "Players":
        """Open a source with its game.

        Args:
            source: The folder of a run, a league or a pool; a folder of seeds, which gives each
                seed's latest policy; an SB3 `.zip`; or a game as for `zb.make`, for random play.
            game: As for `train`. Where a folder names an id, this and the `options` take its
                place. A folder on the user's own game needs that game, and refuses any other.
            options: For `zb.make`.
            side: The one that a `.zip` plays.
        """

        def played(stored: GameRecipe | None) -> GameRecipe:
            if stored is None:
                if game is None:
                    raise InvalidArgumentError(
                        f"{source} does not say what it plays. Give it with --game."
                    )
                return GameRecipe.for_game(game, options)
            if game is None:
                return dataclasses.replace(stored, options={**stored.options, **(options or {})})
            if stored.signature is not None:
                return stored.given(game, options)
            kept = stored.options if game == stored.id else {}
            given = GameRecipe.for_game(game, {**kept, **(options or {})})
            return given.wrapped([one for one in stored.wrappers if one not in given.wrappers])

        if stored := cls._open_path(Path(source).expanduser(), played, side):
            return stored
        text = os.fspath(source)
        if not (names_code(text) or text.endswith(".py") or _starts_with_a_suite(text)):
            raise StorageError(f"{text} is not a run, a league, a pool, an SB3 .zip or an id.")
        recipe = GameRecipe.for_game(text if game is None else game, options)
        env = recipe.env
        sides: list[str | None] = [None] if sides_alike(env) else [*env.teams]
        return cls(recipe, env.teams, {side: _random(env, side) for side in sides})

    @classmethod
    def _open_path(
        cls, path: Path, played: Callable[[GameRecipe | None], GameRecipe], side: str | None
    ) -> "Players | None":
        """`played` gives the game, from the recipe that is stored, if any."""
        if (path / LEAGUE_FILE).exists():
            league = League.load(path)
            recipe = played(recipe_of(league))
            teams: Teams = checked_teams(recipe.env, league.teams)
            if stored_recipe(league) is None:
                _warn_of_another_game(path, recipe, pools_in(league.populations)[0])
            return cls(recipe, teams, _by_side(league.populations))
        if (path / RUN_FILE).exists() or seed_folders(path):
            runs = load_runs(path)
            first, recipe = runs[0], played(runs[0].recipe)
            teams = recipe.env.teams
            if recipe == first.recipe:
                first = with_game(first, recipe)
            if first.folder == path:
                return cls(recipe, teams, _by_side(first.populations), LATEST, first)
            return cls(recipe, teams, _latest_of_each(runs, recipe.env), run=first)
        if (path / MANIFEST).exists():
            pool = Population.load(path, skip_damaged=True)
            recipe = played(pool.recipe or GameRecipe(str(pool.game_id)))
            if pool.recipe is None:
                _warn_of_another_game(path, recipe, pool)
            return cls._of_pool(recipe, pool)
        if path.suffix == ".py" or not is_model_file(path):
            return None
        recipe = played(None)
        pool = Population(recipe.env, side)
        pool.add(path.stem, from_sb3(path))
        return cls._of_pool(recipe, pool)

    @classmethod
    def _of_pool(cls, recipe: GameRecipe, pool: Population) -> "Players":
        game = recipe.env
        teams = game.teams if pool.side in (None, *game.teams) else sides_of(game, None)
        return cls(recipe, teams, {pool.side: pool})

    @property
    def game(self) -> Env:
        return self.recipe.env

    def select(self, name: str | None = None, greedy: bool = False) -> "Players":
        """With the policy `name`, in the populations that have it, as the whole mixture."""
        if name is not None and not any(name in pool for pool in self.pools.values()):
            raise unknown_id("policy", name, (id for pool in self.pools.values() for id in pool))
        pools: Pools = {}
        for side, pool in self.pools.items():
            only = name if name in pool else self.default
            if only == LATEST and only not in pool:
                raise StorageError(
                    f"The run has lost its policy {LATEST!r}. train --resume brings it back from "
                    "the run's model, and --policy picks another."
                )
            mixture = pool.mixture if only is None else {only: 1.0}
            mixture = {id: share for id, share in mixture.items() if share > 0}
            pools[side] = narrow = Population(self.game, side, teams=self.teams)
            for id in mixture:
                narrow.add(id, as_greedy(pool[id]) if greedy else pool[id])
            narrow.spec.update_prob_list(mixture)
        return Players(self.recipe, self.teams, pools)

    def seated(self, against: str | None, side: str | None) -> tuple["Players", str | None]:
        """These players as they meet `against`, and their side, by default as in training.

        Where others play in a game of one team, that team is split into sides.
        """
        settings = self.run and self.run.settings
        if settings and side is None:
            side = settings.side
        has_partners = against is not None or (settings and settings.against is not None)
        if len(self.teams) > 1 or len(self.game.agents) < 2 or not has_partners:
            return self, side
        return dataclasses.replace(self, teams=partner_teams(self.game.agents, side)), side

    def opponents(self, against: str | None) -> "Players":
        """One of these policies, or another source. Default: a run's fixed pool, or random play."""
        if against is not None and len(self.teams) < 2:
            raise InvalidArgumentError(
                f"{self.recipe.id} has one side, so nobody plays against it."
            )
        if any(against in pool for pool in self.pools.values()):
            return self.select(against)
        if against is None or against == RANDOM:
            fixed = self.run.opponents if self.run and against is None else {}
            return Players(self.recipe, self.teams, fixed)

        def played(stored: GameRecipe | None) -> GameRecipe:
            if stored is None:
                return self.recipe
            require_same_code(against, stored, self.recipe)
            if stored.wrappers not in ((), self.recipe.wrappers):
                warnings.warn(
                    f"{against} is for {stored}, and plays {self.recipe} here.", stacklevel=2
                )
            return self.recipe

        path, chosen = split_source(against)
        other = self._open_path(path, played, None)
        if other is None:
            return self.select(against)  # which names the nearest policies
        if len(other.teams) < 2:
            other = dataclasses.replace(other, teams=self.teams)
        return other.select(chosen)

    def lineup(self) -> dict[str, Population]:
        """A population for every side. One that has none plays at random."""
        return {
            side: self.pools.get(side, self.pools.get(None)) or _random(self.game, side, self.teams)
            for side in self.teams
        }

    def sides(self, side: str | None) -> list[str | None]:
        """`side`, if these players can take it, or else all that they stand for."""
        if side is None:
            return list(self.pools)
        side_index(self.teams, side)
        if not self.pools.keys() & {side, None}:
            raise InvalidArgumentError(f"These policies play {list(self.pools)}, not {side!r}.")
        return [side]

    def evaluate(
        self, side: str | None, opposition: "Players", episodes: int, seed: int
    ) -> Evaluation:
        """The mixture of `side` against `opposition`, or by itself where there is one side."""
        pool = self.pools.get(side) or self.pools[None]
        episodes = whole_number("episodes", episodes, maximum=MAX_EPISODES)
        opponents: Populations | None = None
        if len(self.teams) > 1:
            opponents = {name: one for name, one in opposition.lineup().items() if name != side}
            if side is None and opposition.pools.keys() <= {None}:
                opponents = opposition.pools.get(None) or _random(self.game, None, self.teams)
        generator = Stream.MIXTURE.generator(seed)
        # Whole rounds of the seats, so that each policy takes them all alike.
        seats = len(self.teams) if side is None else 1
        rounds = generator.multinomial(-(-episodes // seats), list(pool.mixture.values()))
        settings: dict[str, Any] = {"learner": side if opponents else None, "teams": self.teams}
        parts = [
            evaluate_to_end(
                self.game, pool[id], opponents, count * seats, seed=own_seed, **settings
            )
            for id, count, own_seed in zip(
                pool, rounds, generator.integers(2**31, size=len(pool)), strict=True
            )
            if count
        ]
        return joined(parts)


def _starts_with_a_suite(text: str) -> bool:
    try:
        return bool(env_ids(text.partition("/")[0]))
    except UnknownIdError:
        return False


def _warn_of_another_game(folder: Path, recipe: GameRecipe, pool: Population) -> None:
    """For a folder that has only its game's name. A payoff table can tell whether it is right."""
    stored = attached(pool.attachments, "the pool")
    if stored is None:
        fault = None if recipe.options else "may not be"
    else:
        fault = None if stored.measured.get("game") == fingerprint(recipe.env) else "is not"
    if fault is None:
        return
    remedy = (
        "Other options, wrappers or another version of a library can be the cause."
        if recipe.options
        else "If it had options, give them with --set."
    )
    warnings.warn(
        f"{folder} has only the name of its game, and {recipe} {fault} the program that its "
        f"policies played. {remedy}",
        stacklevel=3,
    )


def _by_side(populations: Populations) -> Pools:
    if isinstance(populations, Population):
        return {populations.side: populations}
    return dict(populations.items())


def _latest_of_each(runs: list[Run], game: Env) -> Pools:
    """The seeds' final policies, as `seed_0` and so on."""
    pools: Pools = {}
    for run in runs:
        for side, own in _by_side(run.populations).items():
            if side not in pools:
                pools[side] = Population(game, side)
            pools[side].add(run.folder.name, own[LATEST], tags={"steps": run.steps})
    return pools


def _random(game: Env, side: str | None = None, teams: Teams | None = None) -> Population:
    pool = Population(game, side, teams=teams)
    pool.add("random", RandomPolicy())
    return pool
