"""The `jumanji.Environment` around a game."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from jax import Array
from jumanji import specs
from jumanji.types import StepType
from jumanji.types import TimeStep as JumanjiStep

from zoo_bridge.adapters.jumanji.stacking import batchify, is_homogenous, merge_space, unbatchify
from zoo_bridge.core import Env, PyTree, State, Statistics, TimeStep
from zoo_bridge.core.batching import strongly_typed, when
from zoo_bridge.core.errors import IncompatibleError, InvalidActionError, UnsupportedError
from zoo_bridge.core.masks import component_sizes
from zoo_bridge.core.spaces import bounds, device_dtype, map_space, space_leaves
from zoo_bridge.core.timestep import with_added
from zoo_bridge.wrappers._base import in_dtype
from zoo_bridge.wrappers.observations import shown_mask


class Observation(NamedTuple):
    """Each field has a leading agent axis."""

    agents_view: PyTree
    action_mask: Array
    step_count: Array


class ObservationGlobalState(NamedTuple):
    """An `Observation` with the global state, repeated for each agent."""

    agents_view: PyTree
    action_mask: Array
    global_state: PyTree
    step_count: Array


class ViewState(NamedTuple):
    state: State  # the game's
    key: Array
    step: Array
    done: Array


class JumanjiView(jumanji.Environment):
    """One copy of a game, with actions, rewards and discounts on an agent axis.

    The last step carries the true last observation. A step after it starts the next episode, and
    keeps what outlives one, such as episode metrics and running statistics.

    Attributes:
        game: The `zb.Env` stack, without `VecEnv` and `AutoReset`.
        action_dim: The width of the mask: the number of choices, or of continuous entries.
    """

    def __init__(self, env: Env, global_state: bool = False) -> None:
        if not is_homogenous(env):
            raise IncompatibleError(
                f"The agents of {env.name} have unequal spaces, so their values do not stack. "
                "Wrap the game in wrappers.PadSpaces."
            )
        if global_state and env.state_space is None:
            raise UnsupportedError(f"{env.name} has no global state. Leave global_state unset.")
        self.game = env.plain()
        self.agents = tuple(env.agents)
        self.num_agents = len(self.agents)
        self.time_limit = env.time_limit
        self.has_global_state = bool(global_state)
        actions = env.action_space(self.agents[0])
        self.action_dim = sum(
            sum(component_sizes(leaf)) or math.prod(leaf.shape) for _, leaf in space_leaves(actions)
        )
        self._actions = self._for_all(actions)
        super().__init__()

    def reset(self, key: Array) -> tuple[ViewState, JumanjiStep]:
        key, game_key = jax.random.split(key)
        return self._first(*self.game.reset(game_key), key)

    def step(self, state: ViewState, action: PyTree) -> tuple[ViewState, JumanjiStep]:
        key, game_key, restart_key = jax.random.split(state.key, 3)
        actions = unbatchify(map_space(_checked_action, self._actions, action), self.agents)
        game, timestep = self.game.step(
            self.game.active_where(state.state, ~state.done), actions, game_key
        )
        step_type = jnp.where(timestep.done, StepType.LAST, StepType.MID)
        stepped = self._viewed(
            ViewState(game, key, state.step + 1, timestep.done), timestep, step_type
        )
        ended = self.game.active_where(game, state.done, anew=True)
        return when(
            state.done, lambda: self._first(*self.game.restart(ended, restart_key), key), stepped
        )

    def statistics(self, state: ViewState) -> dict[str, PyTree]:
        """The running statistics of the stack's wrappers, in one copy's state."""
        return self.game.statistics(state.state)

    def load_statistics(self, state: ViewState, statistics: Statistics) -> ViewState:
        """One copy's state with those statistics overwritten."""
        return state._replace(state=self.game.load_statistics(state.state, statistics))

    def render(self, state: ViewState) -> np.ndarray:
        return self.game.render(state.state)

    @property
    def unwrapped(self) -> Any:
        """The suite's own environment; for a game that is a `zb.Env` itself, that."""
        return self.game.unwrapped if self.game.upstream is None else self.game.upstream

    @cached_property
    def observation_spec(self) -> specs.Spec:
        views = self._for_all(self.game.observation_space(self.agents[0]))
        most_steps = self.time_limit or np.iinfo(np.int32).max
        parts = {
            "agents_view": spec_of(views, "agents_view"),
            "action_mask": specs.BoundedArray(
                (self.num_agents, self.action_dim), bool, False, True, "action_mask"
            ),
            "step_count": specs.BoundedArray(
                (self.num_agents,), jnp.int32, 0, most_steps, "step_count"
            ),
        }
        if not self.has_global_state:
            return specs.Spec(Observation, "ObservationSpec", **parts)
        parts["global_state"] = spec_of(self._for_all(self.game.state_space), "global_state")
        return specs.Spec(ObservationGlobalState, "ObservationSpec", **parts)

    @cached_property
    def action_spec(self) -> specs.Spec:
        return spec_of(self._actions, "action")

    @cached_property
    def reward_spec(self) -> specs.Array:
        objectives = self.game.reward_space(self.agents[0]).shape or ()
        return specs.Array((self.num_agents, *objectives), jnp.float32, "reward")

    @cached_property
    def discount_spec(self) -> specs.BoundedArray:
        return specs.BoundedArray((self.num_agents,), jnp.float32, 0.0, 1.0, "discount")

    def __repr__(self) -> str:
        return f"JumanjiView({self.game!r})"

    def _for_all(self, space: Any) -> Space:
        return merge_space(dict.fromkeys(self.agents, space))

    def _first(self, game: State, timestep: TimeStep, key: Array) -> tuple[ViewState, JumanjiStep]:
        state = ViewState(game, key, jnp.int32(0), jnp.bool_(False))
        return self._viewed(state, timestep, StepType.FIRST)

    def _viewed(
        self, state: ViewState, timestep: TimeStep, step_type: Array
    ) -> tuple[ViewState, JumanjiStep]:
        extras = {**timestep.info, **timestep.agent_info}
        if self.game.turn_based:
            extras = with_added(extras, {"acting": timestep.acting})
        # A dead unit can stay in the game to earn its team's reward, yet has no future of its own.
        goes_on = ~timestep.terminated & jnp.asarray(timestep.agent_info.get("alive", True), bool)
        viewed = JumanjiStep(
            step_type=step_type,  # type: ignore[arg-type]
            reward=timestep.reward,
            discount=goes_on.astype(jnp.float32),
            observation=self._observation(state, timestep),
            extras=extras,
        )
        return strongly_typed((state, viewed))

    def _observation(self, state: ViewState, timestep: TimeStep) -> Any:
        def stacked(space: Any, by_agent: dict[str, PyTree]) -> PyTree:
            return map_space(in_dtype, space, batchify(by_agent, self.agents))

        views = stacked(self.game.observation_space(self.agents[0]), timestep.observation)
        masks = jnp.ones((self.num_agents, self.action_dim), bool)
        if timestep.action_mask:
            masks = jnp.stack([shown_mask(self.game, agent, timestep) for agent in self.agents])
        steps = jnp.full(self.num_agents, state.step)
        if not self.has_global_state:
            return Observation(views, masks, steps)
        whole = dict.fromkeys(self.agents, self.game.global_state(state.state))
        return ObservationGlobalState(views, masks, stacked(self.game.state_space, whole), steps)


