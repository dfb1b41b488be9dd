"""What it takes to read the runs, leagues and states of earlier releases."""

import contextlib
import csv
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo_bridge.core.errors import StorageError
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES, Migration, load_json
from zoo_bridge.storage.files import read_limited

# In a signature's `rules`, this ends the key of a hash that also covers the recipe's wrappers.
WITH_WRAPPERS = ", with its wrappers"
# A league that began with these defaults keeps them.
ORACLE_PPO_IN_VERSION_1 = {"n_steps": 16, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3}
# Up to version 2, a matchmaker's results were this attachment of the pool that the learner met.
EARLIER_MATCHMAKER = "matchmaker"


def _run_from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 lacks `episodes`, but its last scores tell how many they took."""
    if not fields["history"]:
        return fields
    scored = [one["scores"][0]["episodes"] for one in fields["history"] if one.get("scores")]
    return {"episodes": scored[-1] if scored else 0, **fields}


def _run_from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 2 has some settings outside `settings`, and its game's rules outside `game`."""
    fields = dict(fields)
    settings = {**fields["settings"], "steps": fields.pop("target")}
    settings |= {name: fields.pop(name) for name in ("episodes", "threads") if name in fields}
    settings["ppo"] = {**settings["ppo"], **(settings.pop("policy_kwargs", None) or {})}
    game = dict(fields["game"])
    if (program := fields.pop("program", None)) and game.get("signature"):
        version, _, digest = program.partition(" ")
        key = f"jax {version}{WITH_WRAPPERS if game.get('wrappers') else ''}"
        game["signature"] = {**game["signature"], "rules": {key: digest}}
    history: list[dict[str, Any]] = []
    for one in fields["history"]:
        # Version 1 gave a single episode an interval of no width.
        scores = one.get("scores") and [
            {**score, "low": None, "high": None} if score["episodes"] == 1 else score
            for score in one["scores"]
        ]
        at_an_end = not history or one["steps"] >= settings["steps"]
        history.append({**one, "scores": scores, "full_scores": scores if at_an_end else None})
    return {**fields, "game": game, "settings": settings, "history": history}


RUN: dict[int, Migration] = {1: _run_from_version_1, 2: _run_from_version_2}


def unlisted_files(folder: Path) -> list[str]:
    """The files that a run or a league must have written, by its record, where none lists them."""
    names: list[str] = []
    with contextlib.suppress(StorageError, AttributeError, LookupError, TypeError):
        if (folder / "league.json").exists():
            for index in range(1 if _read(folder / "league.json")["settings"]["shared"] else 2):
                names += _pool_files(folder, f"pool_{index}", ".*")
            return names
        run = _read(folder / "run.json")
        teams = len(run.get("teams") or ())
        for index in range(len(run["history"][0]["returns"]) if run["history"] else 0):
            names += [f"model_{index}.zip", f"statistics_{index}.safetensors"]
            names += _pool_files(folder, f"pool_{index}", r"random|latest|step_\d+")
        for index in range(teams + 1 if run["settings"].get("against") else 0):
            names += _pool_files(folder, f"against_{index}", ".*")
        names.append("curves/events.out.tfevents.*")
        header = read_limited(folder / "curves/progress.csv", MAX_DOCUMENT_BYTES).splitlines()[0]
        columns = next(csv.reader([header.decode(errors="replace")]))
        if all(re.match("(eval|game|rollout|time|train)/", name) for name in columns):
            names.append("curves/progress.csv")
    return names


def is_unlisted_report(path: Path) -> bool:
    """Whether it begins as a report's page or table did, before a list said which are ours."""
    marks = (b'<meta name="generator" content="zoo_bridge">', b'"folder","side","opposition"')
    if not path.is_file():
        return False
    with contextlib.suppress(OSError), path.open("rb") as file:
        start = file.read(1000)
        return any(mark in start for mark in marks)
    return False


