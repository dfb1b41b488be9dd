"""Many copies of a game in one step: the part that all vectorized adapters share."""

from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from zoo_bridge.adapters.array_kinds import ARRAY_KINDS, JaxArrays
from zoo_bridge.adapters.arrays import map_infos
from zoo_bridge.adapters.base import Adapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    InvalidActionError,
    InvalidArgumentError,
    ResetNeededError,
    UnsupportedError,
    unknown_id,
)
from zoo_bridge.core.node import PyTree
from zoo_bridge.runner import Runner
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.placement import Devices
from zoo_bridge.runner.views import ObservationBatch, ParallelView, SlotView


class VectorizedAdapter(Adapter):
    """Steps all copies at once, in one kind of array. A subclass lays the results out."""

    num_envs: int  # the rows of each array
    _row_actions: Space  # of one row
    _ROW: str  # what messages call one

    def _attach_copies(
        self,
        env: Env,
        view: SlotView | ParallelView,
        copies: int,
        mode: AutoresetMode | str,
        *,
        render_mode: str | None,
        strict: bool,
        array: str,
        devices: Devices,
    ) -> None:
        if array not in list(ARRAY_KINDS):
            raise unknown_id("kind of array", array, ARRAY_KINDS)
        if view.global_state and env.state_space is None:
            raise UnsupportedError(f"{env.name} has no global state. Leave global_state unset.")
        self._arrays = arrays = ARRAY_KINDS[array]
        self.autoreset_mode = _as_autoreset_mode(mode)
        devices = arrays.devices(devices)
        runner = Runner(env, view, copies, self.autoreset_mode, devices, arrays.on_device)
        self._attach(runner, render_mode, strict)
        self.metadata["autoreset_mode"] = self.autoreset_mode
        if env.state_space is not None:
            self.state_space = env.state_space
            self._typed_state = arrays.typing(env.state_space)

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        """The JAX devices that share the copies."""
        return self._runner.devices

    def _checked(self, actions: PyTree) -> PyTree:
        """The actions as NumPy arrays of the game's dtypes. It raises for any that is wrong."""
        raise NotImplementedError

    def _play(self, actions: PyTree) -> tuple[StepOutput, dict[str, Any] | None]:
        """The step's output and, if a copy has ended, the last infos that the host has."""
        self._runner.require_running("step")
        if isinstance(self._arrays, JaxArrays):
            ready = self._arrays.as_given(self._row_actions, actions, self.num_envs)
            if ready is None or self._strict:
                ready = self._playable(actions)
            output, summary = self._runner.step_on_device(ready)
            if summary.refused:
                self._playable(actions)  # the host's checks word the error
                raise InvalidActionError(f"The actions do not fit {self._row_actions}.")
            last = next(iter(summary.infos), {}) if summary.any_ended else None
        else:
            output = self._runner.step(self._playable(actions))
            last = output.in_order[0].info if np.count_nonzero(output.feedback.ended) else None
        self._show()
        return output, last

    def _playable(self, actions: PyTree) -> PyTree:
        checked = self._checked(actions)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            ended = self._runner.latest("step").feedback.ended.reshape(self.num_envs, -1)[:, 0]
            if ended.any():
                raise ResetNeededError(
                    f"The episode in {self._ROW} {ended.argmax()} is over and autoreset is "
                    'disabled. Call reset(options={"reset_mask": terminated | truncated}) first.'
                )
        return checked

    def _chosen_copies(self, options: dict[str, Any] | None) -> np.ndarray | None:
        """The copies that the options of `reset` mark, by row or by copy. None means all."""
        self._check_options([name for name in options or () if name != "reset_mask"])
        if options is None or "reset_mask" not in options:
            return None
        mask, copies = self._arrays.to_host(options["reset_mask"]), self._runner.copies
        if mask.dtype != bool or mask.shape not in ((self.num_envs,), (copies,)):
            raise InvalidArgumentError(
                f"reset_mask must be bools of shape ({self.num_envs},), "
                f"not {mask.dtype} of shape {mask.shape}."
            )
        by_copy = mask.reshape(copies, -1)
        if (split := by_copy.any(axis=1) != by_copy.all(axis=1)).any():
            raise InvalidArgumentError(
                f"reset_mask covers only some agents of copy {split.argmax()}. A copy resets as a "
                f"whole, so set all {by_copy.shape[1]} of its slots or none."
            )
        return by_copy[:, 0]

    def _final_infos(self, info: dict[str, Any], rows: np.ndarray) -> dict[str, np.ndarray]:
        """The infos that only the finished `rows` have."""
        return self.game.annotate(map_infos(lambda column: column[rows], info))

    def _own_keys(self, observed: ObservationBatch) -> set[str]:
        states = () if observed.global_state is None else ("global_state", "terminal_global_state")
        return {*super()._own_keys(observed), "active", *states}


def _as_autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InvalidArgumentError(
            f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of "
            f"{[known.value for known in AutoresetMode]}, not {mode!r}."
        ) from None
