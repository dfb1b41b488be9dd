"""Finds the suite for an id or an upstream object. A suite is imported when it is first needed.

A suite is a module, or any object, with three functions:

- `env_ids() -> list[str]`: its ids, without the suite's prefix;
- `make(name, **options) -> Env`. If it declares `max_cycles`, it is given that option too, and
  sets the game's own limit so that it does not cut an episode off sooner;
- `wrap(upstream) -> Env | None`: None for an object that is not one of its environments.
"""

import contextlib
import functools
import importlib
import importlib.metadata
import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax

from zoo_bridge.core import Env, layers
from zoo_bridge.core.env import TeamsLike
from zoo_bridge.core.errors import (
    InvalidArgumentError,
    MissingExtraError,
    UnknownIdError,
    import_extra,
    require_own_jax,
    unknown_id,
    whole_number,
)
from zoo_bridge.core.node import HostOnly
from zoo_bridge.core.sessions import is_pure
from zoo_bridge.suites import user_games
from zoo_bridge.suites._foreign.env import in_working_precision
from zoo_bridge.suites._foreign.upstream import accepts, building, keyword_names
from zoo_bridge.suites.pettingzoo import is_game
from zoo_bridge.wrappers import TimeLimit

ENTRY_POINT_GROUP = "zoo_bridge.suites"


class _Suite(NamedTuple):
    package: str | None = None  # what it imports. Its module and its extra have the suite's name.
    # The options whose text is only ever compared with the suite's own words, or parsed as a map.
    words: tuple[str, ...] = ()


_JAXMARL_WORDS = (
    *("act_type", "action_type", "attack_mode", "backend", "homogenisation_method", "layout"),
    *("map_id", "observation_type", "scenario", "score_function"),
    *("map_data", "sample_test_case_type", "unit_type_names", "unit_type_shorthands"),
)


_SUITES = {
    "zoo": _Suite(),
    "jaxmarl": _Suite("jaxmarl", _JAXMARL_WORDS),
    "pgx": _Suite("pgx"),
    "jumanji": _Suite("jumanji"),
    "gymnax": _Suite("gymnax"),
    "craftax": _Suite("craftax"),
    # Before Brax, whose wrappers its tasks come in.
    "playground": _Suite("mujoco_playground"),
    "brax": _Suite("brax", ("backend",)),
    "navix": _Suite("navix", ("observation_fn",)),
    "xminigrid": _Suite("xminigrid", ("grid_type",)),
    "funcenv": _Suite("gymnasium"),
    "crazyrl": _Suite(),
}


def _plugins() -> dict[str, importlib.metadata.EntryPoint]:
    found = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry for entry in found if entry.name not in _SUITES}


def _load(suite: str) -> ModuleType:
    if suite in _SUITES:
        module = "zoo_bridge.games" if suite == "zoo" else f"zoo_bridge.suites.{suite}"
        if _SUITES[suite].package is None:
            return importlib.import_module(module)
        return import_extra(module, suite, f"The suite {suite!r}")
    plugins = _plugins()
    if suite not in plugins:
        raise unknown_id("suite", suite, [*_SUITES, *plugins])
    return plugins[suite].load()


def env_ids(suite: str | None = None) -> list[str]:
    """List the ids that `make` takes.

    Args:
        suite: The name of one suite, such as `"pgx"`. Default: every suite that is installed.

    Returns:
        Ids of the form `"<suite>/<game>"`.

    Raises:
        UnknownIdError: If there is no such suite.
        MissingExtraError: If the suite that is named is not installed.

    Examples:
        >>> env_ids("zoo")
        ['zoo/kuhn_poker', 'zoo/leduc_poker', 'zoo/matrix', 'zoo/rock_paper_scissors']
    """
    if suite is not None:
        return [f"{suite}/{name}" for name in _load(suite).env_ids()]
    ids = []
    for name in [*_SUITES, *_plugins()]:
        try:
            ids += env_ids(name)
        except MissingExtraError:
            continue
    return ids


