"""The one protocol that every suite is translated into and every adapter is served from."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import gymnasium
import numpy as np
from jax import Array

from zoo_bridge.core.errors import InvalidArgumentError, UnsupportedError
from zoo_bridge.core.node import HostOnly, Node, PyTree
from zoo_bridge.core.spaces import same_spaces
from zoo_bridge.core.timestep import TimeStep

State = PyTree
Actions = Mapping[str, PyTree]
Statistics = Mapping[str, PyTree]
TeamsLike = Mapping[str, Iterable[str]] | Sequence[Iterable[str]]


class Env(Node, ABC):
    """A multi-agent game as pure functions, which `jax.jit` and `jax.vmap` can transform.

    A subclass defines `agents`, the two space methods, `reset` and `step`. No method changes
    `self`. `reset` and `step` return the same tree, shapes and dtypes. `step` never resets by
    itself, so the last observation is the true one. Stepping a finished game must return, but what
    it returns is ignored.

    Shapes are those of one copy of the game, with A agents. A "copy" is one sub-environment of a
    vectorized environment, and a "stack" is a game with the wrappers around it.

    Attributes:
        agents: The agents' names, in the order of every A axis.
        turn_based: Whether one agent acts at a time; `timestep.acting` says which.
        time_limit: The most steps that an episode can take, if there is such a number.
        state_space: The space of `global_state`, if the game has one.
        render_fps: The frames per second at which to show `render`'s frames.
        upstream: The suite's own environment object, if the game comes from a suite.
        batched: Whether the stack holds `VecEnv`.
        auto_resets: Whether the stack holds `AutoReset`.
        annotated_info: Keys of `info` that adapters show only through `annotate`.

    Examples:
        >>> import jax
        >>> import zoo_bridge as zb
        >>> env, key = zb.make("zoo/rock_paper_scissors"), jax.random.key(0)
        >>> state, timestep = env.reset(key)
        >>> state, timestep = env.step(state, {"player_0": 1, "player_1": 0}, key)
        >>> timestep.reward.tolist(), bool(timestep.done)  # paper beats rock
        ([1.0, -1.0], True)
    """

    agents: tuple[str, ...]
    turn_based: bool = False
    time_limit: int | None = None
    state_space: gymnasium.Space | None = None
    render_fps: int = 10
    upstream: Any = None
    batched: bool = False
    auto_resets: bool = False
    annotated_info: tuple[str, ...] = ()
    # Set by games whose rules can never ask two agents at once, which `turn_based` does not check.
    _one_mover: bool = False
    # For a game from `make`: the options that it was given, and the leaves that it then had.
    _made_with: HostOnly[tuple[dict[str, Any], list[Array]]] | None = None

    @abstractmethod
    def observation_space(self, agent: str) -> gymnasium.Space:
        """The space that this agent's observations lie in."""

    @abstractmethod
    def action_space(self, agent: str) -> gymnasium.Space:
        """The space that this agent's actions come from."""

    @abstractmethod
    def reset(self, key: Array) -> tuple[State, TimeStep]:
        """Start the first episode.

        Args:
            key: A JAX random key.

        Returns:
            The state, which is any pytree of arrays, and the first timestep, whose rewards are 0.
        """

    @abstractmethod
    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        """Play one step.

        Args:
            state: What `reset` or the last `step` returned.
            actions: By name, an action in `action_space(agent)` for every agent, acting or not.
            key: A JAX random key.

        Returns:
            The next state, and the timestep with the rewards for these actions.
        """

    def restart(self, state: State, key: Array) -> tuple[State, TimeStep]:
        """Start the next episode, keeping what outlives one, such as running statistics.

        Args:
            state: The last state of the episode before.
            key: A JAX random key.

        Returns:
            The state and the first timestep, as from `reset`. The default is `reset(key)`.
        """
        return self.reset(key)

    def active_where(self, state: State, flag: Array, anew: bool = False) -> State:
        """Give notice that a `step` or `restart` from this state counts only where `flag` is set.

        Under `vmap`, code computes a step for every copy and throws some of them away. A pure game
        need not know. One with side effects keeps the flag in its state, and leaves the other
        copies alone. For those it returns a timestep in which every agent is acting.

        Args:
            state: The state that is about to be stepped or restarted.
            flag: bool `[]`. A copy that an earlier notice made inactive stays so.
            anew: Forget the earlier notices. Only the outermost caller may ask for that.

        Returns:
            The state to pass on. The default is `state` itself.
        """
        return state

    @cached_property
    def teams(self) -> Mapping[str, tuple[str, ...]]:
        """The agents of each team, by the team's name. Default: one team of all agents."""
        return {"team": tuple(self.agents)}

    @cached_property
    def name(self) -> str:
        """What messages call this game: its id, when it comes from `make`."""
        return type(self).__name__

    def reward_space(self, agent: str) -> gymnasium.Space:
        """The space of this agent's reward: shape `()`, or `(K,)` with K objectives."""
        return gymnasium.spaces.Box(-np.inf, np.inf, (), np.float32)

    def global_state(self, state: State) -> PyTree:
        """The input of a centralized critic.

        Args:
            state: What `reset` or `step` returned.

        Returns:
            A member of `state_space`.

        Raises:
            UnsupportedError: If the game has no global state.
        """
        raise UnsupportedError(
            f"{self.name} has no global state. Define state_space and global_state(state), "
            "or use the agents' observations."
        )

    def render(self, state: State) -> np.ndarray:
        """Draw a state. This runs on the host, and cannot be compiled.

        Args:
            state: The state of one copy.

        Returns:
            An RGB frame, uint8 `[H, W, 3]`.

        Raises:
            UnsupportedError: Unless `can_render`.
        """
        raise UnsupportedError(f"{self.name} cannot render. Leave render_mode unset.")

    @property
    def can_render(self) -> bool:
        """Whether `render` gives frames."""
        return type(self).render is not Env.render

    @property
    def unwrapped(self) -> "Env":
        """The game under all wrappers."""
        return self

    def plain(self) -> "Env":
        """This stack without `VecEnv` and `AutoReset`: one copy, one episode at a time."""
        return self

    @property
    def outdated(self) -> bool:
        """Whether a pool that the stack draws opponents from has changed since `refreshed`."""
        return False

    def refreshed(self, state: State = None) -> Self:
        """This stack with the current weights and mixtures of the pools that it draws from.

        Args:
            state: The running state. With it, evicted opponents that no copy plays are dropped.
        """
        return self

    def with_params(self, params: PyTree) -> Self:
        """This stack with other game parameters. Compiled code takes it without a recompile.

        Args:
            params: The game's own kind of parameters, in the shapes of the present ones.

        Raises:
            UnsupportedError: If the game has no such parameters.
        """
        raise UnsupportedError(
            f"{self.name} has no parameters that can change while it runs. Make a new game."
        )

    def pinned(
        self,
        opponent: str | Mapping[str, str] | None = None,
        seat: str | None = None,
        copies: Iterable[int] | None = None,
    ) -> Self:
        """This stack with a fixed opponent or seat, in place of those that are drawn.

        Args:
            opponent: The opponent to play, as `OpponentWrapper.pinned` takes it.
            seat: The side that the learner plays.
            copies: The indices of the copies to pin. Default: all.

        Raises:
            UnsupportedError: If the stack holds no `OpponentWrapper`.
        """
        raise UnsupportedError(f"{self.name} has no opponents to pin. Wrap it in OpponentWrapper.")

    def statistics(self, state: State) -> dict[str, PyTree]:
        """The running statistics in `state`, which all copies share.

        Returns:
            A dict of `mean`, `var` and `count` for each normalizing wrapper in the stack, under
            `"observation"` or `"reward"`.
        """
        return {}

    def with_statistics(self, statistics: Statistics, frozen: bool | None = None) -> Self:
        """This stack with other running statistics for `reset` to start from.

        Args:
            statistics: The result of `statistics`, or some of its entries.
            frozen: True stops the updates of those entries, and False resumes them.
        """
        return self

    def load_statistics(self, state: State, statistics: Statistics) -> State:
        """Overwrite running statistics in the middle of a run.

        Args:
            state: The running state.
            statistics: The result of `statistics`, or some of its entries.

        Returns:
            `state` with those entries replaced.
        """
        return state

    def annotate(self, info: Mapping[str, PyTree]) -> dict[str, np.ndarray]:
        """Add infos that compiled code cannot make, such as text. This runs on the host.

        Args:
            info: The `timestep.info` of N finished episodes, as NumPy arrays `[N, ...]`.

        Returns:
            The further entries, each `[N, ...]`.
        """
        return {}

    def fault(self, info: Mapping[str, PyTree]) -> BaseException | None:
        """Turn a failure that compiled code reported in `info` into an error, on the host.

        Args:
            info: The `timestep.info` of N copies, as NumPy arrays `[N, ...]`.

        Returns:
            The error for the adapter to raise, or None.
        """
        return None

    def _without_pools(self) -> Self:
        """This stack as far as compiled code reads it, which is equal for pools of one kind."""
        return self

    def __repr__(self) -> str:
        return f"<{self.name}>"


class UnknownTeams(dict[str, tuple[str, ...]]):
    """One team of all agents, in a game whose sides nobody has given. Who needs them must ask."""


def as_teams(agents: Sequence[str], teams: TeamsLike) -> dict[str, tuple[str, ...]]:
    """`teams` by name, with every agent on exactly one side."""
    groups = teams.values() if isinstance(teams, Mapping) else teams
    try:
        members = [(group,) if isinstance(group, str) else tuple(group) for group in groups]
        valid = all(members) and sorted(sum(members, ())) == sorted(agents)
    except TypeError:
        valid = False
    if not valid:
        raise InvalidArgumentError(
            f"teams must put each of {list(agents)} on exactly one side, not {teams!r}."
        )
    names = teams.keys() if isinstance(teams, Mapping) else [group[0] for group in members]
    return dict(zip(names, members, strict=True))


def alike(env: Env, agents: Iterable[str]) -> bool:
    """Whether these agents have one observation space and one action space, bounds included."""
    return same_spaces((env.observation_space(agent), env.action_space(agent)) for agent in agents)
