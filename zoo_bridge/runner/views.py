"""How a consumer sees a game. A view is traced into the step, so the host only hands arrays on."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from jax import Array

from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import flat_mask, full_mask, playable_mask
from zoo_bridge.core.node import stored_as
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder, same_spaces
from zoo_bridge.runner import validation

Values = Any  # a JAX array inside the step, and a NumPy one on the host


@stored_as("observation", "mask", "active", "global_state", "info", "agent_info", "error_code")
class ObservationBatch(NamedTuple):
    """The observations of all copies, with their action masks and infos."""

    observation: PyTree
    mask: PyTree
    active: Values  # the agent's next action counts
    global_state: PyTree
    info: dict[str, PyTree]
    agent_info: dict[str, PyTree]
    error_code: Values = None  # from `validation`, for each agent


@stored_as("reward", "terminated", "truncated", "totals")
class Feedback(NamedTuple):
    """The rewards of a step, and which episodes it ended."""

    reward: Values
    terminated: Values
    truncated: Values
    totals: tuple[Values, Values] | None = None  # the episode's raw return and length so far

    @property
    def ended(self) -> Values:
        return self.terminated | self.truncated


class View(ABC):
    """Pure maps, for one copy, between a consumer's arrays and the protocol's."""

    @abstractmethod
    def blank_actions(self, env: Env) -> PyTree:
        """One copy's actions, as the consumer's side lays them out."""

    @abstractmethod
    def game_actions(self, env: Env, actions: PyTree) -> Actions:
        """Those actions by agent."""

    @abstractmethod
    def begin(self, env: Env, state: State, first: TimeStep) -> tuple[PyTree, ObservationBatch]:
        """The view's own state and the observations, at the start of an episode."""

    @abstractmethod
    def advance(
        self, env: Env, own: PyTree, state: State, timestep: TimeStep
    ) -> tuple[PyTree, ObservationBatch, Feedback]:
        """The same after a step, with its feedback."""

    @abstractmethod
    def host_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the host has for an array with a leading axis of copies."""


def _shaped(space: Space, value: PyTree, what: str) -> PyTree:
    """`value` as arrays of its space's shapes. A cast that could change a value is left undone."""

    def shaped(leaf: Space, array: Array) -> Array:
        array, dtype = jnp.asarray(array), device_dtype(leaf)
        if array.shape != leaf.shape:
            raise IncompatibleError(
                f"{what} is {array.dtype}{list(array.shape)}, but its space is {leaf}. "
                "Correct the declared space; zb.check(env) lists such faults."
            )
        safe = jnp.issubdtype(dtype, jnp.floating) or np.can_cast(array.dtype, dtype)
        return array.astype(dtype) if safe else array

    return map_space(shaped, space, value)


def _cast(space: Space, value: PyTree) -> PyTree:
    return map_space(lambda leaf, array: array.astype(device_dtype(leaf)), space, value)


def _observations(env: Env, timestep: TimeStep) -> dict[str, PyTree]:
    return {
        agent: _shaped(
            env.observation_space(agent), timestep.observation[agent], f"{agent}'s observation"
        )
        for agent in env.agents
    }


def _as_infos(tree: PyTree) -> PyTree:
    """Infos as nested dicts of arrays, whatever containers they came in."""
    if isinstance(tree, Mapping):
        return {str(key): _as_infos(value) for key, value in tree.items()}
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if len(children) == 1 and not children[0][0]:
        return jnp.asarray(tree)
    return {jax.tree_util.keystr(path, simple=True): _as_infos(child) for path, child in children}


def _global_state(env: Env, state: State) -> PyTree:
    return _shaped(env.state_space, env.global_state(state), "The global state")  # type: ignore[arg-type]


def _by_agent(
    env: Env, timestep: TimeStep, active: Array, global_state: PyTree = None
) -> ObservationBatch:
    """Observations and action masks in dicts by agent, so that their spaces may differ."""
    masks = {}
    for agent, mask in timestep.action_mask.items():
        space, seat = env.action_space(agent), env.agents.index(agent)
        masks[agent] = playable_mask(space, flat_mask(space, mask), active[seat])
    infos = _as_infos(timestep.info), _as_infos(timestep.agent_info)
    seen = {a: (env.observation_space(a), one) for a, one in _observations(env, timestep).items()}
    whole: list[tuple[Any, PyTree]] = []
    if global_state is not None:
        whole = [(env.state_space, global_state)]
        global_state = _cast(*whole[0])
    codes = jnp.stack([validation.check_observed(env, [part, *whole]) for part in seen.values()])
    observation = {agent: _cast(*part) for agent, part in seen.items()}
    return ObservationBatch(observation, masks, active, global_state, *infos, codes)


@dataclasses.dataclass(frozen=True)
class AgentView(View):
    """A single copy, by agent, as PettingZoo and Gymnasium have it."""

    def blank_actions(self, env: Env) -> PyTree:
        return [placeholder(env.action_space(agent)) for agent in env.agents]

    def game_actions(self, env: Env, actions: PyTree) -> Actions:
        return dict(zip(env.agents, actions, strict=True))

    def begin(self, env: Env, state: State, first: TimeStep) -> tuple[PyTree, ObservationBatch]:
        return (), _by_agent(env, first, jnp.ones(len(env.agents), bool))._replace(
            active=first.to_move
        )

    def advance(
        self, env: Env, own: PyTree, state: State, timestep: TimeStep
    ) -> tuple[PyTree, ObservationBatch, Feedback]:
        truncated = timestep.truncated & ~timestep.terminated
        feedback = Feedback(timestep.reward, timestep.terminated, truncated)
        return *self.begin(env, state, timestep), feedback

    def host_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[1:]


