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

from zoo_bridge.core import Env
from zoo_bridge.core.env import State
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.suites._foreign import (
    ForeignEnv,
    Transition,
    as_info,
    as_member,
    box,
    building,
    check_options,
    draw_robot,
    in_working_precision,
    is_plain,
    keyword_names,
    layers,
    silenced,
    with_counts,
    with_limit,
)

with silenced():  # MJX reports that Warp is missing
    from brax import envs, fluid
    from brax.envs.inverted_pendulum import InvertedPendulum
    from brax.envs.wrappers import training

__all__ = ["env_ids", "make", "wrap"]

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
    game, robot = f"brax/{name}", envs._envs[name]
    check_options(game, options, [*keyword_names(robot), "episode_length", "action_repeat"])
    episodes = episode_options(options, max_cycles, _DEFAULT_LENGTH)
    own = with_counts({key: options[key] for key in options if key not in episodes}, robot)

    def build() -> Env:
        return BraxEnv(training.EpisodeWrapper(robot(**own), **episodes))

    with building(game, options), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, pi")  # its advice to move to MJX
        return in_working_precision(build)


def wrap(upstream: object) -> Env | None:
    """The `Env` for a Brax environment, bare or in wrappers that keep its interface."""
    if isinstance(upstream, envs.Env):
        return in_working_precision(lambda: BraxEnv(upstream))
    return None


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
        *wrappers, self._robot = layers(self._episodic, "env")
        self.name = f"{self._suite}/{type(self._robot).__name__}"
        repeat = 1
        for wrapper in reversed(wrappers):
            if isinstance(wrapper, self._resets + self._batches):
                raise IncompatibleError(
                    f"{type(wrapper).__name__} batches or resets {self.name}, which the adapters "
                    "do themselves. Pass the environment without it."
                )
            if isinstance(wrapper, training.EpisodeWrapper):
                repeat *= wrapper.action_repeat
                self.time_limit = math.ceil(wrapper.episode_length / wrapper.action_repeat)
        if hasattr(self._robot, "dt"):
            self.render_fps = max(1, round(1 / (float(self._robot.dt) * repeat)))
        self._declare(None, box(-1, 1, (upstream.action_size,), np.float32))

    @property
    def can_render(self) -> bool:
        return getattr(getattr(self._robot, "sys", None), "mj_model", None) is not None

    def render(self, state: State) -> np.ndarray:
        if not self.can_render:
            return super().render(state)
        return draw_robot(self._robot.sys.mj_model, state.pipeline_state.q)

    def _reset(self, key: Array) -> Transition:
        with working_fluid():
            return self._transition(self._episodic.reset(key))

    def _step(self, state: State, action: Array, key: Array) -> Transition:
        with working_fluid():
            return self._transition(self._episodic.step(state, action))

    def _transition(self, state: State) -> Transition:
        done, cut = state.done > 0, state.info.get("truncation", 0) > 0
        # A robot marks a limit of its own as `time_out`. The pendulum marks its fall so too.
        if not isinstance(self._robot, InvertedPendulum):
            cut |= state.info.get("time_out", 0) > 0
        info = {name: value for name, value in state.info.items() if name not in _BOOKKEEPING}
        observation, info = as_member(None, state.obs), as_info({**state.metrics, **info})
        return Transition(observation, state, state.reward, done & (cut == 0), done, info)
