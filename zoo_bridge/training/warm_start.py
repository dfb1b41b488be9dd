"""Turns a stored policy back into the weights of an SB3 model. Importing this needs `sb3`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import NormalizedPolicy, Policy, from_sb3
from zoo_bridge.policies.sb3.architecture import Architecture
from zoo_bridge.policies.sb3.archive import open_archive
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.sb3.translation import belongs_to_actor, in_extractor
from zoo_bridge.wrappers import load_statistics

# A policy has its statistics without their count. With this many, new ones take over gradually.
_ASSUMED_SAMPLES = 1e5
_CLIP = 10.0  # of `RunningNormalizeObservation`, and of SB3's `VecNormalize`


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """What a new model takes over from a source. Its optimizer starts anew.

    Attributes:
        label: The source, for errors.
        policy: As it was stored.
        critic: Its tensors by their names in torch, where the source has more than an actor.
        statistics: As `set_statistics` takes them.
    """

    label: str
    policy: Policy
    critic: Mapping[str, torch.Tensor]
    statistics: dict[str, PyTree]

    @classmethod
    def of(
        cls,
        label: str,
        policies: Sequence[Policy],
        model_file: Path | str | None = None,
        statistics_file: Path | None = None,
    ) -> Self:
        """From the first network among `policies`, and from its files if it has any.

        Raises:
            UnsupportedError: None of them is a network from SB3.
        """
        policy = next((one for one in policies if isinstance(_unwrapped(one), SB3Policy)), None)
        if policy is None:
            raise UnsupportedError(
                f"{label} has no SB3 network to start from. To play against it instead, "
                "give it as `against`."
            )
        statistics = _statistics(policy, label)
        if statistics_file is not None:
            statistics = load_statistics(statistics_file)
        tensors = {} if model_file is None else open_archive(model_file).tensors
        critic = {name: one for name, one in tensors.items() if not belongs_to_actor(name)}
        return cls(label, policy, critic, statistics)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of `Settings` that build this network."""
        actor = _unwrapped(self.policy)
        architecture, weights = actor.architecture, actor.weights
        layers = range(architecture.hidden_layers)
        options: dict[str, Any] = {"activation_fn": architecture.activation}
        if architecture.lstm_layers:
            options["lstm_hidden_size"] = len(weights["lstm.0.recurrent"])
            options["n_lstm_layers"] = architecture.lstm_layers
        if architecture.extractor is not None:
            options["features_extractor_kwargs"] = self._grid_cnn()
        return {
            "ppo": {"net_arch": [len(weights[f"hidden.{layer}.bias"]) for layer in layers]},
            "memory": "lstm" if architecture.lstm_layers else "none",
            "network": "mlp" if architecture.extractor is None else "cnn",
            "normalize": "observation" in self.statistics,
            "policy_kwargs": options,
        }

    def require_fit(self, game: Env, agent: str) -> None:
        """Refuse other spaces than the source's."""
        spaces = game.observation_space(agent), game.action_space(agent)
        interface = _unwrapped(self.policy).architecture.interface
        try:
            self.policy.fitted(*spaces)
        except IncompatibleError as error:
            raise IncompatibleError(
                f"{self.label} sees {', '.join(map(str, interface.inputs))} and plays "
                f"{interface.actions}, but {agent} of {game.name} sees {spaces[0]} and plays "
                f"{spaces[1]}. Start from a source with the same spaces."
            ) from error

    def load_into(self, model: BaseAlgorithm, venv: SB3Adapter) -> None:
        """Give a model with these `settings` the weights, and the critic's if it has their shapes.

        Raises:
            UnsupportedError: The source is not a network that PPO builds.
        """
        actor, own = _unwrapped(self.policy), model.policy.state_dict()
        if _layers(_unwrapped(from_sb3(model.policy)).architecture) != _layers(actor.architecture):
            raise self._unsupported()
        tensors = _torch_tensors(actor)
        if _shapes(tensors) != _shapes({name: own[name] for name in tensors.keys() & own.keys()}):
            raise self._unsupported()
        critic = {name: one for name, one in own.items() if not belongs_to_actor(name)}
        if _shapes(critic) == _shapes(self.critic):
            # The extractor is shared, and the actor's counts.
            tensors |= {name: one for name, one in self.critic.items() if not in_extractor(name)}
        model.policy.load_state_dict(tensors, strict=False)
        if self.statistics:
            venv.set_statistics(self.statistics)

    def _grid_cnn(self) -> dict[str, Any]:
        """The arguments of the `GridCNN` that has the source's extractor weights."""
        tensors = _torch_tensors(_unwrapped(self.policy))
        names = (f"features_extractor.convolutions.{2 * n}.weight" for n in range(len(tensors)))
        filters = [tensors[name] for name in names if name in tensors]
        if not filters or "features_extractor.linear.bias" not in tensors:
            raise self._unsupported()
        return {
            "features_dim": len(tensors["features_extractor.linear.bias"]),
            "channels": [len(one) for one in filters],
            "kernel_size": filters[0].shape[-1],
        }

    def _unsupported(self) -> UnsupportedError:
        return UnsupportedError(
            f"{self.label} is not a network that train builds: PPO's MLP, with or without a "
            "GridCNN and an LSTM. Go on training it with SB3 itself."
        )


