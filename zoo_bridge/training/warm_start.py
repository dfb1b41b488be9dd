"""Turns a stored policy back into the weights of an SB3 model. Importing this needs `sb3`."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.node import PyTree
from zoo_bridge.policies import NormalizedPolicy, Policy
from zoo_bridge.policies.inputs import Inputs
from zoo_bridge.policies.sb3.architecture import ACTIVATIONS
from zoo_bridge.policies.sb3.archive import belongs_to_actor, layer_widths, open_archive
from zoo_bridge.policies.sb3.graph import Graph, UntranslatableError
from zoo_bridge.policies.sb3.grid_cnn import GridCNN
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.sb3.translation import require_same_actor
from zoo_bridge.wrappers import load_statistics
from zoo_bridge.wrappers.records import wrappers_in_play

# A policy has its statistics without their count. With this many, new ones take over gradually.
_ASSUMED_SAMPLES = 1e5
_HIDDEN_LAYERS = "mlp_extractor.policy_net"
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
        archive = None if model_file is None else open_archive(model_file)
        if archive and archive.inputs:
            statistics |= archive.inputs.record.statistics
        if statistics_file is not None:
            statistics = load_statistics(statistics_file)
        tensors = archive.tensors if archive else {}
        critic = {name: one for name, one in tensors.items() if not belongs_to_actor(name)}
        return cls(label, policy, critic, statistics)

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of `Settings` that build this network."""
        actor = _unwrapped(self.policy)
        architecture, weights = actor.architecture, actor.weights
        options: dict[str, Any] = {"activation_fn": _activation(architecture.graph)}
        if architecture.memory:
            options["n_lstm_layers"], options["lstm_hidden_size"] = architecture.memory
        extractor = {name.removeprefix("features_extractor."): weights[name] for name in weights}
        if is_grid := "linear.bias" in extractor:
            options["features_extractor_kwargs"] = GridCNN.sizes_in(extractor)
        return {
            "ppo": {"net_arch": layer_widths(weights, _HIDDEN_LAYERS)},
            "memory": "lstm" if architecture.memory else "none",
            "network": "cnn" if is_grid else "mlp",
            "normalize": "observation" in self.statistics,
            "policy_kwargs": options,
        }

    def require_fit(self, game: Env, agent: str) -> None:
        """Refuse other spaces or wrappers than the source's."""
        spaces = game.observation_space(agent), game.action_space(agent)
        interface = _unwrapped(self.policy).architecture.interface
        try:
            self.policy.with_inputs(Inputs()).fitted(*spaces)
        except IncompatibleError as error:
            raise IncompatibleError(
                f"{self.label} sees {', '.join(map(str, interface.inputs))} and plays "
                f"{interface.actions}, but {agent} of {game.name} sees {spaces[0]} and plays "
                f"{spaces[1]}. Start from a source with the same spaces."
            ) from error
        self.policy.trained_on.require_scale(spaces[0])
        self.policy.trained_on.require_wrappers(wrappers_in_play(game), self.label, game.name, "")

    def load_into(self, model: BaseAlgorithm, venv: VecEnv) -> None:
        """Give a model with these `settings` the weights, and the critic's if it has their shapes.

        Raises:
            UnsupportedError: The source is not a network that PPO builds.
        """
        actor, own = _unwrapped(self.policy), model.policy.state_dict()
        tensors = {
            name: torch.tensor(np.asarray(weight))
            for name, weight in actor.weights.items()
            if name in own and own[name].shape == weight.shape
        }
        critic = {name: one for name, one in own.items() if not belongs_to_actor(name)}
        if _shapes(critic) == _shapes(self.critic):
            # The extractor is shared, and the actor's counts.
            tensors |= {
                name: one for name, one in self.critic.items() if not name.startswith("vf_")
            }
        model.policy.load_state_dict(tensors, strict=False)
        try:
            require_same_actor(model.policy, actor)
        except UntranslatableError as difference:
            raise UnsupportedError(
                f"{self.label} is not a network that train builds: PPO's MLP, with or without a "
                "GridCNN and an LSTM. Go on training it with SB3 itself."
            ) from difference
        if self.statistics:
            venv.unwrapped.set_statistics(self.statistics)  # type: ignore[attr-defined]


def _unwrapped(policy: Policy) -> Any:
    return policy.policy if isinstance(policy, NormalizedPolicy) else policy


def _shapes(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _activation(graph: Graph) -> str:
    """The name of the class that follows the first hidden layer."""
    names = {operation: name for name, operation in ACTIVATIONS.items()}
    for (_, arguments, _), (operation, _, _) in itertools.pairwise(graph.calls):
        if f"@{_HIDDEN_LAYERS}.0.weight" in arguments:
            return names.get(operation, "Identity")
    return "Identity"


def _statistics(policy: Policy, label: str) -> dict[str, PyTree]:
    """The observation statistics inside a policy, from our wrapper or from a `VecNormalize`."""
    normalizer = policy.normalizer  # type: ignore[attr-defined]
    if normalizer is None:
        return {}
    if normalizer.clip != _CLIP or (
        policy is not _unwrapped(policy) and _unwrapped(policy).normalizer
    ):
        raise UnsupportedError(
            f"{label} clips its observations at {normalizer.clip} or normalizes them twice, and "
            f"train clips at {_CLIP}. Go on training it with SB3 itself."
        )

    def by_name(tree: PyTree) -> dict[str, np.ndarray]:
        return {
            jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }

    means = by_name(normalizer.mean)
    counts = dict.fromkeys(means, _ASSUMED_SAMPLES)
    return {"observation": {"mean": means, "var": by_name(normalizer.variance), "count": counts}}
