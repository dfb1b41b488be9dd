"""One pure function from a file's inputs to its outputs: wrappers, policy and hidden state.

The wrappers run as they are, around a stand-in for the game that shows a given timestep and keeps
the actions that reach it.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge._compat import used_inputs
from zoo_bridge.core import Actions, Env, PyTree, State, StatefulWrapper, TimeStep, Wrapper, layers
from zoo_bridge.core.batching import select, strongly_typed
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.core.learnable import decode_action
from zoo_bridge.core.spaces import (
    bounds,
    device_dtype,
    map_space,
    placeholder,
    random_member,
    space_leaves,
)
from zoo_bridge.policies import Policy
from zoo_bridge.policies.conversion import as_greedy
from zoo_bridge.storage.pytrees import zeros
from zoo_bridge.wrappers import ActionRepeat, RunningNormalizeObservation
from zoo_bridge.wrappers._base import ObservationWrapper

Arrays = dict[str, Array]
AGENT, MASK, PROBABILITIES = "agent", "action_mask", "probabilities"
HIDDEN, NEXT_HIDDEN = "hidden_state", "next_hidden_state"
# What a wrapper can read and a file is not given, by the fields of `_WrappedAgent._unknown`.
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


class Port(NamedTuple):
    """An input or an output of a file, with its shape for each agent."""

    dtype: np.dtype
    shapes: tuple[tuple[int, ...], ...]

    @property
    def widest(self) -> tuple[int, ...]:
        return tuple(map(max, zip(*self.shapes, strict=True)))


class Decision:
    """What a policy does for any of some agents, for one example.

    Its arrays have the `widest` shape of their port. `AGENT` is an index into `agents`.

    Attributes:
        inputs: The ports, but for `AGENT`. `outputs` likewise.
    """

    def __init__(self, policy: Policy, stack: Env, agents: Sequence[str]) -> None:
        split = _SplitStack(stack)
        self.game, self._repeats = split.game, split.repeats
        self.agents = [_WrappedAgent(split, agent) for agent in agents]
        self._actions = stack.action_space(agents[0])
        self._policy = policy.fitted(stack.observation_space(agents[0]), self._actions)
        self.inputs = _ports("observation", map(self.game.observation_space, agents))
        self.outputs = _ports("action", map(self.game.action_space, agents))
        if split.blank.action_mask.keys() & agents:
            masks = (split.blank.action_mask.get(agent, False) for agent in agents)
            self.inputs[MASK] = Port(np.dtype(bool), tuple((np.size(mask),) for mask in masks))
        self._masked = split.blank.action_mask.keys()
        self._inspect_policy(split)
        self._blank_hidden = {
            "started": np.False_,
            "memory": self._policy.initial_memory(),
            "history": np.zeros(max(_size(one.blank_history) for one in self.agents), np.float32),
        }
        if self._repeats > 1:
            held = {name: np.zeros(port.widest, np.float32) for name, port in self.outputs.items()}
            self._blank_hidden |= {"held": held, "steps": np.int32(0)}
        hidden = Port(np.dtype(np.float32), ((_size(self._blank_hidden),),) * len(agents))
        self.inputs[HIDDEN] = self.outputs[NEXT_HIDDEN] = hidden

    def __call__(self, inputs: Arrays) -> Arrays:
        hidden = _unpacked(inputs[HIDDEN], self._blank_hidden)
        outputs, after = self._decide(inputs, hidden)
        if self._repeats > 1:
            outputs = {name: value.astype(jnp.float32) for name, value in outputs.items()}
            after = select(hidden["steps"] == 0, {**hidden, **after, "held": outputs}, hidden)
            outputs, after["steps"] = after["held"], (hidden["steps"] + 1) % self._repeats
        return {**outputs, NEXT_HIDDEN: _packed(after)}

    def _decide(self, inputs: Arrays, hidden: PyTree) -> tuple[Arrays, PyTree]:
        def of_the_agent(results: Sequence[PyTree]) -> PyTree:
            return jax.tree.map(lambda *cases: jax.lax.select_n(inputs[AGENT], *cases), *results)

        # The wrappers run for each agent, and the network only once.
        observed = [self._observe(index, inputs, hidden) for index in range(len(self.agents))]
        seen, mask = of_the_agent([one[1:] for one in observed])
        memory = select(hidden["started"], hidden["memory"], self._policy.initial_memory())
        odds: PyTree = self._policy.probabilities(memory, seen, mask) if self._has_odds else None
        memory, action = self._policy_step(memory, seen, mask, odds)
        results = []
        for agent, (state, *_) in zip(self.agents, observed, strict=True):
            outputs = _named("action", self.game.action_space(agent.name), agent.act(state, action))
            if PROBABILITIES in self.outputs:
                outputs[PROBABILITIES] = self._own_odds(agent, state, odds)
            outputs = {name: _padded(x, self.outputs[name].widest) for name, x in outputs.items()}
            history = _padded(_packed(agent.history(state, action)), hidden["history"].shape)
            results.append((outputs, history))
        outputs, history = of_the_agent(results)
        return outputs, {"started": np.True_, "memory": memory, "history": history}

    def _observe(self, index: int, inputs: Arrays, hidden: PyTree) -> tuple[PyTree, ...]:
        agent = self.agents[index]
        own = {name: cut(inputs[name], port.shapes[index]) for name, port in self.inputs.items()}
        parts = iter(own.values())  # the observation's come first
        observation = map_space(lambda _: next(parts), self.game.observation_space(agent.name))
        history = _unpacked(hidden["history"], agent.blank_history)
        mask = own[MASK] if agent.name in self._masked else None
        state, seen, mask = agent.observe(hidden["started"], history, observation, mask)
        if mask is None and self._masked:  # other agents have one
            mask = jnp.ones(sum(_choices(self._actions)), bool)
        return state, seen, mask

    def _policy_step(
        self, memory: PyTree, seen: PyTree, mask: Array | None, odds: PyTree
    ) -> tuple[PyTree, PyTree]:
        memory, action = self._greedy.step(memory, seen, mask, jax.random.key(0))
        if self._samples:
            best = [jnp.argmax(part) for part in _components(odds, self._actions)]
            action = decode_action(self._actions, jnp.stack(best))
        return memory, action

    def _own_odds(self, agent: "_WrappedAgent", state: PyTree, odds: Array) -> Array:
        """The probabilities of the game's own choices, where wrappers may have renumbered them."""
        space, parts = self.game.action_space(agent.name), _components(odds, self._actions)
        if self._keeps_actions:
            return odds

        def own_choices(choice: Array) -> Array:
            action = decode_action(
                self._actions, jnp.minimum(choice, np.array([*map(len, parts)], np.int32) - 1)
            )
            own = _named("", space, agent.act(state, action)).values()
            lows = (bounds(leaf)[0] for _, leaf in space_leaves(space))
            return jnp.concatenate([jnp.ravel(x - low) for x, low in zip(own, lows, strict=True)])

        places = jax.vmap(own_choices)(jnp.arange(max(map(len, parts)))).astype(jnp.int32)
        sources = parts if len(parts) > 1 else parts * places.shape[1]
        return jnp.concatenate(
            [
                jnp.zeros(size).at[places[: len(sources[at]), at]].add(sources[at])
                for at, size in enumerate(_choices(space))
            ]
        )

    def _inspect_policy(self, split: "_SplitStack") -> None:
        """Find out how to get its most likely action, and whether it has probabilities."""
        policy, first, key = self._policy, self.agents[0], jax.random.key(0)
        own = split.blank.observation[first.name], split.blank.action_mask.get(first.name)
        view = jax.eval_shape(lambda: first.observe(jnp.bool(False), first.blank_history, *own)[1:])
        arguments = (policy.initial_memory(), *view)
        self._greedy, self._has_odds = policy, False
        with contextlib.suppress(UnsupportedError):
            self._greedy = as_greedy(policy)
        with contextlib.suppress(UnsupportedError):
            jax.eval_shape(policy.probabilities, *arguments)
            self._has_odds = bool(_choices(self._actions))

        def is_random(part: int) -> bool:
            return used_inputs(lambda given: self._greedy.step(*given)[part], (*arguments, key))[-1]

        self._samples = is_random(1)
        if is_random(0) or (self._samples and not self._has_odds):
            raise UnsupportedError(
                "it draws random numbers, and does not say which action is the most likely. Let it "
                "ignore its key, or for a JaxPolicy pass probabilities="
            )
        tried = jax.jit(jax.vmap(lambda key: random_member(self._actions, key)))(
            jax.random.split(key, 64)
        )
        played = [agent.try_out(tried) for agent in self.agents]
        spaces = [self.game.action_space(agent.name) for agent in self.agents]
        self._keeps_actions = all(space == self._actions for space in spaces) and all(
            jax.tree.all(jax.tree.map(np.array_equal, one, tried)) for one in played
        )
        # Our wrappers map each component of a vector by itself. Another's may mix them.
        is_ours = all(type(one).__module__.startswith("zoo_bridge.") for one in split.wrappers)
        by_component = len(_choices(self._actions)) == 1 or (
            is_ours and np.ndim(placeholder(self._actions)) == 1
        )
        if self._has_odds and all(map(_choices, spaces)) and (self._keeps_actions or by_component):
            shapes = tuple((sum(_choices(space)),) for space in spaces)
            self.outputs[PROBABILITIES] = Port(np.dtype(np.float32), shapes)


