"""The settings of a learner and of a run: one model for keywords, flags, YAML and stored files.

A field that was left out has its default and is absent from `model_fields_set`. That is how a
choice of the user's is told from one that follows from the game, or from the run to resume.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    real_number,
    unknown_id,
    whole_number,
)
from zoo_bridge.policies.sb3.training import CRITICS
from zoo_bridge.pools.teams import Teams
from zoo_bridge.selfplay.matches import MAX_EPISODES
from zoo_bridge.selfplay.matchmaking import MATCHMAKERS
from zoo_bridge.storage.documents import json_copy
from zoo_bridge.storage.records import Record, validate

MAX_ROLLOUT = 2**24  # game steps
MAX_SEEDS = 200  # each holds a lock, which is an open file
MAX_LEAGUE_POLICIES = 1024  # on one side: their payoff table must fit into a manifest
MODEL_CHOICES = ("critic", "memory", "network")
# Classes of `torch.nn` and `torch.optim`. A file names one of these, and nothing else.
_ACTIVATIONS = (
    *("CELU", "ELU", "GELU", "Hardswish", "Hardtanh", "Identity", "LeakyReLU", "Mish", "ReLU"),
    *("ReLU6", "SELU", "SiLU", "Sigmoid", "Softplus", "Softsign", "Tanh"),
)
_OPTIMIZERS = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")
_SET_ELSEWHERE = {
    "env": "the run builds it from the game",
    "policy": "it follows from the settings memory and network",
    "features_extractor_class": "it follows from the setting network",
    "seed": "it follows from the run's own seed",
    "tensorboard_log": "a run writes TensorBoard's events into its folder curves",
}


def whole(low: int = 1, high: int | None = None) -> BeforeValidator:
    """The check of a field that is a count, which may be written as 2e6."""
    return BeforeValidator(lambda value, info: whole_number(info.field_name, value, low, high))


def real(low: float, high: float = float("inf")) -> BeforeValidator:
    """The check of a field that is a finite number."""
    return BeforeValidator(lambda value, info: real_number(info.field_name, value, low, high))


def _one_of(known: Collection[str]) -> BeforeValidator:
    def check(value: object, info: ValidationInfo) -> str:
        if isinstance(value, type) and value.__module__.startswith("torch."):
            value = value.__name__
        for name in known:
            if name.lower() == str(value).lower():
                return name
        raise unknown_id(str(info.field_name), value, known)

    return BeforeValidator(check)


def _layers(widths: object) -> object:
    if isinstance(widths, Mapping) and widths.keys() == {"pi", "vf"}:
        return {name: _widths(widths[name]) for name in ("pi", "vf")}
    return _widths(widths)


def _widths(widths: object) -> list[int]:
    if not isinstance(widths, list | tuple) or len(widths) > 16:
        raise ValueError(f"it is a list of up to 16 layers' widths, not {widths!r:.80}")
    return [whole_number("A width", width, maximum=8192) for width in widths]


_Numbers = Annotated[
    dict[str, bool | float | list[float]],
    BeforeValidator(lambda values: json_copy(values, "A setting")),
]


class _GridCNNArguments(Record):
    features_dim: Annotated[int, whole(1, 8192)] | None = None
    channels: Annotated[list[int], BeforeValidator(_widths)] | None = None
    kernel_size: Annotated[int, whole(1, 64)] | None = None


class PolicyArguments(Record):
    """The plain ones among the `policy_kwargs` of SB3's three PPOs."""

    net_arch: Annotated[Any, BeforeValidator(_layers)] = None
    activation_fn: Annotated[str, _one_of(_ACTIVATIONS)] | None = None
    ortho_init: bool | None = None
    log_std_init: Annotated[float, real(-100, 100)] | None = None
    full_std: bool | None = None
    use_expln: bool | None = None
    squash_output: bool | None = None
    share_features_extractor: bool | None = None
    normalize_images: bool | None = None
    features_extractor_kwargs: _GridCNNArguments | None = None
    optimizer_class: Annotated[str, _one_of(_OPTIMIZERS)] | None = None
    optimizer_kwargs: _Numbers | None = None
    lstm_hidden_size: Annotated[int, whole(1, 8192)] | None = None
    n_lstm_layers: Annotated[int, whole(1, 16)] | None = None
    shared_lstm: bool | None = None
    enable_critic_lstm: bool | None = None
    lstm_kwargs: _Numbers | None = None


class PPOArguments(PolicyArguments):
    """Those, and beside them the plain arguments of the algorithm."""

    n_steps: Annotated[int, whole(2)] | None = None
    batch_size: Annotated[int, whole(2)] | None = None
    n_epochs: Annotated[int, whole(1, 10**6)] | None = None
    learning_rate: Annotated[float, real(0, 1)] | None = None
    gamma: Annotated[float, real(0, 1)] | None = None
    gae_lambda: Annotated[float, real(0, 1)] | None = None
    clip_range: Annotated[float, real(1e-3)] | None = None
    clip_range_vf: Annotated[float, real(1e-6)] | None = None
    normalize_advantage: bool | None = None
    ent_coef: Annotated[float, real(0, 10)] | None = None
    vf_coef: Annotated[float, real(0)] | None = None
    max_grad_norm: Annotated[float, real(0)] | None = None
    use_sde: bool | None = None
    sde_sample_freq: Annotated[int, whole(-1)] | None = None
    target_kl: Annotated[float, real(0)] | None = None
    stats_window_size: Annotated[int, whole(1, 10**7)] | None = None
    verbose: Annotated[int, whole(0, 2)] | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] | None = None


