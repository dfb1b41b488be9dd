"""All that reads what earlier releases stored: it turns their data into today's."""

import contextlib
import csv
import functools
import json
import pickle
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import StorageError
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.storage import pickles
from zoo_bridge.storage.arrays import (
    Arrays,
    Description,
    describe_normalizer,
    encode_arrays,
    under_prefix,
    with_prefix,
)
from zoo_bridge.storage.documents import MAX_DOCUMENT_BYTES, Migration, load_json
from zoo_bridge.storage.files import read_limited
from zoo_bridge.storage.pytrees import leaves_by_path

# In a signature's `rules`, this ends the key of a hash that also covers the recipe's wrappers.
_WITH_WRAPPERS = ", with its wrappers"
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
        key = f"jax {version}{_WITH_WRAPPERS if game.get('wrappers') else ''}"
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


def rules_with_wrappers(stored: Any, found: Any) -> str | None:
    """The hash of a game in its wrappers, if a run of version 2 has one for this `Signature`."""
    key = f"jax {jax.__version__}"
    comparable = stored and found and key in found.rules
    return stored.rules.get(key + _WITH_WRAPPERS) if comparable else None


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
                | {"file": _policy_file(one["policy"]), "pickle": one["policy"]}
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


def time_limit(config: Mapping[str, Any], built: int | None, restored: int | None) -> int | None:
    """That of a saved state. Version 1 stored the one from before `set_params`."""
    unmoved = config.get("limit_may_be_unmoved") and config["time_limit"] == built
    return restored if unmoved else config["time_limit"]


def parameters(saved: Any, tree: PyTree) -> Mapping[str, np.ndarray]:
    """A layer's saved arrays by their paths in `tree`. Up to version 2 they were a list."""
    if not isinstance(saved, list):
        return saved
    paths = list(leaves_by_path(tree))
    names = paths if len(saved) == len(paths) else map(str, range(len(saved)))
    return dict(zip(names, saved, strict=True))


# The modules that a state's pickles may name, with where their classes are now.
MOVED = {"zoo_bridge.policies.malib": "zoo_bridge.policies.host"}


class Unpickler(pickle.Unpickler):
    """For the pickles in a state that the user trusts, which may hold our earlier classes."""

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED.get(module, module), name)

    def load(self) -> Any:
        loaded = super().load()
        objects: Any = self.memo.copy()
        for part in objects.values():
            if type(part).__name__ == "HostedSB3Policy" and hasattr(part, "statistics"):
                interface = {**vars(part.interface), "inputs": map(vars, part.interface.inputs)}
                part.normalizer = _normalizer(interface, vars(part).pop("statistics"))
        return loaded


def _policy_file(pickled: bytes) -> bytes | None:
    """Version 1 pickled every opponent. One that needs no code becomes a policy file."""
    arrays: Arrays = {}
    classes = (
        *("policies.simple.RandomPolicy", "policies.lookup.LookupPolicy"),
        *("policies.normalized._NormalizedNetwork", "policies.normalized._Traced"),
        *("core.normalizer.Normalizer", "policies.sb3.network.SB3Policy"),
        *(
            f"policies.sb3.architecture.{name}"
            for name in ("Actions", "Architecture", "Input", "Interface")
        ),
    )
    builders = {f"zoo_bridge.{path}": functools.partial(_described, arrays) for path in classes}
    try:
        fields = {"policy": pickles.load_inert(pickled, builders), "keys": {}, "bits": {}}
        text = json.dumps({"format": "zoo_bridge policy", "version": 1, **fields})
        return encode_arrays(arrays, {"zoo_bridge": text})
    except Exception:  # it holds the user's code, or is None
        return None


def _described(arrays: Arrays, node: pickles.Pickled, build: Callable[[Any], Any]) -> Description:
    def fields(*names: str) -> dict[str, Any]:
        return {name: build(node.state[name]) for name in names}

    match node.path.rpartition(".")[2]:
        case "RandomPolicy":
            return {"kind": "random"}
        case "LookupPolicy":
            arrays |= with_prefix("table.", fields("codes", "choices", "parents"))
            return {"kind": "lookup", **fields("num_actions", "start")}
        case "_NormalizedNetwork" | "_Traced":
            return {"kind": "normalized", **build(node.state["normalizer"]), **fields("policy")}
        case "Normalizer":
            moments = fields("mean", "variance", "clip", "epsilon")
            return describe_normalizer(Normalizer(**moments), arrays)
        case "SB3Policy":
            arrays |= with_prefix("actor.", build(node.state["weights"]))
            return {"kind": "sb3", **fields("architecture")}
    return build(node.state)


# Version 1 of the policy file described SB3's own layers by their number and kind, with the
# matrices transposed, and only a custom extractor as a graph. Version 2 has one graph, and torch's
# names for the weights.

