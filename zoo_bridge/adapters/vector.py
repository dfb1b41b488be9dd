"""Gymnasium's vector API."""

from numbers import Real
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from zoo_bridge.adapters import attributes
from zoo_bridge.adapters.arrays import rows, spread, with_presence
from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.slots import SlotAdapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidArgumentError, ResetNeededError, whole_number
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.seeds import Seeds
from zoo_bridge.runner.placement import Devices
from zoo_bridge.runner.views import ObservationBatch, SlotView


class VectorAdapter(SlotAdapter, VectorEnv):
    """A game as a `gymnasium.vector.VectorEnv`; see `zb.to_vector`."""

    def __init__(
        self,
        env: Env,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        *,
        render_mode: str | None = None,
        strict: bool = False,
        global_state: bool = False,
        devices: Devices = None,
    ) -> None:
        SlotView.require_slots(env)
        mode = as_autoreset_mode(autoreset_mode)
        self._attach_slots(
            env,
            num_envs,
            mode,
            render_mode=render_mode,
            strict=strict,
            global_state=global_state,
            devices=devices,
        )
        self.autoreset_mode = self.metadata["autoreset_mode"] = mode
        self._every_slot = np.ones(self.num_envs, bool)
        self.single_observation_space = self._slot_observation_space
        self.single_action_space = self._slot_action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @all_or_nothing
    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[PyTree, dict[str, Any]]:
        self._warn_of([name for name in options or () if name != "reset_mask"])
        chosen = None
        if options is not None and "reset_mask" in options:
            chosen = self._chosen_copies(options["reset_mask"])
        first = self._reset(seed, chosen)
        if isinstance(seed, Real):
            VectorEnv.reset(self, seed=whole_number("seed", seed, minimum=0))
        self._show()
        return first

    @all_or_nothing
    def step(
        self, actions: PyTree
    ) -> tuple[PyTree, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        observed, feedback, final = self._runner.step(self._checked(actions))
        self._show()
        infos = with_presence(self._infos(observed), self._slots_of(None))
        if np.count_nonzero(done := feedback.ended):
            infos.update(with_presence(self._ending_infos(observed, final, done), done))
        observation = self._typed(observed.observation)
        return observation, feedback.reward, feedback.terminated, feedback.truncated, infos

    def render(self) -> tuple[np.ndarray, ...] | None:
        """A frame for each slot. The window of `"human"` shows the first copy."""
        self._show()
        return tuple(self._slot_frames()) if self.render_mode == "rgb_array" else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """For each slot, an attribute of this adapter or the game, or a method's result."""
        if name == "render":
            return self.render() or (None,) * self.num_envs
        if not callable(value := self.get_wrapper_attr(name)):
            return (value,) * self.num_envs
        return tuple(self._called(name, range(self.num_envs), args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        raise attributes.cannot_set(name)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_runner"):  # VectorEnv closes even what failed to construct
            self._release()

    def _reset(self, seed: Seeds, chosen: np.ndarray | None) -> tuple[PyTree, dict[str, Any]]:
        observed = self._runner.reset(seed, chosen).observed
        infos = with_presence(self._infos(observed), self._slots_of(chosen))
        return self._typed(observed.observation), infos

    def _checked(self, actions: PyTree) -> PyTree:
        checked = super()._checked(actions)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._require_no_finished_copy()
        return checked

    def _slots_of(self, copies: np.ndarray | None) -> np.ndarray:
        return self._every_slot if copies is None else copies.repeat(len(self.agents))

    def _infos(self, observed: ObservationBatch) -> dict[str, Any]:
        infos = self._columns(observed)
        if observed.mask is not None:
            infos["action_mask"] = observed.mask.view(np.int8)
        return infos

    def _ending_infos(
        self, observed: ObservationBatch, final: ObservationBatch | None, done: np.ndarray
    ) -> dict[str, Any]:
        slots = np.flatnonzero(done)
        notes = spread(self._notes((final or observed).info, slots), slots, self.num_envs)
        if final is None:
            return notes
        final_obs = np.full(self.num_envs, None, object)
        observations = rows(self._typed(final.observation), slots)
        final_obs[slots] = np.fromiter(observations, object, len(slots))
        return {"final_obs": final_obs, "final_info": {**self._infos(final), **notes}}

    def _chosen_copies(self, reset_mask: np.ndarray) -> np.ndarray:
        mask = np.asarray(reset_mask)
        if mask.dtype != bool or mask.shape not in ((self.num_envs,), (self.num_copies,)):
            raise InvalidArgumentError(
                f"reset_mask must be bools of shape ({self.num_envs},), "
                f"not {mask.dtype} of shape {mask.shape}."
            )
        by_copy = mask.reshape(self.num_copies, -1)
        if (split := by_copy.any(axis=1) != by_copy.all(axis=1)).any():
            raise InvalidArgumentError(
                f"reset_mask covers only some agents of copy {split.argmax()}. A copy resets as a "
                f"whole, so set all {len(self.agents)} of its slots or none."
            )
        return by_copy[:, 0]

    def _require_no_finished_copy(self) -> None:
        if (done := self._runner.latest("step").feedback.ended).any():
            raise ResetNeededError(
                f"The episode in slot {done.argmax()} is over and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) first.'
            )


def as_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidArgumentError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of "
            f"{[known.value for known in AutoresetMode]}, not {mode!r}."
        ) from None
