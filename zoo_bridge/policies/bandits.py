"""TF-Agents' utilities for bandits: choosing an arm, and reporting on the choice.

All that takes arrays works under `jit` and `vmap`.
"""

import enum
from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from zoo_bridge.core import PyTree
from zoo_bridge.core.errors import InvalidArgumentError, unknown_id


def masked_argmax(values: ArrayLike, mask: ArrayLike, output_type: DTypeLike = jnp.int32) -> Array:
    """The index of the greatest allowed value along the last axis.

    Ties go to the first. NaN counts as the worst value. A masked index is never returned.

    Args:
        values: `[..., actions]`.
        mask: `[..., actions]`, nonzero where an action is allowed.
        output_type: A signed integer dtype.

    Returns:
        `[...]`, with -1 where a row allows nothing.

    Examples:
        >>> int(masked_argmax(jnp.array([3.0, 9.0, 5.0]), jnp.array([1, 0, 1])))
        2
    """
    values, allowed = jnp.asarray(values), jnp.asarray(mask) != 0
    if values.shape != allowed.shape or values.shape[-1:] in ((), (0,)):
        raise InvalidArgumentError(
            "values and mask must have one shape, with at least one entry on the last axis, "
            f"not {values.shape} and {allowed.shape}."
        )
    if not jnp.issubdtype(output_type, jnp.signedinteger):
        raise InvalidArgumentError(
            f"output_type must be a signed integer type, which can hold -1, not {output_type}."
        )
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = jnp.where(jnp.isnan(values), -jnp.inf, values)
    worst = values.min(axis=-1, keepdims=True)
    best = jnp.where(allowed, values, worst).max(axis=-1, keepdims=True)
    index = jnp.argmax(allowed & (values == best), axis=-1)
    return jnp.where(allowed.any(axis=-1), index, -1).astype(output_type)


def get_num_actions(space: Space) -> int:
    """Count the actions of a `Discrete`, or of a scalar integer `Box`.

    Raises:
        InvalidArgumentError: For any other space, or one that does not start at 0.
    """
    if isinstance(space, Discrete) and space.start == 0:
        return int(space.n)
    if isinstance(space, Box) and space.shape == () and space.is_bounded():
        is_integer = space.low.dtype.kind in "iu"
        if is_integer and space.low == 0:
            return int(space.high) + 1
    raise InvalidArgumentError(
        f"Only a scalar integer space that starts at 0, such as Discrete(n), has a number of "
        f"actions. {space!r} does not."
    )


def get_model_index(arm_index: int, accepts_per_arm_features: bool) -> int:
    """Which model estimates an arm: the shared one with per-arm features, else the arm's own."""
    return 0 if accepts_per_arm_features else arm_index


def check_no_mask_with_arm_features(accepts_per_arm_features: bool, mask: object) -> None:
    """Refuse a mask, or a function that makes one, together with per-arm features."""
    if accepts_per_arm_features and mask is not None:
        raise InvalidArgumentError(
            "Per-arm features take no mask. List the valid arms first, and give their count."
        )


class BanditPolicyType(enum.IntEnum):
    """The kind of rule that made a choice."""

    UNKNOWN = 0
    GREEDY = 1
    UNIFORM = 2
    BOLTZMANN = 3
    FALCON = 4


class InfoFields:
    """The names of the fields that can be asked for."""

    LOG_PROBABILITY = "log_probability"
    PREDICTED_REWARDS_MEAN = "predicted_rewards_mean"
    MULTIOBJECTIVE_SCALARIZED_PREDICTED_REWARDS_MEAN = (
        "multiobjective_scalarized_predicted_rewards_mean"
    )
    PREDICTED_REWARDS_OPTIMISTIC = "predicted_rewards_optimistic"
    PREDICTED_REWARDS_SAMPLED = "predicted_rewards_sampled"
    BANDIT_POLICY_TYPE = "bandit_policy_type"
    CHOSEN_ARM_FEATURES = "chosen_arm_features"


