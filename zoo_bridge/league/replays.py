"""One game between policies, as pictures."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import select, strongly_typed
from zoo_bridge.core.errors import UnsupportedError, whole_number
from zoo_bridge.core.node import PyTree
from zoo_bridge.league.contest import Contest
from zoo_bridge.policies import Policy
from zoo_bridge.runner.seeding import key_at, stream
from zoo_bridge.selfplay.role import Role, unstacked
from zoo_bridge.selfplay.sides import Members, TeamsLike, agent_rows, checked_teams
from zoo_bridge.suites.registry import as_env


def replay(
    game: Any, players: Any, seed: int = 0, *, teams: TeamsLike | None = None, max_steps: int = 1000
) -> Iterator[np.ndarray]:
    """The frames of one episode, each uint8 `[H, W, 3]`, drawn as they are asked for.

    Args:
        game: A game that can draw itself.
        players: A policy or a `Population`, from whose mixture each side draws; or
            `{side: either}`.
        seed: Decides those draws and all chance.
        teams: Who plays together, as `{side: agents}`. Default: the game's own.
        max_steps: The replay stops here if the episode has not ended.
    """
    game = as_env(game)
    if not game.can_render:
        raise UnsupportedError(f"{game.name} cannot draw itself, so it has no replay.")
    contest = Contest.of(game, players, checked_teams(game, teams))
    generator = np.random.default_rng(whole_number("seed", seed, minimum=0))
    policies = []
    for mixture in contest.mixtures.values():
        candidates, shares = zip(*mixture.values(), strict=True)
        policies.append(candidates[generator.choice(len(shares), p=np.divide(shares, sum(shares)))])
    members = tuple(contest.teams.values())
    return _frames(contest.game, members, policies, seed, whole_number("max_steps", max_steps))


def _frames(
    game: Env, members: Members, policies: list[Policy], seed: int, max_steps: int
) -> Iterator[np.ndarray]:
    key = key_at(jnp.asarray(stream(seed)))
    state, last = jax.jit(lambda: strongly_typed(game.reset(key)))()
    memories = [
        jax.tree.map(lambda *leaves: np.stack(leaves), *[policy.initial_memory()] * len(agents))
        for agents, policy in zip(members, policies, strict=True)
    ]
    yield game.render(state)
    for step in range(max_steps):
        if np.asarray(last.done):
            return
        state, last, memories = _move(game, members, policies, state, last, memories, key, step)
        yield game.render(state)


@functools.partial(jax.jit, static_argnums=1)
def _move(
    game: Env,
    members: Members,
    policies: list[Policy],
    state: PyTree,
    last: TimeStep,
    memories: list[PyTree],
    key: Array,
    step: int,
) -> PyTree:
    keys = jax.random.split(jax.random.fold_in(key, step), len(game.agents) + 1)
    actions, remembered = {}, []
    for agents, policy, memory in zip(members, policies, memories, strict=True):
        role, rows = Role.of(game, agents, last, "Split that side"), agent_rows(game, agents)
        after, chosen = jax.vmap(policy.step)(memory, *role.seen_by(agents, last), keys[rows])
        remembered.append(select(last.to_move[rows], after, memory))
        actions.update(unstacked(agents, role.typed(jax.vmap(role.shaped)(chosen))))
    return *strongly_typed(game.step(state, actions, keys[-1])), remembered
