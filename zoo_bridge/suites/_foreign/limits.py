"""Finding the step limit of a game that reports it and its rules with one flag."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge._compat import (
    MISSING,
    QUICK_COMPILE,
    ClosedJaxpr,
    Jaxpr,
    jaxpr_as_fun,
    known_options,
    used_inputs,
)
from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep
from zoo_bridge.core.masks import random_legal_action
from zoo_bridge.core.spaces import random_member
from zoo_bridge.suites._foreign.upstream import MOST_STEPS, altered, instance_of, stack_of
from zoo_bridge.suites._foreign.values import is_number

T = TypeVar("T")

_NAMES = (
    *("max_steps", "max_steps_in_episode", "max_episode_steps", "max_cycles", "time_limit"),
    *("episode_length", "episode_limit", "step_limit", "max_terminal_steps"),
    *("max_termination_steps", "max_episode_length", "max_timesteps", "horizon"),
)
LIMIT_NAMES = tuple(
    prefix + spelled for name in _NAMES for spelled in (name, name.upper()) for prefix in ("", "_")
)
# The entries of an info by which a game says itself that a limit has ended it.
_TRUNCATION_KEYS = ("truncated", "truncation", "TimeLimit.truncated")
_CALLBACKS = ("debug_callback", "debug_print", "io_callback")
# The steps at which a counter is tried: all early ones, since a game may test it for equality.
_STEPS_TRIED = np.concatenate([np.arange(2**11), 2 ** np.arange(11, 31)]).astype(np.int32)


def time_limit(steps: float | None, extra: int = 0) -> int | None:
    """A game's own limit as `Env.time_limit`: None where it is infinite or missing."""
    return None if steps is None or math.isinf(steps) else math.ceil(steps) + extra


def declared_limit(game: object) -> float | None:
    """The least step limit among the attributes of `game` that have one of the usual names."""
    values: list[Any] = [getattr(game, name, None) for name in LIMIT_NAMES]
    limits = [np.asarray(one).item() for one in values if is_number(one) and np.ndim(one) == 0]
    return min((one for one in limits if one > 0), default=None)


def states_truncation(info: Mapping[str, PyTree]) -> bool:
    """Whether an info, or its template, says if a limit is what ends the game."""
    return not info.keys().isdisjoint(_TRUNCATION_KEYS)


def stated_truncation(info: Mapping[str, PyTree]) -> Array | None:
    """Whether a limit is what ends the game, if its info says so either way."""
    flags = jax.tree.leaves([info.get(name) for name in _TRUNCATION_KEYS])
    return jnp.stack([jnp.any(flag) for flag in flags]).any() if flags else None


def later_limits(values: Mapping[str, Any], names: Iterable[str] = LIMIT_NAMES) -> dict[str, Any]:
    """The step limits among `values`, each one step later."""
    found = {name: values[name] for name in names if is_number(values.get(name))}
    return {
        name: limit + 1
        for name, limit in found.items()
        if np.ndim(limit) == 0 and not (isinstance(limit, int) and limit >= MOST_STEPS)
    }


def one_step_longer(upstream: object, names: Iterable[str] = LIMIT_NAMES) -> Any:
    """A copy of the stack with later step limits, or None where no attribute holds one."""
    longer: Any = None
    found = False
    for layer in reversed(stack_of(upstream)):
        own = getattr(layer, "__dict__", {})
        later = later_limits(
            {name: own.get(name, getattr(type(layer), name, None)) for name in names}, names
        )
        inner = {} if longer is None else {"_env": longer}
        longer, found = altered(layer, **later, **inner), found or bool(later)
    return longer if found else None


def with_game_class(upstream: object, kind: type) -> Any:
    """A copy of the stack whose innermost game is of the class `kind`."""
    *wrappers, game = stack_of(upstream)
    stack: Any = instance_of(kind, vars(game))
    for wrapper in reversed(wrappers):
        stack = altered(wrapper, _env=stack)
    return stack


def end_alike(left: Env, right: Env) -> bool:
    """Whether two games compute `terminated` by the same program."""
    state = jax.eval_shape(left.reset, any_key())[0]

    def program(env: Env) -> str:
        def terminated(state: State, key: Array) -> Array:
            return _random_step(env, state, {}, key)[1].terminated

        return jax.jit(terminated).lower(state, any_key()).as_text()

    return program(left) == program(right)


