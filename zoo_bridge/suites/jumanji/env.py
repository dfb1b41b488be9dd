"""A Jumanji environment as an `Env` with one agent."""

from functools import cached_property
from numbers import Integral
from typing import Any

import gymnasium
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
    AGENT,
    ForeignEnv,
    Transition,
    as_info,
    as_member,
    as_tree,
    fields_of,
    from_tree,
    is_stock,
    layers,
    limits,
    objectives,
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

    # The state keeps the key: in its raw form, the state is the same for both kinds of key.
    _raw_keys = True
    _unlimited: Any = None  # `upstream` with a later limit, where that changes nothing else

    def __init__(self, upstream: jumanji.Environment) -> None:
        self.upstream = upstream
        game = layers(upstream)[-1]
        self.name = f"jumanji/{type(game).__name__}"
        self._actions = specs.action_space(self._action_spec)
        played = self._trace(placeholder(self._actions))
        self._info = {name: self._info[name] for name in played.info}
        self._reward_shape = self._objectives(played.reward.shape)
        seen, mask = self._without_mask(self._observation)
        self._observation_spaces = {AGENT: specs.observation_space(upstream, seen)}
        self._joint_shape = None if mask is None else self._joint(game, mask.shape)
        if self._joint_shape is not None:
            self._actions = Discrete(int(np.prod(self._joint_shape)))
        self._action_spaces = {AGENT: self._actions}

    def _reset(self, key: Array) -> Transition:
        state, first = self.upstream.reset(key)
        return Transition(self._observed(first), as_tree(state), info=as_info(first.extras))

    def _step(self, state: State, action: PyTree, key: Array) -> Transition:
        action = specs.as_spec_value(self._action_spec, action)
        game = self._unlimited or self.upstream
        state, timestep = game.step(from_tree(strongly_typed(state)), action)
        last, count = timestep.last(), len(self.agents)
        if self._unlimited is not None:
            last |= state.step_count >= self.upstream.time_limit
        going = specs.as_floats(timestep.discount) != 0
        going = going.reshape(count, -1).any(axis=1) if going.size >= count else going.any()
        return Transition(
            self._observed(timestep),
            as_tree(state),
            specs.as_floats(timestep.reward),
            terminated=last & ~going,
            truncated=last,
            info=as_info(timestep.extras),
            # A member of a team that is through may still be paid, so it stays until the end.
            acting=going | ~going.any(),
        )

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
        action = actions[AGENT]
        if self._joint_shape is None:
            return action
        return jnp.stack(jnp.unravel_index(action, self._joint_shape))

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        seen, mask = self._without_mask(seen)
        masks = {} if mask is None else {AGENT: never_empty(self._actions, mask.ravel())}
        return state, timestep.replace(observation={AGENT: seen}, action_mask=masks)
