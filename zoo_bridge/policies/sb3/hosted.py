"""An SB3 policy with custom parts, played by torch on the host."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from gymnasium import Space

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import OpponentError
from zoo_bridge.core.learnable import SB3_MODULES, decode_action, encode_observation
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.host import HostPolicy
from zoo_bridge.policies.sb3.architecture import Actions, Interface
from zoo_bridge.policies.sb3.training import is_from_a_library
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

        if self.game_spaces is not None:
            observations = encode_observation(self.game_spaces[0], observations, seeds.shape, np)
        observations = self.interface.prepared(observations, self.normalizer, 1, np)
        is_sb3s_choice = all(map(is_from_a_library, (self.player.predict, self.player._predict)))
        # SB3 keeps the batch on the second axis of an LSTM's state.
        state = tuple(np.ascontiguousarray(part.swapaxes(0, 1)) for part in memory) or None
        with torch.no_grad():
            if is_sb3s_choice and self._has_scores():  # then we choose alike, under the masks
                scores, state = self._scores(observations, state, len(seeds))
                actions = self._choose(scores, masks, seeds)
            else:
                actions, state = self._predict(observations, state, masks, seeds)
        if self.game_spaces is not None:
            actions = decode_action(self.game_spaces[1], actions, seeds.shape, np)  # type: ignore[arg-type]
        return tuple(np.asarray(part).swapaxes(0, 1) for part in state or ()), actions

    def _has_scores(self) -> bool:
        """Whether it chooses from logits or from the actions' values."""
        distribution = type(getattr(self.player, "action_dist", None))
        return bool(self.interface.actions.choices) and (
            self._values() is not None or distribution.__module__.startswith(SB3_MODULES)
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
        return torch_logits(distribution).numpy(), state

    def _predict(
        self, observations: PyTree, state: PyTree, masks: np.ndarray | None, seeds: np.ndarray
    ) -> tuple[np.ndarray, PyTree]:
        actions, after = predict(self.player, observations, state, masks, self.deterministic)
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
        """The best legal choice of each component, after the noise that makes it a draw."""
        if np.isnan(scores).any():
            raise OpponentError("The policy's network gave NaN.")
        actions, samples = self.interface.actions, self._values() is None
        if not self.deterministic and (samples or self.exploration_rate):
            # Each decision has its own seed, so that it does not depend on the others.
            size = sum(actions.choices) + 1
            units = np.stack([np.random.default_rng(seed).random(size) for seed in seeds])
            gumbel, explores = -np.log(-np.log(units[:, 1:])), units[:, :1] < self.exploration_rate
            scores = np.where(explores, gumbel, scores + gumbel if samples else scores)
        if masks is not None:
            scores = np.where(masks, np.nan_to_num(scores), -np.inf)
        parts = np.split(scores, np.cumsum(actions.choices)[:-1], axis=1)
        return np.stack([part.argmax(1) for part in parts], 1).reshape(-1, *actions.shape)


def predict(
    policy: Any, seen: PyTree, state: PyTree, masks: np.ndarray | None, deterministic: bool
) -> tuple[np.ndarray, PyTree]:
    """A torch policy's own `predict` for a batch, with action masks if it takes them."""
    options = {}
    if "action_masks" in inspect.signature(policy.predict).parameters:
        shape = len(jax.tree.leaves(seen)[0]), sum(Actions.of(policy.action_space).choices)
        options["action_masks"] = np.ones(shape, bool) if masks is None and shape[1] else masks
    return policy.predict(seen, state=state, deterministic=deterministic, **options)


def torch_logits(distribution: Any) -> "Tensor":
    """Of a discrete SB3 distribution: a row with its components' logits, end to end."""
    import torch

    parts = getattr(distribution, "distributions", None) or distribution.distribution
    if isinstance(parts, torch.distributions.Bernoulli):
        return torch.stack([torch.zeros_like(parts.logits), parts.logits], dim=-1).flatten(1)
    return torch.cat([part.logits for part in (parts if type(parts) is list else [parts])], dim=-1)
