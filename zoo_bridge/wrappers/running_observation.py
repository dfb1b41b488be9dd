"""Observations scaled by their running mean and variance."""

import functools
import operator

import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from jax import Array

from zoo_bridge.core import Env, TimeStep, WrapperState
from zoo_bridge.core.env import Actions, Statistics
from zoo_bridge.core.errors import IncompatibleError, of_agent, real_number
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.core.spaces import SpacePath, map_space, space_leaves
from zoo_bridge.wrappers._running import Moments, Running, RunningWrapper, countable, merged
from zoo_bridge.wrappers._spaces import measurements


class RunningNormalizeObservation(RunningWrapper):
    """Maps each `Box` of an observation to `clip((x - mean) / sqrt(var + epsilon), -clip, clip)`.

    The running mean and variance are shared by all copies, and by agents with equal spaces. They
    count the observations that `step` gives to agents that were not done yet; in a turn-based game,
    only to the agent whose turn it is. `Env.statistics` gives them under `"observation"`. Discrete
    parts, action masks and the global state are left alone.

    Args:
        env: The environment to wrap.
        clip: The largest absolute value of a normalized entry.
        epsilon: Added to the variance.

    Raises:
        IncompatibleError: If the observations hold no `Box`.
    """

    _statistic = "observation"

    def __init__(self, env: Env, clip: float = 10.0, epsilon: float = 1e-8) -> None:
        super().__init__(env)
        smallest = float(np.finfo(np.float32).tiny)
        self.clip = real_number("clip", clip, smallest)
        self.epsilon = real_number("epsilon", epsilon, smallest)
        spaces = {agent: env.observation_space(agent) for agent in self.agents}
        leaders = {
            agent: next(first for first in self.agents if spaces[first] == space)
            for agent, space in spaces.items()
        }
        self._names: dict[str, dict[SpacePath, str]] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for agent, leader in leaders.items():
            if agent == leader:
                prefix = (leader,) if len(set(leaders.values())) > 1 else ()
                self._names[agent] = _name_parts(spaces[agent], prefix, shapes)
            self._names[agent] = self._names[leader]
        if not shapes:
            raise IncompatibleError(
                f"The observations of {env!r} hold no Box to normalize. Leave the wrapper out, "
                "or use RunningNormalizeObservation(FlattenObservation(env))."
            )
        self._track(shapes)
        self._observation_spaces = {
            agent: self._normalizer(self._start, agent).space(space)
            for agent, space in spaces.items()
        }

    def observation_space(self, agent: str) -> Space:
        return of_agent(self._observation_spaces, agent)

    def normalizer(self, statistics: Statistics, agent: str) -> Normalizer:
        """This wrapper's map for one agent, with fixed statistics, as `NormalizedPolicy` takes it.

        Args:
            statistics: The result of `Env.statistics`, or of an adapter's `get_statistics`.
            agent: Whose observations to normalize.
        """
        return self._normalizer(self._read(statistics), agent)

    def reset(self, key: Array) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.reset(key)
        running = Running(self._start, timestep.terminated | timestep.truncated)
        return WrapperState(inner, running), self._normalized(running, timestep)

    def step(
        self, state: WrapperState, actions: Actions, key: Array
    ) -> tuple[WrapperState, TimeStep]:
        inner, timestep = self.env.step(state.inner, actions, key)
        old: Running = state.own
        counted = ~old.out & ~self.frozen
        if self.turn_based:
            counted &= timestep.acting
        samples: dict[str, dict[int, Array]] = {part: {} for part in self._shapes}
        for index, agent in enumerate(self.agents):
            for path, part in self._names[agent].items():
                samples[part][index] = _at(timestep.observation[agent], path)
        moments = {
            part: merged(old.moments[part], jnp.stack([*seen.values()]), counted[np.array([*seen])])
            for part, seen in samples.items()
        }
        running = Running(moments, old.out | timestep.terminated | timestep.truncated)
        return WrapperState(inner, running), self._normalized(running, timestep)

    def _normalized(self, running: Running, timestep: TimeStep) -> TimeStep:
        def marked(_: Space, path: SpacePath | None, value: Array) -> Array:
            # The clip would hide an infinity, which the statistics have left out.
            if path is None or not jnp.issubdtype(jnp.result_type(value), jnp.floating):
                return value
            return jnp.where(countable(value) | self.frozen, value, jnp.nan)

        observation = {}
        for agent in self.agents:
            space = self.env.observation_space(agent)
            seen = map_space(marked, space, measurements(space), timestep.observation[agent])
            observation[agent] = self._normalizer(running.moments, agent)(seen)
        return timestep.replace(observation=observation)

    def _normalizer(self, moments: dict[str, Moments], agent: str) -> Normalizer:
        names, space = of_agent(self._names, agent), self.env.observation_space(agent)

        def tree(field: str) -> PyTree:
            def value(_: Space, path: SpacePath | None) -> Array | None:
                return None if path is None else getattr(moments[names[path]], field)[0]

            return map_space(value, space, measurements(space))

        return Normalizer(tree("mean"), tree("var"), self.clip, self.epsilon)


def _at(tree: PyTree, path: SpacePath) -> PyTree:
    return functools.reduce(operator.getitem, path, tree)


def _name_parts(
    space: Space, prefix: SpacePath, shapes: dict[str, tuple[int, ...]]
) -> dict[SpacePath, str]:
    """Name each part of `space` that is normalized, and enter it in `shapes`."""
    names, measured = {}, measurements(space)
    for path, leaf in space_leaves(space):
        if _at(measured, path) is not None:
            name = "/".join(map(str, (*prefix, *path)))
            while name in shapes or (path and not name):
                name += "_"
            names[path], shapes[name] = name, leaf.shape
    return names
