"""A Jumanji environment as an `Env` with one agent."""

from functools import cached_property
from numbers import Integral
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from jax import Array
from jumanji import environments
from jumanji.specs import Spec
from jumanji.types import TimeStep as JumanjiTimeStep

from zoo_bridge.core import TimeStep
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import component_sizes, flat_mask, split_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import (
    ForeignEnv,
    as_info,
    as_member,
    as_tree,
    fields_of,
    from_tree,
    holding,
    info_like,
    is_stock,
    layers,
    limits,
    objectives,
    templates,
    typed_like,
)
from zoo_bridge.suites.jumanji import drawing, specs

_JOINT_MASKS = (
    environments.BinPack,
    environments.FlatPack,
    environments.Minesweeper,
    environments.Sudoku,
    environments.Tetris,
)


def never_empty(space: gymnasium.Space, mask: PyTree) -> Array:
    """One agent's mask as a vector. Where Jumanji allows nothing and yet goes on, anything goes."""
    parts = split_mask(space, flat_mask(space, mask))
    return jnp.concatenate([part | ~part.any() for part in parts])


def unclear(upstream: jumanji.Environment, problem: str) -> IncompatibleError:
    """The error for a game that seems to have several agents, but does not say who sees what."""
    return IncompatibleError(
        f"{type(upstream).__name__} {problem}. Give it the attribute per_agent_fields, naming the "
        "fields of its observation that hold a row for each agent (it may be empty), or make it "
        "one agent with jumanji.wrappers.MultiToSingleWrapper."
    )


