"""`from_sb3`: a checked translation, else the host path, with the inputs that the model knows."""

import dataclasses
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import numpy as np

from zoo_bridge.core.env import Statistics
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    import_extra,
)
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.core.spaces import bounds, space_leaves
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.inputs import RUNNING, Inputs, common_bound, outermost_normalizer
from zoo_bridge.policies.normalized import NormalizedPolicy
from zoo_bridge.policies.sb3.architecture import Interface
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.training import (
    TrainingInputs,
    is_from_a_library,
    vec_normalize_moments,
)

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy
    from stable_baselines3.common.vec_env import VecNormalize

_Statistics: TypeAlias = (
    "VecNormalize | Statistics | str | os.PathLike[str] | Literal[False] | None"
)


@dataclasses.dataclass(frozen=True)
class _Model:
    """A live or saved model.

    Attributes:
        inputs: What it trained on, as far as that is known.
        lost: The wrapper whose statistics it needs and does not have, if any.
    """

    policy: "BasePolicy"
    exploration_rate: float
    inputs: TrainingInputs
    lost: str | None


def from_sb3(
    model_or_zip_path: "BaseAlgorithm | BasePolicy | str | os.PathLike[str]",
    deterministic: bool = False,
    *,
    vec_normalize: _Statistics = None,
    trust: bool = False,
    check_wrappers: bool = True,
) -> Policy:
    """A frozen copy of an SB3 policy that runs in JAX, or on the host if it cannot be translated.

    It takes the model's running statistics along, and a record of the wrappers that it trained in.

    Args:
        model_or_zip_path: A model, its `policy`, or the path of its `.zip`.
        deterministic: As in SB3's `predict`. A masked action is never chosen.
        vec_normalize: The statistics of a model that does not carry them: its `VecNormalize`, an
            adapter's `get_statistics()`, or the file of either. False means that it had none.
        trust: Allow pickles to run. A `.zip` with custom parts needs it, and so does the file of
            a `VecNormalize`.
        check_wrappers: With False, the copy plays in any game whose spaces fit.

    Returns:
        A policy of one observation, which further training of the model does not change.

    Raises:
        StorageError: If the file is missing or damaged.
        IncompatibleError: If the model trained on normalized observations, and has no statistics.
        UnsupportedError: If the file needs `trust`, or the model has a `predict` of its own.

    Examples:
        >>> import zoo_bridge as zb
        >>> from stable_baselines3 import PPO
        >>> model = PPO("MlpPolicy", zb.to_sb3("zoo/matrix", 1))
        >>> policy = from_sb3(model)
        >>> policy.probabilities((), model.observation_space.sample(), None).shape
        (3,)
    """
    source = model_or_zip_path
    if isinstance(source, str | os.PathLike):
        model = _saved(source, trust)
    elif is_sb3(source):
        model = _live(source)
    else:
        raise InvalidArgumentError(
            f"from_sb3 takes an SB3 model, its policy or the path of its .zip, not {source!r}."
        )
    from zoo_bridge.policies.sb3.translation import translate

    record, outer, inner = _resolved(model, _statistics(vec_normalize, trust))
    arguments = model.policy, model.exploration_rate, inner, bool(deterministic)
    policy: Policy
    try:
        policy = translate(*arguments)
    except UntranslatableError as reason:
        policy = HostedSB3Policy(*arguments, str(reason))
    policy = policy.with_inputs(record if check_wrappers else Inputs())
    return policy if outer is None else NormalizedPolicy(policy, outer)


def is_sb3(candidate: object) -> bool:
    """Whether `candidate` is an SB3 model or policy. This never loads SB3, which is slow."""
    if sys.modules.get("stable_baselines3") is None:
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(candidate, BaseAlgorithm | BasePolicy)


def _live(model: Any) -> _Model:
    from stable_baselines3.common.policies import BasePolicy

    if isinstance(model, BasePolicy):
        return _from_traces(model, 0.0, getattr(model.action_space, "zoo_bridge", None), {})
    if not is_from_a_library(model.predict):
        raise UnsupportedError(
            f"{type(model).__name__} has a `predict` of its own, which a copy of its policy would "
            "lack. Pass model.policy to do without it, or call it from a HostPolicy."
        )
    policy, rate = model.policy, float(getattr(model, "exploration_rate", 0.0))
    mark, venv = getattr(model.action_space, "zoo_bridge", None), model.get_env()
    inputs = model.training_inputs() if hasattr(model, "training_inputs") else None
    if inputs is None and venv is None:
        return _from_traces(policy, rate, mark, vars(model))
    inputs = inputs or TrainingInputs.of(
        venv, _takes_masks(policy) and (mark or {}).get("masks", True)
    )
    lost = inputs.blank if model.num_timesteps else None
    # SB3 has put it into a new environment, which may lack what the old one had.
    if model.num_timesteps and venv is not None and model._last_obs is None and not lost:
        before = _from_traces(policy, rate, mark, vars(model))
        if before.lost == "VecNormalize" and inputs.vec_normalize is None:
            return before
    return _Model(policy, rate, inputs, lost)


def _saved(path: str | os.PathLike[str], trust: bool) -> _Model:
    import_extra("stable_baselines3", "sb3", "Reading an SB3 model")
    from zoo_bridge.policies.sb3.archive import open_archive, rebuild_policy, unpickle_policy

    archive = open_archive(path)
    try:
        policy = rebuild_policy(archive)
    except UntranslatableError as reason:
        if not trust:
            raise UnsupportedError(
                f"{archive.path} cannot be imported without running its pickles: {reason}. "
                "If you trust the file, use from_sb3(path, trust=True), or pass the live model."
            ) from reason
        policy = unpickle_policy(archive)
    if archive.inputs is not None:
        return _Model(policy, archive.exploration_rate, archive.inputs, None)
    with archive.reading():
        mark = archive.data["action_space"].get("zoo_bridge")
        return _from_traces(policy, archive.exploration_rate, mark, archive.last_observations())


