"""Whatever a user offers as an opponent, as a `Policy`, with the inputs that it trained on."""

import dataclasses
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import jax
import numpy as np

from zoo_bridge.core import Statistics
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    import_extra,
)
from zoo_bridge.core.learnable import is_maskable
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies.base import Policy
from zoo_bridge.policies.host import HostPolicy, MalibPolicy
from zoo_bridge.policies.inputs import RUNNING, Inputs, common_bound, outermost_normalizer
from zoo_bridge.policies.normalized import NormalizedPolicy
from zoo_bridge.policies.sb3.architecture import Interface
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.network import SB3Policy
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


def as_policy(opponent: Any) -> Policy:
    """Convert any kind of opponent to a `Policy`, with default settings.

    Args:
        opponent: A `Policy`, which is returned as it is. An SB3 model, its policy or the path of
            its `.zip` goes through `from_sb3`. An object with MALib's `compute_action` becomes a
            `MalibPolicy`, and a Python function a `HostPolicy`.

    Raises:
        InvalidArgumentError: If it is none of these.
    """
    if isinstance(opponent, Policy):
        return opponent
    if isinstance(opponent, type):
        raise InvalidArgumentError(
            f"{opponent.__name__} is a class. Pass an instance: {opponent.__name__}(...)."
        )
    if isinstance(opponent, str | os.PathLike) or is_sb3(opponent):
        return from_sb3(opponent)
    if callable(getattr(opponent, "compute_action", None)):
        return MalibPolicy(opponent)
    if callable(opponent):
        return HostPolicy(opponent)
    raise InvalidArgumentError(
        f"A {type(opponent).__name__} cannot play. Pass a Policy such as JaxPolicy(apply, params), "
        "an SB3 model or the path of its .zip, an object with MALib's compute_action, or a "
        "function of (observation, mask)."
    )


def as_greedy(policy: Policy) -> Policy:
    """An SB3 policy that takes its most likely action."""
    if isinstance(policy, NormalizedPolicy):
        return policy.replace(policy=as_greedy(policy.policy))
    if not isinstance(policy, SB3Policy):
        raise UnsupportedError(
            f"Only an SB3 policy can play greedily, not a {type(policy).__name__}."
        )
    return policy.replace(architecture=dataclasses.replace(policy.architecture, deterministic=True))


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
        actor, rate, inputs = _saved(source, trust)
    elif is_sb3(source):
        actor, inputs = getattr(source, "policy", source), _live_inputs(source)
        rate = float(getattr(source, "exploration_rate", 0.0))
    else:
        raise InvalidArgumentError(
            f"from_sb3 takes an SB3 model, its policy or the path of its .zip, not {source!r}."
        )
    from zoo_bridge.policies.sb3.translation import translate

    given = _given_statistics(vec_normalize, trust)
    record, outer, inner = _with_statistics(inputs, Interface.of(actor), given)
    policy: Policy
    try:
        policy = translate(actor, rate, inner, bool(deterministic))
    except UntranslatableError as reason:
        policy = HostedSB3Policy(actor, rate, inner, bool(deterministic), str(reason))
    policy = policy.with_inputs(record if check_wrappers else Inputs())
    return policy if outer is None else NormalizedPolicy(policy, outer)


def is_sb3(candidate: object) -> bool:
    """Whether `candidate` is an SB3 model or policy. This never loads SB3, which is slow."""
    if sys.modules.get("stable_baselines3") is None:
        return False
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.policies import BasePolicy

    return isinstance(candidate, BaseAlgorithm | BasePolicy)


def _live_inputs(model: Any) -> TrainingInputs:
    mark = getattr(model.action_space, "zoo_bridge", None)
    if not hasattr(model, "get_env"):  # a bare policy
        return _inputs_from_traces(model, mark, {})
    if not is_from_a_library(model.predict):
        raise UnsupportedError(
            f"{type(model).__name__} has a `predict` of its own, which a copy of its policy would "
            "lack. Pass model.policy to do without it, or call it from a HostPolicy."
        )
    policy, venv = model.policy, model.get_env()
    inputs = model.training_inputs() if hasattr(model, "training_inputs") else None
    if inputs is None and venv is None:
        return _inputs_from_traces(policy, mark, vars(model))
    masked = _takes_masks(policy) and (mark or {}).get("masks", True)
    inputs = inputs or TrainingInputs.of(venv, masked)
    if not model.num_timesteps:
        return inputs
    # SB3 has put it into a new environment, which may lack what the old one had.
    if venv is not None and model._last_obs is None and not (inputs.blank or inputs.vec_normalize):
        before = _inputs_from_traces(policy, mark, vars(model))
        if before.lost == "VecNormalize":
            return before
    return dataclasses.replace(inputs, lost=inputs.blank)


def _saved(path: str | os.PathLike[str], trust: bool) -> tuple[Any, float, TrainingInputs]:
    """A file's torch policy, its exploration rate and its inputs."""
    import_extra("stable_baselines3", "sb3", "Reading an SB3 model")
    from zoo_bridge.policies.sb3.archive import (
        open_archive,
        reading,
        rebuild_policy,
        unpickle_policy,
    )

    archive = open_archive(path)
    with reading(archive.path):
        try:
            policy = rebuild_policy(archive)
        except UntranslatableError as reason:
            if not trust:
                raise UnsupportedError(
                    f"{archive.path} cannot be imported without running its pickles: {reason}. "
                    "If you trust the file, use from_sb3(path, trust=True), or pass the live model."
                ) from reason
            policy = unpickle_policy(archive)
        mark = archive.data["action_space"].get("zoo_bridge")
        inputs = archive.inputs or _inputs_from_traces(policy, mark, archive.last_observations())
    return policy, archive.exploration_rate, inputs


