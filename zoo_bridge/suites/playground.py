"""MuJoCo Playground. Its ids are those of the DeepMind Control Suite, which need no download."""

from typing import Any

import numpy as np

from zoo_bridge.core import Env, State
from zoo_bridge.core.errors import UnsupportedError
from zoo_bridge.suites._foreign.drawing import draw_robot
from zoo_bridge.suites._foreign.upstream import check_options, is_plain, silenced, stack_of

with silenced():
    import mujoco
    from brax.envs import Wrapper
    from brax.envs.wrappers.training import EpisodeWrapper
    from mujoco_playground import MjxEnv, dm_control_suite, wrapper

from zoo_bridge.suites.brax import BraxEnv, episode_options

# The Reacher tasks compare MuJoCo's version as text, so from 3.10 on they call this removed name.
if not hasattr(mujoco.MjSpec, "find_body"):
    mujoco.MjSpec.find_body = mujoco.MjSpec.body

# The fields of a config that only the Warp backend reads.
_WARP_ONLY = {"impl", "vision", "vision_config", "naconmax", "njmax"}


def env_ids() -> list[str]:
    """The control suite's ids."""
    return list(dm_control_suite.ALL_ENVS)


def make(name: str, max_cycles: int | None = None, **options: Any) -> Env:
    """The task `name`, on MJX's JAX backend. Options: the fields of its config."""
    game, config = f"playground/{name}", dm_control_suite.get_default_config(name)
    check_options(game, options, set(config) - _WARP_ONLY)
    changes = {**options, **episode_options(options, max_cycles, config.episode_length)}
    return PlaygroundEnv(dm_control_suite.load(name, config, {**changes, "impl": "jax"}))


def wrap(upstream: object) -> Env | None:
    """The `Env` for any `MjxEnv`, bare or in wrappers that keep its interface."""
    if isinstance(upstream, MjxEnv | Wrapper) and isinstance(stack_of(upstream, "env")[-1], MjxEnv):
        return PlaygroundEnv(upstream)
    return None


class PlaygroundEnv(BraxEnv):
    """A task states its episode's length in its config, and leaves it to the trainer's wrapper."""

    _suite = "playground"
    _resets = (*BraxEnv._resets, wrapper.BraxAutoResetWrapper)
    _batches = (*BraxEnv._batches, wrapper.BraxDomainRandomizationVmapWrapper)

    def __init__(self, upstream: Any) -> None:
        *wrappers, task = stack_of(upstream, "env")
        if task.mjx_model.impl.value != "jax":
            raise UnsupportedError(
                f"{type(task).__name__} runs on MJX's Warp backend, whose sub-environments share "
                "buffers and cannot be reset one by one. Load it with "
                'config_overrides={"impl": "jax"}.'
            )
        episodic, config = upstream, task._config
        if "episode_length" in config and not any(isinstance(w, EpisodeWrapper) for w in wrappers):
            episodic = upstream.env if is_plain(upstream, *self._resets) else upstream
            episodic = EpisodeWrapper(
                episodic, config.episode_length, config.get("action_repeat", 1)
            )
        super().__init__(episodic)
        self.upstream, self._drawable = upstream, True

    def _draw(self, state: State) -> np.ndarray:
        return draw_robot(self._robot.mj_model, state.data.qpos, state.data.mocap_pos)
