"""What it takes to read the runs and leagues of earlier releases."""

import contextlib
import csv
import re
from pathlib import Path
from typing import Any

from zoo_bridge.core.errors import StorageError
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES, Migration, load_json
from zoo_bridge.storage.files import read_limited

# In a signature's `rules`, this ends the key of a hash that also covers the recipe's wrappers.
WITH_WRAPPERS = ", with its wrappers"
# A league that began with these defaults keeps them.
ORACLE_PPO_IN_VERSION_1 = {"n_steps": 16, "batch_size": 512, "n_epochs": 4, "learning_rate": 3e-3}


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
    history = []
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