def make(env_id: str, /, *, max_cycles: int | None = None, **options: Any) -> Env:
    """Build a game from its id, or from your own class or factory.

    Args:
        env_id: `"<suite>/<the suite's own id>"`, one of `env_ids()`. Or `"file.py:Name"` or
            `"package.module:Name"`, which is imported and called with the options, and gives
            anything that `wrap` takes. That runs its code, so pass only text that you trust.
        max_cycles: Truncate an episode after exactly this many steps. Your own class or factory
            is given it too, if it has such a parameter.
        **options: The game's own options. Each either takes effect or is refused. A PettingZoo
            game also takes `teams` and `workers`, as in `wrap`.

    Returns:
        The game as pure functions, for an adapter such as `to_sb3` or for use in JAX.

    Raises:
        UnknownIdError: If there is no such game. The message names the nearest ids.
        MissingExtraError: If the suite is not installed.
        InvalidArgumentError: If the game has no such option or refuses its value, or if your own
            cannot be imported.

    Examples:
        >>> env = make("zoo/matrix", payoffs=[[1, -1], [-1, 1]], rounds=10)
        >>> env.agents, env.action_space("player_0"), env.time_limit
        (('player_0', 'player_1'), Discrete(2), 10)
    """
    if not isinstance(env_id, str):
        raise InvalidArgumentError(
            f"make takes an id such as 'pgx/tic_tac_toe', not {env_id!r}. "
            "For an environment object, use zb.wrap."
        )
    require_own_jax()
    given = dict(options)
    if max_cycles is not None:
        given["max_cycles"] = max_cycles = whole_number("max_cycles", max_cycles, maximum=2**31 - 1)
    if names_code(env_id):
        env, max_cycles = _user_game(env_id, options, max_cycles)
        if not is_pure(env):
            given.pop("workers", None)  # it is the same game with any number
        env = env.replace(_imported_as=HostOnly((env_id, given)))
    else:
        game = _suite_game(env_id, options, max_cycles)
        env = game.replace(name=env_id, _made_with=HostOnly((given, jax.tree.leaves(game))))
    if max_cycles is None or env.time_limit == max_cycles:
        return env
    return TimeLimit(env, max_cycles)


def names_code(env_id: str) -> bool:
    """Whether `make` would import this. A suite's own id comes first, whatever its form."""
    if not user_games.is_import_path(env_id):
        return False
    suite, _, name = env_id.partition("/")
    with contextlib.suppress(MissingExtraError, UnknownIdError):
        return name not in _load(suite).env_ids()
    return True


def unsafe_options(env_id: str, options: Mapping[str, Any]) -> list[str]:
    """The names of the options that could name a file, a module or a pickle to `make`.

    That is any text, at any depth, except where a suite of this package takes it as a word, and
    for lists of plain names under `teams`.

    Examples:
        >>> options = {"map_id": "Grid-Buffer", "map_params": {"dir_path": "maps"}, "max_steps": 9}
        >>> unsafe_options("jaxmarl/jaxnav", options)
        ['map_params']
    """
    suite = _SUITES.get(env_id.partition("/")[0])

    def has_text(name: object, value: object) -> bool:
        if isinstance(value, Mapping):  # our suites take its keys as names of arguments
            return suite is None or any(has_text(*item) for item in value.items())
        if isinstance(value, list | tuple):
            return any(has_text(name, part) for part in value)
        if isinstance(value, str):
            return suite is None or name not in suite.words
        return not isinstance(value, int | float | None)

    return [
        name
        for name, value in options.items()
        if has_text(name, value) and not (name == "teams" and _lists_agents(value))
    ]


def _lists_agents(teams: object) -> bool:
    groups = [[*teams], *teams.values()] if isinstance(teams, Mapping) else teams
    return isinstance(groups, list) and all(
        isinstance(group, list) and all(re.fullmatch(r"[\w-]+", str(name)) for name in group)
        for group in groups
    )


def imported_as(game: Env) -> tuple[str, dict[str, Any]] | None:
    """The import path and the options, if `make` built any layer of this stack from such a path."""
    marks = (vars(layer).get("_imported_as") for layer in layers(game))
    return next((mark.value for mark in marks if mark is not None), None)


def _suite_game(env_id: str, options: dict[str, Any], max_cycles: int | None) -> Env:
    suite_name, _, name = env_id.partition("/")
    if env_id.endswith(".py") and os.path.isfile(env_id):
        raise InvalidArgumentError(f"Name the class or the factory too, as in {env_id}:MyGame.")
    if suite_name not in _SUITES and suite_name not in _plugins():
        raise unknown_id("environment", env_id, env_ids())
    suite = _load(suite_name)
    if name not in suite.env_ids():
        raise unknown_id("environment", env_id, env_ids(suite_name))
    if max_cycles is not None and "max_cycles" in keyword_names(suite.make):
        options = {**options, "max_cycles": max_cycles}
    if suite_name not in _SUITES or _SUITES[suite_name].package is None:
        return suite.make(name, **options)
    with building(env_id, options):
        return in_working_precision(lambda: suite.make(name, **options))


