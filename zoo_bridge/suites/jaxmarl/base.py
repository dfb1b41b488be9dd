"""From JaxMARL's `reset` and `step_env` to timesteps, for its own games and for a user's."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl import environments
from jaxmarl.environments import MultiAgentEnv

from zoo_bridge.core import Actions, PyTree, State, TimeStep
from zoo_bridge.core.batching import strongly_typed
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    MissingExtraError,
    UnsupportedError,
)
from zoo_bridge.core.masks import component_sizes, flat_mask
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome, idle_actions, objectives
from zoo_bridge.suites._foreign.upstream import (
    accepts,
    construct,
    declared_space,
    defined_in,
    silenced,
    with_limit,
)
from zoo_bridge.suites._foreign.values import (
    as_info,
    as_member,
    as_tree,
    fields_of,
    fitted_space,
    from_tree,
    is_number,
    is_sequence,
    row,
    typed_like,
)

Infos = tuple[dict[str, PyTree], dict[str, PyTree]]


class Played(NamedTuple):
    """What `step_env` returns, by our names of the agents. `dones` has `"__all__"` too."""

    observations: dict[str, PyTree]
    state: State
    rewards: dict[str, PyTree]
    dones: dict[str, PyTree]
    info: PyTree


class Family(ForeignEnv):
    """A family of JaxMARL games. A subclass overrides the steps in which its games differ.

    Attributes:
        games: Each id of the family, with the upstream class that it builds.
        upstream_types: The classes whose instances belong to the family.
        supports_x64: False where upstream's code fails with 64-bit numbers. It then runs in 32.
        prints: Whether upstream prints while it is traced.
        extra_steps: Where `max_steps` is the time limit, how many more steps upstream plays.
    """

    games: ClassVar[Mapping[str, Any]]
    upstream_types: ClassVar[tuple[type, ...]]
    supports_x64: ClassVar[bool] = True
    prints: ClassVar[bool] = False
    extra_steps: ClassVar[int | None] = None
    _why_no_state: str | None = None

    def __init__(self, upstream: MultiAgentEnv) -> None:
        self.upstream, self.name = upstream, type(upstream).__name__
        listed = self._listed_agents()
        # Upstream's key for each agent. One that is no string, such as 0, is `agent_0` here.
        self._keys = {key if isinstance(key, str) else f"agent_{key}": key for key in listed}
        self.agents = tuple(self._keys)
        if not listed:
            raise InvalidArgumentError(f"{self.name} has no agents. Give it at least one.")
        if len(self.agents) < len(listed):
            raise IncompatibleError(f"{self.name}.agents must list distinct agents, not {listed}.")
        self._action_spaces = {agent: self._declared_actions(agent) for agent in self.agents}
        self._declared = {
            agent: declared_space(upstream.observation_space, key)
            for agent, key in self._keys.items()
        }
        stepped = self._trace(self._joined(idle_actions(self)), follow_reset=True)
        self._observation_spaces = {
            agent: self._true_observation_space(agent, self._observation[agent])
            for agent in self.agents
        }
        self._reward_shape = objectives(stepped.reward.shape[1:])
        try:  # JaxMARL itself never asks for a global state, so a game plays without one
            whole = jax.eval_shape(lambda x: as_member(None, self._global_state(x)), self._state)
            self.state_space = None if whole is None else fitted_space(None, whole)
        except Exception as error:  # the game's own code can raise anything
            self._why_no_state = repr(error)
        self._check_masks()
        if self.extra_steps is not None:
            self.time_limit = limits.time_limit(self.upstream.max_steps, self.extra_steps)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        """The game of an id, with a limit of its own that allows `max_cycles` steps."""
        raise NotImplementedError

    @classmethod
    def _construct(
        cls, name: str, max_cycles: int | None, options: dict[str, Any], **accepted: Iterable[str]
    ) -> Any:
        """Upstream's game for an id. `accepted` is as for `construct`."""
        if cls.extra_steps is not None:
            options = with_limit(options, "max_steps", max_cycles, cls.extra_steps)
        return construct(f"jaxmarl/{name}", cls.games[name], options, **accepted)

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

    def _check_masks(self) -> None:
        """Refuse action masks of the user's own that cannot be used."""
        if defined_in("jaxmarl", self.upstream, "get_avail_actions"):
            return

        def ask(state: State) -> None:
            masks = self._masks(state)
            if unknown := masks.keys() - {*self.agents, *Family._listed_agents(self)}:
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

    def _reset(self, key: Array) -> Outcome:
        observations, state = self._reset_env(key)
        return Outcome(*strongly_typed((self._members(observations), state)))

    def _joined(self, actions: Actions) -> Actions:
        def cast(leaf: gymnasium.Space, value: PyTree) -> Array:
            return jnp.asarray(value).astype(device_dtype(leaf))

        return {one: map_space(cast, self.action_space(one), actions[one]) for one in self.agents}

    def _step(self, state: State, action: Actions, key: Array) -> Outcome:
        played = self._play(key, state, action)
        paid = (jnp.asarray(played.rewards[agent], jnp.float32).ravel() for agent in self.agents)
        return Outcome(
            self._members(played.observations),
            played.state,
            jnp.stack(list(paid)),
            *self._ends(played),
            *strongly_typed(self._infos(played)),
            acting=~self._done_agents(played),
        )

    def _per_agent(self, state: State, seen: PyTree, timestep: TimeStep) -> tuple[State, TimeStep]:
        blank = {agent: placeholder(self.observation_space(agent)) for agent in self.agents}
        seen = typed_like(blank, seen)
        discrete = [agent for agent in self.agents if component_sizes(self.action_space(agent))]
        given = self._masks(state) if discrete else {}
        masks = {a: flat_mask(self.action_space(a), given[a]) for a in discrete if a in given}
        acting = timestep.acting & self._acting(state)
        return state, timestep.replace(observation=seen, action_mask=masks, acting=acting)

    # What a family may override.

    def _listed_agents(self) -> list[Any]:
        """Upstream's keys for its agents."""
        agents = getattr(self.upstream, "agents", None)
        if agents is None:  # the constructor of the base class was not called
            agents = getattr(self.upstream, "action_spaces", ())
        return np.asarray(agents).tolist() if is_number(agents) else list(agents)

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        return fitted_space(self._declared[agent], emitted)

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        observations, state = self.upstream.reset(key)
        return self._by_agent(observations), state

    def _step_env(self, key: Array, state: State, actions: dict[Any, PyTree]) -> tuple[PyTree, ...]:
        """Upstream's step, with its own keys for the agents."""
        return self.upstream.step_env(key, state, actions)

    def _play(self, key: Array, state: State, actions: Actions) -> Played:
        # The order matters: Coin Game and STORM read their actions by position.
        moves = {own: actions[agent] for agent, own in self._keys.items()}
        observations, state, rewards, dones, info = self._step_env(key, state, moves)
        paid, done = self._by_agent(rewards), self._by_agent(dones)
        if (shared := (fields_of(rewards) or {}).get("__all__")) is not None:
            paid = dict.fromkeys(self.agents, shared) | paid
        done["__all__"] = self._is_over(dones)
        return Played(self._by_agent(observations), state, paid, done, info)

    def _is_over(self, dones: PyTree) -> Array:
        return dones["__all__"]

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
        keys = map(str, self._keys.values())
        own = {key: info[key] for key in keys if isinstance(info.get(key), dict)}
        for name in {name for entries in own.values() for name in entries} - {*info, *agent_info}:
            rows = self._rows({key: part[name] for key, part in own.items() if name in part})
            if rows is not None:
                agent_info[name] = rows
        return info, agent_info

    def _global_state(self, state: State) -> PyTree:
        """The global state, or None if there is none. Default: all observations in a row."""
        seen = self._by_agent(self.upstream.get_obs(state))
        return flattened(as_tree([seen[agent] for agent in self.agents]))

    # What they all use.

    def _by_agent(self, values: PyTree) -> dict[str, PyTree]:
        """Each agent's part of a record keyed by agent, of a sequence or of stacked arrays."""
        keys, fields = self._keys, fields_of(values)
        if is_sequence(values) and len(values) == len(keys):
            return dict(zip(keys, values, strict=True))
        names = {key: agent for agent, own in keys.items() for key in (agent, own)}
        if fields is not None and (not fields or fields.keys() & {*names, "__all__"}):
            return {agent: fields[key] for key, agent in names.items() if key in fields}
        if fields is None and jnp.ndim(values) == 0:
            return dict.fromkeys(keys, values)
        if any(jnp.shape(leaf)[:1] != (len(keys),) for leaf in jax.tree.leaves(values)):
            raise IncompatibleError(
                f"{self.name} returned {jax.tree.map(jnp.shape, values)} where it needs an entry "
                f"for each of {list(keys.values())}. Return a dict with those keys."
            )
        return {agent: row(values, index) for index, agent in enumerate(keys)}

    def _declared_actions(self, agent: str) -> gymnasium.Space:
        space = declared_space(self.upstream.action_space, self._keys[agent])
        if space is None:
            raise IncompatibleError(
                f"{self.name} declares no actions for {agent!r}. Put a space in its action_spaces."
            )
        return space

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
        keys = [str(key) for key in self._keys.values()]
        if not (isinstance(entry, dict) and entry.keys() >= set(keys)):
            return None
        first, *others = (jax.tree.map(jnp.shape, entry[key]) for key in keys)
        if any(shapes != first for shapes in others):
            return None
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *(entry[key] for key in keys))

    def _done_agents(self, played: Played) -> Array:
        dones = {agent: played.dones.get(agent, False) for agent in self.agents}
        return self._stacked(dones).astype(bool)

    def _stacked(self, by_agent: Mapping[str, Array | bool]) -> Array:
        return jnp.stack([jnp.asarray(by_agent[agent]).reshape(()) for agent in self.agents])


