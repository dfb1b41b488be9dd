"""SB3's algorithms with `collect_rollouts` replaced, and nothing else."""

import warnings
from typing import Any

import jax
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecTransposeImage

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.core.errors import InvalidActionError
from zoo_bridge.core.node import PyTree
from zoo_bridge.fused.actor import Actor, Choice
from zoo_bridge.fused.buffering import evaluated, values_of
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
        return _collect(self, env, callback, rollout_buffer, n_rollout_steps, masked=False)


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
        return _collect(self, *arguments, use_masking)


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


def _collect(
    model: Any, env: Any, callback: Any, rollout_buffer: Any, n_rollout_steps: int, masked: bool
) -> bool:
    policy, adapter = model.policy, env.unwrapped
    policy.set_training_mode(False)
    rollout_buffer.reset()
    callback.on_rollout_start()

    def as_seen(observation: PyTree) -> PyTree:
        return observation if env is adapter else env.transpose_observations(observation)

    # From torch's generator, as SB3's own draws are, so that `seed=` fixes them.
    seed = torch.randint(2**32, (2,)).numpy().astype(np.uint32)
    first = as_seen(adapter._observation_now())
    choices, steps = adapter._rollout(Actor(policy, masked), n_rollout_steps, seed, _require_finite)
    actions = choices.action.astype(policy.action_space.dtype)
    seen = [first, *(as_seen(step.observation) for step in steps)]
    before = jax.tree.map(lambda *leaves: np.stack(leaves), *seen[:-1])
    values, log_probs = evaluated(policy, before, actions, choices.mask)
    # The games are at the rollout's end now, even if a callback stops the run on the way.
    last = seen[-1], steps[-1].ended
    try:
        for n_steps, step in enumerate(steps):
            _, rewards, dones, infos = step.results()
            new_obs = seen[n_steps + 1]
            if env is not adapter:
                for slot in np.flatnonzero(dones):
                    infos[slot]["terminal_observation"] = as_seen(
                        infos[slot]["terminal_observation"]
                    )
            masks = {} if choices.mask is None else {"action_masks": choices.mask[n_steps]}
            model.num_timesteps += env.num_envs
            callback.update_locals(
                {
                    "self": model,
                    "env": env,
                    "rollout_buffer": rollout_buffer,
                    "n_rollout_steps": n_rollout_steps,
                    "n_steps": n_steps,
                    "actions": actions[n_steps],
                    "values": values[n_steps, :, None],
                    "log_probs": log_probs[n_steps],
                    "new_obs": new_obs,
                    "rewards": rewards,
                    "dones": dones,
                    "infos": infos,
                    **masks,
                }
            )
            if not callback.on_step():
                return False
            # It reads every info, for two keys that only an episode's end has.
            model._update_info_buffer([infos[slot] for slot in np.flatnonzero(dones)], dones[dones])
            if step.truncated.any():
                cut_off = as_seen(jax.tree.map(lambda x, s=step: x[s.truncated], step.final))
                rewards[step.truncated] += model.gamma * values_of(policy, cut_off).cpu().numpy()
            rollout_buffer.add(
                seen[n_steps],
                actions[n_steps],
                rewards,
                model._last_episode_starts,
                values[n_steps],
                log_probs[n_steps],
                **masks,
            )
            model._last_obs, model._last_episode_starts = new_obs, dones
    finally:
        model._last_obs, model._last_episode_starts = last
    rollout_buffer.compute_returns_and_advantage(values_of(policy, last[0]), last[1])
    callback.on_rollout_end()
    return True


def _require_finite(choices: Choice) -> None:
    if not np.isfinite(choices.action).all():
        raise InvalidActionError(
            "The policy chose NaN or infinite actions, so its weights or observations are not "
            "finite. Lower the learning rate, or check the game with zb.check."
        )
