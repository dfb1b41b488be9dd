"""`StrategySpec`: a mixed strategy over named policies, with the members that MALib's has.

The functions that take a `SpecLike` are not methods, because they serve MALib's own specs too.
"""

import copy
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike

from zoo_bridge.core.errors import InvalidArgumentError, unknown_id
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.selfplay.population.entry import Entry
from zoo_bridge.selfplay.population.storage import (
    MANIFEST,
    PolicySource,
    StoredPool,
    read_manifest,
    read_policy,
)
from zoo_bridge.storage.documents import json_copy
from zoo_bridge.storage.files import as_folder

_REQUIRED_KEYS = ("policy_cls", "kwargs", "experiment_tag")
_SUM_TOLERANCE = 1e-5
# Made anew on loading: code, spaces and a path do not belong in a manifest.
_NOT_STORED = ("policy_cls", "prob_list", "checkpoint_dir")
_SPACES = ("observation_space", "action_space")


class SpecLike(Protocol):
    """A `StrategySpec`, ours or MALib's."""

    id: str
    policy_ids: tuple[str, ...]
    meta_data: dict[str, Any]


class _Pool(Protocol):
    """The `Population` that a spec belongs to."""

    _entries: dict[str, Entry]


class StrategySpec:
    """A mixed strategy over named policies, and the recipe to build one. It holds no weights.

    Args:
        identifier: The spec's name.
        policy_ids: The policies' names, possibly none.
        meta_data: Needs `policy_cls`, `kwargs` and `experiment_tag`. `prob_list` gives one
            probability for each id, and `checkpoint_dir` a stored pool. Other keys are kept.

    Raises:
        InvalidArgumentError: An id is repeated, a key is missing, or `prob_list` does not sum to 1.

    Examples:
        >>> meta_data = {"policy_cls": None, "kwargs": {}, "experiment_tag": "demo"}
        >>> spec = StrategySpec("rows", ["rock", "paper"], meta_data)
        >>> spec.update_prob_list({"paper": 1.0})
        >>> spec.register_policy_id("scissors")
        >>> spec.meta_data["prob_list"]
        [0.0, 1.0, 0.0]
        >>> spec.sample()
        'paper'
    """

    def __init__(self, identifier: str, policy_ids: Iterable[str], meta_data: dict[str, Any]):
        if isinstance(policy_ids, str) or not isinstance(policy_ids, Iterable):
            raise InvalidArgumentError(f"policy_ids must be a list of names, not {policy_ids!r}.")
        policy_ids = tuple(policy_ids)
        validate_meta_data(policy_ids, meta_data)
        self.id = identifier
        self.policy_ids = policy_ids
        self.meta_data = meta_data
        self._pool: _Pool | None = None

    @property
    def num_policy(self) -> int:
        """The number of policies."""
        return len(self.policy_ids)

    def __len__(self) -> int:
        return len(self.policy_ids)

    def __repr__(self) -> str:
        return f"<StrategySpec: {self.policy_ids}>"

    def get_meta_data(self) -> dict[str, Any]:
        """`meta_data` itself, not a copy."""
        return self.meta_data

    def register_policy_id(self, policy_id: str) -> None:
        """Append an id. If there is a `prob_list`, the new id gets probability 0.

        Raises:
            InvalidArgumentError: The id is not a string, or the spec has it already.
        """
        same_ids = [policy_id] * (1 + self.policy_ids.count(policy_id))
        validate_meta_data(same_ids, {**self.meta_data, "prob_list": None})
        if (listed := self.meta_data.get("prob_list")) is not None:
            self.meta_data["prob_list"] = [*listed, 0.0]
        self.policy_ids = (*self.policy_ids, policy_id)

    def update_prob_list(self, policy_probs: Mapping[str, float]) -> None:
        """Set some or all probabilities. The result must sum to 1, or nothing changes.

        Args:
            policy_probs: By id. The other ids keep their probability, or get 0 if they had none.

        Raises:
            UnknownIdError: The spec lacks one of the ids.
            InvalidArgumentError: The result is not a distribution.
        """
        if not isinstance(policy_probs, Mapping):
            raise InvalidArgumentError(
                f"update_prob_list takes {{id: probability}}, not {policy_probs!r}. "
                "For a list in the ids' order, pass dict(zip(spec.policy_ids, values))."
            )
        listed = self.meta_data.get("prob_list")
        current = [0.0] * len(self) if listed is None else listed
        updated = dict(zip(self.policy_ids, current, strict=True))
        for policy_id in policy_probs.keys() - updated.keys():
            raise unknown_id("policy", policy_id, self.policy_ids)
        values = list({**updated, **policy_probs}.values())
        self.meta_data["prob_list"] = _checked_distribution(self.policy_ids, values).tolist()

    def sample(
        self, rng: np.random.Generator | np.random.RandomState | jax.Array | None = None
    ) -> str:
        """Draw one id by `prob_list`, or uniformly if there is none.

        Args:
            rng: A NumPy generator or a JAX key. None uses NumPy's global generator.

        Raises:
            InvalidArgumentError: The spec is empty.
        """
        mixture = mixture_of(self)
        if not isinstance(rng, np.random.RandomState | None):
            rng = as_generator(rng)
        return self.policy_ids[(rng or np.random).choice(len(mixture), p=mixture)]

    def gen_policy(self, device: object = None) -> Any:
        """A new, untrained policy of the class `meta_data["policy_cls"]`.

        Args:
            device: If its name holds "cuda", the policy's `custom_config` has `use_cuda` set.

        Raises:
            InvalidArgumentError: `meta_data["kwargs"]` lacks the observation or action space.
        """
        recipe = self.meta_data["kwargs"] or {}
        if missing := [key for key in _SPACES if key not in recipe]:
            raise InvalidArgumentError(f'gen_policy needs {missing} in meta_data["kwargs"].')
        return self.meta_data["policy_cls"](
            observation_space=recipe["observation_space"],
            action_space=recipe["action_space"],
            model_config=recipe.get("model_config", {}),
            custom_config={
                **copy.deepcopy(recipe.get("custom_config") or {}),
                "use_cuda": "cuda" in str(device),
            },
            **(recipe.get("kwargs") or {}),
        )

    def load_from_checkpoint(self, policy_id: str, policies: PolicySource = None) -> Policy:
        """That policy with its weights, from the spec's pool or from `checkpoint_dir`.

        Args:
            policy_id: One of `policy_ids`.
            policies: Gives a stored `JaxPolicy` its function back, as in `Population.load`.

        Raises:
            UnknownIdError: The spec or the folder lacks the id.
            InvalidArgumentError: The spec has neither a pool nor a `checkpoint_dir`.
            StorageError: The folder or the policy's file cannot be read.
        """
        if policy_id not in self.policy_ids:
            raise unknown_id("policy", policy_id, self.policy_ids)
        if self._pool is not None and policy_id in self._pool._entries:
            return self._pool._entries[policy_id].policy
        if (folder := self.meta_data.get("checkpoint_dir")) is None:
            raise InvalidArgumentError(
                f"The spec {self.id!r} holds no weights for {policy_id!r}. Pass policies=, or set "
                'meta_data["checkpoint_dir"] to the folder of a saved Population.'
            )
        return read_policy(folder, policy_id, policies)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}