_NATURE_CNN_STRIDES = (4, 2, 1)
# By head: the module that owns the extractor, the hidden layers, and the last layer if it is apart.
_LAYERS = {
    "q_values": ("q_net.", "q_net.q_net", None),
    "td3": ("actor.", "actor.mu", None),
    "sac": ("actor.", "actor.latent_pi", "actor.mu"),
}
_LAYERS_OF_PPO = "", "mlp_extractor.policy_net", "action_net"
# Takes the description of a graph, and gives the function of its weights and its inputs.
GraphReader = Callable[[Description], Callable[..., PyTree]]


def policy(old: Description, arrays: Arrays, read_graph: GraphReader) -> Description:
    """The description of a stored policy as it is today. Its `arrays` are changed to fit."""
    if old["kind"] == "normalized":
        return {**old, "policy": policy(old["policy"], arrays, read_graph)}
    if old["kind"] not in ("sb3", "hosted_sb3") or "inputs" in old:
        return old
    actor = under_prefix("actor.", arrays)
    normalizer = _normalizer(old.get("architecture", old)["interface"], actor)
    new = {
        **old,
        "inputs": {},
        "normalizer": normalizer and describe_normalizer(normalizer, arrays),
    }
    if old["kind"] == "sb3":
        graph = _ActorGraph(old["architecture"], actor, read_graph)
        new["architecture"] = graph.architecture()
        for name in actor:
            del arrays[f"actor.{name}"]
        arrays |= with_prefix("actor.", graph.weights)
    return new


def _normalizer(interface: Mapping[str, Any], arrays: Arrays) -> Normalizer | None:
    """The statistics of a `VecNormalize`, which were rows of mean, remainder and deviation."""
    if not interface["normalized"]:
        return None
    moments = {}
    for index, part in enumerate(interface["inputs"]):
        moments[part["key"]] = None, None, None
        if part["key"] in interface["normalized"]:
            mean, remainder, deviation = arrays[f"statistics.{index}"]
            moments[part["key"]] = mean, deviation**2, remainder
    columns = (
        dict(zip(moments, column, strict=True)) for column in zip(*moments.values(), strict=True)
    )
    mean, variance, remainder = (column.get(None, column) for column in columns)
    return Normalizer(mean, variance, interface["clip_observation"], 0.0, remainder)


