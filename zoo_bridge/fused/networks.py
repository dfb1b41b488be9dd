"""An SB3 actor-critic policy in JAX, traced from the methods and batches that SB3 would use."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import Space
from jax import Array
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from torch import Tensor

from zoo_bridge.core import PyTree
from zoo_bridge.core.learnable import encode_observation, learnable_observation_space
from zoo_bridge.fused.policies import supplying
from zoo_bridge.policies.sb3.architecture import Actions, input_name, inputs_of
from zoo_bridge.policies.sb3.distributions import Categorical, Gaussian
from zoo_bridge.policies.sb3.graph import Graph, UntranslatableError
from zoo_bridge.policies.sb3.operations import Chance, LSTMState, Sequences
from zoo_bridge.policies.sb3.tracing import Recorder, explaining_failures, trace
from zoo_bridge.policies.sb3.translation import (
    DistributionStandIn,
    LSTMStandIn,
    in_jax,
    observation_inputs,
)
from zoo_bridge.policies.torch_state import as_array

Weights = Mapping[str, PyTree]
HiddenState = tuple[LSTMState, ...]  # the actor's and the critic's, or nothing


class Outputs(NamedTuple):
    """What the networks give for a batch."""

    actor: dict[str, Array]  # the parameters of the distribution
    values: Array
    hidden: HiddenState  # after the last step
    written: dict[str, Array]  # buffers that training has moved


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """The policy's `forward` or `evaluate_actions`, for batches of one size.

    Attributes:
        noise_shape: Of the random numbers that one action takes.
    """

    graph: Graph
    distribution: Categorical | Gaussian
    noise_shape: tuple[int, ...] = ()

    def __call__(
        self,
        weights: Weights,
        observation: PyTree,
        global_state: Array | None = None,
        sequences: Sequences | None = None,
        chance: Chance | None = None,
    ) -> Outputs:
        arrays = observation if isinstance(observation, Mapping) else {None: observation}
        inputs = {input_name(key): array for key, array in arrays.items()}
        inputs["global_state"] = global_state
        for which in range(2 if sequences else 0):
            first, keep, splice, spliced = sequences  # type: ignore[misc]
            own = Sequences(first[which], keep, splice, spliced and spliced[which])
            inputs[f"memory.{which}"] = own
        outputs, written = self.graph(weights, inputs, chance)
        hidden = tuple(
            (outputs.pop(f"hidden.{which}"), outputs.pop(f"cell.{which}"))
            for which in range(2 if "hidden.0" in outputs else 0)
        )
        values = outputs.pop("values").ravel()
        return Outputs(outputs, values, hidden, written)


_RUNNABLE: dict[Hashable, ActorCritic] = {}


class Batch(NamedTuple):
    """An example of what SB3 would pass to the policy.

    Attributes:
        sequences: How many an LSTM runs side by side.
        state_size: Of the global state and the agent's id, for a centralized critic.
    """

    observations: PyTree
    masked: bool
    sequences: int
    state_size: int

    @property
    def rows(self) -> int:
        return len(jax.tree.leaves(self.observations)[0])

    @property
    def form(self) -> "Batch":
        """Hashable, with shapes and dtypes for the arrays."""
        leaves = jax.tree.leaves_with_path(self.observations)
        return self._replace(observations=tuple((key, x.shape, x.dtype) for key, x in leaves))


def translate(policy: Any, batch: Batch, acting: bool) -> tuple[ActorCritic, dict[str, Tensor]]:
    """The policy as it acts or learns, and the tensors that it uses; else `UntranslatableError`."""
    actions = Actions.of(policy.action_space)
    distribution = in_jax(policy.action_dist, actions)
    function = functools.partial(_recorded, batch, actions, acting)
    graph, tensors = trace(policy, function, (acting, batch.form))
    if acting and graph.is_random:
        raise UntranslatableError("its network draws random numbers outside training")
    if acting and graph.writes:
        raise UntranslatableError(f"it changes {graph.writes[0][0]} outside training")
    network = ActorCritic(graph, distribution)
    key = network, batch.form, *(tensor.shape for tensor in tensors.values())
    if key not in _RUNNABLE:
        _RUNNABLE[key] = _tried(network, policy, tensors, batch)
    return _RUNNABLE[key], tensors


def _recorded(
    batch: Batch, actions: Actions, acting: bool, twin: Any, recorder: Recorder
) -> dict[str, Tensor]:
    stand_in = DistributionStandIn(twin.action_dist, recorder, actions)
    arguments = [observation_inputs(recorder, batch.observations)]
    states, options = None, {}
    if batch.state_size:
        states = recorder.input("global_state", torch.zeros(batch.rows, batch.state_size))
    if not acting:
        shape = (len(actions.choices or actions.low),) if actions.shape else ()
        arguments.append(recorder.input("actions", torch.zeros(batch.rows, *shape)))
    if batch.masked and not batch.sequences:
        legal = torch.ones(batch.rows, sum(actions.choices), dtype=torch.bool)
        options["action_masks"] = recorder.input("masks", legal)
    method = twin if acting else twin.evaluate_actions
    with supplying(twin, global_states=states):
        if batch.sequences:
            with LSTMStandIn(twin, recorder, batch.rows, batch.sequences) as lstm:
                results = method(*arguments, RNNStates(*lstm.states), lstm.starts)
        else:
            results = method(*arguments, **options)
    given = stand_in.given
    if acting:
        action, values, log_prob, *memory = results
        unchanged = stand_in.gave("sample", action) and stand_in.gave(
            "sample", given.get("log_prob")
        )
    else:
        (values, log_prob, entropy), memory = results, []
        evaluated = recorder.same_value(given.get("log_prob"), arguments[1])
        unchanged = evaluated and stand_in.gave("entropy", entropy)
    if options:
        unchanged &= recorder.same_value(given.get("apply_masking"), options["action_masks"])
    elif given.get("apply_masking") is not None:
        unchanged = False
    if not (unchanged and stand_in.gave("log_prob", log_prob)):
        name = "forward" if acting else "evaluate_actions"
        raise UntranslatableError(f"its `{name}` changes what its distribution takes or gives")
    outputs = {**stand_in.outputs, "values": values}
    for which, (hidden, cell) in enumerate(*memory or [()]):
        outputs |= {f"hidden.{which}": hidden, f"cell.{which}": cell}
    return outputs


def _tried(
    network: ActorCritic, policy: Any, tensors: dict[str, Tensor], batch: Batch
) -> ActorCritic:
    """Traces it in JAX, so that a setting which JAX lacks is found before a rollout is."""
    sequences = None
    if batch.sequences:
        shape = policy.lstm_actor.num_layers, batch.sequences, policy.lstm_actor.hidden_size
        keep = np.ones((batch.rows // batch.sequences, batch.sequences), np.float32)
        sequences = Sequences(((np.zeros(shape, np.float32),) * 2,) * 2, keep)
    states = jax.ShapeDtypeStruct((batch.rows, batch.state_size), np.float32)
    with explaining_failures():
        outputs = jax.eval_shape(
            lambda w, x, s, memory: network(w, x, s, memory, Chance(jax.random.key(0))).actor,
            *(weights_of(tensors), batch.observations, states, sequences),
        )
    if isinstance(network.distribution, Categorical):
        return dataclasses.replace(network, noise_shape=(len(network.distribution.choices),))
    shape = outputs["noise_std"].shape if "latent" in outputs else outputs["mean"].shape[1:]
    return dataclasses.replace(network, noise_shape=shape)


def weights_of(tensors: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    return {name: as_array(tensor, in_32_bits=True) for name, tensor in tensors.items()}


def critic_input(space: Space, global_states: PyTree) -> Array:
    """A batch of global states as flat rows of floats, prepared as SB3 prepares an observation."""
    count = len(jax.tree.leaves(global_states)[0])
    encoded, columns = encode_observation(space, global_states, (count,)), []
    for part in inputs_of(learnable_observation_space(space)):
        rows = part.taken_from(encoded).reshape(count, -1)
        if part.choices:
            codes = zip(rows.T, part.choices, strict=True)
            columns += [jax.nn.one_hot(*code, dtype=jnp.float32) for code in codes]
        else:
            columns.append(rows.astype(jnp.float32) / 255 if part.image else rows)
    return jnp.concatenate(columns, axis=1, dtype=jnp.float32)


def critic_input_size(space: Space) -> int:
    parts = inputs_of(learnable_observation_space(space))
    return sum(sum(part.choices) or math.prod(part.shape) for part in parts)


def with_agent_ids(states: Array, agent: Array, agents: int, xp: ModuleType = jnp) -> Array:
    """Global states `[N, D]` with one-hot agent ids appended, `[N, D + agents]`."""
    ids = agent[:, None] == np.arange(agents)
    return xp.concatenate([states, ids.astype(np.float32)], axis=1)
