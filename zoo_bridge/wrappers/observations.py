"""Wrappers that change what agents observe."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple, flatten_space
from jax import Array

from zoo_bridge.core import (
    Actions,
    Env,
    PyTree,
    State,
    StatefulWrapper,
    TimeStep,
    Wrapper,
    WrapperState,
)
from zoo_bridge.core.batching import select
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.core.masks import component_sizes, full_mask, playable_mask
from zoo_bridge.core.node import ArrayT
from zoo_bridge.core.spaces import SpacePath, bounds, map_space
from zoo_bridge.wrappers._base import (
    MASK_KEY,
    ObservationWrapper,
    SpaceWrapper,
    float_box,
    has_bounds,
    in_dtype,
    interval,
    measurements,
    rebuild,
    refuse_outside,
    refuse_second,
    require_bounds_fit,
    with_bounds,
)

_ID_KEY = "agent_id"


def shown_mask(env: Env, agent: str, timestep: TimeStep) -> Array:
    """The action mask that a policy gets: never empty, and one action for an agent that waits.

    The last step keeps the game's own, which a learner needs to bootstrap at a time limit.
    """
    counts = timestep.acting[env.agents.index(agent)] | timestep.done
    space = env.action_space(agent)
    return playable_mask(space, full_mask(space, timestep.action_mask, agent), counts)


class MaskInObservation(ObservationWrapper):
    """Observations become `{"observation": ..., "action_mask": int8 [actions]}`.

    That is where PettingZoo's classic games keep the action mask, and where Tianshou and RLlib read
    it. Put this wrapper outside those that reshape observations.

    Args:
        env: The environment to wrap.

    Raises:
        IncompatibleError: Unless all actions are `Discrete` or `MultiDiscrete`.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> MaskInObservation(KuhnPoker()).observation_space("player_0")["action_mask"]
        Box(0, 1, (2,), int8)
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_second(self, MaskInObservation, "a second would nest the observation again")
        spaces = {}
        for agent in self.agents:
            if not (size := sum(component_sizes(env.action_space(agent)))):
                raise IncompatibleError(
                    f"MaskInObservation needs Discrete or MultiDiscrete actions, but {agent} has "
                    f"{env.action_space(agent)}, which takes no action mask. Leave the wrapper out."
                )
            spaces[agent] = Dict(
                {"observation": env.observation_space(agent), MASK_KEY: Box(0, 1, (size,), np.int8)}
            )
        self._observation_spaces = spaces

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        mask = shown_mask(self, agent, timestep).astype(jnp.int8)
        return {"observation": timestep.observation[agent], MASK_KEY: mask}


def refuse_outside_mask(wrapper: Wrapper) -> None:
    """Raise if `wrapper`, which reshapes observations, stands outside `MaskInObservation`."""
    refuse_outside(
        wrapper, MaskInObservation, "consumers would no longer find a correct action mask there"
    )


class FlattenObservation(ObservationWrapper):
    """Turns each observation, and the global state, into one float32 vector.

    The layout is that of `gymnasium.spaces.flatten`: parts in the space's order, and discrete
    values one-hot.

    Args:
        env: The environment to wrap.
    """

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self._observation_spaces = {
            agent: _flat_space(env.observation_space(agent)) for agent in self.agents
        }
        if env.state_space is not None:
            self.state_space = _flat_space(env.state_space)

    def global_state(self, state: State) -> Array:
        whole = self.env.global_state(state)  # raises if there is no state_space
        return _flatten(cast(Space, self.env.state_space), whole)

    def _observe(self, agent: str, timestep: TimeStep) -> Array:
        return _flatten(self.env.observation_space(agent), timestep.observation[agent])


def _flat_space(space: Space) -> Box:
    flat = cast(Box, flatten_space(rebuild(flatten_space, space)))  # `rebuild` refuses odd spaces
    return float_box(flat.low, flat.high)


def _flatten(space: Space, observation: PyTree) -> Array:
    pieces: list[Array] = []

    def collect(leaf: Space, value: Array) -> None:
        if sizes := component_sizes(leaf):
            indices = jnp.ravel(value - bounds(leaf)[0])
            pieces.extend(jax.nn.one_hot(indices[at], size) for at, size in enumerate(sizes))
        else:
            pieces.append(jnp.ravel(value))

    map_space(collect, space, observation)
    return jnp.concatenate([piece.astype(jnp.float32) for piece in pieces])


