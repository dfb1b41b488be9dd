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

from zoo_bridge.core import Env
from zoo_bridge.core.env import State
from zoo_bridge.core.errors import IncompatibleError, InvalidArgumentError
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import (
    ForeignEnv,
    Transition,
    as_member,
    box,
    building,
    check_options,
    fields_of,
    in_working_precision,
    is_plain,
    is_stock,
    layers,
    limits,
    with_fields,
    with_limit,
)

__all__ = ["env_ids", "make", "wrap"]

_RESETS = GymAutoResetWrapper, DmEnvAutoResetWrapper


def env_ids() -> list[str]:
    """The suite's ids, those added with `xminigrid.register` included."""
    return list(xminigrid.registered_environments())


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The task `name`. Options: the fields of its params, among them XLand's `ruleset`."""
    game, (upstream, params) = f"xminigrid/{name}", xminigrid.make(name)
    check_options(game, options, {*(fields_of(params) or ())} - {"render_mode"})
    changes = with_limit(options, "max_steps", max_cycles)
    with building(game, options):
        return in_working_precision(lambda: XMiniGridEnv(upstream, with_fields(params, changes)))


def wrap(upstream: object) -> Env | None:
    """The `Env` for the pair `(env, params)` of `xminigrid.make`, or for a subclass of your own."""
    if isinstance(upstream, Environment):
        if is_stock("xminigrid", layers(upstream)[-1]):
            raise InvalidArgumentError(
                "An XLand-MiniGrid environment keeps its size and its ruleset in its params. Pass "
                "both, as in zb.wrap((env, params))."
            )
        upstream = upstream, upstream.default_params()
    match upstream:
        case (Environment() as game, EnvParams() as params):
            return in_working_precision(lambda: XMiniGridEnv(game, params))
    return None


class XMiniGridEnv(ForeignEnv):
    """`params.ruleset` is a `RuleSet`, or a `Benchmark` from which each episode draws one."""

    data_fields = ("params",)
    _raw_keys = True

    def __init__(self, upstream: Environment, params: EnvParams) -> None:
        self.upstream, self.params = upstream, jax.tree.map(jnp.asarray, _checked(params))
        self._episodic = upstream._env if is_plain(upstream, *_RESETS) else upstream
        self.name = f"xminigrid/{type(layers(upstream)[-1]).__name__}"
        for layer in layers(self._episodic):
            if isinstance(layer, _RESETS):
                raise IncompatibleError(
                    f"{type(layer).__name__} resets {self.name}, which the adapters do themselves. "
                    "Pass the environment without it."
                )
        self.time_limit = limits.time_limit(params.max_steps)
        one_task = self._drawn(self._any_key())[0]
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

    def render(self, state: State) -> np.ndarray:
        params = self.params.replace(render_mode="rgb_array")
        return np.array(self._episodic.render(params, jax.tree.map(jnp.asarray, state)))

    def _reset(self, key: Array) -> Transition:
        return _transition(self._episodic.reset(*self._drawn(key)))

    def _step(self, state: State, action: Array, key: Array) -> Transition:
        # The running episode's rules are in its state, so any ruleset will do here.
        return _transition(self._episodic.step(self._drawn(key)[0], state, action))

    def _drawn(self, key: Array) -> tuple[EnvParams, Array]:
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


def _transition(timestep: TimeStep) -> Transition:
    observation, last = as_member(None, timestep.observation), timestep.last()
    return Transition(observation, timestep, timestep.reward, last & (timestep.discount == 0), last)