def validate_meta_data(policy_ids: Sequence[str], meta_data: Mapping[str, Any]) -> None:
    """Check the arguments of a `StrategySpec`.

    Args:
        policy_ids: The policies' names, which must be distinct strings.
        meta_data: As for `StrategySpec`.

    Raises:
        InvalidArgumentError: It says which key, id or probability is wrong.
    """
    if not isinstance(meta_data, Mapping):
        raise InvalidArgumentError(f"meta_data must be a dict, not {meta_data!r}.")
    if missing := [key for key in _REQUIRED_KEYS if key not in meta_data]:
        raise InvalidArgumentError(f"meta_data lacks {missing}. It needs {list(_REQUIRED_KEYS)}.")
    if not isinstance(meta_data["kwargs"], Mapping | None):
        raise InvalidArgumentError(
            f'meta_data["kwargs"] must be a dict, not {meta_data["kwargs"]!r}.'
        )
    seen = set()
    for policy_id in policy_ids:
        if not isinstance(policy_id, str):
            raise InvalidArgumentError(f"A policy id is a string, not {policy_id!r}.")
        if policy_id in seen:
            raise InvalidArgumentError(f"The policy id {policy_id!r} is there twice. Rename one.")
        seen.add(policy_id)
    if meta_data.get("prob_list") is not None:
        _checked_distribution(policy_ids, meta_data["prob_list"])


def as_generator(source: np.random.Generator | jax.Array) -> np.random.Generator:
    """A NumPy generator as it is, or one that a JAX key seeds."""
    if isinstance(source, np.random.Generator):
        return source
    try:
        return np.random.default_rng(np.asarray(jax.random.key_data(source)).ravel())
    except TypeError as error:
        raise InvalidArgumentError(
            f"Expected a NumPy generator or a JAX key, not {source!r}."
        ) from error


def mixture_of(spec: SpecLike) -> np.ndarray:
    """The probability of each id of a spec: uniform without a `prob_list`."""
    count = len(spec.policy_ids)
    if not count:
        raise InvalidArgumentError(
            f"The population {spec.id!r} is empty, so there is no policy to draw. Add one first, "
            'for example pool.add("random", RandomPolicy()).'
        )
    if (listed := spec.meta_data.get("prob_list")) is None:
        return np.full(count, 1 / count)
    numbers = _checked_distribution(spec.policy_ids, listed)
    return numbers / numbers.sum()


def unregister(spec: SpecLike, policy_id: str) -> None:
    """Take an id off. The rest is scaled to sum to 1, or made equal if it was all 0."""
    ids = tuple(spec.policy_ids)
    index = ids.index(policy_id)
    if (listed := spec.meta_data.get("prob_list")) is not None:
        rest = np.delete(np.asarray(listed, float), index)
        rest = rest if rest.any() else np.ones_like(rest)
        spec.meta_data["prob_list"] = (rest / (rest.sum() or 1)).tolist()
    spec.policy_ids = ids[:index] + ids[index + 1 :]


