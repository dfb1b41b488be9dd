"""XLand-MiniGrid: MiniGrid's tasks, and rooms whose rules and goal come from a ruleset."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import xminigrid
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete
from jax import Array
from xminigrid.benchmarks import Benchmark
from xminigrid.core.constants import NUM_COLORS, NUM_LAYERS, NUM_TILES
from xminigrid.environment import Environment, EnvParams
from xminigrid.envs.xland import XLandEnvParams
from xminigrid.types import RuleSet, TimeStep
from xminigrid.wrappers import DmEnvAutoResetWrapper, GymAutoResetWrapper

from zoo_bridge.core import Env, PyTree, State
from zoo_bridge.core.errors import InvalidArgumentError
from zoo_bridge.suites._foreign import limits
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import (
    check_options,
    driver_error,
    is_plain,
    is_stock,
    stack_of,
    with_fields,
    with_limit,
)
from zoo_bridge.suites._foreign.values import as_member, box, fields_of

_RESETS = GymAutoResetWrapper, DmEnvAutoResetWrapper


def env_ids() -> list[str]:
    """The suite's ids, those added with `xminigrid.register` included."""
    return list(xminigrid.registered_environments())


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The task `name`. Options: the fields of its params, among them XLand's `ruleset`."""
    upstream, params = xminigrid.make(name)
    check_options(f"xminigrid/{name}", options, {*(fields_of(params) or ())} - {"render_mode"})
    return XMiniGridEnv(upstream, with_fields(params, with_limit(options, "max_steps", max_cycles)))


def wrap(upstream: object) -> Env | None:
    """The `Env` for the pair `(env, params)` of `xminigrid.make`, or for a subclass of your own."""
    if isinstance(upstream, Environment):
        if is_stock("xminigrid", stack_of(upstream)[-1]):
            raise InvalidArgumentError(
                "An XLand-MiniGrid environment keeps its size and its ruleset in its params. Pass "
                "both, as in zb.wrap((env, params))."
            )
        upstream = upstream, upstream.default_params()
    match upstream:
        case (Environment() as game, EnvParams() as params):
            return XMiniGridEnv(game, params)
    return None


class XMiniGridEnv(ForeignEnv):
    """`params.ruleset` is a `RuleSet`, or a `Benchmark` from which each episode draws one."""

    data_fields = ("params",)
    _raw_keys = True

    def __init__(self, upstream: Any, params: EnvParams) -> None:
        self.upstream, self.params = upstream, jax.tree.map(jnp.asarray, _checked(params))
        self._episodic = upstream._env if is_plain(upstream, *_RESETS) else upstream
        self.name = f"xminigrid/{type(stack_of(upstream)[-1]).__name__}"
        for layer in stack_of(self._episodic):
            if isinstance(layer, _RESETS):
                raise driver_error(layer)
        self.time_limit = limits.time_limit(params.max_steps)
        one_task = self._one_task(self._any_key())[0]
        observations = _observations(upstream.observation_shape(one_task))
        self._declare(observations, Discrete(upstream.num_actions(one_task)))

    def with_params(self, params: PyTree) -> Self:
        """This room with another ruleset, or other params, from the next episode on."""
        if isinstance(params, RuleSet | Benchmark) and hasattr(self.params, "ruleset"):
            params = self.params.replace(ruleset=params)
        if _shapes(_checked(params)) != _shapes(self.params):
            raise InvalidArgumentError(
                f"{self.name} runs with {_shapes(self.params)}, and only the numbers in those "
                "arrays can change. Pad the ruleset to these shapes, or make a new game."
            )
        given = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), params, self.params)
        return self.replace(params=given)

    def _draw(self, state: State) -> np.ndarray:
        params = self.params.replace(render_mode="rgb_array")
        return np.array(self._episodic.render(params, jax.tree.map(jnp.asarray, state)))

    def _reset(self, key: Array) -> Outcome:
        return _outcome(self._episodic.reset(*self._one_task(key)))

    def _step(self, state: State, action: Array, key: Array) -> Outcome:
        # The running episode's rules are in its state, so any ruleset will do here.
        return _outcome(self._episodic.step(self._one_task(key)[0], state, action))

    def _one_task(self, key: Array) -> tuple[EnvParams, Array]:
        """The params of one task, and the key that is left for its reset."""
        if not isinstance(benchmark := getattr(self.params, "ruleset", None), Benchmark):
            return self.params, key
        task_key, key = jax.random.split(key)
        return self.params.replace(ruleset=benchmark.sample_ruleset(task_key)), key


def _checked(params: EnvParams) -> EnvParams:
    if not isinstance(params, XLandEnvParams):
        return params
    if not isinstance(params.ruleset, RuleSet | Benchmark):
        raise InvalidArgumentError(
            f"ruleset takes a RuleSet or a Benchmark of xminigrid, not {params.ruleset!r}. For a "
            "published one, pass xminigrid.load_benchmark(name)."
        )
    if params.ruleset is XLandEnvParams().ruleset:
        raise InvalidArgumentError(
            "An XLand room without a ruleset has no goal, and never gives a reward. Pass ruleset=, "
            "a RuleSet or a Benchmark such as xminigrid.load_benchmark('trivial-1m')."
        )
    return params


def _shapes(params: PyTree) -> PyTree:
    return jax.tree.map(jnp.shape, params)


def _observations(shape: Any) -> Space:
    """The suite declares shapes alone. Those of a grid of tiles and colours have known bounds."""
    if isinstance(shape, dict):
        return Dict({name: _observations(part) for name, part in shape.items()})
    if np.ndim(shape) and len(shape) == 3 and shape[-1] == NUM_LAYERS:
        return box(0, [NUM_TILES - 1, NUM_COLORS - 1], shape, np.uint8)
    return box(-np.inf, np.inf, (), np.float32)


def _outcome(timestep: TimeStep) -> Outcome:
    observation, last = as_member(None, timestep.observation), timestep.last()
    return Outcome(observation, timestep, timestep.reward, last & (timestep.discount == 0), last)
