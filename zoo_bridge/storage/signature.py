"""Whether two games are the same, also where one of them is known only from a file."""

import contextlib
import functools
import hashlib
import importlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import Any, Self, TypeVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from zoo_bridge._compat import is_tracer
from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep, Wrapper, layers
from zoo_bridge.core.node import is_key
from zoo_bridge.core.sessions import is_pure
from zoo_bridge.core.spaces import bounds, placeholder, space_leaves
from zoo_bridge.core.wrapper import overrides
from zoo_bridge.storage.records import Record

T = TypeVar("T")

OTHER_RULES = "its code computes something else"
# Attributes that have no part in the rules, or that the signature has elsewhere.
_NOT_PARAMETERS = {"agents", "env", "name", "render_fps", "teams", "upstream"}
_KNOWN_GAMES: deque[Env] = deque(maxlen=2)


class Signature(Record):
    """What tells a game from another, and stays the same when its file is moved or commented.

    Attributes:
        classes: The names of the game's class and of its wrappers.
        spaces: A hash of the sides, the agents and their spaces.
        parameters: The attributes that hold numbers or words, each as text or as a hash.
        options: Likewise those that `make` was given, if it built the game from an id.
        rules: A hash of what the game computes, by the releases that traced it. Another release
            may write the same program in another way, so only hashes of one key are compared.
    """

    classes: list[str]
    spaces: str
    parameters: dict[str, str]
    options: dict[str, str] | None = None
    rules: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, game: Env, traced: bool = True, rules: bool = False) -> Self:
        """The signature of a stack.

        Args:
            game: With any wrappers.
            traced: Whether the values in `data_fields` count, which `set_params` can change.
            rules: Whether to trace a step of the game, for the attribute of that name.
        """
        stack: list[object] = list(reversed(layers(game)))
        if game.upstream is not None:
            stack.insert(0, game.upstream)
        parameters: dict[str, str] = {}
        for layer in stack:
            found = _as_texts(_attributes(layer, traced))
            parameters |= {f"{type(layer).__name__}.{name}": text for name, text in found}
        # The translation of a suite is ours, and may be renamed.
        named = [one for one in stack if game.upstream is None or one is not game.unwrapped]
        spaces = [
            part
            for agent in game.agents
            for space in (game.observation_space(agent), game.action_space(agent))
            for path, leaf in space_leaves(space)
            for part in (f"{agent} {path} {leaf.shape}", *bounds(leaf))
        ]
        sides = [f"{side}: {list(agents)}" for side, agents in game.teams.items()]
        made = next((one._made_with for one in layers(game) if one._made_with is not None), None)
        return cls(
            classes=[type(layer).__name__ for layer in named],
            spaces=_hash([*sides, *spaces]),
            parameters=parameters,
            options=None if made is None else dict(_as_texts(made.value[0].items())),
            rules=_rules(game, traced) if rules else {},
        )

    def difference(self, other: "Signature") -> str | None:
        """How the other game differs, in words. An attribute that only one has does not count."""
        if other.classes != self.classes:
            return f"it is {' in '.join(other.classes)}, not {' in '.join(self.classes)}"
        pairs = {
            name: (was, other.parameters.get(name, was)) for name, was in self.parameters.items()
        }
        if self.options is not None and other.options is not None:
            for name in {**self.options, **other.options}:
                was, now = (one.get(name, "left out") for one in (self.options, other.options))
                pairs[f"the option {name}"] = was, now
        for name, (was, now) in pairs.items():
            if was != now:
                hashed = was.startswith("#") or now.startswith("#")
                return f"{name} has other values" if hashed else f"{name} is {now}, not {was}"
        if other.spaces != self.spaces:
            return "its agents or their spaces differ"
        if any(other.rules.get(key, was) != was for key, was in self.rules.items()):
            return OTHER_RULES
        return None


class _ByValue:
    def __init__(self, game: Env) -> None:
        self.game = game
        leaves, structure = jax.tree.flatten(game)
        arrays = (np.asarray(jax.random.key_data(one) if is_key(one) else one) for one in leaves)
        data = [(array.shape, array.tobytes()) for array in arrays]
        self.key = (structure, jax.config.read("jax_enable_x64"), *data)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByValue) and self.key == other.key


def cached_by_game(function: Callable[[Env], T]) -> Callable[[Env], T]:
    """`function`, remembering its results for the last few games."""
    cached = functools.lru_cache(maxsize=4)(lambda key: function(key.game))
    return lambda game: cached(_ByValue(game.plain()))


@cached_by_game
def fingerprint(game: Env) -> str:
    """A hash of the game's program: it covers options and wrappers, which its name does not."""
    return _program_hash(game, None)


