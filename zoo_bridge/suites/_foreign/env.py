"""The base class of the games that translate another suite's."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from jax import Array

from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep, Wrapper
from zoo_bridge.core.batching import when
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.upstream import stack_of
from zoo_bridge.suites._foreign.values import (
    fitted_space,
    info_like,
    templates,
    typed_like,
    widened,
)

T = TypeVar("T")
AGENT = "agent_0"


class Outcome(NamedTuple):
    """What a suite's reset or step gave. A reward or a flag is for all agents, or a row for each.

    `terminated` wins over `truncated`.
    """

    observation: PyTree
    state: State
    reward: Any = 0.0
    terminated: Any = False
    truncated: Any = False
    info: Mapping[str, PyTree] = {}
    agent_info: Mapping[str, PyTree] = {}
    acting: Any = True


class ForeignEnv(Env):
    """Translates `upstream`, the game of another suite.

    A suite fills in `_reset`, `_step` and perhaps `_draw`. With one agent, it then calls
    `_declare`. With several, it also overrides `_joined` and `_per_agent`, calls `_trace`, and sets
    the spaces itself.

    This class gives `upstream` the form of key that it works with, makes both methods return the
    same dtypes and infos, and tells a time limit from the rules. Where one flag reports both, the
    last step is played again as if the limit were later. What ends there too is terminated.
    """

    agents: tuple[str, ...] = (AGENT,)
    _observation_spaces: Mapping[str, Space]
    _action_spaces: Mapping[str, Space]
    # The templates of an outcome's parts.
    _state: PyTree
    _observation: PyTree
    _info: Mapping[str, PyTree] = MappingProxyType({})
    _agent_info: Mapping[str, PyTree] = MappingProxyType({})
    _reward_shape: tuple[int, ...] = ()
    _raw_keys = False
    _drawable = True  # unless `_draw` would fail for this game
    _longer: Any = None  # `upstream` with a later step limit, if that limit can end an episode
    # Where the limit cannot be moved: the state's leaves that count toward it, and its value.
    _counters: tuple[tuple[int, ...], float] | None = None

    def observation_space(self, agent: str) -> Space:
        return self._observation_spaces[agent]

    def action_space(self, agent: str) -> Space:
        return self._action_spaces[agent]

    def reward_space(self, agent: str) -> Space:
        return Box(-np.inf, np.inf, self._reward_shape, np.float32)

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        return self._emit(self._reset(self._key(key))._replace(reward=0.0))

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        stepped, timestep = self._advance(state, actions, key)
        if self._longer is None and self._counters is None:
            return stepped, timestep

        def by_the_rules() -> Array:
            if self._counters is None:
                game, start = self._with_later_limit(), state
            else:
                game, start = self, limits.rewound(state, stepped, *self._counters)
            again = limits.quietly(game._advance, start, actions, jax.random.clone(key))[1]
            return timestep.terminated & self._ended_by_rules(timestep, again)

        ended = timestep.terminated
        terminated = when(timestep.done & ended.any(), by_the_rules, ended)
        truncated = timestep.truncated | (ended & ~terminated)
        return stepped, timestep.replace(terminated=terminated, truncated=truncated)

    @property
    def can_render(self) -> bool:
        return self._drawable and type(self)._draw is not ForeignEnv._draw

    def render(self, state: State) -> np.ndarray:
        return self._draw(state) if self.can_render else super().render(state)

    @abstractmethod
    def _reset(self, key: Array) -> Outcome: ...

    @abstractmethod
    def _step(self, state: State, action: PyTree, key: Array) -> Outcome: ...

    def _draw(self, state: State) -> np.ndarray:
        raise NotImplementedError

    def _joined(self, actions: Actions) -> PyTree:
        """The agents' actions as `_step` takes them."""
        return jax.tree.map(jnp.asarray, actions[AGENT])

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        """Our state, and `timestep` with each agent's share of the outcome's observation."""
        return state, timestep.replace(observation={AGENT: seen})

    def _declare(self, observations: Space | None, actions: Space) -> None:
        """For one agent: trace the game, and fit the declared observations to what it emits."""
        self._action_spaces = {AGENT: actions}
        self._reward_shape = objectives(self._trace(placeholder(actions)).reward.shape)
        self._observation_spaces = {AGENT: fitted_space(observations, self._observation)}

    def _trace(self, action: PyTree, follow_reset: bool = False) -> Outcome:
        """Find the templates, as `templates` does, and return that of a step with `action`."""

        def step(state: State) -> Outcome:
            return self._step(state, jax.tree.map(jnp.asarray, action), self._any_key())

        def trace() -> Outcome:
            first = jax.eval_shape(lambda: self._reset(self._any_key()))
            self._observation, self._state, played = templates(
                self.name, first[:2], step, follow_reset
            )
            self._info = widened({**first.info, **played.info}, first.info)
            self._agent_info = played.agent_info
            return played

        return self._with_either_key(trace)

    def _advance(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        """One step, with the flags as upstream gives them."""
        # A copy of the containers, because some games write into the dicts of their state.
        state = jax.tree.map(jnp.asarray, state)
        return self._emit(self._step(state, self._joined(actions), self._key(key)))

    def _emit(self, played: Outcome) -> tuple[State, TimeStep]:
        terminated, truncated = self._for_each(played.terminated), self._for_each(played.truncated)
        reward, shape = jnp.asarray(played.reward), (len(self.agents), *self._reward_shape)
        timestep = TimeStep(
            observation={},
            reward=jnp.full(shape, reward.reshape(()))
            if reward.size == 1
            else reward.reshape(shape),
            terminated=terminated,
            truncated=truncated & ~terminated,
            acting=self._for_each(played.acting) & ~(terminated | truncated),
            info=info_like(self._info, played.info),
            agent_info=info_like(self._agent_info, played.agent_info),
        )
        state = typed_like(self._state, played.state)
        return self._per_agent(state, typed_like(self._observation, played.observation), timestep)

    def _for_each(self, flag: Array | bool) -> Array:
        return jnp.broadcast_to(jnp.asarray(flag, bool).ravel(), (len(self.agents),))

    def _with_later_limit(self) -> Self:
        return self.replace(upstream=self._longer)

    def _ended_by_rules(self, timestep: TimeStep, again: TimeStep) -> Array:
        """The agents that are out by the rules, given the same step under a later limit."""
        return again.terminated

    def _find_limit(self, package: str) -> None:
        """Find how a user's game for `package` limits its episodes, or ask. Call it last."""
        longer = limits.one_step_longer(self.upstream) or self.upstream
        # This fails where the limit is also the length of an array in the state, for example.
        with contextlib.suppress(Exception):
            later = self.replace(_longer=longer)._with_later_limit().replace(_longer=None)
            if not limits.end_alike(self, later):
                self._longer = longer
                return
        limit = limits.declared_limit(self.upstream)
        if limit == math.inf or (limit is None and getattr(self.upstream, "time_limit", 0) is None):
            return
        if not (counters := limits.ending_counters(self)):
            return
        if limit is not None:
            self._counters = counters, limit
        elif limits.terminates_on_count(self, counters) and not self._inherits_count(package):
            raise IncompatibleError(
                f"{self.name} ends after a fixed number of steps, and does not say whether that is "
                "a time limit, which truncates, or a rule, which terminates. Give the game the "
                "attribute time_limit: that number of steps for a limit, or None for a rule."
            )

    def _inherits_count(self, package: str) -> bool:
        """Whether the suite's own game that this one derives from ends on a count by its rules."""
        bases = type(stack_of(self.upstream)[-1]).__mro__
        parent = next(base for base in bases if base.__module__.startswith(f"{package}."))
        try:
            stock = self.replace(upstream=limits.with_game_class(self.upstream, parent))
            return limits.terminates_on_count(stock, limits.ending_counters(stock))
        except Exception:  # the suite's abstract class, or a game with another kind of state
            return False

    def _key(self, key: Array) -> Array:
        """`key` as upstream takes it. Both forms give the same draws."""
        typed = jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        # JAX reads raw words by its default generator, so another generator's key stays typed.
        if self._raw_keys and typed and key.dtype == jax.eval_shape(jax.random.key, 0).dtype:
            return jax.random.key_data(key)
        return key

    def _any_key(self) -> Array:
        return self._key(limits.any_key())

    def _with_either_key(self, trace: Callable[[], T]) -> T:
        """`trace()`, with the other form of key from now on if only that works."""
        try:
            return trace()
        except Exception:  # the game's own code can raise anything
            self._raw_keys = not self._raw_keys
            with contextlib.suppress(Exception):
                return trace()
            self._raw_keys = not self._raw_keys
            raise


def objectives(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the reward space of an agent whose reward has this shape."""
    return () if math.prod(shape) == 1 else (math.prod(shape),)


def idle_actions(game: Env) -> Actions:
    return {agent: placeholder(game.action_space(agent)) for agent in game.agents}


def in_working_precision(build: Callable[[], Any]) -> Any:
    """`build()`, a game or None. Where that game cannot run with 64 bits, it is built with 32."""
    if not jax.enable_x64.value:
        return build()
    try:
        if (env := build()) is not None:
            game, key = env.plain(), jax.random.key(0)
            jax.eval_shape(lambda key: game.step(game.reset(key)[0], idle_actions(game), key), key)
    except TypeError:
        with jax.enable_x64(False):
            return _In32Bits(build())
    return env


class _In32Bits(Wrapper):
    """For a game that mixes widths once `jax_enable_x64` is on, and then does not trace."""

    changes_play = False

    @property
    def params(self) -> PyTree:
        return self.env.params  # type: ignore[attr-defined]

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        with jax.enable_x64(False):
            return self.env.reset(key)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        actions = jax.tree.map(_narrowed, actions)
        with jax.enable_x64(False):
            return self.env.step(state, actions, key)

    def global_state(self, state: State) -> PyTree:
        with jax.enable_x64(False):
            return self.env.global_state(state)

    def render(self, state: State) -> np.ndarray:
        with jax.enable_x64(False):
            return self.env.render(state)

    def with_params(self, params: PyTree) -> Self:
        with jax.enable_x64(False):
            return super().with_params(params)


def _narrowed(action: Array) -> Array:
    action = jnp.asarray(action)
    return action.astype(np.float32 if jnp.issubdtype(action.dtype, jnp.floating) else np.int32)
