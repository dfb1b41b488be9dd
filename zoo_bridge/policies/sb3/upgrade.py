"""SB3 actors as version 1 of the policy file stored them, in the form of version 2.

Version 1 described SB3's own layers by their number and kind, with the matrices transposed, and
only a custom extractor as a graph. Version 2 has one graph, and torch's names for the weights.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.sb3.architecture import (
    ACTIVATIONS,
    EXPLORATION_RATE,
    Architecture,
    Input,
    Interface,
    as_tuples,
)
from zoo_bridge.policies.sb3.graph import Call, Graph
from zoo_bridge.policies.sb3.operations import OPERATIONS

Arrays = Mapping[str, np.ndarray]

_NATURE_CNN_STRIDES = (4, 2, 1)
# By head: the module that owns the extractor, the hidden layers, and the last layer if it is apart.
_LAYERS = {"q_values": ("q_net.", "q_net.q_net", None), "td3": ("actor.", "actor.mu", None)}
_LAYERS_OF_SAC = "actor.", "actor.latent_pi", "actor.mu"
_LAYERS_OF_PPO = "", "mlp_extractor.policy_net", "action_net"


def upgraded_normalizer(interface: Mapping[str, Any], arrays: Arrays) -> Normalizer | None:
    """The statistics of a `VecNormalize`, which were rows of mean, remainder and deviation."""
    if not interface["normalized"]:
        return None
    rows = {
        part["key"]: arrays[f"statistics.{index}"]
        if part["key"] in interface["normalized"]
        else None
        for index, part in enumerate(interface["inputs"])
    }

    def column(number: int, power: int = 1) -> Any:
        parts = {key: None if one is None else one[number] ** power for key, one in rows.items()}
        return parts.get(None, parts)

    return Normalizer(column(0), column(2, 2), interface["clip_observation"], 0.0, column(1))


def upgraded_network(
    old: Mapping[str, Any], arrays: Arrays
) -> tuple[Architecture, dict[str, np.ndarray], Normalizer | None]:
    """The architecture, the weights and the statistics of an actor."""
    arrays = {name: np.asarray(array) for name, array in arrays.items()}
    graph, head = _Builder(arrays), old["head"]
    owner, hidden, last = _LAYERS.get(head, _LAYERS_OF_SAC if head == "sac" else _LAYERS_OF_PPO)
    interface = Interface.from_json(old["interface"])
    x = _features(graph, old, interface.inputs, f"{owner}features_extractor")
    outputs: dict[str, str] = {}
    memory: tuple[int, ...] = ()
    if layers := old["lstm_layers"]:
        x = graph.call("unrolled_lstm", x, "$memory.0", [*map(graph.lstm_layer, range(layers))])
        outputs = {"hidden.0": f"{x[:-1]}1", "cell.0": f"{x[:-1]}2"}
        memory = layers, len(arrays["lstm.0.recurrent"])
    for layer in range(old["hidden_layers"]):
        x = graph.linear(x, f"hidden.{layer}", f"{hidden}.{2 * layer}")
        if activation := ACTIVATIONS[old["activation"]]:
            x = graph.call(activation, x)
    values = graph.linear(x, "action", last or f"{hidden}.{2 * old['hidden_layers']}")
    outputs |= _outputs(graph, old, x, values)
    whole = Graph(tuple(graph.calls), tuple(outputs.items()))
    squash = bool(old["squash"])
    architecture = Architecture(interface, whole, memory, squash, squash, old["deterministic"])
    return architecture, graph.weights, upgraded_normalizer(old["interface"], arrays)


class _Builder:
    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays
        self.calls: list[Call] = []
        self.weights: dict[str, np.ndarray] = {}

    def call(self, name: str, *arguments: Any, **keywords: Any) -> str:
        self.calls.append((name, as_tuples(arguments), as_tuples([*keywords.items()])))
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
        entry, recurrent, bias = (
            self.arrays[f"lstm.{layer}.{name}"] for name in ("weight", "recurrent", "bias")
        )
        # The one bias was the sum of torch's two.
        arrays = {"weight_ih": entry.T, "weight_hh": recurrent.T}
        arrays |= {"bias_ih": bias, "bias_hh": np.zeros_like(bias)}
        return [self.weight(f"lstm_actor.{name}_l{layer}", one) for name, one in arrays.items()]


def _features(
    graph: _Builder, old: Mapping[str, Any], parts: Sequence[Input], extractor: str
) -> str:
    values = [_preprocessed(graph, part, old["scale_images"]) for part in parts]
    if old.get("extractor"):
        return _traced_extractor(graph, old["extractor"], parts, values)
    features = []
    for index, (part, x) in enumerate(zip(parts, values, strict=True)):
        if part.key in old["convolved"]:
            own = extractor if part.key is None else f"{extractor}.extractors.{part.key}"
            for layer, stride in enumerate(_NATURE_CNN_STRIDES):
                filters = graph.parameters(f"cnn.{index}.{layer}", f"{own}.cnn.{2 * layer}")
                x = graph.call("relu", graph.call("conv2d", x, *filters, stride))
            x = graph.call("reshape", x, [1, -1])
            x = graph.call("relu", graph.linear(x, f"cnn.{index}.linear", f"{own}.linear.0"))
        features.append(graph.call("reshape", x, [1, -1]))
    return graph.call("cat", features, 1)


def _preprocessed(graph: _Builder, part: Input, scale_images: bool) -> str:
    x = f"${part.name}"
    if part.choices:
        x = graph.call("reshape", x, [1, -1])
        codes = [
            graph.call("one_hot", graph.call("select", x, 1, index), size)
            for index, size in enumerate(part.choices)
        ]
        x = graph.call("cat", codes, 1)
    x = graph.call("astype", x, "float32")
    return graph.call("div", x, 255) if part.image and scale_images else x


def _outputs(graph: _Builder, old: Mapping[str, Any], latent: str, values: str) -> dict[str, str]:
    head, arrays = old["head"], graph.arrays
    if head == "q_values":
        graph.weight(EXPLORATION_RATE, arrays["epsilon"])
    if head == "bernoulli":
        values = graph.call("stack", [graph.call("mul", values, 0), values], -1)
    if head in ("categorical", "bernoulli", "q_values"):
        return {"logits": values}
    if head == "td3":
        return {"mean": values}
    if head == "gaussian":
        std = graph.call("exp", graph.weight("log_std", arrays["log_std"]))
    elif head == "sac":
        log_std = graph.linear(latent, "log_std", "actor.log_std")
        std = graph.call("exp", graph.call("clamp", log_std, -20.0, 2.0))
    elif head == "sde":
        shape = len(arrays["noise_variance"]), len(arrays["action.bias"])
        noise = graph.weight("constant.0", np.broadcast_to(arrays["noise_variance"], shape))
        variance = graph.call("matmul", graph.call("square", latent), noise)
        std = graph.call("sqrt", graph.call("add", variance, 1e-6))
    else:
        raise ValueError(f"it has the unknown head {head!r}")
    if limit := old["clip_mean"]:
        values = graph.call("clamp", values, -limit, limit)
    return {"mean": values, "std": std}


def _traced_extractor(
    graph: _Builder, old: Mapping[str, Any], parts: Sequence[Input], values: list[str]
) -> str:
    """Its calls were those of torch's Python functions, and its values were numbered in one row."""

    def renamed(argument: Any) -> Any:
        if isinstance(argument, str) and argument.startswith("@"):
            return graph.weight(argument[1:], graph.arrays[argument[1:]])
        is_value = isinstance(argument, str) and argument.startswith("%")
        return values[int(argument[1:])] if is_value else argument

    for name, *given in old["calls"]:
        arguments, keywords = jax.tree.map(renamed, given)
        name, arguments, keywords = _as_in_aten(name, list(arguments), dict(keywords))
        first, count = graph.call(name, *arguments, **keywords), 1
        if name in ("split", "chunk"):
            inputs = {part.name: np.zeros((1, *part.shape), np.int32) for part in parts}
            so_far = Graph(tuple(graph.calls[:-1]), (("whole", arguments[0]),))
            whole = jax.eval_shape(so_far, graph.weights, inputs)[0]["whole"]
            split = functools.partial(OPERATIONS[name], **keywords)
            count = len(jax.eval_shape(lambda x: split(x, *arguments[1:]), whole))  # noqa: B023
        values += [f"{first[:-1]}{place}" for place in range(count)]
    return renamed(old["outputs"][0])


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
