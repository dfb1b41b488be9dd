"""Playing random legal episodes, with one compile for each method that is checked."""

import contextlib
from collections.abc import Iterable

import jax
import numpy as np
from jax import Array

from zoo_bridge._compat import QUICK_COMPILE, known_options
from zoo_bridge.conformance.purity import MutationDetector, same_program, same_values
from zoo_bridge.conformance.report import CheckError, CheckReport, Findings, UnplayableError
from zoo_bridge.conformance.structure import (
    OutputSpec,
    declaration_problems,
    timestep_problems,
    value_problems,
)
from zoo_bridge.conformance.values import ValueChecker
from zoo_bridge.core import Env, TimeStep
from zoo_bridge.core.batching import over_copies
from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import InvalidArgumentError, whole_number
from zoo_bridge.core.masks import flat_mask, random_legal_action
from zoo_bridge.core.node import PyTree
from zoo_bridge.core.sessions import is_pure, session_of
from zoo_bridge.core.spaces import random_member
from zoo_bridge.core.wrapper import overrides

_CALLS_MADE_TWICE = 4
_PURE = "Take all randomness from key, and keep all that changes in the returned state."

Result = tuple[State, TimeStep, PyTree]  # the last is the global state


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
        self._findings = Findings()
        self._compiled: dict[str, jax.stages.Compiled] = {}
        self._calls: dict[str, int] = {}
        self._steps = self._finished = 0
        self._doing = "Reading the game's agents and spaces"
        self.error: Exception | None = None

    def run(self) -> CheckReport:
        env = self._env
        try:
            self._require(declaration_problems(env))
            with contextlib.closing(self._session), self._session.starting():
                last = self._play(env, "reset", None)
                if overrides(env, "restart"):
                    self._play(env, "restart", last)
        except UnplayableError:
            pass
        except Exception as error:  # the game's own code can raise anything
            self.error = error
            self._findings.add(_in_words(self._doing, error))
        problems = tuple(self._findings.problems.values())
        return CheckReport(env.name, problems, self._steps, self._finished)

    def _play(self, env: Env, start: str, before: Result | None) -> Result:
        checker = ValueChecker(env, self._episodes, start, self._findings)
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
        self._calls[method] = self._calls.get(method, 0) + 1
        again = is_pure(env) and self._calls[method] <= _CALLS_MADE_TWICE
        if again and not same_values(result, self._compiled[method](*arguments)):
            self._findings.add(f"{method} is impure: equal calls gave different results. {_PURE}")
        return result

    def _compile(self, method: str, arguments: tuple[PyTree, ...]) -> jax.stages.Compiled:
        def trace() -> jax.stages.Traced:
            # A new function each time, or JAX would hand back the first trace.
            def batch(env: Env, *copies: PyTree) -> Result:
                return over_copies(lambda *one: self._one_copy(env, method, *one))(*copies)

            return jax.jit(batch).trace(*arguments)

        first, second = trace(), trace()
        if not same_program(first.jaxpr, second.jaxpr):
            self._findings.add(
                f"{method} is impure: it uses a Python value that changes from call to call, "
                f"such as np.random or a counter, which jit would freeze. {_PURE}"
            )
        # A check runs few steps, so optimising the code would take longer than running it.
        return first.lower().compile(known_options(QUICK_COMPILE))

    def _one_copy(
        self, env: Env, method: str, state: State, masks: PyTree, seed: Array, running: Array
    ) -> Result:
        """One call of `method`, inspected while it is traced."""
        key, action_key = jax.random.split(jax.random.wrap_key_data(seed, impl="threefry2x32"))
        if method != "reset":
            state = env.active_where(state, running, anew=True)
        detector = MutationDetector(env, state)
        if method == "step":
            returned = env.step(state, _random_actions(env, masks, action_key), key)
        else:
            returned = env.reset(key) if method == "reset" else env.restart(state, key)
        for changed in detector.changes():
            self._findings.add(f"{method} is impure: it changes {changed}. {_PURE}")
        if not (isinstance(returned, tuple) and [*map(type, returned[1:])] == [TimeStep]):
            self._require([f"{method} must return (state, zb.TimeStep), in that order."])
        state, timestep = returned
        spec = OutputSpec(method, state, timestep)
        if method == "reset":
            self._reset_spec = spec
        problems = [*timestep_problems(env, timestep), *self._reset_spec.differences(spec)]
        whole = None
        if env.state_space is not None:
            self._doing = "global_state"
            whole = env.global_state(state)
            self._doing = method
            problems += value_problems("The global state", env.state_space, whole)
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
                self._findings.add(problem)
            raise UnplayableError


def _random_actions(env: Env, masks: dict[str, Array], key: Array) -> Actions:
    keys = dict(zip(env.agents, jax.random.split(key, len(env.agents)), strict=True))
    return {
        agent: random_legal_action(env.action_space(agent), masks[agent], keys[agent])
        if agent in masks
        else random_member(env.action_space(agent), keys[agent])
        for agent in env.agents
    }


def _in_words(doing: str, error: Exception) -> str:
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            f"{doing} cannot be compiled: it needs an array's value in Python, as if, int() and "
            f"NumPy do. Use jnp.where, jax.lax.cond and jax.numpy. ({cause})"
        )
    return f"{doing} raised {cause}"