@stored_as("out", "active", "totals")
class _Slots(NamedTuple):
    out: Array
    active: Array
    totals: tuple[Array, Array] | None


@dataclasses.dataclass(frozen=True)
class SlotView(View):
    """Each agent of each copy as one slot of a vector environment. A copy's slots end together."""

    global_state: bool = False
    totals: bool = False

    @staticmethod
    def require_slots(env: Env) -> None:
        """Refuse a game whose agents cannot share one policy's batch."""
        if env.turn_based and len(env.agents) > 1:
            raise IncompatibleError(
                f"{env.name} is turn-based, so its players cannot step as one batch. Let "
                "OpponentWrapper(game, pool) play the other seats, or use to_aec."
            )
        for space_of in (env.observation_space, env.action_space):
            spaces = {agent: space_of(agent) for agent in env.agents}
            if not same_spaces(spaces.values()):
                raise IncompatibleError(
                    f"The agents of {env.name} have unequal spaces: {spaces}. Wrap the game in "
                    "wrappers.PadSpaces, or train one side with OpponentWrapper(learner=...)."
                )

    def action_space(self, env: Env) -> Space:
        """The space of one row of the actions."""
        return env.action_space(env.agents[0])

    def blank_actions(self, env: Env) -> PyTree:
        one = placeholder(env.action_space(env.agents[0]))
        return jax.tree.map(lambda leaf: leaf[None].repeat(len(env.agents), axis=0), one)

    def game_actions(self, env: Env, actions: PyTree) -> Actions:
        return {
            agent: jax.tree.map(lambda leaf, slot=slot: leaf[slot], actions)
            for slot, agent in enumerate(env.agents)
        }

    def begin(self, env: Env, state: State, first: TimeStep) -> tuple[PyTree, ObservationBatch]:
        out = first.terminated | first.truncated
        active = first.to_move
        totals = jnp.zeros(out.shape, jnp.float32), jnp.zeros(out.shape, jnp.int32)
        own = _Slots(out, active, totals if self.totals else None)
        return own, self._observed(env, state, first, active)

    def advance(
        self, env: Env, own: _Slots, state: State, timestep: TimeStep
    ) -> tuple[PyTree, ObservationBatch, Feedback]:
        def while_in(reward: Array) -> Array:
            return jnp.where(own.out.reshape((-1,) + (1,) * (reward.ndim - 1)), 0, reward)

        done = timestep.done
        out = timestep.terminated | timestep.truncated
        # On the last step nobody acts any more, so it tells who played to the end.
        active = jnp.where(done, own.active, timestep.to_move)
        terminated = done & (timestep.terminated | own.out)
        totals = own.totals
        if totals is not None:
            # With several objectives, only the scalarised reward has one sum.
            counted = timestep.raw_reward if timestep.raw_reward.ndim == 1 else timestep.reward
            totals = totals[0] + while_in(counted), totals[1] + 1
        feedback = Feedback(while_in(timestep.reward), terminated, done & ~terminated, totals)
        return _Slots(out, active, totals), self._observed(env, state, timestep, active), feedback

    def host_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0] * shape[1], *shape[2:])

    def _observed(
        self, env: Env, state: State, timestep: TimeStep, active: Array
    ) -> ObservationBatch:
        def in_every_slot(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.stack([leaf] * len(env.agents)), tree)

        observations = _observations(env, timestep).values()
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *observations)
        checked: list[tuple[Any, PyTree]] = [(env.observation_space(env.agents[0]), stacked)]
        mask = global_state = None
        if timestep.action_mask:
            space = env.action_space(env.agents[0])
            masks = [full_mask(space, timestep.action_mask, agent) for agent in env.agents]
            mask = jax.vmap(playable_mask, (None, 0, 0))(space, jnp.stack(masks), active)
        if self.global_state:
            checked.append((env.state_space, in_every_slot(_global_state(env, state))))
            global_state = _cast(*checked[1])
        infos = in_every_slot(_as_infos(timestep.info)), _as_infos(timestep.agent_info)
        error_code = validation.check_observed(env, checked, active.shape)
        return ObservationBatch(_cast(*checked[0]), mask, active, global_state, *infos, error_code)


@dataclasses.dataclass(frozen=True)
class ParallelView(SlotView):
    """A row for each copy, by agent. As in the slots, a copy's agents end together."""

    def action_space(self, env: Env) -> Space:
        return Dict({agent: env.action_space(agent) for agent in env.agents})

    def blank_actions(self, env: Env) -> PyTree:
        return placeholder(self.action_space(env))

    def game_actions(self, env: Env, actions: PyTree) -> Actions:
        return {agent: actions[agent] for agent in env.agents}

    def host_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def _observed(
        self, env: Env, state: State, timestep: TimeStep, active: Array
    ) -> ObservationBatch:
        whole = _global_state(env, state) if self.global_state else None
        return _by_agent(env, timestep, active, whole)
