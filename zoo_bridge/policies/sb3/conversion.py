"""`from_sb3`: a translation where that is exact, else the host path, else an error."""

import os
import pickle
import sys
import warnings
from typing import TYPE_CHECKING, Literal, TypeAlias

from zoo_bridge.core.errors import (
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    import_extra,
)
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.normalized import NormalizedPolicy
from zoo_bridge.policies.sb3.architecture import UntranslatableError
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.training import running_normalizer
from zoo_bridge.policies.sb3.translation import translate

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy
    from stable_baselines3.common.vec_env import VecNormalize

_Statistics: TypeAlias = "VecNormalize | str | os.PathLike[str] | Literal[False] | None"
_KNOWN_ALGORITHMS = ("stable_baselines3.", "sb3_contrib.", "zoo_bridge.fused.")


def from_sb3(
    model_or_zip_path: "BaseAlgorithm | BasePolicy | str | os.PathLike[str]",
    deterministic: bool = False,
    *,
    vec_normalize: _Statistics = None,
    trust: bool = False,
) -> Policy:
    """A frozen copy of an SB3 policy that runs in JAX, or on the host if it cannot be translated.

    A live model that trains under `RunningNormalizeObservation` takes a copy of its moments along.

    Args:
        model_or_zip_path: A model, its `policy`, or the path of its `.zip`.
        deterministic: As in SB3's `predict`. A masked action is never chosen.
        vec_normalize: The `VecNormalize` that the model trained with, or with `trust` the path of
            its file. By default a live model's own is used. False means none.
        trust: Allow pickles to run. A `.zip` with custom parts needs it.

    Returns:
        A policy of one observation, which further training of the model does not change.

    Raises:
        StorageError: If the file is missing or damaged.
        UnsupportedError: If the file needs `trust`, or the model has a `predict` of its own.

    Examples:
        >>> import zoo_bridge as zb
        >>> from stable_baselines3 import PPO
        >>> model = PPO("MlpPolicy", zb.to_sb3("zoo/matrix", 1))
        >>> policy = from_sb3(model)
        >>> policy.probabilities((), model.observation_space.sample(), None).shape
        (3,)
    """
    model, deterministic = model_or_zip_path, bool(deterministic)
    if isinstance(model, str | os.PathLike):
        return _from_file(model, deterministic, vec_normalize, trust)
    if not is_sb3(model):
        raise InvalidArgumentError(
            f"from_sb3 takes an SB3 model, its policy or the path of its .zip, not {model!r}."
        )
    from stable_baselines3.common.policies import BasePolicy

    if isinstance(model, BasePolicy):
        return _from_live(model, 0.0, _statistics(vec_normalize, trust, False), deterministic)
    if not model.predict.__module__.startswith(_KNOWN_ALGORITHMS):
        raise UnsupportedError(
            f"{type(model).__name__} has a `predict` of its own, which a copy of its policy would "
            "lack. Pass model.policy to do without it, or call it from a HostPolicy."
        )
    if vec_normalize is None:
        vec_normalize = model.get_vec_normalize_env()
    statistics = _statistics(vec_normalize, trust, _was_normalized(vars(model)))
    rate = float(getattr(model, "exploration_rate", 0.0))
    policy = _from_live(model.policy, rate, statistics, deterministic)
    normalizer = running_normalizer(model)
    return policy if normalizer is None else NormalizedPolicy(policy, normalizer)


def is_sb3(candidate: object) -> bool:
    """Whether `candidate` is an SB3 model or policy. This never loads SB3, which is slow."""
    if sys.modules.get("stable_baselines3") is None:
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(candidate, BaseAlgorithm | BasePolicy)


def _from_live(
    policy: "BasePolicy", rate: float, statistics: "VecNormalize | None", deterministic: bool
) -> Policy:
    from zoo_bridge.policies.sb3.live import read_live

    try:
        return translate(read_live(policy, rate), statistics, deterministic)
    except UntranslatableError as reason:
        return HostedSB3Policy(policy, rate, statistics, deterministic, str(reason))


def _from_file(
    path: str | os.PathLike[str], deterministic: bool, vec_normalize: _Statistics, trust: bool
) -> Policy:
    import_extra("stable_baselines3", "sb3", "Reading an SB3 model")
    from zoo_bridge.policies.sb3.archive import open_archive, read_archive, unpickle_policy

    archive = open_archive(path)
    statistics = _statistics(vec_normalize, trust, _was_normalized(archive.data))
    try:
        return translate(read_archive(archive), statistics, deterministic)
    except UntranslatableError as reason:
        if not trust:
            raise UnsupportedError(
                f"{archive.path} cannot be imported without running its pickles: {reason}. "
                "If you trust the file, use from_sb3(path, trust=True), or pass the live model."
            ) from reason
    return _from_live(unpickle_policy(archive), archive.exploration_rate, statistics, deterministic)


def _was_normalized(attributes: dict[str, object]) -> bool:
    # An off-policy model, which has a buffer size, keeps this observation in any case.
    return attributes.get("_last_original_obs") is not None and "buffer_size" not in attributes


def _statistics(given: _Statistics, trust: bool, was_normalized: bool) -> "VecNormalize | None":
    """The `VecNormalize` that `given` stands for, or None."""
    if given is None and was_normalized:
        warnings.warn(
            "This model was trained under VecNormalize, whose statistics are not saved with it. "
            "Pass them to from_sb3 as vec_normalize=, or vec_normalize=False if only rewards "
            "were normalized.",
            stacklevel=3,
        )
    if given is None or given is False:
        return None
    from stable_baselines3.common.vec_env import VecNormalize

    if isinstance(given, str | os.PathLike):
        given = _unpickle_statistics(given, trust)
    if not isinstance(given, VecNormalize):
        raise InvalidArgumentError(
            f"vec_normalize takes a VecNormalize, the path of its file or False, not {given!r}."
        )
    if type(given).normalize_obs.__module__ != "stable_baselines3.common.vec_env.vec_normalize":
        raise UnsupportedError(
            f"{type(given).__name__} normalizes in a way of its own. Use SB3's VecNormalize."
        )
    return given


def _unpickle_statistics(path: str | os.PathLike[str], trust: bool) -> "VecNormalize":
    if not trust:
        raise UnsupportedError(
            f"{path} is a pickle, which can run any code. If you trust it, pass trust=True; "
            "or pass the live VecNormalize."
        )
    try:
        with open(path, "rb") as file:
            return pickle.load(file)
    except Exception as error:  # a pickle can raise anything
        raise StorageError(f"{path} cannot be read as a saved VecNormalize: {error}") from error
