"""Many copies of a game in one step: the part that the vectorized adapters share."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AutoresetMode

from zoo_bridge.adapters.actions import ActionReader
from zoo_bridge.adapters.arrays import ARRAY_KINDS, JaxArrays, map_infos
from zoo_bridge.adapters.base import Adapter
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import (
    InvalidActionError,
    InvalidArgumentError,
    ResetNeededError,
    UnsupportedError,
    unknown_id,
)
from zoo_bridge.core.masks import blanket_mask
from zoo_bridge.runner import Runner
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.placement import Devices
from zoo_bridge.runner.views import ObservationBatch, SlotView

_READERS = ("get_wrapper_attr", "has_wrapper_attr")


class VectorizedAdapter(Adapter):
    """Steps all copies at once, in one kind of array. A subclass lays the results out."""

    num_envs: int  # the rows of each array
    _ROW: str  # what messages call one

    def __init__(
        self,
        env: Env,
        num_envs: int,
        mode: AutoresetMode | str,
        render_mode: str | None,
        strict: bool,
        global_state: bool,
        array: str,
        devices: Devices,
    ) -> None:
        view = self._view(env, global_state)
        if array not in list(ARRAY_KINDS):
            raise unknown_id("kind of array", array, ARRAY_KINDS)
        if global_state and env.state_space is None:
            raise UnsupportedError(f"{env.name} has no global state. Leave global_state unset.")
        try:
            self.autoreset_mode = AutoresetMode(mode)
        except ValueError:
            raise InvalidArgumentError(
                f"autoreset_mode must be a gymnasium.vector.AutoresetMode or one of "
                f"{[known.value for known in AutoresetMode]}, not {mode!r}."
            ) from None
        self._arrays = arrays = ARRAY_KINDS[array]
        arrays.check(devices)
        runner = Runner(env, view, num_envs, self.autoreset_mode, devices, arrays.on_device)
        super().__init__(runner, render_mode, strict)
        self.metadata["autoreset_mode"] = self.autoreset_mode
        if env.state_space is not None:
            self.state_space, self._typed_state = env.state_space, arrays.typing(env.state_space)
        self._declare_spaces(env)

    @property
    def devices(self) -> tuple[jax.Device, ...]:
        """The JAX devices that share the copies."""
        return self._runner.devices

    @abstractmethod
    def _view(self, env: Env, global_state: bool) -> SlotView:
        """How the compiled step lays out its arrays."""

    @abstractmethod
    def _declare_spaces(self, env: Env) -> None:
        """Set `num_envs`, and the spaces that the consumer reads."""

    @abstractmethod
    def _checked(self, actions: PyTree) -> PyTree:
        """The actions as NumPy arrays of the game's dtypes. It raises for any that is wrong."""

    def _play(self, actions: PyTree) -> tuple[StepOutput, dict[str, Any] | None]:
        """The step's output and, if a copy has ended, the last infos that the host has."""
        self._runner.require_running("step")
        last: dict[str, Any] | None
        if isinstance(self._arrays, JaxArrays):
            ready = self._arrays.as_given(self._runner.action_shapes, actions)
            if ready is None or self._strict:
                ready = self._playable(actions)
            output, summary = self._runner.step_on_device(ready)
            if summary.refused:
                self._playable(actions)  # the host's checks word the error
                raise InvalidActionError(f"The actions do not fit the spaces of {self.game.name}.")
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
                f"reset_mask covers only some agents of sub-environment {split.argmax()}. It "
                f"resets as a whole, so set all {by_copy.shape[1]} of its slots or none."
            )
        return by_copy[:, 0]

    def _final_infos(self, info: dict[str, Any], rows: np.ndarray) -> dict[str, np.ndarray]:
        """The infos that only the finished `rows` have."""
        return self.game.annotate(map_infos(lambda column: column[rows], info))

    def _own_keys(self) -> set[str]:
        has_state = self._runner.output_shapes.observed.global_state is not None
        states = ("global_state", "terminal_global_state") if has_state else ()
        return {*super()._own_keys(), "active", *states}


class SlotAdapter(VectorizedAdapter):
    """Steps all slots at once. Slots are copy-major: `slot = copy * agents + agent`."""

    _ROW = "slot"

    def _view(self, env: Env, global_state: bool) -> SlotView:
        SlotView.require_slots(env)
        return SlotView(global_state)

    def _declare_spaces(self, env: Env) -> None:
        self.agents, self.num_copies = tuple(env.agents), self._runner.copies
        self.num_envs = self.num_copies * len(self.agents)
        spaces = env.observation_space(self.agents[0]), env.action_space(self.agents[0])
        self._slot_spaces = [copy.deepcopy(space) for space in spaces]
        self._typed = self._arrays.typing(spaces[0])
        self._reader = ActionReader(spaces[1], "The action", (self.num_envs,))

    def action_masks(self) -> np.ndarray:
        """bool `[num_envs, choices]`: the legal actions now, at least one in every slot."""
        observed = self._runner.latest("action_masks").observed
        if observed.mask is None:
            masks = blanket_mask(self._slot_spaces[1], observed.active)
        else:
            masks = observed.mask.copy()
        return self._arrays.from_host(masks, self.devices)

    def _checked(self, actions: PyTree) -> PyTree:
        checked = self._reader.read(actions)
        if self._strict and (output := self._runner.latest("step")).observed.mask is not None:
            counts = output.observed.active
            if output.final is None:
                counts = counts & ~output.feedback.ended
            self._reader.require_legal(checked, output.observed.mask, counts)
        return checked

    def _called(self, name: str, slots: Sequence[int], args: Any, kwargs: Any) -> list[Any]:
        """Call a method of this adapter or the game once, and give its result for each slot."""
        if name == "action_masks":
            return list(self.action_masks()[np.asarray(slots, int)])
        changes_all = hasattr(self, name) and name not in _READERS and len(slots) != self.num_envs
        if changes_all or name in ("reset", "step", "seed"):
            raise UnsupportedError(
                f"All slots run in one compiled step, so {name!r} cannot be called slot by "
                "slot. Call it on the vector environment itself."
            )
        return [self.get_wrapper_attr(name)(*args, **kwargs)] * len(slots)

    def _info_columns(self, observed: ObservationBatch) -> dict[str, Any]:
        """The infos, as arrays over the slots."""
        shared, own = self._renamed_infos(observed)
        columns = {**shared, **own, "active": observed.active}
        if observed.global_state is not None:
            columns["global_state"] = self._typed_state(observed.global_state)
        return columns

    def _slot_frames(self) -> list[np.ndarray]:
        return [frame for frame in self._frames(self.num_copies) for _ in self.agents]
