"""One policy as bytes: its weights as safetensors, with a JSON description in their metadata.

A file names one of `KINDS` and nothing else. Code comes only from the caller.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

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
from zoo_bridge.policies.conversion import is_sb3
from zoo_bridge.policies.inputs import Inputs
from zoo_bridge.policies.lookup import LookupPolicy
from zoo_bridge.policies.normalized import without_normalizer
from zoo_bridge.policies.sb3.architecture import EXPLORATION_RATE, Architecture, Interface
from zoo_bridge.policies.sb3.graph import CONSTANT, Graph
from zoo_bridge.policies.sb3.hosted import HostedSB3Policy
from zoo_bridge.policies.sb3.network import SB3Policy
from zoo_bridge.policies.torch_state import read_tensors, with_tensors
from zoo_bridge.storage import upgrade
from zoo_bridge.storage.arrays import (
    Arrays,
    Description,
    decode_arrays,
    describe_normalizer,
    describe_tree,
    encode_arrays,
    rebuild_normalizer,
    rebuild_tree,
    under_prefix,
    with_prefix,
)
from zoo_bridge.storage.documents import Format
from zoo_bridge.storage.records import Record

# By id, what a file cannot hold: a function, an object or a policy of the same form.
PolicySource = Mapping[str, object] | Callable[[str], object] | None
# Takes the words for what is needed, and returns what the caller has for this policy.
Ask = Callable[[str], Any]

_BY_CLASS: dict[type, str] = {
    RandomPolicy: "random",
    SB3Policy: "sb3",
    LookupPolicy: "lookup",
    JaxPolicy: "jax",
    HostPolicy: "function",
    MalibPolicy: "malib",
    HostedSB3Policy: "hosted_sb3",
}
KINDS = (*_BY_CLASS.values(), "normalized", "custom")


class _Metadata(Record):
    """Arrays that NumPy has no dtype for are stored as integers, and named here."""

    policy: dict
    keys: dict[str, str]  # JAX keys, with their generator
    bits: dict[str, str]  # floats, with their dtype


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
        if (given := look_up(policies, policy_id)) is None:
            raise InvalidArgumentError(
                f"The stored policy {policy_id!r} needs {needed}, since files hold no code. "
                f"Pass policies={{{policy_id!r}: ...}}, or a function of the id."
            )
        return without_normalizer(given)

    try:
        description, arrays = _unpack(data)
        if kind not in (None, description["kind"]):
            raise ValueError(f"it holds the kind {description['kind']!r}, not {kind!r}")
        return _build(upgrade.policy(description, arrays, Graph.from_json), arrays, ask)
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
    return kind_of(without_normalizer(policy)) not in ("random", "sb3", "lookup")


def kind_of(policy: Policy) -> str:
    """The name under which files know this kind of policy."""
    is_normalized = isinstance(policy, NormalizedPolicy)
    return "normalized" if is_normalized else _BY_CLASS.get(type(policy), "custom")


def look_up(policies: PolicySource, policy_id: str) -> object:
    """What the user's `policies=` has for an id, or None."""
    try:
        return policies(policy_id) if callable(policies) else (policies or {})[policy_id]
    except KeyError:
        return None
    except Exception as error:
        raise InvalidArgumentError(f"policies= failed for {policy_id!r}: {error!r}") from error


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


def _describe(policy: Any, arrays: Arrays) -> Description:
    """Its arrays are added to `arrays`. A file's checksum depends on the order of all this."""
    kind = kind_of(policy)
    fields: Description = {}
    if kind in ("function", "malib", "hosted_sb3"):
        arrays |= with_prefix("torch.", read_tensors(policy.player))
    match kind:
        case "sb3":
            arrays |= with_prefix("actor.", policy.weights)
            fields = {"architecture": dataclasses.asdict(policy.architecture)}
        case "hosted_sb3":
            fields = {
                "interface": dataclasses.asdict(policy.interface),
                "exploration_rate": policy.exploration_rate,
                "deterministic": policy.deterministic,
            }
        case "lookup":
            tables = {name: getattr(policy, name) for name in policy.data_fields}
            arrays |= with_prefix("table.", tables)
            fields = {"num_actions": policy.num_actions, "start": policy.start}
        case "normalized":
            fields = describe_normalizer(policy.normalizer, arrays)
            fields["policy"] = _describe(policy.policy, arrays)
        case "jax":
            fields = {"tree": describe_tree((policy.params, policy.memory), arrays)}
        case "function":
            fields = {"batched": policy.batched, "memory": describe_tree(policy.memory, arrays)}
        case "malib":
            fields = {"evaluate": bool(policy.evaluate)}
        case "custom":
            fields = {"class": type(policy).__name__, "tree": describe_tree(policy, arrays)}
    if kind in ("sb3", "hosted_sb3"):
        fields["inputs"] = policy.trained_on.as_json()
        fields["normalizer"] = policy.normalizer and describe_normalizer(policy.normalizer, arrays)
    if kind in ("jax", "function") and policy.reads_state:
        fields["reads_state"] = True
    return {"kind": kind, **fields}


