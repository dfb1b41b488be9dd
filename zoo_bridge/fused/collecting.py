"""One rollout: played in one call, then handed to SB3's callbacks, wrappers and buffer."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import jax
import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import callbacks
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import InvalidActionError
from zoo_bridge.core.learnable import wrappers_of
from zoo_bridge.fused.checks import check_rollout, torch_step
from zoo_bridge.fused.networks import Batch, HiddenState, translate, weights_of
from zoo_bridge.fused.rollout import (
    Actor,
    ActorState,
    RolloutEnd,
    RolloutOptions,
    Transition,
    played,
)
from zoo_bridge.fused.update import compute_gae
from zoo_bridge.fused.vec_wrappers import ObservationPipeline
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.torch_state import as_array

HIDDEN_STATES = (("hidden_states_pi", "cell_states_pi"), ("hidden_states_vf", "cell_states_vf"))
# These never read a step's `locals`. By exact type, since a subclass may.
_CALLBACKS_WITHOUT_LOCALS = (
    *(callbacks.CallbackList, callbacks.ConvertCallback, callbacks.EveryNTimesteps),
    *(callbacks.CheckpointCallback, callbacks.ProgressBarCallback),
    *(callbacks.EvalCallback, MaskableEvalCallback),
    *(callbacks.StopTrainingOnRewardThreshold, callbacks.StopTrainingOnNoModelImprovement),
)


class Extras(NamedTuple):
    """What a rollout has for the update and SB3's buffer has no place for, by step."""

    active: np.ndarray | None = None
    global_states: np.ndarray | None = None
    action_masks: np.ndarray | None = None  # of an LSTM policy


def play_rollout(
    model: Any, env: VecEnv, callback: callbacks.BaseCallback, steps: int, masked: bool
) -> "Rollout":
    """Play all steps in one call. After an `UntranslatableError`, the games are as they were."""
    policy, adapter, wrappers = model.policy, cast(SB3Adapter, env.unwrapped), wrappers_of(env)
    recurrent = hasattr(policy, "lstm_actor")
    batch = Batch(
        model._last_obs, masked, env.num_envs * recurrent, getattr(policy, "state_dim", 0)
    )
    network, tensors = translate(policy, batch, acting=True)
    key = network, batch.form
    model._require_not_refuted(key)
    observed = adapter._runner.output_shapes.observed
    stretch = model.sde_sample_freq if model.sde_sample_freq > 0 else steps
    options = RolloutOptions(
        steps=steps,
        action_space=model.action_space,
        rescale=policy.squash_output and not recurrent,  # as in sb3-contrib
        noise_steps=stretch if len(network.noise_shape) == 2 else 0,
        masked=masked,
        state_space=adapter.state_space if model.critic == "global" else None,
        agents=len(adapter.agents),
        keeps_outputs=reads_locals(callback)
        or any(type(wrapper) is not VecTransposeImage for wrapper in wrappers)
        or "is_success" in {*observed.info, *observed.agent_info},
    )
    hidden = jax.tree.map(as_array, tuple(map(tuple, model._last_lstm_states))) if recurrent else ()
    starts = np.asarray(model._last_episode_starts, bool)
    start = ActorState(None, None, starts, hidden, ObservationPipeline(wrappers))

    def check(history: Transition) -> None:
        history = history._replace(output=None)
        _require_finite(policy, history, starts)
        model._verified(key, lambda: check_rollout(policy, history, starts))

    # From torch's generator, as SB3's own draws are, so that `seed=` fixes them.
    seed = torch.randint(2**32, (2,)).numpy().astype(np.uint32)
    actor = Actor(network, weights_of(tensors), options, start, seed)
    return Rollout(model, env, callback, options, *adapter._runner.rollout(actor, check))