def _checked_action(space: Any, action: Any) -> Array:
    action, dtype = jnp.asarray(action), device_dtype(space)
    if action.shape != space.shape or (dtype.kind != "f" and action.dtype.kind == "f"):
        raise InvalidActionError(
            f"The action must be {dtype} of shape {space.shape}, a row for each agent, "
            f"not {action.dtype} of shape {action.shape}. For many copies, use jax.vmap."
        )
    return action.astype(dtype)


class _Container(specs.Spec):
    """A spec for a plain dict or tuple. Jumanji's own takes only named tuples and dataclasses."""

    def __init__(self, kind: Any, name: str, parts: Mapping[Any, specs.Spec]) -> None:
        super().__init__(kind, name)
        self._specs = dict(parts)
        # Jumanji's converters look for the parts among the attributes.
        for key, part in parts.items():
            if not callable(getattr(_Container, str(key), None)):
                vars(self).setdefault(str(key), part)

    def validate(self, value: Any) -> Any:
        given = dict(enumerate(value)) if isinstance(value, tuple) else value
        if not isinstance(given, Mapping) or set(given) != set(self._specs):
            raise ValueError(f"Expected the parts {list(self._specs)} for spec {self.name}.")
        return self._built({key: part.validate(given[key]) for key, part in self._specs.items()})

    def generate_value(self) -> Any:
        return self._built({key: part.generate_value() for key, part in self._specs.items()})

    def replace(self, **parts: Any) -> "_Container":
        return _Container(self._constructor, self.name, {**self._specs, **parts})

    def _built(self, parts: dict[Any, Any]) -> Any:
        return parts if self._constructor is dict else tuple(parts.values())


def spec_of(space: Space, name: str) -> specs.Spec:
    if isinstance(space, Dict):
        return _Container(dict, name, {key: spec_of(part, key) for key, part in space.items()})
    if isinstance(space, Tuple):
        parts = {index: spec_of(part, str(index)) for index, part in enumerate(space)}
        return _Container(tuple, name, parts)
    dtype = map_space(device_dtype, space)
    if isinstance(space, Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), dtype, name)
    if isinstance(space, MultiDiscrete) and not space.start.any():
        return specs.MultiDiscreteArray(jnp.asarray(space.nvec, dtype), dtype, name)
    low, high = (_within(side, dtype) for side in bounds(space))
    return specs.BoundedArray(space.shape or (), dtype, low, high, name)


def _within(bound: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A 64-bit bound in the narrower dtype that JAX uses."""
    if dtype.kind in "iu":
        bound = np.clip(bound, np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.asarray(bound, dtype)