def ending_counters(env: Env) -> tuple[int, ...]:
    """The indices of the state's leaves that count steps, and on which `terminated` depends.

    A counter is added to, and depends on nothing but itself and flags such as `done`.
    """
    leaves, tree = jax.tree.flatten(jax.eval_shape(env.reset, any_key())[0])
    inputs = [*leaves, any_key()]

    @jax.jit
    def step(inputs: list[Array]) -> list[Array]:
        state, timestep = _random_step(env, jax.tree.unflatten(tree, inputs[:-1]), {}, inputs[-1])
        return [*jax.tree.leaves(state), timestep.terminated]

    def sources(output: int) -> Iterator[int]:
        for index in np.flatnonzero(used_inputs(lambda inputs: step(inputs)[output], inputs)):
            if inputs[index].shape or inputs[index].dtype != bool:
                yield int(index)

    def counts(index: int) -> bool:
        dtype = inputs[index].dtype
        if not is_number(inputs[index]) or (dtype == np.uint32 and inputs[index].shape == (2,)):
            return False  # a random key
        if list(sources(index)) != [index]:
            return False
        program = jax.jit(lambda inputs: step(inputs)[index]).lower(inputs).as_text()
        return "stablehlo.add" in program or "stablehlo.subtract" in program

    return tuple(filter(counts, sources(-1)))


def terminates_on_count(env: Env, counters: tuple[int, ...]) -> bool:
    """Whether the first position, in which the game goes on, terminates once `counters` run on."""

    def probe(key: Array) -> Array:
        state, first = quietly(env.reset, jax.random.clone(key))

        def play(state: State) -> tuple[State, TimeStep]:
            return _random_step(env, state, first.action_mask, jax.random.clone(key))

        stepped = play(state)[0]

        def flags(steps: Array) -> tuple[Array, Array]:
            timestep = play(_counted(state, stepped, counters, lambda *_: steps))[1]
            return timestep.done, timestep.terminated.any()

        done, terminated = jax.lax.map(flags, _STEPS_TRIED)
        return ~done[0] & done.any() & terminated[done.argmax()]

    # Compiled ahead of time, so that the result is a number also while the caller is traced.
    compiled = jax.jit(lambda: probe(any_key()), compiler_options=known_options(QUICK_COMPILE))
    return bool(compiled.lower().compile()())


def rewound(state: State, stepped: State, counters: tuple[int, ...], limit: float) -> State:
    """`state` with its counters one step back, if the step to `stepped` took them to `limit`."""

    def steps(count: Array, stride: Array) -> Array:
        # A counter runs down to 0, or up: to the limit, or by a fraction for that many steps.
        run_up = count + stride > limit * jnp.minimum(stride, 1)
        return -jnp.where(stride < 0, count + stride < 0, run_up).astype(jnp.int32)

    return _counted(state, stepped, counters, steps)


def _counted(
    state: State, stepped: State, counters: tuple[int, ...], steps: Callable[[Array, Array], Array]
) -> State:
    """`state` with each counter moved by `steps(its value in stepped, its stride)` strides."""
    (leaves, tree), after = jax.tree.flatten(state), jax.tree.leaves(stepped)
    for index in counters:
        before = jnp.asarray(leaves[index])
        count = after[index].astype(jnp.promote_types(before.dtype, jnp.int32))
        stride = count - before
        leaves[index] = (before + steps(count, stride) * stride).astype(before.dtype)
    return jax.tree.unflatten(tree, leaves)


def _random_step(
    env: Env, state: State, masks: Mapping[str, Array], key: Array
) -> tuple[State, TimeStep]:
    key, *keys = jax.random.split(key, len(env.agents) + 1)
    actions: Actions = {
        agent: random_legal_action(env.action_space(agent), masks[agent], own)
        if agent in masks
        else random_member(env.action_space(agent), own)
        for agent, own in zip(env.agents, keys, strict=True)
    }
    return quietly(env.step, state, actions, key)


def any_key() -> Array:
    """A key like the runner's, for tracing."""
    return jax.random.key(0, impl="threefry2x32")


def quietly(function: Callable[..., T], *arguments: PyTree) -> T:
    """`function(*arguments)` without its prints and callbacks, for a step that is played again."""
    if MISSING:
        return function(*arguments)
    traced, shapes = jax.make_jaxpr(functools.partial(function, *arguments), return_shape=True)()
    results = jaxpr_as_fun(_muted(traced) if traced.effects else traced)()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _muted(part: Any) -> Any:
    if isinstance(part, Jaxpr):
        kept = [one for one in part.eqns if one.outvars or one.primitive.name not in _CALLBACKS]
        return part.replace(
            eqns=[one.replace(params=jax.tree.map(_muted, one.params)) for one in kept]
        )
    return part.replace(jaxpr=_muted(part.jaxpr)) if isinstance(part, ClosedJaxpr) else part
