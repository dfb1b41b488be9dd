"""Reading an SB3 `.zip` without running the pickles in it."""

import ast
import base64
import contextlib
import dataclasses
import io
import itertools
import json
import math
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from scipy.special import chdtr, ndtr
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zoo_bridge.core.errors import StorageError, ZooBridgeError
from zoo_bridge.policies.sb3.architecture import ACTIVATIONS
from zoo_bridge.policies.sb3.graph import UntranslatableError
from zoo_bridge.policies.sb3.grid_cnn import GridCNN
from zoo_bridge.policies.sb3.training import INPUTS_MEMBER, TrainingInputs
from zoo_bridge.storage import pickles

MAX_SPACE_SIZE = 2**24
MAX_WEIGHT_BYTES = 2**30
# The settings hold the last observation of every sub-environment.
MAX_SETTINGS_BYTES = 2**28

# By the module of a saved policy's class, the class that has its actor.
_POLICIES: dict[str, Any] = {
    "stable_baselines3.common.policies": ActorCriticPolicy,
    "sb3_contrib.common.maskable.policies": MaskableActorCriticPolicy,
    "sb3_contrib.common.recurrent.policies": RecurrentActorCriticPolicy,
    "zoo_bridge.fused.policies": ActorCriticPolicy,
    "stable_baselines3.dqn.policies": DQNPolicy,
    "stable_baselines3.sac.policies": SACPolicy,
    "stable_baselines3.td3.policies": TD3Policy,
}
_EXTRACTORS = {
    f"<class '{kind.__module__}.{kind.__name__}'>": kind
    for kind in (FlattenExtractor, NatureCNN, CombinedExtractor, GridCNN)
}
_TRAINING_ONLY = (
    *("critic.", "lstm_critic.", "mlp_extractor.value_net.", "value_net."),
    *("actor_target.", "critic_target.", "q_net_target.", "vf_features_extractor."),
)
# An entry of a printed dict, `'key': Box(...)`, or of an OrderedDict, `('key', Box(...))`.
_ENTRY = re.compile(r"""('(?:[^'\\]|\\.){0,999}'|"(?:[^"\\]|\\.){0,999}")[:,] (\w+)\(""")
_BOX_END = re.compile(r", (\([\d, ]*\)), (\w+)\)")


@dataclasses.dataclass(frozen=True)
class Archive:
    """The members of a saved model that a policy needs. Only our own models have `inputs`."""

    path: Path
    data: dict[str, Any]
    tensors: dict[str, Tensor]
    inputs: TrainingInputs | None

    def last_observations(self) -> dict[str, Any]:
        """The model's attributes that `shows_vec_normalize` reads."""
        found = {"buffer_size": self.data["buffer_size"]} if "buffer_size" in self.data else {}
        for name in ("_last_obs", "_last_original_obs"):
            if isinstance(field := self.data.get(name), dict):
                found[name], data = np.zeros(0), base64.b64decode(field[":serialized:"])
                with contextlib.suppress(Exception):  # if it is no array, it still counts as there
                    found[name] = pickles.load_inert(data)
        return found

    @property
    def exploration_rate(self) -> float:
        rate = self.data.get("exploration_rate", 0.0)
        if not isinstance(rate, int | float) or not 0 <= rate <= 1:
            raise StorageError(f"{self.path} gives the exploration rate {rate!r}, not a fraction.")
        return float(rate)


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """A block in which any error is the file's."""
    try:
        yield
    except ZooBridgeError:
        raise
    except Exception as error:  # zipfile and torch raise a dozen kinds for a damaged file
        raise StorageError(
            f"{path} cannot be read as a model that SB3's `save` wrote "
            f"({type(error).__name__}: {str(error)[:200]}). Copy or save it again."
        ) from error


