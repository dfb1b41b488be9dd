"""The format of an adapter's saved state, and its migrations. docs/resuming.md has the keys."""

import re
from collections.abc import Mapping
from typing import Any

from zoo_bridge.core.errors import StorageError
from zoo_bridge.storage.documents import Format

# Version 1 used the names that private fields then had.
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


def versioned(**fields: object) -> dict[str, Any]:
    """A state with these fields."""
    return _STATE.document(fields)


def migrated(state: object) -> dict[str, Any]:
    """The fields of a state of any version, as this version has them."""
    if not isinstance(state, Mapping) or state.get("format") != _STATE.name:
        raise StorageError(f"This {type(state).__name__} is not a state from get_state().")
    return _STATE.parse(state, "The state")


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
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
        "layers": _layers(runner["settings"]),
        "seeding": runner["seeding"],
        "copies": _with_episode_keys(runner["copies"]),
        "output": {_OUTPUT_KEYS[key]: part for key, part in runner["report"].items()},
    }


def _with_episode_keys(tree: Any) -> Any:
    if not isinstance(tree, Mapping):
        return tree
    keys = _EPISODE_KEYS if tree.keys() == _EPISODE_KEYS.keys() else {}
    return {keys.get(key, key): _with_episode_keys(part) for key, part in tree.items()}


def _layers(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Version 1 nested each layer in the one around it."""
    inner = _layers(settings["env"]) if "env" in settings else []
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


def _from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 2 knew its game by name alone."""
    return fields | {"signature": None}


_STATE = Format("zoo_bridge.state", 3, dict, {1: _from_version_1, 2: _from_version_2})
