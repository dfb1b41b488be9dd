"""Gymnasium's vector API."""

import functools
from numbers import Real
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from zoo_bridge.adapters import attributes
from zoo_bridge.adapters.arrays import rows, spread, with_presence
from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.vectorized import SlotAdapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import whole_number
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
        array: str = "numpy",
        devices: Devices = None,
    ) -> None:
        SlotView.require_slots(env)
        self._attach_copies(
            env,
            SlotView(global_state=global_state),
            num_envs,
            autoreset_mode,
            render_mode=render_mode,
            strict=strict,
            array=array,
            devices=devices,
        )
        self._attach_slots(env)
        self.single_observation_space = self._slot_observation_space
        self.single_action_space = self._row_actions
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @all_or_nothing
    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[PyTree, dict[str, Any]]:
        arrays, chosen = self._arrays, self._chosen_copies(options)
        observed = arrays.handed(self._runner.reset(seed, chosen).observed)
        present = self._every_slot
        if chosen is not None:
            present = arrays.from_host(chosen.repeat(len(self.agents)), self.devices)
        if isinstance(seed, Real):
            VectorEnv.reset(self, seed=whole_number("seed", seed, minimum=0))
        self._show()
        infos = with_presence(self._infos(observed), present, arrays.own)
        return self._typed(observed.observation), infos

    @all_or_nothing
    def step(self, actions: PyTree) -> tuple[PyTree, Any, Any, Any, dict[str, Any]]:
        output, last = self._play(actions)
        observed, feedback, final = self._arrays.handed(output)
        infos = with_presence(self._infos(observed), self._every_slot, self._arrays.own)
        if last is not None:
            infos.update(self._ending_infos(last, final, feedback.ended))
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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_every_slot"}

    @functools.cached_property
    def _every_slot(self) -> Any:
        return self._arrays.from_host(np.ones(self.num_envs, bool), self.devices)

    def _infos(self, observed: ObservationBatch) -> dict[str, Any]:
        infos = self._columns(observed)
        if observed.mask is not None:
            infos["action_mask"] = self._arrays.as_mask(observed.mask)
        return infos

    def _ending_infos(
        self, last: dict[str, Any], final: ObservationBatch | None, ended: Any
    ) -> dict[str, Any]:
        """What the slots that have `ended` add to the infos, from their `last` ones."""
        arrays, endings = self._arrays, {}
        if last or not arrays.on_device:
            slots = np.flatnonzero(arrays.to_host(ended))
            endings = spread(self._final_infos(last, slots), slots, self.num_envs)
        if final is None:
            return with_presence(endings, ended, arrays.own)
        final_obs = self._typed(final.observation)
        if not arrays.on_device:  # Gymnasium's form: an object for each finished slot
            finished = np.fromiter(rows(final_obs, slots), object, len(slots))
            final_obs = np.full(self.num_envs, None, object)
            final_obs[slots] = finished
        marked = with_presence({"final_info": self._infos(final) | endings}, ended, arrays.own)
        return {"final_obs": final_obs, "_final_obs": arrays.own(ended), **marked}
