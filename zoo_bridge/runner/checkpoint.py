"""An adapter's saved state, in builtins and NumPy arrays. docs/resuming.md has the keys."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any, Protocol, Self, runtime_checkable

import cloudpickle
import jax
import numpy as np

from zoo_bridge.core import Env, State, Wrapper, layers
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, StorageError
from zoo_bridge.core.node import _same
from zoo_bridge.core.sessions import Session, bare_state, is_pure, with_bare_state
from zoo_bridge.runner.state import RunnerState
from zoo_bridge.storage import pickles, pytrees, upgrade
from zoo_bridge.storage.documents import Format

_STATE = Format("zoo_bridge.state", 3, dict, upgrade.STATE)
unpickle = functools.partial(pickles.load, trusted=upgrade.Unpickler)

# `set_params` may change more than traced values: attributes outside `data_fields`, or the keys of
# a dict. To find those changes, a runner keeps the layers as they were built, by their depth.
Originals = Mapping[int, Env]
_ABSENT = object()
_IN_WORDS = {"game": "the game", "time_limit": "the time limit"}


@runtime_checkable
class HasOpponents(Protocol):
    """A layer whose traced arrays are policies, which it saves in its own way."""

    env: Env

    def _saved_opponents(self, state: State) -> dict[str, Any]: ...

    def _with_saved_opponents(
        self, saved: Mapping[str, Any], state: State, trust: bool
    ) -> tuple[Self, State]: ...


def versioned(**fields: object) -> dict[str, Any]:
    """A state with these fields."""
    return _STATE.document(fields)


def migrated(state: object) -> dict[str, Any]:
    """The fields of a state of any version, as this version has them."""
    if not isinstance(state, Mapping) or state.get("format") != _STATE.name:
        raise StorageError(f"This {type(state).__name__} is not a state from get_state().")
    return _STATE.parse(state, "The state")


def save(state: RunnerState, originals: Originals, session: Session) -> dict[str, Any]:
    """All that a runner built like this one needs to go on from `state`."""
    saved: list[dict[str, Any]] = []
    games = state.on_host().game
    instances = session.saved(bare_state(state.env, games))
    for depth, layer in enumerate(layers(state.env)):
        if isinstance(layer, HasOpponents):
            saved.append({"opponents": layer._saved_opponents(games)})
        else:
            changes = _pickled_changes(originals[depth], layer) if depth in originals else None
            names = _parameter_names(layer).items()
            arrays = {key: pytrees.leaves_by_path(getattr(layer, name)) for key, name in names}
            saved.append({"parameters": arrays, "attributes": changes})
        games = layer.inner_state(games) if isinstance(layer, Wrapper) else None
    return {"config": _config(state), "layers": saved, "instances": instances, **state.arrays()}


def restore(
    state: RunnerState, originals: Originals, saved: Mapping[str, Any], trust: bool
) -> RunnerState:
    """The state that was `saved`, for a runner that now has `state`."""
    config, own = saved["config"], _config(state)
    _require_same(config, {name: own[name] for name in own if name != "time_limit"})
    copies = pytrees.in_containers(state.program.copies.template, saved["copies"])
    stack = layers(_as_built(state.env, originals))
    env, games = _restored(stack, saved["layers"], copies.game, trust)
    limit = upgrade.time_limit(config, own["time_limit"], env.time_limit)
    _require_same({"time_limit": limit}, {"time_limit": env.time_limit})  # parameters may move it
    arrays = {"copies": pytrees.as_dicts(copies._replace(game=games)), "output": saved["output"]}
    return state.with_buffers(([], [])).with_env(env).with_arrays(arrays)


def with_instances(
    state: RunnerState, session: Session, saved: Mapping[str, Any], trust: bool
) -> RunnerState:
    """`state` once `session` holds the saved instances of a Python game. That cannot be undone."""
    if is_pure(state.env):
        return state
    instances = unpickle(saved["instances"], f"The state of {state.env.name}", trust)
    copies = state.on_host()
    games = with_bare_state(state.env, copies.game, functools.partial(session.restore, instances))
    arrays = state.arrays() | {"copies": pytrees.as_dicts(copies._replace(game=games))}
    return state.with_arrays(arrays)


def originals_of(env: Env) -> Originals:
    """Its layers, each without those inside it, so that no old opponent is kept alive."""
    return {
        depth: layer.replace(env=None) if isinstance(layer, Wrapper) else layer
        for depth, layer in enumerate(layers(env))
        if not isinstance(layer, HasOpponents)
    }


def signature_of(env: Env, originals: Originals) -> dict[str, Any]:
    """What tells the stack from another, apart from the values that a state restores."""
    from zoo_bridge.storage.signature import Signature  # which loads pydantic

    stack = layers(_as_built(env, originals))
    signature = Signature.of(stack[0], traced=False)
    # The program of an `OpponentWrapper` changes with its pool, so only the game's is compared.
    game = next((one.env for one in stack if isinstance(one, HasOpponents)), stack[0])
    given = next((one._made_with.value[0] for one in stack if one._made_with is not None), None)
    own_code = any(not type(one).__module__.startswith("zoo_bridge.") for one in layers(game))
    # An id and plain options say it all, and save a trace.
    if own_code or given is None or given.keys() != (signature.options or {}).keys():
        rules = Signature.of(game, traced=False, rules=True).rules
        signature = signature.model_copy(update={"rules": rules})
    return signature.model_dump()


def require_same_game(saved: object, own: Mapping[str, Any], name: str) -> None:
    """Raise if two results of `signature_of` differ."""
    from zoo_bridge.storage.records import validate
    from zoo_bridge.storage.signature import Signature

    was, now = (validate(Signature, one, "The state's signature") for one in (saved, own))
    if difference := was.difference(now):
        raise IncompatibleError(
            f"This {name} is not the game that the state was saved with: {difference}. Build it as "
            "the saved one was built, or pass other_game=True to go on in this one."
        )


def require_same_interface(old: Env, new: Env) -> None:
    """Raise if `set_params` would change the spaces, or the shape of a parameter."""
    if _interface(old) != _interface(new):
        raise IncompatibleError(
            f"These parameters change the class, the agents or the spaces of {old.name}, which an "
            "adapter fixes when it is built. Make a new adapter for game.with_params(params)."
        )
    for was, now in zip(layers(old), layers(new), strict=True):
        shapes = _shapes(now)
        for path, shape in _shapes(was).items():
            found = {key[len(path) :]: shapes[key] for key in shapes if key[: len(path)] == path}
            if found and found != {(): shape}:
                given = f"the shape {found[()]}" if () in found else f"{len(found)} separate values"
                raise InvalidArgumentError(
                    f"The parameter {jax.tree_util.keystr(path, simple=True, separator='.')} of "
                    f"{old.name} has the shape {shape}, and was given {given}. All "
                    "sub-environments share one value, which must keep its shape."
                )


def _shapes(layer: Env) -> dict[tuple[Any, ...], tuple[int, ...]]:
    """The shape of each number or array in the layer's own attributes, by its path."""
    if isinstance(layer, HasOpponents):
        return {}
    shapes = {}
    for name, value in layer.__getstate__().items():
        if name == "env" and isinstance(layer, Wrapper):
            continue
        with contextlib.suppress(TypeError, ValueError):  # a dict whose keys JAX cannot sort
            for path, leaf in jax.tree.leaves_with_path({name: value}):
                if isinstance(leaf, Number | np.generic | np.ndarray | jax.Array):
                    shapes[path] = getattr(leaf, "shape", ())
    return shapes


