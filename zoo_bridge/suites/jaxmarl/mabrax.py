"""MABrax: a Brax robot whose joints are shared out among agents."""

import copy
import math
from typing import Any, ClassVar, Self

import numpy as np
from jax import Array
from jaxmarl import environments

from zoo_bridge.core.env import Actions, State
from zoo_bridge.core.errors import IncompatibleError, import_extra, whole_number
from zoo_bridge.core.node import PyTree
from zoo_bridge.suites._foreign import draw_robot, is_plain, keyword_names
from zoo_bridge.suites.jaxmarl.base import Family, Infos, Played
from zoo_bridge.suites.jaxmarl.options import check_choice, construct, translate


class MaBrax(Family):
    """Brax is optional, so this file imports it only where a robot is at hand."""

    games: ClassVar = {
        "ant_4x2": "Ant",
        "halfcheetah_6x1": "HalfCheetah",
        "hopper_3x1": "Hopper",
        "humanoid_9|8": "Humanoid",
        "walker2d_2x3": "Walker2d",
    }
    upstream_types = (environments.mabrax.MABraxEnv,) if environments.MABRAX_AVAILABLE else ()

    def __init__(self, upstream: "environments.mabrax.MABraxEnv") -> None:
        from brax.envs.wrappers.training import AutoResetWrapper

        self._episodic = upstream
        if is_plain(upstream.env, AutoResetWrapper):  # it would replace the last observation
            self._episodic = copy.copy(upstream)
            self._episodic.env, self._episodic.auto_reset = upstream.env.env, False
        elif isinstance(upstream.env, AutoResetWrapper):
            raise IncompatibleError(
                f"{type(upstream.env).__name__} resets the robot, which the adapters do "
                "themselves. Build it with auto_reset=False."
            )
        super().__init__(upstream)
        self.render_fps = round(1 / (float(upstream.env.dt) * upstream.action_repeat))
        if upstream.episode_length is not None:
            self.time_limit = math.ceil(upstream.episode_length / upstream.action_repeat)

    @classmethod
    def make(cls, name: str, max_cycles: int | None, options: dict[str, Any]) -> Self:
        robots = import_extra("brax.envs", "mabrax", f"jaxmarl/{name}")
        mabrax = import_extra("jaxmarl.environments.mabrax", "mabrax", f"jaxmarl/{name}")
        repeat = whole_number("action_repeat", options.get("action_repeat", 1))
        if max_cycles is not None:
            translate(options, "max_cycles", {"episode_length": max_cycles * repeat})
        check_choice(options, "homogenisation_method", [None, "max", "concat"])
        check_choice(options, "auto_reset", [False])
        robot = robots._envs[name.partition("_")[0]]
        also = [*keyword_names(mabrax.MABraxEnv), *keyword_names(robot), "n_frames"]
        game, options = getattr(mabrax, cls.games[name]), options | {"auto_reset": False}
        return cls(construct(name, game, options, also=also, without=["env_name"]))

    def render(self, state: State) -> np.ndarray:
        return draw_robot(self.upstream.sys.mj_model, state.pipeline_state.q)

    def _reset_env(self, key: Array) -> tuple[PyTree, State]:
        return self._episodic.reset(key)

    def _step_env(self, key: Array, state: State, actions: Actions) -> Played:
        return Played(*self._episodic.step_env(key, state, actions))

    def _cut_off(self, played: Played) -> Array:
        return played.info.get("truncation", 0) > 0

    def _infos(self, played: Played) -> Infos:
        bookkeeping = ("steps", "truncation", "episode_done", "episode_metrics")
        info = {name: value for name, value in played.info.items() if name not in bookkeeping}
        return super()._infos(played._replace(info={**played.state.metrics, **info}))

    def _global_state(self, state: State) -> Array:
        return state.obs