def _padded(value: Array, shape: Sequence[int]) -> Array:
    """`value` with zeros at the end of each axis."""
    missing = [(0, to - size) for size, to in zip(jnp.shape(value), shape, strict=True)]
    return jnp.pad(value, missing) if any(map(any, missing)) else value


def cut(value: Array, shape: Sequence[int]) -> Array:
    """The first entries of each axis."""
    return value[tuple(map(slice, shape))]


def _named(prefix: str, space: Space, value: PyTree) -> dict[str, PyTree]:
    """Each array of a member of `space`, under the name of its port."""
    arrays: list[PyTree] = []
    map_space(lambda _, array: arrays.append(array), space, value)
    names = [".".join(map(str, (prefix, *path))) for path, _ in space_leaves(space)]
    if len(set(names)) < len(names):
        raise UnsupportedError(f"two parts of {space} would have the same name")
    return dict(zip(names, arrays, strict=True))


def _ports(prefix: str, spaces: Iterable[Space]) -> dict[str, Port]:
    leaves = [_named(prefix, space, space) for space in spaces]
    kinds = [{name: (x.dtype, len(x.shape)) for name, x in one.items()} for one in leaves]
    if any([*kind.items()] != [*kinds[0].items()] for kind in kinds):
        raise UnsupportedError(
            f"its agents' {prefix}s differ in their keys, dtypes or numbers of axes. Export one "
            "file for each, with agent="
        )
    return {
        name: Port(dtype, tuple(one[name].shape for one in leaves))
        for name, (dtype, _) in kinds[0].items()
    }