def _unwrapped(policy: Policy) -> Any:
    return policy.policy if isinstance(policy, NormalizedPolicy) else policy


def _layers(architecture: Architecture) -> dict[str, object]:
    """Without what the spaces, the weights' shapes and the statistics tell."""
    return {**vars(architecture), "interface": None, "deterministic": None, "extractor": None}


def _shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _torch_tensors(actor: SB3Policy) -> dict[str, torch.Tensor]:
    """The inverse of `translate`, for an actor-critic policy."""
    arrays = {}
    for name, weight in actor.weights.items():
        kind, *rest = name.split(".")
        if in_extractor(name):
            arrays[f"features_extractor.{name.partition('extractor.')[2]}"] = weight
        elif kind == "hidden":
            arrays[f"mlp_extractor.policy_net.{2 * int(rest[0])}.{rest[1]}"] = weight.T
        elif kind == "action":
            arrays[f"action_net.{rest[0]}"] = weight.T
        elif kind == "lstm":
            part = {"weight": "weight_ih", "recurrent": "weight_hh", "bias": "bias_ih"}[rest[1]]
            arrays[f"lstm_actor.{part}_l{rest[0]}"] = weight.T
            if part == "bias_ih":  # it is the sum of torch's two
                arrays[f"lstm_actor.bias_hh_l{rest[0]}"] = np.zeros_like(weight)
        elif kind != "statistics":
            arrays[name] = weight
    return {name: torch.tensor(np.asarray(array)) for name, array in arrays.items()}


def _statistics(policy: Policy, label: str) -> dict[str, PyTree]:
    """The observation statistics inside a policy, from our wrapper or from a `VecNormalize`."""
    actor = _unwrapped(policy)
    interface = actor.architecture.interface
    if isinstance(policy, NormalizedPolicy):
        normalizer = policy.normalizer
    elif interface.normalized:
        rows = {
            part.key or "": actor.weights[f"statistics.{index}"]
            for index, part in enumerate(interface.inputs)
            if part.key in interface.normalized
        }
        mean = {key: row[0] + row[1] for key, row in rows.items()}
        variance = {key: np.maximum(row[2] ** 2 - 1e-8, 0) for key, row in rows.items()}
        normalizer = Normalizer(mean, variance, interface.clip_observation, 1e-8)
    else:
        return {}
    if normalizer.clip != _CLIP:
        raise UnsupportedError(
            f"{label} clips its observations at {normalizer.clip}, and train at {_CLIP}. Go on "
            "training it with SB3 itself."
        )

    def by_name(tree: PyTree) -> dict[str, np.ndarray]:
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    means = by_name(normalizer.mean)
    counts = dict.fromkeys(means, _ASSUMED_SAMPLES)
    return {"observation": {"mean": means, "var": by_name(normalizer.variance), "count": counts}}
