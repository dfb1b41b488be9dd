"""What the families share: from `reset` and `step_env` to timesteps."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl.environments import MultiAgentEnv

from zoo_bridge.core import TimeStep
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError, UnsupportedError
from zoo_bridge.core.masks import component_sizes, flat_mask
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder
from zoo_bridge.suites._foreign import (
    ForeignEnv,
    Transition,
    as_info,
    as_member,
    as_tree,
    declared_space,
    defined_in,
    fitted_space,
    limits,
    objectives,
    silenced,
    to_gymnasium,
    typed_like,
)

Infos = tuple[dict[str, PyTree], dict[str, PyTree]]


class Played(NamedTuple):
    """What `step_env` returns."""

    observations: PyTree
    state: State
    rewards: PyTree
    dones: PyTree
    info: PyTree


class Family(ForeignEnv):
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
    _why_no_state: str | None = None

    def __init__(self, upstream: MultiAgentEnv) -> None:
        self.upstream = upstream
        self.name = type(upstream).__name__
        self.agents = self._agent_names()
        self._action_spaces = {agent: self._true_action_space(agent) for agent in self.agents}
        if not self.agents:
            raise InvalidArgumentError(f"{self.name} has no agents. Give it at least one.")
        self._declared = {agent: self._declared_observations(agent) for agent in self.agents}
        idle = {agent: placeholder(space) for agent, space in self._action_spaces.items()}
        stepped = self._trace(self._joined(idle), follow_reset=True)
        self._observation_spaces = {
            agent: self._true_observation_space(agent, self._observation[agent])
            for agent in self.agents
        }
        self._reward_shape = objectives(stepped.reward.shape[1:])
        self._find_global_state()
        self._check_masks()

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

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        with self.running():
            return super().reset(key)

    def _advance(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        with self.running():
            return super()._advance(state, actions, key)

    def global_state(self, state: State) -> PyTree:
        if self._why_no_state is not None:
            raise UnsupportedError(
                f"{self.name} has no global state: asking for it raised {self._why_no_state}. "
                "Define get_world_state(state), or use the agents' observations."
            )
        if self.state_space is None:
            return super().global_state(state)
        with self.running():
            return as_member(None, self._global_state(state))

    def _find_global_state(self) -> None:
        """JaxMARL itself never asks for one, so a game plays without it."""
        try:
            whole = jax.eval_shape(
                lambda state: as_member(None, self._global_state(state)), self._state
            )
        except Exception as error:  # the game's own code can raise anything
            whole, self._why_no_state = None, repr(error)
        if whole is not None:
            self.state_space = fitted_space(None, whole)

    def _check_masks(self) -> None:
        """Refuse action masks of the user's own that cannot be used."""
        if defined_in("jaxmarl", self.upstream, "get_avail_actions"):
            return

        def ask(state: State) -> None:
            masks = self._masks(state)
            names = (key for key in self._listed() if isinstance(key, str))
            if unknown := masks.keys() - {*self.agents, *names}:
                raise KeyError(*unknown)
            for agent in masks.keys() & set(self.agents):
                if not _is_continuous(self.action_space(agent)):
                    flat_mask(self.action_space(agent), masks[agent])

        try:
            if not all(map(_is_continuous, self._action_spaces.values())):
                jax.eval_shape(ask, self._state)
        except Exception as error:  # the game's own code can raise anything
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise IncompatibleError(
                f"The action masks of {self.name} cannot be used ({cause}). Let "
                f"get_avail_actions(state) return one for each of {list(self.agents)}, in code "
                "that jax.jit can trace, or remove that method."
            ) from error

    def _reset(self, key: Array) -> Transition:
        observations, state = self._reset_env(key)
        return Transition(*strongly_typed((self._members(observations), state)))

    def _joined(self, actions: Actions) -> Actions:
        return {agent: _cast(self.action_space(agent), actions[agent]) for agent in self.agents}

    def _step(self, state: State, action: Actions, key: Array) -> Transition:
        # The order matters: Coin Game and STORM read their actions by position.
        played = self._step_env(key, state, {agent: action[agent] for agent in self.agents})
        paid = (jnp.asarray(played.rewards[agent], jnp.float32).ravel() for agent in self.agents)
        return Transition(
            self._members(played.observations),
            played.state,
            jnp.stack(list(paid)),
            *self._ends(played),
            *strongly_typed(self._infos(played)),
            acting=~self._done_agents(played),
        )

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        blank = {agent: placeholder(self.observation_space(agent)) for agent in self.agents}
        return state, timestep.replace(
            observation=typed_like(blank, seen),
            action_mask=self._flat_masks(state),
            acting=timestep.acting & self._acting(state),
        )

    # What a family may override.

    def _listed(self) -> list[Any]:
        """Upstream's keys for its agents."""
        return list(self.upstream.agents)

    def _agent_names(self) -> tuple[str, ...]:
        return tuple(self.upstream.agents)

    def _declared_observations(self, agent: str) -> gymnasium.Space | None:
        return declared_space(self.upstream.observation_space, agent)

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        return fitted_space(self._declared[agent], emitted)

    def _true_action_space(self, agent: str) -> gymnasium.Space:
        return to_gymnasium(self.upstream.action_space(agent))

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        return self.upstream.reset(key)

    def _step_env(self, key: Array, state: State, actions: Actions) -> Played:
        return Played(*self.upstream.step_env(key, state, actions))

    def _cut_off(self, played: Played) -> Array | bool:
        """Whether a limit, not a rule, is what ends the game, should it end now."""
        return False

    def _ends(self, played: Played) -> tuple[Array, Array]:
        """Terminated and truncated, for all agents or for each."""
        over = played.dones["__all__"]
        cut_off = self._cut_off(played) | self._stated_cut_off(played)
        return jnp.logical_and(over, jnp.logical_not(cut_off)), jnp.logical_and(over, cut_off)

    def _masks(self, state: State) -> Mapping[str, PyTree]:
        if self._defines("get_avail_actions"):
            with contextlib.suppress(NotImplementedError):
                return self._ask_for_masks(state)
        return {}

    def _ask_for_masks(self, state: State) -> Mapping[str, PyTree]:
        return self.upstream.get_avail_actions(state)

    def _acting(self, state: State) -> Array | bool:
        return True

    def _infos(self, played: Played) -> Infos:
        """The numbers in upstream's info: those about the game, and those keyed by agent."""
        info, agent_info = {}, {}
        for name, value in as_info(played.info).items():
            if (rows := self._rows(value)) is None:
                info[name] = value
            else:
                agent_info[name] = rows
        # PettingZoo's layout: a dict for each agent.
        own = {key: info[key] for key in self._info_keys() if isinstance(info.get(key), dict)}
        for name in {name for entries in own.values() for name in entries} - {*info, *agent_info}:
            rows = self._rows({key: part[name] for key, part in own.items() if name in part})
            if rows is not None:
                agent_info[name] = rows
        return info, agent_info

    def _info_keys(self) -> Sequence[str]:
        """What stands for each agent in an info."""
        return self.agents

    def _global_state(self, state: State) -> PyTree:
        """The global state, or None if there is none. Default: all observations in a row."""
        return self._in_a_row(as_tree(self._by_agent(self.upstream.get_obs(state))))

    # What they all use.

    def _by_agent(self, observations: PyTree) -> list[PyTree]:
        return [observations[agent] for agent in self.agents]

    def _defines(self, method: str) -> bool:
        """Whether upstream has `method`, other than as the base class's placeholder."""
        inherited = getattr(MultiAgentEnv, method, None)
        own = vars(self.upstream).get(method, getattr(type(self.upstream), method, inherited))
        return own is not inherited

    def _members(self, observations: PyTree) -> dict[str, PyTree]:
        return {a: as_member(self._declared[a], observations[a]) for a in self.agents}

    def _stated_cut_off(self, played: Played) -> Array | bool:
        """Whether upstream's info says that a limit is what ends the game."""
        info, agent_info = self._infos(played)
        stated = limits.stated_truncation(info | agent_info)
        return False if stated is None else stated

    def _rows(self, entry: PyTree) -> PyTree:
        """An entry of an info with a row for each agent, if all agents have one of one shape."""
        keys = self._info_keys()
        if not (isinstance(entry, dict) and entry.keys() >= set(keys)):
            return None
        first, *others = (jax.tree.map(jnp.shape, entry[key]) for key in keys)
        if any(shapes != first for shapes in others):
            return None
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(entry[key] for key in keys))

    def _done_agents(self, played: Played) -> Array:
        dones = {agent: played.dones.get(agent, False) for agent in self.agents}
        return self._stacked(dones).astype(bool)

    def _flat_masks(self, state: State) -> dict[str, Array]:
        discrete = [agent for agent in self.agents if component_sizes(self.action_space(agent))]
        masks = self._masks(state) if discrete else {}
        return {a: flat_mask(self.action_space(a), masks[a]) for a in discrete if a in masks}

    def _stacked(self, by_agent: Mapping[str, Array | bool]) -> Array:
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


def _is_continuous(space: gymnasium.Space) -> bool:
    return isinstance(space, gymnasium.spaces.Box) and np.dtype(space.dtype).kind == "f"


def _cast(space: gymnasium.Space, value: PyTree) -> PyTree:
    return map_space(lambda leaf, x: jnp.asarray(x).astype(device_dtype(leaf)), space, value)
