"""A command's settings as a YAML file: the one that a user gives, and the one that a run writes."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field
from ruamel.yaml import YAML, AliasEvent, ScalarNode, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.representer import SafeRepresenter

from zoo_bridge.core.errors import InvalidArgumentError, StorageError
from zoo_bridge.experiments.folder import ExperimentFolder
from zoo_bridge.experiments.run import Run
from zoo_bridge.experiments.settings import (
    MAX_LEAGUE_POLICIES,
    MAX_SEEDS,
    LearnerSettings,
    PPOArguments,
    Settings,
    flat_ppo,
    real,
    whole,
)
from zoo_bridge.pools import GameRecipe
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.storage.files import read_limited
from zoo_bridge.suites.registry import names_code, unsafe_options
from zoo_bridge.wrappers.records import wrapper_call

CONFIG_FILE = "config.yaml"
_MAX_BYTES = 2**18
_MAX_ALIASES = 24  # each can multiply what the file stands for
# YAML 1.2 takes these for text, and a game would take the text "no" for true.
_WORDS = {"yes": True, "on": True, "no": False, "off": False}


class Config(LearnerSettings):
    """What both commands take beside their settings. The names are those of the flags."""

    game: str = ""
    set: dict[str, Any] = Field(default_factory=dict)
    wrappers: list[Any] = Field(default_factory=list)
    out: Annotated[str, Field(min_length=1)] | None = None
    ray: str | None = None
    per_side: bool = False
    resume: bool = False
    overwrite: bool = False
    as_json: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        """Those that were given, and that are not the command's own."""
        own = Config.model_fields.keys() - LearnerSettings.model_fields.keys()
        return {name: value for name, value in self.given.items() if name not in own}

    def game_and_options(self) -> tuple[object, dict[str, Any]]:
        """As `train` takes them."""
        if not self.wrappers:
            return self.game, self.set
        for wrapper in self.wrappers:
            wrapper_call(wrapper, "The config")
        return GameRecipe.for_game(self.game, self.set).wrapped(self.wrappers), {}


class TrainConfig(Config, Settings):
    seeds: Annotated[int, whole(1, MAX_SEEDS)] | None = None
    other_game: bool = False


class LeagueConfig(Config):
    """The fields of a learner are those of its SB3 oracle."""

    iterations: Annotated[int, whole(0, MAX_LEAGUE_POLICIES - 1)] = 10
    oracle: str | None = None
    timesteps: Annotated[int, whole(1, 2**62)] = 100_000
    solver: str | None = None
    episodes: Annotated[int, whole(1, MAX_EPISODES)] | None = None
    shared: bool = False
    target: Annotated[float, real(0)] | None = None
    seed: Annotated[int, whole(0)] = 0


C = TypeVar("C", bound=Config)


def merged_config(model: type[C], path: Path | None, flags: Mapping[str, Any]) -> C:
    """The config in a file, if there is one, with the flags that were given in place of its values.

    Raises:
        InvalidArgumentError: A key or a value is wrong, or the game is not given.
        StorageError: The file cannot be read as YAML.
    """
    stored = {} if path is None else model.of(_read(path.expanduser()), str(path)).given
    values = {**stored, **{name: value for name, value in flags.items() if value is not None}}
    values["set"] = {**stored.get("set", {}), **flags["set"]}
    values["ppo"] = {**stored.get("ppo", {}), **flat_ppo(flags["ppo"])}
    if (per_side := values.pop("per_side", None)) is not None:
        values.setdefault("shared", not per_side)
    for chosen, other in [("resume", "overwrite"), ("overwrite", "resume")]:
        if flags.get(chosen):
            values[other] = flags.get(other)
    config = model.of(values, "The command line")
    if not config.game:
        raise InvalidArgumentError("Give the GAME, such as pgx/tic_tac_toe.")
    if flags["game"] is None:
        unsafe = [one for one in unsafe_options(config.game, config.set) if one not in flags["set"]]
        if names_code(config.game) or unsafe:
            options = f" with the options {unsafe}" if unsafe else ""
            raise InvalidArgumentError(
                f"{path} is for {config.game}{options}, which can run code, and a file alone never "
                "makes the command do that. If you trust the file, give that game as GAME."
            )
    return config