def _user_game(
    import_path: str, options: dict[str, Any], max_cycles: int | None
) -> tuple[Env, int | None]:
    """The game, and the limit that it has yet to get."""
    found: Any = user_games.find(import_path)
    ours = {
        name: options[name]
        for name in ("teams", "workers")
        if name in options and name not in keyword_names(found)
    }
    own = {name: value for name, value in options.items() if name not in ours}
    built: Any = user_games.build(import_path, found, own, max_cycles)
    if not is_game(built):
        if ours:  # so they are the game's own, or to be refused
            built = user_games.build(import_path, found, options, max_cycles)
        try:
            game = wrap(built).plain()
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{import_path} gives no game: {error}") from error
    elif built is found:
        game = wrap(built, **ours)
    else:
        # PettingZoo's own factories hand `**kwargs` on to the game.
        has_limit = "max_cycles" in keyword_names(found) or hasattr(built.unwrapped, "max_cycles")
        built.close()
        if max_cycles and has_limit and accepts(found, **own, max_cycles=max_cycles):
            own["max_cycles"], max_cycles = max_cycles, None
        game = wrap(functools.partial(found, **own), **ours)
    if max_cycles is not None:
        user_games.require_no_earlier_limit(game, max_cycles)
    return game, max_cycles


def _wrapped_by_its_suite(upstream: object) -> Env | None:
    # An object cannot come from a package that was never imported.
    ours = [name for name, one in _SUITES.items() if not one.package or one.package in sys.modules]
    # Plugins come first: their games may subclass a suite's, and they know them better.
    found = (_load(name).wrap(upstream) for name in [*_plugins(), *ours])
    return next((env for env in found if env is not None), None)


def wrap(upstream: object, *, teams: TeamsLike | None = None, workers: int = 1) -> Env:
    """Translate an environment of a supported suite, or a PettingZoo game that runs in Python.

    Args:
        upstream: An environment of a suite that `make` knows, of CrazyRL or of a plug-in suite;
            for XLand-MiniGrid, the pair `(env, params)`. Or a function or class that makes an
            `AECEnv` or a `ParallelEnv`, or such an environment, which is copied. An `Env` is
            returned as it is, and an id is passed to `make`.
        teams: The sides of a PettingZoo game, as `{side: agents}`. Default: those that random
            play makes plain.
        workers: The number of processes that play a PettingZoo game. With 1, it is this one.

    Returns:
        The game as an `Env`. That of a JAX game has the given object as its `upstream`.

    Raises:
        InvalidArgumentError: If no suite recognises the object.
        IncompatibleError: If it is in a wrapper of its suite that batches or resets by itself.

    Examples:
        >>> import pgx
        >>> wrap(pgx.make("tic_tac_toe")).agents
        ('player_0', 'player_1')
    """
    ours: dict[str, Any] = {} if teams is None else {"teams": teams}
    if workers != 1:
        ours["workers"] = workers
    if isinstance(upstream, str):
        return make(upstream, **ours)
    env = upstream if isinstance(upstream, Env) else None
    if env is None:
        require_own_jax()
        env = in_working_precision(lambda: _wrapped_by_its_suite(upstream))
    if env is not None:
        if ours:
            raise InvalidArgumentError(
                f"{' and '.join(ours)} can be given only with a PettingZoo game that is not yet "
                f"wrapped. For {env.name}, pass teams= to OpponentWrapper or evaluate."
            )
        return env
    from zoo_bridge.suites.pettingzoo.env import PettingZooEnv, copier

    factory: Any = copier(upstream) if is_game(upstream) else upstream
    if accepts(factory) and is_game(first := factory()):
        return PettingZooEnv(factory, first, teams, workers)
    raise InvalidArgumentError(
        f"{upstream!r} is not an environment of a known suite ({', '.join(_SUITES)}). Pass an "
        "instance of one or of your own zb.Env, an id, or a function without arguments that makes "
        "a PettingZoo game, such as connect_four_v3.env."
    )
