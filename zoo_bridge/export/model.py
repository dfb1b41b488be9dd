"""Builds the ONNX model of a decision, and checks in onnxruntime that it decides the same."""

import json

import jax
import numpy as np
import onnx
import onnxruntime
from gymnasium import Space

from zoo_bridge._compat import QUICK_COMPILE, known_options
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.spaces import bounds, device_dtype, space_leaves
from zoo_bridge.export.decision import AGENT, HIDDEN, MASK, NEXT_HIDDEN, Decision, Port, cut
from zoo_bridge.export.lowering import Graph, Tensor, lower

_ROWS, _STEPS = 8, 3  # of the check, for each agent
# Looser than rounding on real observations, since random ones can drive a network far out.
_TOLERANCE = 1e-3
_REACH = 10  # of the check's observations, where their space has wider bounds


def build_model(decision: Decision) -> onnx.ModelProto:
    """The model, with only those of `AGENT` and the hidden state that its actions depend on."""
    graph, names = Graph(), [agent.name for agent in decision.agents]
    given = {
        name: graph.add_input(name, _declared_shape(port), port.dtype)
        for name, port in decision.inputs.items()
    }
    agent = _agent_index(graph, decision, given)
    inputs = {AGENT: Tensor(agent, (), np.dtype(np.int32))}
    for name, port in decision.inputs.items():
        dtype = (
            np.dtype(np.int32)
            if port.dtype == np.int64
            else jax.dtypes.canonicalize_dtype(port.dtype)
        )
        inputs[name] = Tensor(_widened(graph, given[name], port), port.widest, dtype)
    outputs = lower(graph, decision, inputs)
    for name, port in decision.outputs.items():
        if name != NEXT_HIDDEN or graph.needs(HIDDEN):  # which comes last
            own = _narrowed(graph, graph.batched(outputs[name]).name, port, agent)
            graph.add_output(name, own, _declared_shape(port), port.dtype)
    indices = {name: decision.game.agents.index(name) for name in names}
    metadata = {"game": decision.game.name, "agents": json.dumps(indices)}
    return graph.model([AGENT, HIDDEN], metadata)


def _declared_shape(port: Port) -> list[int | None]:
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*port.shapes, strict=True)]


def _agent_index(graph: Graph, decision: Decision, given: dict[str, str]) -> str:
    """The place of each row's agent among the file's. The runtime fails on any other agent."""
    names, count = [agent.name for agent in decision.agents], len(decision.agents)
    every = [names.index(name) if name in names else count for name in decision.game.agents]
    agent = graph.add_input(AGENT, (), np.int64)
    # A negative index would count from the end.
    agent = graph.node("Where", graph.node("Less", agent, 0), len(every), agent)
    index = graph.node("Gather", np.arange(count), graph.node("Gather", every, agent))
    for name, port in decision.inputs.items():
        if len(set(port.shapes)) > 1:  # it fails on the shape of another agent too
            shape = graph.node("Shape", given[name], start=1)
            gaps = graph.node(
                "Abs", graph.node("Sub", graph.node("Gather", port.shapes, index), shape)
            )
            none = graph.node("Gather", [0], graph.node("ReduceSum", gaps, [1], keepdims=0))
            index = graph.node("Add", index, none)
    return index


def _widened(graph: Graph, name: str, port: Port) -> str:
    if len(set(port.shapes)) == 1:
        return name
    missing = graph.node("Sub", port.widest, graph.node("Shape", name, start=1))
    return graph.node(
        "Pad", name, graph.node("Concat", [0] * (len(port.widest) + 2), missing, axis=0)
    )


def _narrowed(graph: Graph, name: str, port: Port, agent: str) -> str:
    """An output in the shape of the batch's widest agent."""
    if len(set(port.shapes)) == 1:
        return name
    ends = graph.node("ReduceMax", graph.node("Gather", port.shapes, agent), [0], keepdims=0)
    axes = np.arange(len(port.widest)) + 1
    return graph.node("Slice", name, 0 * axes, ends, axes)


def check_model(data: bytes, decision: Decision) -> None:
    """Refuse a model that differs from `decision` on random observations and action masks."""
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 4  # its errors are raised as well
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(data, settings, providers=["CPUExecutionProvider"])
    takes, gives = (
        [one.name for one in ports] for ports in (session.get_inputs(), session.get_outputs())
    )
    decide = jax.jit(jax.vmap(decision), compiler_options=known_options(QUICK_COMPILE))
    random = np.random.default_rng(0)
    for index, agent in enumerate(decision.agents):
        hidden = np.zeros((_ROWS, *decision.inputs[HIDDEN].widest), np.float32)
        for _ in range(_STEPS):
            own = _random_inputs(decision, index, random) | {HIDDEN: hidden}
            wide = {name: _padded_rows(own[name], port) for name, port in decision.inputs.items()}
            with jax.default_matmul_precision("highest"):
                expected = jax.device_get(decide(wide | {AGENT: np.full(_ROWS, index, np.int32)}))
            own[AGENT] = np.full(_ROWS, decision.game.agents.index(agent.name), np.int64)
            results = session.run(gives, {name: own[name] for name in takes})
            for name, result in zip(gives, results, strict=True):
                wanted = cut(expected[name], (_ROWS, *decision.outputs[name].shapes[index]))
                close = np.isclose(result, wanted, _TOLERANCE, _TOLERANCE, equal_nan=True)
                # Rounding may decide a near tie between two actions the other way.
                if np.count_nonzero(~close.reshape(_ROWS, -1).all(axis=1)) > 1:
                    raise UnsupportedError(f"onnxruntime gives another {name} than the policy does")
            hidden = expected[NEXT_HIDDEN]


def _random_inputs(
    decision: Decision, index: int, random: np.random.Generator
) -> dict[str, np.ndarray]:
    leaves = space_leaves(decision.game.observation_space(decision.agents[index].name))
    inputs = {
        name: _random_rows(leaf, random)
        for name, (_, leaf) in zip(decision.inputs, leaves, strict=False)
    }
    if MASK in decision.inputs:
        inputs[MASK] = random.random((_ROWS, *decision.inputs[MASK].shapes[index])) < 0.8
    return inputs


def _random_rows(space: Space, random: np.random.Generator) -> np.ndarray:
    low, high = (side.astype(float) for side in bounds(space))
    reach = _REACH if device_dtype(space).kind == "f" else 255
    low, high = np.clip(-reach, low, high), np.clip(reach, low, high)
    values = random.uniform(low, high, (_ROWS, *low.shape))
    return (values if device_dtype(space).kind == "f" else values.round()).astype(space.dtype)


def _padded_rows(rows: np.ndarray, port: Port) -> np.ndarray:
    wide = np.pad(
        rows, [(0, to - size) for size, to in zip(rows.shape, (_ROWS, *port.widest), strict=True)]
    )
    return wide.astype(np.int32) if port.dtype == np.int64 else wide