def write_run_config(folder: ExperimentFolder, runs: Sequence[Run]) -> None:
    """Write the config that repeats the one run in a folder, or its seeds."""
    first, seeds = runs[0], [run.settings.seed for run in runs]
    settings = first.settings.model_dump()
    if first.folder != folder.folder:
        settings["seeds"] = max(seeds) - min(seeds) + 1
    if first.settings.against is not None:
        del settings["matchmaker"]
        settings["other_game"] = True if first.notes else None
    write_config(folder, "train", first.recipe, settings)


def write_config(
    folder: ExperimentFolder, command: str, recipe: GameRecipe, settings: Mapping[str, Any]
) -> None:
    """Write the file that gives a command these settings again."""
    values = {"game": recipe.id, "set": recipe.options, "wrappers": recipe.added_wrappers}
    game = " GAME" if recipe.missing else ""
    lines = [f"# To repeat this: zoo-bridge {command}{game} --config {CONFIG_FILE} --out FOLDER\n"]
    if recipe.missing and not names_code(recipe.id):
        lines.append("# The game was built in Python. As GAME, name a function that builds it.\n")
        del values["game"], values["set"]
    values |= settings
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.Representer = _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda value: True
    yaml.default_flow_style = False
    yaml.dump({name: one for name, one in values.items() if one not in (None, {}, [])}, text)
    # A user's own file of that name stays where it is, since their next command may read it.
    name = "config.used.yaml" if folder.foreign([CONFIG_FILE]) else CONFIG_FILE
    folder.write(name, "".join([*lines, text.getvalue()]).encode())


class _Representer(SafeRepresenter):
    def represent_word(self, text: str) -> ScalarNode:
        style = "'" if text == "None" or text.lower() in _WORDS else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Representer.add_representer(str, _Representer.represent_word)


class _Constructor(SafeConstructor):
    def construct_word(self, node: ScalarNode) -> object:
        if node.style:  # in quotes
            return node.value
        return None if node.value == "None" else _WORDS.get(node.value.lower(), node.value)


for _tag in ("str", "timestamp"):  # a folder may be named by its date
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_tag}", _Constructor.construct_word)


def _read(path: Path) -> dict[str, Any]:
    """The file's values, by the names of the fields."""
    document = _parsed(read_limited(path, _MAX_BYTES), path)
    if not isinstance(document, dict):
        raise StorageError(f"{path} must hold lines such as `steps: 1e6`, not {document!r:.80}.")
    values = {str(key).lstrip("-").replace("-", "_"): value for key, value in document.items()}
    if len(values) < len(document):
        raise InvalidArgumentError(f"{path} has a key twice, in two spellings. Remove one.")
    if misplaced := [name for name in values if name in PPOArguments.model_fields]:
        raise InvalidArgumentError(f"{path}: {misplaced[0]} belongs under `ppo:`, indented.")
    return {"as_json" if name == "json" else name: value for name, value in values.items()}


def _parsed(data: bytes, path: Path) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        events = YAML(typ="safe", pure=True).parse(data)
        if sum(isinstance(event, AliasEvent) for event in events) > _MAX_ALIASES:
            raise StorageError(f"{path} has over {_MAX_ALIASES} aliases. Write their values out.")
        document = yaml.load(data)
    except MarkedYAMLError as error:
        line = (error.problem_mark or error.context_mark).line + 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise StorageError(f"{path}, line {line}, is not YAML: {error.problem}.{hint}") from error
    except YAMLError as error:
        raise StorageError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from error
    except (RecursionError, TypeError, ValueError) as error:
        if isinstance(error, StorageError):
            raise
        raise StorageError(f"{path} cannot be read as YAML: {error!r:.200}.") from error
    return {} if document is None else document