def flat_ppo(values: Mapping[str, Any]) -> dict[str, Any]:
    """With the items of `policy_kwargs` beside the others, where they may be given too."""
    flat = {str(name).removeprefix("policy_kwargs."): value for name, value in values.items()}
    nested = flat.pop("policy_kwargs", None) or {}
    if not isinstance(nested, Mapping):
        raise InvalidArgumentError(f"policy_kwargs holds names with values, not {nested!r:.80}.")
    if twice := sorted(flat.keys() & nested.keys()):
        raise InvalidArgumentError(f"{twice[0]} is given twice, also in policy_kwargs.")
    return {**flat, **nested}


def _checked_ppo(values: object) -> object:
    if not isinstance(values, Mapping):
        return values
    flat = flat_ppo(values)
    if taken := sorted(flat.keys() & _SET_ELSEWHERE):
        raise ValueError(f"{taken[0]} cannot be set here, since {_SET_ELSEWHERE[taken[0]]}")
    checked = PPOArguments.model_validate(flat).model_dump(exclude_none=True)
    return {name: checked[name] for name in flat if name in checked}


class LearnerSettings(Record):
    """How a model is built and trained. The defaults are what version 1, which lacks them, did.

    Attributes:
        ppo: By name, `PPOArguments`. One that is left out has SB3's own default.
        critic: "local" sees the agent's observation; "global" is a centralized critic.
        memory: "none", or "lstm" for a recurrent policy.
        network: "mlp", or "cnn" for convolutions over a board or a grid.
        ignore_inactive: As in `FusedPPO`.
        shaping: The share of the training over which the game's shaped reward fades out.
        normalize: Whether observations are normalized. Default: if they can lie beyond ±1.
    """

    ppo: Annotated[dict[str, Any], BeforeValidator(_checked_ppo)] = Field(default_factory=dict)
    critic: Annotated[str, _one_of(CRITICS)] = "local"
    memory: Annotated[str, _one_of(("none", "lstm"))] = "none"
    network: Annotated[str, _one_of(("mlp", "cnn"))] = "mlp"
    ignore_inactive: bool = False
    shaping: Annotated[float, real(0, 1)] = 0.0
    normalize: bool | None = None

    @classmethod
    def of(cls, values: Mapping[str, Any], where: str = "The settings") -> Self:
        """Checked settings from a user's values, among which None stands for one left out."""
        return validate(cls, dict(values), where, InvalidArgumentError)

    @property
    def given(self) -> dict[str, Any]:
        """The fields that were not left out."""
        return self.model_dump(exclude_unset=True)

    @property
    def flat(self) -> dict[str, Any]:
        """All fields, with each item of `ppo` as one of them, such as `"ppo.gamma"`."""
        fields = self.model_dump(exclude={"ppo"})
        return fields | {f"ppo.{name}": value for name, value in self.ppo.items()}

    def changed(self, given: Mapping[str, Any]) -> Self:
        """These settings with some others, and with some of `ppo`."""
        return self.of({**dict(self), **given, "ppo": {**self.ppo, **given.get("ppo", {})}})


class Settings(LearnerSettings):
    """A run's settings, which `train` describes. `init` and `against` are the sources' labels."""

    steps: Annotated[int, whole(1, 2**50)] = 1_000_000
    seed: Annotated[int, whole(0)] = 0
    copies: Annotated[int, whole(1, MAX_ROLLOUT)] = 1
    shared: bool = False
    matchmaker: Annotated[str, _one_of(MATCHMAKERS)] = "uniform"
    init: str | None = None
    against: str | None = None
    side: str | None = None
    episodes: Annotated[int, whole(0, MAX_EPISODES)] = 500
    threads: Annotated[int, whole(1, 1024)] = 1

    @model_validator(mode="after")
    def _check_rollout(self) -> Self:
        whole_number("copies times n_steps", self.rollout, maximum=MAX_ROLLOUT)
        return self

    @property
    def rollout(self) -> int:
        """The game steps between two updates."""
        return self.copies * self.ppo.get("n_steps", 1)

    def sides_among(self, teams: Teams) -> list[str | None]:
        """The side of each learner in a game with these teams. None stands for all of them."""
        if self.side is not None:
            return [self.side]
        return [None] if self.shared or len(teams) == 1 else [*teams]


def first_difference(was: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """The first setting that differs, as in "gamma 0.9, not 0.99"."""
    for name in {**was, **now}:
        if was.get(name) != now.get(name):
            return f"{name.removeprefix('ppo.')} {was.get(name)!r}, not {now.get(name)!r}"
    return None


def other_settings(subject: str, difference: str) -> IncompatibleError:
    """The error for resuming a run or a league with settings that are not its own."""
    return IncompatibleError(
        f"{subject} has {difference}. Resume it with its own settings, or use another folder."
    )
