"""What an SB3 model trains on: its adapter, the wrappers around that, and their statistics."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, Self

import jax
import numpy as np
from gymnasium import Space

from zoo_bridge.core import Env, PyTree, layers
from zoo_bridge.core.errors import IncompatibleError, UnsupportedError
from zoo_bridge.core.learnable import SB3_MODULES, adapter_under, wrappers_of
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.inputs import RUNNING, Inputs, outermost_normalizer
from zoo_bridge.policies.sb3.architecture import input_name
from zoo_bridge.storage.arrays import (
    Arrays,
    decode_arrays,
    describe_tree,
    encode_arrays,
    rebuild_tree,
)
from zoo_bridge.storage.documents import Format

CRITICS = ("local", "global")
INPUTS_MEMBER = "zoo_bridge.safetensors"  # of a model's `.zip`; SB3 does not read it

_FORMAT = Format("zoo_bridge model inputs", 1, dict)
LIBRARIES = (*SB3_MODULES, "zoo_bridge.")
# SB3's and Gymnasium's wrappers that change nothing a policy sees, or that `from_sb3` repeats.
_UNDERSTOOD = {
    *("VecCheckNan", "VecMonitor", "VecNormalize", "VecTransposeImage", "VecVideoRecorder"),
    *("ActionMasker", "Monitor", "OrderEnforcing", "PassiveEnvChecker", "TimeLimit"),
    *("ClipReward", "NormalizeReward", "TransformReward", "RecordEpisodeStatistics", "RecordVideo"),
}


def is_from_a_library(method: object) -> bool:
    """Whether SB3, sb3-contrib or this package wrote it."""
    return str(getattr(method, "__module__", "")).startswith(LIBRARIES)


def critic_state_space(game: Env) -> Space:
    """The space of the global state that a centralized critic sees."""
    if game.state_space is None:
        raise UnsupportedError(f"{game.name} has no global state. Use the local critic.")
    return game.state_space


def training_adapter(model: object) -> Any:
    """The adapter that an SB3 model trains on, or None."""
    return adapter_under(model.get_env() if hasattr(model, "get_env") else None)


@dataclasses.dataclass(frozen=True)
class TrainingInputs:
    """All that stands between a game and a model, as it is at one moment.

    Attributes:
        record: The wrappers, of which one may be the running normalizer, and all their statistics.
        normalizer: What that normalizer does, if it is the last to change the observations.
        vec_normalize: The settings and moments of a `VecNormalize`.
        lost: The wrapper whose statistics the model needs and does not have, if any.
    """

    record: Inputs
    normalizer: Normalizer | None = None
    vec_normalize: Mapping[str, PyTree] | None = None
    lost: str | None = None

    @classmethod
    def of(cls, venv: Any, uses_masks: bool) -> Self:
        """From a model's environment, which may be anyone's."""
        from zoo_bridge.wrappers import RunningNormalizeObservation
        from zoo_bridge.wrappers.records import wrappers_in_play

        adapter, outer = adapter_under(venv), list(filter(_changes_play, wrappers_of(venv)))
        wrapper = vec_normalize_in(venv)
        moments = None if wrapper is None else vec_normalize_moments(wrapper)
        if adapter is None:  # its wrappers are unknown, but running statistics would be lost
            outer = [one for one in outer if "obs_rms" in vars(one)]
        foreign = [{"name": type(one).__name__, "arguments": {}, "own": True} for one in outer]
        if adapter is None:
            return cls(Inputs(foreign or None), None, moments)
        wrappers, statistics = wrappers_in_play(adapter.game) + foreign, adapter.get_statistics()
        normalizer = None
        for layer in layers(adapter.game) if outermost_normalizer(wrappers) else ():
            if isinstance(layer, RunningNormalizeObservation):
                normalizer = layer.normalizer(statistics, layer.agents[0])
        masked = uses_masks and adapter.has_masks
        return cls(Inputs(wrappers, masked, statistics), normalizer, moments)

    @property
    def blank(self) -> str | None:
        """The wrapper whose observation statistics have counted nothing yet, if there is one."""
        counts = {
            "VecNormalize": [one["count"] for one in self._observation_moments.values()],
            RUNNING: self.record.statistics.get("observation", {}).get("count"),
        }
        empty = (name for name, n in counts.items() if max(jax.tree.leaves(n), default=1) < 1)
        return next(empty, None)

    @property
    def _observation_moments(self) -> dict[str, PyTree]:
        return self.vec_normalize["observation"] if self.vec_normalize else {}

    def fits(self, other: "TrainingInputs") -> bool:
        """Whether the two have observation statistics of the same shapes."""
        left, right = (
            jax.tree.map(
                np.shape, [one._observation_moments, one.record.statistics.get("observation")]
            )
            for one in (self, other)
        )
        return left == right

    def require_vec_normalize(self, given: "TrainingInputs") -> None:
        """Refuse an environment that differs in whether `VecNormalize` changes its observations."""
        if bool(self._observation_moments) != bool(given._observation_moments):
            had, remedy = "without", "Leave it out, or give it norm_obs=False."
            if self._observation_moments:
                had, remedy = "under", "Pass VecNormalize(env), which gets the model's statistics."
            raise IncompatibleError(
                f"The model trained {had} VecNormalize, unlike this environment. {remedy}"
            )

    def require_same(self, given: "TrainingInputs") -> None:
        """Refuse an environment that would show the model other numbers."""
        self.require_vec_normalize(given)
        if given.record.wrappers is not None:
            remedy = "To train on in other wrappers, load it without env, and call set_env."
            self.record.require_wrappers(given.record.wrappers, "The model", "env", remedy)
        if not self.fits(given):
            raise IncompatibleError(
                "The model's observation statistics have other shapes than this environment's. "
                "Build its normalizing wrapper with the same arguments, in the same place."
            )

    def give_to(self, venv: Any) -> None:
        """Put the statistics into an environment that `fits`."""
        adapter, wrapper, saved = adapter_under(venv), vec_normalize_in(venv), self.vec_normalize
        own = {} if adapter is None else adapter.get_statistics()
        shapes = functools.partial(jax.tree.map, np.shape)
        shared = {
            name: one
            for name, one in self.record.statistics.items()
            if shapes(one) == shapes(own.get(name))
        }
        if shared:
            adapter.set_statistics(shared)
        if wrapper is None or saved is None:
            return
        pairs = [(one, saved["observation"][key]) for key, one in _running(wrapper).items()]
        for running, moments in [*pairs, (wrapper.ret_rms, saved["return"])]:
            running.mean, running.var = np.array(moments["mean"]), np.array(moments["var"])
            running.count = float(moments["count"])
        wrapper.clip_obs, wrapper.epsilon = float(saved["clip"]), float(saved["epsilon"])

    def encode(self) -> bytes:
        """The bytes of `INPUTS_MEMBER`."""
        arrays: Arrays = {}
        normalizer = self.normalizer and [
            *(self.normalizer.mean, self.normalizer.variance),
            *map(np.float64, (self.normalizer.clip, self.normalizer.epsilon)),
        ]
        tree = describe_tree([dict(self.record.statistics), normalizer, self.vec_normalize], arrays)
        text = _FORMAT.encode({"record": self.record.as_json(), "tree": tree}).decode()
        return encode_arrays(jax.device_get(arrays), {"zoo_bridge": text})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """The inverse of `encode`. For other bytes it may raise any error."""
        arrays, metadata = decode_arrays(data)
        fields = _FORMAT.decode(metadata["zoo_bridge"].encode(), INPUTS_MEMBER)
        statistics, normalizer, vec_normalize = rebuild_tree(fields["tree"], dict(arrays))
        record = dataclasses.replace(Inputs.from_json(fields["record"]), statistics=statistics)
        return cls(record, normalizer and Normalizer(*normalizer), vec_normalize)


def vec_normalize_in(venv: Any) -> Any:
    """The `VecNormalize` that changes the steps of this environment, or None."""
    from stable_baselines3.common.vec_env import VecNormalize

    found = [
        wrapper
        for wrapper in reversed(wrappers_of(venv))
        if isinstance(wrapper, VecNormalize) and getattr(type(wrapper), "changes_play", True)
    ]
    normalizing = [wrapper for wrapper in found if wrapper.norm_obs]
    if len(normalizing) > 1:
        raise UnsupportedError("The observations pass through two VecNormalize. Keep one.")
    return next(iter(normalizing or found), None)


def vec_normalize_moments(wrapper: Any) -> dict[str, PyTree]:
    """A copy of the numbers in a `VecNormalize`, and whether it applies them as SB3 does."""

    def moments(running: object) -> dict[str, np.ndarray]:
        return {name: np.array(getattr(running, name)) for name in ("mean", "var", "count")}

    return {
        "observation": {key: moments(one) for key, one in _running(wrapper).items()},
        "return": moments(wrapper.ret_rms),
        "clip": np.float64(wrapper.clip_obs),
        "epsilon": np.float64(wrapper.epsilon),
        "usual": is_from_a_library(wrapper.normalize_obs),
    }


def _running(wrapper: Any) -> dict[str, Any]:
    """Its moments of observations, by the name that a graph has for each array."""
    running = wrapper.obs_rms if wrapper.norm_obs else {}
    by_key = running if isinstance(running, dict) else {None: running}
    return {input_name(key): one for key, one in by_key.items()}


def _changes_play(wrapper: object) -> bool:
    # A subclass of `VecNormalize` is checked with its statistics.
    understood = type(wrapper).__name__ in _UNDERSTOOD or hasattr(type(wrapper), "normalize_obs")
    # SB3's wrappers would answer a plain getattr with what an inner one says.
    return inspect.getattr_static(wrapper, "changes_play", not understood)
