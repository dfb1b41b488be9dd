"""Gymnasium's vector API, with arrays that stay on the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from zoo_bridge.adapters import array_kinds
from zoo_bridge.adapters.array_kinds import DeviceArray, JaxArrays, TorchArrays
from zoo_bridge.adapters.arrays import spread, with_presence
from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.vector import VectorAdapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import InvalidActionError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.seeds import Seeds
from zoo_bridge.runner.placement import Devices
from zoo_bridge.runner.views import ObservationBatch

# Pickled adapters of version 1 look for these two here.
_as_it_is, _in_dtype = array_kinds._as_it_is, array_kinds._in_dtype


class JaxVectorAdapter(VectorAdapter):
    """`zb.to_vector(..., array="jax")`."""

    _on_device = True
    _arrays = JaxArrays()

    def __init__(self, env: Env, num_envs: int, mode: AutoresetMode | str, **options: Any) -> None:
        super().__init__(env, num_envs, mode, **options)
        self._all_slots: DeviceArray = None

    @all_or_nothing
    def step(
        self, actions: PyTree
    ) -> tuple[PyTree, DeviceArray, DeviceArray, DeviceArray, dict[str, Any]]:
        self._runner.require_running("step")
        ready = (
            None
            if self._strict
            else self._arrays.as_given(self._slot_action_space, actions, self.num_envs)
        )
        output, summary = self._runner.step_on_device(
            self._checked(actions) if ready is None else ready
        )
        if summary.refused:
            self._checked(actions)  # the host's checks word the error
            raise InvalidActionError(f"The actions do not fit {self._slot_action_space}.")
        self._show()
        observed, feedback, final = self._arrays.handed(output)
        infos = with_presence(self._infos(observed), self._everywhere(), self._arrays.own)
        if summary.any_ended:
            ended = feedback.ended
            endings: dict[str, Any] = {}
            if summary.infos:
                slots = np.flatnonzero(self._arrays.to_host(ended))
                endings = spread(self._notes(summary.infos[0], slots), slots, self.num_envs)
            if final is not None:
                endings = {
                    "final_obs": self._typed(final.observation),
                    "final_info": {**self._infos(final), **endings},
                }
            marked = with_presence(endings, ended, self._arrays.own)
            infos.update(marked, **{key: endings[key] for key in endings.keys() & {"final_obs"}})
        observation = self._typed(observed.observation)
        return observation, feedback.reward, feedback.terminated, feedback.truncated, infos

    def action_masks(self) -> DeviceArray:
        return self._from_host(super().action_masks())

    def _reset(self, seed: Seeds, chosen: np.ndarray | None) -> tuple[PyTree, dict[str, Any]]:
        observed = self._arrays.handed(self._runner.reset(seed, chosen)).observed
        present = self._from_host(self._slots_of(chosen))
        observation = self._typed(observed.observation)
        return observation, with_presence(self._infos(observed), present, self._arrays.own)

    def _chosen_copies(self, reset_mask: DeviceArray) -> np.ndarray:
        return super()._chosen_copies(self._arrays.to_host(reset_mask))

    def _infos(self, observed: ObservationBatch) -> dict[str, Any]:
        infos = self._columns(observed)
        return infos if observed.mask is None else {**infos, "action_mask": observed.mask}

    def _everywhere(self) -> DeviceArray:
        if self._all_slots is None:
            self._all_slots = self._from_host(self._every_slot)
        return self._all_slots

    def _from_host(self, array: np.ndarray) -> DeviceArray:
        return self._arrays.from_host(array, self.devices)

    def _typing(self, space: Space) -> Callable[[PyTree], PyTree]:
        return self._arrays.typing(space)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_all_slots": None}


class TorchVectorAdapter(JaxVectorAdapter):
    """`zb.to_vector(..., array="torch")`: the same memory, as tensors."""

    _arrays = TorchArrays()

    def __init__(
        self, env: Env, num_envs: int, mode: AutoresetMode | str, devices: Devices, **options: Any
    ) -> None:
        super().__init__(env, num_envs, mode, devices=self._arrays.devices(devices), **options)
