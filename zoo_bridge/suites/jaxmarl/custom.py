"""Any other `MultiAgentEnv`, read by the conventions of JaxMARL's base class."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
import jax.numpy as jnp
from jax import Array
from jaxmarl import environments

from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, MissingExtraError
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import fitted_space
from zoo_bridge.suites.jaxmarl.base import Family, Transition
from zoo_bridge.suites.jaxmarl.options import construct, set_limit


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

    def __init__(self, upstream: Any) -> None:
        self.upstream, kind = upstream, type(upstream).__name__
        for method in ("reset", "step_env"):
            if not self._defines(method):
                raise IncompatibleError(f"{kind} has no {method} of its own. Define it.")
        agents = getattr(upstream, "agents", None)
        if not agents or not all(isinstance(agent, str) for agent in agents):
            raise IncompatibleError(f"{kind}.agents must be a list of strings, not {agents!r}.")
        super().__init__(upstream)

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

    def _true_observation_space(self, agent: str, emitted: PyTree) -> gymnasium.Space:
        declared = getattr(self.upstream, "observation_spaces", {})
        if agent in declared or self._defines("observation_space"):
            return super()._true_observation_space(agent, emitted)
        return fitted_space(None, emitted)

    def _true_action_space(self, agent: str) -> gymnasium.Space:
        if agent in getattr(self.upstream, "action_spaces", {}) or self._defines("action_space"):
            return super()._true_action_space(agent)
        raise IncompatibleError(
            f"{self.name} declares no actions for {agent!r}. Put a space in its action_spaces."
        )

    def _reset(self, key: Array) -> tuple[Any, State]:
        observations, state = super()._reset(key)
        return observations, CustomState(state, self._for_each(False))

    def _step(self, key: Array, state: State, actions: Actions) -> Transition:
        transition = super()._step(key, state.inner, actions)
        over = jnp.asarray(transition.dones["__all__"], bool).reshape(())
        done, cut_off = self._done_agents(transition), over & self._limit_reached(transition)
        # A limit marks every agent done or none, so one that is done alone is out by the rules.
        out = state.out | jnp.where(cut_off, done & ~done.all(), done | over)
        return transition._replace(
            state=CustomState(transition.state, out), dones={**transition.dones, "__all__": over}
        )

    def _limit_reached(self, transition: Transition) -> Array | bool:
        for name in ("truncated", "truncation"):
            if name in transition.info:
                flag = transition.info[name]
                return self._in_a_row(flag).any()
        step = getattr(transition.state, "step", None)
        limit = getattr(self.upstream, "max_steps", None)
        return False if step is None or limit is None else step >= limit

    def _ends(self, transition: Transition) -> tuple[Array, Array]:
        out = transition.state.out
        return out, transition.dones["__all__"] & ~out

    def _masks(self, state: State) -> Mapping[str, PyTree]:
        return super()._masks(state.inner)

    def _global_state(self, state: State) -> PyTree:
        if self._defines("get_world_state"):
            return self.upstream.get_world_state(state.inner)
        return super()._global_state(state.inner) if self._defines("get_obs") else None
