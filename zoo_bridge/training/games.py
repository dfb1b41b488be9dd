"""A game in the form that a network can learn, as data that a folder can hold."""

import dataclasses
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from gymnasium.spaces import Box

from zoo_bridge.core import Env
from zoo_bridge.core.documents import Fields, encode_document
from zoo_bridge.core.env import alike
from zoo_bridge.core.errors import IncompatibleError, StorageError
from zoo_bridge.league.learning import is_picture
from zoo_bridge.suites.registry import make
from zoo_bridge.wrappers import AddIDToObs, FlattenObservation, PadSpaces

# A file names a row of this table and nothing else.
_WRAPPERS = {kind.__name__: kind for kind in (FlattenObservation, PadSpaces, AddIDToObs)}


@dataclasses.dataclass(frozen=True)
class GameRecipe:
    """An id, its options, and the names of the wrappers around it from the inside out."""

    id: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: tuple[str, ...] = ()

    @classmethod
    def for_learning(cls, id: str, options: Mapping[str, Any]) -> "GameRecipe":
        """With the wrappers that let one MLP play all the agents of a team."""
        options = _as_stored(options)
        game = make(id, **options)
        wrappers = []
        if not all(_suits_an_mlp(game.observation_space(agent)) for agent in game.agents):
            wrappers.append("FlattenObservation")
        if not all(alike(game, agents) for agents in game.teams.values()):
            wrappers = ["FlattenObservation", "PadSpaces", "AddIDToObs"]
        return cls(id, options, tuple(wrappers))

    @classmethod
    def from_json(cls, values: Any, where: str) -> "GameRecipe":
        fields = Fields(values, f"{where}, game")
        id, options = fields.take("id", str), fields.take("options", dict, {})
        wrappers = tuple(fields.take("wrappers", list, []))
        fields.finish()
        known = [name for name in _WRAPPERS if name in wrappers]
        if len(known) != len(wrappers):
            raise StorageError(f"{fields.where}: 'wrappers' may list {[*_WRAPPERS]}, each once.")
        return cls(id, options, wrappers)

    def require_same(self, id: str, options: Mapping[str, Any]) -> None:
        """Refuse to resume on another game. No options stand for the stored ones."""
        if (id, _as_stored(options) or self.options) != (self.id, self.options):
            raise IncompatibleError(
                f"This folder is for {self.id} with the options {self.options}, not for {id} with "
                f"{dict(options)}. Resume it with its own, or use another folder."
            )

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @cached_property
    def env(self) -> Env:
        """The game as the policies see it."""
        game = make(self.id, **self.options)
        for name in self.wrappers:
            game = _WRAPPERS[name](game)
        return game


def sides_alike(game: Env) -> bool:
    """Whether one policy fits every side."""
    return len(set(map(len, game.teams.values()))) == 1 and alike(game, game.agents)


def _as_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """As a file gives them back, so that a resumed run builds the same game."""
    return json.loads(encode_document("run", 1, {"options": options}))["options"]


def _suits_an_mlp(space: Any) -> bool:
    # SB3 would divide a grid of 0 and 1 by 255.
    return isinstance(space, Box) and not is_picture(space)
