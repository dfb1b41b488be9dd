"""From a live SB3 policy to an `SB3Policy`: traced, and then compared with torch itself.

A graph ends at the distribution's parameters, and JAX draws and evaluates the actions itself. That
is right only if the policy hands on what the distribution gives it, unchanged. So while a copy is
traced, a stand-in for its distribution gives out markers, which must turn up in the results.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as plain
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zoo_bridge._compat import QUICK_COMPILE, known_options
from zoo_bridge.core import PyTree
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.core.spaces import bounds
from zoo_bridge.policies.sb3 import distributions
from zoo_bridge.policies.sb3.architecture import (
    EXPLORATION_RATE,
    Actions,
    Architecture,
    Interface,
    input_name,
)
from zoo_bridge.policies.sb3.distributions import Categorical, Gaussian
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.hosted import predict, torch_logits
from zoo_bridge.policies.sb3.network import SB3Policy, run_network
from zoo_bridge.policies.sb3.tracing import Recorder, explaining_failures, is_stock, trace
from zoo_bridge.policies.sb3.training import is_from_a_library
from zoo_bridge.policies.torch_state import as_array, copy_modules

_TRIED_ROWS = 8
# A range wider than this stands for "unbounded", and a value from it would overflow a network.
_WIDEST_RANGE = 1e4
_CHECKED: set[Architecture] = set()
_DISCRETE = (
    *(plain.CategoricalDistribution, plain.MultiCategoricalDistribution),
    *(plain.BernoulliDistribution, maskable.MaskableCategoricalDistribution),
    *(maskable.MaskableMultiCategoricalDistribution, maskable.MaskableBernoulliDistribution),
)


def translate(
    policy: Any, exploration_rate: float, normalizer: Normalizer | None, deterministic: bool
) -> SB3Policy:
    """A frozen copy in JAX that acts as `policy.predict` does; else `UntranslatableError`."""
    interface, distribution = Interface.of(policy), _distribution_of(policy)
    interface.require_statistics(normalizer)
    for name in ("predict", "obs_to_tensor", "unscale_action"):
        if not is_from_a_library(getattr(policy, name)):
            raise UntranslatableError(f"it has a `{name}` of its own")
    ours = None if distribution is None else in_jax(distribution, interface.actions)
    examples = _examples(policy.observation_space, normalizer, 1)
    try:
        graph, tensors = trace(policy, functools.partial(_acting, interface, examples), "acting")
    except UntranslatableError as reason:
        if reason.__cause__ is None:
            raise
        # A network may take less than its space allows, such as ids in an unbounded Box.
        examples = _examples(policy.observation_space, normalizer, 0)
        graph, tensors = trace(policy, functools.partial(_acting, interface, examples), "acting")
    if graph.is_random:
        raise UntranslatableError("its network draws random numbers outside training")
    if graph.writes:
        raise UntranslatableError(f"it changes {graph.writes[0][0]} outside training")
    layers, _, size = getattr(policy, "lstm_hidden_state_shape", (0, 0, 0))
    architecture = Architecture(
        interface=interface,
        graph=graph,
        memory=(layers, size) if layers else (),
        squash=getattr(ours, "squash", "no") != "no",
        rescale=bool(policy.squash_output),
        deterministic=True,
    )
    weights = {name: as_array(tensor, in_32_bits=True) for name, tensor in tensors.items()}
    if distribution is None and interface.actions.choices:
        weights[EXPLORATION_RATE] = np.array(exploration_rate, np.float32)
    result = SB3Policy(
        dataclasses.replace(architecture, deterministic=deterministic), weights, normalizer
    )
    # Torch refuses to play a network that has diverged, and so does whatever is given this one.
    diverged = any((np.isnan(one) | (one == np.inf)).any() for one in weights.values())
    # A user's code may give the same graph as another, and do otherwise on a larger batch.
    if not (diverged or (architecture in _CHECKED and is_stock(policy))):
        require_same_actor(policy, result, examples)
        _CHECKED.add(architecture)
    return result


def require_same_actor(policy: Any, ours: SB3Policy, examples: PyTree = None) -> None:
    """Raise `UntranslatableError` unless `ours` acts as the torch policy does."""
    if examples is None:
        examples = _examples(policy.observation_space, None, 1)
    architecture = dataclasses.replace(ours.architecture, deterministic=True)
    with explaining_failures():
        _compare(policy, architecture, ours.weights, examples)


def require_close(what: str, ours: ArrayLike, theirs: object, scale: float | None = None) -> None:
    """Refuse a difference that rounding cannot explain: a thousandth of the values' size."""
    found, expected = np.ravel(ours).astype(float), as_array(theirs).ravel().astype(float)
    if found.shape != expected.shape:
        raise UntranslatableError(f"its {what} have another shape in JAX")
    if scale is None:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    wrong = ~np.isclose(found, expected, rtol=0, atol=1e-5 + 1e-3 * scale, equal_nan=True)
    if wrong.any():
        raise UntranslatableError(
            f"its {what} differ in JAX: {found[wrong][0]:.6g} for torch's {expected[wrong][0]:.6g}"
        )


