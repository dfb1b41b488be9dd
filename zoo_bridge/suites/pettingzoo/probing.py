"""Finds out by random play what a PettingZoo game does not declare."""

import copy
import dataclasses
import hashlib
import itertools
import pickle
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict
from pettingzoo import AECEnv

from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import component_sizes, split_mask
from zoo_bridge.suites.pettingzoo.games import MASK, Position, Rounds, Seat, Turns, is_numeric

_STEPS, _EPISODES = 500, 2
# To tell the sides. It goes on longer while no reward has come, as in random games of chess.
_EPISODES_FOR_SIDES, _MOST_STEPS, _MOST_EPISODES = 16, 5000, 64
_TURNS = 200  # to tell whether they are really simultaneous
_SAMPLE = 50  # the steps by which games are told apart


@dataclasses.dataclass
class Findings:
    """What random play has shown.

    Attributes:
        masked_by_info: The agents that had an action mask in their info.
        infos: For each key that always held numbers of one shape, that shape and a dtype.
        state: A result of `state()`, if it gives any.
        rewards: Of each step, a row by agent. `returns` likewise, of each finished episode.
        truncated_after: The steps of the shortest episode that was truncated.
    """

    masked_by_info: set[Hashable] = dataclasses.field(default_factory=set)
    infos: dict[str, tuple[tuple[int, ...], type] | None] = dataclasses.field(default_factory=dict)
    state: Any = None
    rewards: list[np.ndarray] = dataclasses.field(default_factory=list)
    returns: list[np.ndarray] = dataclasses.field(default_factory=list)
    truncated_after: float = np.inf


def has_mask_in_observation(env: Any, agent: Hashable) -> bool:
    space = env.observation_space(agent)
    has_entry = isinstance(space, Dict) and MASK in space.spaces
    return has_entry and bool(component_sizes(env.action_space(agent)))


def moves_at_once(env: AECEnv) -> bool:
    """Whether the game says that its turns are simultaneous moves, and plays like that."""
    if not getattr(env, "metadata", {}).get("is_parallelizable"):
        return False

    def view(position: Position, agent: Hashable) -> bytes:
        mask = (position.infos.get(agent) or {}).get(MASK)
        return pickle.dumps((position.observations[agent], mask, position.live))

    waiting: dict[Hashable, bytes] = {}  # what they saw when the round began
    for _, position in itertools.islice(_random_play(Turns(env)), _TURNS):
        waiting = waiting or {agent: view(position, agent) for agent in position.live}
        if waiting:
            agent = next(iter(waiting))
            if position.acting != [agent] or waiting.pop(agent) != view(position, agent):
                return False
    return True


def explore(driver: Turns | Rounds, needs_sides: bool) -> Findings:
    found, agents = Findings(), driver.env.possible_agents
    episodes, rewarded = _EPISODES_FOR_SIDES if needs_sides else _EPISODES, False
    for step, position in _random_play(driver):
        _note_infos(found, position.infos)
        if not step:
            found.state = _state_of(driver.env)
            continue
        found.rewards.append(np.array([_reward(position, agent) for agent in agents]))
        rewarded = rewarded or bool(found.rewards[-1].any())
        if not position.live:
            found.returns.append(np.sum(found.rewards[-step:], axis=0))
            if any(position.truncations.values()) and not any(position.terminations.values()):
                found.truncated_after = min(found.truncated_after, step)
        limits = (
            (_STEPS, episodes) if rewarded or not needs_sides else (_MOST_STEPS, _MOST_EPISODES)
        )
        if len(found.rewards) >= limits[0] or len(found.returns) >= limits[1]:
            break
    return found


def sample_of_play(driver: Turns | Rounds) -> str:
    """A hash of what the game shows and pays in a few steps; empty if a seed does not repeat it."""

    def sample() -> str:
        digest = hashlib.sha256()
        for _, position in itertools.islice(_random_play(driver), _SAMPLE):
            for agent in driver.env.possible_agents:
                seen = position.observations.get(agent), position.rewards.get(agent, 0)
                values = np.hstack([*map(np.ravel, jax.tree.leaves(seen))])
                with np.errstate(over="ignore"):  # coarse, since machines may round otherwise
                    digest.update(values.astype(np.float16).tobytes())
        return digest.hexdigest()

    first = sample()
    return first if sample() == first else ""


