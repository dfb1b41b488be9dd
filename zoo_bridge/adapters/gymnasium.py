"""Gymnasium's API for one agent, and its vector API."""

import dataclasses
import functools
from collections.abc import Callable
from numbers import Real
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from zoo_bridge.adapters import sb3_boards, sb3_guards
from zoo_bridge.adapters.arrays import rows, spread, with_presence
from zoo_bridge.adapters.base import Adapter, all_or_nothing, cannot_set, game_attribute, has_goals
from zoo_bridge.adapters.single import SingleCopyAdapter
from zoo_bridge.adapters.vectorized import SlotAdapter
from zoo_bridge.core import Env, PyTree
from zoo_bridge.core.errors import IncompatibleError, whole_number
from zoo_bridge.core.masks import blanket_mask
from zoo_bridge.core.seeds import Seeds
from zoo_bridge.runner.views import ObservationBatch


class GymnasiumAdapter(SingleCopyAdapter, gymnasium.Env):
    """A one-agent game as a `gymnasium.Env`; see `zb.to_gymnasium`."""

    def __init__(self, env: Env, render_mode: str | None, strict: bool) -> None:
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
        observed, agent = self._start(seed)[0], self._agent
        gymnasium.Env.reset(self, seed=None if seed is None else int(seed))
        return self._typed[agent](observed.observation[agent]), self._info(observed, agent)

    @all_or_nothing
    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._require_episode()
        agent = self._agent
        observed, (reward,), (terminated,), (truncated,) = self._play(
            self._checked({agent: action}, self._acting)
        )
        observation = self._typed[agent](observed.observation[agent])
        return observation, reward, terminated, truncated, self._info(observed, agent)

    def action_masks(self) -> np.ndarray:
        """The legal actions now, as MaskablePPO asks for them."""
        observed = self._runner.latest("action_masks").observed
        if self._agent in observed.mask:
            return observed.mask[self._agent].copy()
        return blanket_mask(self.action_space, observed.active)[0]

    @property
    def compute_reward(self) -> Callable[..., np.ndarray]:
        """The game's own, for hindsight replay. Only a goal-conditioned game has this attribute."""
        if not has_goals(self.game):  # SB3's checker would take it for one
            raise AttributeError(f"{self.game.name} has no goals, and so no compute_reward.")
        return game_attribute(self.game, "compute_reward")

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


class VectorAdapter(SlotAdapter, VectorEnv):
    """A game as a `gymnasium.vector.VectorEnv`; see `zb.to_vector`."""

    close = VectorEnv.close  # which calls `close_extras`

    def _declare_spaces(self, env: Env) -> None:
        super()._declare_spaces(env)
        self.single_observation_space, self.single_action_space = self._slot_spaces
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    @all_or_nothing
    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[PyTree, dict[str, Any]]:
        arrays, chosen = self._arrays, self._chosen_copies(options)
        observed = arrays.handed(self._runner.reset(seed, chosen).observed)
        present = self._every_slot
        if chosen is not None:
            present = arrays.from_host(chosen.repeat(len(self.agents)), self.devices)
        if isinstance(seed, Real):
            VectorEnv.reset(self, seed=whole_number("seed", seed, minimum=0))
        self._show()
        infos = with_presence(self._infos(observed), present, arrays.own)
        return self._typed(observed.observation), infos

    @all_or_nothing
    def step(self, actions: PyTree) -> tuple[PyTree, Any, Any, Any, dict[str, Any]]:
        output, last = self._play(actions)
        observed, feedback, final = self._arrays.handed(output)
        infos = with_presence(self._infos(observed), self._every_slot, self._arrays.own)
        if last is not None:
            infos.update(self._ending_infos(last, final, feedback.ended))
        observation = self._typed(observed.observation)
        return observation, feedback.reward, feedback.terminated, feedback.truncated, infos

    def render(self) -> tuple[np.ndarray, ...] | None:
        """A frame for each slot. The window of `"human"` shows the first copy."""
        self._show()
        return tuple(self._slot_frames()) if self.render_mode == "rgb_array" else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """For each slot, an attribute of this adapter or the game, or a method's result."""
        if name == "render":
            return self.render() or (None,) * self.num_envs
        if not callable(value := self.get_wrapper_attr(name)):
            return (value,) * self.num_envs
        return tuple(self._called(name, range(self.num_envs), args, kwargs))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        raise cannot_set(name)

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_runner"):  # VectorEnv closes even what failed to construct
            Adapter.close(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_every_slot"}

    @functools.cached_property
    def _every_slot(self) -> Any:
        return self._arrays.from_host(np.ones(self.num_envs, bool), self.devices)

    def _infos(self, observed: ObservationBatch) -> dict[str, Any]:
        infos = self._info_columns(observed)
        if observed.mask is not None:
            infos["action_mask"] = self._arrays.as_mask(observed.mask)
        return infos

    def _ending_infos(
        self, last: dict[str, Any], final: ObservationBatch | None, ended: Any
    ) -> dict[str, Any]:
        """What the slots that have `ended` add to the infos, from their `last` ones."""
        arrays, endings = self._arrays, {}
        if last or not arrays.on_device:
            slots = np.flatnonzero(arrays.to_host(ended))
            endings = spread(self._final_infos(last, slots), slots, self.num_envs)
        if final is None:
            return with_presence(endings, ended, arrays.own)
        final_obs = self._typed(final.observation)
        if not arrays.on_device:  # Gymnasium's form: an object for each finished slot
            finished = np.fromiter(rows(final_obs, slots), object, len(slots))
            final_obs = np.full(self.num_envs, None, object)
            final_obs[slots] = finished
        marked = with_presence({"final_info": self._infos(final) | endings}, ended, arrays.own)
        return {"final_obs": final_obs, "_final_obs": arrays.own(ended), **marked}
