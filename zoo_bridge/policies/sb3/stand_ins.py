"""What takes the place of an SB3 policy's distribution and LSTM loop while its copy is traced.

A graph ends at the distribution's parameters, and JAX draws and evaluates the actions itself. That
is right only if the policy hands on what the distribution gives it, unchanged. So the stand-in
gives out markers, and the caller looks for them in the policy's results.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from sb3_contrib.common.maskable import distributions as maskable
from stable_baselines3.common import distributions as plain
from torch import Tensor, nn

from zoo_bridge.core.node import PyTree
from zoo_bridge.policies.sb3.architecture import Actions, input_name
from zoo_bridge.policies.sb3.distributions import Categorical, Gaussian
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.tracing import Recorder
from zoo_bridge.policies.sb3.training import is_from_a_library

_DISCRETE = (
    *(plain.CategoricalDistribution, plain.MultiCategoricalDistribution),
    *(plain.BernoulliDistribution, maskable.MaskableCategoricalDistribution),
    *(maskable.MaskableMultiCategoricalDistribution, maskable.MaskableBernoulliDistribution),
)


def distribution_of(policy: Any) -> Any:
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
    if isinstance(batch, Mapping):
        return {key: recorder.input(input_name(key), _tensor(one)) for key, one in batch.items()}
    return recorder.input(input_name(None), _tensor(batch))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array))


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
