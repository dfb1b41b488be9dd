"""Checks actions on the host, because JAX would clamp a bad index without a word."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, Tuple

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import InvalidActionError
from zoo_bridge.core.masks import split_mask
from zoo_bridge.core.spaces import bounds, device_dtype

_INTEGERS = int, np.int64, np.int32


class ActionReader:
    """Turns what a user sent into arrays of the game's dtypes, or says what is wrong with it."""

    def __init__(
        self, space: Space, who: str, batch: tuple[int, ...] = (), row: str = "slot"
    ) -> None:
        self._space, self._who, self._batch, self._row = space, who, batch, row
        self._parts: dict[Any, ActionReader] | None = None
        self._choices = range(0)
        if isinstance(space, Dict | Tuple):
            parts = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
            self._parts = {
                key: ActionReader(part, f"{who}[{key!r}]", batch, row) for key, part in parts
            }
            return
        self._shape = (*batch, *(space.shape or ()))
        self._dtype = device_dtype(space)
        self._low, self._high = bounds(space)
        if self._dtype.kind in "iu":  # an int64 space is int32 on the device
            limits = np.iinfo(self._dtype)
            self._low, self._high = (
                np.clip(side, limits.min, limits.max) for side in bounds(space)
            )
        if isinstance(space, Discrete):
            self._choices = range(int(self._low), int(self._high) + 1)

    def read(self, action: PyTree) -> PyTree:
        """The checked action. A single choice that came as an integer stays one."""
        if type(action) in _INTEGERS and not self._batch and int(action) in self._choices:
            return int(action)
        if self._parts is not None:
            return self._read_parts(self._parts, action)
        array = self._as_array(action)
        if self._are_all_choices(array):
            return array.astype(self._dtype)
        if self._dtype.kind == "f":
            with np.errstate(over="ignore"):
                array = array.astype(self._dtype)
            self._refuse_any(~np.isfinite(array), array, "is not finite")
            return array
        if array.dtype.kind == "f":
            self._refuse_any(array != np.floor(array), array, "is not a whole number")
        self._refuse_any((array < self._low) | (array > self._high), array, "is out of range")
        return array.astype(self._dtype)

    def require_legal(
        self, action: np.ndarray, mask: np.ndarray, counts: np.ndarray | bool = True
    ) -> None:
        """Refuse a checked action that its mask rules out, wherever the action `counts`."""
        action = np.asarray(action)
        choices = (action - self._low).reshape(*self._batch, -1)
        for component, legal in enumerate(split_mask(self._space, mask)):
            chosen = choices[..., component]
            masked = ~np.take_along_axis(legal, chosen[..., None], -1)[..., 0] & counts
            if masked.any():
                where = tuple(np.argwhere(masked)[0])
                allowed = np.flatnonzero(legal[where]) + self._low.ravel()[component]
                raise InvalidActionError(
                    f"{self._place(where)} is {action[where]}, which is masked out, and "
                    f"strict=True refuses that. Legal now: {allowed.tolist()}."
                )

    def _read_parts(self, parts: dict[Any, "ActionReader"], action: PyTree) -> PyTree:
        if isinstance(self._space, Dict):
            if isinstance(action, Mapping) and action.keys() == parts.keys():
                return {key: part.read(action[key]) for key, part in parts.items()}
        elif isinstance(action, tuple | list) and len(action) == len(parts):
            return tuple(part.read(action[key]) for key, part in parts.items())
        raise InvalidActionError(f"{self._who} must have the parts of {self._space}: {action!r}.")

    def _are_all_choices(self, array: np.ndarray) -> bool:
        """The usual case, quickly: `argmin` and `argmax` start up far sooner than `min` does."""
        choices, flat = self._choices, array.ravel()
        if not choices or array.dtype.kind != "i":
            return False
        return flat.item(flat.argmin()) in choices and flat.item(flat.argmax()) in choices

    def _as_array(self, action: PyTree) -> np.ndarray:
        if hasattr(action, "detach"):  # a torch tensor, perhaps on a GPU or with a gradient
            action = action.detach().cpu()
        try:
            array = np.asarray(action)
        except (TypeError, ValueError):
            array = np.empty(0, object)
        if array.dtype.kind not in "biuf":
            raise InvalidActionError(
                f"{self._who} must be numbers from {self._space}, not {action!r}."
            )
        if array.shape == self._shape:
            return array
        if array.shape == (*self._shape, 1) or self._shape == (*array.shape, 1):
            return array.reshape(self._shape)
        slots = f", for each of {self._batch[0]} {self._row}s" if self._batch else ""
        raise InvalidActionError(
            f"{self._who} has shape {array.shape}, but needs {self._shape}: "
            f"one action from {self._space}{slots}."
        )

    def _refuse_any(self, wrong: np.ndarray, array: np.ndarray, fault: str) -> None:
        if wrong.any():
            where = tuple(np.argwhere(wrong)[0])[: len(self._batch)]
            raise InvalidActionError(
                f"{self._place(where)} is {array[where]}, which {fault}. "
                f"Actions come from {self._space}."
            )

    def _place(self, where: tuple[int, ...]) -> str:
        return f"{self._who} in {self._row} {where[0]}" if where else self._who
