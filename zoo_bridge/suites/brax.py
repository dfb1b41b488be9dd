"""Brax's single-agent robots. MuJoCo Playground's have the same interface, and share the class."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from zoo_bridge.core import Env, State
from zoo_bridge.core.errors import whole_number
from zoo_bridge.suites._foreign.drawing import draw_robot
from zoo_bridge.suites._foreign.env import ForeignEnv, Outcome
from zoo_bridge.suites._foreign.upstream import (
    construct,
    driver_error,
    is_plain,
    silenced,
    stack_of,
    with_limit,
)
from zoo_bridge.suites._foreign.values import as_info, as_member, box

with silenced():  # MJX reports that Warp is missing
    from brax import envs, fluid
    from brax.envs.inverted_pendulum import InvertedPendulum
    from brax.envs.wrappers import training


_DEFAULT_LENGTH = 1000  # that of `brax.envs.create`
_LONGEST = 2**24  # Brax counts steps in a float32
_BOOKKEEPING = ("steps", "truncation", "time_out", "episode_done", "episode_metrics", "rng")


@contextlib.contextmanager
def working_fluid() -> Iterator[None]:
    """A block in which water can be traced. Brax gives `clip` a keyword that JAX has removed."""

    def clip(x: Array, *bounds: Any, a_min: float | None = None, **named: Any) -> Array:
        return jnp.clip(x, *bounds, **named) if a_min is None else jnp.maximum(x, a_min)

    before, fluid.jp = fluid.jp, SimpleNamespace(**{**vars(jnp), "clip": clip})
    try:
        yield
    finally:
        fluid.jp = before


def env_ids() -> list[str]:
    """Brax's ids, those added with `register_environment` included."""
    return list(envs._envs)


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The robot `name`. Options: its constructor's arguments, `episode_length`, `action_repeat`."""
    episodes = episode_options(options, max_cycles, _DEFAULT_LENGTH)
    own = {key: value for key, value in options.items() if key not in episodes}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, pi")  # its advice to move to MJX
        robot = construct(f"brax/{name}", envs._envs[name], own, also=episodes)
    return BraxEnv(training.EpisodeWrapper(robot, **episodes))


def wrap(upstream: object) -> Env | None:
    """The `Env` for a Brax environment, bare or in wrappers that keep its interface."""
    return BraxEnv(upstream) if isinstance(upstream, envs.Env) else None


def episode_options(
    options: Mapping[str, Any], max_cycles: int | None, default_length: int
) -> dict[str, int]:
    """The arguments of `EpisodeWrapper`, whose length counts each repeat of an action."""
    repeat = whole_number("action_repeat", options.get("action_repeat", 1), maximum=_LONGEST)
    limited = with_limit(options, "episode_length", max_cycles and max_cycles * repeat)
    length = limited.get("episode_length", default_length)
    return {
        "episode_length": whole_number("The episode's length", length, maximum=_LONGEST),
        "action_repeat": repeat,
    }


class BraxEnv(ForeignEnv):
    """Actions lie in [-1, 1]. A robot whose motors have another range scales them itself."""

    _raw_keys = True
    _suite = "brax"
    _resets: tuple[type[envs.Wrapper], ...] = (training.AutoResetWrapper,)
    _batches: tuple[type, ...] = (training.VmapWrapper, training.DomainRandomizationVmapWrapper)

    def __init__(self, upstream: Any) -> None:
        self.upstream = upstream
        # `envs.create` adds that wrapper by default. It would replace the last observation.
        self._episodic = upstream.env if is_plain(upstream, *self._resets) else upstream
        *wrappers, self._robot = stack_of(self._episodic, "env")
        self.name = f"{self._suite}/{type(self._robot).__name__}"
        repeat = 1
        for wrapper in reversed(wrappers):
            if isinstance(wrapper, self._resets + self._batches):
                raise driver_error(wrapper)
            if isinstance(wrapper, training.EpisodeWrapper):
                repeat *= wrapper.action_repeat
                self.time_limit = math.ceil(wrapper.episode_length / wrapper.action_repeat)
        if hasattr(self._robot, "dt"):
            self.render_fps = max(1, round(1 / (float(self._robot.dt) * repeat)))
        system = getattr(self._robot, "sys", None)
        self._drawable = getattr(system, "mj_model", None) is not None
        self._swims = bool(getattr(system, "enable_fluid", False))
        self._declare(None, box(-1, 1, (upstream.action_size,), np.float32))

    def _draw(self, state: State) -> np.ndarray:
        return draw_robot(self._robot.sys.mj_model, state.pipeline_state.q)

    def _reset(self, key: Array) -> Outcome:
        with working_fluid() if self._swims else contextlib.nullcontext():
            return self._outcome(self._episodic.reset(key))

    def _step(self, state: State, action: Array, key: Array) -> Outcome:
        with working_fluid() if self._swims else contextlib.nullcontext():
            return self._outcome(self._episodic.step(state, action))

    def _outcome(self, state: State) -> Outcome:
        done, cut = state.done > 0, state.info.get("truncation", 0) > 0
        # A robot marks a limit of its own as `time_out`. The pendulum marks its fall so too.
        if not isinstance(self._robot, InvertedPendulum):
            cut |= state.info.get("time_out", 0) > 0
        info = {name: value for name, value in state.info.items() if name not in _BOOKKEEPING}
        observation, info = as_member(None, state.obs), as_info({**state.metrics, **info})
        return Outcome(observation, state, state.reward, done & (cut == 0), done, info)
