"""A game's sides: who plays together, and what the policy of a side sees and does."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core import Env, PyTree, TimeStep, layers
from zoo_bridge.core.env import TeamsLike, UnknownTeams, as_teams
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    UnsupportedError,
    ZooBridgeError,
    unknown_id,
)
from zoo_bridge.core.masks import all_legal, full_mask
from zoo_bridge.core.sessions import is_pure
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder, same_spaces
from zoo_bridge.policies import HostPolicy, Policy
from zoo_bridge.suites.registry import wrap
from zoo_bridge.wrappers.records import has_opponents

Teams = Mapping[str, tuple[str, ...]]
Members = tuple[tuple[str, ...], ...]  # the agents of each side


def plain_game(game: object) -> Env:
    """One copy of any game. An id gives the same object each time, which compiles once."""
    return _made(game, jax.enable_x64.value) if isinstance(game, str) else wrap(game).plain()


@functools.lru_cache(maxsize=16)
def _made(env_id: str, x64: bool) -> Env:
    return wrap(env_id)


def checked_teams(game: Env, teams: TeamsLike | None) -> dict[str, tuple[str, ...]]:
    """`teams`, or the game's own, with every agent on exactly one side."""
    if teams is None:
        teams = game.teams
    if isinstance(teams, UnknownTeams):
        together, apart = [list(game.agents)], [[agent] for agent in game.agents]
        raise InvalidArgumentError(
            f"Random play does not show who plays with whom in {game.name}. Give its sides to "
            f"zb.wrap, as teams={together} if all cooperate or teams={apart} if each plays "
            "alone. On the command line that is --set teams=..., in quotes."
        )
    return as_teams(game.agents, teams)


def opposing_teams(game: Env, teams: TeamsLike | None) -> dict[str, tuple[str, ...]]:
    """`checked_teams`, of which there must be at least two."""
    sides = checked_teams(game, teams)
    if len(game.agents) < 2:
        raise IncompatibleError(f"{game.name} has one agent, so it has no seat for an opponent.")
    if len(sides) < 2:
        example = {agent: [agent] for agent in game.agents}
        raise InvalidArgumentError(
            f"{game.name} does not say who opposes whom. Pass teams=, such as {example}."
        )
    return sides


def side_index(teams: Teams, side: str) -> int:
    """Where a side stands among `teams`."""
    if side not in teams:
        raise unknown_id("side", side, teams)
    return list(teams).index(side)


def agent_rows(game: Env, agents: Sequence[str]) -> np.ndarray:
    """Where `agents` stand on the game's A axis."""
    return np.array([game.agents.index(agent) for agent in agents])


def require_bare(game: Env, remedy: str) -> None:
    """Refuse a stack that has opponents of its own."""
    if any(map(has_opponents, layers(game))):
        raise IncompatibleError(f"{game!r} already has opponents. {remedy}.")


def first_shapes(game: Env) -> tuple[PyTree, TimeStep]:
    """The shapes of what `reset` returns, without running it."""
    return jax.eval_shape(lambda game: game.reset(jax.random.key(0)), game.plain())


class Role(NamedTuple):
    """What one policy is given and must return."""

    observation_space: Space
    action_space: Space
    masked: bool
    has_state: bool = True  # that a policy can read

    @classmethod
    def of(cls, game: Env, agents: Sequence[str], first: TimeStep, remedy: str) -> "Role":
        """The role that `agents` share. `remedy` says what to do if they are unequal."""
        spaces = {a: (game.observation_space(a), game.action_space(a)) for a in agents}
        if not same_spaces(spaces.values()):
            raise IncompatibleError(
                f"One policy cannot play agents of {game.name} with unequal spaces: {spaces}. "
                f"{remedy}, or wrap the game in wrappers.PadSpaces."
            )
        masked = any(agent in first.action_mask for agent in agents)
        return cls(*spaces[agents[0]], masked, is_pure(game))

    def seen_by(self, agents: Sequence[str], timestep: TimeStep) -> tuple[PyTree, Array | None]:
        """The agents' observations and masks, stacked."""
        observations = [timestep.observation[agent] for agent in agents]
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *observations)
        if not self.masked:
            return stacked, None
        masks = [full_mask(self.action_space, timestep.action_mask, agent) for agent in agents]
        return stacked, jnp.stack(masks)

    def require_spaces(
        self, observation_space: Space, action_space: Space, origin: str | None, where: str
    ) -> None:
        """Refuse a pool that was made for other spaces, in the game `origin`."""
        if (observation_space, action_space) != self[:2]:
            raise IncompatibleError(
                f"The pool was made for {origin}, with observations {observation_space} and "
                f"actions {action_space}, but {where} has observations {self.observation_space} "
                f"and actions {self.action_space}. Use a pool made for that side of the game, "
                "with the same wrappers."
            )

    def require_fit(self, policy_id: str, policy: Policy) -> None:
        """Trace one decision, so that a misfit is named now and not in the middle of a step."""
        if policy.reads_state and not self.has_state:
            raise UnsupportedError(
                f"The policy {policy_id!r} has reads_state=True, and this game keeps its state in "
                "a Python object. Let the policy use its observation."
            )
        if not self.can_try(policy):
            return

        def decide(policy: Policy) -> None:
            memory = policy.initial_memory()
            remembered, action = self.trial(policy)
            self.shaped(action)
            if jax.tree.map(jnp.shape, remembered) != jax.tree.map(jnp.shape, memory):
                raise ValueError(
                    "the hidden state (memory) that it returns is shaped unlike its initial one"
                )

        try:
            jax.eval_shape(decide, policy)
        except ZooBridgeError:
            raise
        except Exception as error:
            raise IncompatibleError(
                f"The policy {policy_id!r} cannot turn an observation from "
                f"{self.observation_space} into an action from {self.action_space} under jit "
                f"({type(error).__name__}: {error}). For plain Python code, use HostPolicy."
            ) from error

    def can_try(self, policy: Policy) -> bool:
        """Whether the spaces are all that it takes to trace the policy."""
        return not (isinstance(policy, HostPolicy) or policy.reads_state)

    def trial(self, policy: Policy) -> tuple[PyTree, PyTree]:
        """The policy's first step on a blank observation."""
        mask = all_legal(self.action_space) if self.masked else None
        observation = jax.tree.map(jnp.asarray, placeholder(self.observation_space))
        return policy.step(policy.initial_memory(), observation, mask, jax.random.key(0))

    def shaped(self, action: PyTree) -> PyTree:
        """One action in its space's shape. Its dtype stays, so that bad values can be found."""
        return map_space(
            lambda leaf, value: jnp.asarray(value).reshape(leaf.shape), self.action_space, action
        )

    def typed(self, actions: PyTree) -> PyTree:
        return map_space(
            lambda leaf, value: value.astype(device_dtype(leaf)), self.action_space, actions
        )


def unstacked(agents: Sequence[str], stacked: PyTree) -> dict[str, PyTree]:
    """A tree with a leading axis of `agents`, by agent."""
    return {
        agent: jax.tree.map(lambda leaf, row=row: leaf[row], stacked)
        for row, agent in enumerate(agents)
    }