def open_archive(given: str | os.PathLike[str]) -> Archive:
    """Read a saved model, whose suffix may be left out."""
    path = Path(given)
    with reading(path):
        if not path.is_file():
            path = Path(f"{path}.zip")
        if not path.is_file():
            raise StorageError(f"There is no file {os.fspath(given)!r}, with or without '.zip'.")
    with reading(path), zipfile.ZipFile(path) as archive:
        data = dict(json.loads(_member(archive, "data", MAX_SETTINGS_BYTES)))
        weights = io.BytesIO(_member(archive, "policy.pth", MAX_WEIGHT_BYTES))
        if zipfile.is_zipfile(weights):  # torch's format is itself an archive
            with zipfile.ZipFile(weights) as inner:
                _check_size(
                    path, sum(member.file_size for member in inner.infolist()), MAX_WEIGHT_BYTES
                )
        weights.seek(0)
        tensors = torch.load(weights, map_location="cpu", weights_only=True)
        if unnamed := [name for name in tensors if not isinstance(name, str)]:
            raise StorageError(f"{path} is no SB3 model: it has a tensor named {unnamed[0]!r}.")
        # A view can be far larger than the memory behind it.
        _check_size(path, sum(4 * tensor.numel() for tensor in tensors.values()), MAX_WEIGHT_BYTES)
        return Archive(path, data, tensors, read_inputs(path))


def read_inputs(file: Path | IO[bytes]) -> TrainingInputs | None:
    """What a model of ours has saved of its wrappers and their statistics."""
    with reading(getattr(file, "name", "The file")), zipfile.ZipFile(file) as archive:
        if INPUTS_MEMBER not in archive.namelist():
            return None
        return TrainingInputs.decode(_member(archive, INPUTS_MEMBER, MAX_WEIGHT_BYTES))


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    member = archive.getinfo(name)
    _check_size(archive.filename, member.file_size, limit)
    # Only for these two does zipfile stop unpacking at the size that it was asked for.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise StorageError(f"{archive.filename} must be zipped with deflate or no compression.")
    with archive.open(member) as file:
        return file.read(member.file_size)


def _check_size(path: object, size: int, limit: int) -> None:
    if size > limit:
        raise StorageError(
            f"A part of {path} unpacks to {size:,} bytes, and the limit is {limit:,}. "
            "If you trust the file, load it with SB3 and pass the model."
        )


def belongs_to_actor(name: str) -> bool:
    """Whether the tensor of this name has a part in choosing actions."""
    return not name.startswith(_TRAINING_ONLY)


def rebuild_policy(archive: Archive) -> BasePolicy:
    """A stock policy that has the saved actor, and no critic to speak of.

    Raises:
        UntranslatableError: The readable fields and the tensors do not describe one.
    """
    data, settings = archive.data, archive.data["policy_kwargs"]
    module = data["policy_class"].get("__module__")
    if module not in _POLICIES:
        raise UntranslatableError(f"its policy class comes from {module}")
    seen, done = _read_space(data["observation_space"]), _read_action_space(data["action_space"])
    kind, tensors = _POLICIES[module], _actor_tensors(archive.tensors)
    if "lstm_actor.weight_ih_l0" in tensors:
        kind = RecurrentActorCriticPolicy
    elif kind is ActorCriticPolicy and len(tensors["action_net.bias"]) == 2 * getattr(done, "n", 0):
        kind = MaskableActorCriticPolicy  # which has two logits for each bit
    options = _layers(kind, tensors, settings) | _extractor(seen, tensors, settings)
    with torch.random.fork_rng(devices=[]), _NoLargerThan(tensors):
        policy = kind(seen, done, lambda _: 0.0, **options)
    own = _actor_tensors(policy.state_dict())
    differing = {(name, one.shape) for name, one in own.items()} ^ {
        (name, one.shape) for name, one in tensors.items()
    }
    if differing:
        raise UntranslatableError(f"its tensor {min(differing)[0]} fits no stock policy")
    policy.load_state_dict(tensors, strict=False)
    return policy