def _as_built(env: Env, originals: Originals, depth: int = 0) -> Env:
    """The stack from before any `set_params` or `set_state`, with today's opponents."""
    layer = originals.get(depth, env)
    if isinstance(env, Wrapper):
        return layer.replace(env=_as_built(env.env, originals, depth + 1))
    return layer


def _config(state: RunnerState) -> dict[str, Any]:
    return {
        "game": repr(state.env),
        "time_limit": state.env.time_limit,
        "num_envs": state.program.layout.copies,
        "autoreset_mode": state.program.layout.mode.value,
    }


def _require_same(saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    for name, value in own.items():
        if saved[name] != value:
            raise IncompatibleError(
                f"The state was saved with {_IN_WORDS.get(name, name)} {saved[name]}, and this "
                f"environment has {value}. Build it as the saved one was built."
            )


def _restored(
    stack: Sequence[Env], saved: Sequence[Mapping[str, Any]], games: State, trust: bool
) -> tuple[Env, State]:
    """The first layer of `stack` as it was saved, around all the others."""
    layer, own = stack[0], saved[0]
    if own.get("attributes"):
        what = f"What set_params changed in {layer.name}"
        layer = layer.replace(**unpickle(own["attributes"], what, trust))
    if isinstance(layer, Wrapper):
        env, inner = _restored(stack[1:], saved[1:], layer.inner_state(games), trust)
        layer, games = layer.replace(env=env), layer.with_inner_state(games, inner)
    if isinstance(layer, HasOpponents):
        return layer._with_saved_opponents(own["opponents"], games, trust)
    values = {}
    for key, name in _parameter_names(layer).items():
        tree = getattr(layer, name)
        arrays = upgrade.parameters(own["parameters"].get(key, {}), tree)
        values[name] = pytrees.with_leaves(tree, arrays, f"{key} of {layer.name}")
    return layer.replace(**values), games


def _parameter_names(layer: Env) -> dict[str, str]:
    """Its traced attributes, by the keys that they are stored under."""
    return {layer._stored_keys.get(name, name): name for name in layer._traced if name != "env"}


def _pickled_changes(old: Env, new: Env) -> bytes | None:
    try:
        return cloudpickle.dumps(changes) if (changes := _changes(old, new)) else None
    except Exception as error:  # the user's own objects can raise anything
        raise StorageError(
            f"The parameters that set_params gave to {new.name} cannot be saved: {error}. "
            "Use numbers and arrays, in attributes that data_fields names."
        ) from error


def _changes(old: Env, new: Env) -> dict[str, Any]:
    def differs(name: str, value: object) -> bool:
        if isinstance(getattr(type(new), name, None), functools.cached_property):
            return False  # it follows from the others
        before = getattr(old, name, _ABSENT)
        if name in new._traced:
            return bool(jax.tree.structure(before) != jax.tree.structure(value))  # type: ignore[operator]
        return not _same(before, value)

    inner = {"env"} if isinstance(new, Wrapper) else set()
    attributes = new.__getstate__().items()
    return {name: value for name, value in attributes if name not in inner and differs(name, value)}


def _interface(env: Env) -> object:
    spaces = {
        agent: (env.observation_space(agent), env.action_space(agent)) for agent in env.agents
    }
    return [type(layer) for layer in layers(env)], spaces