class PolicyInfo(NamedTuple):
    """What a bandit policy reports about a choice. A field that was not asked for is `()`.

    Attributes:
        log_probability: `[...]`, of the chosen arm.
        predicted_rewards_mean: `[..., arms]`, the estimated rewards.
        multiobjective_scalarized_predicted_rewards_mean: `[..., arms]`, after scalarization.
        predicted_rewards_optimistic: `[..., arms]`, the upper confidence bounds.
        predicted_rewards_sampled: `[..., arms]`, the draws of Thompson sampling.
        bandit_policy_type: int32 `[..., 1]`, a `BanditPolicyType`.
    """

    log_probability: PyTree = ()
    predicted_rewards_mean: PyTree = ()
    multiobjective_scalarized_predicted_rewards_mean: PyTree = ()
    predicted_rewards_optimistic: PyTree = ()
    predicted_rewards_sampled: PyTree = ()
    bandit_policy_type: PyTree = ()


class PerArmPolicyInfo(NamedTuple):
    """`PolicyInfo`, and the features of the arm that was chosen."""

    log_probability: PyTree = ()
    predicted_rewards_mean: PyTree = ()
    multiobjective_scalarized_predicted_rewards_mean: PyTree = ()
    predicted_rewards_optimistic: PyTree = ()
    predicted_rewards_sampled: PyTree = ()
    bandit_policy_type: PyTree = ()
    chosen_arm_features: PyTree = ()


_Info = TypeVar("_Info", bound=PolicyInfo | PerArmPolicyInfo)


def populate_policy_info(
    arm_observations: PyTree,
    chosen_actions: ArrayLike,
    rewards_for_argmax: ArrayLike,
    est_rewards: ArrayLike,
    emit_policy_info: Collection[str],
    accepts_per_arm_features: bool,
    *,
    log_probability: ArrayLike | None = None,
) -> PolicyInfo | PerArmPolicyInfo:
    """The report on a choice, or on a batch of them, with the requested fields filled.

    Args:
        arm_observations: Per-arm features, each leaf `[..., arms, *feature]`; unused without them.
        chosen_actions: The chosen arms, `[...]`.
        rewards_for_argmax: The values that were maximised, `[..., arms]`. They fill the
            optimistic, the sampled and the scalarised field.
        est_rewards: The estimates, which fill `predicted_rewards_mean`.
        emit_policy_info: Names from `InfoFields`.
        accepts_per_arm_features: Whether to return a `PerArmPolicyInfo`.
        log_probability: That of each choice. Without it, the field stays empty.

    Returns:
        The report. Its policy type, of shape `[..., 1]`, is GREEDY.
    """
    if isinstance(emit_policy_info, str):
        emit_policy_info = (emit_policy_info,)
    for name in emit_policy_info:
        if name not in PerArmPolicyInfo._fields:
            raise unknown_id("policy info field", name, PerArmPolicyInfo._fields)
    chosen = jnp.asarray(chosen_actions)
    available = PolicyInfo(
        log_probability=() if log_probability is None else log_probability,
        predicted_rewards_mean=est_rewards,
        multiobjective_scalarized_predicted_rewards_mean=rewards_for_argmax,
        predicted_rewards_optimistic=rewards_for_argmax,
        predicted_rewards_sampled=rewards_for_argmax,
        bandit_policy_type=jnp.full((*chosen.shape, 1), BanditPolicyType.GREEDY.value, jnp.int32),
    )
    fields = {key: value for key, value in available._asdict().items() if key in emit_policy_info}
    if not accepts_per_arm_features:
        return PolicyInfo(**fields)

    def of_chosen_arm(features: ArrayLike) -> Array:
        features = jnp.asarray(features)
        if features.ndim <= chosen.ndim or features.shape[: chosen.ndim] != chosen.shape:
            raise InvalidArgumentError(
                f"Per-arm features need the choices' shape {chosen.shape} and then an arm axis, "
                f"not the shape {features.shape}."
            )
        index = chosen.reshape(chosen.shape + (1,) * (features.ndim - chosen.ndim))
        return jnp.take_along_axis(features, index, axis=chosen.ndim).squeeze(chosen.ndim)

    return PerArmPolicyInfo(
        **fields, chosen_arm_features=jax.tree.map(of_chosen_arm, arm_observations)
    )


