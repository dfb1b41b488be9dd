"""Turns a stored policy back into the weights of an SB3 model. Importing this needs `sb3`."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.experiments import Lineup, Run
from zoo_bridge.experiments.folder import learner_files
from zoo_bridge.experiments.settings import first_difference
from zoo_bridge.experiments.sources import split_source
from zoo_bridge.policies import NormalizedPolicy, Policy
from zoo_bridge.policies.inputs import Inputs
from zoo_bridge.policies.sb3.architecture import ACTIVATIONS
from zoo_bridge.policies.sb3.archive import belongs_to_actor, layer_widths, open_archive
from zoo_bridge.policies.sb3.graph import Graph, UntranslatableError
from zoo_bridge.policies.sb3.grid_cnn import GridCNN
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.sb3.translation import require_same_actor
from zoo_bridge.pools import LATEST
from zoo_bridge.training.games import teams_in_training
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
    def of(cls, source: Lineup, side: str | None, seed: int) -> Self:
        """From the side's likeliest network, and of equally likely ones the newest.

        Of seeds, that is the run with this seed, or else `runs[seed % len(runs)]`.

        Raises:
            UnsupportedError: The source has no network from SB3.
        """
        index = list(source.sides).index(side) if side in source.sides else 0
        members, run = list(source.sides.values())[index], next(iter(source.runs), None)
        if source.kind == "seeds":
            owners = {id: id.partition("/")[0] for id in members}
            runs = [run for run in source.runs if run.folder.name in owners.values()]
            run = next((run for run in runs if run.settings.seed == seed), runs[seed % len(runs)])
            members = {id: members[id] for id in members if owners[id] == run.folder.name}
        ranked = sorted(members.values(), key=lambda member: member.weight)[::-1]
        networks = (one.policy for one in ranked if isinstance(_unwrapped(one.policy), SB3Policy))
        if (policy := next(networks, None)) is None:
            raise UnsupportedError(
                f"{source.label} has no SB3 network to start from. To play against it instead, "
                "give it as `against`."
            )
        statistics, archive = _statistics(policy, source.label), None
        if run is not None and source.chosen in (None, LATEST, run.folder.name):
            model_file, statistics_file = (run.folder / name for name in learner_files(index))
            archive, statistics = open_archive(model_file), load_statistics(statistics_file)
        elif source.kind == "model":
            archive = open_archive(split_source(source.label)[0])
            statistics |= archive.inputs.record.statistics if archive.inputs else {}
        tensors = archive.tensors if archive else {}
        critic = {name: one for name, one in tensors.items() if not belongs_to_actor(name)}
        return cls(source.label, policy, critic, statistics)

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
            "ppo": {"net_arch": layer_widths(weights, _HIDDEN_LAYERS), **options},
            "memory": "lstm" if architecture.memory else "none",
            "network": "cnn" if is_grid else "mlp",
            "normalize": "observation" in self.statistics,
        }

    def require_fit(self, run: Run, side: str | None) -> None:
        """Refuse other spaces, wrappers or networks than the source's, for that side's learner."""
        game = run.game
        agent = (game.agents if side is None else teams_in_training(game, run.settings)[side])[0]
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
        found = run.settings.flat
        if isinstance(found["ppo.net_arch"], dict):
            found["ppo.net_arch"] = found["ppo.net_arch"]["pi"]
        if difference := first_difference(run.settings.changed(self.settings).flat, found):
            raise IncompatibleError(
                f"{self.label} has {difference}, and a run takes its one network from the source. "
                "Leave that setting out, or start from another source."
            )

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
