"""A Jumanji environment as an `Env` with one agent."""

from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from jax import Array
from jumanji import environments

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import flat_mask, split_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import placeholder
from zoo_bridge.suites._foreign import info_like, layers, typed_like
from zoo_bridge.suites.jumanji import drawing, specs
from zoo_bridge.suites.jumanji.limits import one_step_longer, step_to_limit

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


class JumanjiEnv(Env):
    """One agent, `agent_0`. Its observation is Jumanji's, as dicts and without the mask."""

    agents: tuple[str, ...] = ("agent_0",)

    def __init__(self, upstream: jumanji.Environment) -> None:
        self.upstream = upstream
        game = layers(upstream)[-1]
        self.name = f"jumanji/{type(game).__name__}"
        self._longer = one_step_longer(upstream)
        if self._longer is not None:
            self.time_limit = int(game.time_limit)
        self._actions = specs.action_space(upstream.action_spec)

        def first_step(key: Array) -> Any:
            action = specs.as_spec_value(upstream.action_spec, placeholder(self._actions))
            state, timestep = upstream.step(upstream.reset(key)[0], action)
            return state, specs.as_dicts(timestep.observation), specs.as_dicts(timestep.extras)

        self._state, self._observation, extras = jax.eval_shape(first_step, jax.random.PRNGKey(0))
        self._info = extras or {}
        seen, mask = _without_mask(self._observation)
        self._observations = specs.observation_space(upstream, seen)
        self._joint_shape = None if mask is None else self._joint(game, mask.shape)
        if self._joint_shape is not None:
            self._actions = Discrete(int(np.prod(self._joint_shape)))

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observations

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._actions

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        # The state keeps the key: in its raw form, the state is the same for both kinds of key.
        state, timestep = self.upstream.reset(jax.random.key_data(key))
        return self._emit(state, timestep, jnp.bool_(False))

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        action = specs.as_spec_value(self.upstream.action_spec, self._joined(actions))
        return self._emit(*step_to_limit(self.upstream, self._longer, self._game(state), action))

    @property
    def can_render(self) -> bool:
        return drawing.can_draw(self.upstream)

    def render(self, state: State) -> np.ndarray:
        if not self.can_render:
            return super().render(state)
        return drawing.draw(self.upstream, self._game(state))

    def _joint(self, game: Any, mask_shape: tuple[int, ...]) -> tuple[int, ...] | None:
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

    def _joined(self, actions: Actions) -> PyTree:
        """The agents' actions as one member of the space of Jumanji's action spec."""
        action = actions["agent_0"]
        if self._joint_shape is None:
            return action
        return jnp.stack(jnp.unravel_index(action, self._joint_shape))

    def _dealt(
        self, state: State, seen: PyTree, mask: Array | None, timestep: TimeStep
    ) -> tuple[State, TimeStep]:
        """Our state, and `timestep` with each agent's observation and mask."""
        masks = {}
        if mask is not None:
            masks["agent_0"] = never_empty(self._actions, mask.ravel())
        return state, timestep.replace(observation={"agent_0": seen}, action_mask=masks)

    def _emit(self, state: State, timestep: Any, last: Array) -> tuple[State, TimeStep]:
        count = len(self.agents)
        going = jnp.broadcast_to(timestep.discount, count) != 0
        observation = typed_like(self._observation, specs.as_dicts(timestep.observation))
        outcome = TimeStep(
            observation={},
            reward=jnp.broadcast_to(timestep.reward, count),
            terminated=last & ~going,
            truncated=last & going,
            # A member of a team that is through may still be paid, so it stays until the end.
            acting=~last & (going | ~going.any()),
            info=info_like(self._info, specs.as_dicts(timestep.extras) or {}),
        )
        return self._dealt(typed_like(self._state, state), *_without_mask(observation), outcome)


def _without_mask(observation: PyTree) -> tuple[PyTree, Any]:
    if not isinstance(observation, dict):
        return observation, None
    seen = dict(observation)
    return seen, seen.pop("action_mask", None)