def _has(info: object, field: str, check_for_tensor: bool) -> bool:
    value = getattr(info, field, None)
    return value is not None and (not check_for_tensor or bool(jax.tree.leaves(value)))


def has_bandit_policy_type(info: object, check_for_tensor: bool = False) -> bool:
    """Whether `info` has that field; with `check_for_tensor`, whether it is filled too."""
    return _has(info, InfoFields.BANDIT_POLICY_TYPE, check_for_tensor)


def has_chosen_arm_features(info: object, check_for_tensor: bool = False) -> bool:
    """Whether `info` has that field; with `check_for_tensor`, whether it is filled too."""
    return _has(info, InfoFields.CHOSEN_ARM_FEATURES, check_for_tensor)


def set_bandit_policy_type(info: _Info, bandit_policy_type: ArrayLike) -> _Info:
    """A copy of `info` with this policy type. An empty `info` becomes a `PolicyInfo`."""
    record: Any = info or PolicyInfo()
    if not has_bandit_policy_type(record):
        raise InvalidArgumentError(
            f"{type(info).__name__} has no field bandit_policy_type. Pass a PolicyInfo."
        )
    return record._replace(bandit_policy_type=jnp.asarray(bandit_policy_type, jnp.int32))


def bandit_policy_uniform_mask(values: ArrayLike, mask: ArrayLike) -> Array:
    """Mark the choices that explored, as in epsilon-greedy.

    Args:
        values: `BanditPolicyType` values, `[N, ...]`.
        mask: bool `[N]`, set where the choice was uniformly random.

    Returns:
        `values`, with UNIFORM in those rows.
    """
    types, exploring = jnp.asarray(values), jnp.asarray(mask, bool)
    if types.shape[: exploring.ndim] != exploring.shape:
        raise InvalidArgumentError(
            f"mask needs an entry for each row of values {types.shape}, not {exploring.shape}."
        )
    exploring = exploring.reshape(exploring.shape + (1,) * (types.ndim - exploring.ndim))
    return jnp.where(exploring, BanditPolicyType.UNIFORM.value, types)


def create_bandit_policy_type_space(shape: tuple[int, ...] = (1,)) -> Box:
    """The space of the field `bandit_policy_type`."""
    return Box(min(BanditPolicyType).value, max(BanditPolicyType).value, tuple(shape), np.int32)


def create_chosen_arm_features_info_space(per_arm_space: Space) -> Space:
    """The space of one arm's features: `per_arm_space` without its leading arm axis."""
    space, one_arm = per_arm_space, create_chosen_arm_features_info_space
    if isinstance(space, Dict):
        return Dict([(key, one_arm(part)) for key, part in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple(one_arm(part) for part in space.spaces)
    if isinstance(space, Box) and space.shape:
        low, high = np.asarray(space.low.min(axis=0)), np.asarray(space.high.max(axis=0))
        return Box(low, high, dtype=low.dtype.type)
    if isinstance(space, MultiDiscrete) and space.shape:
        start = space.start.min(axis=0)
        count = (space.start + space.nvec).max(axis=0) - start
        return MultiDiscrete(count, start=start) if count.shape else Discrete(count, start=start)
    if isinstance(space, MultiBinary):
        return MultiBinary(space.shape[1:]) if space.shape[1:] else Discrete(2)
    raise InvalidArgumentError(f"{space!r} has no arm axis. Per-arm features have it first.")
