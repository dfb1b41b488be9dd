"""What the wrappers share: the base of those that change observations, and checks of order."""

from abc import abstractmethod

from gymnasium import Space
from jax import Array

from zoo_bridge.core import Env, TimeStep, Wrapper
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, of_agent
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.wrapper import layers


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


def refuse_outside(wrapper: Wrapper, kind: type[Env], reason: str) -> None:
    """Raise, naming the right order, if `wrapper` stands anywhere outside a wrapper of `kind`."""
    for layer in layers(wrapper.env):
        if isinstance(layer, kind):
            outer, inner = type(wrapper).__name__, type(layer).__name__
            raise IncompatibleError(
                f"{outer} cannot stand outside {inner}: {reason}. Use {inner}({outer}(env))."
            )


def refuse_second(wrapper: Wrapper, kind: type[Env], reason: str) -> None:
    """Raise if the stack under `wrapper` already holds a wrapper of `kind`."""
    if any(isinstance(layer, kind) for layer in layers(wrapper.env)):
        raise IncompatibleError(
            f"{wrapper.env!r} already holds {kind.__name__}, and {reason}. Keep one of the two."
        )
