"""Gymnasium's API for one agent."""

import dataclasses
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from zoo_bridge.adapters import attributes, sb3_boards, sb3_guards
from zoo_bridge.adapters.arrays import as_list
from zoo_bridge.adapters.base import all_or_nothing
from zoo_bridge.adapters.single import SingleCopyAdapter
from zoo_bridge.core import Env
from zoo_bridge.core.errors import IncompatibleError
from zoo_bridge.core.masks import blanket_mask


class GymnasiumAdapter(SingleCopyAdapter, gymnasium.Env):
    """A one-agent game as a `gymnasium.Env`; see `zb.to_gymnasium`."""

    def __init__(self, env: Env, render_mode: str | None = None, strict: bool = False) -> None:
        if len(env.agents) != 1:
            raise IncompatibleError(
                f"A gymnasium.Env has one agent, but {env.name} has {list(env.agents)}. Use "
                "to_parallel or to_vector, let OpponentWrapper play the others, or make them one "
                "with wrappers.Centralize."
            )
        super().__init__(env, render_mode, strict)
        (self._agent,) = env.agents
        self.observation_space = self._observation_spaces[self._agent]
        self.action_space = self._action_spaces[self._agent]
        sb3_boards.support(self.observation_space)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        sb3_boards.support(self.observation_space)  # this may be another process

    @all_or_nothing
    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._check_options(options)
        if frames := sb3_guards.sb3_frames():
            self._keeps_statistics = True
            sb3_guards.check_reset(self, frames)
        output = self._start(seed)
        gymnasium.Env.reset(self, seed=None if seed is None else int(seed))
        return self._observation(output, self._agent), self._info(output, self._agent)

    @all_or_nothing
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._require_episode()
        output = self._play({agent: self._checked(agent, action) for agent in self._acting})
        return (
            self._observation(output, self._agent),
            as_list(output.feedback.reward)[0],
            output.feedback.terminated.item(),
            output.feedback.truncated.item(),
            self._info(output, self._agent),
        )

    def action_masks(self) -> np.ndarray:
        """The legal actions now, as MaskablePPO asks for them."""
        observed = self._runner.latest("action_masks").observed
        if self._agent in observed.mask:
            return observed.mask[self._agent].copy()
        return blanket_mask(self.action_space, observed.active)[0]

    @property
    def compute_reward(self) -> Callable[..., np.ndarray]:
        """The game's own, for hindsight replay. Only a goal-conditioned game has this attribute."""
        if not attributes.has_goals(self.game):  # SB3's checker would take it for one
            raise AttributeError(f"{self.game.name} has no goals, and so no compute_reward.")
        return attributes.of_game(self.game, "compute_reward")

    @property
    def spec(self) -> EnvSpec | None:
        """What `gymnasium.make` has set, with the game's time limit, which wrappers read there."""
        spec = vars(self).get("spec")
        if spec is None or spec.max_episode_steps is not None:
            return spec
        return dataclasses.replace(spec, max_episode_steps=self.game.time_limit)

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        vars(self)["spec"] = spec
