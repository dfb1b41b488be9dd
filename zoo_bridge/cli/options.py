"""The arguments that several commands share, and the reading of what users type."""

import ast
import contextlib
import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from zoo_bridge.training.executors import Executor

_SWITCHES = {"as_json", "other_game", "overwrite", "resume"}
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def count(text: str | int) -> int:
    """A whole number, also as `2e6` or `2_000_000`."""
    try:
        number = Decimal(text)
        if 0 <= number < 2**63 and number == int(number):
            return int(number)
    except InvalidOperation:
        pass
    raise typer.BadParameter(f"{text!r} is not a whole number from 0 to 9e18, such as 500 or 2e6.")


def counting(help: str) -> typer.models.OptionInfo:
    """An option that takes a `count`."""
    return typer.Option(parser=count, metavar="N", help=help)


def assignments(texts: list[str] | None, flag: str = "--set") -> dict[str, Any]:
    """Each `key=value`. A value is JSON or a Python literal, or else it is text."""
    values: dict[str, Any] = {}
    for text in texts or ():
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals and value):
            raise typer.BadParameter(f"{text!r} is not key=value.", param_hint=flag)
        if key in values:
            raise typer.BadParameter(f"{key!r} is given twice.", param_hint=flag)
        values[key] = _value(value, flag)
    return values


def _value(text: str, flag: str) -> object:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    if text[0] in "[{(\"'":
        raise typer.BadParameter(f"{text[:80]!r} is neither JSON nor Python.", param_hint=flag)
    return text


def flags_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """A command's arguments by the keys of its config, with None for a switch that was left out."""
    flags = {name: value for name, value in given.items() if name not in ("config_file", "options")}
    flags |= {name: flags[name] or None for name in _SWITCHES & flags.keys()}
    return flags | {"set": assignments(given["options"]), "ppo": assignments(given["ppo"], "--ppo")}


def executor(ray: str | None) -> "contextlib.AbstractContextManager[Executor | None]":
    """For `--ray`."""
    if ray is None:
        return contextlib.nullcontext()
    from zoo_bridge.league.ray import RayExecutor

    return RayExecutor(ray)


def run_folder(given: str | Path | None, env_id: str, suffix: str = "") -> Path:
    """The given folder, or else one named after the id in characters that Windows allows too."""
    if given:
        return Path(given).expanduser()
    name = re.sub(r"^.*?([^/\\]*)\.py:(\w+)$", r"\1_\2", env_id).replace("/", "_") + suffix
    if os.path.isdir(earlier := Path("runs", name)):  # as the first release named it
        return earlier
    return Path("runs", re.sub(r'[<>:"\\|?*\x00-\x1f]', "_", name))


GameId = Annotated[
    str,
    typer.Argument(
        metavar="GAME",
        help="An id such as pgx/connect_four, or your own as file.py:Name or package.module:Name.",
    ),
]
ConfiguredGame = Annotated[
    str | None,
    typer.Argument(
        metavar="GAME",
        help="An id such as pgx/connect_four, or your own as file.py:Name or package.module:Name. "
        "Default: the id in --config.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="YAML with the flags' names as keys. Flags win over it."
    ),
]
PPOOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--ppo",
        metavar="KEY=VALUE",
        help="An argument of SB3's PPO or of its policy, such as gamma=0.99. May be repeated.",
    ),
]
GameOptions = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="An option of the game. May be repeated."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Seed = Annotated[int, counting("The random seed.")]
RunSeed = Annotated[int | None, counting("The random seed. Default: 0.")]
Folder = Annotated[
    str | None,
    typer.Option(metavar="FOLDER", help="The output folder. Default: under runs/, by its id."),
]
Critic = Annotated[
    str | None,
    typer.Option(
        metavar="KIND", help="local, or global for a centralized critic (MAPPO). Default: by game."
    ),
]
Memory = Annotated[
    str | None, typer.Option(metavar="KIND", help="lstm for a recurrent policy. Default: none.")
]
Network = Annotated[
    str | None,
    typer.Option(metavar="KIND", help="mlp, or cnn for boards and grids. Default: by game."),
]
IgnoreInactive = Annotated[
    bool | None,
    typer.Option(help="Leave agents that wait or are done out of the loss. Default: in teams."),
]
Shaping = Annotated[
    float | None,
    typer.Option(metavar="X", help="The share of the training over which a shaped reward fades."),
]
Normalize = Annotated[
    bool | None, typer.Option(help="Normalize observations. Default: if they can lie beyond 1.")
]
OtherGame = Annotated[
    bool,
    typer.Option("--other-game", help="Accept policies made for another game, and say so."),
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Train and play on this Ray cluster.")
]
Resume = Annotated[
    bool, typer.Option("--resume", help="Continue from the folder's last checkpoint.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
Source = Annotated[
    str,
    typer.Argument(
        metavar="SOURCE",
        help="The folder of a run, seeds, league or pool; FOLDER:POLICY; an SB3 .zip; or a game, "
        "for random play.",
    ),
]
SourceGame = Annotated[
    str | None,
    typer.Option(
        "--game",
        metavar="GAME",
        help="Default: the id that a folder names. Needed for your own.",
    ),
]
PolicyId = Annotated[
    str | None,
    typer.Option(
        "--policy", metavar="NAME", help="Default: a run's latest, or else the stored mixture."
    ),
]
Against = Annotated[
    str | None,
    typer.Option(metavar="NAME|PATH", help="'random', a policy in the folder, or another source."),
]
Side = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The one side that the policy plays, or agents as A,B."),
]
Greedy = Annotated[
    bool, typer.Option("--greedy", help="Take the most likely action instead of sampling.")
]