def known_game(game: Env) -> Env:
    """A copy of the game that shares compiled code with an earlier one, if it computes the same.

    The game is traced anew, so a change counts wherever it was made, also in a global variable or
    in a class. The copy holds the hash of that trace, which parts it from all that is cached for
    another.
    """
    if not is_pure(game):
        return game
    try:
        traced = _all_it_computes(game)
    except Exception:  # a game that cannot be traced is refused, with the cause, where it is played
        return game
    marked = _marked(game, traced)
    for known in _KNOWN_GAMES:
        # Whoever still holds the earlier game may have changed it since.
        if _outline(known) == _outline(marked) and _all_it_computes(known) == traced:
            return known
    _KNOWN_GAMES.append(marked)
    return marked


def is_known(stack: Env) -> bool:
    """Whether its game is from `known_game`."""
    return "_traced_as" in vars(stack.unwrapped)


def _all_it_computes(game: Env) -> str:
    def play(key: jax.Array, actions: Actions) -> PyTree:
        state, first = game.reset(key)
        results = [first, game.step(state, actions, key)]
        if game.state_space is not None:
            results.append(game.global_state(state))
        if overrides(game, "restart"):
            results.append(game.restart(state, key))
        return results

    return _lowered_hash(play, jax.random.key(0), _blank_actions(game))


def _marked(game: Env, traced: str) -> Env:
    if isinstance(game, Wrapper):
        return game.replace(env=_marked(game.env, traced))
    return game.replace(_traced_as=traced)


def _outline(game: Env) -> object:
    """All else that tells one marked game from another, which takes no tracing."""
    classes = [type(one) for one in (*layers(game), game.upstream)]
    options = [one._made_with.value[0] for one in layers(game) if one._made_with]
    paths = [vars(one)["_imported_as"].value for one in layers(game) if "_imported_as" in vars(one)]
    origin = repr([options, paths])
    return vars(game.unwrapped)["_traced_as"], classes, game.name, origin, Signature.of(game)


def _program_hash(built_in: Env, argument: Env | None) -> str:
    """If the game is also the `argument`, its traced values are no part of the program."""

    def first_step(
        game: Env | None, key: jax.Array, actions: Actions
    ) -> tuple[TimeStep, tuple[State, TimeStep]]:
        game = built_in if game is None else game
        state, first = game.reset(key)
        return first, game.step(state, actions, key)

    return _lowered_hash(first_step, argument, jax.random.key(0), _blank_actions(built_in))


def _blank_actions(game: Env) -> Actions:
    return {agent: placeholder(game.action_space(agent)) for agent in game.agents}


def _lowered_hash(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    return hashlib.sha256(jax.jit(function).lower(*arguments).as_text().encode()).hexdigest()


def _rules(game: Env, traced: bool) -> dict[str, str]:
    if any(map(is_tracer, jax.tree.leaves(game))):
        return {}
    releases = [f"jax {jax.__version__}"]
    if jax.default_backend() != "cpu":
        releases.append(jax.default_backend())
    if jax.config.read("jax_enable_x64"):
        releases.append("x64")
    if any(type(layer).__module__.startswith("zoo_bridge.") for layer in layers(game)):
        releases.append(f"zoo_bridge {importlib.import_module('zoo_bridge').__version__}")
    try:
        program = fingerprint(game) if traced else _program_hash(game.plain(), game.plain())
    except Exception:  # a game that cannot be traced is refused, with the cause, where it is played
        return {}
    return {", ".join(releases): program}


def _attributes(layer: object, traced: bool) -> Iterator[tuple[str, object]]:
    data_fields = getattr(type(layer), "_traced", ())
    for name, value in getattr(layer, "__dict__", {}).items():
        counts = traced if name in data_fields else not name.startswith("_")
        if counts and name not in _NOT_PARAMETERS:
            yield name, value


def _as_texts(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    """Those that hold only numbers or words."""
    for name, value in values:
        with contextlib.suppress(OverflowError, TypeError, ValueError):  # any other object
            leaves = jax.tree.leaves(value)
            if not leaves or not all(map(_is_parameter, leaves)):
                continue
            if len(leaves) > 1 or np.ndim(leaves[0]):
                yield name, _hash(leaves)
            elif isinstance(leaves[0], str | bool):
                yield name, repr(leaves[0])
            else:
                yield name, f"{np.float32(leaves[0]):.7g}"


def _is_parameter(leaf: object) -> bool:
    if isinstance(leaf, str):
        return not {"/", "\\"} & set(leaf)  # a path changes when the files are moved
    return isinstance(leaf, Real | np.generic | np.ndarray | jax.Array) and not is_tracer(leaf)


def _hash(values: Iterable[str | ArrayLike]) -> str:
    """In single precision, so that JAX's setting for it does not count."""
    digest = hashlib.sha256()
    with np.errstate(over="ignore"):
        for value in values:
            is_text = isinstance(value, str)
            digest.update(ascii(value).encode() if is_text else np.asarray(value, "<f4").tobytes())
    return f"#{digest.hexdigest()[:16]}"
