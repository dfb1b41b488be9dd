"""What a policy saw in training, and whether a game shows it the same."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import Space

from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.spaces import bounds, space_leaves

Wrappers = Sequence[Mapping[str, Any]]  # as `wrappers_in_play` gives them

RUNNING = "RunningNormalizeObservation"
# By the bounds that they leave by default, the wrappers that no shape shows.
SCALING_WRAPPERS = {10.0: RUNNING, 1.0: "NormalizeObservation"}
_INSIST = "To play it as it is all the same, use from_sb3(..., check_wrappers=False)."


@dataclasses.dataclass(frozen=True)
class Inputs:
    """The record that a policy carries of how its observations and actions were shaped.

    Attributes:
        wrappers: From the inside out, without a normalizer that the policy applies by itself.
            None where they are not known.
        masked: It trained with action masks.
        statistics: Of a `RunningNormalizeObservation` among the `wrappers`.
        scaled_to: Where the wrappers are not known, a key of `SCALING_WRAPPERS` if that bounds all
            its observations.
    """

    wrappers: Wrappers | None = None
    masked: bool = False
    statistics: Mapping[str, PyTree] = dataclasses.field(default_factory=dict)
    scaled_to: float = 0.0

    def as_json(self) -> dict[str, Any]:
        return {"wrappers": self.wrappers, "masked": self.masked, "scaled_to": self.scaled_to}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """The inverse of `as_json`. It raises a built-in error for anything else."""
        wrappers = fields.get("wrappers")
        if wrappers is not None:
            wrappers = [
                {"name": str(one["name"]), "arguments": dict(one["arguments"])}
                | ({"own": True} if one.get("own") else {})
                for one in wrappers
            ]
        return cls(wrappers, bool(fields.get("masked")), {}, float(fields.get("scaled_to", 0)))

    def require_wrappers(
        self, given: Wrappers, subject: str, where: str, insist: str = _INSIST
    ) -> None:
        """Refuse a game whose wrappers would show the policy something else."""
        if self.wrappers is None or _by_kind(self.wrappers) == _by_kind(given):
            return
        remedy = (
            "Use the game in the wrappers that it trained with, and put them inside "
            f"OpponentWrapper if there is one. {insist}"
        )
        if any(one.get("own") for one in (*self.wrappers, *given)):
            remedy += " A wrapper that changes neither may say so with changes_play = False."
        if insist is _INSIST and any(one["name"] == RUNNING for one in self.wrappers):
            remedy = f"Train with {RUNNING} outside the others, so that a policy can carry it."
        raise IncompatibleError(
            f"{subject} trained with {_in_words(self.wrappers)}, but {where} has "
            f"{_in_words(given)}. {remedy}"
        )

    def require_game(self, wrappers: Wrappers, masked: bool, subject: str, where: str) -> None:
        """Refuse a game with other wrappers, or without the action masks that the policy knows."""
        self.require_wrappers(wrappers, subject, where)
        if self.masked and not masked:
            raise IncompatibleError(
                f"{subject} trained with action masks, and {where} gives none. Use a game that "
                f"has them. {_INSIST}"
            )

    def require_scale(self, space: Space) -> None:
        """Refuse a game's observations where a model without a record shows signs of scaling."""
        reach = self.scaled_to
        if reach and reach != common_bound(space):
            raise IncompatibleError(
                f"The model's observations lie within ±{reach:g}, as under "
                f"{SCALING_WRAPPERS[reach]}, and the game's are {space}. Its file has no record of "
                "its wrappers. Use the game in the wrappers that it trained with, give from_sb3 "
                "its statistics as vec_normalize=, or pass vec_normalize=False if it had none."
            )


def common_bound(space: Space) -> float:
    """The key of `SCALING_WRAPPERS` that bounds all floats of the space on both sides, or 0."""
    sides = (bounds(leaf) for _, leaf in space_leaves(space))
    floats = [side for low, high in sides if low.dtype.kind == "f" for side in (-low, high)]
    found = {float(extreme(side)) for side in floats for extreme in (np.min, np.max)}
    return found.pop() if len(found) == 1 and found <= SCALING_WRAPPERS.keys() else 0.0


def with_training_wrappers(game: Env, inputs: Inputs, subject: str = "The policy") -> Env:
    """`game` as a policy with this record saw it: with the outer wrappers that it lacks.

    Raises:
        IncompatibleError: It has other wrappers, or lacks one that is the user's own code.
    """
    from zoo_bridge.wrappers.records import with_wrappers, wrappers_in_play

    given = wrappers_in_play(game)
    if inputs.wrappers is None:
        return game
    pairs = list(zip(_by_kind(inputs.wrappers), _by_kind(given), strict=True))
    missing = [one for wanted, found in pairs for one in wanted[len(found) :]]
    if any(one.get("own") for one in missing) or any(a[: len(b)] != b for a, b in pairs):
        inputs.require_wrappers(given, subject, repr(game))
    game = with_wrappers(game, map(dict, missing))
    if not any(one["name"] == RUNNING for one in inputs.wrappers):
        return game
    return game.with_statistics({"observation": inputs.statistics["observation"]}, frozen=True)


def _by_kind(wrappers: Wrappers) -> tuple[list[Mapping[str, Any]], list[Mapping[str, Any]]]:
    """Those of observations and those of actions, since the order between the two is free."""
    acting = [one for one in wrappers if one["name"] == "RescaleActions"]
    return [one for one in wrappers if one not in acting], acting


def outermost_normalizer(wrappers: Wrappers) -> Mapping[str, Any] | None:
    """The running normalizer, if no other wrapper changes the observations that it gives."""
    last = _by_kind(wrappers)[0][-1:]
    return last[0] if last and last[0]["name"] == RUNNING else None


def _in_words(wrappers: Wrappers) -> str:
    def call(wrapper: Mapping[str, Any]) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in wrapper["arguments"].items())
        return f"{wrapper['name']}({arguments})" if arguments else wrapper["name"]

    return " inside ".join(map(call, wrappers)) or "no wrapper of observations or actions"
