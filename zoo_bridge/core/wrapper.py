"""Base classes for wrappers, and the rule that lets them compose in any order."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import gymnasium
import jax
import numpy as np
from jax import Array

from zoo_bridge.core.batching import over_copies, when
from zoo_bridge.core.env import Actions, Env, State, Statistics
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.timestep import TimeStep, with_added

T = TypeVar("T")


def _with_final(game: Env, state: State, timestep: TimeStep) -> TimeStep:
    final = {"final_observation": timestep.observation}
    if game.state_space is not None:
        final["final_global_state"] = game.global_state(state)
    return timestep.replace(info=with_added(timestep.info, final))


def _per_key(env: Env, function: Callable[..., T], *args: PyTree, key: Array) -> T:
    if not env.batched:
        return function(*args, key)
    typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if key.ndim != (1 if typed else 2):
        raise InvalidArgumentError(
            f"A VecEnv takes one key for each sub-environment, not an array of shape {key.shape}. "
            "Pass jax.random.split(key, num_envs)."
        )
    return over_copies(function)(*args, key)


def _start(env: Env, start: Callable[..., PyTree], *state: State, key: Array) -> PyTree:
    def started(*arguments: PyTree) -> tuple[State, TimeStep]:
        state, timestep = start(*arguments)
        return state, _with_final(env.plain(), state, timestep) if env.auto_resets else timestep

    return _per_key(env, started, *state, key=key)


def _step(env: Env, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
    game = env.plain()

    def step_and_restart(state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        step_key, restart_key = jax.random.split(key)
        state, last = game.step(state, actions, step_key)
        last = _with_final(game, state, last)

        def restart() -> tuple[State, TimeStep]:
            restarted, first = game.restart(game.active_where(state, last.done), restart_key)
            return restarted, last.replace(
                observation=first.observation, action_mask=first.action_mask, acting=first.acting
            )

        return when(last.done, restart, (state, last))

    step = step_and_restart if env.auto_resets else game.step
    return _per_key(env, step, state, actions, key=key)


def _per_copy(env: Env, function: Callable[[State], T], state: State) -> T:
    return over_copies(function)(state) if env.batched else function(state)


def _statistics(env: Env, state: State) -> dict[str, PyTree]:
    # Every copy holds the same values.
    one_copy = jax.tree.map(lambda leaf: leaf[0], state) if env.batched else state
    return env.plain().statistics(one_copy)


def _load_statistics(env: Env, state: State, statistics: Statistics) -> State:
    return _per_copy(env, lambda one: env.plain().load_statistics(one, statistics), state)


# How a stack with `VecEnv` or `AutoReset` runs each method: batched, and with resets.
_DRIVEN: dict[str, Callable[..., PyTree]] = {
    "reset": lambda env, key: _start(env, env.plain().reset, key=key),
    "restart": lambda env, state, key: _start(env, env.plain().restart, state, key=key),
    "step": _step,
    "global_state": lambda env, state: _per_copy(env, env.plain().global_state, state),
    "statistics": _statistics,
    "load_statistics": _load_statistics,
}


def _seeing_one_copy(method: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Let `method` assume one copy and one episode: batching and resets are put around it."""
    drive = _DRIVEN[method.__name__]

    @functools.wraps(method)
    def call(self: Env, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if self.batched or self.auto_resets:
            return drive(self, *args, **kwargs)
        return method(self, *args, **kwargs)

    return call


class _InnerTimeLimit:
    """The inner game's `time_limit`, read on each use since new parameters may change it."""

    def __get__(self, wrapper: "Wrapper | None", owner: type) -> int | None:
        return None if wrapper is None else wrapper._outer_limit(wrapper.env.time_limit)


class Wrapper(Env):
    """An environment that changes another one, `self.env`, and forwards the rest.

    A wrapper is always written for one copy and one episode. Wherever `VecEnv` and `AutoReset`
    stand in a stack, they take effect outside all other wrappers, so a stack gives the same
    numbers with them above or below. `restart` runs the wrapper's own `reset` on top of the inner
    `restart`; override it only to carry something over. To keep state, see `StatefulWrapper`.

    Args:
        env: The environment to wrap.

    Attributes:
        changes_play: Whether the wrapper changes what agents see or what their actions mean. Set it
            to False otherwise, and self-play accepts the wrapper outside `OpponentWrapper`.

    Raises:
        InvalidArgumentError: If `env` is not an `Env`.

    Examples:
        >>> import jax
        >>> import zoo_bridge as zb
        >>> class DoubleReward(zb.Wrapper):
        ...     def step(self, state, actions, key):
        ...         state, timestep = self.env.step(state, actions, key)
        ...         return state, timestep.replace(reward=2 * timestep.reward)
        >>> env, key = DoubleReward(zb.make("zoo/rock_paper_scissors")), jax.random.key(0)
        >>> state, _ = env.reset(key)
        >>> env.step(state, {"player_0": 1, "player_1": 0}, key)[1].reward.tolist()
        [2.0, -2.0]
    """

    data_fields: ClassVar[tuple[str, ...]] = ("env",)
    changes_play: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in _DRIVEN.keys() & vars(cls).keys():
            setattr(cls, name, _seeing_one_copy(vars(cls)[name]))

    def __init__(self, env: Env) -> None:
        if not isinstance(env, Env):
            raise InvalidArgumentError(
                f"{type(self).__name__} wraps a zb.Env, not {env!r}. "
                "Pass zb.make(id) or zb.wrap(upstream_env)."
            )
        self.env = env
        forwarded = {
            "agents": tuple(env.agents),
            "teams": env.teams,
            "name": env.name,
            "turn_based": env.turn_based,
            "state_space": env.state_space,
            "render_fps": env.render_fps,
            "upstream": env.upstream,
            "batched": env.batched,
            "auto_resets": env.auto_resets,
            "annotated_info": env.annotated_info,
        }
        own = type(self).__mro__[: type(self).__mro__.index(Wrapper)]
        for name, value in forwarded.items():
            if name not in vars(self) and not any(name in vars(base) for base in own):
                setattr(self, name, value)

    time_limit = _InnerTimeLimit()  # type: ignore[assignment]

    def _outer_limit(self, inner: int | None) -> int | None:
        return inner

    def inner_state(self, state: State) -> State:
        """The part of `state` that belongs to `self.env`."""
        return state

    def with_inner_state(self, state: State, inner: State) -> State:
        """`state` with `inner` in place of the part that belongs to `self.env`."""
        return inner

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self.env.observation_space(agent)

    def action_space(self, agent: str) -> gymnasium.Space:
        return self.env.action_space(agent)

    def reward_space(self, agent: str) -> gymnasium.Space:
        return self.env.reward_space(agent)

    @_seeing_one_copy
    def reset(self, key: Array) -> tuple[State, TimeStep]:
        return self.env.reset(key)

    @_seeing_one_copy
    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        inner, timestep = self.env.step(self.inner_state(state), actions, key)
        return self.with_inner_state(state, inner), timestep

    @_seeing_one_copy
    def restart(self, state: State, key: Array) -> tuple[State, TimeStep]:
        restart = functools.partial(self.env.restart, self.inner_state(state))
        return self.replace(env=self.env.replace(reset=restart)).reset(key)

    def active_where(self, state: State, flag: Array, anew: bool = False) -> State:
        if not overrides(self.env, "active_where"):
            return state
        inner = self.env.active_where(self.inner_state(state), flag, anew)
        return self.with_inner_state(state, inner)

    @_seeing_one_copy
    def global_state(self, state: State) -> PyTree:
        return self.env.global_state(self.inner_state(state))

    @_seeing_one_copy
    def statistics(self, state: State) -> dict[str, PyTree]:
        return self.env.statistics(self.inner_state(state))

    @_seeing_one_copy
    def load_statistics(self, state: State, statistics: Statistics) -> State:
        inner = self.env.load_statistics(self.inner_state(state), statistics)
        return self.with_inner_state(state, inner)

    def with_statistics(self, statistics: Statistics, frozen: bool | None = None) -> Self:
        return self.replace(env=self.env.with_statistics(statistics, frozen))

    def with_params(self, params: PyTree) -> Self:
        return self.replace(env=self.env.with_params(params))

    def pinned(
        self,
        opponent: str | Mapping[str, str] | None = None,
        seat: str | None = None,
        copies: Iterable[int] | None = None,
    ) -> Self:
        return self.replace(env=self.env.pinned(opponent, seat, copies))

    def render(self, state: State) -> np.ndarray:
        return self.env.render(self.inner_state(state))

    @property
    def can_render(self) -> bool:
        return self.env.can_render or type(self).render is not Wrapper.render

    @property
    def unwrapped(self) -> Env:
        return self.env.unwrapped

    def plain(self) -> Env:
        if not (self.batched or self.auto_resets):
            return self
        return self.replace(env=self.env.plain(), batched=False, auto_resets=False)

    @property
    def outdated(self) -> bool:
        return self.env.outdated

    def refreshed(self, state: State = None) -> Self:
        inner = self.env.refreshed(None if state is None else self.inner_state(state))
        return self if inner is self.env else self.replace(env=inner)

    def annotate(self, info: Mapping[str, PyTree]) -> dict[str, np.ndarray]:
        return self.env.annotate(info)

    def fault(self, info: Mapping[str, PyTree]) -> BaseException | None:
        return self.env.fault(info)

    def _without_pools(self) -> Self:
        return self.replace(env=self.env._without_pools())

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{self.env!r}>"


class WrapperState(NamedTuple):
    """The state of a `StatefulWrapper`.

    Attributes:
        inner: The state of the wrapped environment.
        own: The wrapper's own state, a pytree of arrays.
    """

    inner: State
    own: PyTree


class StatefulWrapper(Wrapper):
    """A wrapper with a state of its own, such as a step counter.

    A subclass's `reset` and `step` return a `WrapperState`, and pass `state.inner` on to
    `self.env`. The inherited methods, such as `render`, find the inner state by themselves.
    """

    def inner_state(self, state: WrapperState) -> State:
        return state.inner

    def with_inner_state(self, state: WrapperState, inner: State) -> WrapperState:
        return state._replace(inner=inner)


def layers(env: Env) -> list[Env]:
    """The stack from its outermost wrapper down to the game."""
    return [env, *layers(env.env)] if isinstance(env, Wrapper) else [env]


def overrides(env: Env, method: str) -> bool:
    """Whether any layer of the stack has a `method` of its own."""
    inherited = getattr(Env, method), getattr(Wrapper, method)
    return any(getattr(type(layer), method) not in inherited for layer in layers(env))
