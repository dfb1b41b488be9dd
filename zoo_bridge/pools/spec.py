"""`StrategySpec`: a mixed strategy over named policies, with the members that MALib's has.

The functions that take a `SpecLike` are not methods, because they serve MALib's own specs too.
"""

import contextlib
import copy
import inspect
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from gymnasium import Space

from zoo_bridge.core.errors import InvalidArgumentError, unknown_id
from zoo_bridge.policies import Policy, RandomPolicy
from zoo_bridge.pools.folder import read_policy
from zoo_bridge.pools.manifest import Manifest
from zoo_bridge.pools.mixture import Mixture
from zoo_bridge.pools.policy_file import PolicySource, look_up
from zoo_bridge.storage.documents import json_copy

_REQUIRED_KEYS = ("policy_cls", "kwargs", "experiment_tag")
# Made anew on loading: code and a path do not belong in a manifest.
_NOT_STORED = ("policy_cls", "prob_list", "checkpoint_dir")
SPACES = ("observation_space", "action_space")


class SpecLike(Protocol):
    """A `StrategySpec`, ours or MALib's."""

    id: str
    policy_ids: tuple[str, ...]
    meta_data: MutableMapping[str, Any]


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
        self.meta_data: MutableMapping[str, Any] = meta_data

    @property
    def num_policy(self) -> int:
        """The number of policies."""
        return len(self.policy_ids)

    def __len__(self) -> int:
        return len(self.policy_ids)

    def __repr__(self) -> str:
        return f"<StrategySpec: {self.policy_ids}>"

    def get_meta_data(self) -> MutableMapping[str, Any]:
        """`meta_data` itself, not a copy."""
        return self.meta_data

    def register_policy_id(self, policy_id: str) -> None:
        """Append an id. If there is a `prob_list`, the new id gets probability 0.

        Raises:
            InvalidArgumentError: The id is not a string, or the spec has it already.
        """
        set_mixture(self, mixture_of(self).over([*self.policy_ids, policy_id]))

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
        set_mixture(self, mixture_of(self).updated(policy_probs))

    def sample(
        self, rng: np.random.Generator | np.random.RandomState | jax.Array | None = None
    ) -> str:
        """Draw one id by `prob_list`, or uniformly if there is none.

        Args:
            rng: A NumPy generator or a JAX key. None uses NumPy's global generator.

        Raises:
            InvalidArgumentError: The spec is empty.
        """
        shares = shares_of(mixture_of(self), self.id)
        if not isinstance(rng, np.random.RandomState | None):
            rng = as_generator(rng)
        return self.policy_ids[(rng or np.random).choice(len(shares), p=[*shares.values()])]

    def gen_policy(self, device: object = None) -> Any:
        """A new, untrained policy of the class `meta_data["policy_cls"]`.

        Args:
            device: If its name holds "cuda", the policy's `custom_config` has `use_cuda` set.

        Raises:
            InvalidArgumentError: `meta_data["kwargs"]` lacks the observation or action space.
        """
        recipe = self.meta_data["kwargs"] or {}
        if missing := [key for key in SPACES if key not in recipe]:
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
        if (folder := self.meta_data.get("checkpoint_dir")) is None:
            raise InvalidArgumentError(
                f"The spec {self.id!r} holds no weights for {policy_id!r}. Pass policies=, or set "
                'meta_data["checkpoint_dir"] to the folder of a saved Population.'
            )
        return read_policy(folder, policy_id, policies)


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
    Mixture.checked(policy_ids, meta_data.get("prob_list"))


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


def untrained_policy(*, action_space: Space, **recipe: object) -> RandomPolicy:
    """The `policy_cls` of a pool's own spec."""
    return RandomPolicy(action_space)


def new_meta_data(manifest: Manifest) -> dict[str, Any]:
    """That of a pool's own spec, but for its `prob_list`."""
    stored = {key: value for key, value in manifest.meta_data.items() if key not in _NOT_STORED}
    kwargs = stored["kwargs"] if isinstance(stored.get("kwargs"), Mapping) else {}
    spaces = {key: getattr(manifest, key) for key in SPACES}
    made = {"policy_cls": untrained_policy, "kwargs": {**kwargs, **spaces}}
    return {"experiment_tag": manifest.game, **stored, **made}


def storable_meta_data(meta_data: Mapping[str, Any]) -> dict[str, Any]:
    """What a manifest keeps of it."""

    def storable(items: Mapping[str, Any], skipped: tuple[str, ...]) -> dict[str, Any]:
        return {
            key: json_copy(value, f"To be saved, {key!r} in the spec's meta_data must be one that")
            for key, value in items.items()
            if key not in skipped
        }

    kwargs = storable(meta_data["kwargs"] or {}, SPACES)
    return storable({**meta_data, "kwargs": kwargs}, _NOT_STORED)


def mixture_of(spec: SpecLike) -> Mixture:
    """What a spec says now."""
    return Mixture.checked(spec.policy_ids, spec.meta_data.get("prob_list"))


def set_mixture(spec: SpecLike, mixture: Mixture) -> None:
    """Write a mixture that follows from the spec's own into it."""
    spec.policy_ids = mixture.ids
    if mixture.prob_list is not None:
        spec.meta_data["prob_list"] = list(mixture.prob_list)


def shares_of(mixture: Mixture, identifier: str) -> dict[str, float]:
    """The probabilities to draw by, of which there must be some."""
    if not mixture.ids:
        raise InvalidArgumentError(
            f"The population {identifier!r} is empty, so there is no policy to draw. Add one "
            'first, for example pool.add("random", RandomPolicy()).'
        )
    return dict(mixture.shares)


def policy_for_spec(spec: SpecLike, policy_id: str, policies: PolicySource) -> object:
    """A spec's policy with its weights: from `policies`, or else from its checkpoint."""
    given = look_up(policies, policy_id)
    stored = "checkpoint_dir" in spec.meta_data
    if isinstance(spec, StrategySpec) and stored and inspect.isroutine(given):
        # A function is the code that goes with the stored weights.
        return spec.load_from_checkpoint(policy_id, {policy_id: given})
    if given is None and hasattr(spec, "load_from_checkpoint"):
        with contextlib.suppress(NotImplementedError):  # as MALib's own raises
            given = spec.load_from_checkpoint(policy_id)
    if given is None:
        raise InvalidArgumentError(
            f"The spec holds no weights for {policy_id!r} and cannot load them. "
            "Pass policies=, a mapping or a function of the id."
        )
    return given