class Rollout:
    """Steps that are played, and that SB3's callbacks, wrappers and buffer have yet to see."""

    def __init__(
        self,
        model: Any,
        env: VecEnv,
        callback: callbacks.BaseCallback,
        options: RolloutOptions,
        history: Transition,
        ending: RolloutEnd,
    ) -> None:
        self._model, self._env, self._callback = model, env, callback
        self._adapter = cast(SB3Adapter, env.unwrapped)
        self._options, self._steps, self._masked = options, options.steps, options.masked
        self._history, self._ending = history, ending

    def fill(self, buffer: Any) -> bool:
        """Call `on_step` for each step, and fill the buffer. False if a callback stops the run."""
        model, history = self._model, self._history
        arguments = {"self": model, "env": self._env, "callback": self._callback}
        arguments |= {"rollout_buffer": buffer, "n_rollout_steps": self._steps}
        self._callback.update_locals(arguments | {"use_masking": self._masked})
        fill = self._step_by_step if self._options.keeps_outputs else self._all_at_once
        if not fill(buffer):
            return False
        masks = history.decision.action_masks
        if masks is not None and not history.hidden:
            buffer.action_masks, masks = masks.astype(np.float32), None
        model._extras = Extras(*_owned((history.decision.active, history.global_state, masks)))
        values = np.vstack([buffer.values, self._ending.values])
        starts = np.vstack([buffer.episode_starts, model._last_episode_starts], dtype=np.float32)
        discounts = np.float32(buffer.gamma), np.float32(buffer.gae_lambda)
        buffer.advantages = np.array(compute_gae(buffer.rewards, values, starts, *discounts))
        buffer.returns = buffer.advantages + buffer.values
        last = {"n_steps": self._steps, "values": self._tensor(self._ending.values[:, None])}
        self._callback.update_locals(last)
        return True

    def _all_at_once(self, buffer: Any) -> bool:
        """Fill the buffer from whole arrays, where no callback or wrapper reads single steps."""
        model, history = self._model, self._history
        decision, feedback = history.decision, history.feedback
        ended = feedback.ended
        buffer.observations = _like(buffer.observations, history.observation)
        buffer.actions = _like(buffer.actions, decision.actions)
        buffer.values, buffer.log_probs = _owned((decision.values, decision.log_probs))
        buffer.rewards = _like(buffer.rewards, feedback.reward + model.gamma * history.final_values)
        buffer.episode_starts[0], buffer.episode_starts[1:] = model._last_episode_starts, ended[:-1]
        for names, states in zip(HIDDEN_STATES, history.hidden, strict=False):
            vars(buffer).update(zip(names, _owned(states), strict=True))
        buffer.pos, buffer.full = self._steps, True
        if feedback.totals is not None:
            latest = np.flatnonzero(ended)[-model._stats_window_size :]
            totals = (total.ravel()[latest] for total in feedback.totals)
            model.ep_info_buffer.extend(self._adapter._episodes(*totals))
        observation = _typed(model.observation_space, self._ending.observation)
        self._move_on(observation, ended[-1], self._ending.hidden)
        for _ in range(self._steps):
            model.num_timesteps += self._env.num_envs
            if not self._callback.on_step():
                return False
        return True

    def _step_by_step(self, buffer: Any) -> bool:
        """SB3's own loop, over steps that are already played."""
        model, found = self._model, self._locals()
        buffer.observations = jax.tree.map(_widened, buffer.observations, self._ending.observation)
        for step in found:
            model.num_timesteps += self._env.num_envs
            self._callback.update_locals(step)
            if not self._callback.on_step():
                # The games are at the rollout's end, so the wrappers must get there too.
                *_, last = step, *found
                self._move_on(last["new_obs"], last["dones"], self._ending.hidden)
                return False
            self._keep(step, buffer)
        return True

    def _locals(self) -> Iterator[dict[str, Any]]:
        """The local variables of SB3's `collect_rollouts` after each step, for callbacks."""
        model, history, space = self._model, self._history, self._model.action_space
        decision = history.decision
        actions = decision.actions.astype(space.dtype).reshape(self._steps, -1, *space.shape)
        clipped = played(self._options, actions)
        values, log_probs = (
            self._tensor(decision.values[..., None]),
            self._tensor(decision.log_probs),
        )
        structure: Any
        columns, structure = jax.tree.flatten(history.output)
        for index in range(self._steps):
            output = structure.unflatten([column[index, ...].copy() for column in columns])
            if output.observed.observation is None:
                observed = output.observed._replace(observation=_owned(self._seen_at(index + 1)))
                output = output._replace(observed=observed)
            self._adapter.replay(output)
            results = self._env.step(clipped[index])
            step: dict[str, object] = dict(
                zip(("new_obs", "rewards", "dones", "infos"), results, strict=True)
            )
            # A callback may have played on these games since `_last_obs` was set.
            model._last_obs = _like(results[0], self._seen_at(index))
            step |= {"n_steps": index, "obs_tensor": obs_as_tensor(model._last_obs, model.device)}
            step |= {"actions": actions[index], "clipped_actions": clipped[index]}
            step |= {"values": values[index], "log_probs": log_probs[index]}
            if self._masked:
                step["action_masks"] = decision.action_masks[index].copy()
            if history.hidden:
                step["episode_starts"] = self._tensor(model._last_episode_starts).float()
                step["lstm_states"] = self._lstm_states(self._hidden_after(index))
            yield step

    def _keep(self, step: dict[str, Any], buffer: Any) -> None:
        """Add a step to the buffer, as the callback has left it."""
        model, rewards, dones = self._model, step["rewards"], step["dones"]
        # It reads every info, for two keys that only an episode's end has.
        model._update_info_buffer(
            [step["infos"][slot] for slot in np.flatnonzero(dones)], dones[dones]
        )
        rewards += model.gamma * self._history.final_values[step["n_steps"]]
        memory = {"lstm_states": model._last_lstm_states} if self._history.hidden else {}
        seen = _like(step["new_obs"], self._seen_at(step["n_steps"]))
        before = seen, step["actions"], rewards, model._last_episode_starts
        buffer.add(*before, step["values"], step["log_probs"], **memory)
        model._last_obs, model._last_episode_starts = step["new_obs"], dones
        if memory:
            model._last_lstm_states = step["lstm_states"]

    def _move_on(self, observation: PyTree, ended: np.ndarray, hidden: HiddenState) -> None:
        self._model._last_obs, self._model._last_episode_starts = observation, ended
        if hidden:
            self._model._last_lstm_states = self._lstm_states(hidden)

    def _seen_at(self, index: int) -> PyTree:
        if index == self._steps:
            return self._ending.observation
        return jax.tree.map(operator.itemgetter(index), self._history.observation)

    def _hidden_after(self, index: int) -> HiddenState:
        if index + 1 == self._steps:
            return self._ending.hidden
        return jax.tree.map(lambda states: states[index + 1], self._history.hidden)

    def _lstm_states(self, hidden: HiddenState) -> RNNStates:
        return RNNStates(*jax.tree.map(self._tensor, hidden))

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array)).to(self._model.device)


