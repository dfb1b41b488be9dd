"""Opponents of every kind, and the utilities that bandits choose them with."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from zoo_bridge.policies.bandits import (
    BanditPolicyType,
    InfoFields,
    PerArmPolicyInfo,
    PolicyInfo,
    bandit_policy_uniform_mask,
    check_no_mask_with_arm_features,
    create_bandit_policy_type_space,
    create_chosen_arm_features_info_space,
    get_model_index,
    get_num_actions,
    has_bandit_policy_type,
    has_chosen_arm_features,
    masked_argmax,
    populate_policy_info,
    set_bandit_policy_type,
)
from zoo_bridge.policies.base import NetworkPolicy, Policy, StateObservation
from zoo_bridge.policies.conversion import as_policy, from_sb3
from zoo_bridge.policies.host import HostPolicy, HostPolicyWarning, MalibPolicy
from zoo_bridge.policies.normalized import NormalizedPolicy
from zoo_bridge.policies.simple import JaxPolicy, RandomPolicy

__all__ = [
    "BanditPolicyType",
    "HostPolicy",
    "HostPolicyWarning",
    "InfoFields",
    "JaxPolicy",
    "MalibPolicy",
    "NetworkPolicy",
    "NormalizedPolicy",
    "PerArmPolicyInfo",
    "Policy",
    "PolicyInfo",
    "RandomPolicy",
    "StateObservation",
    "as_policy",
    "bandit_policy_uniform_mask",
    "check_no_mask_with_arm_features",
    "create_bandit_policy_type_space",
    "create_chosen_arm_features_info_space",
    "from_sb3",
    "get_model_index",
    "get_num_actions",
    "has_bandit_policy_type",
    "has_chosen_arm_features",
    "masked_argmax",
    "populate_policy_info",
    "set_bandit_policy_type",
]

if TYPE_CHECKING:
    export_onnx: Callable[..., Any]
else:

    def __getattr__(name: str) -> Any:
        # Exporting opens runs and builds games, so its package lies above this one.
        if name == "export_onnx":
            return importlib.import_module("zoo_bridge.export").export_onnx
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
