"""SB3's three PPOs, with `collect_rollouts` and `train` compiled."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from gymnasium import Space
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.vec_env import VecEnv

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError, unknown_id, whole_number
from zoo_bridge.core.memory import bytes_of, require_memory
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.fused.collecting import RolloutCollector, reads_locals
from zoo_bridge.fused.networks import critic_input_size, translate
from zoo_bridge.fused.optimizer import check_optimizer
from zoo_bridge.fused.policies import extended, masking
from zoo_bridge.fused.training import diverged, minibatch_size, update
from zoo_bridge.fused.vec_wrappers import COMPILED, wrappers_of
from zoo_bridge.policies.sb3.architecture import UntranslatableError
from zoo_bridge.policies.sb3.training import CRITICS, critic_state_space
from zoo_bridge.runner.placement import Placement

_Algorithm = OnPolicyAlgorithm if TYPE_CHECKING else object


class _Fused(_Algorithm):  # type: ignore[misc,valid-type]
    """What the three algorithms share."""

    policy_class: Any
    policy_kwargs: dict[str, Any]
    _warned = False

    def __init__(
        self,
        *args: Any,
        critic: Literal["local", "global"] = "local",
        ignore_inactive: bool = False,
        **kwargs: Any,
    ) -> None:
        if critic not in CRITICS:
            raise unknown_id("critic", critic, CRITICS)
        self.critic, self.ignore_inactive = critic, bool(ignore_inactive)
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        state_dim = None
        if self.critic == "global":
            state_dim = self.policy_kwargs.get("state_dim") or self._state_dim(self.env)
        self.policy_class, self.policy_kwargs = extended(
            self.policy_class, self.policy_kwargs, state_dim, self._masks_an_lstm(self.env)
        )
        for name in ("n_steps", "batch_size", "n_epochs"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name)))
        # Before SB3 allocates its buffer.
        needed = rollout_bytes(self.observation_space, self.n_steps * self.n_envs)
        require_memory("n_steps", self.n_steps, needed)
        epochs = vars(self)["n_epochs"]
        require_memory("n_epochs", epochs, 8 * epochs * self.n_steps * self.n_envs)
        super()._setup_model()

    def _maybe_recommend_cpu(self, mlp_class_name: str = "") -> None:
        """Torch's device holds the weights between updates, and does not decide the speed."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_warned"]

    def _collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        buffer: RolloutBuffer,
        steps: int,
        masked: bool,
        ordinary: Callable[[], bool],
    ) -> bool:
        self.policy.set_training_mode(False)
        try:
            _check_env(env, masked)
            _check_buffer(buffer)
            translated = translate(self.policy)
        except UntranslatableError as reason:
            self._fall_back(reason, "collects step by step")
            translated = None
        if translated is None:
            return ordinary()
        if self.critic == "global" and self._state_dim(env) != self.policy.state_dim:
            raise IncompatibleError(
                f"The critic takes {self.policy.state_dim} numbers for the global state and the "
                f"agents' ids, and this game has {self._state_dim(env)}. Use the game that the "
                "model was made for."
            )
        buffer.reset()
        buffer.active = buffer.global_states = None  # type: ignore[attr-defined]
        callback.on_rollout_start()
        if reads_locals(callback):
            translated = translate(self.policy)  # the callback may have replaced a layer
        if not RolloutCollector(
            self, translated, env, callback, buffer, steps, masked
        ).fill_buffer():
            return False
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """SB3's update from `rollout_buffer`, in one compiled call."""
        self.policy.set_training_mode(True)
        try:
            check_optimizer(self.policy.optimizer)
            _check_buffer(self.rollout_buffer)
            network, tensors = translate(self.policy)
            short = self.n_steps * self.n_envs % minibatch_size(self)
            if network.mixes_rows and (short or network.lstm_layers):
                raise UntranslatableError("batch normalization would see a minibatch's padding")
        except UntranslatableError as reason:
            self._fall_back(reason, "updates in torch")
        else:
            adapter = _adapter_of(self.env)
            update(
                self, network, tensors, adapter._runner.placement if adapter else Placement.of(1)
            )
            return
        with self.policy.optimizer.register_step_pre_hook(self._require_finite_gradients):
            super().train()

    def _fall_back(self, reason: UntranslatableError, instead: str) -> None:
        name = type(self).__name__
        features = {
            'critic="global"': self.critic == "global",
            "ignore_inactive=True": self.ignore_inactive,
            "An LSTM with action masks": self._masks_an_lstm(self.env),
        }
        for feature in filter(features.__getitem__, features):
            raise UnsupportedError(
                f"{feature} works only where {name} is compiled, and this one is not, because "
                f"{reason}. Change that, or do without the feature."
            ) from reason
        if not self._warned:
            self._warned = True
            warnings.warn(f"{name} {instead}, as SB3 does, because {reason}.", stacklevel=3)

    def _require_finite_gradients(self, *_: object) -> None:
        gradients = [one.grad for one in self.policy.parameters() if one.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise diverged(self, "gradient")

    def _masks_an_lstm(self, env: VecEnv | None) -> bool:
        return False

    def _state_dim(self, env: VecEnv | None) -> int:
        if (adapter := _adapter_of(env)) is None:
            raise UnsupportedError('critic="global" needs an environment from zb.to_sb3.')
        return critic_input_size(critic_state_space(adapter.game)) + len(adapter.agents)


class FusedPPO(_Fused, PPO):
    """SB3's `PPO`, with each rollout and each update in one compiled call.

    Its saved models load in `PPO`. Callbacks get `on_step` for every step, but only after the
    rollout has been played. What cannot be compiled is done by SB3, with a warning that says why.

    Args:
        *args: `PPO`'s own, starting with the policy and an environment from `zb.to_sb3`.
        critic: "global" gives a centralized critic, as in MAPPO: the value network also sees the
            game's global state and the agent's id. "local" is IPPO.
        ignore_inactive: Leave agents that are done, or wait for their turn, out of the policy loss.
        **kwargs: `PPO`'s own, such as `n_steps` and `learning_rate`.

    Raises:
        UnsupportedError: If `critic="global"` and the game has no global state.
        DivergedError: From `learn`, if a loss or a gradient is not finite.

    Examples:
        >>> import zoo_bridge as zb
        >>> venv = zb.to_sb3("zoo/matrix", 4)  # 4 copies of 2 agents, with parameter sharing
        >>> model = FusedPPO("MlpPolicy", venv, n_steps=4, batch_size=32, n_epochs=1)
        >>> model.learn(32).num_timesteps
        32
    """

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        arguments = env, callback, rollout_buffer, n_rollout_steps
        return self._collect(*arguments, False, lambda: PPO.collect_rollouts(self, *arguments))


class FusedMaskablePPO(_Fused, MaskablePPO):
    """sb3-contrib's `MaskablePPO`, compiled as `FusedPPO` is. It obeys the game's action masks.

    Args:
        *args: `MaskablePPO`'s own, starting with the policy and an environment from `zb.to_sb3`.
        critic: "local", or "global" for a centralized critic, as in `FusedPPO`.
        ignore_inactive: Leave agents that are done, or wait for their turn, out of the policy loss.
        **kwargs: `MaskablePPO`'s own.
    """

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        arguments = env, callback, rollout_buffer, n_rollout_steps, use_masking
        return self._collect(*arguments, lambda: MaskablePPO.collect_rollouts(self, *arguments))


class FusedRecurrentPPO(_Fused, RecurrentPPO):
    """sb3-contrib's `RecurrentPPO`, compiled as `FusedPPO` is. It also obeys action masks.

    Args:
        *args: `RecurrentPPO`'s own, starting with a policy such as `"MlpLstmPolicy"` and an
            environment from `zb.to_sb3`.
        critic: "local", or "global" for a centralized critic, as in `FusedPPO`.
        ignore_inactive: Leave agents that are done, or wait for their turn, out of the policy loss.
        **kwargs: `RecurrentPPO`'s own.
    """

    _use_masking = True

    def learn(  # type: ignore[override]
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        use_masking: bool = True,
    ) -> Self:
        """As in `RecurrentPPO`. With `use_masking=False` it ignores action masks, as that does."""
        self._use_masking = use_masking
        arguments = callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(total_timesteps, *arguments)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Choose legal actions for a batch of N observations, or for a single one.

        Args:
            observation: `[N, ...]`.
            state: The LSTM's hidden and cell state, each `[layers, N, size]`. Default: zeros.
            episode_start: bool `[N]`, where to reset that state.
            deterministic: Take the most likely action, and do not sample.
            action_masks: bool `[N, actions]`, as the environment's `action_masks()` gives them.

        Returns:
            The actions, and the next hidden and cell state.
        """
        with masking(self.policy, action_masks):
            return self.policy.predict(observation, state, episode_start, deterministic)

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        arguments = env, callback, rollout_buffer, n_rollout_steps
        rollout_buffer.action_masks = None  # type: ignore[attr-defined]
        return self._collect(
            *arguments,
            self._masks_an_lstm(env),
            lambda: RecurrentPPO.collect_rollouts(self, *arguments),
        )

    def _masks_an_lstm(self, env: VecEnv | None) -> bool:
        if not self._use_masking or (adapter := _adapter_of(env)) is None:
            return False
        return adapter._runner.output_shapes.observed.mask is not None


def rollout_bytes(observation_space: Space, samples: int) -> int:
    """The least memory that a rollout takes, in SB3's buffer and on the device together."""
    # An action, a value, a reward and such go with each observation.
    return 2 * samples * (bytes_of(placeholder(observation_space)) + 32)


def _adapter_of(env: VecEnv | None) -> SB3Adapter | None:
    adapter = getattr(env, "unwrapped", None)
    return adapter if isinstance(adapter, SB3Adapter) else None


def _check_env(env: VecEnv, masked: bool) -> None:
    adapter = env.unwrapped
    if not isinstance(adapter, SB3Adapter):
        raise UntranslatableError(
            f"its environment is a {type(adapter).__name__}, not from zb.to_sb3"
        )
    for wrapper in wrappers_of(env):
        if type(wrapper) not in COMPILED:
            raise UntranslatableError(f"the wrapper {type(wrapper).__name__} runs in Python")
    if adapter.render_mode == "human" or (adapter._strict and not masked):
        raise UntranslatableError("the environment draws or checks every step on the host")


def _check_buffer(buffer: RolloutBuffer) -> None:
    if not type(buffer).__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
        raise UntranslatableError(f"its rollout buffer is a {type(buffer).__name__}")
