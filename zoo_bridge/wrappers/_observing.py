"""The base of the wrappers that change each observation by itself."""

from abc import abstractmethod

from gymnasium import Space
from jax import Array

from zoo_bridge.core import TimeStep, Wrapper
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import of_agent
from zoo_bridge.core.node import PyTree


class ObservationWrapper(Wrapper):
    """A subclass fills `_observation_spaces` and says in `_observe` what an agent now sees."""

    _observation_spaces: dict[str, Space]

    @abstractmethod
    def _observe(self, agent: str, timestep: TimeStep) -> PyTree: ...

    def observation_space(self, agent: str) -> Space:
        return of_agent(self._observation_spaces, agent)

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.reset(key)
        return state, self._observed(timestep)

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        state, timestep = self.env.step(state, actions, key)
        return state, self._observed(timestep)

    def _observed(self, timestep: TimeStep) -> TimeStep:
        observation = {agent: self._observe(agent, timestep) for agent in self.agents}
        return timestep.replace(observation=observation)