def _choices(space: Space) -> list[int]:
    """How many choices each component of an action has; empty if any is continuous."""
    leaves = [leaf for _, leaf in space_leaves(space)]
    if any(leaf.dtype.kind == "f" for leaf in leaves):
        return []
    spans = (high.astype(int) - low + 1 for low, high in map(bounds, leaves))
    return np.concatenate([np.ravel(span) for span in spans]).tolist()


def _components(odds: Array, space: Space) -> list[Array]:
    return jnp.split(odds, np.cumsum(_choices(space))[:-1])


def _size(tree: PyTree) -> int:
    return sum(math.prod(jnp.shape(leaf)) for leaf in jax.tree.leaves(tree))


def _packed(tree: PyTree) -> Array:
    parts = [jnp.ravel(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *parts])


def _unpacked(vector: Array, like: PyTree) -> PyTree:
    offset = 0

    def next_part(leaf: Array) -> Array:
        nonlocal offset
        start, offset = offset, offset + _size(leaf)
        return vector[start:offset].reshape(jnp.shape(leaf)).astype(jnp.result_type(leaf))

    return jax.tree.map(next_part, like)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StateOfTheGame:
    """The stand-in's state. A wrapper that reads the game's own fails on it."""

    last_actions: Actions
    steps_played: Array


class _FixedStatistics(ObservationWrapper):
    """`RunningNormalizeObservation` with the statistics that it starts from."""

    def __init__(self, running: RunningNormalizeObservation) -> None:
        super().__init__(running.env)
        statistics = jax.jit(lambda: running.statistics(running.reset(jax.random.key(0))[0]))()
        self._normalizers = {one: running.normalizer(statistics, one) for one in self.agents}
        self._observation_spaces = {one: running.observation_space(one) for one in self.agents}

    def _observe(self, agent: str, timestep: TimeStep) -> PyTree:
        return self._normalizers[agent](timestep.observation[agent])


class _SplitStack:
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
        self.blank: TimeStep = zeros(shapes)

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


class _WrappedAgent:
    """What the wrappers make of one agent's observations and actions.

    Its history is those arrays of the wrappers' state and of its last action that matter later.

    Attributes:
        blank_history: A history that holds zeros.
    """

    def __init__(self, split: _SplitStack, name: str) -> None:
        self.name, self._split = name, split
        game, blank, stack = split.game, split.blank, split.stack
        self._idle = {agent: placeholder(stack.action_space(agent)) for agent in stack.agents}
        given = {field: getattr(blank, field) for field in _NOT_GIVEN if hasattr(blank, field)}
        self._unknown = {**given, "actions": self._idle, "key": jax.random.key(0)}
        self._blank_inputs = blank.observation[name], blank.action_mask.get(name)
        state = jax.eval_shape(self._around(blank).reset, self._unknown["key"])[0]
        past = zeros((state, self._idle[name]))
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
