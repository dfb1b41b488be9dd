"""Stable-Baselines3's vector API."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from jax import Array
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from zoo_bridge.adapters import sb3_boards, sb3_guards
from zoo_bridge.adapters.arrays import as_list, rows
from zoo_bridge.adapters.base import all_or_nothing, cannot_set
from zoo_bridge.adapters.vectorized import SlotAdapter
from zoo_bridge.core import Actions, Env, PyTree, State, TimeStep, Wrapper, learnable
from zoo_bridge.core.errors import IncompatibleError, ResetNeededError
from zoo_bridge.core.memory import warn_of_preallocation
from zoo_bridge.core.seeds import Seeds, seeds_per_copy
from zoo_bridge.runner.batch import StepOutput
from zoo_bridge.runner.placement import Devices
from zoo_bridge.runner.views import ObservationBatch, SlotView


class LearnableSpaces(Wrapper):
    """The game in spaces that SB3 can learn on. `from_sb3` undoes this, so snapshots pass it."""

    changes_play = False

    def observation_space(self, agent: str) -> gymnasium.Space:
        return learnable.learnable_observation_space(self.env.observation_space(agent))

    def action_space(self, agent: str) -> gymnasium.Space:
        return learnable.learnable_action_space(self.env.action_space(agent))

    def reset(self, key: Array) -> tuple[State, TimeStep]:
        return self._encoded(*self.env.reset(key))

    def step(self, state: State, actions: Actions, key: Array) -> tuple[State, TimeStep]:
        decoded = {
            agent: learnable.decode_action(self.env.action_space(agent), action)
            for agent, action in actions.items()
        }
        return self._encoded(*self.env.step(state, decoded, key))

    def __repr__(self) -> str:
        return repr(self.env)  # users did not add this wrapper, so messages do not name it

    def _encoded(self, state: State, timestep: TimeStep) -> tuple[State, TimeStep]:
        if timestep.reward.ndim != 1:
            raise IncompatibleError(
                f"SB3 learns from one reward, but {self.name} has several objectives. "
                "Wrap it in wrappers.LinearizeReward(env, weights)."
            )
        # The view casts, and reports a value that this changes.
        observation = {
            agent: learnable.encode_observation(self.env.observation_space(agent), seen, cast=False)
            for agent, seen in timestep.observation.items()
        }
        return state, timestep.replace(observation=observation)


class SB3Adapter(SlotAdapter, VecEnv):
    """A game as a Stable-Baselines3 `VecEnv`; see `zb.to_sb3`."""

    spec = None  # what `get_attr` gives for any Gymnasium environment that has no id
    _HOST_STATE: ClassVar[Mapping[str, str]] = {
        "actions": "_actions",
        "next_seeds": "_next_seeds",
        "reset_infos": "reset_infos",
    }
    _keeps_statistics = True  # as a `VecNormalize` does
    _recorded: StepOutput | None = None

    def __init__(
        self,
        env: Env,
        num_envs: int,
        seed: int | None,
        render_mode: str | None,
        strict: bool,
        global_state: bool,
        monitor: bool,
        devices: Devices,
    ) -> None:
        SlotView.require_slots(env)  # of the game's own spaces, which may differ where ours do not
        warn_of_preallocation()
        self._monitor, self._created = monitor, time.time()
        env, mode = LearnableSpaces(env), AutoresetMode.SAME_STEP
        super().__init__(env, num_envs, mode, render_mode, strict, global_state, "numpy", devices)
        self._actions: PyTree = None
        self._next_seeds = seeds_per_copy(seed, self.num_copies)
        metadata = self.metadata
        VecEnv.__init__(self, self.num_envs, *self._slot_spaces)
        self.metadata = metadata
        sb3_guards.record_inputs(self.action_space, self)
        sb3_boards.support(self.observation_space)

    def _view(self, env: Env, global_state: bool) -> SlotView:
        return SlotView(global_state, totals=self._monitor)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        sb3_boards.support(self.observation_space)  # this may be another process

    def seed(self, seed: Seeds = None) -> Sequence[int | None]:
        """Seed copy `i` with `seed + i` at the next reset. Returns each slot's seed."""
        if seed is None:  # as in SB3: drawn from NumPy's global generator
            seed = int(np.random.randint(0, np.iinfo(np.uint32).max, dtype=np.uint32))
        self._next_seeds = seeds_per_copy(seed, self.num_copies)
        return [one for one in self._next_seeds for _ in self.agents]

    @all_or_nothing
    def reset(self) -> VecEnvObs:
        self._check_options(sorted({name for options in self._options for name in options or ()}))
        sb3_guards.check_reset(self, sb3_guards.sb3_frames())
        observed = self._reset_games(self._next_seeds, self._next_seeds[0] is not None).observed
        self._next_seeds = seeds_per_copy(None, self.num_copies)
        self._actions = self._recorded = None
        self._reset_options()
        self.reset_infos = self._infos(observed, np.arange(self.num_envs))
        self._show()
        return self._typed(observed.observation)

    def replay(self, output: StepOutput) -> None:
        """Let the next step ignore its actions and give `output`, a step of a compiled rollout.

        SB3's wrappers thus see steps that the games have already played.
        """
        self._recorded = output

    def step_async(self, actions: np.ndarray) -> None:
        if self._recorded is None:
            self._runner.require_running("step")
            self._actions = self._checked(actions)

    def step_wait(self) -> VecEnvStepReturn:
        if self._recorded is None:
            return self._finish_step()
        output, self._recorded = self._recorded, None
        return self._results(output)

    @all_or_nothing
    def _finish_step(self) -> VecEnvStepReturn:
        self._runner.require_running("step")
        if self._actions is None:
            raise ResetNeededError("step_wait has no step to wait for. Call step_async first.")
        actions, self._actions = self._actions, None
        output = self._runner.step(actions)
        self._show()
        return self._results(output)

    def _results(self, output: StepOutput) -> VecEnvStepReturn:
        observed, feedback, final = output
        final = final or observed
        infos = self._infos(final, np.arange(self.num_envs), **{"TimeLimit.truncated": False})
        done = feedback.ended
        if np.count_nonzero(done):
            slots = np.flatnonzero(done)
            endings = {
                "terminal_observation": rows(self._typed(final.observation), slots),
                "TimeLimit.truncated": feedback.truncated[slots].tolist(),
            }
            for key, column in self._final_infos(final.info, slots).items():
                endings[key] = as_list(column)
            if feedback.totals is not None:
                endings["episode"] = self._episodes(*(total[slots] for total in feedback.totals))
            if observed.global_state is not None:
                # As with observations: the key is for acting next, its twin for bootstrapping.
                last, first = (self._info_columns(one)["global_state"] for one in (final, observed))
                endings["terminal_global_state"] = rows(last, slots)
                endings["global_state"] = rows(first, slots)
            finished = [infos[slot] for slot in slots.tolist()]
            for key, values in endings.items():
                for info, value in zip(finished, values, strict=True):
                    info[key] = value
            for slot, info in zip(slots.tolist(), self._infos(observed, slots), strict=True):
                self.reset_infos[slot] = info
        return self._typed(observed.observation), feedback.reward, done, infos

    def render(self, mode: str | None = None) -> np.ndarray | None:
        if self.render_mode == "human" and mode in (None, "human"):
            self._show()
            return None
        return super().render(mode)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._slot_frames()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """An attribute of this adapter, or else of the game, for each slot."""
        return [self.get_wrapper_attr(attr_name)] * len(list(self._get_indices(indices)))

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        raise cannot_set(attr_name)

    def env_method(
        self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any
    ) -> list[Any]:
        """Call a method of this adapter or the game once, and give its result for each slot."""
        return self._called(method_name, list(self._get_indices(indices)), args, kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        # A `VecMonitor` replaces our figures, so to it there is no `Monitor`.
        askers = [frame.f_globals["__name__"] for frame in sb3_guards.sb3_frames()]
        wrapped = wrapper_class is Monitor and VecMonitor.__module__ not in askers
        return [wrapped and self._monitor for _ in self._get_indices(indices)]

    def _infos(
        self, observed: ObservationBatch, slots: np.ndarray, **constants: bool
    ) -> list[dict[str, Any]]:
        """A dict of its own for each slot. Copying one is several times faster than building."""
        varying = {}
        for key, column in self._info_columns(observed).items():
            if not isinstance(column, np.ndarray) or column.ndim > 1:
                varying[key] = rows(column, slots)
            elif not np.count_nonzero(column != column[0]):
                constants[key] = column.item(0)
            else:
                varying[key] = column[slots].tolist()
        infos = list(map(dict.copy, [constants] * len(slots)))
        for key, values in varying.items():
            for info, value in zip(infos, values, strict=True):
                info[key] = value
        return infos

    def _episodes(self, returns: np.ndarray, lengths: np.ndarray) -> list[dict[str, Any]]:
        elapsed = round(time.time() - self._created, 6)
        totals = zip(returns.tolist(), lengths.tolist(), strict=True)
        return [{"r": total, "l": length, "t": elapsed} for total, length in totals]
