"""One rollout: played in one call, then handed to SB3's callback and buffer step by step."""

from typing import Any

import jax
import numpy as np
import torch

from zoo_bridge.adapters.sb3 import PlayedStep
from zoo_bridge.core.errors import InvalidActionError
from zoo_bridge.core.node import PyTree
from zoo_bridge.fused.actor import Actor, Choice
from zoo_bridge.fused.buffering import evaluated, values_of


def collect(model: Any, env: Any, callback: Any, buffer: Any, steps: int, masked: bool) -> bool:
    """As `collect_rollouts`: False if the callback stops the run."""
    model.policy.set_training_mode(False)
    buffer.reset()
    callback.on_rollout_start()
    # Translated only now, since the callback may have changed the weights.
    rollout = _Rollout(model, Actor(model.policy, masked), env, steps)
    arguments = {"self": model, "env": env, "rollout_buffer": buffer, "n_rollout_steps": steps}
    # The games are at the rollout's end now, even if a callback stops the run on the way.
    observation, ended = rollout.seen[-1], rollout.steps[-1].ended
    try:
        for index in range(steps):
            found = rollout.locals_at(index)
            model.num_timesteps += env.num_envs
            callback.update_locals(arguments | found)
            if not callback.on_step():
                return False
            rollout.keep(found, buffer)
    finally:
        model._last_obs, model._last_episode_starts = observation, ended
    buffer.compute_returns_and_advantage(values_of(model.policy, observation), ended)
    callback.on_rollout_end()
    return True


class _Rollout:
    def __init__(self, model: Any, actor: Actor, env: Any, steps: int) -> None:
        self._model, self._env, adapter = model, env, env.unwrapped
        self._transposed = env is not adapter
        # From torch's generator, as SB3's own draws are, so that `seed=` fixes them.
        seed = torch.randint(2**32, (2,)).numpy().astype(np.uint32)
        first = adapter._observation_now()
        self.steps: list[PlayedStep]
        choices, self.steps = adapter._rollout(actor, steps, seed, _require_finite)
        self.seen = [*map(self._as_seen, [first, *(step.observation for step in self.steps)])]
        self._actions = choices.action.astype(model.policy.action_space.dtype)
        self._masks = choices.mask
        before = jax.tree.map(lambda *leaves: np.stack(leaves), *self.seen[:-1])
        self._values, self._log_probs = evaluated(model.policy, before, self._actions, self._masks)

    def locals_at(self, index: int) -> dict[str, Any]:
        """What SB3's own loop holds after that step, under its names."""
        _, rewards, dones, infos = self.steps[index].results()
        for slot in np.flatnonzero(dones) if self._transposed else ():
            infos[slot]["terminal_observation"] = self._as_seen(infos[slot]["terminal_observation"])
        return {
            "n_steps": index,
            "actions": self._actions[index],
            "values": self._values[index, :, None],
            "log_probs": self._log_probs[index],
            "new_obs": self.seen[index + 1],
            "rewards": rewards,
            "dones": dones,
            "infos": infos,
            **self._masks_at(index),
        }

    def keep(self, found: dict[str, Any], buffer: Any) -> None:
        """Add the step that `locals_at` gave to the buffer, as the callback has left it."""
        index, rewards, dones = found["n_steps"], found["rewards"], found["dones"]
        model, step = self._model, self.steps[index]
        # It reads every info, for two keys that only an episode's end has.
        finished = [found["infos"][slot] for slot in np.flatnonzero(dones)]
        model._update_info_buffer(finished, dones[dones])
        if step.truncated.any():
            cut_off = self._as_seen(jax.tree.map(lambda leaf: leaf[step.truncated], step.final))
            rewards[step.truncated] += model.gamma * values_of(model.policy, cut_off).cpu().numpy()
        buffer.add(
            self.seen[index],
            self._actions[index],
            rewards,
            model._last_episode_starts,
            self._values[index],
            self._log_probs[index],
            **self._masks_at(index),
        )
        model._last_obs, model._last_episode_starts = found["new_obs"], dones

    def _masks_at(self, index: int) -> dict[str, Any]:
        return {} if self._masks is None else {"action_masks": self._masks[index]}

    def _as_seen(self, observation: PyTree) -> PyTree:
        return self._env.transpose_observations(observation) if self._transposed else observation


def _require_finite(choices: Choice) -> None:
    if not np.isfinite(choices.action).all():
        raise InvalidActionError(
            "The policy chose NaN or infinite actions, so its weights or observations are not "
            "finite. Lower the learning rate, or check the game with zb.check."
        )
