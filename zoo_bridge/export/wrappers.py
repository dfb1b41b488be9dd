"""A stack's wrappers as pure functions of what one agent observes and does.

The wrappers run as they are, around a stand-in for the game that shows a given timestep and keeps
the actions that reach it.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge._compat import used_inputs
from zoo_bridge.core import Env, StatefulWrapper, TimeStep, Wrapper
from zoo_bridge.core.batching import select, strongly_typed
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.node import PyTree, is_key
from zoo_bridge.core.spaces import device_dtype, map_space, placeholder
from zoo_bridge.core.wrapper import layers
from zoo_bridge.wrappers import ActionRepeat, RunningNormalizeObservation
from zoo_bridge.wrappers._base import ObservationWrapper

# What a wrapper can read and a file is not given, by the fields of `WrappedAgent._unknown`.
_NOT_GIVEN = {
    "action_mask": "the other agents' action masks",
    "actions": "the other agents' actions",
    "agent_info": "the game's infos",
    "info": "the game's infos",
    "key": "random numbers",
    "observation": "the other agents' observations",
    "raw_reward": "rewards",
    "reward": "rewards",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StateOfTheGame:
    """The stand-in's state. A wrapper that reads the game's own fails on it."""

    last_actions: Actions
    steps_played: Array


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: (jnp if is_key(x) else np).zeros(x.shape, x.dtype), shapes)


class _FixedStatistics(ObservationWrapper):
    """`RunningNormalizeObservation` with the statistics that it starts from."""

    def __init__(self, running: RunningNormalizeObservation) -> None:
        super().__init__(running.env)
        statistics = jax.jit(lambda: running.statistics(running.reset(jax.random.key(0))[0]))()
        self._normalizers = {one: running.normalizer(statistics, one) for one in self.agents}
        self._observation_spaces = {one: running.observation_space(one) for one in self.agents}

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        return self._normalizers[agent](timestep.observation[agent])


class SplitStack:
    """A stack, divided into the game and the wrappers that go into a file.

    Attributes:
        game: The layer whose observations the file takes.
        wrappers: Those that change play, from the inside out, but for `ActionRepeat`.
        repeats: The game's steps for which a decision holds.
        blank: A timestep of the game that holds zeros.
    """

    def __init__(self, stack: Env) -> None:
        self.stack = stack
        *outer, self.game = layers(stack)
        self.wrappers: list[Wrapper] = []
        self.repeats = 1
        for layer in reversed(outer):
            self._add(layer)  # type: ignore[arg-type]
        shapes = jax.eval_shape(self.game.reset, jax.random.key(0))[1]
        self.blank: TimeStep = _zeros(shapes)

    def _add(self, layer: Wrapper) -> None:
        name = type(layer).__name__
        if tuple(layer.agents) != tuple(self.game.agents):  # as `Centralize` makes one of all
            if self.wrappers or self.repeats > 1:
                raise UnsupportedError(f"{name} changes the agents, and has wrappers inside it")
            self.game = layer
        elif type(layer) is ActionRepeat:
            if any(isinstance(inner, StatefulWrapper) for inner in self.wrappers):
                raise UnsupportedError("a wrapper with a state stands inside ActionRepeat")
            self.repeats *= layer.repeats
        elif isinstance(layer, RunningNormalizeObservation):
            self.wrappers.append(_FixedStatistics(layer))
        elif layer.changes_play:
            if type(layer).restart is not Wrapper.restart:
                raise UnsupportedError(f"{name} carries a state from one episode into the next")
            self.wrappers.append(layer)


class WrappedAgent:
    """What the wrappers make of one agent's observations and actions.

    Its history is those arrays of the wrappers' state and of its last action that matter later.

    Attributes:
        blank_history: A history that holds zeros.
    """

    def __init__(self, split: SplitStack, name: str) -> None:
        self.name, self._split = name, split
        game, blank, stack = split.game, split.blank, split.stack
        self._idle = {agent: placeholder(stack.action_space(agent)) for agent in stack.agents}
        given = {field: getattr(blank, field) for field in _NOT_GIVEN if hasattr(blank, field)}
        self._unknown = {**given, "actions": self._idle, "key": jax.random.key(0)}
        self._blank_inputs = blank.observation[name], blank.action_mask.get(name)
        state = jax.eval_shape(self._around(blank).reset, self._unknown["key"])[0]
        past = _zeros((state, self._idle[name]))
        self._past, self._past_tree = jax.tree.flatten(past)
        self._kept = self._find_history()
        self.blank_history = list(itertools.compress(self._past, self._kept))
        if self.blank_history and game.turn_based:
            raise UnsupportedError(
                f"{self._names()} remember what happens while {name} waits for its turn, and a "
                "file is called on its own turns only"
            )

    def observe(
        self, started: Array, history: Sequence[Array], observation: PyTree, mask: Array | None
    ) -> tuple[State, PyTree, Array | None]:
        """The wrappers' state, and the observation and the action mask that the policy gets."""
        kept = iter(history)
        past = [
            next(kept) if is_kept else x for x, is_kept in zip(self._past, self._kept, strict=True)
        ]
        return self._observe(started, past, observation, mask, self._unknown)

    def act(self, state: State, action: PyTree) -> PyTree:
        """The policy's action as the game gets it."""
        return self._play(state, action, self._unknown).last_actions[self.name]

    def history(self, state: State, action: PyTree) -> list[Array]:
        return list(itertools.compress(jax.tree.leaves((state, action)), self._kept))

    def try_out(self, actions: PyTree) -> PyTree:
        """A batch of actions as the game gets them at the start of an episode."""

        def play(action: PyTree) -> _StateOfTheGame:
            start = self._around(self._split.blank).reset(self._unknown["key"])[0]
            return self._play(start, action, self._unknown)

        played = jax.jit(jax.vmap(play))(actions)
        if np.any(played.steps_played != 1):
            raise UnsupportedError(f"{self._names()} play several steps for one. Use ActionRepeat")
        return played.last_actions[self.name]

    def _around(self, timestep: TimeStep) -> Env:
        """The wrappers around a stand-in that always shows `timestep`."""
        game = self._split.game

        def typed(actions: Actions) -> Actions:
            def cast(leaf: Any, value: Array) -> Array:
                return jnp.asarray(value).astype(device_dtype(leaf)).reshape(leaf.shape)

            return {
                one: map_space(cast, game.action_space(one), actions[one]) for one in game.agents
            }

        def reset(key: Array) -> tuple[State, TimeStep]:
            idle = {agent: placeholder(game.action_space(agent)) for agent in game.agents}
            return _StateOfTheGame(typed(idle), jnp.int32(0)), timestep

        def step(state: _StateOfTheGame, actions: Actions, key: Array) -> tuple[State, TimeStep]:
            return _StateOfTheGame(typed(actions), state.steps_played + 1), timestep

        stack = game.replace(reset=reset, step=step)
        for wrapper in self._split.wrappers:
            stack = wrapper.replace(env=stack)
        return stack

    def _timestep(self, observation: PyTree, mask: Array | None, unknown: PyTree) -> TimeStep:
        """A timestep on which this agent acts."""
        game, blank = self._split.game, self._split.blank
        fields = {name: value for name, value in unknown.items() if hasattr(blank, name)}
        fields["observation"] = {**fields["observation"], self.name: observation}
        if mask is not None:
            fields["action_mask"] = {**fields["action_mask"], self.name: mask}
        acting = [agent == self.name or not game.turn_based for agent in game.agents]
        return blank.replace(**fields, acting=np.array(acting))

    def _observe(
        self,
        started: Array,
        past: list[Array],
        observation: PyTree,
        mask: Array | None,
        unknown: PyTree,
    ) -> tuple[State, PyTree, Array | None]:
        stack = self._around(self._timestep(observation, mask, unknown))
        state, action = jax.tree.unflatten(self._past_tree, past)
        first, later = (
            strongly_typed((state, seen.observation[self.name], seen.action_mask.get(self.name)))
            for state, seen in (
                stack.reset(unknown["key"]),
                stack.step(state, {**unknown["actions"], self.name: action}, unknown["key"]),
            )
        )
        return select(started, later, first)

    def _play(self, state: State, action: PyTree, unknown: PyTree) -> _StateOfTheGame:
        stack = self._around(self._split.blank)
        state = stack.step(state, {**unknown["actions"], self.name: action}, unknown["key"])[0]
        for wrapper in reversed(self._split.wrappers):
            state = wrapper.inner_state(state)
        return state

    def _find_history(self) -> list[bool]:
        """Which arrays of the past the agent's inputs and actions depend on, now or later."""

        @jax.jit
        def turn(inputs: PyTree) -> tuple[PyTree, list[Array]]:
            past, unknown, (started, action, (observation, mask)) = inputs
            state, *seen = self._observe(started, past, observation, mask, unknown)
            played = self._play(state, action, unknown).last_actions[self.name]
            return (seen, played), jax.tree.leaves((state, action))

        def results(inputs: PyTree) -> PyTree:
            now, past = turn(inputs)
            return now, list(itertools.compress(past, kept))

        inputs = self._past, self._unknown, (np.False_, self._idle[self.name], self._blank_inputs)
        kept = [False] * len(self._past)
        while True:
            used = jax.tree.unflatten(jax.tree.structure(inputs), used_inputs(results, inputs))
            if read := [name for name, part in used[1].items() if any(jax.tree.leaves(part))]:
                raise UnsupportedError(
                    f"{self._names()} read {_NOT_GIVEN[read[0]]}, which a file is not given"
                )
            if used[0] == kept:
                return kept
            kept = used[0]

    def _names(self) -> str:
        return f"its wrappers ({', '.join(type(one).__name__ for one in self._split.wrappers)})"
