"""SB3's three PPOs, with `collect_rollouts` and `train` compiled."""

import contextlib
import io
import os
import warnings
import zipfile
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
import torch
from gymnasium import Space
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.buffers import MaskableRolloutBuffer
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.maskable.utils import is_masking_supported
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.save_util import open_path
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError, unknown_id, whole_number
from zoo_bridge.core.learnable import adapter_under, wrappers_of
from zoo_bridge.core.memory import bytes_of, require_memory
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.fused.collecting import Extras, play_rollout
from zoo_bridge.fused.networks import critic_input_size
from zoo_bridge.fused.policies import MaskableRecurrentPolicy, extended, require_masks, supplying
from zoo_bridge.fused.training import diverged, update
from zoo_bridge.fused.vec_wrappers import COMPILED
from zoo_bridge.policies.sb3.archive import read_inputs
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.training import (
    CRITICS,
    INPUTS_MEMBER,
    TrainingInputs,
    critic_state_space,
)
from zoo_bridge.runner.placement import Placement

T = TypeVar("T")
File = str | os.PathLike[str] | io.BufferedIOBase
Observation = np.ndarray | dict[str, np.ndarray]
_Algorithm = OnPolicyAlgorithm if TYPE_CHECKING else object


class _Fused(_Algorithm):  # type: ignore[misc,valid-type]
    """What the three algorithms share."""

    policy_class: Any
    policy_kwargs: dict[str, Any]
    needs_masks: bool | None = None  # None until it has an environment
    _takes_masks = False
    _extras = Extras()
    _saved_inputs: TrainingInputs | None = None  # of a model that was loaded
    _predicted: tuple[np.ndarray, ...] | None = None  # the hidden state that `predict` last gave

    def _initialize(self, given: dict[str, Any]) -> None:
        """Takes the `locals()` of a constructor."""
        arguments = {name: given[name] for name in given.keys() - {"self", "__class__"}}
        self.critic, self.ignore_inactive = (
            arguments.pop("critic"),
            arguments.pop("ignore_inactive"),
        )
        if self.critic not in CRITICS:
            raise unknown_id("critic", self.critic, CRITICS)
        self._verdicts: dict[Hashable, Any] = {}
        self._warned: set[str] = set()
        super().__init__(**arguments)

    def _setup_model(self) -> None:
        state_dim = None
        if self.critic == "global":
            state_dim = self.policy_kwargs.get("state_dim") or self._state_dim(self.env)
        if self.needs_masks is None and self.env is not None:
            self.needs_masks = self._takes_masks and _gives_masks(self.env)
        self.policy_class, self.policy_kwargs = extended(
            self.policy_class, self.policy_kwargs, state_dim, self._masks_an_lstm
        )
        for name in ("n_steps", "batch_size", "n_epochs"):
            if getattr(self, name) is not None:
                setattr(self, name, whole_number(name, getattr(self, name)))
        # Before SB3 allocates its buffer.
        needed = rollout_bytes(self.observation_space, self.n_steps * self.n_envs)
        require_memory("n_steps", self.n_steps, needed // 2, on_host=needed // 2)
        epochs = vars(self)["n_epochs"]
        require_memory("n_epochs", epochs, 8 * epochs * self.n_steps * self.n_envs)
        super()._setup_model()
        self._set_needs_masks(self.needs_masks)

    def _maybe_recommend_cpu(self, mlp_class_name: str = "") -> None:
        """Torch's device holds the weights between updates, and does not decide the speed."""

    def training_inputs(self) -> TrainingInputs | None:
        """The wrappers and statistics of its environment, or else those it was saved with."""
        if self.env is None:
            return self._saved_inputs
        return TrainingInputs.of(self.env, bool(self.needs_masks))

    def save(
        self,
        path: File,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As in SB3, with the running statistics and a record of the wrappers in the same file."""
        super().save(content := io.BytesIO(), exclude, include)
        if (inputs := self.training_inputs()) is not None:
            with zipfile.ZipFile(content, "a") as archive:
                archive.writestr(INPUTS_MEMBER, inputs.encode())
        with _opened(path, "w") as file:
            file.write(content.getvalue())

    @classmethod
    def load(  # type: ignore[override]
        cls,
        path: File,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. `env` is given the model's running statistics, in place of its own.

        Raises:
            IncompatibleError: `env` lacks a wrapper that the model trained with, or has another.
        """
        with _opened(path, "r") as file:
            if (saved := read_inputs(file)) is not None and env is not None:
                env = cls._wrap_env(env)
                saved.require_same(TrainingInputs.of(env, False))
            options = device, custom_objects, print_system_info, force_reset
            model = super().load(file, env, *options, **kwargs)
        model._saved_inputs = saved
        if saved is not None and model.env is not None:
            saved.give_to(model.env)
        return model

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        """As in SB3. An environment without statistics of its own is given the model's."""
        carried = self.training_inputs() if self.num_timesteps else None
        wrapped = self._wrap_env(env, self.verbose)
        if carried is not None:
            found = TrainingInputs.of(wrapped, False)
            carried.require_vec_normalize(found)
        super().set_env(wrapped, force_reset)
        if carried is not None and found.blank and carried.fits(found):
            carried.give_to(wrapped)

    def _excluded_save_params(self) -> list[str]:
        ours = "_extras", "_predicted", "_saved_inputs", "_verdicts", "_warned"
        return [*super()._excluded_save_params(), *ours]

    def _collect(
        self,
        env: VecEnv,
        callback: BaseCallback,
        buffer: RolloutBuffer,
        steps: int,
        masked: bool,
        ordinary: Callable[[Any], bool],
    ) -> bool:
        """`ordinary` is SB3's own loop, as a function of the callback."""
        if self.critic == "global" and self._state_dim(env) != self.policy.state_dim:
            raise IncompatibleError(
                f"The critic takes {self.policy.state_dim} numbers for the global state and the "
                f"agents' ids, and this game has {self._state_dim(env)}. Use the game that the "
                "model was made for."
            )
        self.policy.set_training_mode(False)
        buffer.reset()
        self._extras = Extras()
        if self.use_sde:
            self.policy.reset_noise(env.num_envs)
        callback.on_rollout_start()  # first, since it may change the network
        try:
            _check_env(env, masked)
            _check_buffer(buffer)
            rollout = play_rollout(self, env, callback, steps, masked)
        except UntranslatableError as reason:
            self._fall_back(reason, "collects step by step")
            rollout = None
        if rollout is None:
            return ordinary(_already_started(callback))
        if not rollout.fill(buffer):
            return False
        callback.on_rollout_end()
        return True

    def train(self) -> None:
        """SB3's update from `rollout_buffer`, in one compiled call."""
        self.policy.set_training_mode(True)
        adapter = adapter_under(self.env)
        try:
            _check_buffer(self.rollout_buffer)
            placement = (
                adapter._runner.placement if isinstance(adapter, SB3Adapter) else Placement.of(1)
            )
            return update(self, placement, lambda twin: super().train())
        except UntranslatableError as reason:
            self._fall_back(reason, "updates in torch")
        with self.policy.optimizer.register_step_pre_hook(self._require_finite_gradients):
            super().train()

    def _verified(self, key: Hashable, check: Callable[[], T]) -> T:
        """What `check` gave or raised when this translation was first compared with torch."""
        self._require_not_refuted(key)
        if key not in self._verdicts:
            try:
                self._verdicts[key] = check()
            except UntranslatableError as reason:
                self._verdicts[key] = str(reason)
                raise
        return self._verdicts[key]

    def _require_not_refuted(self, key: Hashable) -> None:
        if isinstance(reason := self._verdicts.get(key), str):
            raise UntranslatableError(reason)

    def _fall_back(self, reason: UntranslatableError, instead: str) -> None:
        name = type(self).__name__
        features = {
            'critic="global"': self.critic == "global",
            "ignore_inactive=True": self.ignore_inactive,
            "An LSTM with action masks": self._masks_an_lstm,
        }
        if needed := [feature for feature, used in features.items() if used]:
            raise UnsupportedError(
                f"{needed[0]} works only where {name} is compiled, and this one is not, because "
                f"{reason}. Change that, or do without the feature."
            ) from reason
        if str(reason) not in self._warned:
            self._warned.add(str(reason))
            warnings.warn(f"{name} {instead}, as SB3 does, because {reason}.", stacklevel=3)

    def _require_finite_gradients(self, *_: object) -> None:
        gradients = [one.grad for one in self.policy.parameters() if one.grad is not None]
        if not torch.nn.utils.get_total_norm(gradients).isfinite():
            raise diverged(self, "gradient")

    @property
    def _masks_an_lstm(self) -> bool:
        return isinstance(self, RecurrentPPO) and bool(self.needs_masks)

    def _set_needs_masks(self, needed: bool | None) -> None:
        self.needs_masks = needed
        if needed is not None and isinstance(self.policy, MaskableRecurrentPolicy):
            self.policy.needs_masks = needed
            self.policy_kwargs = {**self.policy_kwargs, "needs_masks": needed}

    def _state_dim(self, env: VecEnv | None) -> int:
        if not isinstance(adapter := adapter_under(env), SB3Adapter):
            raise UnsupportedError('critic="global" needs an environment from zb.to_sb3.')
        return critic_input_size(critic_state_space(adapter.game)) + len(adapter.agents)


class FusedPPO(_Fused, PPO):
    """SB3's `PPO`, with each rollout and each update in one compiled call.

    Its saved models load in `PPO`. Callbacks get `on_step` for every step, but only after the
    rollout has been played. What cannot be compiled is done by SB3, with a warning that says why.
    The arguments that are not listed here are `PPO`'s own.

    Args:
        env: From `zb.to_sb3`, for a compiled rollout.
        critic: "global" gives a centralized critic, as in MAPPO: the value network also sees the
            game's global state and the agent's id. "local" is IPPO.
        ignore_inactive: Leave agents that are done, or wait for their turn, out of the policy loss.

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

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic: Literal["local", "global"] = "local",
        ignore_inactive: bool = False,
    ) -> None:
        self._initialize(locals())

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        rest = rollout_buffer, n_rollout_steps
        return self._collect(
            env, callback, *rest, False, lambda one: PPO.collect_rollouts(self, env, one, *rest)
        )


class FusedMaskablePPO(_Fused, MaskablePPO):
    """sb3-contrib's `MaskablePPO`, compiled as `FusedPPO` is. It obeys the game's action masks.

    Args:
        critic: "local", or "global" for a centralized critic, as in `FusedPPO`.
        ignore_inactive: Leave agents that are done, or wait for their turn, out of the policy loss.
    """

    _takes_masks = True

    def __init__(
        self,
        policy: str | type[MaskableActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int | None = 64,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        rollout_buffer_class: type[MaskableRolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic: Literal["local", "global"] = "local",
        ignore_inactive: bool = False,
    ) -> None:
        self._initialize(locals())

    def predict(  # type: ignore[override]
        self,
        observation: Observation,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in `MaskablePPO`, but a model that learns with action masks refuses to do without."""
        require_masks(bool(self.needs_masks), action_masks)
        return MaskablePPO.predict(
            self, observation, state, episode_start, deterministic, action_masks
        )

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        self._set_needs_masks(use_masking and _gives_masks(env))
        rest = rollout_buffer, n_rollout_steps, use_masking
        return self._collect(
            env, callback, *rest, lambda one: MaskablePPO.collect_rollouts(self, env, one, *rest)
        )


class FusedRecurrentPPO(_Fused, RecurrentPPO):
    """sb3-contrib's `RecurrentPPO`, compiled as `FusedPPO` is. It also obeys action masks.

    Args:
        critic: "local", or "global" for a centralized critic, as in `FusedPPO`.
        ignore_inactive: Leave agents that are done, or wait for their turn, out of the policy loss.
    """

    _takes_masks = True

    def __init__(
        self,
        policy: str | type[RecurrentActorCriticPolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int | None = 128,
        n_epochs: int = 10,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float = 0.0,
        vf_coef: float = 0.5,
        max_grad_norm: float = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        critic: Literal["local", "global"] = "local",
        ignore_inactive: bool = False,
    ) -> None:
        self._initialize(locals())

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
        self._set_needs_masks(use_masking and self.env is not None and _gives_masks(self.env))
        arguments = callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(total_timesteps, *arguments)

    def predict(
        self,
        observation: Observation,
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
                A model that learns with action masks refuses to do without.

        Returns:
            The actions, and the next hidden and cell state.
        """
        require_masks(bool(self.needs_masks), action_masks)
        # sb3-contrib's masked evaluation says which episodes go on, but never hands the state back.
        if state is None and action_masks is not None and episode_start is not None:
            fits = self._predicted and self._predicted[0].shape[1] == np.size(episode_start)
            state = self._predicted if fits else None
        with supplying(self.policy, action_masks):
            actions, self._predicted = self.policy.predict(
                observation, state, episode_start, deterministic
            )
        return actions, self._predicted

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        rollout_buffer: RolloutBuffer,
        n_rollout_steps: int,
    ) -> bool:
        rest = rollout_buffer, n_rollout_steps
        return self._collect(
            *(env, callback, *rest, self._masks_an_lstm),
            lambda one: RecurrentPPO.collect_rollouts(self, env, one, *rest),
        )


def rollout_bytes(observation_space: Space, samples: int) -> int:
    """The least memory that a rollout takes, in SB3's buffer and on the device together."""
    # An action, a value, a reward and such go with each observation.
    return 2 * samples * (bytes_of(placeholder(observation_space)) + 32)


def _gives_masks(env: VecEnv) -> bool:
    adapter = adapter_under(env)
    return is_masking_supported(env) if adapter is None else adapter.has_masks


def _opened(path: File, mode: str) -> contextlib.AbstractContextManager[Any]:
    """As SB3 opens it. A file that was given open stays open."""
    file = open_path(Path(path) if isinstance(path, os.PathLike) else path, mode, suffix="zip")
    return contextlib.nullcontext(file) if file is path else file


def _already_started(callback: BaseCallback) -> SimpleNamespace:
    """The callback for SB3's own loop, after it has had its `on_rollout_start`."""
    methods = ("update_locals", "on_step", "on_rollout_end")
    rest = {name: getattr(callback, name) for name in methods}
    return SimpleNamespace(on_rollout_start=lambda: None, **rest)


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