def _build(fields: Description, arrays: Arrays, ask: Ask) -> Policy:
    tensors, reads_state = under_prefix("torch.", arrays), "reads_state" in fields
    match fields["kind"]:
        case "random":
            return RandomPolicy()
        case "sb3" | "hosted_sb3":
            return _build_sb3(fields, arrays, ask).with_inputs(Inputs.from_json(fields["inputs"]))
        case "lookup":
            tables = under_prefix("table.", arrays)
            return LookupPolicy(num_actions=fields["num_actions"], start=fields["start"], **tables)
        case "normalized":
            normalizer = rebuild_normalizer(fields, arrays)
            return NormalizedPolicy(_build(fields["policy"], arrays, ask), normalizer)
        case "jax":
            needed = "a JaxPolicy with the same function and parameters of the same form"
            given = ask("its function" if fields["tree"]["plain"] else needed)
            given = JaxPolicy(given) if fields["tree"]["plain"] and callable(given) else given
            _require(isinstance(given, JaxPolicy), given, needed)
            params, memory = rebuild_tree(fields["tree"], arrays, (given.params, given.memory))
            options = {"memory": memory, "probabilities": given._probabilities}
            return JaxPolicy(given.apply, params, reads_state=reads_state, **options)
        case "function":
            given, example = ask("its Python function"), None
            if type(given) is HostPolicy:
                given, example = given.player, given.memory
            _require(callable(given), given, "a function")
            memory = rebuild_tree(fields["memory"], arrays, example)
            options = {"memory": memory, "batched": bool(fields["batched"])}
            return HostPolicy(with_tensors(given, tensors), reads_state=reads_state, **options)
        case "malib":
            given = ask("its object, which has compute_action")
            player = given.player if isinstance(given, MalibPolicy) else given
            return MalibPolicy(with_tensors(player, tensors), evaluate=bool(fields["evaluate"]))
        case "custom":
            given = ask(needed := f"a {fields['class']} with weights of the same form")
            _require(
                isinstance(given, Policy) and type(given).__name__ == fields["class"], given, needed
            )
            return jax.tree.map(
                lambda like, leaf: jax.device_put(leaf) if isinstance(like, jax.Array) else leaf,
                given,
                rebuild_tree(fields["tree"], arrays, given),
            )
    raise ValueError(f"it has the unknown kind {fields['kind']!r}")


def _build_sb3(fields: Description, arrays: Arrays, ask: Ask) -> Policy:
    normalizer = fields["normalizer"] and rebuild_normalizer(fields["normalizer"], arrays)
    if fields["kind"] == "sb3":
        architecture = Architecture.from_json(fields["architecture"])
        return SB3Policy(architecture, under_prefix("actor.", arrays), normalizer)
    given = ask(needed := "an SB3 model with the same custom parts")
    tensors = under_prefix("torch.", arrays)
    rate, greedy = float(fields["exploration_rate"]), bool(fields["deterministic"])
    if isinstance(given, SB3Policy):  # it was stored before its network could be translated
        return _with_weights(given, tensors, rate, normalizer, greedy)
    _require(is_sb3(given) or isinstance(given, HostedSB3Policy), given, needed)
    like = given.player if isinstance(given, HostedSB3Policy) else getattr(given, "policy", given)
    player: Any = with_tensors(like, tensors)
    policy = HostedSB3Policy(player, rate, normalizer, greedy, "it was stored for torch")
    return policy.replace(interface=Interface.from_json(fields["interface"]))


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


def _require(fits: bool, given: object, needed: str) -> None:
    if not fits:
        raise IncompatibleError(f"it is a {type(given).__name__}, and {needed} is needed")
