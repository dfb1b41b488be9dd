"""SB3's policies with what SB3 lacks: a centralized critic, and action masks for an LSTM.

Saved models name these classes, so they stay in this module.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, MlpExtractor
from torch import Tensor

from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.policies.sb3.distributions import MASKED_LOGIT
from zoo_bridge.policies.sb3.training import is_from_a_library


class _GlobalCritic:
    """The value network takes `state_dim` more inputs: the global state and the agent's id."""

    _supplied = False

    def __init__(self, *args: Any, state_dim: int, **kwargs: Any) -> None:
        self.state_dim = state_dim
        super().__init__(*args, **kwargs)

    def _build_mlp_extractor(self: Any) -> None:
        super()._build_mlp_extractor()  # type: ignore[misc]
        width = getattr(self, "lstm_output_dim", self.features_dim) + self.state_dim
        wider = MlpExtractor(width, self.net_arch, self.activation_fn, self.device)
        self.mlp_extractor.value_net = wider.value_net
        self.mlp_extractor.latent_dim_vf = wider.latent_dim_vf

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), "state_dim": self.state_dim}  # type: ignore[misc]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_state().forward(*args, **kwargs)

    def evaluate_actions(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_state().evaluate_actions(*args, **kwargs)

    def predict_values(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_state().predict_values(*args, **kwargs)

    def _with_state(self) -> Any:
        if not self._supplied:
            raise UnsupportedError(
                "This policy's critic needs the game's global state, which SB3 does not pass. "
                "Train it with the algorithm from zoo_bridge.fused that made it; `predict` works "
                "anywhere."
            )
        return super()


class MaskableRecurrentPolicy(RecurrentActorCriticPolicy):
    """sb3-contrib's LSTM policy, whose `predict` also takes action masks.

    Attributes:
        needs_masks: It learns with action masks, and so refuses to play without them.
    """

    needs_masks = True
    _supplied = False

    def __init__(self, *args: Any, needs_masks: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.needs_masks = self.needs_masks if needs_masks is None else needs_masks

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        extractor = super().make_features_extractor()
        # SB3 counts a MultiDiscrete in NumPy's integers, which torch's LSTM refuses.
        extractor._features_dim = int(extractor.features_dim)
        return extractor

    def predict(  # type: ignore[override]
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        require_masks(self.needs_masks and not self._supplied, action_masks)
        with supplying(self, action_masks):
            return super().predict(observation, state, episode_start, deterministic)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.needs_masks and not self._supplied:
            raise UnsupportedError(
                "This policy learned with action masks, which sb3-contrib's RecurrentPPO would "
                "ignore. Train it with zoo_bridge.fused.FusedRecurrentPPO."
            )
        return super().forward(*args, **kwargs)


class GlobalCriticPolicy(_GlobalCritic, ActorCriticPolicy):  # type: ignore[misc]
    """For `FusedPPO`."""


class MaskableGlobalCriticPolicy(_GlobalCritic, MaskableActorCriticPolicy):  # type: ignore[misc]
    """For `FusedMaskablePPO`."""


class RecurrentGlobalCriticPolicy(_GlobalCritic, MaskableRecurrentPolicy):  # type: ignore[misc]
    """For `FusedRecurrentPPO`."""

    needs_masks = False


def require_masks(needed: bool, action_masks: np.ndarray | None) -> None:
    if needed and action_masks is None:
        raise IncompatibleError(
            "This model learns with action masks, and without them it would choose illegal "
            "actions. Pass predict(..., action_masks=env.action_masks()). To score it, use "
            "evaluate_policy or MaskableEvalCallback from sb3_contrib.common.maskable, or "
            "zoo_bridge.selfplay.evaluate."
        )


@contextlib.contextmanager
def supplying(
    policy: Any, action_masks: ArrayLike | None = None, global_states: Tensor | None = None
) -> Iterator[None]:
    """A block in which the policy has what SB3's methods cannot pass to it."""

    def masked(layer: torch.nn.Module, inputs: object, logits: Tensor) -> Tensor:
        legal = torch.as_tensor(np.asarray(action_masks).astype(bool), device=logits.device)
        if not component_sizes(policy.action_space) or legal.numel() != logits.numel():
            raise IncompatibleError(
                f"Action masks of shape {tuple(legal.shape)} do not fit {len(logits)} observations "
                f"and the actions {policy.action_space}. Pass the environment's action_masks()."
            )
        return logits.where(legal.reshape(logits.shape), MASKED_LOGIT)

    def widened(layer: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return torch.cat([*inputs, global_states], dim=1)  # type: ignore[list-item]

    with contextlib.ExitStack() as undo:
        if action_masks is not None:
            undo.enter_context(policy.action_net.register_forward_hook(masked))
        if global_states is not None:
            undo.enter_context(policy.mlp_extractor.value_net.register_forward_pre_hook(widened))
        if "_supplied" not in vars(policy):
            vars(policy)["_supplied"] = True
            undo.callback(vars(policy).pop, "_supplied")
        yield


def extended(
    kind: type, options: dict[str, Any], state_dim: int | None, masked_lstm: bool
) -> tuple[type, dict[str, Any]]:
    """The policy class and arguments that add these features to one of SB3's policies."""
    if state_dim is not None:
        ours: type = GlobalCriticPolicy
        if issubclass(kind, MaskableActorCriticPolicy):
            ours = MaskableGlobalCriticPolicy
        elif issubclass(kind, RecurrentActorCriticPolicy):
            ours = RecurrentGlobalCriticPolicy
        options = {**options, "state_dim": state_dim}
    elif masked_lstm:
        ours = MaskableRecurrentPolicy
    else:
        return kind, options
    if issubclass(kind, ours):
        return kind, options
    if not is_from_a_library(kind):
        raise UnsupportedError(
            f"{kind.__name__} is not one of SB3's policies, so it cannot be given a global critic "
            f"or action masks. Derive it from {ours.__module__}.{ours.__name__}."
        )
    # SB3's MLP, CNN and multi-input policies differ only in this default.
    default = inspect.signature(kind).parameters["features_extractor_class"].default
    return ours, {"features_extractor_class": default, **options}
