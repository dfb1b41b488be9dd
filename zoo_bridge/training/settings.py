"""The settings of a learner and of a run, and their limits."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from zoo_bridge.core import Env
from zoo_bridge.core.errors import (
    IncompatibleError,
    InvalidArgumentError,
    real_number,
    unknown_id,
    whole_number,
)
from zoo_bridge.policies.sb3.training import CRITICS, critic_state_space
from zoo_bridge.selfplay.matchmaking import make_matchmaker
from zoo_bridge.selfplay.teams import Teams, side_index
from zoo_bridge.training.games import has_grids, partner_teams, sides_alike

MAX_ROLLOUT = 2**24  # game steps
MODEL_CHOICES = {"critic": CRITICS, "memory": ("none", "lstm"), "network": ("mlp", "cnn")}


def _layers(name: str, widths: object) -> list[int]:
    if not isinstance(widths, list | tuple) or len(widths) > 16:
        raise InvalidArgumentError(f"{name} is a list of up to 16 layers' widths, not {widths!r}.")
    return [whole_number(f"A width in {name}", width, maximum=8192) for width in widths]


def _between(low: float, high: float) -> Callable[[str, object], float]:
    return lambda name, value: real_number(name, value, low, high)


_PPO_CHECKS: dict[str, Callable[[str, object], object]] = {
    "n_steps": functools.partial(whole_number, minimum=2),
    "batch_size": functools.partial(whole_number, minimum=2),
    "n_epochs": functools.partial(whole_number, maximum=10**6),
    "learning_rate": _between(0, 1),
    "gamma": _between(0, 1),
    "gae_lambda": _between(0, 1),
    "clip_range": _between(1e-3, 1),
    "ent_coef": _between(0, 10),
    "net_arch": _layers,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """How a model is built and trained. The defaults are what version 1, which lacks them, did.

    Attributes:
        ppo: SB3's hyperparameters, and `net_arch` for the widths of the hidden layers. One that is
            left out has SB3's own default.
        critic: "local" sees the agent's observation; "global" is a centralized critic.
        memory: "none", or "lstm" for a recurrent policy.
        network: "mlp", or "cnn" for convolutions over a board or a grid.
        ignore_inactive: As in `FusedPPO`.
        shaping: The share of the training over which the game's shaped reward fades out.
        policy_kwargs: SB3's, where a warm start has other layers than the default ones. Its
            `activation_fn` is the name of a class in `torch.nn`.
        normalize: Whether observations are normalized. Default: if they can lie beyond ±1.
    """

    ppo: dict[str, Any]
    critic: str = "local"
    memory: str = "none"
    network: str = "mlp"
    ignore_inactive: bool = False
    shaping: float = 0.0
    policy_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    normalize: bool | None = None

    def __post_init__(self) -> None:
        for name, known in MODEL_CHOICES.items():
            if getattr(self, name) not in known:
                raise unknown_id(name, getattr(self, name), known)
        real_number("shaping", self.shaping, 0, 1)

    def require_fit(self, game: Env) -> None:
        """Refuse a critic or a network that the game has no input for."""
        if self.critic == "global":
            critic_state_space(game)
        if self.network == "cnn" and not has_grids(game):
            raise IncompatibleError(
                f"The network 'cnn' takes boards and grids, and {game.name} shows "
                f"{game.observation_space(game.agents[0])}. Use the network 'mlp'."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(LearnerSettings):
    """What stays the same when a run is resumed. `train` describes the fields."""

    seed: int
    copies: int
    shared: bool
    matchmaker: str
    # The sources as they were given. They are never opened again.
    init: str | None = None
    against: str | None = None
    side: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.ppo.keys() - _PPO_CHECKS.keys():
            raise unknown_id("PPO setting", name, _PPO_CHECKS)
        make_matchmaker(str(self.matchmaker))
        vars(self).update(
            seed=whole_number("seed", self.seed, minimum=0),
            copies=whole_number("copies", self.copies),
            ppo={name: check(name, self.ppo.get(name)) for name, check in _PPO_CHECKS.items()},
        )
        whole_number("copies times n_steps", self.rollout, maximum=MAX_ROLLOUT)

    @property
    def rollout(self) -> int:
        """The game steps between two updates."""
        return self.copies * self.ppo["n_steps"]

    def changed(self, given: Mapping[str, Any]) -> Self:
        """These settings with some others, and with some of `ppo`."""
        return dataclasses.replace(self, **{**given, "ppo": {**self.ppo, **given.get("ppo", {})}})

    def sides(self, game: Env) -> list[str | None]:
        """The side of each learner, once it is clear that they fit the game."""
        if self.shared and not sides_alike(game):
            raise IncompatibleError(
                f"The sides of {game.name} differ in size or spaces, so they cannot share a policy."
            )
        if self.side is not None:
            side_index(self.teams(game), self.side)
        return self.sides_among(game.teams)

    def sides_among(self, teams: Teams) -> list[str | None]:
        """The side of each learner in a game with these teams. None stands for all of them."""
        if self.side is not None:
            return [self.side]
        return [None] if self.shared or len(teams) == 1 else [*teams]

    def teams(self, game: Env) -> Teams:
        """The sides in training: the game's own, or its one team as learners and partners."""
        if self.against is None or len(game.teams) > 1:
            return game.teams
        return partner_teams(game.agents, self.side)
