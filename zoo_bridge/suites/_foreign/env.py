"""The base class of the games that translate another suite's."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

import gymnasium
import jax
import numpy as np
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import when
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.construction import layers

T = TypeVar("T")


class ForeignEnv(Env):
    """Gives `upstream` the form of key that it works with, and tells its limit from its rules.

    Where one flag reports both, the last step is played again as if the limit were later. What
    ends there too has ended by the rules.
    """

    _raw_keys = False
    _reward_shape: tuple[int, ...] = ()
    _longer: Any = None  # `upstream` with a later step limit, if that limit can end an episode
    # Where the limit cannot be moved: the state's leaves that count toward it, and its value.
    _counters: tuple[tuple[int, ...], float] | None = None

    def reward_space(self, agent: str) -> gymnasium.Space:
        return gymnasium.spaces.Box(-np.inf, np.inf, self._reward_shape, np.float32)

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

    @abstractmethod
    def _advance(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        """One step, with the flags as upstream gives them."""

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
        bases = type(layers(self.upstream)[-1]).__mro__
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
