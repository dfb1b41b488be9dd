"""SB3's algorithms with `collect_rollouts` replaced, and nothing else."""

import warnings
from typing import Any

from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecTransposeImage

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.fused.actor import Actor
from zoo_bridge.fused.collecting import collect
from zoo_bridge.policies.sb3.architecture import UntranslatableError


class FusedPPO(PPO):
    """SB3's `PPO`, with policy, game and opponents running in one `lax.scan` for each rollout.

    Callbacks get `on_step` for every step with the usual `locals`, but only after the rollout has
    been played. A saved model loads in plain `PPO`. What cannot be fused is collected by SB3, with
    a warning that says why.
    """

    def collect_rollouts(
        self, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int
    ) -> bool:
        if not _can_fuse(self, env, masked=False):
            return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)
        return collect(self, env, callback, rollout_buffer, n_rollout_steps, masked=False)


class FusedMaskablePPO(MaskablePPO):
    """The same for sb3-contrib's `MaskablePPO`."""

    def collect_rollouts(
        self,
        env: Any,
        callback: Any,
        rollout_buffer: Any,
        n_rollout_steps: int,
        use_masking: bool = True,
    ) -> bool:
        arguments = env, callback, rollout_buffer, n_rollout_steps
        if not _can_fuse(self, env, use_masking):
            return super().collect_rollouts(*arguments, use_masking)
        return collect(self, *arguments, use_masking)


def _can_fuse(model: Any, env: Any, masked: bool) -> bool:
    adapter = env.venv if type(env) is VecTransposeImage else env
    reason = None
    if not isinstance(adapter, SB3Adapter):
        reason = (
            f"its environment is a {type(adapter).__name__} and not the result of zb.to_sb3 "
            "itself. zb.wrappers normalise and stack frames inside the step"
        )
    elif adapter.render_mode == "human" or (adapter._strict and not masked):
        reason = "the environment draws or checks every step on the host"
    elif model.use_sde:
        reason = "gSDE keeps its noise in torch"
    else:
        try:
            Actor(model.policy, masked)
        except UntranslatableError as error:
            reason = f"its policy cannot run in JAX: {error}"
    if reason is not None:
        message = f"{type(model).__name__} collects step by step, as SB3 does, because {reason}."
        warnings.warn(message, stacklevel=2)
    return reason is None