def _actor_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under today's names, and each only once."""
    actor = {name: one for name, one in tensors.items() if belongs_to_actor(name)}
    # Before SB3 1.8, actor and critic could share their first layers.
    shared = 2 * len(layer_widths(actor, "mlp_extractor.shared_net"))
    renamed = {}
    for name, tensor in sorted(actor.items(), key=lambda item: item[0].startswith("pi_")):
        if layer := re.fullmatch(r"mlp_extractor\.(shared|policy)_net\.(\d+)(.*)", name):
            place = int(layer[2]) + shared * (layer[1] == "policy")
            name = f"mlp_extractor.policy_net.{place}{layer[3]}"
        renamed[name.removeprefix("pi_")] = tensor
    return renamed


def layer_widths(tensors: Mapping[str, Any], sequence: str) -> list[int]:
    """Of the layers of a `Sequential` in which an activation follows each."""
    names = (f"{sequence}.{2 * number}.bias" for number in itertools.count())
    return [len(tensors[name]) for name in itertools.takewhile(tensors.__contains__, names)]


def _layers(kind: type, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> dict[str, Any]:
    """The arguments that build what follows the extractor."""
    options: dict[str, Any] = {"normalize_images": _flag(settings, "normalize_images", True)}
    if (printed := settings.get("activation_fn")) is not None:
        match = re.fullmatch(r"<class 'torch\.nn\.modules\.\w+\.(\w+)'>", printed)
        if match is None or match[1] not in ACTIVATIONS:
            raise UntranslatableError(f"its activation is {printed}")
        options["activation_fn"] = getattr(torch.nn, match[1])
    log_std = tensors.get("log_std", tensors.get("actor.log_std"))
    if log_std is not None and log_std.ndim == 2:
        options |= {"use_sde": True, "use_expln": _flag(settings, "use_expln", False)}
        if kind is SACPolicy:
            options["clip_mean"] = float(settings.get("clip_mean", 2.0))
        else:
            options |= {"full_std": log_std.shape[1] > 1}
            options |= {"squash_output": _flag(settings, "squash_output", False)}
    if kind is DQNPolicy:
        return options | {"net_arch": layer_widths(tensors, "q_net.q_net")[:-1]}
    if kind in (SACPolicy, TD3Policy):
        widths = layer_widths(tensors, "actor.latent_pi" if kind is SACPolicy else "actor.mu")
        hidden = widths if kind is SACPolicy else widths[:-1]
        return options | {"net_arch": {"pi": hidden, "qf": []}, "n_critics": 1}
    if kind is RecurrentActorCriticPolicy:
        if set(settings.get("lstm_kwargs") or ()) - {"dropout"}:
            raise UntranslatableError(f"its LSTM has the settings {settings['lstm_kwargs']}")
        options |= {"shared_lstm": True, "enable_critic_lstm": False}
        options["lstm_hidden_size"] = tensors["lstm_actor.weight_hh_l0"].shape[1]
        options["n_lstm_layers"] = sum(name.startswith("lstm_actor.weight_hh") for name in tensors)
    widths = layer_widths(tensors, "mlp_extractor.policy_net")
    return options | {"net_arch": {"pi": widths, "vf": []}, "ortho_init": False}


def _extractor(
    space: Space, tensors: Mapping[str, Tensor], settings: dict[str, Any]
) -> dict[str, Any]:
    """The arguments that build the features extractor, whose tensors tell its sizes."""
    printed = settings.get("features_extractor_class")
    if printed is not None and printed not in _EXTRACTORS:
        raise UntranslatableError(f"its features extractor is {printed}")
    own = {name.partition("features_extractor.")[2]: one for name, one in tensors.items()}
    widths = [len(one) for name, one in own.items() if name.endswith("linear.0.bias")]
    kind: type = FlattenExtractor
    options: dict[str, Any] = {}
    if _EXTRACTORS.get(printed or "") is GridCNN:
        kind, options = GridCNN, GridCNN.sizes_in(own)
    elif isinstance(space, Dict):
        convolved = [part for key, part in space.items() if f"extractors.{key}.cnn.0.bias" in own]
        kind, options = CombinedExtractor, {"cnn_output_dim": max(widths, default=1)}
        options["normalized_image"] = not all(map(is_image_space, convolved))
    elif widths:
        kind, options = NatureCNN, {"features_dim": widths[0], "normalized_image": True}
    return {"features_extractor_class": kind, "features_extractor_kwargs": options}


class _NoLargerThan(TorchFunctionMode):
    """A file that claims a huge observation gets no memory for the layer that would read it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._limit = 2 * sum(one.numel() for one in tensors.values()) + 2**16

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.empty and math.prod(np.ravel(args).tolist()) > self._limit:
            raise UntranslatableError("its weights are too few for its spaces")
        return func(*args, **(kwargs or {}))


def _flag(settings: dict[str, object], name: str, default: bool) -> bool:
    value = settings.get(name, default)
    if value not in (True, False):
        raise UntranslatableError(f"its setting {name} is {value!r}")
    return bool(value)


def unpickle_policy(archive: Archive) -> BasePolicy:
    """The torch policy, built by running the file's pickles."""
    from stable_baselines3.common.save_util import json_to_data

    needed = ("policy_class", "observation_space", "action_space", "policy_kwargs")
    with torch.random.fork_rng(devices=[]):
        data = json_to_data(json.dumps({name: archive.data[name] for name in needed}))
        build, observation_space, action_space, settings = (data[name] for name in needed)
        if archive.data.get("use_sde"):
            settings["use_sde"] = True
        policy = build(observation_space, action_space, lambda _: 0.0, **settings)
        policy.load_state_dict(archive.tensors)
        return policy


def shows_vec_normalize(space: Space, attributes: Mapping[str, Any]) -> bool:
    """Whether a model's last observations suggest that it trained under `VecNormalize`.

    An on-policy model keeps `_last_original_obs` only then. An off-policy one always does: under
    `VecNormalize` it is `_last_obs` before normalizing, and otherwise the observation before that.
    """
    original, last = (attributes.get(name) for name in ("_last_original_obs", "_last_obs"))
    if original is None or "buffer_size" not in attributes:
        return original is not None
    if last is None:
        return False
    parts = space.spaces if isinstance(space, Dict) else {None: space}
    arrays: list[Any] = [
        one if isinstance(one, Mapping) else {None: one} for one in (original, last)
    ]
    return any(
        _looks_normalized(part, arrays[0][key], arrays[1][key])
        for key, part in parts.items()
        if isinstance(part, Box)
    )


def _looks_normalized(space: Box, original: np.ndarray, last: np.ndarray) -> bool:
    """Where the evidence is weak, it says yes, since that only makes the user confirm."""
    if last.dtype != np.float32 or np.array_equal(original, last):
        return False
    original, last = (one.reshape(len(one), -1).astype(float) for one in (original, last))
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    if space.dtype != np.float32 or (last < low - 1e-3).any() or (last > high + 1e-3).any():
        return True
    # Normalizing would not leave a value as it was, whole numbers, or a cosine beside its sine.
    kept = (last == original) & (last != 0)
    on_circle = np.isclose(np.hypot(last[:, :-1], last[:, 1:]), 1, rtol=0, atol=2e-7).all(0)
    if kept.any() or (last == last.round()).all() or on_circle.any():
        return False
    varying = np.ptp(original, axis=0) > 0
    if len(last) > 2 and varying.any():  # normalizing keeps each feature's ranks and gaps
        centred = [(one - one.mean(0))[:, varying] for one in (original, last)]
        sizes = [np.linalg.norm(one, axis=0) + 1e-30 for one in centred]
        return ((centred[0] * centred[1]).sum(0) / (sizes[0] * sizes[1]) > 0.9999).mean() >= 0.75
    used = (original != 0) | (last != 0)
    near = np.abs(last - original) < 0.04 * np.maximum(np.abs(original), (high - low).clip(max=1))
    one_step_apart = near[used].sum() >= max(min(used.sum(), 2), used.sum() / 2)
    too_small = chdtr(used.sum(), np.square(last).sum()) < 1e-3  # for standard normal values
    chance_to_fit = np.prod(ndtr(high) - ndtr(low)) ** len(last)
    return not (one_step_apart or too_small) and bool(chance_to_fit > 0.02)


def _read_space(fields: dict[str, Any]) -> Space:
    """A saved space, from the readable fields that SB3 writes beside its pickle.

    Of a large Box of observations, the bounds are only its printed extremes.
    """
    if _space_kind(fields) != "Dict":
        return _array_space(_space_kind(fields), fields)
    text = fields["spaces"]
    entries = list(_ENTRY.finditer(text))
    ends = [entry.start() for entry in entries[1:]] + [len(text)]
    parts = [
        (
            ast.literal_eval(entry[1]),
            _array_space(entry[2], _printed_fields(entry[2], text[entry.end() : end])),
        )
        for entry, end in zip(entries, ends, strict=True)
    ]
    return Dict(parts)  # a list keeps its order


def _read_action_space(fields: dict[str, Any]) -> Space:
    """A saved action space, whose bounds have to be exact."""
    space = _read_space(fields)
    if isinstance(space, Box):
        _numbers(fields["low"] + fields["high"])
        if not space.is_bounded():
            raise UntranslatableError("the bounds of its actions are not finite")
    return space


def _space_kind(fields: dict[str, Any]) -> str:
    match = re.fullmatch(r"<class 'gym(?:nasium)?\.spaces\.\w+\.(\w+)'>", fields[":type:"])
    if match is None:
        raise UntranslatableError(f"one of its spaces is a {fields[':type:']}")
    return match[1]


def _printed_fields(kind: str, arguments: str) -> dict[str, Any]:
    """The fields of a space that is known only as `kind(arguments`."""
    if kind == "Box" and (end := _BOX_END.search(arguments)):
        low, high = arguments[: end.start()].split(",")
        return {"low": low, "high": high, "shape": ast.literal_eval(end[1]), "dtype": end[2]}
    first = arguments.partition(")")[0]
    if kind == "MultiBinary":
        return {"shape": [int(size) for size in re.findall(r"\d+", first)]}
    return dict.fromkeys(("n", "nvec"), first.partition(",")[0])


def _array_space(kind: str, fields: dict[str, Any]) -> Space:
    if kind in ("Discrete", "MultiDiscrete"):
        choices = _sizes(_numbers(fields["n" if kind == "Discrete" else "nvec"]))
        return Discrete(choices[0]) if kind == "Discrete" else MultiDiscrete([*choices])
    if kind not in ("Box", "MultiBinary"):
        raise UntranslatableError(f"one of its spaces is a {kind}")
    shape = _sizes(fields["_shape" if "_shape" in fields else "shape"])
    if math.prod(shape) > MAX_SPACE_SIZE:
        raise UntranslatableError(f"it has a space of shape {shape}")
    if kind == "MultiBinary":
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype, sides = np.dtype(fields["dtype"]), []
    for side, extreme in (("low", min), ("high", max)):
        # NumPy prints only the corners of a large array. `fitted` checks the rest against the game.
        words = fields[side].replace("...", "").replace("True", "1").replace("False", "0")
        numbers = _numbers(words)
        whole = len(numbers) == math.prod(shape)
        sides.append(np.reshape(numbers, shape) if whole else np.full(shape, extreme(numbers)))
    with np.errstate(all="ignore"):
        return Box(sides[0].astype(dtype), sides[1].astype(dtype), dtype=dtype.type)


def _sizes(values: Sequence[float]) -> tuple[int, ...]:
    if not all(1 <= value <= MAX_SPACE_SIZE and value == int(value) for value in values):
        raise UntranslatableError(f"it has a space with the sizes {values}")
    return tuple(map(int, values))


def _numbers(printed: object) -> list[float]:
    if "..." in str(printed):
        raise UntranslatableError("one of its spaces is too large to be readable in the file")
    return [float(word) for word in re.sub(r"[\[\]]", " ", str(printed)).split()]