class JumanjiEnv(ForeignEnv):
    """One agent, `agent_0`. Its observation is Jumanji's, as dicts and without the mask."""

    agents: tuple[str, ...] = ("agent_0",)
    # The state keeps the key: in its raw form, the state is the same for both kinds of key.
    _raw_keys = True
    _unlimited: Any = None  # `upstream` with a later limit, where that changes nothing else

    def __init__(self, upstream: jumanji.Environment) -> None:
        self.upstream = upstream
        game = layers(upstream)[-1]
        self.name = f"jumanji/{type(game).__name__}"
        self._actions = specs.action_space(self._action_spec)
        reward = self._with_either_key(self._trace)
        self._reward_shape = self._objectives(reward.shape)
        seen, mask = self._without_mask(self._observation)
        self._observations = specs.observation_space(upstream, seen)
        self._joint_shape = None if mask is None else self._joint(game, mask.shape)
        if self._joint_shape is not None:
            self._actions = Discrete(int(np.prod(self._joint_shape)))

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observations

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._actions

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.upstream.reset(self._key(key))
        return self._emit(as_tree(state), _as_first(timestep), jnp.bool_(False))

    def _advance(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        action = self._as_upstreams(self._joined(actions))
        game, timestep = _step(self._unlimited or self.upstream, self._game(state), action)
        last = timestep.last()
        if self._unlimited is not None:
            last |= game.step_count >= self.upstream.time_limit  # type: ignore[attr-defined]
        return self._emit(game, timestep, last)

    def _ended_by_rules(self, timestep: TimeStep, again: TimeStep) -> Array:
        # A member of a team that is through only stops acting while the game goes on.
        return again.terminated | ~(again.acting | again.done)

    @property
    def can_render(self) -> bool:
        return drawing.can_draw(self.upstream)

    def render(self, state: State) -> np.ndarray:
        if not self.can_render:
            return super().render(state)
        return drawing.draw(self.upstream, self._game(state))

    @cached_property
    def _action_spec(self) -> Spec:
        """Read once, since a spec cannot be built while a step is traced."""
        return specs.spec_of(self.upstream, "action")

    def _trace(self) -> jax.ShapeDtypeStruct:
        """Find the templates, and return that of the reward."""

        def start() -> PyTree:
            state, timestep = self.upstream.reset(self._any_key())
            return (as_tree(state), self._observed(timestep)), as_info(timestep.extras)

        def first_step(state: State) -> tuple[State, PyTree, PyTree]:
            action = self._as_upstreams(placeholder(self._actions))
            state, timestep = _step(self.upstream, state, action)
            others = specs.as_floats(timestep.reward), as_info(timestep.extras)
            return state, self._observed(timestep), others

        first, first_info = jax.eval_shape(start)
        self._state, self._observation, (reward, info) = templates(self.name, first, first_step)
        self._info = holding(info, first_info)
        return reward

    def find_limit(self) -> None:
        """Most Jumanji games give discount 0 at their time limit too. Call it last."""
        upstream = self.upstream
        if not is_stock("jumanji", upstream):
            self._find_limit("jumanji")
        elif hasattr(self._state, "step_count"):
            self._unlimited = limits.one_step_longer(upstream, ["time_limit"])
        else:  # SearchAndRescue, whose rewards may shrink toward the limit
            self._longer = limits.one_step_longer(upstream, ["time_limit"])
        game = layers(upstream)[-1]
        limit = getattr(game, "time_limit", None)
        if isinstance(limit, Integral) and (self._longer is not None or "time_limit" in vars(game)):
            self.time_limit = int(limit)

    def _objectives(self, reward_shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of an agent's reward."""
        shape = objectives(reward_shape)
        if shape and (self._actions.shape or ())[:1] == reward_shape[:1]:
            raise unclear(self.upstream, "pays several agents")
        return shape

    def _joint(
        self, game: jumanji.Environment, mask_shape: tuple[int, ...]
    ) -> tuple[int, ...] | None:
        """The shape of a mask that has an entry for each combination of the components."""
        if not isinstance(self._actions, MultiDiscrete) or mask_shape != tuple(
            self._actions.nvec.ravel()
        ):
            return None
        # Two components of two choices: only here does a row for each have the same shape.
        if mask_shape != (2, 2) or isinstance(game, _JOINT_MASKS):
            return mask_shape
        if type(game).__module__.startswith("jumanji."):
            return None
        raise IncompatibleError(
            f"The 2 x 2 mask of {self.name} may be joint or hold a row for each component. "
            "Declare one DiscreteArray of 4 actions, or concatenate the rows."
        )

    def _game(self, state: State) -> State:
        """Jumanji's own state."""
        return state

    def _as_upstreams(self, action: PyTree) -> PyTree:
        return specs.as_spec_value(self._action_spec, action)

    def _observed(self, timestep: JumanjiTimeStep) -> PyTree:
        seen = as_member(None, timestep.observation, by_name=True)
        if parts := fields_of(self._without_mask(seen)[1]):  # a mask for each component
            seen["action_mask"] = jnp.concatenate(list(parts.values()), axis=-1)
        return seen

    def _without_mask(self, observation: PyTree) -> tuple[PyTree, PyTree]:
        """Where the action space takes no mask, the field stays part of the observation."""
        if not (isinstance(observation, dict) and component_sizes(self._actions)):
            return observation, None
        seen = dict(observation)
        return seen, seen.pop("action_mask", None)

    def _joined(self, actions: Actions) -> PyTree:
        """The agents' actions as one member of the space of Jumanji's action spec."""
        action = actions["agent_0"]
        if self._joint_shape is None:
            return action
        return jnp.stack(jnp.unravel_index(action, self._joint_shape))

    def _per_agent(
        self, state: State, seen: PyTree, mask: Array | None, timestep: TimeStep
    ) -> tuple[State, TimeStep]:
        """Our state, and `timestep` with each agent's observation and mask."""
        masks = {}
        if mask is not None:
            masks["agent_0"] = never_empty(self._actions, mask.ravel())
        return state, timestep.replace(observation={"agent_0": seen}, action_mask=masks)

    def _emit(self, state: State, timestep: JumanjiTimeStep, last: Array) -> tuple[State, TimeStep]:
        count = len(self.agents)
        going = specs.as_floats(timestep.discount) != 0
        going = (
            going.reshape(count, -1).any(axis=1)
            if going.size >= count
            else jnp.full(count, going.any())
        )
        reward, shape = specs.as_floats(timestep.reward), (count, *self._reward_shape)
        outcome = TimeStep(
            observation={},
            reward=jnp.full(shape, reward.reshape(()))
            if reward.size == 1
            else reward.reshape(shape),
            terminated=last & ~going,
            truncated=last & going,
            # A member of a team that is through may still be paid, so it stays until the end.
            acting=jnp.logical_not(last) & (going | ~going.any()),
            info=info_like(self._info, as_info(timestep.extras)),
        )
        seen, mask = self._without_mask(typed_like(self._observation, self._observed(timestep)))
        return self._per_agent(typed_like(self._state, state), seen, mask, outcome)


def _step(
    upstream: jumanji.Environment, state: State, action: PyTree
) -> tuple[State, JumanjiTimeStep]:
    """Jumanji's step on a copy of the state, because some games write into the one they get."""
    state, timestep = upstream.step(from_tree(strongly_typed(state)), action)
    return as_tree(state), timestep


def _as_first(timestep: Any) -> JumanjiTimeStep:
    """Jumanji allows a first timestep without a reward or a discount."""
    blank = {"reward": 0.0, "discount": 1.0}
    return timestep.replace(**{k: v for k, v in blank.items() if getattr(timestep, k) is None})
