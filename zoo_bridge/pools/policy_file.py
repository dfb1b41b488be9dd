"""One policy as bytes: its weights as safetensors, with a JSON description in their metadata.

A file names a row of `KINDS` and nothing else. Code comes only from the caller.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    StorageError,
    UnsupportedError,
    ZooBridgeError,
)
from zoo_bridge.core.node import is_key
from zoo_bridge.core.normalizer import Normalizer
from zoo_bridge.policies import (
    HostPolicy,
    JaxPolicy,
    MalibPolicy,
    NormalizedPolicy,
    Policy,
    RandomPolicy,
)
from zoo_bridge.policies.inputs import Inputs
from zoo_bridge.policies.lookup import LookupPolicy
from zoo_bridge.policies.sb3.architecture import EXPLORATION_RATE, Architecture, Interface
from zoo_bridge.policies.sb3.conversion import is_sb3
from zoo_bridge.policies.sb3.graph import CONSTANT
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.sb3.upgrade import upgraded_normalizer
from zoo_bridge.policies.torch_state import read_tensors, with_tensors
from zoo_bridge.storage.array_trees import Arrays, describe_tree, rebuild_tree
from zoo_bridge.storage.arrays import decode_arrays, encode_arrays
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.records import Record

# By id, what a file cannot hold: a function, an object or a policy of the same form.
PolicySource = Mapping[str, object] | Callable[[str], object] | None
Description = dict[str, Any]
# Takes the words for what is needed, and returns what the caller has for this policy.
Ask = Callable[[str], object]


class _Metadata(Record):
    """Arrays that NumPy has no dtype for are stored as integers, and named here."""

    policy: dict
    keys: dict[str, str]  # JAX keys, with their generator
    bits: dict[str, str]  # floats, with their dtype


class Kind(NamedTuple):
    """`describe` returns JSON and adds to the arrays; `build` takes both back."""

    matches: Callable[[Policy], bool]
    describe: Callable[[Any, Arrays], Description]
    build: Callable[[Description, Arrays, Ask], Policy]


_FORMAT = Format("zoo_bridge policy", 2, _Metadata)
_METADATA_KEY = "zoo_bridge"
_BIT_TYPES = {
    np.dtype(kind).name: np.dtype(kind)
    for kind in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2)
}


def encode_policy(policy: Policy) -> bytes:
    """The policy's file. Equal policies give equal bytes.

    Raises:
        UnsupportedError: Its weights have a dtype that cannot be stored.
    """
    arrays: Arrays = {}
    return _pack(_describe(policy, arrays), arrays)


def decode_policy(
    data: bytes, policy_id: str, policies: PolicySource = None, *, kind: str | None = None
) -> Policy:
    """The policy that `encode_policy` stored, still to be `fitted` to its spaces.

    Args:
        data: The file's bytes.
        policy_id: Its name in errors and in `policies`.
        policies: Asked only if the policy `needs_code`. The stored weights go into a copy of what
            it gives.
        kind: If given, the file must hold a policy of this kind.

    Raises:
        StorageError: The bytes are not such a policy.
        InvalidArgumentError: It needs code, and `policies` has none for it.
        IncompatibleError: What `policies` gives does not fit the weights.
    """
    asked = False

    def ask(needed: str) -> object:
        nonlocal asked
        asked = True
        return _code_for(policy_id, policies, needed)

    try:
        description, arrays = _unpack(data)
        if kind not in (None, description["kind"]):
            raise ValueError(f"it holds the kind {description['kind']!r}, not {kind!r}")
        return _build(description, arrays, ask)
    except Exception as error:  # a file that fits its checksum can still say anything
        if asked and isinstance(error, IncompatibleError):
            raise IncompatibleError(
                f"What policies= gives for {policy_id!r} does not fit the stored policy: {error}."
            ) from error
        if asked and isinstance(error, ZooBridgeError):
            raise
        raise StorageError(
            f"{policy_id!r}: its weights are not a valid stored policy "
            f"({type(error).__name__}: {str(error)[:300]})."
        ) from error


def needs_code(policy: Policy) -> bool:
    """Whether the bytes alone cannot restore it, because it runs a function or class of a user."""
    if isinstance(policy, NormalizedPolicy):
        return needs_code(policy.policy)
    return kind_of(policy) not in ("random", "sb3", "lookup")


def kind_of(policy: Policy) -> str:
    """The name under which files know this kind of policy."""
    for name, kind in KINDS.items():
        if kind.matches(policy):
            return name
    raise InvalidArgumentError(f"Only a Policy can be stored, not {policy!r}.")


def _pack(description: Description, arrays: Arrays) -> bytes:
    tensors, keys, bits = {}, {}, {}
    for name, array in arrays.items():
        if is_key(array):
            keys[name], array = str(jax.random.key_impl(array)), jax.random.key_data(array)
        array = np.asarray(array, order="C")
        if array.dtype.name in _BIT_TYPES:
            bits[name], array = array.dtype.name, array.view(f"uint{8 * array.itemsize}")
        if array.dtype.kind not in "biuf" and array.dtype != np.complex64:
            raise UnsupportedError(f"Weights of dtype {array.dtype} cannot be stored.")
        tensors[name] = array
    metadata = _FORMAT.encode({"policy": description, "keys": keys, "bits": bits})
    return encode_arrays(tensors, {_METADATA_KEY: metadata.decode()})


def _unpack(data: bytes) -> tuple[Description, Arrays]:
    tensors, texts = decode_arrays(data)
    metadata = _FORMAT.decode(texts[_METADATA_KEY].encode(), "its description")
    arrays: Arrays = dict(tensors)
    for name, dtype in metadata.bits.items():
        arrays[name] = tensors[name].view(_BIT_TYPES[dtype])
    for name, generator in metadata.keys.items():
        arrays[name] = jax.random.wrap_key_data(jnp.asarray(tensors[name]), impl=generator)
    return metadata.policy, arrays


def _code_for(policy_id: str, policies: PolicySource, needed: str) -> object:
    try:
        if policies is None or isinstance(policies, Mapping):
            given = None if policies is None else policies[policy_id]
        else:
            given = policies(policy_id)
    except KeyError:
        given = None
    except Exception as error:
        raise InvalidArgumentError(f"policies= failed for {policy_id!r}: {error!r}") from error
    if given is None:
        raise InvalidArgumentError(
            f"The stored policy {policy_id!r} needs {needed}, since files hold no code. "
            f"Pass policies={{{policy_id!r}: ...}}, or a function of the id."
        )
    return given


def _describe(policy: Policy, arrays: Arrays) -> Description:
    kind = kind_of(policy)
    return {"kind": kind, **KINDS[kind].describe(policy, arrays)}


def _build(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    return KINDS[description["kind"]].build(description, arrays, ask)


def _put(arrays: Arrays, prefix: str, named: Mapping[str, np.ndarray | jax.Array]) -> None:
    arrays.update({prefix + name: array for name, array in named.items()})


def _get(arrays: Arrays, prefix: str) -> dict[str, Any]:
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}


def _wrong_type(given: object, needed: str) -> IncompatibleError:
    return IncompatibleError(f"it is a {type(given).__name__}, and {needed} is needed")


def _describe_normalizer(normalizer: Normalizer, arrays: Arrays) -> Description:
    moments = normalizer.mean, normalizer.variance, normalizer.remainder
    return {
        "moments": describe_tree(moments, arrays),
        "clip": str(normalizer.clip),  # it may be infinite
        "epsilon": normalizer.epsilon,
    }


def _build_normalizer(description: Description, arrays: Arrays) -> Normalizer:
    mean, variance, *remainder = rebuild_tree(description["moments"], arrays)
    return Normalizer(mean, variance, description["clip"], description["epsilon"], *remainder)


def _describe_inputs(policy: SB3Policy | HostedSB3Policy, arrays: Arrays) -> Description:
    normalizer = policy.normalizer and _describe_normalizer(policy.normalizer, arrays)
    return {"inputs": policy.trained_on.as_json(), "normalizer": normalizer}


def _build_inputs(description: Description, arrays: Arrays) -> tuple[Inputs, Normalizer | None]:
    if "inputs" not in description:  # version 1
        return Inputs(), upgraded_normalizer(description["interface"], _get(arrays, "actor."))
    normalizer = description["normalizer"] and _build_normalizer(description["normalizer"], arrays)
    return Inputs.from_json(description["inputs"]), normalizer


def _describe_sb3(policy: SB3Policy, arrays: Arrays) -> Description:
    _put(arrays, "actor.", policy.weights)
    architecture = dataclasses.asdict(policy.architecture)
    return {"architecture": architecture, **_describe_inputs(policy, arrays)}


def _build_sb3(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    fields, weights = description["architecture"], _get(arrays, "actor.")
    if "inputs" not in description:
        return SB3Policy.from_version_1(fields, weights)
    inputs, normalizer = _build_inputs(description, arrays)
    return SB3Policy(Architecture.from_json(fields), weights, normalizer).with_inputs(inputs)


def _describe_lookup(policy: LookupPolicy, arrays: Arrays) -> Description:
    tables = {name: getattr(policy, name) for name in policy.data_fields}
    _put(arrays, "table.", {name: table for name, table in tables.items() if table is not None})
    return {"num_actions": policy.num_actions, "start": policy.start}


def _build_lookup(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    tables = _get(arrays, "table.")
    return LookupPolicy(
        num_actions=description["num_actions"], start=description["start"], **tables
    )


def _describe_normalized(policy: NormalizedPolicy, arrays: Arrays) -> Description:
    normalizer = _describe_normalizer(policy.normalizer, arrays)
    return {**normalizer, "policy": _describe(policy.policy, arrays)}


def _build_normalized(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    def ask_for_inner(needed: str) -> object:
        given = ask(needed)
        while isinstance(given, NormalizedPolicy):
            given = given.policy
        return given

    normalizer = _build_normalizer(description, arrays)
    return NormalizedPolicy(_build(description["policy"], arrays, ask_for_inner), normalizer)


def _flags(policy: Policy) -> Description:
    """Only those that are set, so that other policies keep their files' checksums."""
    return {"reads_state": True} if policy.reads_state else {}