def _from_traces(
    policy: "BasePolicy", rate: float, mark: Mapping[str, Any] | None, attributes: Mapping[str, Any]
) -> _Model:
    """A model of which only SB3's attributes are left, and the mark on our adapters' actions."""
    from zoo_bridge.policies.sb3.archive import shows_vec_normalize

    if mark is None:
        sides = [bounds(leaf) for _, leaf in space_leaves(policy.observation_space)]
        record = Inputs(scaled_to=common_bound(sides))
    else:
        record = Inputs.from_json({**mark, "masked": mark.get("masks") and _takes_masks(policy)})
    normalized = (mark or {}).get("vec_normalize")
    if normalized is None:
        normalized = shows_vec_normalize(policy.observation_space, attributes)
    running = any(one["name"] == RUNNING for one in record.wrappers or ())
    lost = RUNNING if running else "VecNormalize" if normalized else None
    return _Model(policy, rate, TrainingInputs(record), lost)


def _takes_masks(policy: "BasePolicy") -> bool:
    return hasattr(getattr(policy, "action_dist", None), "apply_masking") or getattr(
        policy, "needs_masks", False
    )


def _resolved(model: _Model, given: Any) -> tuple[Inputs, Normalizer | None, Normalizer | None]:
    """The policy's record, its normalizer in the game's spaces, and the one in its own."""
    record, outer, moments = (
        model.inputs.record,
        model.inputs.normalizer,
        model.inputs.vec_normalize,
    )
    if given is None and model.lost:
        raise IncompatibleError(
            f"This model seems to have trained under {model.lost}, and comes without its "
            "statistics, so it would see other numbers than it learned on. Pass them to from_sb3 "
            "as vec_normalize=, or vec_normalize=False if its observations were not normalized. "
            "The models of zoo_bridge.fused save their statistics with them."
        )
    running = outermost_normalizer(record.wrappers or ())
    interface, inner = Interface.of(model.policy), None
    if given is not None:
        record = dataclasses.replace(record, scaled_to=0.0)
        outer = None if model.lost == RUNNING else outer
    if isinstance(given, Mapping):
        if running is None and record.wrappers is not None:
            return dataclasses.replace(record, statistics=given), None, None
        outer, inner = None, _from_statistics(given, interface, running)
    elif given is not None:
        moments = given and vec_normalize_moments(given)
    if moments and moments["observation"] and inner is None:
        inner = _from_moments(moments, interface)
    if given is False and model.lost == RUNNING:
        return dataclasses.replace(record, wrappers=None), None, inner
    if running is not None:
        others = [one for one in record.wrappers or () if one is not running]
        record = dataclasses.replace(record, wrappers=others, statistics={})
    return record, outer, inner


def _from_moments(saved: Mapping[str, Any], interface: Interface) -> Normalizer:
    if not saved["usual"]:
        raise UnsupportedError("Its VecNormalize normalizes in a way of its own. Use SB3's.")
    return _by_input(interface, saved["observation"], float(saved["clip"]), float(saved["epsilon"]))


def _from_statistics(
    statistics: Statistics, interface: Interface, wrapper: Mapping[str, Any] | None
) -> Normalizer | None:
    if "observation" not in statistics:
        return None
    mean, var = (statistics["observation"][name] for name in ("mean", "var"))
    moments = {"observation": {"mean": mean, "var": var}}
    if isinstance(mean, Mapping):
        moments = {f"observation.{key}": {"mean": mean[key], "var": var[key]} for key in mean}
    settings = {"clip": 10.0, "epsilon": 1e-8} | (wrapper["arguments"] if wrapper else {})
    return _by_input(interface, moments, settings["clip"], settings["epsilon"])


def _by_input(
    interface: Interface, moments: Mapping[str, Any], clip: float, epsilon: float
) -> Normalizer:
    names = [part.name for part in interface.inputs]
    if not moments.keys() <= set(names):
        raise IncompatibleError(
            f"There are statistics of shape {jax.tree.map(np.shape, moments)}, but the policy "
            f"observes {names}. Pass those that the model trained with."
        )

    def tree(field: str) -> Any:
        parts = {part.key: moments.get(part.name, {}).get(field) for part in interface.inputs}
        return parts.get(None, parts)

    return Normalizer.from_float64(tree("mean"), tree("var"), clip, epsilon)


def _statistics(given: _Statistics, trust: bool) -> Any:
    """None, False, a `VecNormalize` or an adapter's statistics."""
    from stable_baselines3.common.vec_env import VecNormalize

    from zoo_bridge.wrappers import load_statistics

    if isinstance(given, str | os.PathLike):
        is_ours = Path(given).suffix == ".safetensors"
        given = load_statistics(given) if is_ours else _unpickled(given, trust)
    if isinstance(given, VecNormalize) and not getattr(type(given), "changes_play", True):
        return given.get_statistics()  # it stands for an adapter's
    if not (given is None or given is False or isinstance(given, VecNormalize | Mapping)):
        raise InvalidArgumentError(
            "vec_normalize takes a VecNormalize, an adapter's statistics, the path of a file of "
            f"either, or False, not {given!r}."
        )
    return given


def _unpickled(path: str | os.PathLike[str], trust: bool) -> Any:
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