def _acting(
    interface: Interface, examples: PyTree, twin: Any, recorder: Recorder
) -> dict[str, Tensor]:
    """What `predict` computes for one observation, up to the distribution of the action."""
    twin.set_training_mode(False)
    rows = {
        part.key: part.taken_from(examples)[:1].astype(np.int64 if part.choices else np.float32)
        for part in interface.inputs
    }
    observation = observation_inputs(recorder, rows.get(None, rows))
    distribution, outputs = _distribution_of(twin), {}
    stand_in = distribution and DistributionStandIn(distribution, recorder, interface.actions)
    if hasattr(twin, "lstm_hidden_state_shape"):
        with LSTMStandIn(twin, recorder, 1, 1) as lstm:
            action, state = twin._predict(observation, lstm.states[0], lstm.starts, False)
        outputs = dict(zip(("hidden.0", "cell.0"), state, strict=True))
    elif "action_masks" in inspect.signature(twin._predict).parameters:
        masks = recorder.input("masks", torch.ones(1, sum(interface.actions.choices), dtype=bool))  # type: ignore[call-overload]
        action = twin._predict(observation, deterministic=False, action_masks=masks)
    else:
        action = twin._predict(observation, deterministic=False)
    if stand_in:
        if not stand_in.gave("sample", action):
            raise UntranslatableError("it changes the action that its distribution draws")
        names = sorted(stand_in.outputs.keys() & {"logits", "mean", "std"})
        return outputs | {name: stand_in.outputs[name] for name in names}
    if not interface.actions.choices:
        return outputs | {"mean": action}
    operation, arguments = recorder.source(action)
    if operation != "argmax" or arguments[0].shape != (1, *interface.actions.choices):
        raise UntranslatableError("it chooses neither from a distribution nor by the best score")
    return outputs | {"logits": arguments[0]}


def _compare(
    policy: Any, architecture: Architecture, weights: Mapping[str, Any], seen: PyTree
) -> None:
    """Against `predict`, on one observation and on several."""
    generator, choices = np.random.default_rng(0), architecture.interface.actions.choices
    memory: tuple[np.ndarray, ...] = ()
    if architecture.memory:
        shape = 2, _TRIED_ROWS, *architecture.memory
        memory = tuple(generator.uniform(-1, 1, shape).astype(np.float32))
    results = jax.device_get(_compiled_decision(architecture)(weights, memory, seen))
    twin = copy_modules(policy, "cpu")
    for count in (1, _TRIED_ROWS):
        rows, before, (after, outputs) = jax.tree.map(lambda x: x[:count], (seen, memory, results))  # noqa: B023
        batch = f" for a batch of {count}"
        with _Scores() as scores:
            hidden = tuple(part.swapaxes(0, 1) for part in before) or None
            action, state = predict(twin, rows, hidden, None, deterministic=True)
        for ours, theirs in zip(after, state or (), strict=True):
            require_close(f"hidden states{batch}", ours, theirs.swapaxes(0, 1))
        if choices:
            _compare_choices(twin, choices, outputs["logits"], scores.last, action, batch)
            continue
        if "std" in outputs:
            normal = _distribution_of(twin).distribution
            require_close(f"means{batch}", outputs["mean"], normal.loc)
            require_close(f"standard deviations{batch}", outputs["std"], normal.scale)
        scale = np.abs(np.concatenate([outputs["mean"].ravel(), action.ravel()])).max()
        require_close(f"actions{batch}", outputs["action"], action, np.nan_to_num(scale))


