"""The arguments that several commands share, and the reading of what users type."""

import ast
import json
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any

import typer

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


def option(metavar: str, help: str, *names: str) -> typer.models.OptionInfo:
    """An option whose value `--help` shows as `metavar`."""
    return typer.Option(*names, metavar=metavar, help=help)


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


_GAME = "An id such as pgx/connect_four, or your own as file.py:Name or package.module:Name."
_SOURCE = (
    "The folder of a run, seeds, league or pool; FOLDER:POLICY; an SB3 .zip; or a game, for random "
    "play."
)

Game = Annotated[str, typer.Argument(metavar="GAME", help=_GAME)]
Options = Annotated[
    list[str] | None, option("KEY=VALUE", "An option of the game. May be repeated.", "--set")
]
Seed = Annotated[int, counting("The random seed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace existing output.")]
OtherGame = Annotated[
    bool, typer.Option("--other-game", help="Accept policies made for another game, and say so.")
]

# For the commands that train.
ConfiguredGame = Annotated[
    str | None, typer.Argument(metavar="GAME", help=f"{_GAME} Default: the id in --config.")
]
ConfigFile = Annotated[
    Path | None,
    option("FILE", "YAML with the flags' names as keys. Flags win over it.", "--config"),
]
Folder = Annotated[str | None, option("FOLDER", "The output folder. Default: under runs/.")]
RunSeed = Annotated[int | None, counting("The random seed. Default: 0.")]
PPO = Annotated[
    list[str] | None,
    option("KEY=VALUE", "An argument of SB3's PPO or its policy, as gamma=0.99. May be repeated."),
]
Critic = Annotated[
    str | None,
    option("KIND", "local, or global for a centralized critic (MAPPO). Default: by game."),
]
Memory = Annotated[str | None, option("KIND", "lstm for a recurrent policy. Default: none.")]
Network = Annotated[str | None, option("KIND", "mlp, or cnn for grids. Default: by game.")]
IgnoreInactive = Annotated[
    bool | None,
    typer.Option(help="Leave agents that wait or are done out of the loss. Default: in teams."),
]
Shaping = Annotated[
    float | None, option("X", "The share of the training over which a shaped reward fades.")
]
Normalize = Annotated[
    bool | None, typer.Option(help="Normalize observations. Default: if they can lie beyond 1.")
]
Ray = Annotated[str | None, option("ADDRESS", "Train and play on this Ray cluster.")]
Resume = Annotated[bool, typer.Option("--resume", help="Continue from the last checkpoint.")]

# For the commands that open stored policies.
Source = Annotated[str, typer.Argument(metavar="SOURCE", help=_SOURCE)]
SourceGame = Annotated[
    str | None, option("GAME", "Default: the id that a folder names. Needed for your own.")
]
Policy = Annotated[
    str | None, option("NAME", "Default: a run's latest, or else the stored mixture.")
]
Against = Annotated[
    str | None, option("NAME|PATH", "'random', a policy in the folder, or another source.")
]
Side = Annotated[str | None, option("NAME", "The one side that it plays, or agents as A,B.")]
Greedy = Annotated[bool, typer.Option("--greedy", help="Take the most likely action.")]