def _pool_files(folder: Path, name: str, own_ids: str) -> list[str]:
    """None if the pool is lost, or if somebody has added a policy to it."""
    try:
        policies = _read(folder / name / "manifest.json")["policies"]
    except StorageError:
        return []
    if not all(re.fullmatch(own_ids, one["id"], re.DOTALL) for one in policies):
        return []
    checksums = [one["sha256"] for one in policies if re.fullmatch(r"\w+", one.get("sha256") or "")]
    weights = (f"weights/{checksum}.safetensors" for checksum in checksums)
    return [f"{name}/{file}" for file in ("manifest.json", ".lock", *weights)]


def _read(path: Path) -> Any:
    return load_json(read_limited(path, MAX_DOCUMENT_BYTES), str(path))


# A state of version 1 used the names that private fields then had.
_OUTPUT_KEYS = {"sight": "observed", "outcome": "feedback", "final": "final"}
_EPISODE_KEYS = {
    "copy": "copy",
    "turn": "rotation",
    "serials": "opponents",
    "memories": "hidden_states",
    "last": "timestep",
    "owed": "unpaid_rewards",
    "returns": "returns",
    "redealt": "skipped",
    "fault": "fault",
}


def _state_from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    runner, made_for = fields["runner"], fields["runner"]["made_for"]
    config = {
        "game": re.sub(r"^<LearnableSpaces(.*)>$", r"\1", made_for["the game"], flags=re.DOTALL),
        "time_limit": made_for["the time limit"],
        "limit_may_be_unmoved": True,
        "num_envs": made_for["num_envs"],
        "autoreset_mode": made_for["autoreset_mode"],
    }
    return {
        "adapter": fields["adapter"],
        "host": {name.lstrip("_"): value for name, value in fields["host"].items()},
        "config": config,
        "layers": _state_layers(runner["settings"]),
        "seeding": runner["seeding"],
        "copies": _with_episode_keys(runner["copies"]),
        "output": {_OUTPUT_KEYS[key]: part for key, part in runner["report"].items()},
    }


def _with_episode_keys(tree: Any) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    keys = _EPISODE_KEYS if tree.keys() == _EPISODE_KEYS.keys() else {}
    return {keys.get(key, key): _with_episode_keys(part) for key, part in tree.items()}


def _state_layers(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Version 1 nested each layer in the one around it."""
    inner = _state_layers(settings["env"]) if "env" in settings else []
    if isinstance(settings.get("seating"), Mapping):
        pools = [
            {
                serial: {key: one[key] for key in ("id", "uid", "group")}
                | {"file": None, "pickle": one["policy"]}
                for serial, one in pool.items()
            }
            for pool in settings["pools"]
        ]
        pins = {"pins": settings["pins"]["wishes"], "pin_table": settings["pins"]["table"]}
        return [{"opponents": {"seating": settings["seating"], "pools": pools, **pins}}, *inner]
    renamed = {"_start": "initial_moments", "_first_total": "initial_steps"}
    parameters = {name: arrays for name, arrays in settings.items() if name != "env"}
    return [{"parameters": {renamed.get(k, k): v for k, v in parameters.items()}}, *inner]


def _state_from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 2 knew its game by name alone."""
    return fields | {"signature": None}


STATE: dict[int, Migration] = {1: _state_from_version_1, 2: _state_from_version_2}

# Version 1 pickled every opponent. By the path of each of our classes: which kind of object it is,
# and the attributes from which that is built anew. A "record" is a dict of all its attributes.
PICKLED_POLICIES: dict[str, tuple[str, ...]] = {
    f"zoo_bridge.{path}": recipe
    for path, recipe in {
        "core.normalizer.Normalizer": ("normalizer", "mean", "variance", "clip", "epsilon"),
        "policies.lookup.LookupPolicy": (
            "lookup",
            "codes",
            "choices",
            "num_actions",
            "start",
            "parents",
        ),
        "policies.normalized._NormalizedNetwork": ("normalized", "policy", "normalizer"),
        "policies.normalized._Traced": ("normalized", "policy", "normalizer"),
        "policies.sb3.architecture.Actions": ("record",),
        "policies.sb3.architecture.Architecture": ("record",),
        "policies.sb3.architecture.Input": ("record",),
        "policies.sb3.architecture.Interface": ("record",),
        "policies.sb3.network.SB3Policy": ("sb3", "architecture", "weights"),
        "policies.simple.RandomPolicy": ("random",),
    }.items()
}