def reads_locals(callback: callbacks.BaseCallback | None) -> bool:
    """Whether the callback may look at single steps."""
    if callback is None or not getattr(callback, "_reads_locals", True):
        return False
    if type(callback) not in _CALLBACKS_WITHOUT_LOCALS:
        return True
    children = [getattr(callback, name, None) for name in ("callback", "callback_on_new_best")]
    return any(map(reads_locals, [*children, *getattr(callback, "callbacks", ())]))


def _owned(arrays: PyTree) -> PyTree:
    """Copies that a callback may change."""
    return jax.tree.map(np.array, arrays)


def _like(model: PyTree, arrays: PyTree) -> PyTree:
    """Copies of `arrays` in the dtypes and shapes of `model`."""
    if isinstance(model, dict):
        return {key: _like(part, arrays[key]) for key, part in model.items()}
    return arrays.astype(model.dtype).reshape(model.shape)


def _widened(stored: np.ndarray, shown: np.ndarray) -> np.ndarray:
    """`VecNormalize` makes floats of whole numbers, but SB3's buffer has the space's dtype."""
    narrow = shown.dtype.kind == "f" and stored.dtype.kind != "f"
    return np.zeros(stored.shape, np.float32) if narrow else stored


def _typed(space: Space, observation: PyTree) -> PyTree:
    if isinstance(space, Dict):
        return {key: observation[key].astype(part.dtype) for key, part in space.items()}
    return observation.astype(space.dtype)


def _require_finite(policy: Any, history: Transition, starts: np.ndarray) -> None:
    outputs = history.decision.values, history.decision.log_probs, history.final_values
    if all(np.isfinite(output).all() for output in outputs):
        return
    if all(np.isfinite(as_array(weight)).all() for weight in policy.parameters()):
        # JAX gives NaN for an index that torch refuses, so torch is asked.
        index = int(np.isfinite(outputs).all(axis=(0, 2)).argmin())
        step = jax.tree.map(operator.itemgetter(index), history)
        found = {}
        with contextlib.suppress(ValueError):  # a distribution's, for NaN
            found = torch_step(policy, step, history.feedback.ended[index - 1] if index else starts)
        if found and all(found[name].isfinite().all() for name in ("values", "log_probs")):
            raise UntranslatableError("it gives NaN or infinity in JAX, and not in torch")
    raise InvalidActionError(
        "The policy gave NaN or infinite outputs, so its weights or observations are not "
        "finite. Lower the learning rate, or check the game with zb.check."
    )