def make_newest(spec: SpecLike, policy_id: str) -> None:
    """Move an id to the end of the order, with its probability."""
    ids = tuple(spec.policy_ids)
    index = ids.index(policy_id)
    if (listed := spec.meta_data.get("prob_list")) is not None:
        spec.meta_data["prob_list"] = [*listed[:index], *listed[index + 1 :], listed[index]]
    spec.policy_ids = (*ids[:index], *ids[index + 1 :], policy_id)


def untrained_policy(*, action_space: Space, **recipe: object) -> RandomPolicy:
    """The `policy_cls` of a pool's own spec."""
    return RandomPolicy(action_space)


def spec_for(stored: StoredPool[Policy]) -> StrategySpec:
    """The spec of a new or a loaded pool."""
    recipe = stored.meta_data.get("kwargs")
    meta_data = {
        "experiment_tag": stored.game,
        **stored.meta_data,
        "policy_cls": untrained_policy,
        "kwargs": {
            **(recipe if isinstance(recipe, Mapping) else {}),
            "observation_space": stored.observation_space,
            "action_space": stored.action_space,
        },
    }
    if stored.probabilities is not None:
        meta_data["prob_list"] = list(stored.probabilities)
    return StrategySpec(stored.identifier, [entry.id for entry in stored.entries], meta_data)


def origin_of(spec: SpecLike) -> StoredPool[Any] | None:
    """The game and the spaces of the pool that a spec stands for, if it stands for one."""
    meta_data = spec.meta_data
    if (pool := getattr(spec, "_pool", None)) is not None:
        return pool._stored([])
    folder = meta_data.get("checkpoint_dir") if isinstance(spec, StrategySpec) else None
    if folder is not None and (as_folder(folder) / MANIFEST).is_file():
        return read_manifest(folder)
    if meta_data["policy_cls"] is untrained_policy:
        return StoredPool(identifier=spec.id, **{key: meta_data["kwargs"][key] for key in _SPACES})
    return None


def storable_meta_data(spec: SpecLike) -> dict[str, Any]:
    """A spec's meta data as JSON, without what is made anew on loading."""

    def storable(items: Mapping[str, Any], skipped: tuple[str, ...]) -> dict[str, Any]:
        return {
            key: json_copy(value, f"To be saved, {key!r} in the spec's meta_data must be one that")
            for key, value in items.items()
            if key not in skipped
        }

    recipe = storable(spec.meta_data["kwargs"] or {}, _SPACES)
    return storable({**spec.meta_data, "kwargs": recipe}, _NOT_STORED)


def set_checkpoint_dir(spec: SpecLike, folder: str | os.PathLike[str]) -> None:
    """Let the spec find its weights by itself, in another process too."""
    spec.meta_data["checkpoint_dir"] = os.path.abspath(os.path.expanduser(folder))


def policy_for_spec(spec: SpecLike, policy_id: str, policies: PolicySource) -> object:
    """A spec's policy with its weights: from `policies`, or else from its checkpoint."""
    try:
        given = policies(policy_id) if callable(policies) else (policies or {})[policy_id]
    except KeyError:
        given = None
    stored = "checkpoint_dir" in spec.meta_data
    if isinstance(spec, StrategySpec) and stored and inspect.isroutine(given):
        # A function is the code that goes with the stored weights.
        return spec.load_from_checkpoint(policy_id, {policy_id: given})
    if given is not None:
        return given
    try:
        if hasattr(spec, "load_from_checkpoint"):
            given = spec.load_from_checkpoint(policy_id)
    except NotImplementedError:  # as MALib's own does
        pass
    if given is None:
        raise InvalidArgumentError(
            f"The spec holds no weights for {policy_id!r} and cannot load them. "
            "Pass policies=, a mapping or a function of the id."
        )
    return given


def _checked_distribution(policy_ids: Sequence[str], values: ArrayLike) -> np.ndarray:
    numbers = _numbers(values)
    if len(numbers) != len(policy_ids):
        raise InvalidArgumentError(
            f"prob_list has {len(numbers)} entries, but needs one for each of the "
            f"{len(policy_ids)} policy ids."
        )
    for wrong in np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0))).tolist():
        raise InvalidArgumentError(
            f"The probability of {policy_ids[wrong]!r} is {numbers[wrong]}, not from 0 to 1."
        )
    if len(numbers) and abs(numbers.sum() - 1) > _SUM_TOLERANCE:
        raise InvalidArgumentError(
            f"The probabilities sum to {numbers.sum():.6g}, not 1: "
            f"{dict(zip(policy_ids, numbers.tolist(), strict=True))}. "
            "Pass update_prob_list a value for every id that should change."
        )
    return numbers


def _numbers(values: ArrayLike) -> np.ndarray:
    try:
        numbers = np.asarray(values)
    except ValueError:
        numbers = np.empty(0, object)
    if numbers.dtype.kind not in "biuf" or numbers.ndim != 1:
        raise InvalidArgumentError(f"Probabilities must be a list of numbers, not {values!r}.")
    return numbers.astype(np.float64)
