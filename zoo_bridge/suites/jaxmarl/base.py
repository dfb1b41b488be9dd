"""What the families share: from `reset` and `step_env` to timesteps."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import jax
import jax.numpy as jnp
from jax import Array
from jaxmarl.environments import MultiAgentEnv

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.masks import component_sizes, flat_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder
from zoo_bridge.suites._foreign import fitted_space, silenced, to_gymnasium

Infos = tuple[dict[str, PyTree], dict[str, PyTree]]


class Transition(NamedTuple):
    """What `step_env` returns."""

    observations: Any
    state: State
    rewards: Any
    dones: Any
    info: Any


class Family(Env):
    """A family of JaxMARL games. A subclass overrides the steps in which its games differ.

    Attributes:
        games: Each id of the family, with the upstream class that it builds.
        upstream_types: The classes whose instances belong to the family.
        supports_x64: False where upstream's code fails with 64-bit numbers. It then runs in 32.
        prints: Whether upstream prints while it is traced.
    """

    games: ClassVar[Mapping[str, Any]]
    upstream_types: ClassVar[tuple[type, ...]]
    supports_x64: ClassVar[bool] = True
    prints: ClassVar[bool] = False

    def __init__(self, upstream: Any) -> None:
        self.upstream = upstream
        self.name = type(upstream).__name__
        self.agents = self._agent_names()
        self._action_spaces = {agent: self._true_action_space(agent) for agent in self.agents}
        key = jax.random.key(0)
        observations, state = jax.eval_shape(lambda: strongly_typed(self._reset(key)))
        self._observation_spaces = {
            agent: self._true_observation_space(agent, observations[agent]) for agent in self.agents
        }
        # Upstream has infos only after a step, and a reset needs the same keys.
        idle = {agent: placeholder(space) for agent, space in self._action_spaces.items()}
        self._info_shapes = jax.eval_shape(
            lambda state: strongly_typed(self._infos(self._transition(state, idle, key))), state
        )
        whole = jax.eval_shape(self._global_state, state)
        if whole is not None:
            self.state_space = fitted_space(None, whole)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        """The game of an id, with a limit of its own that allows `max_cycles` steps."""
        raise NotImplementedError

    @classmethod
    @contextlib.contextmanager
    def running(cls) -> Iterator[None]:
        """The conditions under which upstream's code is called."""
        narrow = jax.enable_x64.value and not cls.supports_x64
        with (
            _in_32_bits() if narrow else contextlib.nullcontext(),
            silenced() if cls.prints else contextlib.nullcontext(),
            warnings.catch_warnings(),
        ):
            # Upstream writes integers into a bool array, which its users can do nothing about.
            warnings.filterwarnings("ignore", "scatter inputs have incompatible types")
            yield

    def observation_space(self, agent: str) -> gymnasium.Space:
        return self._observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space:
        return self._action_spaces[agent]

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        with self.running():
            return self._first_timestep(key)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        with self.running():
            return self._next_timestep(state, actions, key)

    def global_state(self, state: State) -> PyTree:
        if self.state_space is None:
            return super().global_state(state)
        with self.running():
            return self._global_state(state)

    def _first_timestep(self, key: Array) -> tuple[State, TimeStep]:
        observations, state = strongly_typed(self._reset(key))
        nobody = jnp.zeros(len(self.agents), bool)
        info, agent_info = jax.tree.map(jnp.zeros_like, self._info_shapes)
        return state, TimeStep(
            observation=self._in_spaces(observations),
            reward=jnp.zeros(len(self.agents), jnp.float32),
            terminated=nobody,
            truncated=nobody,
            action_mask=self._flat_masks(state),
            acting=self._for_each(self._acting(state)),
            info=info,
            agent_info=agent_info,
        )

    def _next_timestep(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        transition = self._transition(state, actions, key)
        after = jax.tree.map(_typed_like, transition.state, state)
        terminated, truncated = map(self._for_each, self._ends(transition))
        out = terminated | truncated | self._done_agents(transition)
        info, agent_info = jax.tree.map(_typed_like, self._infos(transition), self._info_shapes)
        return after, TimeStep(
            observation=self._in_spaces(transition.observations),
            reward=self._stacked(transition.rewards).astype(jnp.float32),
            terminated=terminated,
            truncated=truncated,
            action_mask=self._flat_masks(after),
            acting=self._acting(after) & ~out,
            info=info,
            agent_info=agent_info,
        )

    # What a family may override.

    def _agent_names(self) -> tuple[str, ...]:
        return tuple(self.upstream.agents)

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        return fitted_space(to_gymnasium(self.upstream.observation_space(agent)), emitted)

    def _true_action_space(self, agent: str) -> gymnasium.Space:
        return to_gymnasium(self.upstream.action_space(agent))

    def _reset(self, key: Array) -> tuple[Any, State]:
        return self.upstream.reset(key)

    def _step(self, key: Array, state: State, actions: Actions) -> Transition:
        return Transition(*self.upstream.step_env(key, state, actions))

    def _cut_off(self, transition: Transition) -> Array | bool:
        """Whether a limit, not a rule, is what ends the game, should it end now."""
        return False

    def _ends(self, transition: Transition) -> tuple[Array, Array]:
        """Terminated and truncated, for all agents or for each."""
        over, cut_off = transition.dones["__all__"], self._cut_off(transition)
        return jnp.logical_and(over, jnp.logical_not(cut_off)), jnp.logical_and(over, cut_off)

    def _masks(self, state: State) -> Mapping[str, PyTree]:
        return self.upstream.get_avail_actions(state) if self._defines("get_avail_actions") else {}

    def _acting(self, state: State) -> Array | bool:
        return True

    def _infos(self, transition: Transition) -> Infos:
        """The numbers in upstream's info: those about the game, and those keyed by agent."""
        info, agent_info = {}, {}
        for name, value in transition.info.items():
            if not all(
                isinstance(x, Number) or hasattr(x, "dtype") for x in jax.tree.leaves(value)
            ):
                continue
            if isinstance(value, Mapping) and value.keys() >= set(self.agents):
                parts = (value[agent] for agent in self.agents)
                agent_info[name] = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
            else:
                info[name] = value
        return info, agent_info

    def _global_state(self, state: State) -> PyTree:
        """The global state, or None if there is none. Default: all observations in a row."""
        return self._in_a_row(self._by_agent(self.upstream.get_obs(state)))

    # What they all use.

    def _by_agent(self, observations: Any) -> list[PyTree]:
        return [observations[agent] for agent in self.agents]

    def _defines(self, method: str) -> bool:
        """Whether upstream has `method`, other than as the base class's placeholder."""
        inherited = getattr(MultiAgentEnv, method, None)
        own = vars(self.upstream).get(method, getattr(type(self.upstream), method, inherited))
        return own is not inherited

    def _transition(self, state: State, actions: Actions, key: Array) -> Transition:
        # The order matters: Coin Game and STORM read their actions by position.
        ordered = {agent: _cast(self.action_space(agent), actions[agent]) for agent in self.agents}
        return self._step(key, state, ordered)

    def _done_agents(self, transition: Transition) -> Array:
        dones = {agent: transition.dones.get(agent, False) for agent in self.agents}
        return self._stacked(dones).astype(bool)

    def _flat_masks(self, state: State) -> dict[str, Array]:
        discrete = [agent for agent in self.agents if component_sizes(self.action_space(agent))]
        masks = self._masks(state) if discrete else {}
        return {a: flat_mask(self.action_space(a), masks[a]) for a in discrete if a in masks}

    def _in_spaces(self, observations: Any) -> dict[str, PyTree]:
        return {a: _cast(self.observation_space(a), observations[a]) for a in self.agents}

    def _for_each(self, flag: Array | bool) -> Array:
        return jnp.broadcast_to(flag, (len(self.agents),))

    def _stacked(self, by_agent: Mapping[str, Any]) -> Array:
        return jnp.stack([jnp.asarray(by_agent[agent]).reshape(()) for agent in self.agents])

    @staticmethod
    def _in_a_row(tree: PyTree) -> Array:
        leaves = jax.tree.leaves(tree)
        return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in leaves])


@contextlib.contextmanager
def _in_32_bits() -> Iterator[None]:
    try:
        with jax.enable_x64(False):
            yield
    except TypeError as error:
        if "64" not in str(error):
            raise
        raise UnsupportedError(
            "This JaxMARL game works only with 32-bit numbers, and holds 64-bit ones. With "
            "jax_enable_x64, build it with zb.make, before anything else imports jaxmarl."
        ) from error


def _cast(space: gymnasium.Space, value: PyTree) -> PyTree:
    return map_space(lambda leaf, x: jnp.asarray(x).astype(device_dtype(leaf)), space, value)


def _typed_like(value: Any, model: Any) -> Array:
    """With x64, upstream's `reset` and `step_env` disagree on the width of some numbers."""
    array: Array = strongly_typed(value)
    for kind in (jnp.floating, jnp.integer):
        if jnp.issubdtype(array.dtype, kind) and jnp.issubdtype(jnp.result_type(model), kind):
            return array.astype(jnp.result_type(model))
    return array