class _ActorGraph:
    """Writes an actor of version 1 as calls, and collects the weights that they name."""

    def __init__(self, old: Description, arrays: Arrays, read_graph: GraphReader) -> None:
        self.old, self.arrays, self.read_graph = old, arrays, read_graph
        self.inputs = {
            "observation" if part["key"] is None else f"observation.{part['key']}": part
            for part in old["interface"]["inputs"]
        }
        self.calls: list[Any] = []
        self.weights: Arrays = {}

    def architecture(self) -> Description:
        old, outputs, memory = self.old, {}, []
        owner, hidden, last = _LAYERS.get(old["head"], _LAYERS_OF_PPO)
        x = self.features(f"{owner}features_extractor")
        if layers := old["lstm_layers"]:
            x = self.call("unrolled_lstm", x, "$memory.0", [*map(self.lstm_layer, range(layers))])
            outputs = {"hidden.0": f"{x[:-1]}1", "cell.0": f"{x[:-1]}2"}
            memory = [layers, len(self.arrays["lstm.0.recurrent"])]
        for layer in range(old["hidden_layers"]):
            x = self.linear(x, f"hidden.{layer}", f"{hidden}.{2 * layer}")
            if old["activation"] != "Identity":
                x = self.call(old["activation"].replace("Leaky", "leaky_").lower(), x)
        values = self.linear(x, "action", last or f"{hidden}.{2 * old['hidden_layers']}")
        outputs |= self.distribution(x, values)
        return {
            "interface": old["interface"],
            "graph": {"calls": self.calls, "outputs": [*outputs.items()]},
            "memory": memory,
            "squash": bool(old["squash"]),
            "rescale": bool(old["squash"]),
            "deterministic": old["deterministic"],
        }

    def call(self, name: str, *arguments: Any, **keywords: Any) -> str:
        self.calls.append([name, arguments, [*keywords.items()]])
        return f"%{len(self.calls) - 1}.0"

    def weight(self, name: str, array: np.ndarray) -> str:
        self.weights[name] = array
        return f"@{name}"

    def parameters(self, old: str, new: str) -> tuple[str, str]:
        weight, bias = self.arrays[f"{old}.weight"], self.arrays[f"{old}.bias"]
        weight = weight.T if weight.ndim == 2 else weight
        return self.weight(f"{new}.weight", weight), self.weight(f"{new}.bias", bias)

    def linear(self, x: str, old: str, new: str) -> str:
        return self.call("linear", x, *self.parameters(old, new))

    def lstm_layer(self, layer: int) -> list[str]:
        old = under_prefix(f"lstm.{layer}.", self.arrays)
        new = {"weight_ih": old["weight"].T, "weight_hh": old["recurrent"].T}
        new |= {"bias_ih": old["bias"], "bias_hh": np.zeros_like(old["bias"])}  # it had their sum
        return [self.weight(f"lstm_actor.{name}_l{layer}", one) for name, one in new.items()]

    def features(self, extractor: str) -> str:
        values = [self.preprocessed(f"${name}", part) for name, part in self.inputs.items()]
        if self.old.get("extractor"):
            return self.traced_extractor(values)
        features = []
        for index, (part, x) in enumerate(zip(self.inputs.values(), values, strict=True)):
            if (key := part["key"]) in self.old["convolved"]:
                own = extractor if key is None else f"{extractor}.extractors.{key}"
                for layer, stride in enumerate(_NATURE_CNN_STRIDES):
                    filters = self.parameters(f"cnn.{index}.{layer}", f"{own}.cnn.{2 * layer}")
                    x = self.call("relu", self.call("conv2d", x, *filters, stride))
                x = self.call("reshape", x, [1, -1])
                x = self.call("relu", self.linear(x, f"cnn.{index}.linear", f"{own}.linear.0"))
            features.append(self.call("reshape", x, [1, -1]))
        return self.call("cat", features, 1)

    def preprocessed(self, x: str, part: Description) -> str:
        if part["choices"]:
            x = self.call("reshape", x, [1, -1])
            codes = [
                self.call("one_hot", self.call("select", x, 1, index), size)
                for index, size in enumerate(part["choices"])
            ]
            x = self.call("cat", codes, 1)
        x = self.call("astype", x, "float32")
        return self.call("div", x, 255) if part["image"] and self.old["scale_images"] else x

    def distribution(self, latent: str, values: str) -> dict[str, str]:
        arrays = self.arrays
        match self.old["head"]:
            case "categorical":
                return {"logits": values}
            case "q_values":
                self.weight("exploration rate", arrays["epsilon"])
                return {"logits": values}
            case "bernoulli":
                return {"logits": self.call("stack", [self.call("mul", values, 0), values], -1)}
            case "td3":
                return {"mean": values}
            case "gaussian":
                std = self.call("exp", self.weight("log_std", arrays["log_std"]))
            case "sac":
                log_std = self.linear(latent, "log_std", "actor.log_std")
                std = self.call("exp", self.call("clamp", log_std, -20.0, 2.0))
            case "sde":
                shape = len(arrays["noise_variance"]), len(arrays["action.bias"])
                noise = self.weight("constant.0", np.broadcast_to(arrays["noise_variance"], shape))
                variance = self.call("matmul", self.call("square", latent), noise)
                std = self.call("sqrt", self.call("add", variance, 1e-6))
            case head:
                raise ValueError(f"it has the unknown head {head!r}")
        if limit := self.old["clip_mean"]:
            values = self.call("clamp", values, -limit, limit)
        return {"mean": values, "std": std}

    def traced_extractor(self, values: list[str]) -> str:
        """Its calls were torch's Python functions, and all their results were numbered in a row."""

        def renamed(argument: Any) -> Any:
            if isinstance(argument, str) and argument.startswith("@"):
                return self.weight(argument[1:], self.arrays[argument[1:]])
            is_value = isinstance(argument, str) and argument.startswith("%")
            return values[int(argument[1:])] if is_value else argument

        for name, *given in self.old["extractor"]["calls"]:
            arguments, keywords = jax.tree.map(renamed, given)
            name, arguments, keywords = _as_in_aten(name, list(arguments), dict(keywords))
            first, count = self.call(name, *arguments, **keywords), 1
            if name in ("split", "chunk"):  # only running the graph tells into how many parts
                blank = {
                    key: np.zeros((1, *part["shape"]), np.int32)
                    for key, part in self.inputs.items()
                }
                graph = self.read_graph({"calls": self.calls, "outputs": [["parts", first[:-2]]]})
                count = len(jax.eval_shape(graph, self.weights, blank)[0]["parts"])
            values += [f"{first[:-1]}{place}" for place in range(count)]
        return renamed(self.old["extractor"]["outputs"][0])


def _as_in_aten(
    name: str, arguments: list[Any], keywords: dict[str, Any]
) -> tuple[str, list[Any], dict[str, Any]]:
    keywords.pop("return_indices", None)
    if name in ("batch_norm", "instance_norm"):
        usual = dict.fromkeys(("input", "running_mean", "running_var", "weight", "bias"))
        usual |= {"training": False, "momentum": 0.1, "eps": 1e-5}
        found = usual | dict(zip(usual, arguments, strict=False)) | keywords
        order = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum"
        return name, [found[key] for key in (*order, "eps")], {}
    if name in ("embedding", "rdiv"):
        return name.removeprefix("r"), [arguments[1], arguments[0], *arguments[2:]], keywords
    if name == "permute":
        return name, [arguments[0], np.ravel(arguments[1:] or keywords["dims"]).tolist()], {}
    if name in ("transpose", "flip"):
        return name, [*arguments, *keywords.values()], {}
    return {"concat": "cat", "clip": "clamp"}.get(name, name), arguments, keywords
