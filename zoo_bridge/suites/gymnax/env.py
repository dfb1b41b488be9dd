"""A Gymnax environment as an `Env`."""

import contextlib
import itertools
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from gymnax.environments.environment import Environment, EnvParams
from jax import Array

from zoo_bridge._compat import used_inputs
from zoo_bridge.core.batching import select
from zoo_bridge.core.env import State
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import (
    AGENT,
    ForeignEnv,
    Transition,
    as_info,
    as_member,
    as_tree,
    defined_in,
    fitted_space,
    from_tree,
    is_number,
    is_stock,
    layers,
    limits,
    objectives,
    templates,
)
from zoo_bridge.suites.gymnax import drawing
from zoo_bridge.suites.gymnax import params as parameters
from zoo_bridge.suites.gymnax.params import LIMIT, Names, is_traced, named_fields, replaced
from zoo_bridge.suites.gymnax.spaces import declared_actions, declared_observations, lies_within

_REPEATS_THE_TIMESTEP = ("discount", "final_observation", "terminated", "truncated")


class GymnaxEnv(ForeignEnv):
    """`params` is the game's `EnvParams`, with arrays for its values.

    Where some of them cannot be arguments of compiled code, it is a dict of those that can.
    """

    data_fields = ("params",)
    render_fps = 30
    params: EnvParams | dict[str, PyTree]
    _fixed: Names = frozenset()
    # The whole record, if `params` is a dict of some of its fields.
    _record: tuple[EnvParams, ...] = ()

    def __init__(
        self, upstream: Environment, params: EnvParams, changes: Mapping[str, Any]
    ) -> None:
        self.upstream = upstream
        self.name = f"gymnax/{upstream.name}"
        # A wrapper or an override acts in `step`, so `step_env` would go around it.
        self._bare = len(layers(upstream)) == 1 and defined_in("gymnax", upstream, "step")
        written = upstream.default_params
        defaults = parameters.as_arrays(written)
        if parameters.names_changes(params, defaults):
            params, changes = None, {**params, **changes}
        base = defaults if params is None else parameters.converted(params, defaults)
        arrays = parameters.changed(base, changes, frozenset())
        self._actions = declared_actions(upstream, arrays)
        self._declared = declared_observations(upstream, arrays)
        if not self._bare:
            self._check_step(arrays)

        stock = is_stock("gymnax", upstream)
        try:
            self._trace_fixing(arrays, {})
        except Exception:  # the game's own code can raise anything
            given = parameters.as_written({**named_fields(params), **changes}, written)
            if stock or not self._trace_with_some_fixed(arrays, given):
                raise
        parameters.changed(base, changes, self._unread)
        self._observation_spaces = {AGENT: fitted_space(self._declared, self._observation)}
        self._action_spaces = {AGENT: self._actions}
        self._first_limit: int | None = None
        if self._counts_steps(from_tree(self._state), arrays, own=False):
            self._first_limit = limits.time_limit(named_fields(arrays).get(LIMIT))
        # Before Gymnax 1.0, `step_env` folded the step limit into its flag, and many still do.
        if not stock and not self._states_truncation:
            self._find_limit("gymnax")

    @property
    def time_limit(self) -> int | None:  # type: ignore[override]
        """`params.max_steps_in_episode`; inside compiled code, its value at construction."""
        if self._first_limit is None or is_traced(self.params):
            return self._first_limit
        return limits.time_limit(named_fields(self._whole(self.params))[LIMIT])

    def _reset(self, key: Array) -> Transition:
        state, observation = self._start(key, self._whole(self.params))
        return Transition(observation, state)

    def _step(self, state: State, action: PyTree, key: Array) -> Transition:
        played = self._play(key, state, action, self._whole(self.params))
        terminated, ended = played.terminated, played.terminated | played.truncated
        if self._bare and (stated := limits.stated_truncation(played.info)) is not None:
            terminated &= ~stated
        return played._replace(terminated=terminated, truncated=ended)

    def with_params(self, params: PyTree) -> Self:
        """This game with another `EnvParams`, or with the fields that a dict names changed."""
        before = self._whole(self.params)
        if parameters.names_changes(params, before):
            params = parameters.changed(before, params, self._unread, self._fixed)
        params = parameters.converted(params, before, self._fixed)
        for name in parameters.differing(params, before, self._fixed):
            raise InvalidArgumentError(
                f"The static parameter {name!r} of {self.name} cannot change while it runs. "
                "Make a new game."
            )
        if not is_traced(parameters.data_of(params)) and not (
            lies_within(declared_observations(self.upstream, params), self._declared)
            and lies_within(declared_actions(self.upstream, params), self._actions)
        ):
            raise IncompatibleError(
                f"These parameters widen the spaces of {self.name}, which are fixed. Build the "
                "game with the widest values that you will use, as options of zb.make or as its "
                "default_params, and narrow them afterwards."
            )
        return self.replace(
            params=parameters.data_of(params, self._fixed) if self._record else params
        )

    @property
    def can_render(self) -> bool:
        return drawing.can_draw(layers(self.upstream)[-1])

    def render(self, state: State) -> np.ndarray:
        if not self.can_render:
            return super().render(state)
        *wrappers, game = layers(self.upstream)
        state = from_tree(jax.tree.map(jnp.asarray, state))
        for _ in wrappers:
            state = getattr(state, "env_state", state)
        return drawing.draw(game, state, self._whole(self.params))

    def _whole(self, params: EnvParams) -> EnvParams:
        """The record that the game takes."""
        return replaced(self._record[0], params) if self._record else params

    def _start(self, key: Array, params: EnvParams) -> tuple[State, PyTree]:
        # Gymnax's `reset` only compiles `reset_env`, which would trace the fixed parameters too.
        direct = len(layers(self.upstream)) == 1 and defined_in("gymnax", self.upstream, "reset")
        reset = self.upstream.reset_env if direct else self.upstream.reset
        observation, state = reset(key, params)
        return as_tree(state), as_member(self._declared, observation)

    def _play(self, key: Array, state: State, action: PyTree, params: EnvParams) -> Transition:
        game, state, action = self.upstream, from_tree(state), jax.tree.map(jnp.asarray, action)
        if self._bare:
            observation, state, reward, ended, info = game.step_env(key, state, action, params)
            cut = game.is_truncated(state, params) if self._counts_steps(state, params) else False
        else:
            observation, state, reward, ended, cut, info = game.step(key, state, action, params)
            observation = select(jnp.logical_or(ended, cut), info["final_observation"], observation)
        ended, cut = (jnp.asarray(flag, bool).reshape(()) for flag in (ended, cut))
        observation = as_member(self._declared, observation)
        return Transition(
            observation, as_tree(state), jnp.asarray(reward), ended, cut, as_info(info)
        )

    def _counts_steps(self, state: State, params: EnvParams, own: bool = True) -> bool:
        """Whether `is_truncated` works: the game's `own`, or Gymnax's, which needs a clock."""
        if not defined_in("gymnax", self.upstream, "is_truncated"):
            return own
        return hasattr(params, LIMIT) and (hasattr(state, "time") or not self._bare)

    def _with_later_limit(self) -> Self:
        params = self._whole(self.params)
        later = replaced(params, limits.later_limits(named_fields(params)))
        return self.replace(upstream=self._longer, params={}, _record=(later,))

    def _trace_fixing(self, arrays: EnvParams, fixed: Mapping[str, Any]) -> None:
        """Find the shapes and the unread parameters, with the `fixed` values compiled in."""
        record = replaced(arrays, fixed)
        data = parameters.data_of(record, frozenset(fixed))
        found: list[PyTree] = []

        def first_step(data: dict[str, PyTree]) -> PyTree:
            params = replaced(record, data)

            def step(state: State) -> tuple[State, PyTree, Transition]:
                action = placeholder(self._actions)
                played = self._play(self._any_key(), state, action, params)
                return played.state, played.observation, played

            first = self._start(self._any_key(), params)
            found[:] = templates(self.name, jax.eval_shape(lambda: first), step)
            return first, step(first[0])

        read = self._with_either_key(lambda: used_inputs(lambda d: first_step(d), data))
        names = [path[0].key for path, _ in jax.tree.leaves_with_path(data)]
        self._unread = frozenset(names) - {*itertools.compress(names, read), LIMIT}
        self._state, self._observation, played = found
        self._info = {k: v for k, v in played.info.items() if k not in _REPEATS_THE_TIMESTEP}
        self._states_truncation = self._bare and limits.states_truncation(played.info)
        self._reward_shape = objectives(played.reward.shape)
        self._fixed = frozenset(fixed)
        is_tree = data and not fixed and all(map(is_number, jax.tree.leaves(record)))
        self.params, self._record = (record, ()) if is_tree else (data, (record,))

    def _trace_with_some_fixed(self, arrays: EnvParams, given: Mapping[str, Any]) -> bool:
        """For a game that needs values in Python, as for a shape: compile in only those."""
        fixed = {name: given[name] for name in parameters.data_of(arrays)}
        try:
            self._trace_fixing(arrays, fixed)
        except Exception:
            return False
        for free in list(fixed):
            with contextlib.suppress(Exception):
                fewer = {name: value for name, value in fixed.items() if name != free}
                self._trace_fixing(arrays, fewer)
                fixed = fewer
        return True

    def _check_step(self, params: EnvParams) -> None:
        """Refuse a `step` that does not report the last observation before it resets."""
        reset_key, key = jax.random.split(jax.random.PRNGKey(0))
        first = self.upstream.reset(reset_key, params)
        stepped = self.upstream.step(key, first[1], placeholder(self._actions), params)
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
