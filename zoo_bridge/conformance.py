"""`check`: whether a game keeps the protocol, found by playing it."""

import contextlib
import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple
from jax import Array
from jax.typing import ArrayLike

from zoo_bridge._compat import QUICK_COMPILE, ClosedJaxpr, Jaxpr, Literal, known_options
from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep, layers
from zoo_bridge.core.batching import over_copies
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    ZooBridgeError,
    whole_number,
)
from zoo_bridge.core.masks import flat_mask, random_legal_action, split_mask
from zoo_bridge.core.node import is_key
from zoo_bridge.core.sessions import is_pure, session_of
from zoo_bridge.core.spaces import bounds, device_dtype, random_member, space_leaves
from zoo_bridge.core.wrapper import overrides

__all__ = ["CheckError", "CheckReport", "check"]
_CALLS_MADE_TWICE = 4
_PURE = "Take all randomness from key, and keep all that changes in the returned state."
Result = tuple[State, TimeStep, PyTree]  # the last is the global state


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """The result of `check`. It is true if the game is `ok`.

    Attributes:
        name: The game's name.
        problems: Each fault in plain words, with the first place where it showed.
        steps: How many steps were played, over all episodes.
        finished_episodes: How many episodes came to their end.
    """

    name: str
    problems: tuple[str, ...]
    steps: int
    finished_episodes: int

    @property
    def ok(self) -> bool:
        """Whether nothing was found."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        count = len(self.problems)
        found = f"{count or 'no'} problem{'' if count == 1 else 's'}"
        played = f"{self.steps} steps and {self.finished_episodes} finished episodes"
        return "\n- ".join([f"{self.name}: {found} in {played}.", *self.problems])


class CheckError(ZooBridgeError, ValueError):
    """A game breaks the protocol. `report` has the findings."""

    def __init__(self, report: CheckReport) -> None:
        super().__init__(report)
        self.report = report


class _UnplayableError(Exception):
    """Ends a check whose findings leave no way to play on."""


def check(
    env: Env,
    *,
    episodes: int = 8,
    max_steps: int = 256,
    seed: int = 0,
    raise_on_problems: bool = True,
) -> CheckReport:
    """Play random legal episodes, and report in plain words where a game breaks the protocol.

    It finds values outside their space, NaN, trees and dtypes that differ between `reset` and
    `step`, impurity, code that cannot be compiled, an acting agent with no legal action, flags
    that do not stay set, and a false `time_limit`.

    Args:
        env: A game or a stack of wrappers.
        episodes: How many to play, as one batch. If the stack carries something from episode to
            episode, as many are played again from `restart`.
        max_steps: Where to stop an episode that has not ended.
        seed: The same seed plays the same episodes.
        raise_on_problems: If False, only return the report.

    Returns:
        The problems that were found, and how much was played.

    Raises:
        CheckError: If there is any problem. It holds the `report`.

    Examples:
        >>> from zoo_bridge.games import MatrixGame
        >>> print(check(MatrixGame(), episodes=2))
        MatrixGame: no problems in 2 steps and 2 finished episodes.
    """
    if not isinstance(env, Env):
        raise InvalidArgumentError(
            f"check takes a zb.Env, not {env!r}. Pass an instance of your game."
        )
    checker = _Checker(
        env.plain(),
        whole_number("episodes", episodes, maximum=2**16),
        whole_number("max_steps", max_steps),
        whole_number("seed", seed, minimum=0),
    )
    report = checker.run()
    if raise_on_problems and not report.ok:
        raise CheckError(report) from checker.error
    return report


class _Checker:
    def __init__(self, env: Env, episodes: int, max_steps: int, seed: int) -> None:
        self._env, self._session = env, session_of(env)
        self._episodes, self._max_steps = episodes, max_steps
        self._random = np.random.default_rng(seed)
        self._problems: dict[str, str] = {}  # by what they are about, so that each is kept once
        self._compiled: dict[str, jax.stages.Compiled] = {}
        self._calls: Counter[str] = Counter()
        self._steps = self._finished = 0
        self._doing = "Reading the game's agents and spaces"
        self.error: Exception | None = None

    def run(self) -> CheckReport:
        env = self._env
        try:
            self._require(_declaration_problems(env))
            with contextlib.closing(self._session), self._session.starting():
                last = self._play(env, "reset", None)
                if overrides(env, "restart"):
                    self._play(env, "restart", last)
        except _UnplayableError:
            pass
        except Exception as error:  # the game's own code can raise anything
            self.error = error
            self._report(_error_in_words(self._doing, error))
        return CheckReport(env.name, tuple(self._problems.values()), self._steps, self._finished)

    def _play(self, env: Env, start: str, before: Result | None) -> Result:
        checker = _ValueChecker(env, self._episodes, start, self._report)
        result = self._call(env, start, before, checker.running)
        checker.check(*jax.device_get(result[1:]))
        for _ in range(self._max_steps):
            if not checker.running.any():
                break
            self._steps += int(checker.running.sum())
            result = self._call(env, "step", result, checker.running)
            checker.check(*jax.device_get(result[1:]))
        self._finished += int((~checker.running).sum())
        return result

    def _call(self, env: Env, method: str, before: Result | None, running: np.ndarray) -> Result:
        self._doing = method
        seeds = self._random.integers(2**32, size=(self._episodes, 2), dtype=np.uint32)
        state, masks = (None, {}) if before is None else (before[0], before[1].action_mask)
        arguments = env, state, masks, seeds, running
        if method not in self._compiled:
            self._compiled[method] = self._compile(method, arguments)
        result: Result = jax.block_until_ready(self._compiled[method](*arguments))
        self._session.raise_error()
        self._calls[method] += 1
        again = is_pure(env) and self._calls[method] <= _CALLS_MADE_TWICE
        if again and not _same_values(result, self._compiled[method](*arguments)):
            self._report(f"{method} is impure: equal calls gave different results. {_PURE}")
        return result

    def _compile(self, method: str, arguments: tuple[PyTree, ...]) -> jax.stages.Compiled:
        def trace() -> jax.stages.Traced:
            # A new function each time, or JAX would hand back the first trace.
            def batch(env: Env, *copies: PyTree) -> Result:
                return over_copies(lambda *one: self._call_one(env, method, *one))(*copies)

            return jax.jit(batch).trace(*arguments)

        first, second = trace(), trace()
        # A number drawn or counted in Python is a constant of a trace, so only a second shows it.
        if list(_fingerprint(first.jaxpr)) != list(_fingerprint(second.jaxpr)):
            self._report(
                f"{method} is impure: it uses a Python value that changes from call to call, "
                f"such as np.random or a counter, which jit would freeze. {_PURE}"
            )
        # A check runs few steps, so optimising the code would take longer than running it.
        return first.lower().compile(known_options(QUICK_COMPILE))

    def _call_one(
        self, env: Env, method: str, state: State, masks: PyTree, seed: Array, running: Array
    ) -> Result:
        """One call of `method`, inspected while it is traced."""
        key, action_key = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"))
        if method != "reset":
            state = env.active_where(state, running, anew=True)
        before = _held_values(env, state)
        if method == "step":
            returned = env.step(state, _random_actions(env, masks, action_key), key)
        else:
            returned = env.reset(key) if method == "reset" else env.restart(state, key)
        after = _held_values(env, state)
        for name in before | after:
            if name not in before or name not in after or before[name] is not after[name]:
                self._report(f"{method} is impure: it changes {name}. {_PURE}")
        if not (isinstance(returned, tuple) and [*map(type, returned[1:])] == [TimeStep]):
            self._require([f"{method} must return (state, zb.TimeStep), in that order."])
        state, timestep = returned
        types = jax.tree.map(_type_name, {"state": state, "timestep": timestep})
        if method == "reset":
            self._reset_types = types
        problems = [
            *_timestep_problems(env, timestep),
            *_differences(self._reset_types, types, method),
        ]
        whole = None
        if env.state_space is not None:
            self._doing = "global_state"
            whole = env.global_state(state)
            self._doing = method
            problems += _value_problems("The global state", env.state_space, whole)
        self._require(problems)
        flat = {
            agent: flat_mask(env.action_space(agent), mask)
            for agent, mask in timestep.action_mask.items()
        }
        return state, timestep.replace(action_mask=flat), whole

    def _require(self, problems: Iterable[str]) -> None:
        """Stop at problems after which the values could not be judged."""
        if problems := list(problems):
            for problem in problems:
                self._report(problem)
            raise _UnplayableError

    def _report(self, problem: str, about: str | None = None) -> None:
        self._problems.setdefault(about or problem, problem)


def _random_actions(env: Env, masks: dict[str, Array], key: Array) -> Actions:
    keys = dict(zip(env.agents, jax.random.split(key, len(env.agents)), strict=True))
    return {
        agent: random_legal_action(env.action_space(agent), masks[agent], keys[agent])
        if agent in masks
        else random_member(env.action_space(agent), keys[agent])
        for agent in env.agents
    }


def _error_in_words(doing: str, error: Exception) -> str:
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"{doing} cannot be compiled: it needs an array's value in Python, as if, int() and "
            f"NumPy do. Use jnp.where, jax.lax.cond and jax.numpy. ({cause})"
        )
    return f"{doing} raised {cause}"


class _ValueChecker:
    """Checks the timesteps of a batch of episodes from their start, until each one is done."""

    def __init__(
        self, env: Env, episodes: int, start: str, report: Callable[[str, str], None]
    ) -> None:
        self._env, self._start, self._report = env, start, report
        self._flags = np.zeros((2, episodes, len(env.agents)), bool)
        self._step = 0
        self.running = np.ones(episodes, bool)

    def check(self, timestep: PyTree, global_state: PyTree) -> None:
        """Judge a `TimeStep` of NumPy arrays, with a leading axis of episodes."""
        flags: Any = np.stack([timestep.terminated, timestep.truncated])
        out = flags.any(axis=0)
        going_on = ~out.all(axis=1)
        for index, agent in enumerate(self._env.agents):
            space = self._env.observation_space(agent)
            self._in_space(f"{agent}'s observation", space, timestep.observation[agent])
            self._check_reward(agent, timestep.reward[:, index])
            acts = timestep.acting[:, index] & going_on
            self._flag(acts & out[:, index], f"{agent} is acting although it is done")
            cleared = (self._flags & ~flags)[..., index].any(axis=0)
            self._flag(cleared, f"{agent}'s terminated or truncated flag was set and then cleared")
            if agent in timestep.action_mask:
                for part in split_mask(self._env.action_space(agent), timestep.action_mask[agent]):
                    self._flag(acts & ~part.any(axis=1), f"{agent} is acting with no legal action")
        if self._env.state_space is not None:
            self._in_space("The global state", self._env.state_space, global_state)
        self._check_infos(timestep)
        self._check_progress(timestep.acting.sum(axis=1), going_on)
        self._flags = flags
        self._step += 1
        self.running = self.running & going_on

    def _check_reward(self, agent: str, reward: np.ndarray) -> None:
        # The zeros of a reset, and of an agent that was out already, need not be in the space.
        counts = (self._step > 0) & ~self._flags[..., self._env.agents.index(agent)].any(axis=0)
        self._in_space(f"{agent}'s reward", self._env.reward_space(agent), reward, counts)

    def _check_infos(self, timestep: TimeStep) -> None:
        for field in ("raw_reward", "info", "agent_info"):
            values = getattr(timestep, field)
            if field == "raw_reward" and np.array_equal(values, timestep.reward, equal_nan=True):
                continue
            for path, leaf in jax.tree.leaves_with_path(values):
                if isinstance(leaf, np.ndarray) and leaf.dtype.kind == "f":
                    self._flag(np.isnan(leaf), f"{field}{jax.tree_util.keystr(path)} is NaN")
        running_infos = jax.tree.map(lambda leaf: leaf[self.running], timestep.info)
        if (fault := self._env.fault(running_infos)) is not None:
            self._report(f"The game reports a fault: {fault}", "fault")

    def _check_progress(self, actors: np.ndarray, going_on: np.ndarray) -> None:
        if self._step == 0:
            self._flag(~going_on, "The episode is over before its first step")
        if self._step == self._env.time_limit:
            self._flag(going_on, f"The episode goes on past its time_limit of {self._step}")
        if self._env.turn_based:
            self._flag(going_on & (actors == 0), "The game is turn-based, but nobody is acting")
            self._flag(going_on & (actors > 1), "The game is turn-based, but several agents act")

    def _in_space(
        self, what: str, space: Space, value: PyTree, counts: np.ndarray | np.bool_ | bool = True
    ) -> None:
        for path, leaf in space_leaves(space):
            values = functools.reduce(operator.getitem, path, value)
            label = what + "".join(f"[{key!r}]" for key in path)
            if values.dtype.kind == "f":
                self._flag(np.isnan(values), f"{label} is NaN")
                self._flag(np.isinf(values), f"{label} is infinite")
            low, high = bounds(leaf)
            outside = ((values < low) | (values > high)) & np.isfinite(values)
            if len(places := np.argwhere((outside.T & self.running & counts).T)):
                at = tuple(places[0])
                entry = f"entry {[int(index) for index in at[1:]]}" if len(at) > 1 else "it"
                detail = f": {entry} is {values[at]!s}, not in [{low[at[1:]]!s}, {high[at[1:]]!s}]"
                self._add(f"{label} is outside its space", at[0], detail)

    def _flag(self, faulty: np.ndarray, problem: str) -> None:
        episodes = faulty.any(axis=tuple(range(1, faulty.ndim))) & self.running
        if episodes.any():
            self._add(problem, episodes.argmax())

    def _add(self, problem: str, episode: int | np.integer, detail: str = "") -> None:
        moment = f"step {self._step}" if self._step else self._start
        self._report(f"{problem}{detail} (episode {episode}, {moment}).", problem)


def _declaration_problems(env: Env) -> Iterator[str]:
    agents = getattr(env, "agents", None)
    named = isinstance(agents, tuple | list) and all(isinstance(agent, str) for agent in agents)
    if not agents or not named or len(set(agents)) < len(agents):
        yield f"agents must be a tuple of distinct names, not {agents!r}."
        return
    if sorted(agent for team in env.teams.values() for agent in team) != sorted(agents):
        yield f"teams must hold each of {agents} exactly once, not {dict(env.teams)}."
    limit = env.time_limit
    if limit is not None and not (isinstance(limit, Integral) and limit > 0):
        yield f"time_limit must be None or a whole number of at least 1, not {limit!r}."
    for method in ("observation_space", "action_space", "reward_space"):
        for agent in agents:
            yield from _space_problems(f"{method}({agent!r})", getattr(env, method)(agent))
    if env.state_space is not None:
        yield from _space_problems("state_space", env.state_space)


def _space_problems(what: str, space: object) -> Iterator[str]:
    if not isinstance(space, Space):
        yield f"{what} must be a Gymnasium space, not {space!r}."
        return
    try:
        space_leaves(space)
    except ValueError as error:
        yield f"{what}: {error}"


def _timestep_problems(env: Env, timestep: TimeStep) -> Iterator[str]:
    """For one sub-environment's timestep, while it is traced."""
    agents = list(env.agents)
    if not isinstance(timestep.observation, Mapping) or set(timestep.observation) != set(agents):
        yield f"observation must be a dict with an entry for each of {agents}, and no other."
    else:
        for agent in agents:
            space, value = env.observation_space(agent), timestep.observation[agent]
            yield from _value_problems(f"{agent}'s observation", space, value)
    one_each = (len(agents),)
    shapes: dict[str, Any] = dict.fromkeys(("terminated", "truncated", "acting"), one_each)
    shapes["reward"] = one_each + (env.reward_space(agents[0]).shape or ())
    for field, expected in shapes.items():
        if (shape := getattr(timestep, field).shape) != expected:
            yield f"{field} has the shape {shape}, but needs {expected}: a row for each agent."
    rows = {"raw_reward": timestep.raw_reward, **_by_path("agent_info", timestep.agent_info)}
    for what, leaf in rows.items():
        if jnp.shape(leaf)[:1] != one_each:
            yield f"{what} has the shape {jnp.shape(leaf)}, but needs a row for each agent."
    for agent, mask in timestep.action_mask.items():
        if agent not in agents:
            yield f"action_mask has an entry for {agent!r}, which is not one of {agents}."
            continue
        try:
            flat_mask(env.action_space(agent), mask)
        except IncompatibleError as error:
            yield f"{agent}'s mask: {error}"