class AddIDToObs(ObservationWrapper):
    """Appends each agent's index, one-hot, to its observation, for parameter sharing.

    A vector `[D]` becomes `[D + num_agents]`, and an image `[H, W, C]` becomes
    `[H, W, C + num_agents]`. A `Dict` gets the key `"agent_id"`, a `Tuple` a last part, and any
    other space becomes a `Tuple` of the two.

    Args:
        env: The environment to wrap.
        num_agents: The length of the one-hot code. Default: the game's number of agents.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> AddIDToObs(KuhnPoker()).observation_space("player_0").shape  # 11 + 2
        (13,)
    """

    def __init__(self, env: Env, num_agents: int | None = None) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self.num_agents = len(self.agents)
        if num_agents is not None:
            self.num_agents = whole_number("num_agents", num_agents, self.num_agents)
        self._observation_spaces = {
            agent: self._space_with_id(env.observation_space(agent)) for agent in self.agents
        }

    def _space_with_id(self, space: Space) -> Space:
        shape = space.shape if isinstance(space, Box) else ()
        cells = math.prod(shape if len(shape) == 2 else shape[:-1])
        require_bounds_fit("num_agents", self.num_agents, cells * len(self.agents))
        if isinstance(space, Box):
            ones = np.ones(self.num_agents)
            return with_bounds(
                space, _append(np, space, space.low, 0 * ones), _append(np, space, space.high, ones)
            )
        code = Box(0.0, 1.0, (self.num_agents,), np.float32)
        if not isinstance(space, Dict):
            return Tuple([*space.spaces, code] if isinstance(space, Tuple) else [space, code])
        if _ID_KEY in space.spaces:
            raise IncompatibleError(
                f"The observations of {self.env!r} already have the key {_ID_KEY!r}. "
                "Leave AddIDToObs out."
            )
        return Dict([*space.spaces.items(), (_ID_KEY, code)])

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        space, observation = self.env.observation_space(agent), timestep.observation[agent]
        code = (np.arange(self.num_agents) == self.agents.index(agent)).astype(np.float32)
        if isinstance(space, Box):
            return _append(jnp, space, in_dtype(space, observation), code)
        if isinstance(space, Dict):
            return {**observation, _ID_KEY: jnp.asarray(code)}
        parts = observation if isinstance(space, Tuple) else [observation]
        return (*parts, jnp.asarray(code))


def _append(numpy: ModuleType, space: Box, values: ArrayT, code: np.ndarray) -> ArrayT:
    """`code` on the last axis of `values`, which are a bound (NumPy) or an observation (JAX)."""
    if values.ndim in (0, 2):
        values = values[..., None]
    # Full brightness, so that an image keeps the bounds by which consumers recognise it.
    is_image = values.ndim == 3 and space.dtype == np.uint8 and (space.high == 255).all()
    code = (code * (255 if is_image else 1)).astype(values.dtype)
    planes = numpy.broadcast_to(code, (*values.shape[:-1], len(code)))
    return numpy.concatenate([values, planes], axis=-1)