def _inputs_from_traces(
    policy: "BasePolicy", mark: Mapping[str, Any] | None, attributes: Mapping[str, Any]
) -> TrainingInputs:
    """Of a model of which only SB3's attributes are left, and the mark on our adapters' actions."""
    from zoo_bridge.policies.sb3.archive import shows_vec_normalize

    if mark is None:
        record = Inputs(scaled_to=common_bound(policy.observation_space))
    else:
        record = Inputs.from_json({**mark, "masked": mark.get("masks") and _takes_masks(policy)})
    normalized = (mark or {}).get("vec_normalize")
    if normalized is None:
        normalized = shows_vec_normalize(policy.observation_space, attributes)
    running = any(one["name"] == RUNNING for one in record.wrappers or ())
    lost = [name for name, used in [(RUNNING, running), ("VecNormalize", normalized)] if used]
    return TrainingInputs(record, lost=" and ".join(lost) or None)


def _takes_masks(policy: "BasePolicy") -> bool:
    return is_maskable(policy) or getattr(policy, "needs_masks", False)


def _with_statistics(
    inputs: TrainingInputs, interface: Interface, given: Any
) -> tuple[Inputs, Normalizer | None, Normalizer | None]:
    """The policy's record, its normalizer in the game's spaces, and the one in its own."""
    record, outer, inner, lost = inputs.record, inputs.normalizer, None, inputs.lost
    running = outermost_normalizer(record.wrappers or ())
    if lost == f"{RUNNING} and VecNormalize":
        raise IncompatibleError(
            f"This model trained under both {lost}, and has the statistics of neither. Load it "
            "into an environment that has both, and pass that model to from_sb3."
        )
    if given is None and lost:
        raise IncompatibleError(
            f"This model seems to have trained under {lost}, and comes without its "
            "statistics, so it would see other numbers than it learned on. Pass them to from_sb3 "
            "as vec_normalize=, or vec_normalize=False if its observations were not normalized. "
            "The models of zoo_bridge.fused save their statistics with them."
        )
    if given is not None:
        record = dataclasses.replace(record, scaled_to=0.0)
        outer = None if lost == RUNNING else outer
    moments = inputs.vec_normalize
    if not isinstance(given, Mapping):
        moments = moments if given is None else given and vec_normalize_moments(given)
    elif running is None and record.wrappers is not None and lost != "VecNormalize":
        record = dataclasses.replace(record, statistics=given)  # for a wrapper inside the others
    else:
        outer, moments = None, _as_moments(given["observation"], running)
    if moments and moments["observation"]:
        inner = _normalizer(interface, moments)
    if given is False and lost == RUNNING:
        record = dataclasses.replace(record, wrappers=None)
    elif running is not None:
        others = [one for one in record.wrappers or () if one is not running]
        record = dataclasses.replace(record, wrappers=others, statistics={})
    return record, outer, inner


def _as_moments(statistic: Mapping[str, Any], wrapper: Mapping[str, Any] | None) -> dict[str, Any]:
    """An adapter's observation statistics in the form of `vec_normalize_moments`."""
    mean, var = statistic["mean"], statistic["var"]
    moments = {"observation": {"mean": mean, "var": var}}
    if isinstance(mean, Mapping):
        moments = {f"observation.{key}": {"mean": mean[key], "var": var[key]} for key in mean}
    settings = {"clip": 10.0, "epsilon": 1e-8} | (wrapper["arguments"] if wrapper else {})
    return {**settings, "observation": moments, "usual": True}


def _normalizer(interface: Interface, saved: Mapping[str, Any]) -> Normalizer:
    if not saved["usual"]:
        raise UnsupportedError("Its VecNormalize normalizes in a way of its own. Use SB3's.")
    moments, names = saved["observation"], [part.name for part in interface.inputs]
    if not moments.keys() <= set(names):
        raise IncompatibleError(
            f"There are statistics of shape {jax.tree.map(np.shape, moments)}, but the policy "
            f"observes {names}. Pass those that the model trained with."
        )

    def tree(field: str) -> Any:
        parts = {part.key: moments.get(part.name, {}).get(field) for part in interface.inputs}
        return parts.get(None, parts)

    return Normalizer.from_float64(
        tree("mean"), tree("var"), float(saved["clip"]), saved["epsilon"]
    )


def _given_statistics(given: _Statistics, trust: bool) -> Any:
    """None, False, a `VecNormalize`, or an adapter's statistics that include its observations'."""
    from stable_baselines3.common.vec_env import VecNormalize

    from zoo_bridge.wrappers import load_statistics

    if isinstance(given, str | os.PathLike):
        is_ours = Path(given).suffix == ".safetensors"
        given = load_statistics(given) if is_ours else _unpickled(given, trust)
    if isinstance(given, VecNormalize) and not getattr(type(given), "changes_play", True):
        given = given.get_statistics()  # it stands for an adapter's
    if not (given is None or given is False or isinstance(given, VecNormalize | Mapping)):
        raise InvalidArgumentError(
            "vec_normalize takes a VecNormalize, an adapter's statistics, the path of a file of "
            f"either, or False, not {given!r}."
        )
    return None if isinstance(given, Mapping) and "observation" not in given else given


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