def _value_problems(what: str, space: Space, value: PyTree) -> Iterator[str]:
    """Where a value's tree, shapes or dtypes are not those of its space."""
    if isinstance(space, Dict):
        if not isinstance(value, Mapping) or set(value) != set(space.spaces):
            yield f"{what} must be a dict with the keys of its space, {list(space.spaces)}."
            return
        for key, part in space.spaces.items():
            yield from _value_problems(f"{what}[{key!r}]", part, value[key])
    elif isinstance(space, Tuple):
        if not isinstance(value, tuple) or len(value) != len(space):
            yield f"{what} must be a tuple of {len(space)} parts, as its space is."
            return
        for index, part in enumerate(space):
            yield from _value_problems(f"{what}[{index}]", part, value[index])
    elif not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        yield f"{what} must be an array in {space}, not a {type(value).__name__}."
    elif jnp.shape(value) != space.shape:
        yield f"{what} has the shape {jnp.shape(value)}, but its space declares {space.shape}."
    else:
        dtype = jnp.result_type(value)
        if dtype != device_dtype(space) if isinstance(space, Box) else dtype.kind not in "iub":
            yield f"{what} has the dtype {dtype}, but its space declares {space.dtype}."


def _differences(first: dict[str, PyTree], later: dict[str, PyTree], method: str) -> Iterator[str]:
    """Where the trees of types from `method` are not those from `reset`."""
    before, after = (
        {path: kind for name, tree in trees.items() for path, kind in _by_path(name, tree).items()}
        for trees in (first, later)
    )
    for path in before | after:
        was, now = before.get(path, "missing"), after.get(path, "missing")
        if was != now:
            advice = " Give Python numbers a dtype, as in jnp.float32(0)." * ("weak" in was + now)
            yield f"{path} differs: {was} from reset, but {now} from {method}.{advice}"
    for name in first if before == after else ():
        trees: list[object] = [jax.tree.structure(one[name]) for one in (first, later)]
        if trees[0] != trees[1]:
            yield f"The {name}'s tree differs: {trees[0]} from reset, but {trees[1]} from {method}."