class FrameStack(SpaceWrapper, StatefulWrapper):
    """Each agent sees its last `num_frames` observations, oldest first, on the last axis.

    `[D]` becomes `[num_frames * D]` and `[H, W, C]` becomes `[H, W, num_frames * C]`; a scalar or a
    2-D array gets a new last axis. An episode starts with its first observation repeated. In a
    turn-based game the earlier frames are those of the agent's own turns.

    Args:
        env: The environment to wrap.
        num_frames: How many observations to stack, up to 1024.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> FrameStack(KuhnPoker(), 3).observation_space("player_0").shape  # 3 * 11
        (33,)
    """

    def __init__(self, env: Env, num_frames: int = 4) -> None:
        super().__init__(env)
        refuse_outside_mask(self)
        self.num_frames = whole_number("num_frames", num_frames, maximum=1024)
        self._observation_spaces = {
            agent: rebuild(self._stacked_space, env.observation_space(agent))
            for agent in self.agents
        }

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.reset(key)
        earlier = {
            agent: [self._frame(agent, timestep)] * (self.num_frames - 1) for agent in self.agents
        }
        return self._stack(inner, earlier, timestep)

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.step(state.inner, actions, key)
        return self._stack(inner, state.own, timestep)

    def _stack(
        self, inner: State, earlier: dict[str, list[PyTree]], timestep: TimeStep
    ) -> tuple[WrapperState, TimeStep]:
        kept, observation = {}, {}
        for index, agent in enumerate(self.agents):
            frames = [*earlier[agent], self._frame(agent, timestep)]
            observation[agent] = jax.tree.map(lambda *parts: _join(jnp, parts), *frames)
            kept[agent] = frames[1:]
            if self.turn_based:
                kept[agent] = select(timestep.acting[index], frames[1:], frames[:-1])
        return WrapperState(inner, kept), timestep.replace(observation=observation)

    def _frame(self, agent: str, timestep: TimeStep) -> PyTree:
        return map_space(in_dtype, self.env.observation_space(agent), timestep.observation[agent])

    def _stacked_space(self, leaf: Space) -> Space:
        require_bounds_fit("num_frames", self.num_frames, bounds(leaf)[0].size * len(self.agents))
        low, high = (_join(np, [side] * self.num_frames) for side in bounds(leaf))
        return with_bounds(leaf, low, high)


def _join(numpy: ModuleType, frames: Sequence[ArrayT]) -> ArrayT:
    join = numpy.stack if frames[0].ndim in (0, 2) else numpy.concatenate
    return join(frames, axis=-1)


class NormalizeObservation(ObservationWrapper):
    """Maps each `Box`'s bounds linearly onto `[low, high]`, in observations and the global state.

    The results are float32, in the same shapes. An entry that lacks a bound keeps its value, and
    one whose bounds are equal goes to the middle. Discrete parts and action masks are left alone.
    For unbounded observations, see `RunningNormalizeObservation`.

    Args:
        env: The environment to wrap.
        low: What the lower bound becomes.
        high: What the upper bound becomes.

    Examples:
        >>> from zoo_bridge.games import KuhnPoker
        >>> NormalizeObservation(KuhnPoker()).observation_space("player_0")
        Box(-1.0, 1.0, (11,), float32)
    """

    def __init__(self, env: Env, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__(env)
        self.low, self.high = interval(low, high)
        self._observation_spaces = {
            agent: self._scaled_space(env.observation_space(agent)) for agent in self.agents
        }
        if env.state_space is not None:
            self.state_space = self._scaled_space(env.state_space)

    def global_state(self, state: State) -> PyTree:
        return self._scaled(self.env.state_space, self.env.global_state(state))

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        return self._scaled(self.env.observation_space(agent), timestep.observation[agent])

    def _scaled_space(self, space: Space) -> Space:
        def scale(leaf: Box, path: SpacePath | None) -> Space:
            if path is None:
                return leaf
            bounded = has_bounds(leaf)
            return float_box(
                np.where(bounded, self.low, leaf.low.astype(np.float64)),
                np.where(bounded, self.high, leaf.high.astype(np.float64)),
            )

        return rebuild(scale, space, measurements(space))

    def _scaled(self, space: Any, observation: PyTree) -> PyTree:
        def scale(leaf: Box, path: SpacePath | None, value: Array) -> Array:
            if path is None:
                return value
            value = jnp.asarray(value, jnp.float32)
            if not (bounded := has_bounds(leaf)).any():
                return value
            low, high = (
                np.where(bounded, side, 0.0).astype(float) for side in (leaf.low, leaf.high)
            )
            slope = (self.high - self.low) / np.where(high > low, high - low, np.inf)
            centred = value - np.asarray((low + high) / 2, np.float32)
            scaled = centred * np.asarray(slope, np.float32) + (self.low + self.high) / 2
            # Rounding could carry a value at a bound out of the space.
            scaled = jnp.clip(scaled, self.low, self.high)
            return scaled if bounded.all() else jnp.where(bounded, scaled, value)

        return map_space(scale, space, measurements(space), observation)