@stored_as("inner", "out")
class CustomState(NamedTuple):
    """Upstream's state, and the agents that are out: upstream may say so only once."""

    inner: State
    out: Array


class Custom(Family):
    """An agent that is done has terminated. JaxRobotarium's games are read this way too."""

    games: ClassVar = {
        "JaxRobotarium_arctic_transport": "ArcticTransport",
        "JaxRobotarium_discovery": "Discovery",
        "JaxRobotarium_foraging": "Foraging",
        "JaxRobotarium_material_transport": "MaterialTransport",
        "JaxRobotarium_navigation": "Navigation",
        "JaxRobotarium_predator_prey": "PredatorPrey",
        "JaxRobotarium_rware": "RWARE",
        "JaxRobotarium_warehouse": "Warehouse",
    }
    upstream_types = (environments.MultiAgentEnv,)

    def __init__(self, upstream: MultiAgentEnv) -> None:
        self.upstream, kind = upstream, type(upstream).__name__
        for method in ("reset", "step_env"):
            if not self._defines(method):
                raise IncompatibleError(f"{kind} has no {method} of its own. Define it.")
        super().__init__(upstream)
        if not limits.states_truncation({**self._info, **self._agent_info}):
            self._find_limit("jaxmarl")

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        if not environments.SUBMODULE_ENVIRONMENTS:
            raise MissingExtraError(
                f"jaxmarl/{name} needs the package 'jaxrobotarium', which no extra brings. "
                "Install it from the JaxRobotarium repository.",
                name="jaxrobotarium",
            )
        game = getattr(environments, cls.games[name])
        return cls(construct(f"jaxmarl/{name}", game, with_limit(options, "max_steps", max_cycles)))

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        observations, state = super()._reset_env(key)
        return observations, CustomState(as_tree(state), self._for_each(False))

    def _play(self, key: Array, state: CustomState, actions: Actions) -> Played:
        played = super()._play(key, from_tree(state.inner), actions)
        done, over = self._done_agents(played), played.dones["__all__"]
        # A limit marks every agent done or none, so one that is done alone is out by the rules.
        out = jnp.where(over & self._stated_cut_off(played), done & ~done.all(), done | over)
        return played._replace(state=CustomState(as_tree(played.state), state.out | out))

    def _is_over(self, dones: PyTree) -> Array:
        if (over := (fields_of(dones) or {}).get("__all__")) is None:
            return self._stacked(self._by_agent(dones)).all()
        return jnp.asarray(over, bool).reshape(())

    def _ends(self, played: Played) -> tuple[Array, Array]:
        out = played.state.out
        return out, played.dones["__all__"] & ~out

    def _ask_for_masks(self, state: State) -> Mapping[str, PyTree]:
        ask, inner = self.upstream.get_avail_actions, from_tree(state.inner)
        if accepts(ask, inner):
            return self._by_agent(ask(inner))
        return {agent: ask(inner, own) for agent, own in self._keys.items()}

    def _global_state(self, state: State) -> PyTree:
        inner = from_tree(state.inner)
        if self._defines("get_world_state"):
            return self.upstream.get_world_state(inner)
        return super()._global_state(inner) if self._defines("get_obs") else None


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


def flattened(tree: PyTree) -> Array:
    """All numbers of a tree as one float32 vector."""
    return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(tree)])


def refuse_beside(options: Mapping[str, Any], given: str, rivals: Iterable[str]) -> None:
    """Refuse the options that `given` would overrule."""
    for name in rivals:
        if name in options:
            raise InvalidArgumentError(f"{given} already sets {name}. Pass only one of them.")


def expand_option(options: dict[str, Any], given: str, meaning: Mapping[str, Any]) -> None:
    """Add the upstream options that `given` stands for."""
    refuse_beside(options, given, meaning)
    options.update(meaning)


def check_choice(options: Mapping[str, Any], name: str, choices: list[Any]) -> None:
    """Refuse a value that upstream would take for another one, or fail on much later."""
    if name in options and options[name] not in choices:
        raise InvalidArgumentError(f"{name} must be one of {choices}, not {options[name]!r}.")
