"""Many copies of a game, one slot for each agent: the part that the two vector APIs share."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from zoo_bridge.adapters.actions import ActionReader
from zoo_bridge.adapters.vectorized import VectorizedAdapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.masks import blanket_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.runner.views import ObservationBatch

_READERS = ("get_wrapper_attr", "has_wrapper_attr")


class SlotAdapter(VectorizedAdapter):
    """Steps all slots at once. Slots are copy-major: `slot = copy * agents + agent`."""

    _ROW = "slot"

    def _attach_slots(self, env: Env) -> None:
        self.agents = tuple(env.agents)
        self.num_copies = self._runner.copies
        self.num_envs = self.num_copies * len(self.agents)
        self._slot_observation_space = copy.deepcopy(env.observation_space(self.agents[0]))
        self._row_actions = copy.deepcopy(env.action_space(self.agents[0]))
        self._typed = self._arrays.typing(self._slot_observation_space)
        self._reader = ActionReader(self._row_actions, "The action", (self.num_envs,))

    def action_masks(self) -> np.ndarray:
        """bool `[num_envs, choices]`: the legal actions now, at least one in every slot."""
        observed = self._runner.latest("action_masks").observed
        if observed.mask is None:
            masks = blanket_mask(self._row_actions, observed.active)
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

    def _columns(self, observed: ObservationBatch) -> dict[str, Any]:
        """The infos, as arrays over the slots."""
        shared, own = self._renamed_infos(observed)
        columns = {**shared, **own, "active": observed.active}
        if observed.global_state is not None:
            columns["global_state"] = self._typed_state(observed.global_state)
        return columns

    def _slot_frames(self) -> list[np.ndarray]:
        return [frame for frame in self._frames(self.num_copies) for _ in self.agents]
