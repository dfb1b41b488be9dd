"""A Gymnax environment as an `Env`."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import select
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import (
    defined_in,
    fitted_space,
    info_like,
    layers,
    to_gymnasium,
    typed_like,
)
from zoo_bridge.suites.gymnax import drawing
from zoo_bridge.suites.gymnax.params import LIMIT, as_arrays, changed, converted, is_traced
from zoo_bridge.suites.gymnax.spaces import declared_observations, lies_within

_AGENT = "agent_0"
_REPEATS_THE_TIMESTEP = ("discount", "final_observation", "terminated", "truncated")


class GymnaxEnv(Env):
    """One agent, `agent_0`. `params` is the game's `EnvParams`, with arrays for its values."""

    agents = (_AGENT,)
    data_fields = ("params",)
    render_fps = 30

    def __init__(self, upstream: Any, params: Any, changes: Mapping[str, Any]) -> None:
        self.upstream = upstream
        self.name = f"gymnax/{upstream.name}"
        # A wrapper or an override acts in `step`, so `step_env` would go around it.
        self._bare = len(layers(upstream)) == 1 and defined_in("gymnax", upstream, "step")
        defaults = as_arrays(upstream.default_params)
        if isinstance(params, Mapping):
            params, changes = None, {**params, **changes}
        base = defaults if params is None else converted(params, defaults)
        self.params = changed(base, changes, frozenset())
        self._actions = to_gymnasium(upstream.action_space(self.params))
        if not self._bare:
            self._check_step()

        traced, stepped = jax.make_jaxpr(self._first_step, return_shape=True)(self.params)
        _, read = dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars))
        fields = [path[0].name for path, _ in jax.tree.leaves_with_path(self.params)]
        self._unread = frozenset(fields) - {*itertools.compress(fields, read), LIMIT}
        changed(base, changes, self._unread)

        self._observation, self._state, *_, info = stepped[1]
        self._info = {name: info[name] for name in info if name not in _REPEATS_THE_TIMESTEP}
        self._declared = declared_observations(upstream, self.params)
        self._observations = fitted_space(self._declared, self._observation)
        self._first_limit: int | None = None
        if hasattr(self.params, LIMIT) and defined_in("gymnax", upstream, "is_truncated"):
            self._first_limit = math.ceil(getattr(self.params, LIMIT))

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        """`params.max_steps_in_episode`; inside compiled code, its value at construction."""
        if self._first_limit is None or is_traced(self.params):
            return self._first_limit
        return math.ceil(getattr(self.params, LIMIT))

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observations

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._actions

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        observation, state = self.upstream.reset(key, self.params)
        return self._emit(observation, state, 0.0, False, False, {})

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        return self._emit(*self._transition(key, state, actions[_AGENT], self.params))

    def with_params(self, params: PyTree) -> Self:
        """This game with another `EnvParams`, or with the fields that a dict names changed."""
        if isinstance(params, Mapping):
            params = changed(self.params, params, self._unread)
        params = converted(params, self.params)
        if len({jax.tree.structure(params), jax.tree.structure(self.params)}) > 1:
            raise InvalidArgumentError(
                f"A static parameter of {self.name} cannot change while it runs. Make a new game."
            )
        if not is_traced(params) and not (
            lies_within(declared_observations(self.upstream, params), self._declared)
            and lies_within(to_gymnasium(self.upstream.action_space(params)), self._actions)
        ):
            raise IncompatibleError(
                f"These parameters widen the spaces of {self.name}, which are fixed. Build the "
                "game with the widest values that you will use, as options of zb.make or as its "
                "default_params, and narrow them afterwards."
            )
        return self.replace(params=params)

    @property
    def can_render(self) -> bool:
        return drawing.can_draw(layers(self.upstream)[-1])

    def render(self, state: State) -> np.ndarray:
        if not self.can_render:
            return super().render(state)
        *wrappers, game = layers(self.upstream)
        for _ in wrappers:
            state = getattr(state, "env_state", state)
        return drawing.draw(game, jax.tree.map(jnp.asarray, state), self.params)

    def _transition(self, key: Array, state: State, action: PyTree, params: Any) -> tuple[Any, ...]:
        action = jax.tree.map(jnp.asarray, action)
        if self._bare:
            observation, state, reward, ended, info = self.upstream.step_env(
                key, state, action, params
            )
            return (
                observation,
                state,
                reward,
                ended,
                self.upstream.is_truncated(state, params),
                info,
            )
        observation, state, reward, ended, cut, info = self.upstream.step(
            key, state, action, params
        )
        observation = select(jnp.logical_or(ended, cut), info["final_observation"], observation)
        return observation, state, reward, ended, cut, info

    def _first_step(self, params: Any) -> Any:
        key = jax.random.PRNGKey(0)
        observation, state = self.upstream.reset(key, params)
        return observation, self._transition(key, state, placeholder(self._actions), params)

    def _check_step(self) -> None:
        """Refuse a `step` that does not report the last observation before it resets."""
        key = jax.random.PRNGKey(0)
        first = self.upstream.reset(key, self.params)
        stepped = self.upstream.step(key, first[1], placeholder(self._actions), self.params)
        if isinstance(stepped, tuple) and len(stepped) == 6 and "final_observation" in stepped[5]:
            observation, _, _, ended, cut, info = stepped
            pairs = zip(
                *map(jax.tree.leaves, (observation, info["final_observation"])), strict=False
            )
            if ended or cut or all(np.array_equal(*pair) for pair in pairs):
                return
        raise IncompatibleError(
            f"{type(self.upstream).__name__}.step would lose each episode's last observation. It "
            "must return Gymnax's six values, and change info['final_observation'] as it changes "
            "the observation. Or pass the bare environment, and use zb.wrappers."
        )

    def _emit(
        self, observation: PyTree, state: State, reward: Any, ended: Any, cut: Any, info: Any
    ) -> tuple[State, TimeStep]:
        terminated, truncated = (jnp.asarray(flag, bool).reshape(1) for flag in (ended, cut))
        return typed_like(self._state, state), TimeStep(
            observation={_AGENT: typed_like(self._observation, observation)},
            reward=jnp.asarray(reward).reshape(1),
            terminated=terminated,
            truncated=truncated & ~terminated,
            info=info_like(self._info, info),
        )