def _by_path(root: str, tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {root + jax.tree_util.keystr(path): leaf for path, leaf in leaves}


def _type_name(leaf: jax.Array) -> str:
    kind = jax.typeof(leaf)
    return f"{'weakly typed ' * kind.weak_type}{kind.dtype}{list(kind.shape)}"


def _held_values(env: Env, state: State) -> dict[str, object]:
    """A stack's attributes and a state's leaves, to tell later whether a call has replaced any."""
    held = _by_path("its argument state", state)
    for layer in layers(env):
        for name, value in vars(layer).items():
            cached = isinstance(getattr(type(layer), name, None), functools.cached_property)
            if name != "_static" and not cached:
                held[f"self.{name} of {type(layer).__name__}"] = value
    return held


def _fingerprint(part: object) -> Iterator[object]:
    """The operations and the constants of a trace."""
    if isinstance(part, ClosedJaxpr | Jaxpr):  # one class since JAX 0.11
        yield from (_on_host(constant).tobytes() for constant in getattr(part, "consts", ()))
        jaxpr = part.jaxpr if isinstance(part, ClosedJaxpr) else part
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            yield from _fingerprint([*equation.invars, *equation.params.values()])
        yield from _fingerprint(list(jaxpr.outvars))
    elif isinstance(part, Literal):
        yield _on_host(part.val).tobytes()
    elif isinstance(part, tuple | list):
        for item in part:
            yield from _fingerprint(item)
    elif isinstance(part, int):
        yield part


def _same_values(first: PyTree, second: PyTree) -> bool:
    """Whether two results agree, but for the order in which a device may sum floats."""

    def agree(left: np.ndarray, right: np.ndarray) -> bool:
        if left.dtype.kind == "f":
            return np.allclose(left, right, rtol=1e-4, atol=1e-6, equal_nan=True)
        return left.tobytes() == right.tobytes()

    leaves = (map(_on_host, jax.tree.leaves(tree)) for tree in (first, second))
    return all(map(agree, *leaves))


def _on_host(value: ArrayLike) -> np.ndarray:
    if is_key(value):
        value = jax.random.key_data(value)
    return np.asarray(value)
