"""A game's id, options and wrappers, as data that a folder can hold.

A file never makes us import or open anything. Where a game needs the user's own code, its recipe
has a signature, by which that game is recognised when the user gives it again.
"""

import dataclasses
import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import pydantic
from numpy.typing import ArrayLike

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import Env, layers
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError
from zoo_bridge.storage import upgrade
from zoo_bridge.storage.documents import json_copy
from zoo_bridge.storage.records import Record, validate
from zoo_bridge.storage.signature import OTHER_RULES, Signature, fingerprint, known_game
from zoo_bridge.suites.registry import imported_as, make, names_code, unsafe_options, wrap
from zoo_bridge.wrappers.records import (
    WrapperSpec,
    storable,
    with_wrappers,
    wrapper_call,
    wrapper_spec,
)

_OWN_CODE = "your own code"
# They change what a policy sees, and neither the rules nor the returns.
_VIEWS = ("AddIDToObs", "FlattenObservation", "FrameStack", "NormalizeObservation", "PadSpaces")


class _RecipeRecord(Record):
    id: str
    options: dict = pydantic.Field(default_factory=dict)
    wrappers: list = pydantic.Field(default_factory=list)  # each a name or a `_WrapperRecord`
    missing: list = pydantic.Field(default_factory=list)
    signature: Signature | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class GameRecipe:
    """How to build a game again, or how to recognise it where that takes the user's own code.

    Two recipes are equal if they are of the same game, wherever its file lies.

    Attributes:
        id: For `make`, and so are the `options`. Of a game that was given as an object, its name.
        wrappers: From the inside out, each a name from `zoo_bridge.wrappers`, or
            `{"name": name, "arguments": {...}}`.
        missing: What else the game was made with, which a file cannot hold.
        signature: Of the game inside those `wrappers`, if anything is missing.

    Examples:
        >>> from zoo_bridge.wrappers import FlattenObservation, TimeLimit
        >>> game = TimeLimit(FlattenObservation(make("zoo/kuhn_poker")), 5)
        >>> recipe = GameRecipe.of(game)
        >>> recipe.wrappers
        ('FlattenObservation', {'name': 'TimeLimit', 'arguments': {'max_steps': 5}})
        >>> GameRecipe.of(recipe.env) == recipe
        True
    """

    id: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    wrappers: tuple[WrapperSpec, ...] = ()
    missing: tuple[str, ...] = ()
    signature: Signature | None = None
    _game: Env | None = dataclasses.field(default=None, repr=False)  # as the user gave it
    _from_file: bool = dataclasses.field(default=False, repr=False)

    @classmethod
    def of(cls, game: Env) -> Self:
        """The recipe of a stack. It holds no code, and not the stack itself."""
        stack = layers(game.plain())
        wrappers: list[WrapperSpec] = []
        imported = imported_as(stack[0])
        while stack[0]._made_with is None and (wrapper := wrapper_spec(stack[0])):
            wrappers.insert(0, wrapper)
            stack.pop(0)
        made = next((layer for layer in stack if layer._made_with is not None), None)
        if imported or made is None or made._made_with is None:
            env_id, given = imported or (game.name, {})
            missing = [_OWN_CODE]
        else:
            env_id, (given, parameters) = made.name, made._made_with.value
            around = [layer for layer in stack[: stack.index(made)] if not wrapper_spec(layer)]
            missing = [f"the wrapper {type(layer).__name__}" for layer in around]
            if not _same_values(parameters, jax.tree.leaves(made)):
                missing.append("parameters from with_params")
        options, unstored = storable(given)
        if missing := [*missing, *(f"the option {name}" for name in unstored)]:
            signature = Signature.of(stack[0], rules=True)
            return cls(env_id, options, tuple(wrappers), tuple(missing), signature)
        if wrappers[:1] == [_limit(given)] and given["max_cycles"] != stack[0].time_limit:
            wrappers.pop(0)  # `make` adds that one by itself
        return cls(env_id, options, tuple(wrappers))

    @classmethod
    def for_game(cls, game: object, options: Mapping[str, Any] | None = None) -> Self:
        """The recipe of a game that the user gives, with that game as its `env`.

        Args:
            game: An id or an import path as for `make`, an `Env`, a suite's own environment, or a
                recipe.
            options: For `make`, as JSON values.

        Raises:
            InvalidArgumentError: There are options for a game that is built already.
        """
        if isinstance(game, str):
            # As a file gives them back, so that a resumed run builds the same game.
            env = make(game, **json_copy(options or {}, "A game's option"))
        elif options:
            raise InvalidArgumentError(
                f"The options {list(options)} go with an id, and {game!r} is built already."
            )
        elif isinstance(game, cls):
            return game
        else:
            env = wrap(game).plain()
        env = known_game(env)
        return dataclasses.replace(cls.of(env), _game=env)

    def given(
        self, game: object, options: Mapping[str, Any] | None = None, *, rules: bool = True
    ) -> Self:
        """This recipe with its game given again, so that `env` works whatever is `missing`.

        Args:
            game: As in `for_game`. It may lack the outer `wrappers`, which are then added.
            options: For `make`. Those that are left out keep their stored values.
            rules: False accepts a game whose code has changed, and takes on its new rules.

        Raises:
            IncompatibleError: It is another game.
        """
        own = self
        if self.signature and not rules:
            own = dataclasses.replace(
                self, signature=self.signature.model_copy(update={"rules": {}})
            )
        found = self._rebuilt(game, options)
        # First without the wrappers, which may not fit another game at all.
        difference = dataclasses.replace(own, wrappers=found.wrappers).difference(found)
        if difference is None:
            found = self._around(found)
            difference = own.difference(found)
            stored = upgrade.rules_with_wrappers(own.signature, found.signature)
            if not difference and stored and stored != fingerprint(found.env):
                difference = OTHER_RULES
        if difference:
            raise IncompatibleError(
                f"This folder is for {self}, and {found.id} is another game: {difference}. Give "
                "its own game, or use another folder."
            )
        signature = found.signature
        if own.signature and signature:  # the hashes from other releases still hold
            signature = signature.model_copy(
                update={"rules": own.signature.rules | signature.rules}
            )
        return dataclasses.replace(self, signature=signature, _game=found.env)

    def varied(self, game: object, options: Mapping[str, Any] | None = None) -> Self:
        """The recipe of any game, with what it lacks of this one's options and wrappers.

        Args:
            game: As in `for_game`. Only a game of this one's name gets its options.
            options: For `make`, in place of the stored ones.
        """
        return self._around(self._rebuilt(game, options))

    def _rebuilt(self, game: object, options: Mapping[str, Any] | None) -> Self:
        if not (isinstance(game, str) and self._is_named(game)):
            return self.for_game(game, options)
        self._require_safe_options(options or {})
        return self.for_game(game, {**self.options, **(options or {})})

    def _around(self, inner: Self) -> Self:
        lacking = self.added_wrappers if "max_cycles" in inner.options else list(self.wrappers)
        for wrapper in inner.wrappers:
            if wrapper in lacking:
                lacking.remove(wrapper)
        return inner.wrapped(lacking)

    def wrapped(self, wrappers: Sequence[WrapperSpec]) -> Self:
        """This recipe with further wrappers around its game."""
        game = with_wrappers(self.env, wrappers)
        return dataclasses.replace(self, wrappers=(*self.wrappers, *wrappers), _game=game)

    def difference(self, other: "GameRecipe", wrappers: bool = True) -> str | None:
        """How the other recipe's game differs from this one's, in words; None if it does not.

        Args:
            other: Any recipe.
            wrappers: False leaves out those that only change what a policy sees, so that scores
                still compare.
        """
        if self._is_named(other.id) and other.options != self.options:
            return f"it has the options {other.options}, not {self.options}"
        if self.signature and other.signature:
            if difference := self.signature.difference(other.signature):
                return difference
        elif (other.id, other.missing) != (self.id, self.missing):
            return f"it is {other}"
        was, now = (
            [one for one in recipe.wrappers if wrappers or _name_of(one) not in _VIEWS]
            for recipe in (self, other)
        )
        return None if was == now else f"it has the wrappers {now}, not {was}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GameRecipe) and self.difference(other) is None

    def _is_named(self, env_id: str) -> bool:
        """Whether that is this id, or a class or factory of this name in any file."""
        if names_code(env_id) and names_code(self.id):
            return env_id.rpartition(":")[2] == self.id.rpartition(":")[2]
        return env_id == self.id

    @classmethod
    def from_json(cls, values: object, where: str) -> Self:
        """The inverse of `as_json`.

        Args:
            values: The JSON object.
            where: The file that it is from, for errors.

        Raises:
            StorageError: A field, a wrapper's name or the names of its arguments are wrong.
        """
        where = f"{where}, game"
        record = validate(_RecipeRecord, values, where)
        for wrapper in record.wrappers:
            wrapper_call(wrapper, where)
        missing = tuple(map(str, record.missing))
        wrappers = tuple(record.wrappers)
        return cls(record.id, record.options, wrappers, missing, record.signature, _from_file=True)

    def as_json(self) -> dict[str, Any]:
        """The object that stands for the recipe in a file."""
        fields = {"id": self.id, "options": self.options, "wrappers": list(self.wrappers)}
        if self.missing:
            fields["missing"] = list(self.missing)
        if self.signature:
            fields["signature"] = self.signature.model_dump(exclude_defaults=True)
        return fields

    @property
    def added_wrappers(self) -> list[WrapperSpec]:
        """The `wrappers` without the time limit that `make` itself gives a user's game."""
        by_make = bool(self.missing) and self.wrappers[:1] == (_limit(self.options),)
        return list(self.wrappers[by_make:])

    @property
    def views(self) -> list[WrapperSpec]:
        """Those `wrappers` that only change what a policy sees."""
        return [one for one in self.wrappers if _name_of(one) in _VIEWS]

    @property
    def needs_game(self) -> bool:
        """Whether `env` works only once the game is `given`."""
        if self._game is not None:
            return False
        return bool(self.missing or names_code(self.id) or self._unsafe_options)

    @cached_property
    def env(self) -> Env:
        """The game as the policies see it, built on first use.

        Raises:
            UnsupportedError: It `needs_game`.
        """
        if self._game is not None:
            return self._game
        self.require_buildable()
        return with_wrappers(make(self.id, **self.options), self.wrappers)

    def require_buildable(self, given: Collection[str] = ()) -> None:
        """Refuse to build from a file what could run the code of whoever wrote it.

        Args:
            given: The options that the user has given again.

        Raises:
            UnsupportedError: The game needs code, or an option could name a file or a module.
        """
        if self.missing or names_code(self.id):
            example = shlex.quote(self.id) if names_code(self.id) else "file.py:Name"
            raise UnsupportedError(
                f"{self.id} was made with {' and '.join(self.missing) or _OWN_CODE}, which "
                f"a folder never loads. Give the game again, with --game {example} or in Python."
            )
        self._require_safe_options(given)

    @property
    def _unsafe_options(self) -> list[str]:
        return unsafe_options(self.id, self.options) if self._from_file else []

    def _require_safe_options(self, given: Collection[str]) -> None:
        if unsafe := [name for name in self._unsafe_options if name not in given]:
            stored = {name: self.options[name] for name in unsafe}
            raise UnsupportedError(
                f"The stored options {stored} of {self.id} could name a file or a module, so a "
                "folder never passes them on. If you trust them, give them again, with --set or "
                "in Python."
            )

    def __str__(self) -> str:
        parts = [f"{name}={value!r}" for name, value in self.options.items()]
        for wrapper in self.wrappers:
            kind, arguments = wrapper_call(wrapper, self.id)
            parts.append(f"{kind.__name__}{arguments or ''}")
        parts += [part for part in self.missing if part != _OWN_CODE]
        if not parts and self.missing:
            return self.id
        return f"{self.id} with {', '.join(parts) or 'its defaults'}"


def _limit(options: Mapping[str, Any]) -> WrapperSpec:
    return {"name": "TimeLimit", "arguments": {"max_steps": options.get("max_cycles")}}


def _name_of(wrapper: WrapperSpec) -> str:
    return wrapper if isinstance(wrapper, str) else wrapper["name"]


def _same_values(left: Sequence[ArrayLike], right: Sequence[ArrayLike]) -> bool:
    if any(is_tracer(leaf) for leaf in (*left, *right)):
        return False
    pairs = zip(left, right, strict=False)
    return len(left) == len(right) and all(a is b or np.array_equal(a, b) for a, b in pairs)