@functools.lru_cache(maxsize=16)
def _compiled_decision(architecture: Architecture) -> Callable[..., PyTree]:
    def decide(weights: PyTree, memory: PyTree, seen: PyTree) -> PyTree:
        memory, outputs = run_network(architecture, weights, memory, seen)
        if not architecture.interface.actions.choices:
            outputs["action"] = distributions.choose(architecture, outputs, None, jax.random.key(0))
        return memory, outputs

    # It seldom runs, so the quickest compilation is best.
    return jax.jit(jax.vmap(decide, (None, 0, 0)), compiler_options=known_options(QUICK_COMPILE))


def _compare_choices(
    twin: Any,
    choices: Sequence[int],
    logits: np.ndarray,
    scores: Tensor | None,
    action: np.ndarray,
    batch: str,
) -> None:
    parts = torch.tensor(logits).split(list(choices), dim=1)
    scale = float(np.abs(logits[np.abs(logits) < 1e6]).max(initial=0))
    if (distribution := _distribution_of(twin)) is None:
        require_close(f"action values{batch}", logits, scores)
    else:
        ours, theirs = (
            torch.cat([part.softmax(1) for part in one], dim=1)
            for one in (parts, torch_logits(distribution).split(list(choices), dim=1))
        )
        require_close(f"probabilities{batch}", ours, theirs, scale)
    # Of two almost equal choices, rounding may favor either.
    for part, chosen in zip(parts, action.reshape(len(logits), -1).T.astype(int), strict=True):
        taken = part[np.arange(len(part)), chosen]
        require_close(f"best actions' scores{batch}", part.amax(1), taken, scale)


class _Scores(TorchFunctionMode):
    """Keeps the tensor whose `argmax` was last taken, which is how a Q-network chooses."""

    last: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ == "argmax":
            self.last = args[0]
        return func(*args, **(kwargs or {}))


def _examples(space: Space, normalizer: Normalizer | None, spread: int) -> PyTree:
    """Observations from the space, or as normalized. Without `spread`, the nearest to zero."""
    if isinstance(space, Dict):
        parts = {key: normalizer and normalizer.part(key) for key in space}
        return {key: _examples(space[key], parts[key], spread) for key in space}
    if normalizer is not None and normalizer.mean is not None:
        space = Box(-2, 2, space.shape)
    low, high = (side.astype(float) for side in bounds(space))
    narrow, shape = high - low < _WIDEST_RANGE, (_TRIED_ROWS, *(space.shape or ()))
    drawn = np.random.default_rng(0).uniform(
        np.where(narrow, low, -2), np.where(narrow, high, 2), shape
    )
    drawn = drawn if np.issubdtype(space.dtype, np.floating) else drawn.round()
    return (spread * drawn).clip(low, high).astype(space.dtype)


def _distribution_of(policy: Any) -> Any:
    """The SB3 distribution that the policy acts by, or None."""
    return getattr(getattr(policy, "actor", policy), "action_dist", None)


def in_jax(distribution: Any, actions: Actions) -> Categorical | Gaussian:
    """The equal of an SB3 distribution. By exact class, since a subclass may do anything."""
    kind = type(distribution)
    if any(callable(getattr(kind, name, None)) for name in vars(distribution)):
        raise UntranslatableError("a method of its distribution has been replaced")
    if kind in _DISCRETE and actions.choices:
        return Categorical(actions.choices)
    if kind is plain.DiagGaussianDistribution:
        return Gaussian()
    if kind is plain.SquashedDiagGaussianDistribution:
        return Gaussian("at the action", distribution.epsilon)
    if kind is plain.StateDependentNoiseDistribution:
        bijector = distribution.bijector
        return Gaussian() if bijector is None else Gaussian("off the bounds", bijector.epsilon)
    raise UntranslatableError(f"its distribution is a {kind.__module__}.{kind.__qualname__}")


def observation_inputs(recorder: Recorder, batch: PyTree) -> PyTree:
    """A batch of observations, in NumPy, as inputs of the graph."""
    arrays = batch if isinstance(batch, Mapping) else {None: batch}
    inputs = {
        key: recorder.input(input_name(key), torch.from_numpy(np.array(array)))
        for key, array in arrays.items()
    }
    return inputs.get(None, inputs)


