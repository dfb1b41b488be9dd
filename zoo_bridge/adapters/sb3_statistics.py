"""A stack's running statistics as a `VecNormalize`, which SB3 copies, checks and saves."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from zoo_bridge.adapters.base import StatisticsSource
from zoo_bridge.adapters.sb3 import SB3Adapter
from zoo_bridge.adapters.sb3_guards import observation_normalizer
from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.files import write_atomically

_FIELDS = ("mean", "var", "count")
_FILE = Format("zoo_bridge.vec_normalize", 1, dict)
Moments = RunningMeanStd | dict[str, RunningMeanStd]


class StatisticsAsVecNormalize(VecNormalize):
    """What `to_sb3` returns for a stack that keeps observation statistics.

    The compiled step normalizes, so this wrapper passes every step on as it is. It has all methods
    of the adapter inside it. Files from `save` name this class, so its path is stored data.
    """

    stands_for_adapter = True
    changes_play = False
    venv: SB3Adapter
    # Those of a file from `save`, until `VecNormalize.load` gives it an environment.
    _saved: dict[str, Any] | None = None

    def __init__(self, venv: SB3Adapter) -> None:
        # `VecNormalize.__init__` would overwrite the statistics with blank ones.
        VecEnvWrapper.__init__(self, venv)
        self.metadata = venv.metadata
        self.norm_obs = self.norm_reward = False
        self.norm_obs_keys = None
        del self.reset_infos  # so that the adapter's are found

    def reset(self) -> VecEnvObs:  # type: ignore[override]
        self.old_obs = cast(np.ndarray, self.venv.reset())
        return self.old_obs

    def step_wait(self) -> VecEnvStepReturn:
        results = self.venv.step_wait()
        self.old_obs, self.old_reward = cast(np.ndarray, results[0]), results[1]
        return results

    @property  # type: ignore[override]
    def obs_rms(self) -> Moments:
        return _as_moments(self.get_statistics()["observation"])

    @obs_rms.setter
    def obs_rms(self, moments: Moments) -> None:
        self._borrow("observation", moments)

    @property  # type: ignore[override]
    def ret_rms(self) -> Moments:  # type: ignore[override]
        reward = self.get_statistics().get("reward")
        return RunningMeanStd() if reward is None else _as_moments(reward)

    @ret_rms.setter
    def ret_rms(self, moments: Moments) -> None:
        if "reward" in self.get_statistics():
            self._borrow("reward", moments)

    @property
    def training(self) -> bool:
        """False while the observation statistics are frozen."""
        if self._saved is not None:
            return bool(self._saved["training"])
        return not observation_normalizer(self.venv.game).frozen

    @training.setter
    def training(self, training: bool) -> None:
        self.venv.set_statistics(frozen=not training)

    def normalize_obs(self, obs: Any) -> Any:
        """`obs` itself: SB3 passes what the game gave, and that is normalized already."""
        return obs

    def save(self, save_path: str | os.PathLike[str]) -> None:
        """Write the statistics, for `VecNormalize.load(path, zb.to_sb3(stack, ...))`."""
        detached = object.__new__(type(self))
        fields = {"statistics": self.get_statistics(), "training": self.training}
        vars(detached)["_saved"] = _FILE.document(fields)
        write_atomically(Path(save_path), pickle.dumps(detached))

    def set_venv(self, venv: VecEnv) -> None:
        if self._saved is None:
            raise UnsupportedError("This wrapper has its environment. Use zb.to_sb3 for another.")
        if not isinstance(venv, StatisticsAsVecNormalize):
            raise IncompatibleError(
                "These are the statistics of a RunningNormalizeObservation. Load them into "
                f"zb.to_sb3 of a game with that wrapper, not into a {type(venv).__name__}."
            )
        saved = _FILE.parse(self._saved, "The file of statistics")
        venv.venv.set_statistics(saved["statistics"], frozen=not saved["training"])
        del self._saved
        StatisticsAsVecNormalize.__init__(self, venv.venv)

    def __getstate__(self) -> dict[str, Any]:
        """With the adapter, which a `VecNormalize` would leave out."""
        return {name: value for name, value in vars(self).items() if name != "class_attributes"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, class_attributes=dict.fromkeys(dir(type(self))))

    def __getattr__(self, name: str) -> Any:
        if "venv" in vars(self):
            return super().__getattr__(name)
        # Not a method of this class, or SB3's outer wrappers would find two and refuse both.
        if name == "get_statistics" and self._saved is not None:
            return lambda: _FILE.parse(self._saved, "The file of statistics")["statistics"]
        raise AttributeError(name)

    def _borrow(self, name: str, moments: Moments) -> None:
        """Take another environment's moments, and keep them fixed until a model learns here."""
        given = {
            field: jax.tree.map(lambda part, field=field: getattr(part, field), moments)
            for field in _FIELDS
        }
        own = self.get_statistics()[name]
        same_tree = jax.tree.structure(given) == jax.tree.structure(own)  # type: ignore[operator]
        # `EvalCallback` may be given the training environment itself, which must go on counting.
        if not (same_tree and jax.tree.all(jax.tree.map(np.array_equal, given, own))):
            self.venv.set_statistics({name: given}, frozen=True)
            self.venv._statistics_source = StatisticsSource.OTHER_ENV


def _as_moments(statistic: Mapping[str, PyTree]) -> Moments:
    def one(mean: np.ndarray, var: np.ndarray, count: np.ndarray) -> RunningMeanStd:
        moments = RunningMeanStd(float(count))
        moments.mean, moments.var = mean.astype(np.float64), var.astype(np.float64)
        return moments

    return cast(Moments, jax.tree.map(one, *(statistic[field] for field in _FIELDS)))