def _describe_jax(policy: JaxPolicy, arrays: Arrays) -> Description:
    return {"tree": describe_tree((policy.params, policy.memory), arrays), **_flags(policy)}


def _build_jax(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    needed = "a JaxPolicy with the same function and parameters of the same form"
    given = ask("its function" if description["tree"]["plain"] else needed)
    if description["tree"]["plain"] and callable(given):
        given = JaxPolicy(given)
    if not isinstance(given, JaxPolicy):
        raise _wrong_type(given, needed)
    params, memory = rebuild_tree(description["tree"], arrays, (given.params, given.memory))
    return JaxPolicy(
        given.apply,
        params,
        memory=memory,
        probabilities=given._probabilities,
        reads_state="reads_state" in description,
    )


def _describe_function(policy: HostPolicy, arrays: Arrays) -> Description:
    _put(arrays, "torch.", read_tensors(policy.player))
    return {
        "batched": policy.batched,
        "memory": describe_tree(policy.memory, arrays),
        **_flags(policy),
    }


def _build_function(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    given, example = ask("its Python function"), None
    if type(given) is HostPolicy:
        given, example = given.player, given.memory
    if not callable(given):
        raise _wrong_type(given, "a function")
    function = with_tensors(given, _get(arrays, "torch."))
    memory = rebuild_tree(description["memory"], arrays, example)
    return HostPolicy(
        function,
        batched=bool(description["batched"]),
        memory=memory,
        reads_state="reads_state" in description,
    )


def _describe_malib(policy: MalibPolicy, arrays: Arrays) -> Description:
    _put(arrays, "torch.", read_tensors(policy.player))
    return {"evaluate": bool(policy.evaluate)}


def _build_malib(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    given = ask("its object, which has compute_action")
    player = given.player if isinstance(given, MalibPolicy) else given
    player = with_tensors(player, _get(arrays, "torch."))
    return MalibPolicy(player, evaluate=bool(description["evaluate"]))


def _describe_hosted(policy: HostedSB3Policy, arrays: Arrays) -> Description:
    _put(arrays, "torch.", read_tensors(policy.player))
    return {
        "interface": dataclasses.asdict(policy.interface),
        "exploration_rate": policy.exploration_rate,
        "deterministic": policy.deterministic,
        **_describe_inputs(policy, arrays),
    }


def _build_hosted(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    needed = "an SB3 model with the same custom parts"
    given = ask(needed)
    (inputs, normalizer), tensors = _build_inputs(description, arrays), _get(arrays, "torch.")
    rate, deterministic = float(description["exploration_rate"]), bool(description["deterministic"])
    if isinstance(given, SB3Policy):  # it was stored before its network could be translated
        return _with_weights(given, tensors, rate, normalizer, deterministic).with_inputs(inputs)
    if not (is_sb3(given) or isinstance(given, HostedSB3Policy)):
        raise _wrong_type(given, needed)
    like = given.player if isinstance(given, HostedSB3Policy) else getattr(given, "policy", given)
    player: Any = with_tensors(like, tensors)
    policy = HostedSB3Policy(player, rate, normalizer, deterministic, "it was stored for torch")
    interface = Interface.from_json(description["interface"])
    return policy.replace(interface=interface).with_inputs(inputs)


def _with_weights(
    like: SB3Policy, tensors: Arrays, rate: float, normalizer: Normalizer | None, greedy: bool
) -> SB3Policy:
    stored = {**tensors, EXPLORATION_RATE: np.float32(rate)}
    weights = {}
    for name, weight in like.weights.items():
        found = weight if name.startswith(CONSTANT) else stored.get(name)
        if found is None or found.shape != weight.shape:
            raise IncompatibleError(f"its weight {name} is not among the stored ones")
        weights[name] = np.asarray(found, weight.dtype)
    architecture = dataclasses.replace(like.architecture, deterministic=greedy)
    return SB3Policy(architecture, weights, normalizer)


def _describe_custom(policy: Policy, arrays: Arrays) -> Description:
    return {"class": type(policy).__name__, "tree": describe_tree(policy, arrays)}


def _build_custom(description: Description, arrays: Arrays, ask: Ask) -> Policy:
    needed = f"a {description['class']} with weights of the same form"
    given = ask(needed)
    if not isinstance(given, Policy) or type(given).__name__ != description["class"]:
        raise _wrong_type(given, needed)
    return jax.tree.map(_placed_like, given, rebuild_tree(description["tree"], arrays, given))


def _placed_like(example: object, leaf: object) -> object:
    return jax.device_put(leaf) if isinstance(example, jax.Array) else leaf


def _exactly(kind: type) -> Callable[[Policy], bool]:
    return lambda policy: type(policy) is kind


KINDS = {
    "random": Kind(_exactly(RandomPolicy), lambda *_: {}, lambda *_: RandomPolicy()),
    "sb3": Kind(_exactly(SB3Policy), _describe_sb3, _build_sb3),
    "lookup": Kind(_exactly(LookupPolicy), _describe_lookup, _build_lookup),
    "normalized": Kind(
        lambda policy: isinstance(policy, NormalizedPolicy), _describe_normalized, _build_normalized
    ),
    "jax": Kind(_exactly(JaxPolicy), _describe_jax, _build_jax),
    "function": Kind(_exactly(HostPolicy), _describe_function, _build_function),
    "malib": Kind(_exactly(MalibPolicy), _describe_malib, _build_malib),
    "hosted_sb3": Kind(_exactly(HostedSB3Policy), _describe_hosted, _build_hosted),
    "custom": Kind(lambda policy: isinstance(policy, Policy), _describe_custom, _build_custom),
}