class DistributionStandIn:
    """Replaces the methods of a copy's distribution.

    Attributes:
        outputs: The parameters that the policy gave it.
        given: By method, the argument that the policy passed.
    """

    def __init__(self, distribution: Any, recorder: Recorder, actions: Actions) -> None:
        self._distribution, self._recorder, self._actions = distribution, recorder, actions
        self._markers: dict[str, Tensor] = {}
        self.outputs: dict[str, Tensor] = {}
        self.given: dict[str, object] = {}
        width = len(actions.choices or actions.low)
        vars(distribution).update(
            distribution=None,
            distributions=None,
            proba_distribution=self._set_parameters,
            sample=lambda: self._marker("sample", width),
            mode=lambda: self._marker("mode", width),
            entropy=lambda: self._marker("entropy"),
            log_prob=self._log_prob,
            apply_masking=lambda masks: self.given.update(apply_masking=masks),
        )

    def gave(self, method: str, result: object) -> bool:
        """Whether `result` is what this method returned."""
        return method in self._markers and self._recorder.same_value(result, self._markers[method])

    def _set_parameters(self, *args: Tensor, **kwargs: Tensor) -> Any:
        if self.outputs:
            raise UntranslatableError("it sets its distribution twice in one call")
        distribution, first = self._distribution, (*args, *kwargs.values())[0]
        if self._actions.choices:
            if type(distribution) is plain.BernoulliDistribution:  # one logit for each bit
                first = torch.stack([torch.zeros_like(first), first], dim=-1)
            self.outputs = {"logits": first.reshape(-1, sum(self._actions.choices))}
        else:
            self.outputs = self._gaussian(*args, **kwargs)
        return distribution

    def _gaussian(
        self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor | None = None
    ) -> dict[str, Tensor]:
        if latent_sde is None:
            return {"mean": mean_actions, "std": log_std.exp()}
        sde = self._distribution
        latent = latent_sde if sde.learn_features else latent_sde.detach()
        noise_std = sde.get_std(log_std)
        std = (latent.square() @ noise_std.square() + sde.epsilon).sqrt()
        return {"mean": mean_actions, "std": std, "latent": latent, "noise_std": noise_std}

    def _log_prob(self, actions: Tensor) -> Tensor:
        self.given["log_prob"] = actions
        return self._marker("log_prob")

    def _marker(self, method: str, *shape: int) -> Tensor:
        rows = len(next(iter(self.outputs.values())))
        self._markers[method] = self._recorder.input(method, torch.zeros(rows, *shape))
        return self._markers[method]


class LSTMStandIn:
    """Replaces the loop of a recurrent policy's copy with one operation.

    The graph takes that operation's `Sequences` as "memory.0", and the critic's as "memory.1".

    Attributes:
        states: The hidden and cell state to pass to the policy, for the actor and the critic.
        starts: The episode starts to pass to it.
    """

    def __init__(self, policy: Any, recorder: Recorder, rows: int, sequences: int) -> None:
        if not is_from_a_library(policy._process_sequence):
            raise UntranslatableError("it has a `_process_sequence` of its own")
        self._recorder = recorder
        blank = torch.zeros(policy.lstm_actor.num_layers, sequences, policy.lstm_actor.hidden_size)
        # No graph is given these inputs, so one that uses them elsewhere cannot run.
        self.states = [tuple(recorder.input("state", blank) for _ in "hc") for _ in range(2)]
        self.starts = recorder.input("starts", torch.zeros(rows))
        self._policy = policy

    def __enter__(self) -> "LSTMStandIn":
        vars(self._policy)["_process_sequence"] = self._process_sequence
        return self

    def __exit__(self, *_: object) -> None:
        del vars(self._policy)["_process_sequence"]

    def _process_sequence(
        self, features: Tensor, lstm_states: Sequence[Tensor], episode_starts: Tensor, lstm: nn.LSTM
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        usual = type(lstm) is nn.LSTM and lstm.bias and "forward" not in vars(lstm)
        drops = lstm.training and lstm.dropout and lstm.num_layers > 1
        if not usual or drops or lstm.bidirectional or lstm.proj_size or lstm.batch_first:
            raise UntranslatableError(f"its {lstm} has settings of its own")
        same = self._recorder.same_value
        matches = [all(map(same, lstm_states, state)) for state in self.states]
        if not (any(matches) and same(episode_starts, self.starts)):
            raise UntranslatableError("it changes the state of its LSTM")
        output = torch.zeros(len(features), lstm.hidden_size)
        hidden, cell = (torch.zeros_like(one) for one in lstm_states)
        arguments = features, f"$memory.{matches.index(True)}", lstm.all_weights
        self._recorder.note("unrolled_lstm", arguments, [output, hidden, cell])
        return output, (hidden, cell)