def plain_sides(found: Findings, agents: Sequence[str]) -> dict[str, tuple[str, ...]] | None:
    """One team that always shares its reward, or two such whose rewards cancel. Else None."""
    for table in map(np.array, (found.rewards, found.returns)):
        if not table.any():
            continue
        tolerance = 1e-6 * np.abs(table).max()
        groups: dict[int, list[str]] = {}
        for column, agent in zip(table.T, agents, strict=True):
            alike = (np.abs(table.T - column) <= tolerance).all(axis=1)
            groups.setdefault(int(alike.argmax()), []).append(agent)
        # A cost that all agents pay at every step says nothing of who wins.
        if len(groups) == 1 and np.ptp(table) > tolerance:
            return {"team": tuple(agents)}
        sums = table[:, list(groups)].sum(axis=1), table.sum(axis=1)
        if len(groups) == 2 and any((np.abs(one) <= tolerance).all() for one in sums):
            return {members[0]: tuple(members) for members in groups.values()}
    return None


def _random_play(driver: Turns | Rounds) -> Iterator[tuple[int, Position]]:
    """The positions of endless episodes, each with the number of steps that led to it."""
    env, seats = driver.env, {}
    for index, agent in enumerate(env.possible_agents):
        space = copy.deepcopy(env.action_space(agent))
        space.seed(index)
        in_info = not has_mask_in_observation(env, agent)
        seats[agent] = Seat(agent, space, {}, MASK if component_sizes(space) else None, in_info)
    for seed in itertools.count():
        position = driver.reset(seed)
        if not position.live:
            raise IncompatibleError("An episode is over before its first step. Check reset().")
        for step in itertools.count():
            yield step, position
            if not position.live:
                break
            if unknown := [agent for agent in position.live if agent not in seats]:
                raise IncompatibleError(f"{unknown} play, so list them in possible_agents.")
            position = driver.step({one: _draw(seats[one], position) for one in position.acting})


def _draw(seat: Seat, position: Position) -> Any:
    space: Any = seat.action_space
    if (mask := seat.mask_in(position)) is None or mask.size != sum(component_sizes(space)):
        return space.sample()  # a mask of another size is reported once the game is played
    legal = [np.flatnonzero(part) for part in split_mask(space, mask)]
    choices = [space.np_random.choice(one) if len(one) else 0 for one in legal]
    return (np.reshape(choices, space.shape) + space.start).astype(space.dtype)


def _reward(position: Position, agent: Hashable) -> float:
    reward = position.rewards.get(agent, 0)
    if np.ndim(reward) or not is_numeric(np.asarray(reward)):
        raise IncompatibleError(f"The reward of {agent!r} must be one number, not {reward!r}.")
    return float(reward)


def _note_infos(found: Findings, infos: Mapping[Hashable, Any]) -> None:
    for agent, info in infos.items():
        for key, value in info.items() if isinstance(info, Mapping) else ():
            if key == MASK:
                found.masked_by_info.add(agent)
            elif isinstance(key, str) and is_numeric(value):
                shape, is_flag = np.shape(value), np.result_type(value) == np.bool_
                known = found.infos.setdefault(key, (shape, bool))
                if known is None or known[0] != shape:
                    found.infos[key] = None
                elif not is_flag:  # also an int, which may be the 0 that a sum of floats starts at
                    found.infos[key] = shape, np.float32


def _state_of(env: Any) -> Any:
    declared = isinstance(getattr(env, "state_space", None), Space)
    try:
        state = env.state()
    except NotImplementedError:
        return None
    except Exception:  # many games use the name `state` for something else
        if declared:
            raise
        return None
    return state if declared or is_numeric(state) else None
