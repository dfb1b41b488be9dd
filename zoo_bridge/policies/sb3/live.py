"""Reading a live SB3 policy: every module that acts must be one that we can reproduce."""

import functools
from typing import Any

from torch import nn

from zoo_bridge.policies.sb3.architecture import (
    ACTIVATIONS,
    NATURE_CNN_STRIDES,
    Interface,
    UntranslatableError,
)
from zoo_bridge.policies.sb3.translation import EXTRACTORS, FAMILIES, Source, plays_a_part

_CONTAINERS = {*EXTRACTORS, "stable_baselines3.common.torch_layers.MlpExtractor"}
_LAYERS = (nn.Linear, nn.Conv2d, nn.LSTM, nn.Flatten, nn.Sequential, nn.ModuleDict)
_MLPS = ("mlp_extractor.policy_net", "q_net.q_net", "actor.latent_pi", "actor.mu")
_ENDINGS: dict[str, list[type]] = {"dqn": [nn.Linear], "td3": [nn.Linear, nn.Tanh]}
_DISTRIBUTIONS = (
    "stable_baselines3.common.distributions",
    "sb3_contrib.common.maskable.distributions",
)


def read_live(policy: Any, exploration_rate: float) -> Source:
    """The policy's tensors, not yet copied, and its settings; else `UntranslatableError`."""
    family = FAMILIES.get(type(policy).__module__)
    if family is None:
        raise UntranslatableError(f"it is a {_class_name(policy)}")
    modules = {
        name: module
        for name, module in policy.named_modules(remove_duplicate=False)
        if plays_a_part(name)
    }
    for name, module in modules.items():
        _check_module(name, module)
    actor = modules.get("actor", modules.get("q_net", policy))
    distribution = getattr(actor, "action_dist", None)
    if distribution is not None and type(distribution).__module__ not in _DISTRIBUTIONS:
        raise UntranslatableError(f"its distribution is a {_class_name(distribution)}")
    return Source(
        family=family,
        interface=Interface.of(policy),
        tensors={
            name: tensor.float().numpy(force=True)
            for name, tensor in policy.state_dict().items()
            if plays_a_part(name)
        },
        activation=_activation(family, modules),
        normalize_images=bool(actor.normalize_images),
        squash_output=bool(policy.squash_output),
        use_expln=getattr(distribution, "use_expln", False),
        clip_mean=float(getattr(actor, "clip_mean", 0.0)),
        exploration_rate=exploration_rate,
    )


def _class_name(instance: Any) -> str:
    return f"{type(instance).__module__}.{type(instance).__qualname__}"


def _check_module(name: str, module: nn.Module) -> None:
    kind, where = type(module), name or "the policy"
    known = (
        kind in _LAYERS
        or kind.__module__ in FAMILIES
        or _class_name(module) in _CONTAINERS
        or (kind.__name__ in ACTIVATIONS and kind is getattr(nn, kind.__name__))
    )
    if not known:
        raise UntranslatableError(f"{where} is a {_class_name(module)}")
    patched = any(callable(getattr(kind, attribute, None)) for attribute in vars(module))
    if patched or module._forward_hooks or module._forward_pre_hooks:
        raise UntranslatableError(f"{where} has a hook or a replaced method")
    if isinstance(module, nn.LSTM) and module.batch_first:
        raise UntranslatableError(f"{where} has batch_first set")
    if name.endswith("features_extractor") and _class_name(module) not in EXTRACTORS:
        raise UntranslatableError(f"{where} is a {_class_name(module)}")
    if isinstance(module, nn.ModuleDict) and not all(
        type(part).__name__ in ("Flatten", "NatureCNN") for part in module.values()
    ):
        raise UntranslatableError(f"{where} has an extractor of its own")
    if kind.__name__ == "NatureCNN" and not _is_stock_cnn(module):
        raise UntranslatableError(f"{where} is a NatureCNN with changed layers")


def _is_stock_cnn(extractor: Any) -> bool:
    layers = [*extractor.cnn, *extractor.linear]
    expected = [nn.Conv2d, nn.ReLU] * 3 + [nn.Flatten, nn.Linear, nn.ReLU]
    return [type(layer) for layer in layers] == expected and all(
        (layer.stride, layer.padding, layer.dilation) == ((stride, stride), (0, 0), (1, 1))
        for layer, stride in zip(layers[:6:2], NATURE_CNN_STRIDES, strict=True)
    )


def _activation(family: str, modules: dict[str, Any]) -> str:
    """The one activation that follows every hidden layer."""
    layers = list(next(modules[name] for name in _MLPS if name in modules))
    ending = _ENDINGS.get(family, [])
    hidden = layers[: len(layers) - len(ending)]
    kind: Any = type(hidden[1]) if len(hidden) > 1 else nn.Identity
    expected = [nn.Linear, kind] * (len(hidden) // 2) + ending
    if [type(layer) for layer in layers] != expected or kind.__name__ not in ACTIVATIONS:
        raise UntranslatableError("its layers do not alternate with one activation")
    for layer in hidden[1::2]:
        if _settings(layer) != _default_settings(kind):
            raise UntranslatableError(f"its activation {layer} has settings of its own")
    return kind.__name__


def _settings(layer: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(layer).items()
        if not name.startswith("_") and name not in ("inplace", "training")
    }


@functools.cache
def _default_settings(kind: type) -> dict[str, Any]:
    return _settings(kind())
