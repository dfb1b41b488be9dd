"""An SB3 policy with custom parts, played by torch on the host."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from gymnasium import Space

from zoo_bridge.core.errors import OpponentError
from zoo_bridge.core.learnable import decode_action, encode_observation
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.host import HostPolicy
from zoo_bridge.policies.sb3.architecture import Interface
from zoo_bridge.policies.sb3.training import is_from_a_library
from zoo_bridge.policies.sb3.upgrade import upgraded_normalizer
from zoo_bridge.policies.torch_state import frozen_copy

if TYPE_CHECKING:
    from stable_baselines3.common.policies import BasePolicy
    from stable_baselines3.common.type_aliases import PyTorchObs
    from torch import Tensor


class HostedSB3Policy(HostPolicy):
    """A frozen copy of a torch policy, made by `from_sb3`."""

    def __init__(
        self,
        policy: "BasePolicy",
        exploration_rate: float,
        normalizer: Normalizer | None,
        deterministic: bool,
        reason: str,
    ) -> None:
        self.interface, self.normalizer = Interface.of(policy), normalizer
        self.interface.require_statistics(normalizer)
        self.exploration_rate, self.deterministic = exploration_rate, deterministic
        memory = None
        if shape := getattr(policy, "lstm_hidden_state_shape", None):
            layers, _, size = shape
            memory = (np.zeros((layers, size), np.float32),) * 2
        self.reason = reason
        self._adopt(
            frozen_copy(policy).cpu(), memory, f"An SB3 policy cannot be translated: {reason}. It"
        )

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        """Saved states of versions 1 and 2 hold its pickle, with their form of statistics."""
        if (statistics := attributes.pop("statistics", None)) is not None:
            interface = attributes["interface"]
            fields = {**vars(interface), "inputs": list(map(vars, interface.inputs))}
            attributes["normalizer"] = upgraded_normalizer(fields, statistics)
        vars(self).update(attributes)

    def fitted(self, observation_space: Space, action_space: Space) -> "HostedSB3Policy":
        self.interface.check_fits(observation_space, action_space, self.normalizer)
        self.trained_on.require_scale(observation_space)
        return self.replace(game_spaces=(observation_space, action_space))

    def _action_space(self, mask: PyTree) -> Space:
        return self.player.action_space if self.game_spaces is None else self.game_spaces[1]

    def _decide(
        self, memory: PyTree, observations: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[PyTree, PyTree]:
        import torch

        observations = self._prepared(observations, len(seeds))
        # SB3 keeps the batch on the second axis of an LSTM's state.
        state = tuple(np.ascontiguousarray(part.swapaxes(0, 1)) for part in memory) or None
        with torch.no_grad():
            if self._gives_scores():
                scores, state = self._scores(observations, state, len(seeds))
                actions = self._choose(scores, masks, seeds)
            else:
                actions, state = self._predict(observations, state, masks, seeds)
        if self.game_spaces is not None:
            actions = decode_action(self.game_spaces[1], actions, seeds.shape, np)  # type: ignore[arg-type]
        return tuple(np.asarray(part).swapaxes(0, 1) for part in state or ()), actions

    def _prepared(self, observations: PyTree, count: int) -> PyTree:
        if self.game_spaces is not None:
            observations = encode_observation(self.game_spaces[0], observations, (count,), np)
        return self.interface.prepared(observations, self.normalizer, 1, np)

    def _gives_scores(self) -> bool:
        """Whether `predict` is SB3's own draw from logits or Q-values, which we can mask."""
        methods = self.player.predict, self.player._predict
        known = all(map(is_from_a_library, methods))
        return known and self._has_scores()

    def _has_scores(self) -> bool:
        distribution = type(getattr(self.player, "action_dist", None))
        return bool(self.interface.actions.choices) and (
            self._values() is not None
            or distribution.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        )

    def _values(self) -> Callable[["PyTorchObs"], "Tensor"] | None:
        """The function from observations to each action's value, where the best one is played."""
        player = self.player
        if hasattr(player, "q_net"):
            return player.q_net
        if hasattr(player, "quantile_net"):
            return lambda tensors: player.quantile_net(tensors).mean(dim=1)
        if player.forward.__module__ == "sb3_contrib.ars.policies":
            extractor = player.features_extractor
            return lambda tensors: player.action_net(player.extract_features(tensors, extractor))
        return None

    def _scores(self, observations: PyTree, state: PyTree, count: int) -> tuple[np.ndarray, PyTree]:
        import torch

        tensors = self.player.obs_to_tensor(observations)[0]
        if (values := self._values()) is not None:
            return values(tensors).numpy(), None
        if state is None:
            distribution = self.player.get_distribution(tensors)
        else:
            state = jax.tree.map(torch.as_tensor, state)
            distribution, state = self.player.get_distribution(tensors, state, torch.zeros(count))
        parts = getattr(distribution, "distributions", None) or distribution.distribution
        if isinstance(parts, torch.distributions.Bernoulli):
            logits = torch.stack([torch.zeros_like(parts.logits), parts.logits], dim=-1)
        else:
            parts = parts if isinstance(parts, list) else [parts]
            logits = torch.cat([part.logits for part in parts], dim=-1)
        return logits.reshape(count, -1).numpy(), state

    def _predict(
        self, observations: PyTree, state: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[np.ndarray, PyTree]:
        takes_masks = "action_masks" in inspect.signature(self.player.predict).parameters
        legal = np.ones((len(seeds), sum(self.interface.actions.choices)), bool)
        options = {"action_masks": legal if masks is None else masks} if takes_masks else {}
        actions, after = self.player.predict(
            observations, state=state, deterministic=self.deterministic, **options
        )
        if choices := self.interface.actions.choices:
            # The policy's choice stands where it is legal.
            columns = zip(actions.reshape(len(seeds), -1).T, choices, strict=True)
            chosen = np.hstack([column[:, None] == np.arange(size) for column, size in columns])
            ranks = np.zeros(chosen.shape)
            if masks is not None and (chosen & ~masks).any() and self._has_scores():
                ranks = self._scores(observations, state, len(seeds))[0]
            actions = self._choose(np.where(chosen, np.inf, ranks), masks, seeds)
        return actions, after

    def _choose(
        self, scores: np.ndarray, masks: np.ndarray | None, seeds: np.ndarray
    ) -> np.ndarray:
        if np.isnan(scores).any():
            raise OpponentError("The policy's network gave NaN.")
        if not self.deterministic and self._values() is None:
            scores = scores + self._noise(seeds)[0]
        return self._best(scores, masks, seeds)

    def _best(self, scores: np.ndarray, masks: np.ndarray | None, seeds: np.ndarray) -> np.ndarray:
        """The best legal choice of each component, but for the decisions that explore."""
        if self.exploration_rate and not self.deterministic:
            noise, units = self._noise(seeds)
            scores = np.where(units[:, None] < self.exploration_rate, noise, scores)
        if masks is not None:
            scores = np.where(masks, np.nan_to_num(scores), -np.inf)
        actions = self.interface.actions
        parts = np.split(scores, np.cumsum(actions.choices)[:-1], axis=1)
        return np.stack([part.argmax(1) for part in parts], 1).reshape(-1, *actions.shape)

    def _noise(self, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each decision, from its own seed: Gumbel noise for each choice, and one uniform."""
        size = sum(self.interface.actions.choices)
        units = np.stack([np.random.default_rng(seed).random(size + 1) for seed in seeds])
        return -np.log(-np.log(units[:, 1:])), units[:, 0]
