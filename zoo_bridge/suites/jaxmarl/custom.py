"""Any other `MultiAgentEnv`, read by the conventions of JaxMARL's base class."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl import environments
from jaxmarl.environments import MultiAgentEnv

from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, MissingExtraError
from zoo_bridge.core.node import PyTree, stored_as
from zoo_bridge.suites._foreign import (
    accepts,
    as_tree,
    declared_space,
    fields_of,
    from_tree,
    is_number,
    is_sequence,
    limits,
)
from zoo_bridge.suites.jaxmarl.base import Family, Played
from zoo_bridge.suites.jaxmarl.options import construct, set_limit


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
        names = list(self._ids())
        if not names or len(set(names)) < len(self._listed()):
            raise IncompatibleError(
                f"{kind}.agents must list distinct agents, not {self._listed()}."
            )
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
        set_limit(options, max_cycles)
        return cls(construct(name, getattr(environments, cls.games[name]), options))

    def _listed(self) -> list[Any]:
        agents = getattr(self.upstream, "agents", None)
        if agents is None:  # the constructor of the base class was not called
            agents = getattr(self.upstream, "action_spaces", ())
        return np.asarray(agents).tolist() if is_number(agents) else list(agents)

    def _ids(self) -> dict[str, Any]:
        """Upstream's key for each agent. One that is no string, such as 0, is `agent_0` here."""
        return {key if isinstance(key, str) else f"agent_{key}": key for key in self._listed()}

    def _agent_names(self) -> tuple[str, ...]:
        return tuple(self._ids())

    def _info_keys(self) -> Sequence[str]:
        return [str(key) for key in self._listed()]

    def _named(self, values: PyTree) -> dict[str, PyTree]:
        """Each agent's part of a record keyed by agent, of a sequence or of stacked arrays."""
        ids, fields = self._ids(), fields_of(values)
        if is_sequence(values) and len(values) == len(ids):
            return dict(zip(ids, values, strict=True))
        if fields is not None and (not fields or fields.keys() & {*ids.values(), "__all__"}):
            return {agent: fields[key] for agent, key in ids.items() if key in fields}
        if fields is None and jnp.ndim(values) == 0:
            return dict.fromkeys(ids, values)
        if any(jnp.shape(leaf)[:1] != (len(ids),) for leaf in jax.tree.leaves(values)):
            raise IncompatibleError(
                f"{self.name} returned {jax.tree.map(jnp.shape, values)} where it needs an entry "
                f"for each of {list(ids.values())}. Return a dict with those keys."
            )
        rows = (jax.tree.map(operator.itemgetter(row), values) for row in range(len(ids)))
        return dict(zip(ids, rows, strict=True))

    def _by_agent(self, observations: PyTree) -> list[PyTree]:
        return super()._by_agent(self._named(observations))

    def _declared_observations(self, agent: str) -> gymnasium.Space | None:
        return declared_space(self.upstream.observation_space, self._ids()[agent])

    def _true_action_space(self, agent: str) -> gymnasium.Space:
        space = declared_space(self.upstream.action_space, self._ids()[agent])
        if space is None:
            raise IncompatibleError(
                f"{self.name} declares no actions for {agent!r}. Put a space in its action_spaces."
            )
        return space

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        observations, state = super()._reset_env(key)
        return self._named(observations), CustomState(as_tree(state), self._for_each(False))

    def _play(self, key: Array, state: CustomState, actions: Actions) -> Played:
        actions = {own: actions[agent] for agent, own in self._ids().items()}
        observations, inner, rewards, dones, info = self.upstream.step_env(
            key, from_tree(state.inner), actions
        )
        paid, done = self._named(rewards), self._named(dones)
        if (shared := (fields_of(rewards) or {}).get("__all__")) is not None:
            paid = dict.fromkeys(self.agents, shared) | paid
        over = (fields_of(dones) or {}).get("__all__")
        over = self._stacked(done).all() if over is None else jnp.asarray(over, bool).reshape(())
        return Played(self._named(observations), inner, paid, done | {"__all__": over}, info)

    def _step_env(self, key: Array, state: State, actions: Actions) -> Played:
        played = self._play(key, state, actions)
        done, over = self._done_agents(played), played.dones["__all__"]
        # A limit marks every agent done or none, so one that is done alone is out by the rules.
        out = jnp.where(over & self._stated_cut_off(played), done & ~done.all(), done | over)
        return played._replace(state=CustomState(as_tree(played.state), state.out | out))

    def _ends(self, played: Played) -> tuple[Array, Array]:
        out = played.state.out
        return out, played.dones["__all__"] & ~out

    def _ask_for_masks(self, state: State) -> Mapping[str, PyTree]:
        ask, inner = self.upstream.get_avail_actions, from_tree(state.inner)
        if accepts(ask, inner):
            return self._named(ask(inner))
        return {agent: ask(inner, own) for agent, own in self._ids().items()}

    def _global_state(self, state: State) -> PyTree:
        inner = from_tree(state.inner)
        if self._defines("get_world_state"):
            return self.upstream.get_world_state(inner)
        return super()._global_state(inner) if self._defines("get_obs") else None
